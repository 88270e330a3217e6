/* What a hit does while a trace has its marker. */
#include "../recorder/quick.h"
#include "resident.h"

void markpatch_marker_hit(struct markpatch_marker *marker, const char *format, va_list args)
{
    /* Pairs with the runtime's store in put_hook. */
    bool is_attached = __atomic_load_n(&marker->attached, __ATOMIC_ACQUIRE);
    unsigned traces = __atomic_load_n(&marker->traces, __ATOMIC_RELAXED);
    const char *name = MARKPATCH_FOLLOW(const char *, marker->name);
    struct trace_origin caller = {(uintptr_t)__builtin_return_address(0), (uintptr_t)__builtin_dwarf_cfa(),
                                  *(const uintptr_t *)__builtin_frame_address(0), 0, true};

    for (unsigned slot = 0; traces; slot++, traces >>= 1) {
        struct trace_session *session = traces & 1 ? live_session(slot) : NULL;
        va_list copy;

        if (session && !format) {
            markpatch_trace_drop(session);
        } else if (session && traces == 1 && !is_attached) {
            markpatch_trace_record(session, name, format, args, &caller);
        } else if (session) {
            va_copy(copy, args);
            markpatch_trace_record(session, name, format, copy, &caller);
            va_end(copy);
        }
    }
    if (is_attached && format)
        (*(markpatch_hook **)marker->hook_data)(marker, format, args);
}

/* A tool that was killed cannot take its probes out, so the first hit makes the later ones cheap. */
static void fall_silent(struct markpatch_marker *marker)
{
    struct semaphore_list *list = (struct semaphore_list *)(marker + 1);

    __atomic_store_n(&marker->hook, NULL, __ATOMIC_RELAXED);
    if (__atomic_load_n(&marker->wish, __ATOMIC_RELAXED) == MARKPATCH_WISH_ON)
        return;
    for (unsigned index = 0; index < list->count; index++) {
        unsigned char raised = 1;

        /* Whoever changes the byte changes the count. Pairs with the tool's stop of the process. */
        if (__atomic_compare_exchange_n((unsigned char *)&list->items[index].is_raised, &raised, 0, false,
                                        __ATOMIC_SEQ_CST, __ATOMIC_RELAXED))
            __atomic_fetch_sub(MARKPATCH_FOLLOW(short *, list->items[index].semaphore), 1, __ATOMIC_SEQ_CST);
    }
}

static __attribute__((noinline)) void record_with_care(struct trace_session *session, const char *name,
                                                       const struct hit *hit, const uintptr_t *word)
{
    const struct site *site = hit->site;
    struct trace_origin point = {MARKPATCH_FOLLOW(uintptr_t, site->point), (uintptr_t)hit->saved + site->stack_pointer,
                                 *(const uintptr_t *)(hit->saved + MACHINE_SAVED_FP),
                                 *(const uintptr_t *)(hit->saved + MACHINE_SAVED_LINK), false};
    uint64_t values[MOST_OPERANDS];

    if (hit->unreadable) {
        markpatch_trace_drop(session);
        return;
    }
    for (unsigned index = 0; index < site->count; index++) /* part of a cut text would pass for the string */
        ((volatile uint64_t *)values)[index] = hit->cut_texts >> index & 1 ? 0 : hit->values[index];
    markpatch_trace_record_values(session, name, MARKPATCH_FOLLOW(const char *, site->format), values, &point, word);
}

void markpatch_probe_hit(struct markpatch_marker *marker, const struct hit *hit)
{
    const char *name = MARKPATCH_FOLLOW(const char *, marker->name);
    const char *format = MARKPATCH_FOLLOW(const char *, hit->site->format);
    uintptr_t word = (uintptr_t)&word;
    bool is_heard = false;

    for (unsigned slot = 0, traces = __atomic_load_n(&marker->traces, __ATOMIC_RELAXED); traces; slot++, traces >>= 1) {
        struct trace_session *session = traces & 1 ? live_session(slot) : NULL;

        if (!session)
            continue;
        is_heard = true;
        if (hit->unreadable | hit->cut_texts || !trace_record_quickly(session, name, format, hit->values, &word))
            record_with_care(session, name, hit, &word);
    }
    if (!is_heard)
        fall_silent(marker);
}

/* The dynamic linker is about to change its libraries, or has mapped some and run none of their code. */
void markpatch_libraries_hit(struct markpatch_marker *marker, const struct hit *hit)
{
    /* On our own stack this is `load` bringing in the runtime, and a trace would have to wait for that to end. */
    bool is_ours = (uintptr_t)resident() - (uintptr_t)__builtin_frame_address(0) < RESIDENT_STACK_SIZE;

    (void)marker, (void)hit;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS && !is_ours; slot++) {
        struct trace_session *session = live_session(slot);

        if (session) {
            markpatch_trace_forget(session);
            markpatch_ask_tool(session, REQUEST_LIBRARIES);
        }
    }
}

void markpatch_exec_hit(struct markpatch_marker *marker, const struct hit *hit)
{
    (void)marker, (void)hit;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = live_session(slot);

        if (session)
            markpatch_ask_tool(session, REQUEST_EXEC);
    }
}

void markpatch_vfork_hit(struct markpatch_marker *marker, const struct hit *hit)
{
    (void)marker, (void)hit;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = live_session(slot);

        if (session)
            markpatch_trace_doubt_thread(session);
    }
}
