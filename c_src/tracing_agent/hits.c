/* The functions that traced markers and patched probes call, and the lifecycle hooks for dlopen, exec and vfork. */
#include "../recorder/quick.h"
#include "quick_strings.h"
#include "tracing_agent.h"

/* Returns the session of the one trace that has the marker, or null if there are none or several. It may be over. */
static inline struct trace_session *only_session(struct markpatch_marker *marker)
{
    unsigned traces = __atomic_load_n(&marker->traces, __ATOMIC_RELAXED);

    if (UNLIKELY(!traces || traces & (traces - 1)))
        return NULL;
    /* Pairs with the store in markpatch_join. */
    return __atomic_load_n(&agent()->sessions[__builtin_ctz(traces)], __ATOMIC_ACQUIRE);
}

/* The slow path of a compiled marker: each trace gets the hit, and then the runtime's probes do. */
static __attribute__((noinline)) void serve_marker(struct markpatch_marker *marker, const char *format, va_list args,
                                                   uintptr_t pc, uintptr_t sp, uintptr_t fp)
{
    /* Pairs with the runtime's store in put_hook. */
    bool is_attached = __atomic_load_n(&marker->attached, __ATOMIC_ACQUIRE);
    unsigned traces = __atomic_load_n(&marker->traces, __ATOMIC_RELAXED);
    const char *name = MARKPATCH_FOLLOW(const char *, marker->name);
    struct trace_origin caller = {pc, sp, fp, 0, true};

    for (unsigned slot = 0; traces; slot++, traces >>= 1) {
        struct trace_session *session = traces & 1 ? live_session(slot) : NULL;
        va_list copy;

        if (session && !format) {
            markpatch_trace_drop(session);
        } else if (session) {
            va_copy(copy, args);
            markpatch_trace_record(session, name, format, copy, &caller);
            va_end(copy);
        }
    }
    if (is_attached && format)
        (*(markpatch_hook **)marker->hook_data)(marker, format, args);
}

/* The hook of a compiled marker. It takes the fast path if one trace, and no probe of the runtime's, has the marker. */
void markpatch_marker_hit(struct markpatch_marker *marker, const char *format, va_list args)
{
    struct trace_session *session = only_session(marker);
    struct trace_key key = {MARKPATCH_FOLLOW(const char *, marker->name), format};
    uintptr_t word = (uintptr_t)&word, sp = (uintptr_t)__builtin_dwarf_cfa();
    const struct trace_cached_plan *cached;
    const struct trace_plan *plan;
    struct quick_record quick;

    if (UNLIKELY(!session || __atomic_load_n(&marker->attached, __ATOMIC_RELAXED) ||
                 !(cached = find_cached(session, key)) || !(plan = cached->plan)->plain_size ||
                 !begin_quickly(session, plan, plan->plain_size, sp, &word, &quick))) {
        serve_marker(marker, format, args, (uintptr_t)__builtin_return_address(0), (uintptr_t)__builtin_dwarf_cfa(),
                     *(const uintptr_t *)__builtin_frame_address(0));
        return;
    }
    for (const struct trace_field *field = plan->fields; quick.values < quick.end; field++)
        *quick.values++ = TAKE_INTEGER(args, field->type);
    end_quickly(session, &quick);
}

/* Unhooks a probe whose traces are all over, and lowers its USDT semaphores unless `enable` has it on. A tool that was
 * killed cannot take its probes out, so this makes their later hits cheap. */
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

/* Returns whether a site has a string while a seccomp filter keeps us from checking memory. Such a hit is dropped,
 * since a good string would be shown as a bad pointer. */
static bool has_unchecked_string(const struct trace_session *session, const struct site *site)
{
    if (trace_can_check_memory(session))
        return false;
    for (unsigned index = 0; index < site->count; index++)
        if (site->operands[index].type.kind == TYPE_STRING)
            return true;
    return false;
}

/* Tells the recorder what a site says of its probe. `unknown` has a bit for each field that a hit could not read.
 * This is done at the first hit with those bits, and the events of each such plan have a type of their own. */
static __attribute__((noinline)) const struct trace_plan *plan_of_site(struct trace_session *session, const char *name,
                                                                       const struct site *site, uint32_t unknown)
{
    struct trace_field fields[site->count + 1];
    struct trace_probe probe = {
        .kind = site->kind,
        .is_followed_jump = site->is_followed_jump,
        .count = site->count,
        .fields = fields,
        .name = name,
        .field_names = MARKPATCH_FOLLOW(const char *, site->field_names),
        .format = MARKPATCH_FOLLOW(const char *, site->format),
    };

    for (unsigned index = 0; index < site->count; index++) {
        const struct operand *operand = &site->operands[index];
        const struct value_path *path = path_of(operand);

        fields[index].type = unknown >> index & 1 ? (struct field_type){TYPE_UNKNOWN, 0} : operand->type;
        fields[index].limit = trace_string_limit(operand->limit);
        fields[index].number = path ? path->number : 0;
        fields[index].limiters = operand->limiters;
    }
    return markpatch_trace_probe_plan(session, &probe);
}

/* Returns the value that a general register had at a hit. `place` is an operand's `base` or `index`. */
static uintptr_t saved_register(const struct hit *hit, int place)
{
    if (place == NO_REGISTER)
        return 0;
    if (place == STACK_POINTER)
        return (uintptr_t)hit->saved + hit->site->stack_pointer;
    return *(const uintptr_t *)(hit->saved + place);
}

/* Returns whether a hit is at an indirect jump that is going to stay in its function, and so is no return.
 *
 * A target in memory is read without a check, since the jump is about to read it too. */
static bool is_computed_goto(const struct hit *hit)
{
    const struct site *site = hit->site;
    const struct jump_check *check = (const struct jump_check *)&site->operands[site->count];
    uintptr_t target;

    if (!site->part_count)
        return false;
    target = saved_register(hit, check->target.base) + saved_register(hit, check->target.index) * check->target.scale +
             (uintptr_t)check->target.displacement;
    if (check->target.flags & OPERAND_RELATIVE)
        target += (uintptr_t)&check->target;
    if (check->target.flags & OPERAND_MEMORY)
        __builtin_memcpy(&target, (const void *)target, sizeof target);
    for (unsigned index = 0; index < site->part_count; index++)
        if (target - MARKPATCH_FOLLOW(uintptr_t, check->parts[index].start) < check->parts[index].size)
            return true;
    return false;
}

/* The slow path of a patched probe: records a hit with its values in one session. */
static ALWAYS_INLINE void record_values(struct trace_session *session, const char *name, const struct hit *hit,
                                        const uint64_t *values, uint32_t unknown)
{
    const struct site *site = hit->site;
    struct trace_origin point = {MARKPATCH_FOLLOW(uintptr_t, site->point), (uintptr_t)hit->saved + site->stack_pointer,
                                 *(const uintptr_t *)(hit->saved + MACHINE_SAVED_FP),
                                 *(const uintptr_t *)(hit->saved + MACHINE_SAVED_LINK), false};
    struct trace_key key = {site, (const char *)(uintptr_t)unknown};
    const struct trace_cached_plan *cached = find_cached(session, key);
    const struct trace_plan *plan;

    plan = cached ? cached->plan : markpatch_trace_cache_plan(session, key, plan_of_site(session, name, site, unknown));
    markpatch_trace_record_values(session, plan, values, &point);
    if (site->stub_state && plan && !unknown &&
        only_session(MARKPATCH_FOLLOW(struct markpatch_marker *, site->marker)) == session)
        markpatch_prime(session, site, plan);
}

/* Records the hit of a USDT probe, whose operands have been read. */
static void record_probe(struct trace_session *session, const char *name, struct hit *hit)
{
    if (hit->unreadable || has_unchecked_string(session, hit->site)) {
        markpatch_trace_drop(session);
        return;
    }
    for (unsigned cut = hit->cut_texts; cut; cut &= cut - 1) /* A cut "(bad pointer)" would pass for the string. */
        hit->values[__builtin_ctz(cut)] = 0;
    record_values(session, name, hit, hit->values, 0);
}

/* Reads and records the hit of a function or of a source line. */
static ALWAYS_INLINE void record_function(struct trace_session *session, const char *name, const struct hit *hit)
{
    uint64_t values[hit->site->count + 1];
    uint32_t unknown = 0;

    if (!read_plain_operands(hit->site, hit->saved, values)) {
        bool lacks_frame; /* Without its last field, the frame, a call could not be paired. */

        unknown = markpatch_read_values(session, hit, values);
        lacks_frame = hit->site->kind != PROBE_SOURCE_LINE && unknown >> (hit->site->count - 1);
        if (lacks_frame || has_unchecked_string(session, hit->site)) {
            markpatch_trace_drop(session);
            return;
        }
    }
    record_values(session, name, hit, values, unknown);
}

/* The fast path of a patched probe that has no recording stub, which the dispatcher calls as an agent_shortcut. */
static bool record_quickly(const struct site *site, const unsigned char *saved, struct markpatch_marker *marker)
{
    struct trace_session *session = only_session(marker);
    uintptr_t word = (uintptr_t)&word, sp = (uintptr_t)saved + site->stack_pointer;
    const struct trace_cached_plan *cached;
    const struct trace_plan *plan;
    struct quick_record quick;

    if (UNLIKELY(!session || marker->wish != MARKPATCH_WISH_OFF || marker->call ||
                 !(cached = find_cached(session, (struct trace_key){site, NULL}))))
        return false;
    plan = cached->plan;
    if (UNLIKELY(!plan->plain_size))
        return plan->has_strings && record_strings_quickly(session, plan, site, saved);
    if (UNLIKELY(!begin_quickly(session, plan, plan->plain_size, sp, &word, &quick)))
        return false;
    for (const struct operand *operand = site->operands; quick.values < quick.end; operand++)
        *quick.values++ = plain_value(site, operand, saved);
    end_quickly(session, &quick);
    return true;
}

/* The hook of a USDT probe or a function that is patched in memory. It gives the hit to each trace that has it. */
void markpatch_probe_hit(struct markpatch_marker *marker, struct hit *hit)
{
    void *shortcut = NULL;
    bool is_heard = false;

    for (unsigned slot = 0, traces = __atomic_load_n(&marker->traces, __ATOMIC_RELAXED); traces; slot++, traces >>= 1) {
        struct trace_session *session = traces & 1 ? live_session(slot) : NULL;

        if (!session)
            continue;
        if (is_computed_goto(hit))
            return;
        if (hit->site->kind >= PROBE_FUNCTION_ENTRY) {
            record_function(session, MARKPATCH_FOLLOW(const char *, marker->name), hit);
        } else {
            if (!is_heard)
                markpatch_read_operands(hit);
            record_probe(session, MARKPATCH_FOLLOW(const char *, marker->name), hit);
        }
        is_heard = true;
        if (!session->selects_events) /* Otherwise every hit would try the fast path in vain. */
            shortcut = (void *)(uintptr_t)record_quickly;
    }
    /* The shortcut may be unset, or still be that of an older release's tracing agent. */
    if (__atomic_load_n(&marker->hook_data, __ATOMIC_RELAXED) != shortcut)
        __atomic_store_n(&marker->hook_data, shortcut, __ATOMIC_RELAXED);
    if (!is_heard)
        fall_silent(marker);
}

/* The lifecycle hook in the dynamic linker, which is about to change its libraries, or has mapped some and run none of
 * their code. The thread waits while the tool patches the new ones. */
void markpatch_libraries_hit(struct markpatch_marker *marker, struct hit *hit)
{
    /* On our own stack this is `load` bringing in the runtime, and a trace would have to wait for that to end. */
    uintptr_t top = agent()->load_stack, frame = (uintptr_t)__builtin_frame_address(0);
    bool is_ours = frame < top && top - frame < AGENT_LOAD_STACK_SIZE;

    (void)marker, (void)hit;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS && !is_ours; slot++) {
        struct trace_session *session = live_session(slot);

        if (session) {
            markpatch_trace_forget(session);
            if (!markpatch_ask_tool(session, REQUEST_LIBRARIES))
                trace_notice(session->shared, NOTICE_NOT_FOLLOWED);
        }
    }
}

/* The lifecycle hook before an exec. The thread waits until the tool is ready to follow it into the new program. */
void markpatch_exec_hit(struct markpatch_marker *marker, struct hit *hit)
{
    (void)marker, (void)hit;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = live_session(slot);

        if (session && !markpatch_ask_tool(session, REQUEST_EXEC))
            trace_notice(session->shared, NOTICE_NOT_FOLLOWED);
    }
}

/* The lifecycle hook before a vfork. It keeps the child from passing for this thread and writing to its ring. */
void markpatch_vfork_hit(struct markpatch_marker *marker, struct hit *hit)
{
    (void)marker, (void)hit;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = live_session(slot);

        if (session)
            markpatch_trace_doubt_thread(session);
    }
}
