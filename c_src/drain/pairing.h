/* The tool's table of open spans (shared/spans.h), for the events of all threads. It keeps a copy of each first event.
 *
 * tally.c uses these functions for `stat`, selection.c for --where, tree.c for --tree and entry_values.c for returns.
 * pairing.c offers them to Python, for the timeline.
 */
#ifndef MARKPATCH_PAIRING_H
#define MARKPATCH_PAIRING_H

#include <stdlib.h>

#include "drain.h"

/* The table is compacted once it has this many more closed slots than open ones. */
enum { SPARE_SLOTS = 1024 };
enum { SPAN_SLOTS = 2 * MOST_SPANS_AT_ONCE + SPARE_SLOTS, SPAN_CHAINS = 1 << 16 };

enum { THREAD_CHAINS = 1 << 16 };

/* A thread in which spans have begun. */
struct thread {
    struct thread *next; /* in its hash chain */
    uint32_t pid, tid;
    struct begun *newest, *newest_call; /* of its open spans, and of those which are calls of functions */
    uint32_t marked_count;              /* of the others */
};

/* An open span's place among those of its thread. A copy of its first event follows. */
struct begun {
    _Alignas(8) struct begun *older;
    struct begun *newer;
    struct begun *older_call, *newer_call; /* only in a call */
    uint64_t lowest_call;                  /* Neither it nor an older call has a lower stack pointer. */
    struct thread *thread;
    uint64_t number; /* Spans are numbered from 1, in the order in which they begin. */
    uint64_t call;
    uint32_t stem, slot; /* `slot` is its index in the table */
    int verdict;         /* that of --where on its first event; only selection.c sets this */
};

/* What the table keeps of a span's first event. */
struct span_start {
    struct begun *begun; /* from malloc */
};

#include "../shared/spans.h"

/* The open spans of one trace. */
struct pairing {
    struct pairing_state state;
    uint64_t begun_count;
    struct begun *spare; /* that of the span which was closed last; the next can usually reuse its memory */
    size_t thread_count, most_threads;
    struct thread *threads[THREAD_CHAINS];
    struct span_table table;
};

static inline struct event *first_event(struct begun *begun)
{
    return (struct event *)(void *)(begun + 1);
}

static inline struct thread **thread_chain(struct pairing *pairing, const struct event *event)
{
    return &pairing->threads[(event->tid + (event->pid >> PID_BITS)) % THREAD_CHAINS];
}

/* Returns an event's thread, or null if it is not known. */
static inline struct thread *thread_of(struct pairing *pairing, const struct event *event)
{
    struct thread *thread = *thread_chain(pairing, event);

    while (thread && (thread->tid != event->tid || thread->pid != event->pid))
        thread = thread->next;
    return thread;
}

/* Forgets the threads that have no open span. */
static inline void free_idle_threads(struct pairing *pairing)
{
    for (size_t index = 0; pairing->thread_count && index < THREAD_CHAINS; index++) {
        for (struct thread **link = &pairing->threads[index], *thread; (thread = *link);) {
            if (thread->newest) {
                link = &thread->next;
                continue;
            }
            *link = thread->next;
            free(thread);
            pairing->thread_count--;
        }
    }
    pairing->most_threads = 2 * pairing->thread_count + THREAD_CHAINS;
}

/* Adds an event's thread. Returns null if there is no memory. */
static inline struct thread *add_thread(struct pairing *pairing, const struct event *event)
{
    struct thread *thread = malloc(sizeof *thread), **chain = thread_chain(pairing, event);

    if (!thread)
        return NULL;
    if (pairing->thread_count >= pairing->most_threads)
        free_idle_threads(pairing);
    *thread = (struct thread){*chain, event->pid, event->tid, NULL, NULL, 0};
    pairing->thread_count++;
    return *chain = thread;
}

static inline const struct span_role *role_of(const struct pairing *pairing, const struct event *event)
{
    return &pairing->state.roles[entry_of(event)];
}

/* Returns the key of an event that begins or ends a span. Python has judged the names, so any last word will do.
 *
 * A call is known by its frame alone, which no other thread of its process has. So its fiber may change threads. */
static inline struct span_key key_of(const struct pairing *pairing, const struct event_type *const *types,
                                     const struct event *event)
{
    const struct event_type *type = types[entry_of(event)];
    uint64_t call = type->arguments < type->count ? event->values[type->arguments] : 0;

    return (struct span_key){call, event->pid, call ? 0 : event->tid, role_of(pairing, event)->stem, UINT32_MAX};
}

/* Returns the span that must be given up before one with this key begins, or null.
 *
 * That is an earlier call with the same stack pointer, which an exception or a longjmp has left. Otherwise, if too many
 * spans are open, it is the oldest, and `is_forgotten` is set. */
static inline struct open_span *displaced_span(struct pairing *pairing, const struct span_key *key, bool *is_forgotten)
{
    struct open_span *earlier_call = key->call ? span_find(&pairing->table, key) : NULL;

    *is_forgotten = !earlier_call && pairing->state.open_count >= pairing->state.most_open;
    return *is_forgotten ? span_oldest(&pairing->table) : earlier_call;
}

/* Returns whether a span's last event may be in a gap. `role` is that of the missing events, if they have only one. */
static inline bool is_in_gap(const struct begun *begun, const struct trace_gap *gap, const struct span_role *role)
{
    return begun->call >= gap->lowest && begun->call <= gap->highest && (!role || begun->stem == role->stem);
}

/* Returns a span that must be given up at a gap, because its last event may be missing; or null. */
static inline struct open_span *span_in_gap(struct pairing *pairing, const struct event *event)
{
    const struct trace_gap *gap = gap_of(event);
    const struct span_role *role = gap->entry < TRACE_GAP ? &pairing->state.roles[gap->entry] : NULL;
    const struct thread *thread = thread_of(pairing, event);

    if (role && role->kind == ROLE_NONE)
        return NULL;
    if (role && gap->lowest == gap->highest) {
        struct span_key key = {gap->lowest, event->pid, gap->lowest ? 0 : event->tid, role->stem, UINT32_MAX};

        return span_find(&pairing->table, &key);
    }
    if (!thread)
        return NULL;
    if (!gap->lowest && thread->marked_count) {
        for (const struct begun *begun = thread->newest; begun; begun = begun->older)
            if (is_in_gap(begun, gap, role))
                return &pairing->table.slots[begun->slot];
        return NULL;
    }
    /* A program may drop events all the time, so this passes over neither its markers' spans nor its outer calls. */
    for (const struct begun *call = thread->newest_call; call && call->lowest_call <= gap->highest;
         call = call->older_call)
        if (is_in_gap(call, gap, role))
            return &pairing->table.slots[call->slot];
    return NULL;
}

/* Returns a span that must be given up at an event with this key, or null. Release it, and then ask again. */
static inline struct open_span *span_to_give_up(struct pairing *pairing, const struct span_key *key,
                                                const struct event *event)
{
    struct open_span *span;
    bool is_forgotten;

    if (role_of(pairing, event)->kind != ROLE_BEGINS)
        return is_gap(event) ? span_in_gap(pairing, event) : NULL;
    span = displaced_span(pairing, key, &is_forgotten);
    pairing->state.forgotten += is_forgotten;
    return span;
}

/* Makes a span the newest of its thread. */
static inline void link_to_thread(struct begun *begun, struct thread *thread)
{
    begun->thread = thread;
    if ((begun->older = thread->newest))
        begun->older->newer = begun;
    thread->newest = begun;
    if (!begun->call) {
        thread->marked_count++;
        return;
    }
    begun->lowest_call = begun->call;
    if ((begun->older_call = thread->newest_call)) {
        begun->older_call->newer_call = begun;
        if (begun->older_call->lowest_call < begun->call)
            begun->lowest_call = begun->older_call->lowest_call;
    }
    thread->newest_call = begun;
}

static inline void unlink_from_thread(struct begun *begun)
{
    *(begun->newer ? &begun->newer->older : &begun->thread->newest) = begun->older;
    if (begun->older)
        begun->older->newer = begun->newer;
    if (!begun->call) {
        begun->thread->marked_count--;
        return;
    }
    *(begun->newer_call ? &begun->newer_call->older_call : &begun->thread->newest_call) = begun->older_call;
    if (begun->older_call)
        begun->older_call->newer_call = begun->newer_call;
}

/* Opens a span. Returns false if there is no memory. */
static inline bool begin_span(struct pairing *pairing, const struct span_key *key, const struct event *event)
{
    struct span_table *table = &pairing->table;
    struct thread *thread = thread_of(pairing, event);
    struct begun *begun = pairing->spare;
    struct open_span *span;

    if (!thread && !(thread = add_thread(pairing, event)))
        return false;
    if (begun && first_event(begun)->size == event->size)
        pairing->spare = NULL;
    else if (!(begun = malloc(sizeof *begun + event->size)))
        return false;
    if (table->end >= 2 * pairing->state.open_count + SPARE_SLOTS) {
        span_compact(table);
        for (uint32_t index = 0; index < table->end; index++)
            table->slots[index].start.begun->slot = index;
    }
    *begun = (struct begun){.number = ++pairing->begun_count, .call = key->call, .stem = key->stem, .slot = table->end};
    copy_words(first_event(begun), event, event->size);
    link_to_thread(begun, thread);
    span = span_next_slot(table);
    span->key = *key;
    span->began_ns = event->time_ns;
    span->start.begun = begun;
    span_open(table);
    pairing->state.open_count++;
    return true;
}

/* Returns the span that begin_span has just opened. */
static inline struct begun *newest_span(struct pairing *pairing)
{
    return pairing->table.slots[pairing->table.end - 1].start.begun;
}

/* Closes a span that has ended or has been given up. */
static inline void release_span(struct pairing *pairing, struct open_span *span)
{
    struct begun *begun = span->start.begun;

    unlink_from_thread(begun);
    if (pairing->spare)
        free(pairing->spare);
    pairing->spare = begun;
    pairing->state.open_count--;
    span_close(&pairing->table, span);
}

#endif
