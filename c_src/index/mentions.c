/* Searches undecoded code for the places that may form an address, or branch to one. */
#include "internal.h"

bool is_near(struct near near, uint64_t address)
{
    const uint64_t *addresses = near.wanted->addresses;
    uint64_t lowest = address_before(address, near.after), highest = address_after(address, near.before);
    size_t low = 0, high = near.wanted->count;
    if (!high || highest < addresses[0] || lowest > addresses[high - 1])
        return false;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (addresses[middle] < lowest)
            low = middle + 1;
        else
            high = middle;
    }
    return low < near.wanted->count && addresses[low] <= highest;
}

void give_fields(struct index *index, const struct isa *isa, struct code code, struct near near, const uint64_t *origin)
{
    size_t step = isa->alignment == 1 ? 1 : 4; /* Between instructions of fixed sizes, a constant is an aligned word. */
    for (size_t at = -code.address % step; at + 4 <= code.size; at += step) {
        uint64_t base = origin ? *origin : code.address + at + 4;
        if (is_near(near, (base + read_distance(code.bytes + at)) & isa->address_mask))
            give(index, code.address + at);
    }
}

int64_t index_mentions(struct index *index, unsigned isa, const uint8_t *code, size_t size, uint64_t start,
                       const uint64_t *addresses, size_t count, const uint64_t *origins, size_t origin_count)
{
    struct wanted wanted = {addresses, origins, count, origin_count};
    if (isa < isa_count)
        isas[isa]->give_mentions(index, isas[isa], (struct code){code, size, start}, &wanted);
    return finish_answer(index);
}

int64_t index_branch_guesses(struct index *index, unsigned isa, const uint8_t *code, size_t size, uint64_t start,
                             uint64_t target)
{
    if (isa < isa_count)
        isas[isa]->give_branches(index, (struct code){code, size, start}, target);
    return finish_answer(index);
}

int64_t index_got_guesses(struct index *index, unsigned isa, const uint8_t *code, size_t size, uint64_t start)
{
    if (isa < isa_count && isas[isa]->give_got_guesses)
        isas[isa]->give_got_guesses(index, (struct code){code, size, start});
    return finish_answer(index);
}
