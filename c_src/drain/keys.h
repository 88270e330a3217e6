/* Builds the key of a row of `stat`: the number of its name, and an item for each field of --by.
 *
 * Values that are equal give the same words, whatever their types were and wherever their frames' functions were
 * loaded. markpatch/tracing/statistics/keys.py reads the items back.
 */
#ifndef MARKPATCH_KEYS_H
#define MARKPATCH_KEYS_H

#include <string.h>

#include "drain.h"
#include "table.h"

/* The most bytes of an item, unless it is a label. Each byte of a string may become an escape of four. */
enum { LARGEST_ITEM = 16 + 4 * TRACE_MAX_STRING };
_Static_assert(8 + 16 * TRACE_MAX_FRAMES <= LARGEST_ITEM, "a stack fits");

/* A key in the making. */
struct key {
    uint64_t *words, *end;
    size_t text_size;  /* the bytes of its texts and of its frames' names */
    bool keeps_floats; /* Otherwise a float that is a whole number becomes that integer, since the two are equal. */
};

/* Appends the first word of an item. */
static inline void add_item(struct key *key, uint32_t kind, size_t size)
{
    *key->end++ = kind | (uint64_t)size << 32;
}

static inline void add_number(struct key *key, uint32_t kind, uint64_t word)
{
    add_item(key, kind, sizeof word);
    *key->end++ = word;
}

static inline void add_difference(struct key *key, uint64_t from, uint64_t to)
{
    add_number(key, to < from ? ITEM_NEGATIVE : ITEM_NATURAL, to < from ? from - to : to - from);
}

/* Completes an item of text, whose bytes have been written after the place of its first word. */
static inline void end_text(struct key *key, size_t size)
{
    add_item(key, ITEM_TEXT, size);
    for (size_t index = size; index % 8; index++)
        ((char *)key->end)[index] = 0;
    key->end += (size + 7) / 8;
    key->text_size += size;
}

static inline void add_text(struct key *key, const char *text, size_t size)
{
    memcpy(key->end + 1, text, size);
    end_text(key, size);
}

/* Returns how many bytes the first character of a text has, or 0 if that is not valid UTF-8. */
static inline size_t character_size(const unsigned char *text, size_t left)
{
    unsigned first = text[0];
    size_t size = first < 0x80 ? 1 : first < 0xc2 ? 0 : first < 0xe0 ? 2 : first < 0xf0 ? 3 : first < 0xf5 ? 4 : 0;
    unsigned least = first == 0xe0 ? 0xa0 : first == 0xf0 ? 0x90 : 0x80; /* for the second byte */
    unsigned most = first == 0xed ? 0x9f : first == 0xf4 ? 0x8f : 0xbf;

    if (size > left || (size > 1 && (text[1] < least || text[1] > most)))
        return 0;
    for (size_t index = 2; index < size; index++)
        if ((text[index] & 0xc0) != 0x80)
            return 0;
    return size;
}

/* Appends a string of the program's, with bytes that are not UTF-8 as \xNN. */
static inline void add_string(struct key *key, const char *string, size_t size)
{
    const unsigned char *text = (const unsigned char *)string, *end = text + size;
    char *start = (char *)(key->end + 1), *out = start;

    while (text < end) {
        size_t valid = character_size(text, (size_t)(end - text));

        if (!valid) {
            *out++ = '\\', *out++ = 'x';
            *out++ = "0123456789abcdef"[*text >> 4], *out++ = "0123456789abcdef"[*text & 15];
            text++;
        }
        while (valid--)
            *out++ = (char)*text++;
    }
    end_text(key, (size_t)(out - start));
}

/* Appends a double. A NaN is unequal to itself, so it becomes a text. */
static inline void add_float(struct key *key, uint64_t bits)
{
    double value, magnitude;

    memcpy(&value, &bits, sizeof value);
    magnitude = value < 0 ? -value : value;
    if (value != value)
        add_text(key, "nan", 3);
    else if (!key->keeps_floats && magnitude < 0x1p64 && (double)(uint64_t)magnitude == magnitude)
        add_number(key, value < 0 ? ITEM_NEGATIVE : ITEM_NATURAL, (uint64_t)magnitude);
    else
        add_number(key, ITEM_FLOAT, bits);
}

/* Returns the label that a source has for a value, or null. */
static inline const struct label *label_for(const struct row_plan *plan, const struct value_source *source,
                                            uint64_t value)
{
    const struct label *labels = (const struct label *)(const void *)((const char *)plan + source->labels_at);

    for (uint32_t low = 0, high = source->label_count; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        uint64_t found = labels[middle].low | (uint64_t)labels[middle].high << 32;

        if (found == value)
            return &labels[middle];
        if (found < value)
            low = middle + 1;
        else
            high = middle;
    }
    return NULL;
}

/* Appends one of an event's values. */
static inline void add_value(struct key *key, const struct row_plan *plan, const struct value_source *source,
                             const struct event_type *type, const struct event *event)
{
    uint64_t value = event->values[source->index];
    char code = text_at(type, type->codes_at)[source->index];
    const struct label *label;

    if (code == 's' && value == TRACE_NULL_STRING)
        add_item(key, ITEM_NONE, 0);
    else if (code == 's')
        add_string(key, string_of(type, event, source->index), length_of(value));
    else if (code == 'd')
        add_float(key, value);
    else if ((label = label_for(plan, source, value)))
        add_text(key, (const char *)plan + label->text_at, label->text_size);
    else if (code >= 'a' && (int64_t)value < 0)
        add_number(key, ITEM_NEGATIVE, -value);
    else
        add_number(key, ITEM_NATURAL, value);
}

/* Appends an event's stack. Returns a frame that is not in `frame_names` yet, or null once it is done. */
static inline const struct trace_frame *add_stack(struct key *key, const struct table *frame_names,
                                                  const struct event *event)
{
    static const struct frame_name unnamed;
    size_t count = event->entry & TRACE_DETAILED ? (size_t)details_of(event)->frame_count : 0;
    const struct trace_frame *frame = (const struct trace_frame *)(const void *)details_of(event) - count;
    uint64_t *start = key->end + 1, *out = start;

    for (; count--; frame++) {
        uint64_t place[] = {frame->module, frame->address};
        const struct frame_name *name = frame->module ? table_find(frame_names, place, 2) : &unnamed;

        if (!name)
            return frame;
        if (name->is_left_out_at_top && out == start)
            continue;
        *out++ = name->number;
        *out++ = name->number ? 0 : frame->address;
        key->text_size += name->number ? name->size : 2 * sizeof frame->address;
    }
    add_item(key, ITEM_STACK, 8 * (size_t)(out - start));
    key->end = out;
    return NULL;
}

/* Builds the key of a span or an event. Returns a frame that is not in `frame_names` yet, or null once it is done. */
static inline const struct trace_frame *build_key(struct key *key, const struct row_plan *plan,
                                                  const struct event_type *const *types,
                                                  const struct table *frame_names, const struct event *first,
                                                  const struct event *last)
{
    const struct trace_frame *unknown = NULL;

    key->end = key->words;
    key->text_size = 0;
    *key->end++ = plan->name;
    for (const struct value_source *source = plan->by; source < plan->by + plan->by_count && !unknown; source++) {
        const struct event *event = source->kind == FROM_LAST ? last : first;

        if (source->kind == FROM_FIRST || source->kind == FROM_LAST)
            add_value(key, plan, source, types[entry_of(event)], event);
        else if (source->kind == FROM_PID)
            add_number(key, ITEM_NATURAL, first->pid % (1u << PID_BITS));
        else if (source->kind == FROM_TID)
            add_number(key, ITEM_NATURAL, first->tid);
        else if (source->kind == FROM_DURATION)
            add_difference(key, first->time_ns, last->time_ns);
        else if (source->kind == FROM_STACK)
            unknown = add_stack(key, frame_names, first);
        else
            add_item(key, source->kind == FROM_NAME ? ITEM_NAME : ITEM_NONE, 0);
    }
    return unknown;
}

#endif
