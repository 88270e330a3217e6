/* Computes the value of adjacent C string literals from their text, as markpatch/markers/string_literals.py does. */
#include <string.h>

#include "registry.h"

enum { LONGEST_DELIMITER = 16 };

/* Reads at most `most` digits, and returns how many. */
static size_t read_number(const char *text, unsigned base, size_t most, uint32_t *value)
{
    static const char digits[] = "0123456789abcdef";
    size_t count = 0;

    for (*value = 0; count < most; count++) {
        char letter = text[count];
        const char *digit = memchr(digits, letter >= 'A' && letter <= 'F' ? letter - 'A' + 'a' : letter, base);

        if (!digit)
            break;
        *value = *value * base + (uint32_t)(digit - digits);
    }
    return count;
}

static char *put_utf8(char *out, uint32_t point)
{
    static const unsigned char leads[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);

    *out++ = (char)(leads[more] | point >> 6 * more);
    while (more--)
        *out++ = (char)(0x80 | (point >> 6 * more & 0x3f));
    return out;
}

/* Appends the value of the escape that follows a backslash, and returns what follows the escape. */
static const char *unescape(const char *text, char **out)
{
    static const char names[] = "abfnrtveE", values[] = "\a\b\f\n\r\t\v\033\033";
    const char *named = strchr(names, *text);
    size_t count, wanted = *text == 'u' ? 4 : 8;
    uint32_t value;

    if ((count = read_number(text, 8, 3, &value))) {
        *(*out)++ = (char)value;
        return text + count;
    }
    if (*text == 'x' && (count = read_number(text + 1, 16, SIZE_MAX, &value))) {
        *(*out)++ = (char)value;
        return text + 1 + count;
    }
    if ((*text == 'u' || *text == 'U') && read_number(text + 1, 16, wanted, &value) == wanted) {
        *out = put_utf8(*out, value > 0x10ffff ? 0x10ffff : value);
        return text + 1 + wanted;
    }
    *(*out)++ = named ? values[named - names] : *text;
    return text + 1;
}

/* Appends the value of the literal that follows an opening quote. Returns what follows the literal, or null with
 * nothing appended. */
static const char *read_plain(const char *text, char **out)
{
    char *end = *out;

    while (*text != '"') {
        if (!*text || (*text == '\\' && !text[1]))
            return NULL;
        if (*text == '\\')
            text = unescape(text + 1, &end);
        else
            *end++ = *text++;
    }
    *out = end;
    return text + 1;
}

/* Does for a raw string literal what read_plain does for an ordinary one. */
static const char *read_raw(const char *text, char **out)
{
    size_t delimiter = strcspn(text, " ()\\");
    const char *body = text + delimiter + 1;

    if (delimiter > LONGEST_DELIMITER || text[delimiter] != '(')
        return NULL;
    for (const char *end = body; (end = strchr(end, ')')); end++)
        if (strncmp(end + 1, text, delimiter) == 0 && end[1 + delimiter] == '"') {
            memcpy(*out, body, (size_t)(end - body));
            *out += end - body;
            return end + delimiter + 2;
        }
    return NULL;
}

char *markpatch_literal_value(const char *spelling)
{
    char *value = markpatch_allocate(strlen(spelling) + 1), *out = value;

    if (!value)
        return NULL;
    while (spelling && *spelling) {
        const char *after = spelling[0] == 'R' && spelling[1] == '"' ? read_raw(spelling + 2, &out) : NULL;

        spelling = after ? after : *spelling == '"' ? read_plain(spelling + 1, &out) : spelling + 1;
    }
    *out = '\0';
    return value;
}
