/* Writes one event into its thread's ring as a record, or counts it as dropped. */
#include "event.h"
#include "quick.h"

enum { CUT = 0x8000 };           /* added to the size of a string that is too long to record whole */
enum { MAPPED_AT_ONCE = 65536 }; /* bytes that a read fault maps; a write fault maps a single page */

/* Moves the writer's limit past a record that starts at `at`. Returns false if the ring is full. */
static bool extend_limit(struct trace_writer *writer, const char *at, uint32_t size)
{
    /* Pairs with the tool's store of the tail, which follows its copy of the records. */
    uint32_t head = writer->ring->head, used = head - __atomic_load_n(&writer->ring->tail, __ATOMIC_ACQUIRE);
    const volatile char *last = at + size - 1;
    uint32_t mapped = size + (uint32_t)(~(uintptr_t)last % MAPPED_AT_ONCE);

    if (used > writer->size || size > writer->size - used)
        return false;
    (void)*last;
    writer->limit = head + (mapped < writer->size - used ? mapped : writer->size - used);
    return true;
}

/* Returns where the next record goes, or null if it does not fit. */
static struct trace_record *reserve(struct trace_writer *writer, uint32_t size)
{
    uint32_t head = writer->ring->head;
    char *at = writer->data + (head & (writer->size - 8));

    if (UNLIKELY(size > writer->limit - head) && !extend_limit(writer, at, size))
        return NULL;
    __builtin_prefetch(at + PREFETCHED, 1);
    return (struct trace_record *)(void *)at;
}

/* Widens the writer's gap to an event that is not recorded. */
static void widen_gap(struct trace_writer *writer, const struct trace_plan *plan, uint64_t frame)
{
    struct trace_gap *gap = &writer->gap;

    if (!writer->has_gap) {
        *gap = (struct trace_gap){frame, frame, plan->entry};
        writer->gap_span = plan->span;
    }
    gap->lowest = frame < gap->lowest ? frame : gap->lowest;
    gap->highest = frame > gap->highest ? frame : gap->highest;
    if (plan->span != writer->gap_span)
        gap->entry = TRACE_GAP;
    writer->limit = writer->ring->head; /* No hit takes the fast path until the gap is written. */
    writer->has_gap = true;
}

/* Writes the writer's gap, if the ring has space for it and for `spare` more bytes. Returns whether it has. */
static __attribute__((noinline, cold)) bool write_gap(const struct trace_session *session, struct trace_writer *writer,
                                                      uint32_t spare, uint64_t time_ns)
{
    enum { SIZE = sizeof(struct trace_record) + sizeof(struct trace_gap) };
    uint32_t head = writer->ring->head, used = head - __atomic_load_n(&writer->ring->tail, __ATOMIC_ACQUIRE);
    struct trace_record *record;

    /* A ring that is too small for both takes them in turn. */
    if ((used && used + SIZE + spare > writer->size) || !(record = reserve(writer, SIZE)))
        return false;
    record->size = SIZE;
    record->entry = TRACE_GAP;
    record->time_ns = time_ns ? time_ns : trace_now(&session->clock, &writer->anchor);
    copy_bytes((unsigned char *)record->values, (const unsigned char *)&writer->gap, sizeof writer->gap);
    publish(session, writer, head + SIZE);
    writer->has_gap = false;
    return true;
}

void markpatch_trace_leave_gap(const struct trace_session *session, struct trace_writer *writer,
                               const struct trace_plan *plan, uint64_t frame)
{
    widen_gap(writer, plan, frame);
    write_gap(session, writer, 0, 0);
}

/* Encodes whole characters as UTF-8, in at most `limit` bytes, and returns the size. With no `out` it only counts. */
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

/* Returns how many bytes of a string to record. One with a limit need not end with a zero, so no more is read. */
static uint16_t string_size(const struct trace_field *field, const void *text, const uint64_t *values)
{
    bool is_narrow = field->type.kind == TYPE_STRING;
    size_t limit = field->limit, size;

    for (uint64_t limiters = field->limiters; limiters; limiters >>= 1, values++)
        if (limiters & 1 && (uint32_t)*values > limit) /* a negative limit counts as none */
            limit = trace_string_limit((uint32_t)*values);
    if (is_narrow)
        size = length_up_to(text, limit);
    else /* its last character may be four bytes long */
        size = encode_wide(text, limit > TRACE_MAX_STRING ? TRACE_MAX_STRING + 4 : limit, NULL);
    if (size <= TRACE_MAX_STRING)
        return (uint16_t)size;
    return (uint16_t)(CUT | (is_narrow ? TRACE_MAX_STRING : encode_wide(text, TRACE_MAX_STRING, NULL)));
}

void markpatch_trace_write(const struct trace_session *session, struct trace_writer *writer,
                           const struct trace_event *event)
{
    const struct trace_plan *plan = event->plan;
    const uint64_t *values = event->values;
    uint16_t sizes[TRACE_MAX_VALUES];
    uint32_t count = plan->count, size = size_of_values(plan);
    uint32_t frames_size = (uint32_t)(event->details.frame_count * sizeof *event->frames);
    uint32_t details_size = frames_size || event->details.began_ns ? frames_size + (uint32_t)sizeof event->details : 0;
    struct trace_record *record;
    unsigned char *out;

    for (uint32_t index = 0; index < count; index++) {
        const struct trace_field *field = &plan->fields[index];
        const void *text = (const void *)(uintptr_t)values[index];

        sizes[index] = type_is_string(field->type) && text ? string_size(field, text, values) : 0;
        size += sizes[index] & ~CUT;
    }
    size = round_to_record(size) + details_size;
    if ((UNLIKELY(writer->has_gap) && !write_gap(session, writer, size, event->time_ns)) ||
        !(record = reserve(writer, size))) {
        writer->ring->dropped++;
        if (plan->begins || plan->ends)
            widen_gap(writer, plan, frame_of(event));
        return;
    }
    out = (unsigned char *)(record->values + count);
    for (uint32_t index = 0; index < count; index++) {
        const void *text = (const void *)(uintptr_t)values[index];
        struct field_type type = plan->fields[index].type;
        size_t length = sizes[index] & ~CUT;

        if (type.kind == TYPE_UNKNOWN || (type_is_string(type) && !text))
            record->values[index] = TRACE_NULL_STRING;
        else if (type_is_string(type))
            record->values[index] = length + (sizes[index] & CUT ? TRACE_CUT_STRING : 0);
        else
            record->values[index] = values[index];
        if (type.kind == TYPE_STRING)
            copy_bytes(out, text, length);
        else if (length)
            encode_wide(text, length, out);
        out += length;
    }
    if (details_size) {
        out = (unsigned char *)record + size - details_size;
        copy_bytes(out, (const unsigned char *)event->frames, frames_size);
        copy_bytes(out + frames_size, (const unsigned char *)&event->details, sizeof event->details);
    }
    record->size = size;
    record->entry = plan->entry | (details_size ? TRACE_DETAILED : 0);
    record->time_ns = event->time_ns ? event->time_ns : trace_now(&session->clock, &writer->anchor);
    publish(session, writer, writer->ring->head + size);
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
