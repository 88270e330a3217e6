/* Copies a hit's arguments into its thread's ring. */
#include <markpatch/notes.h>

#include "choosing.h"

#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

enum { CUT = 0x8000 }; /* in a string's size */

static inline const struct trace_plan *plan_for(struct trace_session *session, const char *name, const char *format)
{
    /* Pairs with the exchange in markpatch_trace_learn_use. */
    const struct trace_use *use = __atomic_load_n(&session->uses[trace_bucket((uintptr_t)name)], __ATOMIC_ACQUIRE);

    for (; use; use = use->next)
        if (__builtin_expect(use->format == format && use->name == name, 1))
            return use->plan;
    return markpatch_trace_learn_use(session, name, format);
}

const struct trace_plan *markpatch_trace_plan_for(struct trace_session *session, const char *name, const char *format)
{
    return plan_for(session, name, format);
}

/* writers.c says why these show that the writer is this thread's. */
static inline MARKPATCH_UNCHECKED bool is_own(const struct trace_session *session, const struct trace_writer *writer,
                                              uintptr_t thread_pointer, const uintptr_t *hit)
{
    return writer && writer->thread_pointer == thread_pointer && (uintptr_t)hit - writer->stack_low < writer->stack_size &&
           *writer->tid_word == writer->tid && writer->serial == *session->serial && writer->ring->tid == writer->tid;
}

static __attribute__((noinline)) uint64_t errno_value(const struct trace_session *session)
{
    return *session->errno_function ? (uint64_t)(int64_t)*(*session->errno_function)() : 0;
}

/* This uses up `args`. A string's value is its address. */
static inline __attribute__((always_inline)) void fetch(const struct trace_session *session,
                                                        const struct trace_plan *plan, va_list args, uint64_t *values)
{
    for (uint32_t index = 0, count = plan->count; index < count; index++) {
        enum value_type type = plan->values[index].type;

        if (type == INT32)
            values[index] = (uint64_t)(int64_t)va_arg(args, int);
        else if (type == INT64)
            values[index] = va_arg(args, unsigned long long);
        else if (type == UINT32)
            values[index] = va_arg(args, unsigned);
        else if (type >= STRING)
            values[index] = (uintptr_t)va_arg(args, const void *);
        else if (type == ERRNO)
            values[index] = errno_value(session);
        else
            values[index] = MACHINE_TAKE_FLOAT(args, type == LONG_DOUBLE);
    }
}

/* Where the next record goes, or null if it does not fit. */
static inline struct trace_record *reserve(struct trace_writer *writer, uint32_t size)
{
    uint32_t head = writer->ring->head;

    if (UNLIKELY(head + size - writer->tail > writer->size)) {
        /* Pairs with the tool's store in Buffers.consume, which follows its copy of the records. */
        writer->tail = __atomic_load_n(&writer->ring->tail, __ATOMIC_ACQUIRE);
        if (head + size - writer->tail > writer->size) {
            writer->ring->dropped++;
            return NULL;
        }
    }
    return (struct trace_record *)(void *)(writer->data + (head & (writer->size - 8)));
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

uint64_t markpatch_trace_now(const struct trace_session *session, struct trace_writer *writer)
{
    return now(&session->clock, &writer->anchor);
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

/* Whole characters as UTF-8, in at most `limit` bytes. With no `out` it only counts them. */
static size_t encode_wide(const uint32_t *text, size_t limit, unsigned char *out)
{
    size_t size = 0;

    for (; size < limit && *text; text++) {
        uint32_t point = *text > 0x10ffff ? 0xfffd : *text;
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

static size_t length_up_to(const char *text, size_t limit)
{
    size_t size = 0;

    while (size < limit && ((const volatile char *)text)[size]) /* volatile, or this would become a call */
        size++;
    return size;
}

/* A string with a precision need not end with a zero, so no more is read than printf would. */
static uint16_t string_size(const struct trace_value *value, const void *text, const uint64_t *values)
{
    size_t limit = value->limit, size;

    for (uint64_t stars = value->stars; stars; stars >>= 1, values++)
        if (stars & 1 && (uint32_t)*values > limit) /* a negative precision is as none */
            limit = (uint32_t)*values <= TRACE_MAX_STRING ? (uint32_t)*values : TRACE_MAX_STRING + 1;
    if (value->type == STRING)
        size = length_up_to(text, limit);
    else /* its last character may be four bytes long */
        size = encode_wide(text, limit > TRACE_MAX_STRING ? TRACE_MAX_STRING + 4 : limit, NULL);
    if (size <= TRACE_MAX_STRING)
        return (uint16_t)size;
    return (uint16_t)(CUT | (value->type == STRING ? TRACE_MAX_STRING : encode_wide(text, TRACE_MAX_STRING, NULL)));
}

static void copy(unsigned char *out, const unsigned char *text, size_t size)
{
    typedef uint64_t __attribute__((may_alias, aligned(1))) piece;

    for (; size >= sizeof(piece); size -= sizeof(piece), out += sizeof(piece), text += sizeof(piece))
        *(volatile piece *)out = *(const piece *)text; /* volatile, or this would become a call */
    while (size--)
        *(volatile unsigned char *)out++ = *text++;
}

void markpatch_trace_write(const struct trace_session *session, struct trace_writer *writer,
                           const struct trace_event *event)
{
    const struct trace_plan *plan = event->plan;
    const uint64_t *values = event->values;
    uint16_t sizes[TRACE_MAX_VALUES];
    uint32_t count = plan->count, size = (uint32_t)sizeof(struct trace_record) + 8 * count;
    uint32_t frames_size = (uint32_t)(event->details.frame_count * sizeof *event->frames);
    uint32_t details_size = frames_size || event->details.began_ns ? frames_size + (uint32_t)sizeof event->details : 0;
    struct trace_record *record;
    unsigned char *out;

    for (uint32_t index = 0; index < count; index++) {
        const void *text = (const void *)(uintptr_t)values[index];

        sizes[index] = plan->values[index].type >= STRING && text ? string_size(&plan->values[index], text, values) : 0;
        size += sizes[index] & ~CUT;
    }
    size = ((size + 7) & ~7u) + details_size;
    if (!(record = reserve(writer, size)))
        return;
    out = (unsigned char *)(record->values + count);
    for (uint32_t index = 0; index < count; index++) {
        const void *text = (const void *)(uintptr_t)values[index];
        enum value_type type = plan->values[index].type;
        size_t length = sizes[index] & ~CUT;

        if (type < STRING)
            record->values[index] = values[index];
        else
            record->values[index] = text ? length + (sizes[index] & CUT ? TRACE_CUT_STRING : 0) : TRACE_NULL_STRING;
        if (type == STRING)
            copy(out, text, length);
        else if (length)
            encode_wide(text, length, out);
        out += length;
    }
    if (details_size) {
        out = (unsigned char *)record + size - details_size;
        copy(out, (const unsigned char *)event->frames, frames_size);
        copy(out + frames_size, (const unsigned char *)&event->details, sizeof event->details);
    }
    commit(writer, record, plan->entry | (details_size ? TRACE_DETAILED : 0), size,
           event->time_ns ? event->time_ns : now(&session->clock, &writer->anchor));
}

/* For any hit but the plainest. */
static __attribute__((noinline)) void take_apart(struct trace_session *session, struct trace_writer *writer,
                                                 const struct trace_plan *plan, va_list args,
                                                 const struct trace_origin *origin)
{
    uint64_t values[TRACE_MAX_VALUES];
    struct trace_event event = {plan, values, 0, {0, 0}, NULL};

    fetch(session, plan, args, values);
    if (plan->tail)
        markpatch_trace_follow(session, writer, plan, values, origin);
    else
        markpatch_trace_choose(session, writer, &event, origin);
}

__attribute__((noinline, cold)) void markpatch_trace_drop(struct trace_session *session)
{
    uint32_t *halves = session->shared->dropped; /* some machines have no atomic of 64 bits in these registers */

    if (!__atomic_add_fetch(&halves[0], 1, __ATOMIC_RELAXED))
        __atomic_fetch_add(&halves[1], 1, __ATOMIC_RELAXED);
}

void markpatch_trace_record(struct trace_session *session, const char *name, const char *format, va_list args,
                            const struct trace_origin *origin)
{
    const struct trace_plan *plan = plan_for(session, name, format);
    uintptr_t thread_pointer = machine_thread_key(session->has_quick_key), hit = (uintptr_t)&hit;
    struct trace_writer *writer = __atomic_load_n(&session->recent[trace_bucket(thread_pointer)], __ATOMIC_RELAXED);
    struct trace_record *record;
    uint32_t size;

    if (UNLIKELY(!is_own(session, writer, thread_pointer, &hit)))
        writer = markpatch_trace_find_writer(session, thread_pointer, &hit);
    if (UNLIKELY(writer && writer->hit))
        writer = markpatch_trace_idle_writer(session, writer, &hit);
    if (UNLIKELY(!writer || !plan || !plan->usable)) {
        markpatch_trace_drop(session);
        return;
    }
    __atomic_store_n(&writer->hit, &hit, __ATOMIC_RELAXED);
    /* Makes the tool hold back later events while this thread is preempted with a time in hand. */
    __atomic_store_n(&writer->ring->busy, 1, __ATOMIC_RELAXED);
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with a signal handler's load of hit, above */
    size = (uint32_t)sizeof(struct trace_record) + 8 * plan->count;
    if (plan->has_strings || plan->tail || session->is_choosy) {
        take_apart(session, writer, plan, args, origin);
    } else if ((record = reserve(writer, size))) {
        fetch(session, plan, args, record->values);
        commit(writer, record, plan->entry, size, now(&session->clock, &writer->anchor));
    }
    __atomic_store_n(&writer->ring->busy, 0, __ATOMIC_RELEASE); /* pairs with the tool's load in Buffers.is_busy */
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with a signal handler's load of hit, above */
    __atomic_store_n(&writer->hit, NULL, __ATOMIC_RELAXED);
}
