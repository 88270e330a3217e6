/* Decides at a hit what is written. --where judges a span as a whole, so each writer remembers its open ones.
 *
 * A first event is written at once, left out, or held back until the last shows its result and its duration.
 * markpatch/tracing/events/spans.py pairs events in the same way.
 */
#include "event.h"

enum { BEGIN = 1, START = 2, ENTRY = 4 };

static const struct {
    char word[7];
    unsigned char begins, ends;
} last_words[] = {
    {"begin", BEGIN, 0}, {"start", START, 0}, {"entry", ENTRY, 0},
    {"end", 0, BEGIN | START}, {"done", 0, START}, {"return", 0, ENTRY},
};

/* All that one hit works with. */
struct choice {
    struct trace_session *session;
    struct trace_writer *writer;
    struct trace_event *event;
    const struct trace_origin *origin;
};

void markpatch_trace_name_span(struct trace_plan *plan)
{
    const char *word = plan->name, *at;
    uint32_t hash = 0;

    for (at = plan->name; *at; at++) {
        hash = hash * 0x01000193 ^ (unsigned char)*at;
        if (*at == '_' || *at == ':')
            word = at + 1, plan->span = hash;
    }
    for (unsigned index = 0; index < sizeof last_words / sizeof *last_words; index++)
        if (word != plan->name && at - word < 7 &&
            !__builtin_memcmp(word, last_words[index].word, (size_t)(at - word) + 1))
            plan->begins = last_words[index].begins, plan->ends = last_words[index].ends;
}

static uint64_t frame_of(const struct trace_event *event)
{
    return event->plan->is_function ? event->values[event->plan->count - 1] : 0;
}

static bool may_pass(const struct choice *choice, const struct trace_event *first, const struct trace_event *last,
                     bool may_end)
{
    struct trace_subject subject = {first, last, may_end, choice->writer->ring->pid, choice->writer->tid};

    return markpatch_trace_may_pass(&choice->session->wishes, &subject);
}

static void take_stack(const struct choice *choice)
{
    struct trace_scratch *scratch = choice->writer->scratch;

    if (choice->session->wishes.wants_stacks && !trace_can_check_memory(choice->session)) {
        trace_notice(choice->session->shared, NOTICE_FILTERED_HIT);
    } else if (choice->session->wishes.wants_stacks && choice->origin && choice->session->modules) {
        choice->event->details.frame_count = markpatch_trace_unwind(choice->session->modules, scratch, *choice->origin);
        choice->event->frames = scratch->frames;
    }
}

static void write_now(const struct choice *choice)
{
    take_stack(choice);
    markpatch_trace_write(choice->session, choice->writer, choice->event);
}

/* It takes the time and any stack of the event at hand. */
static void write_held(const struct choice *choice, const struct open_span *span)
{
    struct trace_event first = *choice->event;

    first.plan = span->plan;
    first.values = span->values;
    first.details.began_ns = span->began_ns;
    markpatch_trace_write(choice->session, choice->writer, &first);
}

static void remove_spans(struct trace_writer *writer, uint32_t first, uint32_t count)
{
    writer->open_spans -= count;
    for (struct open_span *span = writer->scratch->open + first; span < writer->scratch->open + writer->open_spans;
         span++)
        __builtin_memcpy(span, span + count, sizeof *span);
}

/* In a deep recursion, or after many calls that never returned, the older half is left to the tool. */
static void make_room(const struct choice *choice)
{
    const struct open_span *open = choice->writer->scratch->open;

    for (unsigned index = 0; index < MOST_OPEN_SPANS / 2; index++)
        if (open[index].state == SPAN_HELD)
            write_held(choice, &open[index]);
    remove_spans(choice->writer, 0, MOST_OPEN_SPANS / 2);
    choice->writer->has_forgotten = true;
}

/* A string may have changed by the span's end. So may the stack, but for a function's. */
static bool can_hold(const struct choice *choice)
{
    const struct trace_plan *plan = choice->event->plan;

    return !plan->has_strings && plan->count <= MOST_HELD_VALUES &&
           (plan->is_function || !choice->session->wishes.wants_stacks);
}

static void begin_span(const struct choice *choice)
{
    struct trace_writer *writer = choice->writer;
    const struct trace_event *event = choice->event;
    struct open_span *span;

    if (writer->open_spans == MOST_OPEN_SPANS)
        make_room(choice);
    span = &writer->scratch->open[writer->open_spans];
    span->plan = event->plan;
    span->frame = frame_of(event);
    if (!may_pass(choice, event, NULL, true)) {
        span->state = SPAN_UNWANTED;
    } else if (can_hold(choice) && !may_pass(choice, event, NULL, false)) {
        span->state = SPAN_HELD;
        for (uint32_t index = 0; index < event->plan->count; index++)
            ((volatile uint64_t *)span->values)[index] = event->values[index]; /* volatile, or this would be a call */
        span->began_ns = trace_now(&choice->session->clock, &writer->anchor);
    } else {
        span->state = SPAN_WRITTEN;
        write_now(choice);
    }
    writer->open_spans++;
}

static void end_held_span(const struct choice *choice, const struct open_span *span)
{
    struct trace_event first = {span->plan, span->values, span->began_ns, {0, 0}, NULL};

    choice->event->time_ns = trace_now(&choice->session->clock, &choice->writer->anchor);
    if (may_pass(choice, &first, choice->event, false)) {
        take_stack(choice);
        write_held(choice, span);
        markpatch_trace_write(choice->session, choice->writer, choice->event);
    }
}

/* False if it ends no span that is known. */
static bool end_span(const struct choice *choice)
{
    const struct trace_plan *plan = choice->event->plan;
    uint64_t frame = frame_of(choice->event);

    for (uint32_t index = choice->writer->open_spans; index--;) {
        const struct open_span *span = &choice->writer->scratch->open[index];

        if (span->plan->span != plan->span || span->frame != frame || !(span->plan->begins & plan->ends))
            continue;
        if (span->state == SPAN_WRITTEN)
            write_now(choice);
        else if (span->state == SPAN_HELD)
            end_held_span(choice, span);
        remove_spans(choice->writer, index, 1);
        return true;
    }
    return false;
}

void markpatch_trace_choose(struct trace_session *session, struct trace_writer *writer, struct trace_event *event,
                            const struct trace_origin *origin)
{
    const struct choice choice = {session, writer, event, origin};
    const struct trace_plan *plan = event->plan;

    if (!session->is_choosy)
        markpatch_trace_write(session, writer, event);
    else if (!writer->scratch && !(writer->scratch = markpatch_trace_map(sizeof *writer->scratch)))
        markpatch_trace_drop(session);
    else if (!session->wishes.step_count)
        write_now(&choice);
    else if (plan->begins)
        begin_span(&choice);
    else if (plan->ends && end_span(&choice))
        return;
    else if ((plan->ends && writer->has_forgotten) || may_pass(&choice, event, NULL, false))
        write_now(&choice);
}
