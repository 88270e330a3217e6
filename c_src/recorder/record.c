/* Copies a hit's arguments into its thread's ring. */
#include "../shared/text.h"
#include "choosing.h"
#include "quick.h"

enum { CUT = 0x8000 };         /* in a string's size */
enum { MAPPED_AT_ONCE = 65536 }; /* by a fault on reading; one on writing maps a single page */

static uint64_t errno_value(const struct trace_session *session)
{
    return *session->errno_function ? (uint64_t)(int64_t)*(*session->errno_function)() : 0;
}

/* This uses up `args`. A string's value is its address. */
static void fetch(const struct trace_session *session, const struct trace_plan *plan, va_list args, uint64_t *values)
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

/* Moves the limit past a record that is to start `at`, or counts that as dropped. */
static bool find_room(struct trace_writer *writer, const char *at, uint32_t size)
{
    /* Pairs with the tool's store in Buffers.consume, which follows its copy of the records. */
    uint32_t head = writer->ring->head, used = head - __atomic_load_n(&writer->ring->tail, __ATOMIC_ACQUIRE);
    const volatile char *last = at + size - 1;
    uint32_t mapped = size + (uint32_t)(~(uintptr_t)last % MAPPED_AT_ONCE);

    if (used > writer->size || size > writer->size - used) {
        writer->ring->dropped++;
        return false;
    }
    (void)*last;
    writer->limit = head + (mapped < writer->size - used ? mapped : writer->size - used);
    return true;
}

/* Where the next record goes, or null if it does not fit. */
static struct trace_record *reserve(struct trace_writer *writer, uint32_t size)
{
    uint32_t head = writer->ring->head;
    char *at = writer->data + (head & (writer->size - 8));

    if (UNLIKELY(size > writer->limit - head) && !find_room(writer, at, size))
        return NULL;
    __builtin_prefetch(at + PREFETCHED, 1);
    return (struct trace_record *)(void *)at;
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
    record->size = size;
    record->entry = plan->entry | (details_size ? TRACE_DETAILED : 0);
    record->time_ns = event->time_ns ? event->time_ns : trace_now(&session->clock, &writer->anchor);
    publish(writer->ring, writer->ring->head + size);
}

static void dispatch(struct trace_session *session, struct trace_writer *writer, const struct trace_plan *plan,
                     const uint64_t *values, const struct trace_origin *origin)
{
    struct trace_event event = {plan, values, 0, {0, 0}, NULL};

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
    if (session->has_no_ring_file)
        trace_notice(session->shared, NOTICE_NO_RING_FILE);
    else if (trace_forbidden(session) & ~FORBIDDEN(OTHERS))
        trace_notice(session->shared, NOTICE_FILTERED_HIT);
}

/* Null if the calling thread can have none. */
static inline struct trace_writer *writer_for(struct trace_session *session, uintptr_t sp, const uintptr_t *hit)
{
    uintptr_t thread_pointer = machine_thread_key(session->has_quick_key);
    struct trace_writer *writer = own_writer(session, thread_pointer, sp);

    if (UNLIKELY(!writer))
        writer = markpatch_trace_find_writer(session, thread_pointer, sp);
    if (UNLIKELY(writer && writer->hit))
        writer = markpatch_trace_idle_writer(session, writer, hit);
    return writer;
}

/* Null if the hit is dropped. */
static struct trace_writer *begin(struct trace_session *session, const struct trace_plan *plan,
                                  const struct trace_origin *origin, const uintptr_t *hit)
{
    uintptr_t sp = origin ? origin->sp : (uintptr_t)hit;
    struct trace_writer *writer;

    while (trace_has_clock(session) && !session->has_no_ring_file && (writer = writer_for(session, sp, hit)) && plan &&
           plan->usable) {
        begin_hit(writer, writer->ring, hit);
        /* Pairs with the store in resume_hits. pause_hits sleeps in place of a barrier here. */
        if (!UNLIKELY(__atomic_load_n(&session->process->is_paused, __ATOMIC_ACQUIRE) || session->has_no_ring_file))
            return writer;
        end_hit(writer, writer->ring);
        if (!markpatch_trace_await_resumption(session))
            break;
    }
    markpatch_trace_drop(session);
    return NULL;
}

void markpatch_trace_record(struct trace_session *session, const char *name, const char *format, va_list args,
                            const struct trace_origin *origin)
{
    const struct trace_plan *plan = plan_for(session, (struct trace_key){name, format}, name, format);
    uintptr_t hit = (uintptr_t)&hit;
    struct trace_writer *writer = begin(session, plan, origin, &hit);
    uint64_t values[TRACE_MAX_VALUES];

    if (!writer)
        return;
    fetch(session, plan, args, values);
    dispatch(session, writer, plan, values, origin);
    end_hit(writer, writer->ring);
}

void markpatch_trace_record_values(struct trace_session *session, const struct trace_plan *plan,
                                   uint64_t *values, const struct trace_origin *origin)
{
    uintptr_t hit = (uintptr_t)&hit;
    struct trace_writer *writer = begin(session, plan, origin, &hit);

    if (!writer)
        return;
    for (uint32_t index = 0; index < plan->count; index++)
        values[index] = widened(plan->values[index].type, values[index]);
    dispatch(session, writer, plan, values, origin);
    end_hit(writer, writer->ring);
}
