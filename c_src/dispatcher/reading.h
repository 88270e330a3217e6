/* Reads the registers and the memory that a site's operands name. No address is taken to be good. */
#ifndef MARKPATCH_READING_H
#define MARKPATCH_READING_H

#include "../shared/text.h"
#include "dispatcher.h"

#define PAGE SYSTEM_SMALLEST_PAGE

enum { KNOWN_PAGES = 16 };

/* The state of reading one hit's operands, with a cache of the pages that have proved readable. */
struct reading {
    const struct site *site;
    const unsigned char *saved;
    unsigned found; /* how many pages were readable; the latest are kept */
    uintptr_t good_pages[KNOWN_PAGES];
};

static inline void start_reading(struct reading *reading, const struct site *site, const unsigned char *saved)
{
    reading->site = site;
    reading->saved = saved;
    reading->good_pages[0] = (uintptr_t)saved / PAGE; /* the registers were just stored there */
    reading->found = 1;
}

static inline void note_readable(struct reading *reading, uintptr_t address)
{
    reading->good_pages[reading->found++ % KNOWN_PAGES] = address / PAGE;
}

static int is_readable(struct reading *reading, uintptr_t address)
{
    for (unsigned index = 0; index < reading->found && index < KNOWN_PAGES; index++)
        if (reading->good_pages[index] == address / PAGE)
            return 1;
    if (!system_can_read(address))
        return 0;
    note_readable(reading, address);
    return 1;
}

static u64 little_endian(const unsigned char *bytes, unsigned size)
{
    u64 value = 0;

    if (size == sizeof value)
        __builtin_memcpy(&value, bytes, sizeof value);
    else
        while (size--)
            value = value << 8 | bytes[size];
    return value;
}

/* Reads a vector register. This code leaves those alone, so they still hold what they did at the site. */
static __attribute__((noinline)) u64 vector_value(unsigned offset)
{
    u64 low_halves[32];

    markpatch_save_vectors(low_halves, offset);
    return low_halves[offset / 8] >> offset % 8 * 8;
}

/* Returns the value that a register had at the site. `place` is an operand's `base` or `index`. */
static u64 register_value(const struct reading *reading, int place)
{
    if (place == NO_REGISTER)
        return 0;
    if (place == STACK_POINTER)
        return (uintptr_t)reading->saved + reading->site->stack_pointer;
    if (place >= FIRST_VECTOR)
        return vector_value((unsigned)(place - FIRST_VECTOR));
    return little_endian(reading->saved + place, 8);
}

/* Widens the bits of a float to those of a double, with no floating-point instruction. */
static u64 double_of_float(u64 bits)
{
    u64 sign = bits >> 31 << 63, fraction = bits & 0x7fffff;
    long exponent = bits >> 23 & 0xff;

    if (exponent == 0xff)
        return sign | (u64)0x7ff << 52 | fraction << 29;
    if (!exponent && !fraction)
        return sign;
    if (!exponent)
        for (exponent = 1; !(fraction & 0x800000); exponent--)
            fraction <<= 1;
    return sign | (u64)(exponent - 127 + 1023) << 52 | (fraction & 0x7fffff) << 29;
}

/* Returns an operand's base + index * scale + displacement, counted from where its flags say. */
static u64 operand_sum(const struct reading *reading, const struct operand *operand)
{
    u64 index = register_value(reading, operand->index), sum;
    unsigned flags = operand->flags;

    index = flags & OPERAND_INDEX_SIGNED ? (u64)(int)index : flags & OPERAND_INDEX_UNSIGNED ? (unsigned)index : index;
    sum = register_value(reading, operand->base) + index * operand->scale + (u64)operand->displacement;
    sum += flags & OPERAND_RELATIVE ? (uintptr_t)operand : 0;
    return sum + (flags & OPERAND_THREAD ? machine_thread_pointer() : 0);
}

/* Replaces an address with the number of `size` bytes that is there. Returns 0 if that cannot be read. */
static int load(struct reading *reading, u64 *value, unsigned size)
{
    uintptr_t address = (uintptr_t)*value;

    if (!is_readable(reading, address) || !is_readable(reading, address + size - 1))
        return 0;
    *value = little_endian((const unsigned char *)address, size);
    return 1;
}

/* Returns the most bytes of a string that printf would read. It takes a negative precision for none. */
static inline size_t string_limit(const struct operand *operand, const u64 *values)
{
    size_t limit = operand->limit == NO_LIMIT ? SIZE_MAX : operand->limit;

    for (unsigned index = 0; operand->limiters >> index; index++)
        if (operand->limiters >> index & 1 && (size_t)(int)values[index] > limit)
            limit = (size_t)(int)values[index];
    return limit;
}

/* Returns whether a string can be read up to its terminating zero, or for `limit` bytes. */
static inline int is_string(struct reading *reading, uintptr_t address, size_t limit)
{
    for (size_t done = 0, size; done < limit; done += size) {
        if (!is_readable(reading, address + done))
            return 0;
        size = PAGE - (address + done) % PAGE;
        size = size < limit - done ? size : limit - done;
        if (length_up_to((const char *)address + done, size) < size)
            break;
    }
    return 1;
}

#endif
