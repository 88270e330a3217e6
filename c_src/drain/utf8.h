/* Reads the characters of a text that may hold any bytes, as Python does. */
#ifndef MARKPATCH_UTF8_H
#define MARKPATCH_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* One character of a text, or else one byte that is not part of a UTF-8 character. */
struct character {
    uint32_t point; /* its code point, or the byte */
    unsigned size;
    bool is_valid;
};

/* Reads the first character of a text that is not empty. A surrogate or an overlong form is not valid. */
static inline struct character first_character(const char *text, size_t size)
{
    static const uint32_t lowest[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    unsigned char first = (unsigned char)*text;
    struct character stray = {first, 1, false};
    unsigned length = first >= 0xf0 ? 4 : first >= 0xe0 ? 3 : 2;
    uint32_t point = first & 0x7fu >> length;

    if (first < 0x80)
        return (struct character){first, 1, true};
    if (first < 0xc0 || first >= 0xf8 || length > size)
        return stray;
    for (unsigned index = 1; index < length; index++) {
        if ((text[index] & 0xc0) != 0x80)
            return stray;
        point = point << 6 | (text[index] & 0x3f);
    }
    if (point < lowest[length] || point > 0x10ffff || (point >= 0xd800 && point < 0xe000))
        return stray;
    return (struct character){point, length, true};
}

#endif
