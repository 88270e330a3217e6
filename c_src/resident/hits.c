/* What a hit does while a trace has its marker. */
#include "resident.h"

/* Returns whether any trace still listens. With `keep`, the list can be used again. */
static inline bool record(struct markpatch_marker *marker, const char *format, va_list args, bool keep,
                          const struct trace_origin *origin)
{
    const char *name = MARKPATCH_FOLLOW(const char *, marker->name);
    unsigned traces = __atomic_load_n(&marker->traces, __ATOMIC_RELAXED);
    bool is_heard = false;

    for (unsigned slot = 0; traces; slot++, traces >>= 1) {
        struct trace_session *session = traces & 1 ? live_session(slot) : NULL;
        va_list copy;

        if (!session)
            continue;
        is_heard = true;
        if (!format) {
            markpatch_trace_drop(session);
        } else if (traces == 1 && !keep) {
            markpatch_trace_record(session, name, format, args, origin);
        } else {
            va_copy(copy, args);
            markpatch_trace_record(session, name, format, copy, origin);
            va_end(copy);
        }
    }
    return is_heard;
}

void markpatch_marker_hit(struct markpatch_marker *marker, const char *format, va_list args)
{
    /* Pairs with the runtime's store in put_hook. */
    bool is_attached = __atomic_load_n(&marker->attached, __ATOMIC_ACQUIRE);
    struct trace_origin caller = {(uintptr_t)__builtin_return_address(0), (uintptr_t)__builtin_dwarf_cfa(),
                                  *(const uintptr_t *)__builtin_frame_address(0), 0, true};

    record(marker, format, args, is_attached, &caller);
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

void markpatch_probe_hit(struct markpatch_marker *marker, const char *format, va_list args, const struct hit *hit)
{
    struct trace_origin point = {MARKPATCH_FOLLOW(uintptr_t, hit->site->point),
                                 (uintptr_t)hit->saved + hit->site->stack_pointer,
                                 *(const uintptr_t *)(hit->saved + MACHINE_SAVED_FP),
                                 *(const uintptr_t *)(hit->saved + MACHINE_SAVED_LINK), false};

    if (!record(marker, format, args, false, &point))
        fall_silent(marker);
}

/* The dynamic linker is about to change its libraries, or has mapped some and run none of their code. */
void markpatch_libraries_hit(struct markpatch_marker *marker, const char *format, va_list args)
{
    /* On our own stack this is `load` bringing in the runtime, and a trace would have to wait for that to end. */
    bool is_ours = (uintptr_t)resident() - (uintptr_t)__builtin_frame_address(0) < RESIDENT_STACK_SIZE;

    (void)marker, (void)format, (void)args;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS && !is_ours; slot++) {
        struct trace_session *session = live_session(slot);

        if (session) {
            markpatch_trace_forget(session);
            markpatch_ask_tool(session, REQUEST_LIBRARIES);
        }
    }
}

void markpatch_exec_hit(struct markpatch_marker *marker, const char *format, va_list args)
{
    (void)marker, (void)format, (void)args;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = live_session(slot);

        if (session)
            markpatch_ask_tool(session, REQUEST_EXEC);
    }
}

void markpatch_vfork_hit(struct markpatch_marker *marker, const char *format, va_list args)
{
    (void)marker, (void)format, (void)args;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = live_session(slot);

        if (session)
            markpatch_trace_doubt_thread(session);
    }
}
