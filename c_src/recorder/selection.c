/* Applies --where and --stack at a hit, so that an unwanted event takes no space in the ring.
 *
 * --where judges a span as a whole, so each writer keeps a table of its open spans (shared/spans.h). A span's first
 * event is written at once, left out, or held back until the last shows the result and the duration.
 *
 * The tool pairs what is written. So where this table loses track of a span that was left out, it leaves a gap.
 */
#include "../shared/span_names.h"
#include "event.h"
#include "quick.h"

/* All that one hit works with. */
struct hit {
    struct trace_session *session;
    struct trace_writer *writer;
    struct trace_event *event;
    const struct trace_origin *origin;
};

void markpatch_trace_name_span(struct trace_plan *plan)
{
    const char *word = plan->name, *end;
    uint32_t hash = 0;
    size_t size;

    for (end = plan->name; *end; end++) {
        hash = hash * 0x01000193 ^ (unsigned char)*end;
        if (*end == '_' || *end == ':') {
            word = end + 1;
            plan->span = hash;
        }
    }
    size = (size_t)(end - word) + 1;
    if (word == plan->name || size > sizeof span_words->text)
        return;
    for (const struct span_word *known = span_words; known < span_words + SPAN_WORD_COUNT; known++) {
        if (!__builtin_memcmp(word, known->text, size)) {
            plan->begins = known->begins;
            plan->ends = known->ends;
        }
    }
}

static struct span_key key_of(const struct trace_event *event)
{
    const struct trace_plan *plan = event->plan;

    return (struct span_key){frame_of(event), 0, 0, plan->span, plan->begins | plan->ends};
}

static struct trace_record *held_record(const struct hit *hit, const struct open_span *span)
{
    return trace_held_slot(hit->writer, (size_t)(span - hit->writer->scratch->spans.slots));
}

static inline void close_span(const struct hit *hit, struct open_span *span)
{
    if (span->start.state == SPAN_HELD)
        held_record(hit, span)->size = 0;
    span_close(&hit->writer->scratch->spans, span);
}

static uintptr_t stray_call(const struct span_key *key)
{
    return (uintptr_t)key->call ^ key->stem;
}

static struct stray_return *stray_of(const struct hit *hit, const struct span_key *key)
{
    return &hit->session->strays[trace_bucket(stray_call(key))];
}

/* Whether an open call has returned in another thread. The hand-over of a fiber orders these loads. */
static inline bool has_strayed(const struct hit *hit, const struct open_span *span)
{
    const struct stray_return *stray = stray_of(hit, &span->key);

    return __atomic_load_n(&stray->count, __ATOMIC_RELAXED) != span->start.strays &&
           __atomic_load_n(&stray->call, __ATOMIC_RELAXED) == stray_call(&span->key);
}

static void note_stray(const struct hit *hit, const struct span_key *key)
{
    struct stray_return *stray = stray_of(hit, key);

    __atomic_store_n(&stray->call, stray_call(key), __ATOMIC_RELAXED);
    __atomic_fetch_add(&stray->count, 1, __ATOMIC_RELAXED);
}

/* Whether the event at hand can pass --where: as the start of a span that may still end, or else on its own. */
static inline bool may_pass(const struct hit *hit, bool may_end)
{
    struct trace_subject subject;

    if (hit->session->tests_only_ends)
        return may_end;
    subject = (struct trace_subject){hit->event, NULL, 0, may_end, hit->writer->ring->pid, hit->writer->tid};
    return markpatch_trace_may_pass(&hit->session->configuration, &subject);
}

/* Gives the event at hand its stack, if the trace asks for stacks. */
static void take_stack(const struct hit *hit)
{
    struct trace_scratch *scratch = hit->writer->scratch;

    if (!hit->session->configuration.wants_stacks)
        return;
    if (!trace_can_check_memory(hit->session)) {
        trace_notice(hit->session->shared, NOTICE_FILTERED_HIT);
    } else if (hit->origin && hit->session->modules) {
        hit->event->details.frame_count = markpatch_trace_unwind(hit->session->modules, scratch, *hit->origin);
        hit->event->frames = scratch->frames;
    }
}

static void write_now(const struct hit *hit)
{
    take_stack(hit);
    markpatch_trace_write(hit->session, hit->writer, hit->event);
}

/* Writes a first event that was held back. It gets the time and any stack of the event at hand, and its true time. */
static void write_held(const struct hit *hit, const struct open_span *span)
{
    struct trace_event first = *hit->event;

    first.plan = span->start.plan;
    first.values = span->start.values;
    first.details.began_ns = span->began_ns;
    markpatch_trace_write(hit->session, hit->writer, &first);
}

/* Frees the slots of closed spans. The events that are held back move as their spans do. */
static void compact(const struct hit *hit, struct span_table *spans)
{
    for (uint32_t index = spans->first, kept = 0; index < spans->end; index++) {
        const struct open_span *span = &spans->slots[index];

        if (span->is_open && span->start.state == SPAN_HELD && kept != index) {
            struct trace_record *record = held_record(hit, span);

            copy_bytes((unsigned char *)trace_held_slot(hit->writer, kept), (unsigned char *)record, TRACE_HELD_SIZE);
            record->size = 0;
        }
        kept += span->is_open;
    }
    span_compact(spans);
}

/* Leaves an open span for the tool to judge. Its last event will be written, whatever became of its first. */
static void forget(const struct hit *hit, struct span_table *spans, struct open_span *span)
{
    bool is_call = span->key.call;

    if (!is_call || (span_find(spans, &span->key) == span && !has_strayed(hit, span))) { /* It can still end. */
        if (span->start.state == SPAN_HELD)
            write_held(hit, span);
        else if (span->start.state == SPAN_UNWANTED && is_call)
            markpatch_trace_leave_gap(hit->session, hit->writer, span->start.plan, span->key.call);
        else if (span->start.state == SPAN_UNWANTED)
            hit->writer->has_forgotten_unwanted = true;
    }
    close_span(hit, span);
}

/* Frees slots in a full table. In a deep recursion, or after many calls that never returned, it forgets the older half
 * of the spans. */
static void free_slots(const struct hit *hit, struct span_table *spans)
{
    compact(hit, spans);
    if (!span_table_is_full(spans))
        return;
    hit->writer->has_forgotten = true;
    for (unsigned count = 0; count < SPAN_SLOTS / 2; count++)
        forget(hit, spans, span_oldest(spans));
    compact(hit, spans);
}

/* Closes an earlier call with the key of a new one, which an exception or a longjmp has left. On one stack, only calls
 * that are no further out can have come after it. */
static void close_left_call(const struct hit *hit, struct span_table *spans, const struct span_key *key)
{
    for (uint32_t link = *span_chain(spans, key); link; link = spans->slots[link - 1].older) {
        struct open_span *span = &spans->slots[link - 1];

        if (span->key.call > key->call)
            return;
        if (span->key.call == key->call && span->key.stem == key->stem && span->is_open) {
            close_span(hit, span);
            return;
        }
    }
}

/* Keeps the event at hand in its span, and as a record that the tool can read if the span never ends. */
static void hold_back(const struct hit *hit, struct open_span *span)
{
    const struct trace_plan *plan = hit->event->plan;
    struct trace_record *record = held_record(hit, span);
    volatile uint64_t *values = record->values; /* volatile, or the loop would become a call */
    const uint64_t *given = hit->event->values;
    uint32_t count = plan->count;

    for (uint32_t index = 0; index < count; index++) {
        uint64_t value = span->start.values[index] = given[index];

        values[index] = plan->fields[index].type.kind == TYPE_UNKNOWN ? TRACE_NULL_STRING : value;
    }
    values[count] = record->time_ns = span->began_ns = trace_now(&hit->session->clock, &hit->writer->anchor);
    values[count + 1] = 0; /* These two are its struct trace_details. */
    record->entry = plan->entry | TRACE_DETAILED;
    __atomic_store_n(&record->size, size_of_values(plan) + (uint32_t)sizeof(struct trace_details), __ATOMIC_RELEASE);
}

/* Whether the event at hand can be written later. Strings may change by then, and only a function's stack is the same
 * at its end. */
static bool can_hold(const struct hit *hit)
{
    const struct trace_plan *plan = hit->event->plan;

    return !plan->has_strings && plan->count <= MOST_HELD_VALUES &&
           (plan->is_function || !hit->session->configuration.wants_stacks);
}

/* Opens a span for the event at hand, and writes that event, holds it back or leaves it out. */
static void begin_span(const struct hit *hit)
{
    const struct trace_event *event = hit->event;
    struct span_table *spans = &hit->writer->scratch->spans;
    struct span_key key = key_of(event);
    struct open_span *span;

    if (key.call)
        close_left_call(hit, spans, &key);
    if (span_table_is_full(spans))
        free_slots(hit, spans);
    span = span_next_slot(spans);
    span->key = key;
    span->start.strays = key.call ? __atomic_load_n(&stray_of(hit, &key)->count, __ATOMIC_RELAXED) : 0;
    span->start.plan = event->plan;
    if (!may_pass(hit, true)) {
        span->start.state = SPAN_UNWANTED;
    } else if (can_hold(hit) && !may_pass(hit, false)) {
        span->start.state = SPAN_HELD;
        hold_back(hit, span);
    } else {
        span->start.state = SPAN_WRITTEN;
        write_now(hit);
    }
    span_open(spans);
}

/* Judges a span whose first event was held back, and writes both its events if it may pass. */
static void end_held_span(const struct hit *hit, const struct open_span *span)
{
    struct trace_writer *writer = hit->writer;
    uint64_t now = trace_now(&hit->session->clock, &writer->anchor);
    struct trace_event first = {span->start.plan, span->start.values, span->began_ns, {0, 0}, NULL};
    uint64_t duration = span_duration(span, now);
    struct trace_subject subject = {&first, hit->event, duration, false, writer->ring->pid, writer->tid};

    if (!markpatch_trace_may_pass(&hit->session->configuration, &subject))
        return;
    hit->event->time_ns = now;
    take_stack(hit);
    write_held(hit, span);
    markpatch_trace_write(hit->session, writer, hit->event);
}

/* Ends the span that the event at hand belongs to. Returns false if no such span is open. */
static bool end_span(const struct hit *hit)
{
    struct span_table *spans = &hit->writer->scratch->spans;
    struct span_key key = key_of(hit->event);
    struct open_span *span = span_find(spans, &key);

    if (span && key.call && has_strayed(hit, span)) {
        close_span(hit, span);
        return false;
    }
    if (!span)
        return false;
    if (span->start.state == SPAN_WRITTEN)
        write_now(hit);
    else if (span->start.state == SPAN_HELD)
        end_held_span(hit, span);
    close_span(hit, span);
    return true;
}

/* Deals with a last event whose span is not in the table. It began before the trace, was forgotten, or is a call that
 * began in another thread. The tool must not take it for the end of a span that it is not. */
static void end_unknown_span(const struct hit *hit)
{
    struct trace_writer *writer = hit->writer;
    struct span_key key = key_of(hit->event);

    if (key.call)
        note_stray(hit, &key);
    if (key.call ? !writer->has_forgotten : writer->has_forgotten_unwanted)
        markpatch_trace_leave_gap(hit->session, writer, hit->event->plan, key.call);
    if (writer->has_forgotten || (!key.call && may_pass(hit, false)))
        write_now(hit);
}

void markpatch_trace_choose(struct trace_session *session, struct trace_writer *writer, struct trace_event *event,
                            const struct trace_origin *origin)
{
    const struct hit hit = {session, writer, event, origin};
    const struct trace_plan *plan = event->plan;

    if (!session->selects_events)
        markpatch_trace_write(session, writer, event);
    else if (!writer->scratch && !(writer->scratch = markpatch_trace_map(sizeof *writer->scratch)))
        markpatch_trace_drop(session);
    else if (!session->configuration.step_count)
        write_now(&hit);
    else if (plan->begins)
        begin_span(&hit);
    else if (plan->ends && !end_span(&hit))
        end_unknown_span(&hit);
    else if (!plan->ends && may_pass(&hit, false))
        write_now(&hit);
}
