/* The drain: the tool's own loops over events, which Python calls once for thousands of them.
 * markpatch/native/drain.py declares these structures again.
 *
 * Only drain_take and packing.c read bytes that cannot be trusted. The first makes events, which the rest trusts.
 */
#ifndef MARKPATCH_DRAIN_H
#define MARKPATCH_DRAIN_H

#include <stddef.h>

#include "../recorder/buffers.h"

#define DRAIN_PUBLIC __attribute__((visibility("default")))

/* A struct trace_record with its thread. The bytes of its strings, and any details, follow as they do there. */
struct event {
    uint32_t size, entry;
    uint64_t time_ns;
    uint32_t pid, tid;
    uint64_t values[];
};

enum { PART_LEFT = 1, PART_PLUS = 2, PART_SPACE = 4, PART_ALTERNATE = 8, PART_ZEROS = 16, PART_LONG = 32 };
enum { NONE = -1 };

/* Plain text, and then a conversion unless `letter` is 0. */
struct part {
    uint32_t text_at, text_size; /* from the start of the shape */
    int32_t width, precision;    /* NONE, or the fixed amount */
    int32_t width_value, precision_value, value; /* NONE, or the index of a value */
    unsigned char letter, flags, integer_size, spare;
};

/* The events of one name and format. Its texts follow its parts. */
struct shape {
    uint32_t count;       /* of values */
    uint32_t arguments;   /* one less for a function, whose last value is its stack pointer */
    uint32_t strings;     /* how many values are those */
    uint32_t codes_at;    /* for each value a letter of Python's struct; s for a string, and ? for no value */
    uint32_t name_at, name_size;
    uint32_t part_count;
    struct part parts[];
};

static inline const char *text_at(const struct shape *shape, uint32_t at)
{
    return (const char *)shape + at;
}

static inline const struct event *next_event(const struct event *event)
{
    return (const struct event *)(const void *)((const char *)event + event->size);
}

static inline uint32_t entry_of(const struct event *event)
{
    return event->entry & ~TRACE_DETAILED;
}

/* For the few words of an event, this is quicker than memcpy. */
static inline void copy_words(void *to, const void *from, size_t size)
{
    typedef uint64_t __attribute__((may_alias, aligned(1))) word;

    for (size_t index = 0; index < size / sizeof(word); index++)
        ((volatile word *)to)[index] = ((const word *)from)[index]; /* volatile, or this would become a call */
}

/* Of a string, from its value. */
static inline size_t length_of(uint64_t value)
{
    return value == TRACE_NULL_STRING ? 0 : (uint32_t)value;
}

/* Where the bytes of a string start. */
static inline const char *string_of(const struct shape *shape, const struct event *event, uint32_t index)
{
    const char *codes = text_at(shape, shape->codes_at), *at = (const char *)(event->values + shape->count);

    for (uint32_t before = 0; before < index; before++)
        at += codes[before] == 's' ? length_of(event->values[before]) : 0;
    return at;
}

/* The low bytes of a value, widened again. */
static inline uint64_t narrow(uint64_t value, unsigned size, bool is_signed)
{
    unsigned spare = 64 - 8 * size;

    return is_signed ? (uint64_t)((int64_t)(value << spare) >> spare) : value << spare >> spare;
}

/* For an event that has them. Its frames come just before. */
static inline const struct trace_details *details_of(const struct event *event)
{
    return (const struct trace_details *)(const void *)next_event(event) - 1;
}

#endif
