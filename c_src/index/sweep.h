/* Walks through a range of code linearly, instruction by instruction, and skips the data in it. */
#ifndef MARKPATCH_INDEX_SWEEP_H
#define MARKPATCH_INDEX_SWEEP_H

#include "internal.h"

struct sweep {
    struct index *index;
    struct decoder *decoder;
    unsigned isa;
    struct code rest; /* from the next instruction on */

    unsigned mapped;     /* the instruction set that the mappings give to the latest instruction */
    uint64_t mapped_end; /* where they have to be looked at again */
    struct decoded group[MOST_IN_GROUP];
    size_t group_size, group_used;
};

/* Begin a sweep. Returns false if there is no decoder. */
static inline bool start_sweep(struct sweep *sweep, struct index *index, unsigned isa, struct code code)
{
    sweep->index = index;
    sweep->decoder = decoder_of(index, isa);
    sweep->isa = sweep->mapped = isa;
    sweep->rest = code;
    sweep->mapped_end = sweep->group_size = sweep->group_used = 0;
    return sweep->decoder;
}

/* Return whether the mappings say that data comes next. */
static inline bool is_at_data(struct sweep *sweep)
{
    if (sweep->rest.address >= sweep->mapped_end)
        sweep->mapped = mapped_isa(sweep->index, sweep->rest.address, sweep->isa, &sweep->mapped_end);
    return sweep->mapped == NO_ISA;
}

/* Move past any data. Returns whether the sweep is still before `end` then. */
static inline bool skip_data(struct sweep *sweep, uint64_t end)
{
    while (sweep->rest.address < end && is_at_data(sweep)) {
        uint64_t alignment = sweep->decoder->isa->alignment, size = sweep->mapped_end - sweep->rest.address;
        if (address_after(sweep->mapped_end, alignment) == UINT64_MAX)
            return false;
        sweep->rest = code_after(sweep->rest, (size + alignment - 1) & -alignment);
        sweep->group_size = sweep->group_used = 0;
    }
    return sweep->rest.address < end;
}

/* Return the next instruction and move past it, or return NULL and stay if it is unknown. */
static inline const struct decoded *next_instruction(struct sweep *sweep)
{
    if (sweep->group_used == sweep->group_size) {
        const struct isa *isa = sweep->decoder->isa;
        bool is_aligned = !(sweep->rest.address & (isa->alignment - 1));
        sweep->group_size = is_aligned ? isa->decode(sweep->decoder, sweep->rest, sweep->group) : 0;
        sweep->group_used = 0;
        if (!sweep->group_size)
            return NULL;
    }
    const struct decoded *instruction = &sweep->group[sweep->group_used++];
    sweep->rest = code_after(sweep->rest, instruction->shape.size);
    return instruction;
}

static inline unsigned roles_of(const struct decoded *instruction, struct address_range range)
{
    uint64_t target = instruction->value;
    bool is_inside = range.start <= target && target < range.end;
    switch (instruction->shape.flow) {
    case FLOW_JUMP:
        return is_inside ? ROLE_JUMP_INSIDE : ROLE_JUMP_OUT;
    case FLOW_CALL:
        return ROLE_CALL | (is_inside && target != range.start ? ROLE_CALL_INSIDE : 0);
    case FLOW_INDIRECT_JUMP:
        return ROLE_INDIRECT_JUMP;
    case FLOW_INDIRECT_CALL:
        return ROLE_CALL;
    case FLOW_RETURN:
        return ROLE_RETURN;
    case FLOW_RETURN_OR_JUMP:
        return ROLE_RETURN | ROLE_INDIRECT_JUMP;
    default:
        return 0;
    }
}

/* Return the row of the instruction at an address, for the listing of a range. */
static inline struct row row_of(const struct decoded *instruction, uint64_t address, struct address_range range)
{
    const struct shape *shape = &instruction->shape;
    uint64_t end = address + shape->size;
    uint64_t distance = instruction->value < end ? end - instruction->value : instruction->value - end;
    bool wraps = shape->field && distance > INT32_MAX; /* It leads around the end of the address space. */
    unsigned roles = roles_of(instruction, range) | (shape->is_unusual || wraps ? ROLE_UNUSUAL : 0);
    roles |= shape->is_fragile ? ROLE_FRAGILE : 0;
    return (struct row){instruction->value, (uint32_t)(address - range.start), shape->size, roles, shape->flags,
                        shape->field};
}

#endif
