/* Reads a site's operands. The program itself never reads them, so no address is taken to be good. */
#include "reading.h"

/* Reads an operand into `value`. Returns 0 if it is in memory that cannot be read. */
static int read_operand(struct reading *reading, const struct operand *operand, u64 *value)
{
    u64 result;

    if (operand->flags & OPERAND_THREAD && !machine_has_thread_pointer())
        return 0;
    result = operand_sum(reading, operand);
    if (operand->flags & OPERAND_MEMORY && !load(reading, &result, operand->size))
        return 0;
    result = narrowed(result, operand->size, operand->flags & OPERAND_SIGNED);
    *value = operand->type.kind == TYPE_DOUBLE && operand->size == 4 ? double_of_float(result) : result;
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

void markpatch_read_operands(struct hit *hit)
{
    const struct site *site = hit->site;
    struct reading reading;

    hit->unreadable = hit->cut_texts = 0;
    if (read_plain_operands(site, hit->saved, hit->values))
        return;
    start_reading(&reading, site, hit->saved);
    for (unsigned index = 0; index < site->count; index++) {
        hit->values[index] = 0;
        hit->unreadable |= !read_operand(&reading, &site->operands[index], &hit->values[index]) << index;
    }
    check_strings(&reading, hit);
}
