/* Reads a site's operands, and decides who is to get them. */
#include "usdt.h"

#define PAGE 4096ul
#define NEAR_STACK (1ul << 16)

_Static_assert(__builtin_offsetof(struct hit, integers) == HIT_INTEGERS, "");
_Static_assert(__builtin_offsetof(struct hit, floats) == HIT_FLOATS, "");
_Static_assert(__builtin_offsetof(struct hit, probe) == HIT_PROBE, "");
_Static_assert(__builtin_offsetof(struct hit, state_size) == HIT_STATE_SIZE, "");
_Static_assert(__builtin_offsetof(struct hit, state_way) == HIT_STATE_WAY, "");
_Static_assert(sizeof(struct hit) <= HIT_SIZE, "");

#ifdef __x86_64__
enum { SIGPROCMASK = 14, INTEGER_REGISTERS = 6 };
#else
enum { SIGPROCMASK = 135, INTEGER_REGISTERS = 8 };
#endif

/* The kernel reads the mask before it rejects the request, so EFAULT tells of the page and nothing changes. */
static int is_readable(u64 address)
{
    return address >= PAGE && markpatch_system_call(SIGPROCMASK, -1, (long)(address & ~7ul), 0, 8) != -14;
}

static const char *safe_string(u64 address)
{
    for (u64 at = address;; at++) {
        if ((at == address || at % PAGE == 0) && !is_readable(at))
            return address ? "(bad pointer)" : "(null)";
        if (!*(const char *)at)
            return (const char *)address;
    }
}

static u64 little_endian(const unsigned char *bytes, unsigned size)
{
    u64 value = 0;

    if (size == sizeof value)
        __builtin_memcpy(&value, bytes, sizeof value);
    else
        while (size--)
            value = value << 8 | bytes[size];
    return value;
}

static u64 register_value(const struct site *site, const unsigned char *saved, int place)
{
    if (place == NO_REGISTER)
        return 0;
    return place == STACK_POINTER ? (u64)saved + site->stack_pointer : little_endian(saved + place, 8);
}

static u64 double_of_float(u64 bits)
{
    u64 sign = bits >> 31 << 63, fraction = bits & 0x7fffff;
    long exponent = bits >> 23 & 0xff;

    if (exponent == 0xff)
        return sign | 0x7fful << 52 | fraction << 29;
    if (!exponent && !fraction)
        return sign;
    if (!exponent)
        for (exponent = 1; !(fraction & 0x800000); exponent--)
            fraction <<= 1;
    return sign | (u64)(exponent - 127 + 1023) << 52 | (fraction & 0x7fffff) << 29;
}

/* The program itself never reads a memory operand, so its address may be bad. */
static int read_operand(const struct site *site, const struct operand *operand, const unsigned char *saved, u64 *value)
{
    u64 index = register_value(site, saved, operand->index), result;
    unsigned flags = operand->flags, spare = 64 - 8u * operand->size;

    index = flags & OPERAND_INDEX_SIGNED ? (u64)(int)index : flags & OPERAND_INDEX_UNSIGNED ? (unsigned)index : index;
    result = register_value(site, saved, operand->base) + index * operand->scale + (u64)operand->displacement;
    result += flags & OPERAND_RELATIVE ? (u64)operand : 0;
    if (flags & OPERAND_MEMORY) {
        int is_fixed = flags & OPERAND_RELATIVE && operand->base == NO_REGISTER && operand->index == NO_REGISTER;
        int is_local = operand->index == NO_REGISTER && result - (u64)saved < NEAR_STACK;
        u64 last = result + operand->size - 1;

        if (!is_fixed && !is_local && !(is_readable(result) && (result / PAGE == last / PAGE || is_readable(last))))
            return 0;
        result = little_endian((const unsigned char *)result, operand->size);
    }
    result = flags & OPERAND_SIGNED ? (u64)((long)(result << spare) >> spare) : result << spare >> spare;
    if (flags & OPERAND_FLOAT && operand->size == 4)
        result = double_of_float(result);
    *value = flags & OPERAND_STRING ? (u64)safe_string(result) : result;
    return 1;
}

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
    hit->state_size = known & ~7ul;
    hit->state_way = known & 7;
}
#endif

/* Runs the built-in probe if the tool wants it. Returns whether there are other probes to call. */
int markpatch_begin(const struct site *site, const unsigned char *saved, struct hit *hit)
{
    struct markpatch_marker *marker = MARKPATCH_FOLLOW(struct markpatch_marker *, site->marker);
    unsigned unreadable = 0;

    /* Pairs with the barrier before the store that switched the site on. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    /* Pairs with the runtime's store of hook, which follows hook_data and wish. */
    hit->hook = __atomic_load_n(&marker->hook, __ATOMIC_ACQUIRE);
    hit->call = (u64)__atomic_load_n(&marker->call, __ATOMIC_RELAXED);
    hit->site = site;
    for (unsigned index = 0; index < site->count; index++)
        unreadable |= (unsigned)!read_operand(site, &site->operands[index], saved, &hit->values[index]) << index;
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

static void pass_as_variadic(struct hit *hit)
{
    unsigned integers = 1, floats = 0, stacked = 0;

    hit->integers[0] = MARKPATCH_FOLLOW(u64, hit->site->format);
    for (unsigned index = 0; index < hit->site->count; index++) {
        int is_float = hit->site->operands[index].flags & OPERAND_FLOAT;

        if (is_float ? floats < 8 : integers < INTEGER_REGISTERS)
            *(is_float ? &hit->floats[floats++] : &hit->integers[integers++]) = hit->values[index];
        else
            hit->stack[stacked++] = hit->values[index];
    }
}

/* A va_list whose registers are used up, so that every argument comes from the values. */
static void pass_as_list(struct hit *hit)
{
#ifdef __x86_64__
    hit->list[0] = 48 | 176ul << 32;
    hit->list[1] = (u64)hit->values;
#else
    hit->list[0] = (u64)hit->values;
    hit->list[3] = 0;
#endif
    hit->integers[0] = MARKPATCH_FOLLOW(u64, hit->site->marker);
    hit->integers[1] = MARKPATCH_FOLLOW(u64, hit->site->format);
    hit->integers[2] = (u64)hit->list;
}

/* Sets up the next call for the assembly to make, or returns 0. The vector state has been saved. */
int markpatch_next(struct hit *hit, int is_first)
{
    if (!is_first && hit->error)
        *hit->error = hit->saved_error;
    hit->error = 0;
    if (hit->call) {
        if ((hit->error = errno_address()))
            hit->saved_error = *hit->error;
        pass_as_variadic(hit);
        hit->probe = MARKPATCH_FOLLOW(u64, hit->site->marker) + hit->call;
        hit->call = 0;
        return 1;
    }
    pass_as_list(hit); /* the runtime keeps errno itself */
    hit->probe = (u64)hit->hook;
    hit->hook = 0;
    return hit->probe != 0;
}
