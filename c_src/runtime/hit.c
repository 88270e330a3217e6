/* Calls the probes that are attached to a marker when it is hit. This writes only to the thread's own record. */
#include "grace.h"
#include "registry.h"

/* Pairs with the stores in attachments.c that add and remove a link. Acquire would do for adding;
 * without membarrier, removing needs this load to stay after the entry in any_hit. */
static inline struct link *follow(struct link *const *pointer)
{
    return __atomic_load_n(pointer, __ATOMIC_SEQ_CST);
}

static __attribute__((noinline)) void call_with_copy(const struct link *link, const char *name, const char *format,
                                                     va_list args)
{
    va_list copy;

    va_copy(copy, args);
    link->probe(link->data, name, format, copy);
    va_end(copy);
}

/* Calls each probe of a list, and puts errno back after each. */
static __attribute__((noinline)) void call_probes(const struct probe_list *list, int *error, const char *format,
                                                  va_list args)
{
    int saved = *error;

    for (struct link *link = follow(&list->first), *next; link; link = next) {
        next = follow(&link->next);
        if (__builtin_expect(next != NULL, 0))
            call_with_copy(link, list->name, format, args);
        else /* the va_list was started for us alone, so the last probe can have it */
            link->probe(link->data, list->name, format, args);
        *error = saved;
    }
}

/* Handles any hit, including a thread's first, a nested one, and one without membarrier. */
static __attribute__((noinline)) void any_hit(struct markpatch_marker *marker, const char *format, va_list args)
{
    const struct probe_list *list = __atomic_load_n(&marker->hook_data, __ATOMIC_RELAXED);
    struct reader *reader = __atomic_load_n(&markpatch_reader, __ATOMIC_RELAXED);
    unsigned long state;

    if (__builtin_expect(!reader, 0) && !(reader = markpatch_claim_reader()))
        return;
    /* A signal handler's hit between this load and the entry makes us reuse its numbers,
     * which can only make a writer wait for this hit too. A nested hit stores the odd
     * number that is there already. */
    state = __atomic_load_n(&reader->state, __ATOMIC_RELAXED);
    if (__builtin_expect(markpatch_has_membarrier, 1)) {
        /* Pairs with the loads in await_reader, which may miss the last exit and see this instead. */
        __atomic_store_n(&reader->state, state | 1, __ATOMIC_RELEASE);
        /* Pairs with the membarrier in markpatch_await_readers. */
        __atomic_signal_fence(__ATOMIC_SEQ_CST);
    } else {
        /* Pairs with the first load in await_reader. */
        __atomic_store_n(&reader->state, state | 1, __ATOMIC_SEQ_CST);
    }
    call_probes(list, __atomic_load_n(&reader->error, __ATOMIC_RELAXED), format, args);
    if (__builtin_expect(!(state & 1), 1))
        /* Pairs with the loads in await_reader: the probes' work comes before their data is freed. */
        __atomic_store_n(&reader->state, state + 2, __ATOMIC_RELEASE);
}

/* Handles the usual hit by the steps of any_hit. It keeps few values across the probe, since stores are what a hit
 * costs. */
void markpatch_hit(struct markpatch_marker *marker, const char *format, va_list args)
{
    struct reader *reader = __atomic_load_n(&markpatch_reader, __ATOMIC_RELAXED);
    const struct probe_list *list;
    const struct link *link;
    unsigned long state;

    if (__builtin_expect(!reader || !markpatch_has_membarrier, 0) ||
        __builtin_expect((state = __atomic_load_n(&reader->state, __ATOMIC_RELAXED)) & 1, 0)) {
        any_hit(marker, format, args);
        return;
    }
    list = __atomic_load_n(&marker->hook_data, __ATOMIC_RELAXED);
    /* Pairs with the loads in await_reader, which may miss the last exit and see this instead. */
    __atomic_store_n(&reader->state, state + 1, __ATOMIC_RELEASE);
    /* Pairs with the membarrier in markpatch_await_readers. */
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    link = follow(&list->first);
    if (__builtin_expect(link && !follow(&link->next), 1)) {
        int saved = *__atomic_load_n(&reader->error, __ATOMIC_RELAXED);
        int *error;

        link->probe(link->data, list->name, format, args);
        error = __atomic_load_n(&reader->error, __ATOMIC_RELAXED);
        if (__builtin_expect(*error != saved, 0))
            *error = saved;
    } else {
        call_probes(list, __atomic_load_n(&reader->error, __ATOMIC_RELAXED), format, args);
    }
    /* Pairs with the loads in await_reader: the probes' work comes before their data is freed. */
    __atomic_store_n(&reader->state, __atomic_load_n(&reader->state, __ATOMIC_RELAXED) + 1, __ATOMIC_RELEASE);
}
