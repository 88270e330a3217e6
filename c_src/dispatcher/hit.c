/* Decides who is to get a hit, and sets up the calls.
 *
 * markpatch_enter, in arch/, saves the general registers and calls markpatch_begin. If that returns 1, it saves the
 * vector registers too, and makes each call that markpatch_next sets up.
 */
#include "program_state.h"

_Static_assert(__builtin_offsetof(struct call, integers) == CALL_INTEGERS, "");
_Static_assert(__builtin_offsetof(struct call, floats) == CALL_FLOATS, "");
_Static_assert(__builtin_offsetof(struct call, probe) == CALL_PROBE, "");
_Static_assert(__builtin_offsetof(struct hit, state_size) == HIT_STATE_SIZE, "");
_Static_assert(__builtin_offsetof(struct hit, state_way) == HIT_STATE_WAY, "");
_Static_assert(sizeof(struct call) <= CALL_SIZE && sizeof(struct hit) <= HIT_SIZE && sizeof(struct operand) == 24, "");

#define POINTER_TYPE ((struct field_type){TYPE_POINTER, sizeof(void *)})

/* How many of a call's arguments have been put in each place. */
struct filled {
    unsigned integers, floats, words;
};

/* Puts an argument after the first `used` words in memory. Returns how many are used then. */
static unsigned put_in_memory(uintptr_t *words, unsigned used, u64 value, struct field_type type)
{
    if (type.size > sizeof(uintptr_t)) {
        used += -used % MACHINE_WIDE_ALIGNMENT;
        words[used++] = (uintptr_t)value;
        value >>= 32;
    }
    words[used] = (uintptr_t)value;
    return used + 1;
}

/* Returns a va_list of the values. This uses them up: they are packed in place, as arguments in memory. */
static uintptr_t pack_list(struct hit *hit, u64 storage[4])
{
    unsigned used = 0;

    for (unsigned index = 0; index < hit->site->count; index++) {
        /* A trace would record part of a cut text as if it were the string. */
        u64 value = hit->cut_texts >> index & 1 ? 0 : hit->values[index];

        used = put_in_memory((uintptr_t *)hit->values, used, value, hit->site->operands[index].type);
    }
    return machine_va_list(storage, hit->values);
}

/* Returns the site's format, or null to tell the hook that a value could not be read. */
static uintptr_t format_for_hook(const struct hit *hit)
{
    return hit->unreadable ? 0 : MARKPATCH_FOLLOW(uintptr_t, hit->site->format);
}

/* The slow path of markpatch_begin, with the same result. Where the dispatcher has no phase, it has been added to a
 * running process, and the hook is an agent_hook. */
static __attribute__((noinline)) int serve(struct markpatch_marker *marker, struct hit *hit)
{
    markpatch_hook *hook = markpatch_hook_of(marker);
    uintptr_t call = (uintptr_t)__atomic_load_n(&marker->call, __ATOMIC_RELAXED);
    bool wants_print = markpatch_wants_print(marker, (markpatch_call *)call);

    if (hook && !markpatch_file.phase && hit->site->format) { /* the tracing agent's call of dlopen has no format */
        ((agent_hook *)(uintptr_t)hook)(marker, hit);
        hook = 0;
    }
    if (!wants_print && !call && !hook)
        return 0;
    if (wants_print && hit->site->kind == PROBE_HOOK) { /* no other hook is ever switched on to print */
        markpatch_guard_print(hit);
        return 0;
    }
    hit->hook = hook;
    hit->call = call;
    markpatch_read_operands(hit);
    if (wants_print)
        markpatch_print(MARKPATCH_FOLLOW(const char *, marker->name), MARKPATCH_FOLLOW(const char *, hit->site->format),
                        hit->values, hit->unreadable);
    if (hit->unreadable) { /* a probe cannot be told that a value is missing, but a trace counts the hit */
        hit->call = 0;
        if (!__atomic_load_n(&marker->traces, __ATOMIC_RELAXED) ||
            __atomic_load_n(&marker->hook_data, __ATOMIC_RELAXED))
            hit->hook = 0; /* it may be a runtime's */
    }
    if (!hit->call && !hit->hook)
        return 0;
    choose_state_saving(hit);
    return 1;
}

/* Runs the built-in probe and a trace's hook, if those are wanted. Returns whether there are other probes to call. */
int markpatch_begin(const struct site *site, const unsigned char *saved, struct hit *hit)
{
    struct markpatch_marker *marker = MARKPATCH_FOLLOW(struct markpatch_marker *, site->marker);
    void *shortcut = site->access == SITE_QUICK ? __atomic_load_n(&marker->hook_data, __ATOMIC_RELAXED) : NULL;

    /* Pairs with the barrier before the store that switched the site on. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    if (shortcut && ((agent_shortcut *)(uintptr_t)shortcut)(site, saved, marker))
        return 0;
    hit->site = site;
    hit->saved = saved;
    return serve(marker, hit);
}

/* Adds an argument to a call, in the register or the stack word that the ABI gives it. */
static void pass(struct call *call, struct filled *filled, u64 value, struct field_type type)
{
    if (type.kind == TYPE_DOUBLE && filled->floats != MACHINE_FLOAT_ARGUMENTS)
        call->floats[filled->floats++] = value;
    else if (type.kind != TYPE_DOUBLE && filled->integers != MACHINE_INTEGER_ARGUMENTS)
        call->integers[filled->integers++] = value;
    else
        filled->words = put_in_memory(call->stack, filled->words, value, type);
}

/* Sets up the arguments of a probe function: the format, and then each value. */
static void pass_as_variadic(const struct hit *hit, struct call *call)
{
    struct filled filled = {0, 0, 0};

    pass(call, &filled, MARKPATCH_FOLLOW(uintptr_t, hit->site->format), POINTER_TYPE);
    for (unsigned index = 0; index < hit->site->count; index++)
        pass(call, &filled, hit->values[index], hit->site->operands[index].type);
}

/* Sets up the arguments of a markpatch_hook: the marker, the format, and a va_list of the values. */
static void pass_as_list(struct hit *hit, struct call *call)
{
    struct filled filled = {0, 0, 0};

    pass(call, &filled, MARKPATCH_FOLLOW(uintptr_t, hit->site->marker), POINTER_TYPE);
    pass(call, &filled, format_for_hook(hit), POINTER_TYPE);
    pass(call, &filled, pack_list(hit, call->list), POINTER_TYPE);
}

/* Sets up the next call for the assembly to make, or returns 0. The vector state has been saved. */
int markpatch_next(struct hit *hit, struct call *call, int is_first)
{
    if (!is_first && hit->error)
        *hit->error = hit->saved_error;
    hit->error = 0;
    if (hit->call) {
        if ((hit->error = errno_address()))
            hit->saved_error = *hit->error;
        pass_as_variadic(hit, call);
        call->probe = MARKPATCH_FOLLOW(uintptr_t, hit->site->marker) + hit->call;
        hit->call = 0;
        return 1;
    }
    if (!hit->hook)
        return 0;
    pass_as_list(hit, call); /* the runtime keeps errno itself */
    call->probe = (uintptr_t)hit->hook;
    hit->hook = 0;
    return 1;
}
