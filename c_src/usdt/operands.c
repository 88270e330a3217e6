/* Reads a site's operands. The program itself never reads them, so no address is taken to be good. */
#include "usdt.h"

#define PAGE 4096ul

#ifdef __x86_64__
enum { SIGPROCMASK = 14, ARCH_PRCTL = 158, GET_FS = 0x1003 };
#else
enum { SIGPROCMASK = 135 };
#endif
enum { INVALID = -22 };

struct reading {
    const struct site *site;
    const unsigned char *saved;
    u64 good_page; /* the last that was found readable */
};

/* The kernel reads the mask before it rejects the request, so EINVAL tells of the page and nothing changes. */
static int is_readable(struct reading *reading, u64 address)
{
    if (address / PAGE != reading->good_page &&
        (address < PAGE || markpatch_system_call(SIGPROCMASK, -1, (long)(address & ~7ul), 0, 8, 0) != INVALID))
        return 0;
    reading->good_page = address / PAGE;
    return 1;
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

/* This code leaves the vector registers alone, so they still hold what they did at the site. */
static __attribute__((noinline)) u64 vector_value(int number)
{
    u64 low_halves[32];

    markpatch_save_vectors(low_halves);
    return low_halves[number];
}

static u64 register_value(const struct reading *reading, int place)
{
    if (place == NO_REGISTER)
        return 0;
    if (place == STACK_POINTER)
        return (u64)reading->saved + reading->site->stack_pointer;
    return place >= FIRST_VECTOR ? vector_value(place - FIRST_VECTOR) : little_endian(reading->saved + place, 8);
}

/* Whether it could be read. On x86-64 it is asked for, as %fs:0 faults in a thread that has none. */
static int read_thread_pointer(u64 *pointer)
{
#ifdef __x86_64__
    return markpatch_system_call(ARCH_PRCTL, GET_FS, (long)pointer, 0, 0, 0) == 0;
#else
    __asm__("mrs %0, tpidr_el0" : "=r"(*pointer));
    return 1;
#endif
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

static int read_operand(struct reading *reading, const struct operand *operand, u64 *value)
{
    u64 index = register_value(reading, operand->index), thread = 0, result;
    unsigned flags = operand->flags, spare = 64 - 8u * operand->size;

    if (flags & OPERAND_THREAD && !read_thread_pointer(&thread))
        return 0;
    index = flags & OPERAND_INDEX_SIGNED ? (u64)(int)index : flags & OPERAND_INDEX_UNSIGNED ? (unsigned)index : index;
    result = thread + register_value(reading, operand->base) + index * operand->scale + (u64)operand->displacement;
    result += flags & OPERAND_RELATIVE ? (u64)operand : 0;
    if (flags & OPERAND_MEMORY) {
        if (!is_readable(reading, result) || !is_readable(reading, result + operand->size - 1))
            return 0;
        result = little_endian((const unsigned char *)result, operand->size);
    }
    result = flags & OPERAND_SIGNED ? (u64)((long)(result << spare) >> spare) : result << spare >> spare;
    *value = flags & OPERAND_FLOAT && operand->size == 4 ? double_of_float(result) : result;
    return 1;
}

/* The most bytes of a string that printf would read. It takes a negative precision for none. */
static u64 string_limit(const struct operand *operand, const u64 *values)
{
    u64 limit = operand->limit == NO_LIMIT ? ~0ul : operand->limit;

    for (unsigned index = 0; operand->limiters >> index; index++)
        if (operand->limiters >> index & 1 && (u64)(long)(int)values[index] > limit)
            limit = (u64)(long)(int)values[index];
    return limit;
}

static int is_string(struct reading *reading, u64 address, u64 limit)
{
    for (u64 at = address; at - address < limit; at++) {
        if (!is_readable(reading, at))
            return 0;
        if (!*(const char *)at)
            break;
    }
    return 1;
}

unsigned markpatch_read_operands(struct hit *hit, const unsigned char *saved)
{
    const struct site *site = hit->site;
    struct reading reading = {site, saved, (u64)saved / PAGE}; /* the registers were just stored there */
    unsigned unreadable = 0;

    for (unsigned index = 0; index < site->count; index++) {
        hit->values[index] = 0;
        unreadable |= (unsigned)!read_operand(&reading, &site->operands[index], &hit->values[index]) << index;
    }
    hit->cut_texts = 0;
    for (unsigned index = 0; index < site->count; index++) {
        u64 *value = &hit->values[index], limit;

        if (!(site->operands[index].flags & OPERAND_STRING))
            continue;
        limit = string_limit(&site->operands[index], hit->values);
        if (!is_string(&reading, *value, limit)) {
            hit->cut_texts |= (unsigned)(limit < (*value ? sizeof "(bad pointer)" : sizeof "(null)") - 1) << index;
            *value = (u64)(*value ? markpatch_bad_text : markpatch_null_text);
        }
    }
    return unreadable;
}
