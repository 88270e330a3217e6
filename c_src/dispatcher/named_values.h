/* Reads an operand that may have a struct value_path, as one for a VALUE such as req->peer->port has. */
#ifndef MARKPATCH_NAMED_VALUES_H
#define MARKPATCH_NAMED_VALUES_H

#include "reading.h"

/* Reads a number, or the address of a string. Returns false if a pointer on the way to it is bad. */
static bool read_number(struct reading *reading, const struct operand *operand, u64 *value)
{
    const struct value_path *path = path_of(operand);
    bool is_signed = operand->flags & OPERAND_SIGNED;
    unsigned bits = path && path->bit_size ? path->bit_size : 8u * operand->size;

    if (operand->flags & OPERAND_THREAD && !machine_has_thread_pointer())
        return false;
    if (operand->flags & OPERAND_PAIR)
        *value = (uint32_t)register_value(reading, operand->base) | register_value(reading, operand->index) << 32;
    else
        *value = operand_sum(reading, operand);
    for (unsigned index = 0; path && index < path->offset_count; index++) {
        if (!load(reading, value, sizeof(uintptr_t)))
            return false;
        *value += (u64)path->offsets[index];
    }
    if (operand->flags & OPERAND_MEMORY && !load(reading, value, operand->size))
        return false;
    *value = *value >> (path ? path->bit_offset : 0) << (64 - bits);
    *value = is_signed ? (u64)((int64_t)*value >> (64 - bits)) : *value >> (64 - bits);
    if (operand->type.kind == TYPE_DOUBLE && bits == 32)
        *value = double_of_float(*value);
    return true;
}

#endif
