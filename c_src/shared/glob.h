/* Matches a shell-style pattern against a UTF-8 text (docs/command-line.md). markpatch/globs.py must agree with this.
 *
 * The runtime matches the names of markers with it, and the drain the strings of --where. fnmatch is not used, as what
 * it matches depends on the program's locale and on its libc.
 */
#ifndef MARKPATCH_GLOB_H
#define MARKPATCH_GLOB_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* The character classes, each with its ranges as pairs of characters. */
static const char *const glob_classes[][2] = {
    {"[:alnum:]", "09AZaz"}, {"[:alpha:]", "AZaz"},     {"[:blank:]", "  \t\t"}, {"[:cntrl:]", "\1\37\177\177"},
    {"[:digit:]", "09"},     {"[:graph:]", "!~"},       {"[:lower:]", "az"},     {"[:print:]", " ~"},
    {"[:upper:]", "AZ"},     {"[:punct:]", "!/:@[`{~"}, {"[:space:]", "  \t\r"}, {"[:xdigit:]", "09AFaf"},
};

/* Consumes one character of UTF-8 text, and returns it as a number that sorts as its code point does. */
static inline uint32_t take_character(const char **text)
{
    uint32_t bytes = (unsigned char)*(*text)++;

    for (int more = 0; more < 3 && (**text & 0xc0) == 0x80; more++)
        bytes = bytes << 8 | (unsigned char)*(*text)++;
    return bytes;
}

/* If the text starts with a character class, consumes that and returns its ranges. Otherwise returns null. */
static inline const char *take_class(const char **text)
{
    for (size_t index = 0; index < sizeof glob_classes / sizeof *glob_classes; index++)
        if (strncmp(*text, glob_classes[index][0], strlen(glob_classes[index][0])) == 0) {
            *text += strlen(glob_classes[index][0]);
            return glob_classes[index][1];
        }
    return NULL;
}

/* Matches a character against the set that follows a "[". Returns what follows its "]", or null if it has none. */
static inline const char *read_set(const char *set, uint32_t character, bool *matches)
{
    bool negated = *set == '!' || *set == '^', found = false;

    set += negated;
    do {
        const char *ranges = take_class(&set);
        uint32_t low, high;

        if (ranges) {
            for (; *ranges; ranges += 2)
                found |= (uint32_t)ranges[0] <= character && character <= (uint32_t)ranges[1];
            continue;
        }
        if (!*set)
            return NULL;
        low = high = take_character(&set);
        if (set[0] == '-' && set[1] && set[1] != ']') {
            set++;
            high = take_character(&set);
        }
        found |= low <= character && character <= high;
    } while (*set != ']');
    *matches = found != negated;
    return set + 1;
}

/* Returns what follows the pattern's first item if that matches the character, or else null. */
static inline const char *match_one(const char *pattern, uint32_t character)
{
    const char *after;
    bool matches;

    if (!*pattern)
        return NULL;
    if (*pattern == '?')
        return pattern + 1;
    if (*pattern == '[' && (after = read_set(pattern + 1, character, &matches)))
        return matches ? after : NULL;
    return take_character(&pattern) == character ? pattern : NULL;
}

static inline bool matches_whole(const char *pattern, const char *name)
{
    const char *after_star = NULL, *star_took_to = NULL;

    while (*name) {
        const char *rest = name, *next;

        if (*pattern == '*') {
            after_star = ++pattern;
            star_took_to = name;
        } else if ((next = match_one(pattern, take_character(&rest)))) {
            pattern = next;
            name = rest;
        } else if (after_star) {
            take_character(&star_took_to);
            pattern = after_star;
            name = star_took_to;
        } else {
            return false;
        }
    }
    return pattern[strspn(pattern, "*")] == '\0';
}

/* Returns whether a pattern matches a name. A name always matches itself, even if it has special characters. */
static inline bool glob_matches(const char *pattern, const char *name)
{
    return strcmp(pattern, name) == 0 || matches_whole(pattern, name);
}

#endif
