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

static inline void put(struct line *line, const char *text, size_t size)
{
    char *at = line->at;

    size = size < space_in(line) ? size : space_in(line);
    line->at = at + size;
    copy_piece(at, text, size);
}

/* Appends a text that ends with a zero. */
static inline void put_word(struct line *line, const char *text)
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

/* Writes the last `count` decimal digits of a number, with zeros before it if it has fewer. */
static inline void write_digits(char *to, uint64_t value, unsigned count)
{
    static const char pairs[] = "00010203040506070809101112131415161718192021222324252627282930313233343536373839"
                                "40414243444546474849505152535455565758596061626364656667686970717273747576777879"
                                "8081828384858687888990919293949596979899";

    for (; count >= 2; count -= 2, value /= 100)
        memcpy(to + count - 2, pairs + 2 * (value % 100), 2);
    if (count)
        *to = (char)('0' + value % 10);
}

/* Appends a number as exactly `count` digits, which is at most MOST_DIGITS. */
static inline void put_digits(struct line *line, uint64_t value, unsigned count)
{
    char digits[MOST_DIGITS], *at = line->at;

    if (count <= space_in(line)) {
        line->at = at + count;
        write_digits(at, value, count);
    } else {
        write_digits(digits, value, count);
        put(line, digits, count);
    }
}

static inline void put_unsigned(struct line *line, uint64_t value)
{
    put_digits(line, value, digit_count(value));
}

static inline void put_signed(struct line *line, int64_t value)
{
    if (value < 0)
        put_byte(line, '-');
    put_unsigned(line, value < 0 ? -(uint64_t)value : (uint64_t)value);
}

#endif
