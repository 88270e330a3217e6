/* Pairs the events of spans, as markpatch/tracing/events/spans.py does, and adds up each row of `stat`.
 *
 * Python decides which row a span or an event belongs to. This asks it once for each spelling of a key, by returning
 * before it has changed anything, and is then called again.
 */
#include <stdlib.h>
#include <string.h>

#include "drain.h"

enum { BITS = 6, PER_OCTAVE = 1 << (BITS - 1), OCTAVES = 64 - BITS + 2 }; /* BITS of a duration are kept */
enum { CHAINS = 1 << 16, MOST_KEY_BYTES = 8 << 20 };
enum { ALONE, BEGINS, ENDS };
enum { BY_RESULT = 1, BY_PID = 2, BY_TID = 4, BY_DURATION = 8, BY_STACK = 16 };
enum { TALLIED, TALLY_ASKS, TALLY_NO_MEMORY };

struct role {
    uint32_t kind, stem; /* the two names of a span have one number */
};

struct sums {
    uint64_t count, unfinished, total, least, most;
    uint64_t *octaves[OCTAVES]; /* each null, or PER_OCTAVE counts */
};

struct open_span {
    struct open_span *next; /* in its chain, the latest first */
    struct open_span **link;
    struct open_span *older, *newer;
    uint64_t call;
    uint32_t stem;
    _Alignas(8) char first[]; /* a struct event */
};

struct known_key {
    struct known_key *next;
    struct sums *sums;
    size_t size;
    uint64_t words[];
};

/* What Python reads and writes. */
struct tally_state {
    uint64_t by_arguments; /* a bit for each */
    uint64_t unbegun, forgotten;
    uint32_t by, most_open;
    const struct shape *const *shapes;
    const struct role *roles;
    const struct event *next;
    size_t left;
    const struct event *first, *last; /* what is asked about; the second may be null */
};

struct tally {
    struct tally_state state;
    struct open_span *open[CHAINS], *oldest, *newest;
    struct open_span *spare; /* the last that was closed; most calls can take its memory */
    uint32_t open_count;
    struct known_key *keys[CHAINS];
    size_t key_bytes, key_size; /* of all that are known; in words, of the one at hand */
    uint64_t key[(TRACE_MAX_VALUES + 1) * (1 + TRACE_MAX_STRING / 8) + 2 * TRACE_MAX_FRAMES + 8];
};

static uint64_t mixed(uint64_t hash, uint64_t word)
{
    return ((hash << 5 | hash >> 59) ^ word) * 0x9e3779b97f4a7c15u;
}

static const struct event *first_of(const struct open_span *span)
{
    return (const struct event *)(const void *)span->first;
}

static uint64_t *add_bytes(uint64_t *key, const void *bytes, size_t size)
{
    key[size / 8] = 0;
    memcpy(key, bytes, size);
    return key + (size + 7) / 8;
}

static uint64_t *add_argument(uint64_t *key, const struct shape *shape, const struct event *event, uint32_t index)
{
    *key++ = event->values[index];
    if (text_at(shape, shape->codes_at)[index] != 's')
        return key;
    return add_bytes(key, string_of(shape, event, index), length_of(event->values[index]));
}

/* All that the fields of --by can depend on. */
static void spell_key(struct tally *tally, const struct event *first, const struct event *last)
{
    const struct tally_state *state = &tally->state;
    const struct shape *shape = state->shapes[entry_of(first)];
    uint64_t *key = tally->key;

    *key++ = entry_of(first) | (uint64_t)(last ? 1 + entry_of(last) : 0) << 32;
    for (uint32_t index = 0; index < shape->arguments && state->by_arguments >> index; index++)
        if (state->by_arguments >> index & 1)
            key = add_argument(key, shape, first, index);
    if (state->by & BY_RESULT && last && state->shapes[entry_of(last)]->arguments)
        key = add_argument(key, state->shapes[entry_of(last)], last, 0);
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

/* Null if Python has to say. */
static struct sums *sums_for(struct tally *tally, const struct event *first, const struct event *last)
{
    spell_key(tally, first, last);
    for (const struct known_key *known = *chain_of_key(tally); known; known = known->next)
        if (is_key(tally, known))
            return known->sums;
    tally->state.first = first;
    tally->state.last = last;
    return NULL;
}

/* The roles have changed, and with them the rows' names. */
DRAIN_PUBLIC void drain_forget_keys(struct tally *tally)
{
    for (size_t index = 0; tally->key_bytes && index < CHAINS; index++)
        for (struct known_key *known; (known = tally->keys[index]); free(known))
            tally->keys[index] = known->next;
    tally->key_bytes = 0;
}

/* The row of what was last asked about. */
DRAIN_PUBLIC int drain_answer(struct tally *tally, struct sums *sums)
{
    size_t size = sizeof(struct known_key) + 8 * tally->key_size;
    struct known_key *known = malloc(size), **chain = chain_of_key(tally);

    if (!known)
        return TALLY_NO_MEMORY;
    if (tally->key_bytes > MOST_KEY_BYTES)
        drain_forget_keys(tally);
    *known = (struct known_key){*chain, sums, tally->key_size};
    memcpy(known->words, tally->key, 8 * known->size);
    *chain = known;
    tally->key_bytes += size;
    return TALLIED;
}

static int add_duration(struct sums *sums, uint64_t duration)
{
    int spare = duration >> BITS ? 64 - __builtin_clzll(duration) - BITS : 0;
    size_t bucket = (size_t)spare * PER_OCTAVE + (size_t)(duration >> spare);
    uint64_t **octave = &sums->octaves[bucket / PER_OCTAVE];

    if (!*octave && !(*octave = calloc(PER_OCTAVE, sizeof **octave)))
        return TALLY_NO_MEMORY;
    (*octave)[bucket % PER_OCTAVE]++;
    sums->least = sums->count++ && sums->least < duration ? sums->least : duration;
    sums->most = sums->most > duration ? sums->most : duration;
    sums->total += duration;
    return TALLIED;
}

static void close_span(struct tally *tally, struct open_span *span)
{
    if ((*span->link = span->next))
        span->next->link = span->link;
    *(span->older ? &span->older->newer : &tally->oldest) = span->newer;
    *(span->newer ? &span->newer->older : &tally->newest) = span->older;
    tally->open_count--;
    if (tally->spare)
        free(tally->spare);
    tally->spare = span;
}

static int give_up(struct tally *tally, struct open_span *span)
{
    struct sums *sums = sums_for(tally, first_of(span), NULL);

    if (!sums)
        return TALLY_ASKS;
    sums->unfinished++;
    close_span(tally, span);
    return TALLIED;
}

static int open_span(struct tally *tally, struct open_span **chain, const struct event *event, uint32_t stem,
                     uint64_t call)
{
    struct open_span *span = tally->spare;

    if (span && first_of(span)->size == event->size)
        tally->spare = NULL;
    else if (!(span = malloc(sizeof *span + event->size)))
        return TALLY_NO_MEMORY;
    *span = (struct open_span){*chain, chain, tally->newest, NULL, call, stem};
    copy_words(span->first, event, event->size);
    if (span->next)
        span->next->link = &span->next;
    *(span->older ? &span->older->newer : &tally->oldest) = span;
    *chain = tally->newest = span;
    tally->open_count++;
    return TALLIED;
}

static int end_span(struct tally *tally, struct open_span *span, const struct event *last)
{
    const struct event *first = first_of(span);
    struct sums *sums = sums_for(tally, first, last);
    uint64_t duration = last->time_ns > first->time_ns ? last->time_ns - first->time_ns : 0;
    int outcome = sums ? add_duration(sums, duration) : TALLY_ASKS;

    if (outcome == TALLIED)
        close_span(tally, span);
    return outcome;
}

static int add_to_span(struct tally *tally, const struct event *event, const struct role *role)
{
    const struct shape *shape = tally->state.shapes[entry_of(event)];
    uint64_t call = shape->arguments < shape->count ? event->values[shape->arguments] : 0;
    struct open_span **chain = &tally->open[mixed(mixed(mixed(0, event->tid), role->stem), call) >> 48], *span = *chain;

    while (span && (span->call != call || span->stem != role->stem || first_of(span)->tid != event->tid ||
                    first_of(span)->pid != event->pid))
        span = span->next;
    if (role->kind == ENDS) {
        tally->state.unbegun += !span;
        return span ? end_span(tally, span, event) : TALLIED;
    }
    if (span && call) { /* an exception or a longjmp has left the earlier call */
        if (give_up(tally, span) != TALLIED)
            return TALLY_ASKS;
    } else if (tally->open_count == tally->state.most_open) {
        if (give_up(tally, tally->oldest) != TALLIED)
            return TALLY_ASKS;
        tally->state.forgotten++;
    }
    return open_span(tally, chain, event, role->stem, call);
}

/* Counts the events that are left. */
DRAIN_PUBLIC int drain_tally(struct tally *tally)
{
    for (struct tally_state *state = &tally->state; state->left; state->left--, state->next = next_event(state->next)) {
        const struct role *role = &state->roles[entry_of(state->next)];
        struct sums *sums;
        int outcome = TALLIED;

        if (role->kind != ALONE)
            outcome = add_to_span(tally, state->next, role);
        else if ((sums = sums_for(tally, state->next, NULL)))
            sums->count++;
        else
            outcome = TALLY_ASKS;
        if (outcome != TALLIED)
            return outcome;
    }
    return TALLIED;
}

/* Counts the spans that are still open as unfinished. */
DRAIN_PUBLIC int drain_finish(struct tally *tally)
{
    while (tally->oldest)
        if (give_up(tally, tally->oldest) != TALLIED)
            return TALLY_ASKS;
    return TALLIED;
}

/* It starts with its state. Null if there is no memory. */
DRAIN_PUBLIC struct tally *drain_new_tally(void)
{
    return calloc(1, sizeof(struct tally));
}

DRAIN_PUBLIC void drain_free_tally(struct tally *tally)
{
    while (tally->oldest)
        close_span(tally, tally->oldest);
    drain_forget_keys(tally);
    free(tally->spare);
    free(tally);
}

/* The structure itself is Python's. */
DRAIN_PUBLIC void drain_free_sums(struct sums *sums)
{
    for (unsigned index = 0; index < OCTAVES; index++)
        free(sums->octaves[index]);
}
