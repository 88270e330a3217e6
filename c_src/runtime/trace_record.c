/* The probe that copies a hit's arguments into its thread's ring. It never waits. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <wchar.h>

#include "trace_clock.h"

#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define NULL_STRING UINT64_MAX

struct writer {
    struct trace_ring *ring; /* null if none was free */
    char *data;
    struct trace_anchor anchor;
    unsigned serial;
    uint32_t rings_freed; /* when it last looked for one */
    uint32_t tail;        /* as last read, to keep off the tool's cache line */
    int busy;
};

/* The second, with a ring of its own, is for a signal handler that interrupts the first. */
static MARKPATCH_PER_THREAD struct writer writers[TRACE_MAX_SESSIONS][2];

static __attribute__((noinline)) bool claim_ring(const struct trace_session *session, struct writer *writer)
{
    struct trace_shared *shared = session->shared;
    /* Pairs with the tool's store in Buffers.free, which follows that of the ring's state. */
    uint32_t freed = __atomic_load_n(&shared->rings_freed, __ATOMIC_ACQUIRE);

    if (writer->serial == session->serial && writer->rings_freed == freed)
        return false;
    *writer = (struct writer){.serial = session->serial, .rings_freed = freed, .busy = 1};
    for (uint32_t index = 0; index < session->ring_count; index++) {
        struct trace_ring *ring = &shared->rings[index];
        uint32_t state = RING_FREE, used;

        /* Pairs with the tool's store of the state in Buffers.free. */
        if (__atomic_load_n(&ring->state, __ATOMIC_RELAXED) != RING_FREE ||
            !__atomic_compare_exchange_n(&ring->state, &state, RING_CLAIMED, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
            continue;
        ring->pid = session->pid;
        ring->tid = (uint32_t)syscall(SYS_gettid);
        /* A child of vfork claims for its parent's thread, which outlives it. */
        ring->pid_space = (uint32_t)getpid() == session->pid ? session->pid_space : 0;
        used = __atomic_load_n(&shared->rings_used, __ATOMIC_RELAXED);
        while (used <= index && !__atomic_compare_exchange_n(&shared->rings_used, &used, index + 1, true,
                                                             __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            continue;
        /* Pairs with the tool's load in Buffers.owned. */
        __atomic_store_n(&ring->state, RING_OWNED, __ATOMIC_RELEASE);
        writer->ring = ring;
        writer->data = (char *)shared + TRACE_RINGS_AT + index * trace_stride(session->ring_size);
        writer->tail = ring->head - session->ring_size; /* as if full, so that the first hit reads it */
        return true;
    }
    return false;
}

static inline const struct trace_plan *plan_for(struct trace_marker *marker, const char *format)
{
    /* Pairs with the exchange in markpatch_trace_learn_use. */
    for (const struct trace_use *use = __atomic_load_n(&marker->uses, __ATOMIC_ACQUIRE); use; use = use->next)
        if (__builtin_expect(use->format == format, 1))
            return use->plan;
    return markpatch_trace_learn_use(marker, format);
}

static inline uint64_t bits_of(double number)
{
    uint64_t bits;

    memcpy(&bits, &number, sizeof bits);
    return bits;
}

/* This uses up `args`. A string's value is its address. */
static inline __attribute__((always_inline)) void fetch(const struct trace_plan *plan, va_list args, uint64_t *values)
{
    for (uint32_t index = 0, count = plan->count; index < count; index++) {
        enum value_type type = plan->types[index];

        if (type == INT32)
            values[index] = (uint64_t)(int64_t)va_arg(args, int);
        else if (type == INT64)
            values[index] = va_arg(args, unsigned long long);
        else if (type == UINT32)
            values[index] = va_arg(args, unsigned);
        else if (type >= STRING)
            values[index] = (uintptr_t)va_arg(args, const void *);
        else if (type == ERRNO)
            values[index] = (uint64_t)(int64_t)errno;
        else
            values[index] = bits_of(type == DOUBLE ? va_arg(args, double) : (double)va_arg(args, long double));
    }
}

/* Where the next record goes, or null if it does not fit. */
static inline struct trace_record *reserve(const struct trace_session *session, struct writer *writer, uint32_t size)
{
    uint32_t head = writer->ring->head;

    if (UNLIKELY(head + size - writer->tail > session->ring_size)) {
        /* Pairs with the tool's store in Buffers.consume, which follows its copy of the records. */
        writer->tail = __atomic_load_n(&writer->ring->tail, __ATOMIC_ACQUIRE);
        if (head + size - writer->tail > session->ring_size) {
            __atomic_store_n(&writer->ring->dropped, writer->ring->dropped + 1, __ATOMIC_RELAXED);
            return NULL;
        }
    }
    return (struct trace_record *)(void *)(writer->data + (head & (session->ring_size - 8)));
}

static inline void commit(const struct trace_session *session, struct writer *writer, struct trace_record *record,
                          const struct trace_plan *plan, uint32_t size)
{
    record->size = size;
    record->entry = plan->entry;
    record->time_ns = trace_now(&session->clock, &writer->anchor);
    /* Pairs with the tool's load in Buffers.waiting. */
    __atomic_store_n(&writer->ring->head, writer->ring->head + size, __ATOMIC_RELEASE);
}

/* Whole characters as UTF-8, in at most `limit` bytes. With no `out` it only counts them. */
static size_t encode_wide(const wchar_t *text, size_t limit, unsigned char *out)
{
    size_t size = 0;

    for (; size < limit && *text; text++) {
        uint32_t point = (uint32_t)*text > 0x10ffff ? 0xfffd : (uint32_t)*text;
        unsigned extra = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);

        if (size + 1 + extra > limit)
            break;
        if (out) {
            out[size] = (unsigned char)(extra ? 0xff80 >> extra | point >> 6 * extra : point);
            for (unsigned index = 1; index <= extra; index++)
                out[size + index] = (unsigned char)(0x80 | (point >> 6 * (extra - index) & 0x3f));
        }
        size += 1 + extra;
    }
    return size;
}

/* A string with a precision need not end with a zero, so no more is read than printf would. */
static size_t string_size(const struct trace_plan *plan, uint32_t index, const uint64_t *values)
{
    const void *text = (const void *)(uintptr_t)values[index];
    size_t limit = plan->limits[index];

    for (uint64_t stars = plan->stars[index]; stars; stars &= stars - 1) {
        uint32_t precision = (uint32_t)values[__builtin_ctzll(stars)]; /* a negative one is as none */

        if (precision > limit)
            limit = precision < TRACE_MAX_STRING ? precision : TRACE_MAX_STRING;
    }
    return plan->types[index] == STRING ? strnlen(text, limit) : encode_wide(text, limit, NULL);
}

static __attribute__((noinline)) void write_with_strings(const struct trace_session *session, struct writer *writer,
                                                         const struct trace_plan *plan, va_list args)
{
    uint64_t values[TRACE_MAX_VALUES];
    uint16_t sizes[TRACE_MAX_VALUES];
    uint32_t count = plan->count, size = (uint32_t)sizeof(struct trace_record) + 8 * count;
    struct trace_record *record;
    unsigned char *out;

    fetch(plan, args, values);
    for (uint32_t index = 0; index < count; index++) {
        sizes[index] = (uint16_t)(plan->types[index] >= STRING && values[index] ? string_size(plan, index, values) : 0);
        size += sizes[index];
    }
    size = (size + 7) & ~7u;
    if (!(record = reserve(session, writer, size)))
        return;
    out = (unsigned char *)(record->values + count);
    for (uint32_t index = 0; index < count; out += sizes[index++]) {
        const void *text = (const void *)(uintptr_t)values[index];

        record->values[index] = plan->types[index] < STRING ? values[index] : text ? sizes[index] : NULL_STRING;
        if (sizes[index] && plan->types[index] == STRING)
            memcpy(out, text, sizes[index]);
        else if (sizes[index])
            encode_wide(text, sizes[index], out);
    }
    commit(session, writer, record, plan, size);
}

static __attribute__((noinline, cold)) void count_drop(struct trace_shared *shared)
{
    __atomic_fetch_add(&shared->dropped, 1, __ATOMIC_RELAXED);
}

void markpatch_trace_record(void *data, const char *name, const char *format, va_list args)
{
    struct trace_marker *marker = data;
    const struct trace_session *session = marker->session;
    struct writer *writer = writers[session->slot];
    const struct trace_plan *plan = plan_for(marker, format);

    (void)name;
    if (UNLIKELY(__atomic_load_n(&session->shared->closed, __ATOMIC_RELAXED)))
        return;
    if (UNLIKELY(!plan || !plan->usable) ||
        (UNLIKELY(__atomic_load_n(&writer->busy, __ATOMIC_RELAXED)) &&
         __atomic_load_n(&(++writer)->busy, __ATOMIC_RELAXED))) {
        count_drop(session->shared);
        return;
    }
    __atomic_store_n(&writer->busy, 1, __ATOMIC_RELAXED);
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with a signal handler's load of busy, above */
    if (UNLIKELY(writer->serial != session->serial || !writer->ring) && !claim_ring(session, writer)) {
        count_drop(session->shared);
    } else {
        struct trace_ring *ring = writer->ring;
        uint32_t size = (uint32_t)sizeof(struct trace_record) + 8 * plan->count;
        struct trace_record *record;

        /* Makes the tool hold back later events while this thread is preempted with a time in hand. */
        __atomic_store_n(&ring->busy, 1, __ATOMIC_RELAXED);
        __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with the kernel's barrier when it preempts us */
        if (plan->has_strings) {
            write_with_strings(session, writer, plan, args);
        } else if ((record = reserve(session, writer, size))) {
            fetch(plan, args, record->values);
            commit(session, writer, record, plan, size);
        }
        __atomic_store_n(&ring->busy, 0, __ATOMIC_RELEASE); /* pairs with the tool's load in Buffers.is_busy */
    }
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with a signal handler's load of busy, above */
    __atomic_store_n(&writer->busy, 0, __ATOMIC_RELAXED);
}
