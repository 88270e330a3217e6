/* Appends text and numbers to a line in a buffer of a fixed size. */
#ifndef MARKPATCH_LINE_H
#define MARKPATCH_LINE_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* The line that is being written. What does not fit before its end is left out. */
struct line {
    char *at, *end;
};

/* Where these are inlined, a line stays in registers, and the length of a constant text is known. */
#define LINE_INLINE static inline __attribute__((always_inline))

enum { MOST_DIGITS = 20 }; /* of a number of 64 bits */

static inline size_t space_in(const struct line *line)
{
    return (size_t)(line->end - line->at);
}

/* Copies some bytes. For the few that most pieces have, two moves that overlap are quicker than a call of memcpy. */
static inline void copy_piece(char *to, const char *from, size_t size)
{
    if (size > 16) {
        memcpy(to, from, size);
    } else if (size >= 8) {
        memcpy(to, from, 8);
        memcpy(to + size - 8, from + size - 8, 8);
    } else if (size >= 4) {
        memcpy(to, from, 4);
        memcpy(to + size - 4, from + size - 4, 4);
    } else if (size) {
        to[0] = from[0];
        to[size / 2] = from[size / 2];
        to[size - 1] = from[size - 1];
    }
}

LINE_INLINE void put(struct line *line, const char *text, size_t size)
{
    char *at = line->at;

    size = size < space_in(line) ? size : space_in(line);
    line->at = at + size;
    copy_piece(at, text, size);
}

/* Appends a text that ends with a zero. */
LINE_INLINE void put_word(struct line *line, const char *text)
{
    put(line, text, strlen(text));
}

static inline void put_byte(struct line *line, char byte)
{
    if (line->at < line->end)
        *line->at++ = byte;
}

/* Appends a byte `count` times. A negative count is none. */
static inline void repeat(struct line *line, char byte, long count)
{
    size_t size = count <= 0 ? 0 : (size_t)count < space_in(line) ? (size_t)count : space_in(line);

    if (size)
        memset(line->at, byte, size);
    line->at += size;
}

/* Returns a power of ten, from 10^0 to 10^19. */
static inline uint64_t ten_to_the(unsigned exponent)
{
    static const uint64_t powers[MOST_DIGITS] = {
        1u, 10u, 100u, 1000u, 10000u, 100000u, 1000000u, 10000000u, 100000000u, 1000000000u,
        10000000000u, 100000000000u, 1000000000000u, 10000000000000u, 100000000000000u,
        1000000000000000u, 10000000000000000u, 100000000000000000u, 1000000000000000000u, 10000000000000000000u,
    };

    return powers[exponent];
}

/* Returns how many decimal digits a number has. Zero has one. */
static inline unsigned digit_count(uint64_t value)
{
    unsigned bits = 64 - (unsigned)__builtin_clzll(value | 1), at_least = bits * 1233 / 4096; /* times log10(2) */

    return at_least + ((value | 1) >= ten_to_the(at_least));
}

enum { EIGHT_DIGITS = 100000000 }; /* the lowest number that has more */

/* Returns the eight digits of a number below EIGHT_DIGITS, as the bytes of a little-endian word.
 *
 * Each step splits all the parts of the word at once. The multiplications and shifts divide by 100 and by 10. */
static inline uint64_t eight_digits(uint32_t value)
{
    uint64_t fours = value / 10000 | (uint64_t)(value % 10000) << 32;
    uint64_t hundreds = (fours * 10486 >> 20) & 0x0000007f0000007fu, twos = hundreds | (fours - 100 * hundreds) << 16;
    uint64_t tens = (twos * 103 >> 10) & 0x000f000f000f000fu, ones = tens | (twos - 10 * tens) << 8;

    return ones + 0x0101010101010101u * '0';
}

/* Appends a number below EIGHT_DIGITS as its last `count` digits, of which there are one to eight. */
LINE_INLINE void put_few_digits(struct line *line, uint32_t value, unsigned count)
{
    uint64_t digits = eight_digits(value) >> 8 * (8 - count);
    char *at = line->at;

    if (space_in(line) >= sizeof digits) {
        line->at = at + count;
        memcpy(at, &digits, sizeof digits); /* What follows overwrites the rest. */
    } else {
        for (; count; count--, digits >>= 8)
            put_byte(line, (char)digits);
    }
}

/* Appends the last `count` digits of a number, with zeros before it if it has fewer. `count` is at most MOST_DIGITS. */
LINE_INLINE void put_digits(struct line *line, uint64_t value, unsigned count)
{
    if (count > 16)
        put_few_digits(line, (uint32_t)(value / EIGHT_DIGITS / EIGHT_DIGITS), count - 16);
    if (count > 8)
        put_few_digits(line, (uint32_t)(value / EIGHT_DIGITS % EIGHT_DIGITS), count > 16 ? 8 : count - 8);
    if (count)
        put_few_digits(line, (uint32_t)(value % EIGHT_DIGITS), count > 8 ? 8 : count);
}

LINE_INLINE void put_unsigned(struct line *line, uint64_t value)
{
    if (value < EIGHT_DIGITS)
        put_few_digits(line, (uint32_t)value, digit_count(value));
    else
        put_digits(line, value, digit_count(value));
}

LINE_INLINE void put_signed(struct line *line, int64_t value)
{
    if (value < 0)
        put_byte(line, '-');
    put_unsigned(line, value < 0 ? -(uint64_t)value : (uint64_t)value);
}

#endif
