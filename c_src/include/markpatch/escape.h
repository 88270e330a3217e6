/* Escapes a hit's text as `markpatch trace` does, so that it is one line and cannot control a terminal. Internal. */
#ifndef MARKPATCH_ESCAPE_H
#define MARKPATCH_ESCAPE_H

#include "notes.h"

#pragma GCC system_header /* the conversions in here are not the user's */

enum { MARKPATCH_LONGEST_CHARACTER = 4, MARKPATCH_LONGEST_ESCAPE = 10 };

/* Returns false for Unicode's control characters, format characters, unusual spaces and private-use characters. */
MARKPATCH_INLINE int markpatch_is_printable(unsigned mark__point)
{
    static const unsigned mark__hidden[][2] = {
        {0x0, 0x1f},        {0x7f, 0xa0},       {0xad, 0xad},       {0x600, 0x605},     {0x61c, 0x61c},
        {0x6dd, 0x6dd},     {0x70f, 0x70f},     {0x890, 0x891},     {0x8e2, 0x8e2},     {0x1680, 0x1680},
        {0x180e, 0x180e},   {0x2000, 0x200f},   {0x2028, 0x202f},   {0x205f, 0x206f},   {0x3000, 0x3000},
        {0xe000, 0xf8ff},   {0xfeff, 0xfeff},   {0xfff9, 0xfffb},   {0x110bd, 0x110bd}, {0x110cd, 0x110cd},
        {0x13430, 0x1343f}, {0x1bca0, 0x1bca3}, {0x1d173, 0x1d17a}, {0xe0000, 0xe00ff}, {0xe01f0, 0x10ffff},
    };
    unsigned mark__at = 0;

    while (mark__point > mark__hidden[mark__at][1])
        mark__at++;
    return mark__point < mark__hidden[mark__at][0];
}

/* Decodes the UTF-8 character that starts a text. Returns its size, or 0 if it is not valid. */
MARKPATCH_INLINE unsigned markpatch_decode(const char *mark__text, __SIZE_TYPE__ mark__left, unsigned *mark__point)
{
    unsigned mark__first = (unsigned char)*mark__text, mark__at;
    unsigned mark__size = mark__first >= 0xf0 ? 4 : mark__first >= 0xe0 ? 3 : 2;
    unsigned mark__least = mark__size == 4 ? 0x10000 : mark__size == 3 ? 0x800 : 0x80;

    *mark__point = mark__first;
    if (mark__first < 0x80)
        return 1;
    if (mark__first < 0xc0 || mark__first > 0xf4 || mark__size > mark__left)
        return 0;
    *mark__point &= 0x7f >> mark__size;
    for (mark__at = 1; mark__at < mark__size; mark__at++) {
        if ((mark__text[mark__at] & 0xc0) != 0x80)
            return 0;
        *mark__point = *mark__point << 6 | (mark__text[mark__at] & 0x3f);
    }
    if (*mark__point < mark__least || *mark__point > 0x10ffff || (*mark__point >= 0xd800 && *mark__point <= 0xdfff))
        return 0;
    return mark__size;
}

/* The printed form of one character. */
struct markpatch_shown {
    unsigned char mark__taken, mark__size; /* the character's size in the text, and in printed form */
    char mark__bytes[MARKPATCH_LONGEST_ESCAPE];
};

/* Computes the printed form of the first character of a text, which must not be empty. */
MARKPATCH_INLINE void markpatch_escape(const char *mark__text, __SIZE_TYPE__ mark__left,
                                       struct markpatch_shown *mark__shown)
{
    unsigned mark__point, mark__size = markpatch_decode(mark__text, mark__left, &mark__point), mark__at;
    char *mark__out = mark__shown->mark__bytes;

    mark__shown->mark__taken = mark__size ? mark__size : 1;
    if (mark__size && markpatch_is_printable(mark__point)) {
        for (mark__at = 0; mark__at < mark__size; mark__at++)
            mark__out[mark__at] = mark__text[mark__at];
        mark__shown->mark__size = mark__size;
        return;
    }
    if (!mark__size)
        mark__point = (unsigned char)*mark__text;
    mark__out[0] = '\\';
    if (mark__point == '\n' || mark__point == '\r' || mark__point == '\t') {
        mark__out[1] = mark__point == '\n' ? 'n' : mark__point == '\r' ? 'r' : 't';
        mark__shown->mark__size = 2;
        return;
    }
    mark__out[1] = mark__point > 0xffff ? 'U' : mark__point > 0xff ? 'u' : 'x';
    mark__shown->mark__size = mark__point > 0xffff ? 10 : mark__point > 0xff ? 6 : 4;
    for (mark__at = mark__shown->mark__size - 1; mark__at > 1; mark__at--, mark__point >>= 4)
        mark__out[mark__at] = "0123456789abcdef"[mark__point & 15];
}

#endif
