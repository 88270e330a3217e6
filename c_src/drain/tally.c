/* Adds up the rows of `stat`: counts, durations and histograms. shared/spans.h pairs the events and times the spans.
 *
 * Python says where each type of event has the fields of --by and --sum. This file asks it once for each, by returning
 * TALLY_ASKS before it has counted the event. Python calls drain_add_plan, and then the same function again.
 */
#include "covers.h"
#include "keys.h"

/* A plan that Python has given. A copy of its struct row_plan follows. */
struct known_plan {
    _Alignas(8) struct row *plain_row; /* the row of its name that has no items, once that has been needed */
};

/* The state of one `stat`. */
struct tally {
    struct tally_state state;
    struct pairing *pairing;
    struct table plans;       /* a struct known_plan, by plan_key */
    struct table rows;        /* a struct row and its items, by key */
    struct row **end_of_rows; /* the link that the next row goes into */
    size_t key_text;          /* bytes, of all the rows */
    struct key key;           /* the one at hand */
    size_t key_capacity;      /* bytes */
    struct covers covers;
};

/* Where a span or an event is counted. */
struct place {
    const struct row_plan *plan;
    struct row *row;
};

static const struct row_plan *plan_in(const struct known_plan *known)
{
    return (const struct row_plan *)(const void *)(known + 1);
}

/* Returns all that a plan depends on. A name gets its role, and other rows, once the span's other name is traced. */
static uint64_t plan_key(const struct tally *tally, const struct event *first, const struct event *last)
{
    return entry_of(first) | (uint64_t)(last ? 1 + entry_of(last) : 0) << 24 |
           (uint64_t)role_of(tally->pairing, first)->kind << 48;
}

/* Returns the plan for a span or an event, or null if Python has to be asked for it. */
static struct known_plan *plan_for(struct tally *tally, const struct event *first, const struct event *last)
{
    uint64_t key = plan_key(tally, first, last);

    tally->state.first = first;
    tally->state.last = last;
    return table_find(&tally->plans, &key, 1);
}

/* Takes the plan that was asked for. */
DRAIN_PUBLIC int drain_add_plan(struct tally *tally, const struct row_plan *plan)
{
    uint64_t key = plan_key(tally, tally->state.first, tally->state.last);
    uint64_t capacity = 8 + (uint64_t)plan->by_count * LARGEST_ITEM + plan->size; /* for any of its keys */
    struct known_plan *known;

    if (capacity > tally->key_capacity) {
        uint64_t *larger = capacity <= UINT32_MAX ? realloc(tally->key.words, (size_t)capacity) : NULL;

        if (!larger)
            return TALLY_NO_MEMORY;
        tally->key.words = larger;
        tally->key_capacity = (size_t)capacity;
    }
    if (!(known = table_add(&tally->plans, &key, 1, sizeof *known + plan->size)))
        return TALLY_NO_MEMORY;
    memcpy(known + 1, plan, plan->size);
    return TALLIED;
}

/* Adds a row with space for its items. A key is the number of a name, and then those. Returns null if out of memory. */
static struct row *add_row(struct tally *tally, const uint64_t *key, size_t size)
{
    size_t items_size = 8 * (size - 1);
    struct row *row = table_add(&tally->rows, key, size, sizeof *row + items_size);

    if (!row)
        return NULL;
    row->name = (uint32_t)key[0];
    row->items = (const uint64_t *)(const void *)(row + 1);
    row->items_size = (uint32_t)items_size;
    *tally->end_of_rows = row;
    tally->end_of_rows = &row->next;
    tally->state.row_count++;
    return row;
}

/* Returns the row with no items for a plan's name, or null if there is no memory. */
static struct row *plain_row(struct tally *tally, struct known_plan *known)
{
    uint64_t key = plan_in(known)->name;

    if (!known->plain_row && !(known->plain_row = table_find(&tally->rows, &key, 1)))
        known->plain_row = add_row(tally, &key, 1);
    return known->plain_row;
}

/* Finds or makes the row of a span or an event. A key that has a row keeps it, so that row's figures are exact. */
static int find_place(struct tally *tally, const struct event *first, const struct event *last, struct place *place)
{
    struct tally_state *state = &tally->state;
    struct known_plan *known = plan_for(tally, first, last);
    struct key *key = &tally->key;
    size_t size;

    if (!known)
        return TALLY_ASKS;
    place->plan = plan_in(known);
    if (!place->plan->by_count)
        return (place->row = plain_row(tally, known)) ? TALLIED : TALLY_NO_MEMORY;

    key->keeps_floats = false;
    build_key(key, place->plan, state, first, last);
    size = (size_t)(key->end - key->words);
    if ((place->row = table_find(&tally->rows, key->words, size)))
        return TALLIED;
    if (state->row_count >= state->most_rows || tally->key_text > state->most_key_text)
        return (place->row = plain_row(tally, known)) ? TALLIED : TALLY_NO_MEMORY;

    if (!(place->row = add_row(tally, key->words, size)))
        return TALLY_NO_MEMORY;
    key->keeps_floats = true; /* The row shows the values that it had first. */
    build_key(key, place->plan, state, first, last);
    memcpy(place->row + 1, key->words + 1, place->row->items_size);
    tally->key_text += key->text_size;
    return TALLIED;
}

static void add_integer(struct row *row, uint64_t value, bool is_signed)
{
    row->integers++;
    row->sum_low += value;
    row->sum_high += (uint64_t)(row->sum_low < value) - (is_signed && (int64_t)value < 0);
}

/* Adds the value of --sum to its row, if the span or the event has one. */
static void add_to_sum(const struct tally *tally, struct place place, const struct event *first,
                       const struct event *last)
{
    const struct value_source *source = &place.plan->sum;
    const struct event *event = source->kind == FROM_FIRST ? first : last;
    const struct event_type *type;
    struct row *row = place.row;
    double sum, value;
    char code;

    if (source->kind == FROM_NOTHING)
        return;
    if (source->kind == FROM_DURATION) {
        add_integer(row, last->time_ns - first->time_ns, true);
        return;
    }
    type = tally->state.types[entry_of(event)];
    if ((code = text_at(type, type->codes_at)[source->index]) == 's')
        return;
    if (code != 'd') {
        add_integer(row, event->values[source->index], code >= 'a');
        return;
    }
    memcpy(&value, &event->values[source->index], sizeof value);
    memcpy(&sum, &row->float_sum, sizeof sum);
    sum += value;
    memcpy(&row->float_sum, &sum, sizeof sum);
    row->floats++;
}

/* Adds the duration of a span that has ended to its row's count and histogram. */
static int add_duration(struct row *row, uint64_t duration)
{
    int dropped_bits = duration >> DURATION_BITS ? 64 - __builtin_clzll(duration) - DURATION_BITS : 0;
    size_t bucket = (size_t)dropped_bits * PER_OCTAVE + (size_t)(duration >> dropped_bits);
    uint64_t **octave = &row->octaves[bucket / PER_OCTAVE];

    if (!*octave && !(*octave = calloc(PER_OCTAVE, sizeof **octave)))
        return TALLY_NO_MEMORY;
    (*octave)[bucket % PER_OCTAVE]++;
    row->least = row->count++ && row->least < duration ? row->least : duration;
    row->most = row->most > duration ? row->most : duration;
    return TALLIED;
}

/* Counts a span as unfinished, and closes it. */
static int give_up(struct tally *tally, struct open_span *span)
{
    const struct event *first = first_event(span->start.begun);
    struct place place;
    int outcome = find_place(tally, first, NULL, &place);

    if (outcome != TALLIED)
        return outcome;
    place.row->unfinished++;
    add_to_sum(tally, place, first, NULL);
    release_span(tally->pairing, span);
    return TALLIED;
}

/* Opens the span that an event begins. A span that it displaces counts as unfinished. */
static int count_first_event(struct tally *tally, const struct event *event)
{
    struct span_key key = key_of(tally->pairing, tally->state.types, event);
    uint32_t *name = &tally->covers.span_names[entry_of(event)];
    bool is_forgotten;
    struct open_span *displaced = displaced_span(tally->pairing, &key, &is_forgotten);

    if (!*name) {
        const struct known_plan *known = plan_for(tally, event, NULL);

        if (!known)
            return TALLY_ASKS;
        *name = plan_in(known)->name;
    }
    if (displaced) {
        int outcome = give_up(tally, displaced);

        if (outcome != TALLIED)
            return outcome;
        tally->pairing->state.forgotten += is_forgotten;
    }
    return begin_span(tally->pairing, &key, event) ? TALLIED : TALLY_NO_MEMORY;
}

/* Closes the span that an event ends, and adds its duration to its row. */
static int count_last_event(struct tally *tally, const struct event *event)
{
    struct span_key key = key_of(tally->pairing, tally->state.types, event);
    struct open_span *span = span_find(&tally->pairing->table, &key);
    struct place place;
    uint64_t duration;
    int outcome;

    if (!span) {
        tally->state.unbegun++;
        return TALLIED;
    }
    if ((outcome = find_place(tally, first_event(span->start.begun), event, &place)) != TALLIED)
        return outcome;
    duration = span_duration(span, event->time_ns);
    if (add_duration(place.row, duration) != TALLIED || !add_times(&tally->covers, place.row, span, duration))
        return TALLY_NO_MEMORY;
    add_to_sum(tally, place, first_event(span->start.begun), event);
    release_span(tally->pairing, span);
    return TALLIED;
}

/* Counts an event that is not part of a span. */
static int count_lone_event(struct tally *tally, const struct event *event)
{
    struct place place;
    int outcome = find_place(tally, event, NULL, &place);

    if (outcome != TALLIED)
        return outcome;
    place.row->count++;
    add_to_sum(tally, place, event, NULL);
    return TALLIED;
}

/* Counts the spans whose last events may be missing at a gap as unfinished. */
static int count_gap(struct tally *tally, const struct event *gap)
{
    int outcome = TALLIED;

    for (struct open_span *span; outcome == TALLIED && (span = span_in_gap(tally->pairing, gap));)
        outcome = give_up(tally, span);
    return outcome;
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
    int outcome = TALLIED;

    for (struct open_span *span; outcome == TALLIED && (span = span_oldest(&tally->pairing->table));)
        outcome = give_up(tally, span);
    return outcome;
}

/* Returns a tally, which starts with its state, or null if there is no memory. The pairing stays the caller's. */
DRAIN_PUBLIC struct tally *drain_new_tally(struct pairing *pairing)
{
    struct tally *tally = calloc(1, sizeof *tally);

    if (tally) {
        tally->pairing = tally->covers.pairing = pairing;
        tally->end_of_rows = &tally->state.rows;
    }
    return tally;
}

DRAIN_PUBLIC void drain_free_tally(struct tally *tally)
{
    for (struct row *row = tally->state.rows; row; row = row->next)
        for (unsigned index = 0; index < OCTAVES; index++)
            free(row->octaves[index]);
    table_free(&tally->rows);
    table_free(&tally->plans);
    free_covers(&tally->covers);
    free(tally->key.words);
    free(tally);
}
