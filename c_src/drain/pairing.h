/* The tool's table of open spans (shared/spans.h), for the events of all threads. It keeps a copy of each first event.
 *
 * tally.c uses these functions for `stat`, and pairing.c offers them to Python for --where.
 */
#ifndef MARKPATCH_PAIRING_H
#define MARKPATCH_PAIRING_H

#include <stdlib.h>

#include "drain.h"

/* The table is compacted once it has this many more closed slots than open ones. */
enum { SPARE_SLOTS = 1024 };
enum { SPAN_SLOTS = 2 * MOST_SPANS_AT_ONCE + SPARE_SLOTS, SPAN_CHAINS = 1 << 16 };

/* What the table keeps of a span's first event. */
struct span_start {
    struct event *event; /* from malloc */
    uint64_t number;     /* Spans are numbered from 1, in the order in which they begin. */
};

#include "../shared/spans.h"

/* The open spans of one trace. */
struct pairing {
    struct pairing_state state;
    uint64_t begun_count;
    uint32_t open_count;
    struct event *spare; /* the first event of the span that was closed last; the next can usually reuse its memory */
    struct span_table table;
};

static inline const struct span_role *role_of(const struct pairing *pairing, const struct event *event)
{
    return &pairing->state.roles[entry_of(event)];
}

/* Returns the key of an event that begins or ends a span. Python has judged the names, so any last word will do. */
static inline struct span_key key_of(const struct pairing *pairing, const struct event_type *const *types,
                                     const struct event *event)
{
    const struct event_type *type = types[entry_of(event)];
    uint64_t call = type->arguments < type->count ? event->values[type->arguments] : 0;

    return (struct span_key){call, event->pid, event->tid, role_of(pairing, event)->stem, UINT32_MAX};
}

/* Returns the span that must be given up before one with this key begins, or null.
 *
 * That is an earlier call with the same stack pointer, which an exception or a longjmp has left. Otherwise, if too many
 * spans are open, it is the oldest, and `is_forgotten` is set. */
static inline struct open_span *displaced_span(struct pairing *pairing, const struct span_key *key, bool *is_forgotten)
{
    struct open_span *earlier_call = key->call ? span_find(&pairing->table, key) : NULL;

    *is_forgotten = !earlier_call && pairing->open_count >= pairing->state.most_open;
    return *is_forgotten ? span_oldest(&pairing->table) : earlier_call;
}

/* Opens a span. Returns false if there is no memory. */
static inline bool begin_span(struct pairing *pairing, const struct span_key *key, const struct event *event)
{
    struct event *copy = pairing->spare;
    struct open_span *span;

    if (copy && copy->size == event->size)
        pairing->spare = NULL;
    else if (!(copy = malloc(event->size)))
        return false;
    copy_words(copy, event, event->size);
    if (pairing->table.end >= 2 * pairing->open_count + SPARE_SLOTS)
        span_compact(&pairing->table);
    span = span_next_slot(&pairing->table);
    span->key = *key;
    span->began_ns = event->time_ns;
    span->start = (struct span_start){copy, ++pairing->begun_count};
    span_open(&pairing->table);
    pairing->open_count++;
    return true;
}

/* Closes a span that has ended or has been given up. */
static inline void release_span(struct pairing *pairing, struct open_span *span)
{
    if (pairing->spare)
        free(pairing->spare);
    pairing->spare = span->start.event;
    pairing->open_count--;
    span_close(&pairing->table, span);
}

#endif
