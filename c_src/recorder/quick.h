/* The steps of every hit, to be inlined: finding its plan and its writer, taking room in the ring, and the time. */
#ifndef MARKPATCH_QUICK_H
#define MARKPATCH_QUICK_H

#include <markpatch/notes.h>

#include "recorder.h"

#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

enum { PREFETCHED = 1024 }; /* bytes ahead; the tool's processor has read those lines, and must give them up */

/* Null if it has not been met at these addresses. */
static inline const struct trace_plan *known_plan(const struct trace_session *session, const char *name, const char *format)
{
    /* Pairs with the exchange in markpatch_trace_learn_use. */
    const struct trace_use *use = __atomic_load_n(&session->uses[trace_bucket((uintptr_t)name)], __ATOMIC_ACQUIRE);

    for (; use; use = use->next)
        if (__builtin_expect(use->format == format && use->name == name, 1))
            return use->plan;
    return NULL;
}

static inline const struct trace_plan *plan_for(struct trace_session *session, const char *name, const char *format)
{
    const struct trace_plan *plan = known_plan(session, name, format);

    return plan ? plan : markpatch_trace_learn_use(session, name, format);
}

/* Null unless it is plain at a glance. writers.c says why these tests show that it is this thread's. */
static inline MARKPATCH_UNCHECKED struct trace_writer *own_writer(const struct trace_session *session,
                                                                  uintptr_t thread_pointer, const uintptr_t *hit)
{
    struct trace_writer *writer = __atomic_load_n(&session->recent[trace_bucket(thread_pointer)], __ATOMIC_RELAXED);

    if (UNLIKELY(!writer || writer->thread_pointer != thread_pointer ||
                 (uintptr_t)hit - writer->stack_low >= writer->stack_size || *writer->tid_word != writer->tid ||
                 writer->serial != *session->serial || writer->ring->tid != writer->tid))
        return NULL;
    return writer;
}

static inline void begin_hit(struct trace_writer *writer, const uintptr_t *hit)
{
    __atomic_store_n(&writer->hit, hit, __ATOMIC_RELAXED);
    /* Makes the tool hold back later events while this thread is preempted with a time in hand. */
    __atomic_store_n(&writer->ring->busy, 1, __ATOMIC_RELAXED);
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with a signal handler's load of hit */
}

static inline void end_hit(struct trace_writer *writer)
{
    __atomic_store_n(&writer->ring->busy, 0, __ATOMIC_RELEASE); /* pairs with the tool's load in Buffers.is_busy */
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with a signal handler's load of hit */
    __atomic_store_n(&writer->hit, NULL, __ATOMIC_RELAXED);
}

/* Where the next record goes, or null if it does not fit. */
static inline struct trace_record *reserve(struct trace_writer *writer, uint32_t size)
{
    uint32_t head = writer->ring->head;
    char *at = writer->data + (head & (writer->size - 8));

    if (UNLIKELY(size > writer->limit - head) && !markpatch_trace_find_room(writer, at, size))
        return NULL;
    __builtin_prefetch(at + PREFETCHED, 1);
    return (struct trace_record *)(void *)at;
}

static inline uint64_t now(const struct trace_clock *clock, struct trace_anchor *anchor)
{
    if (__builtin_expect(clock->window != 0, 1)) {
        uint64_t gained = machine_ticks() - anchor->ticks;

        if (__builtin_expect(gained < clock->window, 1))
            return anchor->ns + (gained * clock->scale >> 32);
    }
    return markpatch_trace_read_clock(clock, anchor);
}

static inline void commit(struct trace_writer *writer, struct trace_record *record, uint32_t entry, uint32_t size,
                          uint64_t time_ns)
{
    record->size = size;
    record->entry = entry;
    record->time_ns = time_ns;
    /* Pairs with the tool's load in Buffers.waiting. */
    __atomic_store_n(&writer->ring->head, writer->ring->head + size, __ATOMIC_RELEASE);
}

/* Records a hit that needs nothing but its values copied. For any other it returns false, having done nothing. */
static inline bool trace_record_quickly(struct trace_session *session, const char *name, const char *format,
                                        const uint64_t *values, const uintptr_t *hit)
{
    const struct trace_plan *plan = known_plan(session, name, format);
    struct trace_writer *writer = own_writer(session, machine_thread_key(session->has_quick_key), hit);
    struct trace_record *record;

    if (UNLIKELY(!plan || !plan->plain_size || !writer || writer->hit))
        return false;
    begin_hit(writer, hit);
    if ((record = reserve(writer, plan->plain_size))) {
        for (uint32_t index = 0, count = plan->count; index < count; index++)
            ((volatile uint64_t *)record->values)[index] = values[index]; /* volatile, or this would become a call */
        commit(writer, record, plan->entry, plan->plain_size, now(&session->clock, &writer->anchor));
    }
    end_hit(writer);
    return true;
}

#endif
