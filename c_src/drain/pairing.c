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
    free(pairing->spare);
    free(pairing);
}

/* Returns one of the last words that can begin or end a span, or null if there are not that many. */
DRAIN_PUBLIC const struct span_word *drain_span_word(size_t index)
{
    return index < SPAN_WORD_COUNT ? &span_words[index] : NULL;
}

/* Pairs the next events of a trace. Returns false if there is no memory.
 *
 * For each event, `spans` gets the number of the span that it begins or ends, and `given_up` that of a span which it
 * displaces. Both arrays start as zeros, which mean none. */
DRAIN_PUBLIC bool drain_pair(struct pairing *pairing, const struct event_type *const *types, const struct event *event,
                             size_t count, uint64_t *spans, uint64_t *given_up)
{
    for (size_t index = 0; index < count; index++, event = next_event(event)) {
        struct span_key key = key_of(pairing, types, event);
        uint32_t role = role_of(pairing, event)->kind;
        struct open_span *span;
        bool is_forgotten;

        if (role == ROLE_BEGINS) {
            if ((span = displaced_span(pairing, &key, &is_forgotten))) {
                given_up[index] = span->start.number;
                pairing->state.forgotten += is_forgotten;
                release_span(pairing, span);
            }
            if (!begin_span(pairing, &key, event))
                return false;
            spans[index] = pairing->begun_count;
        } else if (role == ROLE_ENDS && (span = span_find(&pairing->table, &key))) {
            spans[index] = span->start.number;
            release_span(pairing, span);
        }
    }
    return true;
}
