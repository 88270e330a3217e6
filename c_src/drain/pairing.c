/* Python's access to the pairing of events. markpatch/tracing/events/spans.py is the other side. */
#include "pairing.h"

/* Returns a pairing, which starts with its state, or null if there is no memory. */
DRAIN_PUBLIC struct pairing *drain_new_pairing(void)
{
    return calloc(1, sizeof(struct pairing));
}

DRAIN_PUBLIC void drain_free_pairing(struct pairing *pairing)
{
    for (struct open_span *span; (span = span_oldest(&pairing->table));)
        release_span(pairing, span);
    free_idle_threads(pairing);
    free(pairing->spare);
    free(pairing);
}

/* Returns one of the last words that can begin or end a span, or null if there are not that many. */
DRAIN_PUBLIC const struct span_word *drain_span_word(size_t index)
{
    return index < SPAN_WORD_COUNT ? &span_words[index] : NULL;
}

/* Pairs the next events of a trace. Returns how many spans it has given up, or -1 if there is no memory.
 *
 * For each event, `spans` gets the number of the span that it begins or ends. It starts as zeros, which mean none.
 * `given_up` has space for the spans that are open now, and for one more for each event. */
DRAIN_PUBLIC int drain_pair(struct pairing *pairing, const struct event_type *const *types, const struct event *event,
                            size_t count, uint64_t *spans, struct given_up *given_up)
{
    int given_up_count = 0;

    for (size_t index = 0; index < count; index++, event = next_event(event)) {
        struct span_key key = key_of(pairing, types, event);
        uint32_t role = role_of(pairing, event)->kind;
        struct open_span *span;

        for (; (span = span_to_give_up(pairing, &key, event)); release_span(pairing, span))
            given_up[given_up_count++] = (struct given_up){index, span->start.begun->number};
        if (role == ROLE_BEGINS) {
            if (!begin_span(pairing, &key, event))
                return -1;
            spans[index] = pairing->begun_count;
        } else if (role == ROLE_ENDS && (span = span_find(&pairing->table, &key))) {
            spans[index] = span->start.begun->number;
            release_span(pairing, span);
        }
    }
    return given_up_count;
}
