/* What the search for a function's branch targets shares with its outline. */
#ifndef MARKPATCH_INDEX_TARGETS_H
#define MARKPATCH_INDEX_TARGETS_H

#include "sweep.h"

struct function {
    uint64_t entry;
    const struct address_range *parts;
    size_t part_count;
    bool takes_label, has_other_jump; /* as in struct targets_head */
};

/* Decode a part of a function, mark what it leads to, and append its instructions to `rows` unless that is NULL.
 * Returns whether instructions of this one instruction set fill it exactly. */
bool decode_part(struct index *index, unsigned isa, struct function *function, struct address_range part,
                 struct rows *rows);

/* Decode the code from which a short branch can reach a part of a function, unless that has been done. */
void decode_neighbours(struct index *index, unsigned isa, struct address_range part);

/* After those two: return whether `index_targets` would give an address in a part, or just behind it. */
bool is_branch_target(struct index *index, struct address_range part, uint64_t address);

static inline bool is_in_function(const struct function *function, uint64_t address)
{
    for (size_t at = 0; at < function->part_count; at++)
        if (function->parts[at].start <= address && address < function->parts[at].end)
            return true;
    return false;
}

static inline void add_row(struct index *index, struct rows *rows, struct row row)
{
    if (rows->count == rows->capacity) {
        struct row *items = grown(index, rows->items, rows->count, &rows->capacity, sizeof row);
        if (!items)
            return;
        rows->items = items;
    }
    rows->items[rows->count++] = row;
}

#endif
