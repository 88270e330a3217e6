/* The plan for each format, and the shared catalog that tells the tool what a record's number means.
 *
 * One name can have several formats, so a hit may be the first to meet one, even in a signal handler.
 */
#include <string.h>

#include "trace.h"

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
static int reserve(uint32_t *counter, size_t amount, uint32_t limit)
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
    size_t name_size = strlen(name) + 1, text_size = strlen(text) + 1, size = name_size + text_size;
    uint32_t count = __atomic_load_n(&shared->entry_count, __ATOMIC_RELAXED);
    int index, start;

    for (index = 0; (uint32_t)index < count && index < TRACE_MAX_ENTRIES; index++) {
        uint32_t at = __atomic_load_n(&shared->entries[index], __ATOMIC_ACQUIRE); /* pairs with the store below */

        if (at && at < TRACE_TEXT_SIZE && size <= TRACE_TEXT_SIZE - at && shared->text[at - 1] == kind &&
            memcmp(shared->text + at, name, name_size) == 0 &&
            memcmp(shared->text + at + name_size, text, text_size) == 0)
            return index;
    }
    if ((start = reserve(&shared->text_used, 1 + size, TRACE_TEXT_SIZE)) < 0 ||
        (index = reserve(&shared->entry_count, 1, TRACE_MAX_ENTRIES)) < 0)
        return -1;
    shared->text[start++] = (char)kind;
    memcpy(shared->text + start, name, name_size);
    memcpy(shared->text + start + name_size, text, text_size);
    /* Pairs with the load above, and with the tool's in Buffers.entry. */
    __atomic_store_n(&shared->entries[index], (uint32_t)start, __ATOMIC_RELEASE);
    return index;
}

/* A format that cannot be used is published too: the tool says what is wrong with it. */
const struct trace_plan *markpatch_trace_plan(struct trace_marker *marker, const char *format)
{
    struct trace_plan *plan;
    int entry;

    /* Pairs with the exchange below. */
    for (plan = __atomic_load_n(&marker->plans, __ATOMIC_ACQUIRE); plan; plan = plan->next)
        if (strcmp(plan->format, format) == 0)
            return plan;
    if (!(plan = allocate(marker->session, sizeof *plan + strlen(format) + 1)))
        return NULL;
    entry = markpatch_trace_publish(marker->session->shared, ENTRY_FORMAT, marker->name, format);
    plan->usable = markpatch_trace_parse(format, plan) && entry >= 0;
    plan->entry = (uint32_t)entry;
    plan->format = strcpy((char *)(plan + 1), format);
    plan->next = __atomic_load_n(&marker->plans, __ATOMIC_RELAXED);
    /* Pairs with the load above. */
    while (!__atomic_compare_exchange_n(&marker->plans, &plan->next, plan, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        continue;
    return plan;
}

const struct trace_plan *markpatch_trace_learn_use(struct trace_marker *marker, const char *format)
{
    const struct trace_plan *plan = markpatch_trace_plan(marker, format);
    struct trace_use *use;

    /* Uses are forgotten but never freed, and must leave room for plans. */
    if (!plan || __atomic_load_n(&marker->session->pool_used, __ATOMIC_RELAXED) > TRACE_POOL_SIZE / 2 ||
        !(use = allocate(marker->session, sizeof *use)))
        return plan;
    *use = (struct trace_use){format, plan, __atomic_load_n(&marker->uses, __ATOMIC_RELAXED)};
    /* Pairs with the load in plan_for, in trace_record.c. */
    while (!__atomic_compare_exchange_n(&marker->uses, &use->next, use, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        continue;
    return plan;
}
