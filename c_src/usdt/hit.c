/* Decides who is to get a hit, and sets up the calls. */
#include "usdt.h"

_Static_assert(__builtin_offsetof(struct call, integers) == CALL_INTEGERS, "");
_Static_assert(__builtin_offsetof(struct call, floats) == CALL_FLOATS, "");
_Static_assert(__builtin_offsetof(struct call, probe) == CALL_PROBE, "");
_Static_assert(__builtin_offsetof(struct hit, state_size) == HIT_STATE_SIZE, "");
_Static_assert(__builtin_offsetof(struct hit, state_way) == HIT_STATE_WAY, "");
_Static_assert(sizeof(struct call) <= CALL_SIZE && sizeof(struct hit) <= HIT_SIZE && sizeof(struct operand) == 24, "");

#ifdef __x86_64__
enum { INTEGER_REGISTERS = 6 };
#else
enum { INTEGER_REGISTERS = 8 };
#endif

#ifdef __x86_64__
static void cpuid(unsigned leaf, unsigned part, unsigned out[4])
{
    __asm__("cpuid" : "=a"(out[0]), "=b"(out[1]), "=c"(out[2]), "=d"(out[3]) : "a"(leaf), "c"(part));
}

/* How to save the vector state, in the low three bits, and how many bytes that takes. */
static u64 ask_processor(void)
{
    unsigned out[4];
    u64 size = 576;
    int has_short_masks;

    cpuid(1, 0, out);
    if (!(out[2] >> 27 & 1))
        return size | STATE_FXSAVE;
    for (unsigned part = 2; part < 8; part++) {
        cpuid(13, part, out);
        if (STATE_MASK >> part & 1 && out[0] + out[1] > size)
            size = (out[0] + out[1] + 63) & ~63u;
    }
    cpuid(7, 0, out);
    has_short_masks = (out[1] >> 16 & 1) && !(out[1] >> 30 & 1); /* AVX-512 without kmovq */
    cpuid(13, 1, out);
    return size | ((out[0] & 6) == 6 && !has_short_masks ? STATE_IN_USE : out[0] & 2 ? STATE_XSAVEC : STATE_XSAVE);
}

static void choose_state_saving(struct hit *hit)
{
    u64 *cache = MARKPATCH_FOLLOW(u64 *, markpatch_file.state_cache), known = __atomic_load_n(cache, __ATOMIC_RELAXED);

    if (!known)
        __atomic_store_n(cache, known = ask_processor(), __ATOMIC_RELAXED);
    hit->state_size = (unsigned)known & ~7u;
    hit->state_way = known & 7;
}
#endif

/* Runs the built-in probe if the tool wants it. Returns whether there are other probes to call. */
int markpatch_begin(const struct site *site, const unsigned char *saved, struct hit *hit)
{
    struct markpatch_marker *marker = MARKPATCH_FOLLOW(struct markpatch_marker *, site->marker);
    unsigned unreadable;

    /* Pairs with the barrier before the store that switched the site on. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    /* Pairs with the runtime's store of hook, which follows hook_data and wish. */
    hit->hook = __atomic_load_n(&marker->hook, __ATOMIC_ACQUIRE);
    hit->call = (u64)__atomic_load_n(&marker->call, __ATOMIC_RELAXED);
    hit->site = site;
    unreadable = markpatch_read_operands(hit, saved);
    if (!hit->call && __atomic_load_n(&marker->wish, __ATOMIC_RELAXED) != MARKPATCH_WISH_OFF)
        markpatch_print(MARKPATCH_FOLLOW(const char *, marker->name), MARKPATCH_FOLLOW(const char *, site->format),
                        hit->values, unreadable);
    if (unreadable || (!hit->call && !hit->hook)) /* a probe cannot be told that a value is missing */
        return 0;
#ifdef __x86_64__
    choose_state_saving(hit);
#endif
    return 1;
}

static int *errno_address(void)
{
    const struct file *file = &markpatch_file;
    char *thread;

    if (file->errno_function)
        return MARKPATCH_FOLLOW(int *(*)(void), file->errno_function)();
    if (file->errno_slot)
        return markpatch_call_slot(MARKPATCH_FOLLOW(u64 *, file->errno_slot));
    if (!file->errno_offset)
        return 0;
#ifdef __x86_64__
    __asm__("mov %%fs:0, %0" : "=r"(thread));
#else
    __asm__("mrs %0, tpidr_el0" : "=r"(thread));
#endif
    return (int *)(thread + file->errno_offset);
}

static void pass_as_variadic(const struct hit *hit, struct call *call)
{
    unsigned integers = 1, floats = 0, stacked = 0;

    call->integers[0] = MARKPATCH_FOLLOW(u64, hit->site->format);
    for (unsigned index = 0; index < hit->site->count; index++) {
        int is_float = hit->site->operands[index].flags & OPERAND_FLOAT;

        if (is_float ? floats < 8 : integers < INTEGER_REGISTERS)
            *(is_float ? &call->floats[floats++] : &call->integers[integers++]) = hit->values[index];
        else
            call->stack[stacked++] = hit->values[index];
    }
}

/* A va_list whose registers are used up, so that every argument comes from the values. */
static void pass_as_list(struct hit *hit, struct call *call)
{
    for (unsigned index = 0; hit->cut_texts >> index; index++)
        if (hit->cut_texts >> index & 1)
            hit->values[index] = 0; /* a trace would record part of the text as if it were the string */
#ifdef __x86_64__
    call->list[0] = 48 | 176ul << 32;
    call->list[1] = (u64)hit->values;
#else
    call->list[0] = (u64)hit->values;
    call->list[3] = 0;
#endif
    call->integers[0] = MARKPATCH_FOLLOW(u64, hit->site->marker);
    call->integers[1] = MARKPATCH_FOLLOW(u64, hit->site->format);
    call->integers[2] = (u64)call->list;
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
        call->probe = MARKPATCH_FOLLOW(u64, hit->site->marker) + hit->call;
        hit->call = 0;
        return 1;
    }
    if (!hit->hook)
        return 0;
    pass_as_list(hit, call); /* the runtime keeps errno itself */
    call->probe = (u64)hit->hook;
    hit->hook = 0;
    return 1;
}
