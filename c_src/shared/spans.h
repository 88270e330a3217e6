/* Where a call is timed: the table that pairs the first event of a span with its last.
 *
 * A span is a function's entry and its return, or two events of one thread with names as in span_names.h. The table
 * is used in two places. In a traced process, recorder/selection.c has one for each thread, to judge --where at the
 * hit. In the tool, drain/pairing.h has one for all threads, which serves `stat` and the rest of --where.
 *
 * An event's time is read once, at its hit, by trace_now (recorder/recorder.h). span_duration subtracts two such times.
 *
 * Before including this file, define:
 *   SPAN_SLOTS         how many spans the table has space for
 *   SPAN_CHAINS        how many hash chains it has, a power of two
 *   struct span_start  what is kept of a span's first event
 *
 * This allocates nothing and calls no library. A signal handler may jump out of a hit at any instruction, so the
 * table stays safe to use after a change that was left half done: links are slot numbers, and those that a search
 * follows always lead to a lower one.
 */
#ifndef MARKPATCH_SPANS_H
#define MARKPATCH_SPANS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What the two events of a span have in common. */
struct span_key {
    uint64_t call;     /* for a function, the stack pointer that the call began with; otherwise 0 */
    uint32_t pid, tid; /* both 0 in a table that serves one thread; a function's tid is 0, as fibers move */
    uint32_t stem;     /* a number for the name without its last word: for req_start and req_done, "req" */
    uint32_t words;    /* the WORD_ bit of a first event's last word, such as start; or all that a last event can end */
};

/* A span whose first event has been seen. A link is one more than the index of a slot, or 0 for none. */
struct open_span {
    struct span_key key;
    uint64_t began_ns;
    uint32_t older, newer; /* links to its neighbours in its hash chain */
    bool is_open;
    struct span_start start;
};

/* Slots are taken in order, so the oldest span comes first. A table of zeros is empty. */
struct span_table {
    uint32_t first, end;          /* No span is open outside this range of slots. */
    uint32_t chains[SPAN_CHAINS]; /* a link to the newest span of each */
    struct open_span slots[SPAN_SLOTS];
};

static inline uint32_t *span_chain(struct span_table *table, const struct span_key *key)
{
    /* The pid matters, as the children of one process all have their stacks at the same address. */
    uint64_t thread = (uint64_t)key->tid << 32 ^ (uint64_t)key->pid * 0xc2b2ae3d27d4eb4fu;
    uint64_t hash = (key->call ^ thread ^ (uint64_t)key->stem * 0x85ebca6bu) * 0x9e3779b97f4a7c15u;

    return &table->chains[(hash >> 48) % SPAN_CHAINS];
}

/* Returns the open span that an event with this key ends, or null. Spans of one name nest, so that is the newest. */
static inline struct open_span *span_find(struct span_table *table, const struct span_key *key)
{
    for (uint32_t link = *span_chain(table, key); link; link = table->slots[link - 1].older) {
        struct open_span *span = &table->slots[link - 1];

        if (span->key.call == key->call && span->key.stem == key->stem && span->key.words & key->words &&
            span->key.tid == key->tid && span->key.pid == key->pid && span->is_open)
            return span;
    }
    return NULL;
}

/* Returns how long a span has taken, if it ends at a given time. */
static inline uint64_t span_duration(const struct open_span *span, uint64_t ended_ns)
{
    return ended_ns > span->began_ns ? ended_ns - span->began_ns : 0;
}

/* Whether there is no slot for another span, until span_compact frees some. */
static inline bool span_table_is_full(const struct span_table *table)
{
    return table->end == SPAN_SLOTS;
}

/* Returns the slot of the next span. The caller fills in its key, its time and its start, and calls span_open. */
static inline struct open_span *span_next_slot(struct span_table *table)
{
    struct open_span *span = &table->slots[table->end];

    span->is_open = false; /* It may still hold a span that span_compact has moved. */
    __atomic_signal_fence(__ATOMIC_RELEASE);
    return span;
}

static inline void span_link(struct span_table *table, uint32_t index)
{
    struct open_span *span = &table->slots[index];
    uint32_t *chain = span_chain(table, &span->key);

    span->older = *chain <= index ? *chain : 0;
    span->newer = 0;
    if (span->older)
        table->slots[span->older - 1].newer = index + 1;
    __atomic_signal_fence(__ATOMIC_RELEASE); /* No search finds the span before it is whole. */
    span->is_open = true;
    *chain = index + 1;
}

/* Opens the span that has been written to the next slot. */
static inline void span_open(struct span_table *table)
{
    span_link(table, table->end++);
}

/* Takes a span out of the table, whether it has ended or has been given up. */
static inline void span_close(struct span_table *table, struct open_span *span)
{
    uint32_t end = table->end;

    span->is_open = false;
    *(span->newer ? &table->slots[span->newer - 1].older : span_chain(table, &span->key)) = span->older;
    if (span->older)
        table->slots[span->older - 1].newer = span->newer;
    __atomic_signal_fence(__ATOMIC_RELEASE); /* No slot is reused while a chain leads to it. */
    while (end > table->first && !table->slots[end - 1].is_open)
        end--;
    table->end = end;
}

/* Returns the span that has been open for longest, or null if none is open. */
static inline struct open_span *span_oldest(struct span_table *table)
{
    while (table->first < table->end && !table->slots[table->first].is_open)
        table->first++;
    return table->first < table->end ? &table->slots[table->first] : NULL;
}

/* Forgets all the spans. */
static inline void span_clear(struct span_table *table)
{
    for (uint32_t index = 0; index < SPAN_CHAINS; index++)
        table->chains[index] = 0;
    table->first = table->end = 0;
}

/* Frees the slots of spans that have closed while later ones were open, by moving the open ones together. */
static inline void span_compact(struct span_table *table)
{
    uint32_t first = table->first, end = table->end, kept = 0;

    for (uint32_t index = first; index < end; index++)
        *span_chain(table, &table->slots[index].key) = 0;
    table->first = table->end = 0;
    __atomic_signal_fence(__ATOMIC_RELEASE); /* No search finds a span while it moves. */
    for (uint32_t index = first; index < end; index++) {
        if (!table->slots[index].is_open)
            continue;
        if (kept != index)
            __builtin_memcpy(&table->slots[kept], &table->slots[index], sizeof *table->slots);
        table->end = ++kept;
        span_link(table, kept - 1);
    }
}

#endif
