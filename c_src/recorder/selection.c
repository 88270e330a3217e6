/* Applies --where and --stack at a hit, so that an unwanted event takes no space in the ring.
 *
 * --where judges a span as a whole, so each writer keeps a table of its open spans (shared/spans.h). A span's first
 * event is written at once, left out, or held back until the last shows the result and the duration.
 */
#include "../shared/span_names.h"
#include "event.h"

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
    uint64_t call = plan->is_function ? event->values[plan->count - 1] : 0;

    return (struct span_key){call, 0, 0, plan->span, plan->begins | plan->ends};
}

/* Whether the event at hand can pass --where: as the start of a span that may still end, or else on its own. */
static bool may_pass(const struct hit *hit, bool may_end)
{
    struct trace_subject subject = {hit->event, NULL, 0, may_end, hit->writer->ring->pid, hit->writer->tid};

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

/* Frees slots in a full table. In a deep recursion, or after many calls that never returned, it leaves the older half
 * of the spans for the tool to judge. */
static void free_slots(const struct hit *hit, struct span_table *spans)
{
    span_compact(spans);
    if (!span_table_is_full(spans))
        return;
    hit->writer->has_forgotten = true;
    for (unsigned count = 0; count < SPAN_SLOTS / 2; count++) {
        struct open_span *oldest = span_oldest(spans);

        if (oldest->start.state == SPAN_HELD)
            write_held(hit, oldest);
        span_close(spans, oldest);
    }
    span_compact(spans);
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
    struct open_span *span;

    if (span_table_is_full(spans))
        free_slots(hit, spans);
    span = span_next_slot(spans);
    span->key = key_of(event);
    span->start.plan = event->plan;
    if (!may_pass(hit, true)) {
        span->start.state = SPAN_UNWANTED;
    } else if (can_hold(hit) && !may_pass(hit, false)) {
        volatile uint64_t *values = span->start.values; /* volatile, or the loop would become a call */

        span->start.state = SPAN_HELD;
        for (uint32_t index = 0; index < event->plan->count; index++)
            values[index] = event->values[index];
        span->began_ns = trace_now(&hit->session->clock, &hit->writer->anchor);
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

    if (!span)
        return false;
    if (span->start.state == SPAN_WRITTEN)
        write_now(hit);
    else if (span->start.state == SPAN_HELD)
        end_held_span(hit, span);
    span_close(spans, span);
    return true;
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
    else if (plan->ends && end_span(&hit))
        return;
    else if ((plan->ends && writer->has_forgotten) || may_pass(&hit, false))
        write_now(&hit);
}
