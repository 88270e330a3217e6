/* Builds the key of a row of `stat`: the number of its name, and an item for each field of --by.
 *
 * Values that are equal give the same words, whatever their types were and wherever their frames' functions were
 * loaded. markpatch/tracing/statistics/keys.py reads the items back.
 */
#ifndef MARKPATCH_KEYS_H
#define MARKPATCH_KEYS_H

#include <string.h>

#include "frames.h"
#include "text.h"
#include "utf8.h"

/* The most bytes of an item, unless it is a label. Each byte of a string may become an escape of four. */
enum { LARGEST_ITEM = 16 + 4 * TRACE_MAX_STRING };
_Static_assert(8 + 8 * TRACE_MAX_FRAMES <= LARGEST_ITEM, "a stack fits");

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

/* Appends a string of the program's, with bytes that are not UTF-8 as \xNN. */
static inline void add_string(struct key *key, const char *text, size_t size)
{
    char *start = (char *)(key->end + 1), *out = start;

    for (const char *end = text + size; text < end;) {
        struct character character = first_character(text, (size_t)(end - text));

        if (character.is_valid) {
            while (character.size--)
                *out++ = *text++;
            continue;
        }
        *out++ = '\\';
        *out++ = 'x';
        *out++ = "0123456789abcdef"[character.point >> 4];
        *out++ = "0123456789abcdef"[character.point & 15];
        text++;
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

/* Appends one of an event's values. */
static inline void add_value(struct key *key, const struct row_plan *plan, const struct value_source *source,
                             const struct event_type *type, const struct event *event)
{
    uint64_t value = event->values[source->index];
    char code = text_at(type, type->codes_at)[source->index];
    const struct label *labels = (const void *)((const char *)plan + source->labels_at), *label;

    if (code == 's' && value == TRACE_NULL_STRING)
        add_item(key, ITEM_NONE, 0);
    else if (code == 's')
        add_string(key, string_of(type, event, source->index), length_of(value));
    else if (code == 'd')
        add_float(key, value);
    else if ((label = find_label(labels, source->label_count, value)))
        add_text(key, (const char *)plan + label->text_at, label->text_size);
    else if (code >= 'a' && (int64_t)value < 0)
        add_number(key, ITEM_NEGATIVE, -value);
    else
        add_number(key, ITEM_NATURAL, value);
}

static inline void add_stack(struct key *key, struct stack stack, const struct table *frames)
{
    add_item(key, ITEM_STACK, 8 * (size_t)(stack.end - stack.next));
    for (; stack.next < stack.end; stack.next++) {
        struct frame_name name;

        memcpy(&name, text_of_frame(frames, stack.next)->text, sizeof name);
        *key->end++ = name.number;
        key->text_size += name.size;
    }
}

/* Builds the key of a span or an event. */
static inline void build_key(struct key *key, const struct row_plan *plan, const struct tally_state *state,
                             const struct event *first, const struct event *last)
{
    key->end = key->words;
    key->text_size = 0;
    *key->end++ = plan->name;
    for (const struct value_source *source = plan->by; source < plan->by + plan->by_count; source++) {
        const struct event *event = source->kind == FROM_LAST ? last : first;

        if (source->kind == FROM_FIRST || source->kind == FROM_LAST)
            add_value(key, plan, source, state->types[entry_of(event)], event);
        else if (source->kind == FROM_PID)
            add_number(key, ITEM_NATURAL, first->pid % (1u << PID_BITS));
        else if (source->kind == FROM_TID)
            add_number(key, ITEM_NATURAL, first->tid);
        else if (source->kind == FROM_DURATION)
            add_difference(key, first->time_ns, last->time_ns);
        else if (source->kind == FROM_STACK)
            add_stack(key, shown_stack(state->frames, first), state->frames);
        else
            add_item(key, source->kind == FROM_NAME ? ITEM_NAME : ITEM_NONE, 0);
    }
}

#endif
