/* The fast path of a hit that has no recording stub, and the steps that it shares with the slow path in record.c.
 * The templates in c_src/tracing_agent/arch make the same tests in assembly, and must change with them. */
#ifndef MARKPATCH_QUICK_H
#define MARKPATCH_QUICK_H

#include <markpatch/notes.h>

#include "recorder.h"

#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define ALWAYS_INLINE inline __attribute__((always_inline))

enum { PREFETCHED = 1024 }; /* A ring is prefetched this many bytes ahead, as the tool's CPU has cached it. */

/* Reads the next argument, which is an integer. Only the low `type.size` bytes of the result count. */
#define TAKE_INTEGER(args, type) ((type).size == 8 ? va_arg(args, unsigned long long) : va_arg(args, unsigned))

/* Returns the cached plan for a key, or null if no hit has had that key since the last library was loaded. */
static inline const struct trace_cached_plan *find_cached(const struct trace_session *session, struct trace_key key)
{
    /* Pairs with the exchange in markpatch_trace_cache_plan. */
    const struct trace_cached_plan *cached =
        __atomic_load_n(&session->cached_plans[trace_bucket_of(key)], __ATOMIC_ACQUIRE);

    while (cached && UNLIKELY(cached->key.place != key.place || cached->key.format != key.format))
        cached = cached->next;
    return cached;
}

/* Returns whether a writer was claimed by this process, and not inherited through a fork. */
static inline bool is_in_own_process(const struct trace_session *session, const struct trace_writer *writer)
{
    return writer->serial == __atomic_load_n(&session->process->serial, __ATOMIC_RELAXED);
}

/* Returns the calling thread's writer if a few loads prove it to be that, or else null. writers.c has the reasoning. */
static inline MARKPATCH_UNCHECKED struct trace_writer *own_writer(const struct trace_session *session,
                                                                  uintptr_t thread_pointer, uintptr_t sp)
{
    struct trace_writer *writer = __atomic_load_n(&session->recent[trace_stack_bucket(sp)], __ATOMIC_RELAXED);

    if (UNLIKELY(!writer || writer->thread_pointer != thread_pointer ||
                 sp - writer->stack_low >= writer->stack_size || *writer->tid_word != writer->tid ||
                 !is_in_own_process(session, writer) || writer->ring->tid != writer->tid))
        return NULL;
    return writer;
}

/* Marks a hit as under way. `hit` points to a word on the hit's stack that holds its own address. */
static inline void begin_hit(struct trace_writer *writer, struct trace_ring *ring, const uintptr_t *hit)
{
    __atomic_store_n(&writer->hit, hit, __ATOMIC_RELAXED);
    /* Makes the tool hold back later events while this thread is preempted with a time in hand. */
    __atomic_store_n(&ring->busy, 1, __ATOMIC_RELAXED);
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with a signal handler's load of hit */
}

static inline void end_hit(struct trace_writer *writer, struct trace_ring *ring)
{
    __atomic_store_n(&ring->busy, 0, __ATOMIC_RELEASE); /* pairs with the tool's load of `busy` */
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with a signal handler's load of hit */
    __atomic_store_n(&writer->hit, NULL, __ATOMIC_RELAXED);
}

/* Makes the records before `head` visible to the tool. If a signal handler has forked in the middle of the hit, the
 * child leaves that to the parent, whose ring it is. */
static inline void publish(const struct trace_session *session, const struct trace_writer *writer, uint32_t head)
{
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with such a handler, so that the test comes last */
    if (is_in_own_process(session, writer))
        __atomic_store_n(&writer->ring->head, head, __ATOMIC_RELEASE); /* pairs with the tool's load of the head */
}

/* Returns the size of a plan's records without any strings or details. */
static inline uint32_t size_of_values(const struct trace_plan *plan)
{
    return (uint32_t)sizeof(struct trace_record) + 8 * plan->count;
}

/* Rounds a size up, so that the next record is aligned. */
static inline uint32_t round_to_record(uint32_t size)
{
    return (size + 7) & ~7u;
}

static inline void copy_bytes(unsigned char *out, const unsigned char *text, size_t size)
{
    typedef uint64_t __attribute__((may_alias, aligned(1))) piece;

    for (; size >= sizeof(piece); size -= sizeof(piece), out += sizeof(piece), text += sizeof(piece))
        *(volatile piece *)out = *(const piece *)text; /* volatile, or this would become a call */
    while (size--)
        *(volatile unsigned char *)out++ = *text++;
}

/* Returns whether a hit can tell the time and its thread from the processor's registers. */
static inline bool can_count_ticks(const struct trace_session *session)
{
    return session->clock.window && (session->has_quick_key || !MACHINE_QUICK_KEY);
}

/* Returns whether a plan's hits are simply to be written, as a fast path does. */
static inline bool needs_no_slow_path(const struct trace_session *session, const struct trace_plan *plan)
{
    return !plan->follows_tail_call && !session->selects_events && can_count_ticks(session);
}

/* A record that has all but its values. */
struct quick_record {
    struct trace_writer *writer;
    struct trace_ring *ring;
    struct trace_record *record;
    uint64_t *values, *end;
    uint32_t head; /* the ring's, once the record is whole */
};

/* Begins a record of `size` bytes, if everything is ready for it. Otherwise this changes nothing and returns
 * false. `sp` is the stack pointer at the hit.
 *
 * It calls no function, so its caller saves few registers. It does not ask whether the trace is over: the thread's
 * reading of the clock expires after 50 microseconds, and the next hit then takes the slow path. */
static ALWAYS_INLINE bool begin_quickly(struct trace_session *session, const struct trace_plan *plan, uint32_t size,
                                        uintptr_t sp, const uintptr_t *hit, struct quick_record *quick)
{
    struct trace_writer *writer;
    struct trace_ring *ring;
    struct trace_record *record;
    uint32_t head;
    uint64_t gained;

    writer = own_writer(session, machine_thread_key(true), sp);
    if (UNLIKELY(!writer || writer->hit))
        return false;
    begin_hit(writer, ring = writer->ring, hit);
    gained = machine_ticks() - writer->anchor.ticks;
    head = ring->head;
    if (UNLIKELY(size > writer->limit - head || gained >= session->clock.window)) {
        end_hit(writer, ring);
        return false;
    }
    record = (struct trace_record *)(void *)(writer->data + (head & (writer->size - 8)));
    __builtin_prefetch((char *)record + PREFETCHED, 1);
    record->time_ns = writer->anchor.ns + (gained * session->clock.scale >> 32);
    record->size = size;
    record->entry = plan->entry;
    *quick = (struct quick_record){writer, ring, record, record->values, NULL, head + size};
    quick->end = (uint64_t *)(void *)((char *)record + size);
    return true;
}

/* Publishes a record from begin_quickly, once the caller has filled in its values. */
static inline void end_quickly(const struct trace_session *session, const struct quick_record *quick)
{
    publish(session, quick->writer, quick->head);
    end_hit(quick->writer, quick->ring);
}

#endif
