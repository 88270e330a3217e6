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

enum { COVER_CHAINS = 1 << 16, LEAST_STRETCHES = 4 };
enum { MOST_UNORDERED_STRETCHES = 1 << 16 }; /* that a cover keeps apart for first events which may still come */

/* Some time in which `covered` nanoseconds were inside spans. No open span began in it, unless all of it is covered. */
struct stretch {
    uint64_t began_ns, ended_ns, covered;
};

struct cover {
    struct cover *next; /* in its hash chain */
    const struct sums *row; /* null for the spans of all rows */
    uint32_t pid, tid;
    uint32_t count, capacity;
    struct stretch *stretches; /* in order of time */
};

/* The covers of one `stat`. A table of zeros is empty. */
struct covers {
    size_t count, most;
    struct cover *chains[COVER_CHAINS];
};

/* Frees the covers of the threads that have no open span; or all, if `pairing` is null. */
static inline void free_covers(struct covers *covers, struct pairing *pairing)
{
    for (size_t index = 0; covers->count && index < COVER_CHAINS; index++) {
        for (struct cover **link = &covers->chains[index], *cover; (cover = *link);) {
            struct event ids = {.pid = cover->pid, .tid = cover->tid};
            const struct thread *thread = pairing ? thread_of(pairing, &ids) : NULL;

            if (thread && thread->newest) {
                link = &cover->next;
                continue;
            }
            *link = cover->next;
            free(cover->stretches);
            free(cover);
            covers->count--;
        }
    }
    covers->most = 2 * covers->count + COVER_CHAINS;
}

/* Returns a thread's cover for a row, or null if there is no memory. The thread has an open span. */
static inline struct cover *cover_of(struct covers *covers, struct pairing *pairing, const struct thread *thread,
                                     const struct sums *row)
{
    uint64_t hash = ((uint64_t)(uintptr_t)row ^ (uint64_t)thread->tid << 32) * 0x9e3779b97f4a7c15u;
    struct cover **chain = &covers->chains[hash >> 48], *cover = *chain;

    while (cover && (cover->row != row || cover->tid != thread->tid || cover->pid != thread->pid))
        cover = cover->next;
    if (cover)
        return cover;
    if (covers->count >= covers->most)
        free_covers(covers, pairing);
    if (!(cover = malloc(sizeof *cover)))
        return NULL;
    *cover = (struct cover){*chain, row, thread->pid, thread->tid, 0, 0, NULL};
    covers->count++;
    return *chain = cover;
}

/* Joins the neighbours among a cover's oldest `count` stretches that every open span has both or neither of. */
static inline void join_stretches(struct cover *cover, uint32_t count, const struct thread *thread)
{
    struct stretch *all = cover->stretches, *kept = all + count - 1; /* Those from `kept` on are done. */
    struct begun *open = thread->newest;

    for (uint32_t index = count - 1; index--;) {
        while (open && first_event(open)->time_ns >= kept->ended_ns)
            open = open->older;
        if (open && first_event(open)->time_ns > all[index].began_ns)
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
static inline bool cover_span(struct covers *covers, struct pairing *pairing, const struct sums *row,
                              const struct open_span *span, uint64_t duration, uint64_t *sum)
{
    const struct thread *thread = span->start.begun->thread;
    struct cover *cover = cover_of(covers, pairing, thread, row);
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
    if (cover->count == cover->capacity && !make_space(cover, pairing, thread))
        return false;
    cover->stretches[cover->count++] = (struct stretch){began_ns, began_ns + duration, duration};
    *sum += duration > inside ? duration - inside : 0;
    return true;
}

#endif
