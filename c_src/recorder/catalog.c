/* The plan for each format, and the shared catalog that tells the tool what a record's number means.
 *
 * One name can have several formats, so a hit may be the first to meet one, even in a signal handler.
 */
#include "../shared/text.h"
#include "choosing.h"

enum { PLACES = 2 * TRACE_MAX_ENTRIES }; /* in the shared `hashed` */

static uint32_t hash_of(const char *name)
{
    uint32_t hash = 0x811c9dc5;

    while (*name)
        hash = (hash ^ (unsigned char)*name++) * 0x01000193;
    return hash;
}

/* With its zero. */
static size_t size_of(const char *text)
{
    return length_up_to(text, SIZE_MAX) + 1;
}

static bool is_same(const char *left, const char *right)
{
    for (; *left == *right; left++, right++)
        if (!*left)
            return true;
    return false;
}

static void *allocate(struct trace_session *session, size_t size)
{
    size_t used = __atomic_load_n(&session->pool_used, __ATOMIC_RELAXED);

    size = (size + 15) & ~(size_t)15;
    do {
        if (size > TRACE_POOL_SIZE - used)
            return NULL;
    } while (!__atomic_compare_exchange_n(&session->pool_used, &used, used + size, true, __ATOMIC_RELAXED,
                                          __ATOMIC_RELAXED));
    return session->pool + used;
}

/* The start of `amount` more of a shared counter's range, or -1. */
static int take_range(uint32_t *counter, size_t amount, uint32_t limit)
{
    uint32_t used = __atomic_load_n(counter, __ATOMIC_RELAXED);

    do {
        if (used > limit || amount > limit - used)
            return -1;
    } while (!__atomic_compare_exchange_n(counter, &used, used + (uint32_t)amount, true, __ATOMIC_RELAXED,
                                          __ATOMIC_RELAXED));
    return (int)used;
}

/* An entry that is there already is reused, so that running a program again and again takes no room. */
int markpatch_trace_publish(struct trace_shared *shared, int kind, const char *name, const char *text)
{
    size_t name_size = size_of(name), text_size = size_of(text), size = name_size + text_size;
    uint32_t place = hash_of(name) % PLACES, found, at;
    int index, start;

    for (unsigned tries = 0; tries < PLACES; tries++, place = (place + 1) % PLACES) {
        if (!(found = __atomic_load_n(&shared->hashed[place], __ATOMIC_RELAXED)))
            break;
        index = (int)((found - 1) % TRACE_MAX_ENTRIES);
        at = __atomic_load_n(&shared->entries[index], __ATOMIC_ACQUIRE); /* pairs with the store below */
        if (at && at < TRACE_TEXT_SIZE && size <= TRACE_TEXT_SIZE - at && shared->text[at - 1] == kind &&
            __builtin_memcmp(shared->text + at, name, name_size) == 0 &&
            __builtin_memcmp(shared->text + at + name_size, text, text_size) == 0)
            return index;
    }
    if ((start = take_range(&shared->text_used, 1 + size, TRACE_TEXT_SIZE)) < 0 ||
        (index = take_range(&shared->entry_count, 1, TRACE_MAX_ENTRIES)) < 0)
        return -1;
    shared->text[start++] = (char)kind;
    __builtin_memcpy(shared->text + start, name, name_size);
    __builtin_memcpy(shared->text + start + name_size, text, text_size);
    /* Pairs with the load above, and with the tool's in Buffers.entry. */
    __atomic_store_n(&shared->entries[index], (uint32_t)start, __ATOMIC_RELEASE);
    /* If another takes the same place, one of the two may be published again. That does no harm. */
    __atomic_store_n(&shared->hashed[place], (uint32_t)index + 1, __ATOMIC_RELAXED);
    return index;
}

static bool may_be_quick(const struct trace_session *session, const struct trace_plan *plan)
{
    for (uint32_t index = 0; index < plan->count; index++)
        if (plan->values[index].type > INT64)
            return false;
    return !session->is_choosy && session->clock.window && (session->has_quick_key || !MACHINE_QUICK_KEY);
}

/* A format that cannot be used is published too: the tool says what is wrong with it. */
const struct trace_plan *markpatch_trace_plan(struct trace_session *session, const char *name, const char *format)
{
    struct trace_plan **bucket = &session->plans[trace_bucket(hash_of(name))], *plan;
    uint32_t room = markpatch_trace_most_values(format);
    size_t name_size = size_of(name), format_size = size_of(format);
    char *texts;

    /* Pairs with the exchange below. */
    for (plan = __atomic_load_n(bucket, __ATOMIC_ACQUIRE); plan; plan = plan->next)
        if (is_same(plan->name, name) && is_same(plan->format, format))
            return plan;
    if (!(plan = allocate(session, sizeof *plan + room * sizeof *plan->values + name_size + format_size)))
        return NULL;
    texts = (char *)(plan->values + room);
    plan->room = room;
    if (!markpatch_trace_plan_tail(plan, format)) {
        int entry = markpatch_trace_publish(session->shared, ENTRY_FORMAT, name, format);

        plan->usable = markpatch_trace_parse(format, plan) && entry >= 0;
        plan->entry = (uint32_t)entry;
        if (plan->usable && may_be_quick(session, plan))
            plan->plain_size = (uint32_t)sizeof(struct trace_record) + 8 * plan->count;
    }
    plan->name = __builtin_memcpy(texts, name, name_size);
    plan->format = __builtin_memcpy(texts + name_size, format, format_size);
    markpatch_trace_name_span(plan);
    plan->next = __atomic_load_n(bucket, __ATOMIC_RELAXED);
    /* Pairs with the load above. */
    while (!__atomic_compare_exchange_n(bucket, &plan->next, plan, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        continue;
    return plan;
}

const struct trace_plan *markpatch_trace_learn_use(struct trace_session *session, struct trace_key key,
                                                   const char *name, const char *format)
{
    const struct trace_plan *plan = markpatch_trace_plan(session, name, format);
    struct trace_use **bucket = &session->uses[trace_bucket_of(key)], *use;

    /* Uses are forgotten but never freed, and must leave room for plans. */
    if (!plan || __atomic_load_n(&session->pool_used, __ATOMIC_RELAXED) > TRACE_POOL_SIZE / 4 * 3 ||
        !(use = allocate(session, sizeof *use)))
        return plan;
    *use = (struct trace_use){key, plan, __atomic_load_n(bucket, __ATOMIC_RELAXED)};
    /* Pairs with the load in known_use. */
    while (!__atomic_compare_exchange_n(bucket, &use->next, use, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        continue;
    return plan;
}

void markpatch_trace_forget(struct trace_session *session)
{
    for (unsigned index = 0; index < TRACE_BUCKETS; index++)
        __atomic_store_n(&session->uses[index], NULL, __ATOMIC_RELAXED);
}
