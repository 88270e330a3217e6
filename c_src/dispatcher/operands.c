/* Reads a site's operands. The program itself never reads them, so no address is taken to be good. */
#include "../shared/text.h"
#include "dispatcher.h"

#define PAGE SYSTEM_SMALLEST_PAGE

enum { KNOWN_PAGES = 16 };

/* The state of reading one hit's operands, with a cache of the pages that have proved readable. */
struct reading {
    const struct site *site;
    const unsigned char *saved;
    unsigned found; /* how many pages were readable; the latest are kept */
    uintptr_t good_pages[KNOWN_PAGES];
};

static int is_readable(struct reading *reading, uintptr_t address)
{
    for (unsigned index = 0; index < reading->found && index < KNOWN_PAGES; index++)
        if (reading->good_pages[index] == address / PAGE)
            return 1;
    if (!system_can_read(address))
        return 0;
    reading->good_pages[reading->found++ % KNOWN_PAGES] = address / PAGE;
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

/* Reads a vector register. This code leaves those alone, so they still hold what they did at the site. */
static __attribute__((noinline)) u64 vector_value(unsigned offset)
{
    u64 low_halves[32];

    markpatch_save_vectors(low_halves, offset);
    return low_halves[offset / 8] >> offset % 8 * 8;
}

/* Returns the value that a register had at the site. `place` is an operand's `base` or `index`. */
static u64 register_value(const struct reading *reading, int place)
{
    if (place == NO_REGISTER)
        return 0;
    if (place == STACK_POINTER)
        return (uintptr_t)reading->saved + reading->site->stack_pointer;
    if (place >= FIRST_VECTOR)
        return vector_value((unsigned)(place - FIRST_VECTOR));
    return little_endian(reading->saved + place, 8);
}

/* Widens the bits of a float to those of a double, with no floating-point instruction. */
static u64 double_of_float(u64 bits)
{
    u64 sign = bits >> 31 << 63, fraction = bits & 0x7fffff;
    long exponent = bits >> 23 & 0xff;

    if (exponent == 0xff)
        return sign | (u64)0x7ff << 52 | fraction << 29;
    if (!exponent && !fraction)
        return sign;
    if (!exponent)
        for (exponent = 1; !(fraction & 0x800000); exponent--)
            fraction <<= 1;
    return sign | (u64)(exponent - 127 + 1023) << 52 | (fraction & 0x7fffff) << 29;
}

/* Reads an operand into `value`. Returns 0 if it is in memory that cannot be read. */
static int read_operand(struct reading *reading, const struct operand *operand, u64 *value)
{
    u64 index = register_value(reading, operand->index), result;
    unsigned flags = operand->flags;

    if (flags & OPERAND_THREAD && !machine_has_thread_pointer())
        return 0;
    index = flags & OPERAND_INDEX_SIGNED ? (u64)(int)index : flags & OPERAND_INDEX_UNSIGNED ? (unsigned)index : index;
    result = register_value(reading, operand->base) + index * operand->scale + (u64)operand->displacement;
    result += flags & OPERAND_RELATIVE ? (uintptr_t)operand : 0;
    result += flags & OPERAND_THREAD ? machine_thread_pointer() : 0;
    if (flags & OPERAND_MEMORY) {
        uintptr_t address = (uintptr_t)result;

        if (!is_readable(reading, address) || !is_readable(reading, address + operand->size - 1))
            return 0;
        result = little_endian((const unsigned char *)address, operand->size);
    }
    result = narrowed(result, operand->size, flags & OPERAND_SIGNED);
    *value = operand->type.kind == TYPE_DOUBLE && operand->size == 4 ? double_of_float(result) : result;
    return 1;
}

/* Returns the most bytes of a string that printf would read. It takes a negative precision for none. */
static size_t string_limit(const struct operand *operand, const u64 *values)
{
    size_t limit = operand->limit == NO_LIMIT ? SIZE_MAX : operand->limit;

    for (unsigned index = 0; operand->limiters >> index; index++)
        if (operand->limiters >> index & 1 && (size_t)(int)values[index] > limit)
            limit = (size_t)(int)values[index];
    return limit;
}

/* Returns whether a string can be read up to its terminating zero, or for `limit` bytes. */
static int is_string(struct reading *reading, uintptr_t address, size_t limit)
{
    for (size_t done = 0, size; done < limit; done += size) {
        if (!is_readable(reading, address + done))
            return 0;
        size = PAGE - (address + done) % PAGE;
        size = size < limit - done ? size : limit - done;
        if (length_up_to((const char *)address + done, size) < size)
            break;
    }
    return 1;
}

/* Replaces each string that cannot be read with a text that says so. */
static void check_strings(struct reading *reading, struct hit *hit)
{
    const struct site *site = hit->site;

    for (unsigned index = 0; index < site->count; index++) {
        u64 *value = &hit->values[index];
        size_t limit;

        if (site->operands[index].type.kind != TYPE_STRING)
            continue;
        limit = string_limit(&site->operands[index], hit->values);
        if (!is_string(reading, (uintptr_t)*value, limit)) {
            hit->cut_texts |= (limit < (*value ? sizeof "(bad pointer)" : sizeof "(null)") - 1) << index;
            *value = (uintptr_t)(*value ? markpatch_bad_text : markpatch_null_text);
        }
    }
}

/* Reads the operands of a plain or a quick site. Returns 0 if one is a string, which has to be checked. */
static int read_plain_operands(struct hit *hit)
{
    const struct site *site = hit->site;

    for (unsigned index = 0; index < site->count; index++) {
        if (site->operands[index].type.kind == TYPE_STRING)
            return 0;
        hit->values[index] = plain_value(site, &site->operands[index], hit->saved);
    }
    return 1;
}

void markpatch_read_operands(struct hit *hit)
{
    const struct site *site = hit->site;
    struct reading reading;

    hit->unreadable = hit->cut_texts = 0;
    if (site->access && read_plain_operands(hit))
        return;
    reading.site = site;
    reading.saved = hit->saved;
    reading.good_pages[0] = (uintptr_t)hit->saved / PAGE; /* the registers were just stored there */
    reading.found = 1;
    for (unsigned index = 0; index < site->count; index++) {
        hit->values[index] = 0;
        hit->unreadable |= !read_operand(&reading, &site->operands[index], &hit->values[index]) << index;
    }
    check_strings(&reading, hit);
}
