/* Counts each moment of a thread once, for the total and the self time of `stat`.
 *
 * A cover is the time that one thread has spent in spans that have ended: in any span, or in those of one row. A span
 * that ends adds to a cover only those of its moments that are not in it yet. What it adds to the thread's whole cover
 * is its self time, and what it adds to its row's is its part of the total, which recursion thus cannot inflate.
 *
 * This goes by times alone. So it needs no stack of calls, which a longjmp, a fiber or --where would upset.
 */
#ifndef MARKPATCH_COVERS_H
#define MARKPATCH_COVERS_H

#include "pairing.h"
#include "table.h"

enum { SPARE_COVERS = 1 << 16, LEAST_STRETCHES = 4 };
enum { MOST_UNORDERED_STRETCHES = 1 << 16 }; /* that a cover keeps apart for first events which may still come */
/* Freeing and joining only save memory. So that they take no time in proportion to a thread's open spans, they look at
 * no more than this many for each cover, and for each stretch. */
enum { SPANS_SEEN_FOR_COVER = 64, SPANS_SEEN_FOR_STRETCH = 8 };

/* Some time in which `covered` nanoseconds were inside spans. No open span began in it, unless all of it is covered. */
struct stretch {
    uint64_t began_ns, ended_ns, covered;
};

struct cover {
    uint32_t pid, tid;
    uint32_t name; /* that of its row, or 0 for the spans of all rows */
    uint32_t count, capacity;
    struct stretch *stretches; /* in order of time */
};

/* The covers of one `stat`. */
struct covers {
    struct pairing *pairing;
    struct table table;                     /* by row and thread */
    size_t most;                            /* At this many, those that can no longer matter are freed. */
    uint32_t span_names[TRACE_MAX_ENTRIES]; /* the name of the rows, for each type of first event that has come */
};

/* Returns whether a span that is yet to end may have moments in a cover. A process that exits inside a call leaves that
 * open for good, and should not keep a cover for every function that it has called. */
static inline bool may_matter(const struct covers *covers, const struct cover *cover)
{
    struct event ids = {.pid = cover->pid, .tid = cover->tid};
    const struct thread *thread = thread_of(covers->pairing, &ids);
    struct begun *open = thread ? thread->newest : NULL;

    if (!cover->name || covers->pairing->state.is_out_of_order)
        return open;
    for (unsigned seen = 0; open && seen < SPANS_SEEN_FOR_COVER; seen++, open = open->older)
        if (covers->span_names[entry_of(first_event(open))] == cover->name)
            return true;
    return open;
}

/* Frees a cover's stretches unless it may matter, and returns whether it has. With no `covers`, it always does. */
static inline bool release_cover(void *cover, void *covers)
{
    if (covers && may_matter(covers, cover))
        return false;
    free(((struct cover *)cover)->stretches);
    return true;
}

static inline void free_covers(struct covers *covers)
{
    table_sweep(&covers->table, release_cover, NULL);
    table_free(&covers->table);
}

/* Returns a thread's cover for a row, or null if there is no memory. The thread has an open span. */
static inline struct cover *cover_of(struct covers *covers, const struct thread *thread, const struct row *row)
{
    uint64_t key[] = {(uintptr_t)row, (uint64_t)thread->pid << 32 | thread->tid};
    struct cover *cover = table_find(&covers->table, key, 2);

    if (cover)
        return cover;
    if (covers->table.count >= covers->most) {
        table_sweep(&covers->table, release_cover, covers);
        covers->most = 2 * covers->table.count + SPARE_COVERS;
    }
    if ((cover = table_add(&covers->table, key, 2, sizeof *cover)))
        *cover = (struct cover){thread->pid, thread->tid, row ? row->name : 0, 0, 0, NULL};
    return cover;
}

/* Joins the neighbours among a cover's oldest `count` stretches that every open span has both or neither of. */
static inline void join_stretches(struct cover *cover, uint32_t count, const struct thread *thread)
{
    struct stretch *all = cover->stretches, *kept = all + count - 1; /* Those from `kept` on are done. */
    struct begun *open = thread->newest;
    uint64_t steps_left = (uint64_t)SPANS_SEEN_FOR_STRETCH * count;

    for (uint32_t index = count - 1; index--;) {
        for (; steps_left && open && first_event(open)->time_ns >= kept->ended_ns; steps_left--)
            open = open->older;
        if (!steps_left || (open && first_event(open)->time_ns > all[index].began_ns))
            *--kept = all[index];
        else
            *kept = (struct stretch){all[index].began_ns, kept->ended_ns, all[index].covered + kept->covered};
    }
    cover->count -= (uint32_t)(kept - all);
    for (uint32_t index = 0; index < cover->count; index++)
        all[index] = kept[index];
}

/* Makes space for another stretch in a full cover. Returns false if there is no memory. */
static inline bool make_space(struct cover *cover, const struct pairing *pairing, const struct thread *thread)
{
    uint32_t capacity = cover->capacity ? 2 * cover->capacity : LEAST_STRETCHES;
    struct stretch *larger;

    if (!pairing->state.is_out_of_order && cover->count)
        join_stretches(cover, cover->count, thread);
    else if (cover->count >= 2 * MOST_UNORDERED_STRETCHES)
        join_stretches(cover, cover->count - MOST_UNORDERED_STRETCHES, thread);
    if (cover->count < cover->capacity - cover->capacity / 4)
        return true;
    if (!(larger = realloc(cover->stretches, capacity * sizeof *larger)))
        return false;
    cover->stretches = larger;
    cover->capacity = capacity;
    return true;
}

/* Adds a span that is ending to a cover, and adds to `*sum` how many of its nanoseconds are new there. Returns false if
 * there is no memory. */
static inline bool cover_span(struct covers *covers, const struct row *row, const struct open_span *span,
                              uint64_t duration, uint64_t *sum)
{
    const struct thread *thread = span->start.begun->thread;
    struct cover *cover = cover_of(covers, thread, row);
    uint64_t began_ns = span->began_ns, inside = 0;

    if (!cover)
        return false;
    while (cover->count && cover->stretches[cover->count - 1].began_ns >= began_ns)
        inside += cover->stretches[--cover->count].covered;
    if (cover->count && cover->stretches[cover->count - 1].ended_ns > began_ns) { /* The spans overlap. */
        struct stretch *earlier = &cover->stretches[cover->count - 1];
        uint64_t shared = earlier->ended_ns - began_ns;

        shared = shared < earlier->covered ? shared : earlier->covered;
        *earlier = (struct stretch){earlier->began_ns, began_ns, earlier->covered - shared};
        inside += shared;
    }
    if (cover->count == cover->capacity && !make_space(cover, covers->pairing, thread))
        return false;
    cover->stretches[cover->count++] = (struct stretch){began_ns, began_ns + duration, duration};
    *sum += duration > inside ? duration - inside : 0;
    return true;
}

/* Returns whether no other span of a row's name is open in a span's thread, nor can come to overlap it. */
static inline bool is_alone_of_its_name(const struct covers *covers, const struct row *row, struct begun *begun)
{
    struct begun *open = begun->older;

    if (begun->newer || covers->pairing->state.is_out_of_order)
        return false;
    for (unsigned seen = 0; open && seen < SPANS_SEEN_FOR_STRETCH; seen++, open = open->older)
        if (covers->span_names[entry_of(first_event(open))] == row->name)
            return false;
    return !open;
}

/* Adds a span that is ending to its row's self time and total. Returns false if there is no memory.
 *
 * A span that overlaps no other of its row needs no cover there. With thousands of keys, each would miss the cache. */
static inline bool add_times(struct covers *covers, struct row *row, const struct open_span *span, uint64_t duration)
{
    uint64_t self = 0;

    if (!cover_span(covers, NULL, span, duration, &self))
        return false;
    row->self += self;
    if (self < duration || !is_alone_of_its_name(covers, row, span->start.begun))
        return cover_span(covers, row, span, duration, &row->total);
    row->total += duration;
    return true;
}

#endif
