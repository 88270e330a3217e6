/* Finds the branch targets of a function, from its own instructions, its neighbours' and the scan of the module.
 *
 * Short branches are too easily mistaken to be found by a scan. So the code within their reach is decoded, once.
 */
#include "targets.h"

enum { LONGEST_SITE = 32 }; /* how far a patch site or a relay may extend beyond where a short jump reaches */

/* Note a constant that may be a label's address. One that is far from its instruction is more likely a mere number. */
static inline void note_label(struct sweep *sweep, struct function *function, uint64_t label, bool may_jump)
{
    struct index *index = sweep->index;
    if (!is_among_code(index, label))
        return;
    uint64_t reach = 2 * sweep->decoder->isa->nearby;
    bool is_own = is_in_function(function, label), is_close = label - sweep->rest.address + reach <= 2 * reach;
    set_mark(index, is_own || is_close ? MARK_NAMED : MARK_PINNED, label);
    function->takes_label |= is_own && may_jump && label != function->entry;
}

static void note_constant(struct sweep *sweep, struct function *function, const struct shape *shape, uint64_t constant)
{
    const struct module_facts *facts = &sweep->index->facts;
    uint64_t mask = sweep->decoder->isa->address_mask;
    if (!facts->is_position_independent) { /* Some instructions extend a constant with its sign, and some with zeros. */
        note_label(sweep, function, constant & mask, true);
        if ((constant & mask) >> 32 == UINT32_MAX)
            note_label(sweep, function, (uint32_t)constant, true);
    }
    if (facts->got)
        note_label(sweep, function, (facts->got + constant) & mask, shape->adds_constant);
}

/* Mark what the instruction that a sweep has just passed leads to. `code` starts with that instruction. */
static inline void note_instruction(struct sweep *sweep, struct function *function, const struct decoded *instruction,
                                    struct code code)
{
    struct index *index = sweep->index;
    const struct shape *shape = &instruction->shape;
    if (shape->flow == FLOW_JUMP && is_among_code(index, instruction->value)) {
        if (!has_mark(index, MARK_BOUNDARY, code.address) || sweep->mapped != sweep->isa ||
            !has_mark(index, MARK_DECODED, code.address))
            add_branch(index, sweep->rest.address, instruction->value);
        set_mark(index, MARK_JUMPED, instruction->value);
    } else if (shape->flow == FLOW_CALL) {
        mark_code(index, MARK_NAMED, instruction->value);
    } else if (shape->table_entry_size && is_at_data(sweep)) {
        struct address_range table = {sweep->rest.address, sweep->mapped_end};
        mark_inline_table(index, MARK_PINNED, table, shape->table_entry_size);
    } else if (shape->flow == FLOW_INDIRECT_JUMP || shape->flow == FLOW_RETURN_OR_JUMP) {
        function->has_other_jump = true;
    } else if (shape->flags & ROW_FORMS_ADDRESS) {
        mark_code(index, MARK_NAMED, instruction->value);
        function->takes_label |= is_in_function(function, instruction->value);
    }
    set_mark(index, MARK_BOUNDARY, code.address);
    if (index->facts.is_position_independent && !index->facts.got)
        return;
    if (shape->constant)
        note_constant(sweep, function, shape, shape->constant);
    for (unsigned at = 0; at < 2; at++) {
        const uint8_t *field = code.bytes + shape->constant_at[at];
        if (shape->constant_size[at])
            note_constant(sweep, function, shape,
                          shape->constant_size[at] == 8 ? read_unsigned(field, 8) : read_distance(field));
    }
}

bool decode_part(struct index *index, unsigned isa, struct function *function, struct address_range part,
                 struct rows *rows)
{
    struct sweep sweep;
    if (!start_sweep(&sweep, index, isa, code_at(index, part.start)))
        return false;
    bool has_one_mode = true;
    uint64_t decoded_size = 0;
    mark_code(index, MARK_START, part.start);
    while (skip_data(&sweep, part.end)) {
        struct code code = sweep.rest;
        const struct decoded *instruction = next_instruction(&sweep);
        if (!instruction)
            return false;
        has_one_mode &= sweep.mapped == isa;
        decoded_size += instruction->shape.size;
        if (rows)
            add_row(index, rows, row_of(instruction, code.address, part));
        note_instruction(&sweep, function, instruction, code);
    }
    if (has_one_mode && part.start < part.end)
        mark_range(index, MARK_DECODED, part.start, part.end - part.start);
    return has_one_mode && part.start + decoded_size == part.end;
}

/* Decode a neighbour's code in one mode, from `start` until `end` or until what has been decoded before.
 * Returns where to go on, which is never after `limit`, and is after `start`. */
static uint64_t decode_run(struct index *index, unsigned isa, uint64_t start, uint64_t end, uint64_t limit)
{
    struct function none = {0};
    struct sweep sweep;
    if (!start_sweep(&sweep, index, isa, code_at(index, start)))
        return limit;
    do {
        struct code code = sweep.rest;
        const struct decoded *instruction = next_instruction(&sweep);
        if (instruction)
            note_instruction(&sweep, &none, instruction, code);
        else
            sweep.rest = code_after(code, isas[isa]->alignment - (code.address & (isas[isa]->alignment - 1)));
        if (sweep.rest.address <= code.address || sweep.rest.address >= limit)
            return limit;
    } while (sweep.rest.address < end && !(has_mark(index, MARK_DECODED, sweep.rest.address) &&
                                           has_mark(index, MARK_BOUNDARY, sweep.rest.address)));
    return sweep.rest.address;
}

/* Return the first address from `start` on that has not been decoded, or starts a function inside an instruction. */
static uint64_t next_undecoded(struct index *index, uint64_t start, uint64_t end)
{
    const struct segment *segment = segment_at(index, start);
    uint64_t base = segment->contents.address, offset = start - base;
    for (uint64_t word = offset / 64; word * 64 < end - base; word++) {
        uint64_t skipped = marks_of(segment, MARK_START)[word] & ~marks_of(segment, MARK_BOUNDARY)[word];
        uint64_t bits = ~marks_of(segment, MARK_DECODED)[word] | skipped;
        bits &= word == offset / 64 ? UINT64_MAX << offset % 64 : UINT64_MAX;
        if (bits)
            return word * 64 + __builtin_ctzll(bits) < end - base ? base + word * 64 + __builtin_ctzll(bits) : end;
    }
    return end;
}

/* Return the nearest address in a block, at or before a given one, from which decoding can begin. */
static uint64_t resume_point(struct index *index, struct code block, uint64_t address)
{
    while (address > block.address && !has_mark(index, MARK_START, address) &&
           !has_mark(index, MARK_DECODED, address - 1))
        address--;
    return address;
}

/* Decode what is not yet decoded of a range in one block. Each function, and each mapping, is a fresh start. */
static void decode_in_block(struct index *index, unsigned usual, struct code block, struct address_range range)
{
    uint64_t block_end = block.address + block.size, end = range.end < block_end ? range.end : block_end;
    uint64_t at = range.start > block.address ? range.start : block.address;
    if (at < end && !has_mark(index, MARK_DECODED, at))
        at = resume_point(index, block, at);
    while (at < end && (at = next_undecoded(index, at, end)) < end) {
        uint64_t limit;
        unsigned isa = mapped_isa(index, at, usual, &limit);
        uint64_t horizon = address_after(end, LONGEST_SITE) < block_end ? end + LONGEST_SITE : block_end;
        limit = at + 1 < horizon ? next_mark(index, MARK_START, at + 1, limit < horizon ? limit : horizon) : horizon;
        uint64_t stop = isa < isa_count ? decode_run(index, isa, at, end, limit) : limit;
        mark_range(index, MARK_DECODED, at, stop - at);
        at = stop;
    }
}

static struct address_range widened(struct address_range range, uint64_t by)
{
    return (struct address_range){address_before(range.start, by), address_after(range.end, by)};
}

/* Return how far outside a function its patch sites and their relays may lie. */
static uint64_t margin_of(unsigned isa) { return isas[isa]->nearby ? isas[isa]->nearby + LONGEST_SITE : 0; }

void decode_neighbours(struct index *index, unsigned isa, struct address_range part)
{
    struct address_range range = widened(part, isas[isa]->nearby + margin_of(isa));
    size_t low = 0, high = index->block_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (index->blocks[middle].address + index->blocks[middle].size <= range.start)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < index->block_count && index->blocks[low].address < range.end; low++)
        decode_in_block(index, isa, index->blocks[low], range);
}

/* Give the targets in and near a part that have a mark among `certain` or `guessed`.
 *
 * Only a branch that has been decoded goes into the middle of an instruction, so a guess counts at a boundary alone. */
static void give_targets(struct index *index, struct address_range part, uint64_t margin, unsigned certain,
                         unsigned guessed)
{
    struct address_range around = widened(part, margin);
    give_marked(index, (struct address_range){around.start, part.start}, certain | guessed, 0, 0);
    give_marked(index, part, certain, 0, 0);
    give_marked(index, part, guessed, 1u << MARK_BOUNDARY, certain);
    give_marked(index, (struct address_range){part.end, around.end}, certain | guessed, 0, 0);
}

bool is_branch_target(struct index *index, struct address_range part, uint64_t address)
{
    if (has_mark(index, MARK_START, address) || has_mark(index, MARK_NAMED, address) ||
        has_mark(index, MARK_JUMPED, address))
        return true;
    bool is_guessed = has_mark(index, MARK_PINNED, address) || has_mark(index, MARK_FAR, address);
    return is_guessed && (address >= part.end || has_mark(index, MARK_BOUNDARY, address));
}

int64_t index_targets(struct index *index, unsigned isa, uint64_t entry, const struct address_range *parts,
                      size_t count)
{
    if (index->has_failed || !decoder_of(index, isa))
        return finish_answer(index);
    struct function function = {.entry = entry, .parts = parts, .part_count = count};
    uint64_t margin = margin_of(isa);
    scan_module(index, isa);
    for (size_t at = 0; at < count; at++)
        decode_part(index, isa, &function, parts[at], NULL);
    for (size_t at = 0; at < count; at++)
        decode_neighbours(index, isa, parts[at]);

    struct targets_head head = {.takes_label = function.takes_label, .has_other_jump = function.has_other_jump};
    give_bytes(index, &head, sizeof head);
    for (size_t at = 0; at < count; at++)
        give_targets(index, parts[at], margin, 1u << MARK_START | 1u << MARK_NAMED, 1u << MARK_PINNED);
    head.pinned_count = (index->output_used - sizeof head) / sizeof(uint64_t);
    for (size_t at = 0; at < count; at++)
        give_targets(index, parts[at], margin, 1u << MARK_JUMPED, 1u << MARK_FAR);
    if (index->output_size >= sizeof head)
        memcpy(index->output, &head, sizeof head);
    return finish_answer(index);
}
