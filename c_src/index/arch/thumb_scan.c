/* Finds what could lead to a Thumb instruction, from raw bytes that may just as well be data.
 *
 * Every halfword is tried as the start of an instruction, so the results err toward too many.
 */
#include <stdlib.h>

#include "thumb.h"

enum {
    PAIR_REACH = 2048,   /* how far apart a compiler may put the two instructions that form an address */
    MOST_HALVES = 3,     /* that are tried with one movt */
    MOST_ROWS = 1 << 12, /* of a jump table */
    REGISTERS = 16,
};

/* Two halfwords that may be an instruction. A 16-bit instruction is only the first. */
struct candidate {
    uint64_t at;
    unsigned first, second;
};

/* A constant that an instruction puts in a register. */
struct loaded {
    uint64_t at;
    uint32_t value;
};

struct register_history {
    struct loaded *constants; /* in order of address */
    size_t count, capacity;
    struct loaded low_halves[MOST_HALVES]; /* from the latest movw instructions */
    size_t low_half_count;
};

struct scan {
    struct index *index;
    struct register_history registers[REGISTERS];
};

static struct candidate candidate_at(struct code block, size_t offset)
{
    unsigned second = offset + 4 <= block.size ? read_unsigned(block.bytes + offset + 2, 2) : 0;
    return (struct candidate){block.address + offset, read_unsigned(block.bytes + offset, 2), second};
}

static void for_each_candidate(struct scan *scan, void (*visit)(struct scan *, struct candidate))
{
    for (size_t at = 0; at < scan->index->block_count; at++) {
        struct code block = scan->index->blocks[at];
        for (size_t offset = block.address & 1; offset + 2 <= block.size; offset += 2)
            visit(scan, candidate_at(block, offset));
    }
}

/* Read an unsigned number from the code, or return 0 if the address is outside it. */
static uint32_t read_code(struct index *index, uint64_t address, size_t size)
{
    struct code code = code_at(index, address);
    return is_among_code(index, address) && code.size >= size ? read_unsigned(code.bytes, size) : 0;
}

static bool is_wide_branch(struct candidate bytes) { return bytes.first >> 11 == 0x1e && bytes.second >> 15; }

static uint64_t wide_branch_target(struct candidate bytes)
{
    uint64_t sign = bytes.first >> 10 & 1, j1 = bytes.second >> 13 & 1, j2 = bytes.second >> 11 & 1;
    uint64_t low = (bytes.second & 0x7ff) << 1;
    if (bytes.second & 0x5000) { /* b.w, bl or blx */
        uint64_t high = (j1 ^ sign ^ 1) << 11 | (j2 ^ sign ^ 1) << 10 | (bytes.first & 0x3ff);
        uint64_t pc = bytes.second & 0x1000 ? bytes.at + 4 : (bytes.at + 4) & ~UINT64_C(3);
        return pc + (high << 12 | low) - (sign << 24);
    }
    return bytes.at + 4 + ((j2 << 7 | j1 << 6 | (bytes.first & 0x3f)) << 12 | low) - (sign << 20);
}

void scan_wide_branches(struct index *index, struct code block)
{
    for (size_t offset = block.address & 1; offset + 4 <= block.size; offset += 2) {
        struct candidate bytes = candidate_at(block, offset);
        if (is_wide_branch(bytes))
            note_far_branch(index, bytes.at + 4, wide_branch_target(bytes));
    }
}

/* Mark code that is called and saves lr as a function's start. One that is missed is joined to the one before it. */
static void mark_function_start(struct scan *scan, struct candidate call)
{
    if (!is_wide_branch(call) || (call.second & 0xd000) != 0xd000)
        return;
    uint64_t target = wide_branch_target(call);
    unsigned first = read_code(scan->index, target, 2), second = read_code(scan->index, target + 2, 2);
    if (first >> 8 == 0xb5 || (first == 0xe92d && second >> 13 == 2))
        mark_code(scan->index, MARK_GUESSED_START, target);
}

/* Return the 12-bit immediate that a wide instruction spreads over its two halfwords. */
static unsigned split_immediate(struct candidate bytes)
{
    return (bytes.first & 0x400) << 1 | (bytes.second >> 4 & 0x700) | (bytes.second & 0xff);
}

/* Return the address at a distance from the aligned pc, forward or else backward. */
static uint64_t from_pc(struct candidate bytes, uint64_t distance, bool is_forward)
{
    return ((bytes.at + 4) & ~UINT64_C(3)) + (is_forward ? distance : -distance);
}

static void mark_table_at(struct index *index, uint64_t table, unsigned entry_size)
{
    struct address_range longest = {table, address_after(table, entry_size * MOST_ROWS)};
    mark_inline_table(index, MARK_COMPUTED, longest, entry_size);
}

/* Mark an adr's result, and the targets of any table there of odd offsets from itself, as gcc writes for a switch. */
static void mark_adr_result(struct index *index, uint64_t table)
{
    mark_code(index, MARK_CONSTANT, table);
    mark_code(index, MARK_COMPUTED, table & ~UINT64_C(1));
    for (unsigned row = 0; row < MOST_ROWS; row++) {
        uint32_t target = table + read_code(index, table + 4 * row, 4);
        if (!(target & 1) || !is_among_code(index, target))
            return;
        mark_code(index, MARK_COMPUTED, target - 1);
    }
}

/* Mark an address that an instruction may form. A pointer to a function is odd, so an even one nearby is a label's. */
static void mark_formed(struct index *index, struct loaded address, bool is_likely)
{
    mark_code(index, MARK_COMPUTED, address.value & ~1u);
    if (!is_likely || address.value & 1 || !is_among_code(index, address.value))
        return;
    uint64_t start = previous_mark(index, MARK_GUESSED_START, address.at);
    if (address.value > start && previous_mark(index, MARK_GUESSED_START, address.value) == start)
        set_mark(index, MARK_TAKES_LABEL, start);
}

static void add_constant(struct scan *scan, unsigned number, struct loaded constant)
{
    struct register_history *history = &scan->registers[number];
    struct loaded *constants =
        grown(scan->index, history->constants, history->count, &history->capacity, sizeof constant);
    if (constants) {
        history->constants = constants;
        constants[history->count++] = constant;
    }
    if (!scan->index->facts.is_position_independent)
        mark_formed(scan->index, constant, true);
}

static void add_literal(struct scan *scan, uint64_t at, unsigned number, uint64_t literal)
{
    mark_code(scan->index, MARK_CONSTANT, literal);
    add_constant(scan, number, (struct loaded){at, read_code(scan->index, literal, 4)});
}

/* Remember a movw, or add the constant that a movt makes with each of the last few movw of its register. */
static void add_half(struct scan *scan, struct candidate move)
{
    unsigned number = move.second >> 8 & 15;
    struct register_history *history = &scan->registers[number];
    uint32_t half = (move.first & 15) << 12 | split_immediate(move);
    if (!(move.first & 0x80)) {
        history->low_halves[history->low_half_count++ % MOST_HALVES] = (struct loaded){move.at, half};
        return;
    }
    for (size_t at = 0; at < MOST_HALVES && at < history->low_half_count; at++)
        if (move.at - history->low_halves[at].at <= PAIR_REACH)
            add_constant(scan, number, (struct loaded){move.at, half << 16 | history->low_halves[at].value});
}

static void mark_tables_and_constants(struct scan *scan, struct candidate bytes)
{
    unsigned first = bytes.first, second = bytes.second;
    if (first == 0xe8df && (second & 0xffe0) == 0xf000) /* tbb and tbh, from the pc */
        mark_table_at(scan->index, bytes.at + 4, second & 0x10 ? 2 : 1);
    else if (first >> 11 == 0x14) /* adr */
        mark_adr_result(scan->index, from_pc(bytes, 4 * (first & 0xff), true));
    else if (((first & 0xfbff) == 0xf20f || (first & 0xfbff) == 0xf2af) && !(second >> 15)) /* adr.w */
        mark_adr_result(scan->index, from_pc(bytes, split_immediate(bytes), !(first & 0x80)));
    else if (first >> 11 == 0x09) /* ldr, from the pc */
        add_literal(scan, bytes.at, first >> 8 & 7, from_pc(bytes, 4 * (first & 0xff), true));
    else if ((first & 0xff7f) == 0xf85f) /* ldr.w, from the pc */
        add_literal(scan, bytes.at, second >> 12, from_pc(bytes, second & 0xfff, first & 0x80));
    else if ((first & 0xfb3f) == 0xe91f) /* ldrd and vldr, from the pc */
        mark_code(scan->index, MARK_CONSTANT, from_pc(bytes, 4 * (second & 0xff), first & 0x80));
    else if ((first & 0xfb70) == 0xf240 && !(second >> 15)) /* movw and movt */
        add_half(scan, bytes);
}

/* Return the position of a register's first constant that is loaded at or after an address. */
static size_t first_constant_from(const struct register_history *history, uint64_t address)
{
    size_t low = 0, high = history->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (history->constants[middle].at < address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Mark what an add of the pc makes of each constant near it. The last one before it is the likely one. */
static void mark_sum_with_pc(struct scan *scan, struct candidate add)
{
    if ((add.first & 0xff78) != 0x4478 || add.first == 0x44ff)
        return;
    const struct register_history *history = &scan->registers[(add.first & 7) | (add.first >> 4 & 8)];
    size_t here = first_constant_from(history, add.at),
           end = first_constant_from(history, address_after(add.at, PAIR_REACH));
    for (size_t at = first_constant_from(history, address_before(add.at, PAIR_REACH)); at < end; at++) {
        struct loaded constant = history->constants[at];
        bool is_likely = at < here && constant.at == history->constants[here - 1].at;
        if (constant.value)
            mark_formed(scan->index, (struct loaded){add.at, constant.value + add.at + 4}, is_likely);
    }
}

static void mark_module(struct index *index)
{
    struct scan scan = {.index = index};
    for (size_t at = 0; at < index->block_count; at++) {
        set_mark(index, MARK_GUESSED_START, index->blocks[at].address);
        set_mark(index, MARK_GUESSED_START, index->blocks[at].address + index->blocks[at].size);
    }
    for_each_candidate(&scan, mark_function_start);
    for_each_candidate(&scan, mark_tables_and_constants);
    for_each_candidate(&scan, mark_sum_with_pc);
    for (unsigned number = 0; number < REGISTERS; number++)
        free(scan.registers[number].constants);
}

/* Find the distance of a halfword that is a 16-bit branch. Returns false for any other. */
static bool short_branch_distance(unsigned half, uint64_t *distance)
{
    if (half >> 11 == 0x1c)
        *distance = 2 * sign_extended(half, 11);
    else if (half >= 0xd000 && half < 0xde00)
        *distance = 2 * sign_extended(half, 8);
    else if ((half & 0xf500) == 0xb100) /* cbz, cbnz */
        *distance = (half >> 2 & 0x3e) | (half >> 3 & 0x40);
    else
        return false;
    return true;
}

void give_thumb_branches(struct index *index, struct code block, uint64_t target)
{
    for (size_t offset = block.address & 1; offset + 2 <= block.size; offset += 2) {
        struct candidate bytes = candidate_at(block, offset);
        uint64_t distance;
        if (is_wide_branch(bytes) ? wide_branch_target(bytes) == target
                                  : short_branch_distance(bytes.first, &distance) && bytes.at + 4 + distance == target)
            give(index, bytes.at);
    }
}

static void give_short_targets(struct index *index, struct address_range range)
{
    uint64_t distance, end = address_before(address_after(range.end, SHORT_REACH + 1), 1);
    for (uint64_t at = address_before(range.start, SHORT_REACH) & ~UINT64_C(1); at < end; at += 2) {
        if (short_branch_distance(read_code(index, at, 2), &distance)) {
            uint64_t target = at + 4 + distance;
            if (range.start <= target && target < range.end)
                give(index, target);
        }
    }
}

static bool is_listed(uint64_t address, const uint64_t *addresses, size_t count)
{
    for (size_t at = 0; at < count; at++)
        if (addresses[at] == address)
            return true;
    return false;
}

/* Return where decoding can begin in a range: after any halfword that could not start a wide instruction. */
static uint64_t first_certain_start(struct index *index, uint64_t at, uint64_t end)
{
    while (at < end && is_wide(read_code(index, at - 2, 2)))
        at = address_after(at, 2);
    return at;
}

static void give_starts(struct index *index, struct address_range range, const uint64_t *targets, size_t count)
{
    unsigned since_it = 0; /* how many instructions before this one are known to be no IT */
    for (uint64_t at = first_certain_start(index, range.start, range.end); at < range.end;) {
        unsigned half = read_code(index, at, 2);
        if (is_wide(half) && (at + 2 == range.end || is_listed(at + 2, targets, count))) {
            /* This is data that only looks like an instruction, so what came before it is in doubt too. */
            index->output_used = since_it = 0;
            at = first_certain_start(index, address_after(at, 2), range.end);
            continue;
        }
        if (index->output_used || since_it >= LONGEST_IT_BLOCK)
            give(index, at);
        since_it = is_it(half) ? 0 : since_it + 1;
        at = address_after(at, is_wide(half) ? 4 : 2);
    }
}

const struct raw_scan thumb_raw_scan = {mark_module, give_short_targets, give_starts};
