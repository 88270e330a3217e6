/* Adds up the rows of `stat`: counts, durations and histograms. shared/spans.h pairs the events and times the spans.
 *
 * Python decides which row a span or an event belongs to. This file asks it once for each new key, by returning
 * TALLY_ASKS before it has changed anything. Python calls drain_answer, and then the same function again.
 */
#include <string.h>

#include "covers.h"

enum { KEY_CHAINS = 1 << 16, MOST_KEY_BYTES = 8 << 20 };

/* A key that Python has been asked about, and its row. Several keys may have one row. */
struct known_key {
    struct known_key *next;
    struct sums *sums;
    uint32_t addend, addend_index; /* an ADDEND_, and the index of the value in that event */
    size_t size; /* in words */
    uint64_t words[];
};

/* The state of one `stat`, with a hash table from keys to rows. */
struct tally {
    struct tally_state state;
    struct pairing *pairing;
    struct covers covers;
    struct known_key *keys[KEY_CHAINS];
    size_t key_bytes; /* of all the known keys */
    size_t key_size;  /* in words, of the key at hand */
    uint64_t key[(3 * TRACE_MAX_VALUES + 1) * (1 + TRACE_MAX_STRING / 8) + 2 * TRACE_MAX_FRAMES + 8];
};

static uint64_t mixed(uint64_t hash, uint64_t word)
{
    return ((hash << 5 | hash >> 59) ^ word) * 0x9e3779b97f4a7c15u;
}

/* Appends bytes to a key, padded with zeros to whole words. Returns the new end of the key. */
static uint64_t *add_bytes(uint64_t *key, const void *bytes, size_t size)
{
    key[size / 8] = 0;
    memcpy(key, bytes, size);
    return key + (size + 7) / 8;
}

/* Appends one of an event's values to a key, with its bytes if it is a string. Returns the new end of the key. */
static uint64_t *add_argument(uint64_t *key, const struct event_type *type, const struct event *event, uint32_t index)
{
    *key++ = event->values[index];
    if (text_at(type, type->codes_at)[index] != 's')
        return key;
    return add_bytes(key, string_of(type, event, index), length_of(event->values[index]));
}

/* Builds the key of a span or an event: its types, and all that the fields of --by can depend on. */
static void build_key(struct tally *tally, const struct event *first, const struct event *last)
{
    const struct tally_state *state = &tally->state;
    const struct event_type *type = state->types[entry_of(first)];
    uint64_t *key = tally->key;

    *key++ = entry_of(first) | (uint64_t)(last ? 1 + entry_of(last) : 0) << 32;
    for (uint32_t index = 0; index < type->arguments && state->by_arguments >> index; index++)
        if (state->by_arguments >> index & 1)
            key = add_argument(key, type, first, index);
    if (state->by & BY_RESULT && last && state->types[entry_of(last)]->arguments)
        key = add_argument(key, state->types[entry_of(last)], last, 0);
    for (uint32_t index = 0; state->by & BY_VALUES && index < type->arguments; index++)
        key = add_argument(key, type, first, index);
    if (state->by & BY_VALUES && last) /* Its first value is the result. */
        for (uint32_t index = 1; index < state->types[entry_of(last)]->arguments; index++)
            key = add_argument(key, state->types[entry_of(last)], last, index);
    if (state->by & BY_PID)
        *key++ = first->pid;
    if (state->by & BY_TID)
        *key++ = first->tid;
    if (state->by & BY_DURATION && last)
        *key++ = last->time_ns - first->time_ns;
    if (state->by & BY_STACK && first->entry & TRACE_DETAILED) {
        size_t size = (size_t)details_of(first)->frame_count * sizeof(struct trace_frame);

        key = add_bytes(key, (const char *)details_of(first) - size, size);
    }
    tally->key_size = (size_t)(key - tally->key);
}

static struct known_key **chain_of_key(struct tally *tally)
{
    uint64_t hash = 0;

    for (size_t index = 0; index < tally->key_size; index++)
        hash = mixed(hash, tally->key[index]);
    return &tally->keys[hash >> 48];
}

static bool is_key(const struct tally *tally, const struct known_key *known)
{
    size_t same = 0;

    while (same < known->size && known->words[same] == tally->key[same])
        same++;
    return same == known->size && same == tally->key_size;
}

/* Returns the key of a span or an event, or null if Python has to be asked for its row. */
static const struct known_key *key_for(struct tally *tally, const struct event *first, const struct event *last)
{
    build_key(tally, first, last);
    for (const struct known_key *known = *chain_of_key(tally); known; known = known->next)
        if (is_key(tally, known))
            return known;
    tally->state.first = first;
    tally->state.last = last;
    return NULL;
}

/* Forgets which row each key has. Python calls this when the roles have changed, and with them the rows' names. */
DRAIN_PUBLIC void drain_forget_keys(struct tally *tally)
{
    for (size_t index = 0; tally->key_bytes && index < KEY_CHAINS; index++)
        for (struct known_key *known; (known = tally->keys[index]); free(known))
            tally->keys[index] = known->next;
    tally->key_bytes = 0;
}

/* Notes the row of the key that was asked about last, and where it has the value of --sum. */
DRAIN_PUBLIC int drain_answer(struct tally *tally, struct sums *sums, uint32_t addend, uint32_t addend_index)
{
    size_t size = sizeof(struct known_key) + 8 * tally->key_size;
    struct known_key *known = malloc(size), **chain = chain_of_key(tally);

    if (!known)
        return TALLY_NO_MEMORY;
    if (tally->key_bytes > MOST_KEY_BYTES)
        drain_forget_keys(tally);
    *known = (struct known_key){*chain, sums, addend, addend_index, tally->key_size};
    memcpy(known->words, tally->key, 8 * known->size);
    *chain = known;
    tally->key_bytes += size;
    return TALLIED;
}

static void add_integer(struct sums *sums, uint64_t value, bool is_signed)
{
    sums->integers++;
    sums->sum_low += value;
    sums->sum_high += (uint64_t)(sums->sum_low < value) - (is_signed && (int64_t)value < 0);
}

/* Adds the value of --sum to its row, if the span or the event has one. */
static void add_to_sum(const struct tally *tally, const struct known_key *key, const struct event *first,
                       const struct event *last)
{
    const struct event *event = key->addend == ADDEND_OF_FIRST ? first : last;
    const struct event_type *type;
    struct sums *sums = key->sums;
    double sum, value;
    char code;

    if (key->addend == ADDEND_NONE)
        return;
    if (key->addend == ADDEND_DURATION) {
        add_integer(sums, last->time_ns - first->time_ns, true);
        return;
    }
    type = tally->state.types[entry_of(event)];
    if ((code = text_at(type, type->codes_at)[key->addend_index]) != 'd') {
        add_integer(sums, event->values[key->addend_index], code >= 'a');
        return;
    }
    memcpy(&value, &event->values[key->addend_index], sizeof value);
    memcpy(&sum, &sums->float_sum, sizeof sum);
    sum += value;
    memcpy(&sums->float_sum, &sum, sizeof sum);
    sums->floats++;
}

/* Adds the duration of a span that has ended to its row's count and histogram. */
static int add_duration(struct sums *sums, uint64_t duration)
{
    int dropped_bits = duration >> DURATION_BITS ? 64 - __builtin_clzll(duration) - DURATION_BITS : 0;
    size_t bucket = (size_t)dropped_bits * PER_OCTAVE + (size_t)(duration >> dropped_bits);
    uint64_t **octave = &sums->octaves[bucket / PER_OCTAVE];

    if (!*octave && !(*octave = calloc(PER_OCTAVE, sizeof **octave)))
        return TALLY_NO_MEMORY;
    (*octave)[bucket % PER_OCTAVE]++;
    sums->least = sums->count++ && sums->least < duration ? sums->least : duration;
    sums->most = sums->most > duration ? sums->most : duration;
    return TALLIED;
}

/* Counts a span as unfinished, and closes it. */
static int give_up(struct tally *tally, struct open_span *span)
{
    const struct event *first = first_event(span->start.begun);
    const struct known_key *known = key_for(tally, first, NULL);

    if (!known)
        return TALLY_ASKS;
    known->sums->unfinished++;
    add_to_sum(tally, known, first, NULL);
    release_span(tally->pairing, span);
    return TALLIED;
}

/* Opens the span that an event begins. A span that it displaces counts as unfinished. */
static int count_first_event(struct tally *tally, const struct event *event)
{
    struct span_key key = key_of(tally->pairing, tally->state.types, event);
    bool is_forgotten;
    struct open_span *displaced = displaced_span(tally->pairing, &key, &is_forgotten);

    if (displaced) {
        if (give_up(tally, displaced) != TALLIED)
            return TALLY_ASKS;
        tally->pairing->state.forgotten += is_forgotten;
    }
    return begin_span(tally->pairing, &key, event) ? TALLIED : TALLY_NO_MEMORY;
}

/* Closes the span that an event ends, and adds its duration to its row. */
static int count_last_event(struct tally *tally, const struct event *event)
{
    struct span_key key = key_of(tally->pairing, tally->state.types, event);
    struct open_span *span = span_find(&tally->pairing->table, &key);
    const struct known_key *known;
    struct sums *sums;
    uint64_t duration;

    if (!span) {
        tally->state.unbegun++;
        return TALLIED;
    }
    if (!(known = key_for(tally, first_event(span->start.begun), event)))
        return TALLY_ASKS;
    sums = known->sums;
    duration = span_duration(span, event->time_ns);
    if (add_duration(sums, duration) != TALLIED ||
        !cover_span(&tally->covers, tally->pairing, sums, span, duration, &sums->total) ||
        !cover_span(&tally->covers, tally->pairing, NULL, span, duration, &sums->self))
        return TALLY_NO_MEMORY;
    add_to_sum(tally, known, first_event(span->start.begun), event);
    release_span(tally->pairing, span);
    return TALLIED;
}

/* Counts an event that is not part of a span. */
static int count_lone_event(struct tally *tally, const struct event *event)
{
    const struct known_key *known = key_for(tally, event, NULL);

    if (!known)
        return TALLY_ASKS;
    known->sums->count++;
    add_to_sum(tally, known, event, NULL);
    return TALLIED;
}

/* Counts the spans whose last events may be missing at a gap as unfinished. */
static int count_gap(struct tally *tally, const struct event *gap)
{
    for (struct open_span *span; (span = span_in_gap(tally->pairing, gap));)
        if (give_up(tally, span) != TALLIED)
            return TALLY_ASKS;
    return TALLIED;
}

/* Counts the events that the state has left. */
DRAIN_PUBLIC int drain_tally(struct tally *tally)
{
    for (struct tally_state *state = &tally->state; state->left; state->left--, state->next = next_event(state->next)) {
        uint32_t role = role_of(tally->pairing, state->next)->kind;
        int outcome;

        if (role == ROLE_BEGINS)
            outcome = count_first_event(tally, state->next);
        else if (role == ROLE_ENDS)
            outcome = count_last_event(tally, state->next);
        else if (is_gap(state->next))
            outcome = count_gap(tally, state->next);
        else
            outcome = count_lone_event(tally, state->next);
        if (outcome != TALLIED)
            return outcome;
    }
    return TALLIED;
}

/* Counts the spans that are still open as unfinished. */
DRAIN_PUBLIC int drain_finish(struct tally *tally)
{
    for (struct open_span *span; (span = span_oldest(&tally->pairing->table));)
        if (give_up(tally, span) != TALLIED)
            return TALLY_ASKS;
    return TALLIED;
}

/* Returns a tally, which starts with its state, or null if there is no memory. The pairing stays the caller's. */
DRAIN_PUBLIC struct tally *drain_new_tally(struct pairing *pairing)
{
    struct tally *tally = calloc(1, sizeof *tally);

    if (tally)
        tally->pairing = pairing;
    return tally;
}

DRAIN_PUBLIC void drain_free_tally(struct tally *tally)
{
    drain_forget_keys(tally);
    free_covers(&tally->covers, NULL);
    free(tally);
}

/* Frees the histogram of a row. The structure itself is Python's. */
DRAIN_PUBLIC void drain_free_sums(struct sums *sums)
{
    for (unsigned index = 0; index < OCTAVES; index++)
        free(sums->octaves[index]);
}
