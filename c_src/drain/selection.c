/* Applies --where to the events of a trace. A span passes or fails as a whole.
 *
 * If the verdict on a span depends on its end, its first event waits in the pairing, and both are kept when it ends.
 */
#include "condition.h"
#include "growing.h"
#include "pairing.h"

/* This and the next two functions return false if there is no memory. */
static bool select_first_event(struct selection *selection, const struct span_key *key, const struct event *event)
{
    int verdict = verdict_on(selection, event, NULL, NULL);

    if (!begin_span(selection->pairing, key, event))
        return false;
    newest_span(selection->pairing)->verdict = verdict;
    return verdict != VERDICT_TRUE || append_event(selection->kept, event);
}

static bool select_last_event(struct selection *selection, const struct span_key *key, const struct event *event)
{
    struct open_span *span = span_find(&selection->pairing->table, key);
    struct begun *begun = span ? span->start.begun : NULL;
    bool has_memory = true;

    if (!span)
        return true;
    if (begun->verdict == VERDICT_TRUE)
        has_memory = append_event(selection->kept, event);
    else if (begun->verdict == VERDICT_NONE && verdict_on(selection, first_event(begun), event, NULL) == VERDICT_TRUE)
        has_memory = append_event(selection->kept, first_event(begun)) && append_event(selection->kept, event);
    release_span(selection->pairing, span);
    return has_memory;
}

/* Keeps what can be shown now that an event has come: nothing, the event, or its whole span. */
static bool select_event(struct selection *selection, const struct event *event)
{
    struct pairing *pairing = selection->pairing;
    struct span_key key = key_of(pairing, selection->types, event);
    bool has_left_a_kept_span = false;

    for (struct open_span *span; (span = span_to_give_up(pairing, &key, event)); release_span(pairing, span))
        has_left_a_kept_span |= span->start.begun->verdict == VERDICT_TRUE;
    if (is_gap(event)) /* Whoever pairs the kept events must give that span up too. */
        return !has_left_a_kept_span || append_event(selection->kept, event);
    if (role_of(pairing, event)->kind == ROLE_BEGINS)
        return select_first_event(selection, &key, event);
    if (role_of(pairing, event)->kind == ROLE_ENDS)
        return select_last_event(selection, &key, event);
    return verdict_on(selection, event, NULL, NULL) != VERDICT_TRUE || append_event(selection->kept, event);
}

/* Returns an event with its true time, or null if there is no memory. One that was held back is copied. */
static const struct event *with_true_time(const struct event *event, struct growing *copies)
{
    uint64_t began_ns = event->entry & TRACE_DETAILED ? details_of(event)->began_ns : 0;
    struct event *copy;

    if (!began_ns || began_ns >= event->time_ns)
        return event;
    copies->size = 0;
    if ((copy = append_event(copies, event)))
        copy->time_ns = began_ns;
    return copy;
}

/* Takes the next events of a trace. Returns false if there is no memory. */
DRAIN_PUBLIC bool drain_select(struct selection *selection, const struct event *event, size_t count)
{
    struct growing copies = {0};
    bool has_memory = true;

    for (; count-- && has_memory; event = next_event(event)) {
        const struct event *timed = with_true_time(event, &copies);

        has_memory = timed && select_event(selection, timed);
    }
    free(copies.data);
    return has_memory;
}

/* Orders spans by the times of their first events, and then as they have begun. */
static int compare_beginnings(const void *one, const void *other)
{
    struct begun *left = *(struct begun *const *)one, *right = *(struct begun *const *)other;
    uint64_t left_ns = first_event(left)->time_ns, right_ns = first_event(right)->time_ns;

    return left_ns != right_ns ? (left_ns < right_ns ? -1 : 1) : left->number < right->number ? -1 : 1;
}

/* At the end of a trace, keeps the first events that still wait and pass by the time that their spans have taken.
 *
 * Returns false if there is no memory. */
DRAIN_PUBLIC bool drain_select_unfinished(struct selection *selection, uint64_t ended_ns)
{
    struct span_table *table = &selection->pairing->table;
    struct begun **passed = malloc((table->end + 1) * sizeof *passed);
    bool has_memory = passed;
    size_t count = 0;

    for (uint32_t slot = table->first; slot < table->end && has_memory; slot++) {
        struct begun *begun = table->slots[slot].start.begun;

        if (table->slots[slot].is_open && begun->verdict == VERDICT_NONE &&
            verdict_on(selection, first_event(begun), NULL, &ended_ns) == VERDICT_TRUE)
            passed[count++] = begun;
    }
    if (count)
        qsort(passed, count, sizeof *passed, compare_beginnings);
    for (size_t index = 0; index < count && has_memory; index++)
        has_memory = append_event(selection->kept, first_event(passed[index]));
    free(passed);
    return has_memory;
}
