/* Answers questions about code that cannot be told from data, through its instruction set's raw scan. */
#include "internal.h"

int index_scans_raw(unsigned isa) { return isa < isa_count && isas[isa]->raw_scan; }

/* Scan the module unless that has been done. Returns false if the instruction set has no raw scan. */
static bool scan_raw(struct index *index, unsigned isa)
{
    if (!index_scans_raw(isa))
        return false;
    if (!index->is_raw_scanned)
        isas[isa]->raw_scan->mark_module(index);
    return index->is_raw_scanned = true;
}

int64_t index_raw_targets(struct index *index, unsigned isa, uint64_t start, uint64_t end)
{
    if (scan_raw(index, isa)) {
        give_marked(index, (struct address_range){start, end}, 1u << MARK_COMPUTED, 0, 0);
        isas[isa]->raw_scan->give_short_targets(index, (struct address_range){start, end});
    }
    return finish_answer(index);
}

int64_t index_raw_constant(struct index *index, unsigned isa, uint64_t address)
{
    if (scan_raw(index, isa) && has_mark(index, MARK_CONSTANT, address))
        give(index, address);
    return finish_answer(index);
}

int64_t index_raw_takes_label(struct index *index, unsigned isa, uint64_t address)
{
    if (scan_raw(index, isa) && has_mark(index, MARK_TAKES_LABEL, previous_mark(index, MARK_GUESSED_START, address)))
        give(index, address);
    return finish_answer(index);
}

int64_t index_raw_starts(struct index *index, unsigned isa, uint64_t start, uint64_t end, const uint64_t *targets,
                         size_t count)
{
    if (index_scans_raw(isa))
        isas[isa]->raw_scan->give_starts(index, (struct address_range){start, end}, targets, count);
    return finish_answer(index);
}
