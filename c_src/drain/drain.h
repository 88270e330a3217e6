/* The drain: a library in the markpatch process (the tool), to which Python hands thousands of events in one call.
 *
 * This header, printing.h and condition.h have all that it shares with Python, which has them in markpatch/layouts. A
 * structure with fields of 64 bits has no padding, so that all ABIs of one pointer size agree on it.
 *
 * Only drain_take and packing.c read bytes that cannot be trusted. drain_take makes events, which the rest trusts.
 */
#ifndef MARKPATCH_DRAIN_H
#define MARKPATCH_DRAIN_H

#include <stddef.h>

#include "../recorder/buffers.h"
#include "../shared/span_names.h"

#define DRAIN_PUBLIC __attribute__((visibility("default")))

/* The kernel's ids take this many bits. Above them, an event's pid has a number for its pid namespace, so that two
 * processes with one id stay apart. */
enum { PID_BITS = 22 };

/* A struct trace_record with the ids of its thread. Its strings and any details follow, as they do in a record. */
struct event {
    uint32_t size, entry;
    uint64_t time_ns;
    uint32_t pid, tid;
    uint64_t values[];
};

enum { PART_LEFT = 1, PART_PLUS = 2, PART_SPACE = 4, PART_ALTERNATE = 8, PART_ZEROS = 16, PART_LONG = 32 };
enum { PART_BARE_DECIMAL = 64 }; /* a %d or a %u of an integer, with no flag, width, precision or labels */
enum { NONE = -1 };

/* One part of a format: plain text, and then a conversion unless `letter` is 0. */
struct part {
    uint32_t text_at, text_size; /* from the start of the event type */
    int32_t width, precision;    /* NONE, or the fixed amount */
    int32_t width_value, precision_value, value; /* NONE, or the index of a value */
    unsigned char letter, flags, integer_size, spare;
    uint32_t labels_at, label_count; /* an array of struct label, in order of value */
};

/* The name that stands for one value of an enumeration. */
struct label {
    uint32_t low, high; /* the halves of the value */
    uint32_t text_at, text_size;
};

/* An event type, as the drain needs it. Its texts follow its parts, and each `_at` is an offset from its start. */
struct event_type {
    uint32_t count;       /* of values */
    uint32_t arguments;   /* `count`, or one less for a function, whose last value is its stack pointer */
    uint32_t strings;     /* how many of the values are strings */
    uint32_t codes_at;    /* for each value a letter of Python's struct; s for a string, and ? for no value */
    uint32_t name_at, name_size;
    uint32_t is_plain;    /* Whatever its values, its text needs no escapes, on a terminal or in JSON. */
    uint32_t part_count;
    struct part parts[];
};

/* events.c: checking, merging and sifting. */

enum { TAKEN, TAKING_UNKNOWN_ENTRY, TAKING_DAMAGED };

/* The job of turning some bytes of one ring into events. It can go on once an unknown entry has been given a type. */
struct taking {
    uint64_t earliest, latest; /* Times are clamped to this range. `earliest` advances with each event. */
    uint32_t size;             /* of the bytes */
    uint32_t starts_before;    /* Only records that start before this offset are taken. */
    uint32_t pid, tid;
    uint32_t taken, written; /* bytes of records, and of events; the output has space for 1.5 times `size` */
    uint32_t entry;          /* after TAKING_UNKNOWN_ENTRY, the catalog entry that has no type yet */
    uint32_t count;          /* of events */
};

/* The events of one thread that are still to be merged. */
struct lane {
    const struct event *next, *end;
};

enum { MERGED_TO_HORIZON, MERGE_EMPTIED_LANE, MERGE_FILLED_OUTPUT };

/* The merge of all the threads of a trace. It goes on from call to call. */
struct merging {
    uint64_t latest;             /* the time of the last event that was merged */
    struct lane *lanes;          /* a heap, which has the lane with the earliest event first; none is empty */
    const struct event *emptied; /* after MERGE_EMPTIED_LANE, the end of that lane */
    uint32_t lane_count;
    uint32_t capacity, written; /* bytes of the output */
    uint32_t count;             /* of the events there */
};

/* The job of copying some of a batch's events. */
struct sieve {
    uint64_t until_ns, most; /* the latest time to keep, and how many events at most, besides gaps */
    uint64_t gaps;           /* how many of those kept are gaps */
    uint32_t count, is_late; /* how many were kept, and whether an event came after `until_ns` */
};

/* text.c: the text of events. */

enum { WIDEST = 4096 };   /* the largest width or precision */
enum { LONGEST = 65536 }; /* the most bytes of one event's text */
enum { ERROR_NAMES = 256 };

/* growing.h: a buffer of events, or of other items, that grows as it needs to. One of zeros is empty. */

struct growing {
    char *data; /* from malloc */
    size_t size, capacity, count;
};

/* entry_values.c: returns that get the named values of their entries. */

enum { JOINED, JOINING_ASKS, JOINING_NO_MEMORY };

/* What becomes of a return of some type, if its call has begun with an event of the type `first_entry`. */
struct join {
    uint64_t carried;      /* a bit for each value that it takes over from that; 0 if it stays as it is */
    int32_t first_entry;   /* NONE ends a list of these */
    uint32_t joined_entry; /* its new type */
};

/* The job of copying some events. It can go on once the join that it has asked for is in `joins`. */
struct joining {
    struct pairing *pairing;
    const struct event_type *const *types;
    const struct join *const *joins; /* by the entry of a return: a list, or null */
    const struct event *next, *end;
    struct growing *out;
    uint32_t first_entry, last_entry; /* after JOINING_ASKS, the two types that have no join yet */
};

/* pairing.h: spans. */

enum { MOST_SPANS_AT_ONCE = 1 << 17 };
enum { ROLE_NONE, ROLE_BEGINS, ROLE_ENDS };

/* The part that the events of one type play in a span. */
struct span_role {
    uint32_t kind; /* a ROLE_ */
    uint32_t stem; /* a number that the two names of a span share */
};

/* The start of a struct pairing, which Python reads and writes. */
struct pairing_state {
    uint64_t forgotten; /* how many spans were given up because too many were open */
    uint64_t most_open; /* from 1 to MOST_SPANS_AT_ONCE */
    uint64_t open_count;
    uint64_t is_out_of_order; /* A span's first event may come after those of the spans inside it. */
    struct span_role roles[TRACE_MAX_ENTRIES];
};

/* A span that has been given up, as drain_pair reports it. */
struct given_up {
    uint64_t index, number; /* of the event that has shown it to be unfinished, and of the span */
};

/* encoding.c: the records of `record --where`. */

/* The job of turning a batch into records. It can go on once the output has been emptied. */
struct encoding {
    uint64_t latest; /* the time of the last record, in this batch or an earlier one */
    const struct event *next, *end;
    uint32_t capacity, written; /* bytes of the output, which has space for the longest record */
};

/* What comes before a thread's records in that output. */
struct thread_records {
    uint32_t pid, tid, size;
};

/* tally.c: the rows of `stat`. */

/* A histogram keeps this many bits of a duration, so the middle of a bucket is within 1.6% of all that is in it. */
enum { DURATION_BITS = 6, PER_OCTAVE = 1 << (DURATION_BITS - 1), OCTAVES = 64 - DURATION_BITS + 2 };
enum { TALLIED, TALLY_ASKS, TALLY_NO_MEMORY };
enum { FROM_NOTHING, FROM_FIRST, FROM_LAST, FROM_NAME, FROM_PID, FROM_TID, FROM_DURATION, FROM_STACK };

/* Where a span or an event has a field of --by or --sum. */
struct value_source {
    uint32_t kind;                   /* a FROM_ */
    uint32_t index;                  /* of the value, in the first or the last event */
    uint32_t labels_at, label_count; /* an array of struct label, in order of value */
};

/* How to count the spans or events of some types. Labels and their texts follow, at offsets from its start. */
struct row_plan {
    uint32_t size; /* in bytes, with all that follows */
    uint32_t name; /* Python's number for the rows' name, from 1 */
    uint32_t by_count;
    struct value_source sum;
    struct value_source by[];
};

/* What the table of frames (frames.h) has as the text of a frame. */
struct frame_name {
    uint32_t number, size; /* Python's number for its name, and the length of that */
};

/* An item of a key starts with its kind and its size in bytes, of 32 bits each. That many bytes follow, padded to whole
 * words. A number's are its magnitude, or the bits of a double. A text's are UTF-8. A stack has a word for each frame,
 * which is the number of its name. ITEM_NAME stands for the row's name. */
enum { ITEM_NONE, ITEM_NAME, ITEM_NATURAL, ITEM_NEGATIVE, ITEM_FLOAT, ITEM_TEXT, ITEM_STACK };

/* One row and its figures. Times are in nanoseconds. */
struct row {
    uint64_t count, unfinished, total, self, least, most;
    uint64_t integers, floats;  /* how many values of each kind --sum has added */
    uint64_t sum_low, sum_high; /* the integers' sum, as a signed number of 128 bits */
    uint64_t float_sum;         /* the bits of a double */
    uint32_t name;
    uint32_t items_size;        /* in bytes; 0 without --by, and in a folded row, which has the keys beyond a limit */
    struct row *next;           /* in the order in which they were made */
    const uint64_t *items;      /* of its key */
    uint64_t *octaves[OCTAVES]; /* the histogram; each is null, or has PER_OCTAVE counts */
};

/* The start of a struct tally, which Python reads and writes. */
struct tally_state {
    uint64_t unbegun;                  /* how many spans have ended whose beginnings were not seen */
    uint32_t most_rows, most_key_text; /* the limits; the second is in bytes, for all keys together */
    uint32_t row_count;
    uint32_t left; /* how many events are still to be counted */
    const struct event *next;
    const struct event_type *const *types;
    const struct event *first, *last; /* the span or the event whose plan is asked for; `last` may be null */
    const struct table *frames;       /* with --by stack, it has every frame of the events so far */
    struct row *rows;                 /* the first */
};

/* Returns one of the texts of an event type, by its offset. */
static inline const char *text_at(const struct event_type *type, uint32_t at)
{
    return (const char *)type + at;
}

static inline const struct event *next_event(const struct event *event)
{
    return (const struct event *)(const void *)((const char *)event + event->size);
}

/* Returns the index of an event's type in the catalog. */
static inline uint32_t entry_of(const struct event *event)
{
    return event->entry & ~TRACE_DETAILED;
}

static inline bool is_gap(const struct event *event)
{
    return entry_of(event) == TRACE_GAP;
}

static inline const struct trace_gap *gap_of(const struct event *event)
{
    return (const struct trace_gap *)(const void *)event->values;
}

/* Copies `size` bytes as 64-bit words. For the few that an event has, this is quicker than memcpy. */
static inline void copy_words(void *to, const void *from, size_t size)
{
    typedef uint64_t __attribute__((may_alias, aligned(1))) word;

    for (size_t index = 0; index < size / sizeof(word); index++)
        ((volatile word *)to)[index] = ((const word *)from)[index]; /* volatile, or this would become a call */
}

/* Returns the length of a string, given its value in an event. */
static inline size_t length_of(uint64_t value)
{
    return value == TRACE_NULL_STRING ? 0 : (uint32_t)value;
}

/* Returns the bytes of the string that is an event's value with this index. */
static inline const char *string_of(const struct event_type *type, const struct event *event, uint32_t index)
{
    const char *codes = text_at(type, type->codes_at), *at = (const char *)(event->values + type->count);

    for (uint32_t before = 0; before < index; before++)
        at += codes[before] == 's' ? length_of(event->values[before]) : 0;
    return at;
}

/* Returns the low `size` bytes of a value, extended to 64 bits. */
static inline uint64_t narrow(uint64_t value, unsigned size, bool is_signed)
{
    unsigned spare = 64 - 8 * size;

    return is_signed ? (uint64_t)((int64_t)(value << spare) >> spare) : value << spare >> spare;
}

/* Returns the details of an event that has TRACE_DETAILED. Its frames come just before them. */
static inline const struct trace_details *details_of(const struct event *event)
{
    return (const struct trace_details *)(const void *)next_event(event) - 1;
}

#endif
