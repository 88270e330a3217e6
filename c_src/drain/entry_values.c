/* Copies the named values of a function's entry into its return.
 *
 * markpatch/tracing/events/entry_values.py says which values those are.
 */
#include <string.h>

#include "growing.h"
#include "pairing.h"

/* Returns how two event types are joined, or null if Python has not said yet. */
static const struct join *join_of(const struct joining *job, const struct event *first, const struct event *last)
{
    const struct join *join = job->joins[entry_of(last)];

    while (join && join->first_entry != NONE && (uint32_t)join->first_entry != entry_of(first))
        join++;
    return join && join->first_entry != NONE ? join : NULL;
}

/* Appends those of an event's strings whose values have a bit in `chosen`. Returns where they end. */
static char *append_strings(char *to, const struct event_type *type, const struct event *event, uint64_t chosen)
{
    const char *codes = text_at(type, type->codes_at), *from = (const char *)(event->values + type->count);

    for (uint32_t index = 0; type->strings && index < type->count; index++) {
        size_t size = codes[index] == 's' ? length_of(event->values[index]) : 0;

        if (chosen >> index & 1)
            to = (char *)memcpy(to, from, size) + size;
        from += size;
    }
    return to;
}

/* Adds a return with some values of its entry, which go before its frame. Returns false if there is no memory. */
static bool add_joined(const struct joining *job, const struct join *join, const struct event *first,
                       const struct event *last)
{
    const struct event_type *first_type = job->types[entry_of(first)], *last_type = job->types[entry_of(last)];
    struct event *joined = space_after(job->out, first->size + last->size);
    uint32_t count = last_type->arguments;
    char *end;

    if (!joined)
        return false;
    copy_words(joined, last, sizeof *last + count * sizeof(uint64_t));
    for (uint32_t index = 0; index < first_type->count; index++)
        if (join->carried >> index & 1)
            joined->values[count++] = first->values[index];
    joined->values[count++] = last->values[last_type->arguments];
    end = append_strings((char *)(joined->values + count), last_type, last, UINT64_MAX);
    end = append_strings(end, first_type, first, join->carried);
    while ((end - (char *)joined) % sizeof(uint64_t))
        *end++ = 0;
    if (last->entry & TRACE_DETAILED) {
        size_t size = details_of(last)->frame_count * sizeof(struct trace_frame) + sizeof(struct trace_details);

        copy_words(end, (const char *)next_event(last) - size, size);
        end += size;
    }
    joined->size = (uint32_t)(end - (char *)joined);
    joined->entry = join->joined_entry | (last->entry & TRACE_DETAILED);
    return append_item(job->out, joined->size);
}

/* Copies the event that is next. If it must ask how to join that, it changes nothing else. */
static int copy_with_entry_values(struct joining *job)
{
    struct pairing *pairing = job->pairing;
    const struct event *event = job->next;
    struct span_key key = key_of(pairing, job->types, event);
    struct open_span *span;
    bool has_memory;

    while ((span = span_to_give_up(pairing, &key, event)))
        release_span(pairing, span);
    if (role_of(pairing, event)->kind == ROLE_BEGINS) {
        has_memory = begin_span(pairing, &key, event) && append_event(job->out, event);
    } else if (role_of(pairing, event)->kind == ROLE_ENDS && (span = span_find(&pairing->table, &key))) {
        const struct event *first = first_event(span->start.begun);
        const struct join *join = join_of(job, first, event);

        if (!join) {
            job->first_entry = entry_of(first);
            job->last_entry = entry_of(event);
            return JOINING_ASKS;
        }
        has_memory = join->carried ? add_joined(job, join, first, event) : append_event(job->out, event) != NULL;
        release_span(pairing, span);
    } else {
        has_memory = append_event(job->out, event);
    }
    return has_memory ? JOINED : JOINING_NO_MEMORY;
}

/* Copies the events that are left, with more values in the returns. Returns why it has stopped. */
DRAIN_PUBLIC int drain_join(struct joining *job)
{
    for (; job->next < job->end; job->next = next_event(job->next)) {
        int outcome = copy_with_entry_values(job);

        if (outcome != JOINED)
            return outcome;
    }
    return JOINED;
}
