/* Outlines an ordinary function: gives its entry and exits, and around each a run of instructions that a jump fits in.
 *
 * Nearly every function that a compiler writes is ordinary:
 *
 *   - An unwind entry that .eh_frame_hdr lists covers just its main part, and names no landing pads.
 *   - It has no loop back to its entry, no call into its own middle, and takes the address of none of its labels.
 *   - Any indirect jump is made with a frame on the stack, as a switch's is and a tail call's is not.
 *   - Each exit is in its main part, and is a return or an unconditional jump with no frame on the stack.
 *   - The entry and each exit lie in a run of instructions that can be relocated, and that nothing branches between.
 *
 * A caller may choose other instructions, such as the nops of USDT probes. Then those must lie in such runs instead.
 *
 * Any other function gets no outline. Python then works from its listing, which takes ten times as long.
 */
#include "targets.h"

enum { MOST_PARTS = 4, LONGEST_THUNK = 32 };
enum { MOST_BEFORE = 5 }; /* the instructions of a run that come before its point */
enum { BRANCHES = ROLE_RETURN | ROLE_JUMP_INSIDE | ROLE_JUMP_OUT | ROLE_CALL };

/* The addresses of the instructions that get runs in place of the entry and the exits, in order. */
struct chosen {
    const uint64_t *addresses; /* NULL if none have been chosen, in any function */
    size_t count;
};

struct outline {
    struct index *index;
    unsigned isa;
    const struct outline_terms *terms;
    struct chosen chosen;
    struct address_range parts[MOST_PARTS], main;
    struct function function;
    struct frame frame; /* of the main part */
    size_t own_count;   /* of the main rows; those of the padding behind the function follow */
    uint64_t entry;     /* the first instruction that is no landing pad */
    uint64_t runs_end;  /* where the latest run ends */
};

static bool falls_through(const struct row *row)
{
    bool leaves = row->roles & (ROLE_RETURN | ROLE_JUMP_INSIDE | ROLE_JUMP_OUT) || row->flags & ROW_STOPS;
    return !leaves || row->flags & ROW_CONDITIONAL;
}

static bool moves_freely(const struct row *row)
{
    return !(row->roles & (BRANCHES & ~ROLE_RETURN)) && !(row->flags & ROW_HAS_OPERAND);
}

static bool can_be_relocated(const struct row *row)
{
    if (row->roles & (ROLE_UNUSUAL | ROLE_CALL) || row->flags & (ROW_LANDING_PAD | ROW_STOPS))
        return false;
    return moves_freely(row) || row->field;
}

/* Decode a part into some rows. Returns false if it has data, another function, or a jump into an instruction. */
static bool read_part(struct outline *outline, struct address_range part, struct rows *rows)
{
    struct index *index = outline->index;
    if (part.start >= part.end || part.end - part.start > INT32_MAX)
        return false;
    if (!decode_part(index, outline->isa, &outline->function, part, rows) || index->has_failed)
        return false;
    for (uint64_t at = part.start; (at = next_mark(index, MARK_JUMPED, at, part.end)) < part.end; at++)
        if (!has_mark(index, MARK_BOUNDARY, at))
            return false;
    return next_mark(index, MARK_START, part.start + 1, part.end) == part.end;
}

/* Return whether the code at an address begins as a retpoline thunk does, with a call of a place just after it. */
static bool may_be_thunk(struct outline *outline, uint64_t address)
{
    struct sweep sweep;
    if (!start_sweep(&sweep, outline->index, outline->isa, code_at(outline->index, address)))
        return true;
    const struct decoded *first = next_instruction(&sweep);
    return !first || (first->shape.flow == FLOW_CALL && first->value - address < LONGEST_THUNK);
}

static int64_t depth_at(const struct outline *outline, const struct row *row)
{
    return stack_depth_in(&outline->frame, outline->terms->stack_register, outline->main.start + row->offset);
}

/* Look at a jump that leaves the parts known so far. With a frame on the stack, it must lead to a new cold part. */
static bool follow_jump(struct outline *outline, const struct row *jump)
{
    uint64_t address = outline->main.start + jump->offset;
    int64_t depth = depth_at(outline, jump);
    if (depth == DEPTH_UNKNOWN || jump->value == address + jump->size || may_be_thunk(outline, jump->value))
        return false;
    if (depth == (int64_t)outline->terms->entry_depth)
        return !(jump->flags & ROW_CONDITIONAL);
    struct frame cold;
    if (outline->function.part_count == MOST_PARTS || !find_frame(outline->index, jump->value, &cold))
        return false;
    outline->parts[outline->function.part_count++] = cold.code;
    return cold.code.end <= outline->main.start || cold.code.start >= outline->main.end;
}

/* Return whether the indirect jumps of the main part stay in the function, and lead to no part that is not known. */
static bool has_only_switches(struct outline *outline)
{
    const struct row *rows = outline->index->main_rows.items;
    bool has_return = false;
    for (size_t at = 0; at < outline->own_count; at++) {
        if (!(rows[at].roles & (ROLE_INDIRECT_JUMP | ROLE_RETURN)))
            continue;
        /* Older compilers leave epilogues out of the unwind rules, which then show a frame at a return too. */
        int64_t depth = depth_at(outline, &rows[at]), entry_depth = outline->terms->entry_depth;
        bool is_return = rows[at].roles == ROLE_RETURN;
        bool has_frame = depth > entry_depth || depth == DEPTH_NOT_FROM_STACK;
        if (is_return ? depth != entry_depth : !has_frame)
            return false;
        has_return |= is_return;
    }
    /* A table may lead to a cold part. gcc writes its unwind entry next, and the linker puts its code further ahead. */
    uint64_t next = start_of_next_frame(outline->index, &outline->frame);
    bool may_have_other_part = next < outline->main.start && !is_in_function(&outline->function, next);
    return has_return && !may_have_other_part && !outline->index->facts.got; /* A table may count from the GOT. */
}

/* Find the cold parts that have no symbol. Returns false if some jump out of the function is in doubt. */
static bool find_cold_parts(struct outline *outline)
{
    const struct row *rows = outline->index->main_rows.items;
    for (size_t at = 0; at < outline->own_count; at++) {
        bool leaves = rows[at].roles & ROLE_JUMP_OUT && !is_in_function(&outline->function, rows[at].value);
        if (leaves && !follow_jump(outline, &rows[at]))
            return false;
    }
    return true;
}

static bool is_exit(const struct outline *outline, const struct row *row)
{
    return row->roles & ROLE_RETURN || (row->roles & ROLE_JUMP_OUT && !is_in_function(&outline->function, row->value));
}

/* Return whether an instruction of any part is one that an ordinary function may have. */
static bool is_ordinary(const struct outline *outline, const struct row *row)
{
    if (row->roles & ROLE_FRAGILE)
        return false;
    if (row->roles & ROLE_CALL)
        return row->value == outline->main.start || !is_in_function(&outline->function, row->value);
    if (row->roles & ROLE_RETURN)
        return !(row->roles & ROLE_UNUSUAL) && !(row->flags & ROW_CONDITIONAL);
    return !(row->roles & BRANCHES) || row->value < outline->main.start || row->value > outline->entry;
}

/* Return whether all parts have only ordinary instructions, and the main part has all the exits. */
static bool has_ordinary_code(struct outline *outline)
{
    struct rows *main = &outline->index->main_rows, *cold = &outline->index->cold_rows;
    cold->count = 0;
    for (size_t at = 1; at < outline->function.part_count; at++) {
        struct frame frame;
        if (!find_frame(outline->index, outline->parts[at].start, &frame) ||
            !read_part(outline, outline->parts[at], cold))
            return false;
    }
    for (size_t at = 0; at < cold->count; at++)
        if (cold->items[at].roles & ROLE_INDIRECT_JUMP || !is_ordinary(outline, &cold->items[at]) ||
            is_exit(outline, &cold->items[at]))
            return false;
    bool has_exit = false;
    for (size_t at = 0; at < main->count; at++) {
        if (main->items[at].roles && !is_ordinary(outline, &main->items[at]))
            return false;
        has_exit |= is_exit(outline, &main->items[at]);
    }
    const struct row *last = cold->count ? &cold->items[cold->count - 1] : &main->items[main->count - 1];
    bool may_run_on = !has_exit && falls_through(last) && !(last->roles & ROLE_CALL); /* into the next function */
    if (may_run_on || outline->function.takes_label)
        return false;
    return !outline->function.has_other_jump || has_only_switches(outline);
}

/* Append the rows of the padding between the main part and the next function, unless control can fall into that. */
static void read_padding(struct outline *outline)
{
    struct index *index = outline->index;
    const struct row *last = &index->main_rows.items[outline->own_count - 1];
    uint64_t start = outline->main.end, end = next_mark(index, MARK_START, start, address_after(start, MOST_PADDING));
    struct sweep sweep;
    if (falls_through(last) && !(last->flags & ROW_PADDING))
        return;
    if (!start_sweep(&sweep, index, outline->isa, code_at(index, start)))
        return;
    for (uint64_t at; (at = sweep.rest.address) < end && has_mark(index, MARK_DECODED, at) && !is_at_data(&sweep);) {
        const struct decoded *instruction = next_instruction(&sweep);
        if (!instruction || !(instruction->shape.flags & ROW_PADDING))
            return;
        add_row(index, &index->main_rows, row_of(instruction, at, outline->main));
    }
}

static bool has_target_inside(struct outline *outline, struct address_range run)
{
    for (uint64_t address = run.start + 1; address < run.end; address++)
        if (is_branch_target(outline->index, outline->main, address))
            return true;
    return false;
}

/* Give a point with a run of rows. Returns false unless each can be relocated, and runs on into the next. */
static bool give_run(struct outline *outline, struct outline_point point, const struct row *rows, size_t count)
{
    struct listing_head head = {.count = count};
    point.listing_size = sizeof head + count * sizeof *rows;
    point.run_moves_freely = true;
    for (size_t at = 0; at < count; at++) {
        if (!can_be_relocated(&rows[at]) || (at && !falls_through(&rows[at - 1]) && !(rows[at].flags & ROW_PADDING)))
            return false;
        point.run_moves_freely &= moves_freely(&rows[at]);
    }
    memcpy(point.code, code_at(outline->index, point.run_start).bytes, point.run_size);
    give_bytes(outline->index, &point, sizeof point);
    give_bytes(outline->index, &head, sizeof head);
    for (size_t at = 0; at < count; at++) {
        struct row row = rows[at];
        row.offset -= rows[0].offset;
        give_bytes(outline->index, &row, sizeof row);
    }
    return true;
}

/* Give the point at a row, with the shortest run around it that starts latest. Returns false if it has none. */
static bool give_point(struct outline *outline, size_t position, enum point_kind kind)
{
    const struct row *rows = outline->index->main_rows.items;
    size_t count = outline->index->main_rows.count;
    uint64_t start = outline->main.start, jump_size = outline->terms->jump_size;
    struct outline_point point = {.address = start + rows[position].offset, .kind = kind};
    point.target = kind == POINT_TAIL_JUMP ? rows[position].value : 0;
    if (point.address < outline->runs_end || (outline->chosen.addresses && kind != POINT_CHOSEN)) {
        give_bytes(outline->index, &point, sizeof point);
        return true;
    }
    for (size_t before = 0; before <= position && before <= MOST_BEFORE; before++) {
        size_t first = position - before, stop = position + 1;
        while (stop < count && rows[stop].offset - rows[first].offset < jump_size)
            stop++;
        struct address_range run = {start + rows[first].offset, start + rows[stop - 1].offset + rows[stop - 1].size};
        if (run.start < outline->runs_end || run.end - run.start > LONGEST_RUN)
            return false;
        if (run.end - run.start >= jump_size && !has_target_inside(outline, run)) {
            point.run_start = run.start;
            point.run_size = run.end - run.start;
            outline->runs_end = run.end;
            return give_run(outline, point, rows + first, stop - first);
        }
    }
    return false;
}

/* Give the chosen points. Returns false unless each is an instruction of the main part, and has a run. */
static bool give_chosen(struct outline *outline)
{
    const struct row *rows = outline->index->main_rows.items;
    size_t position = 0;
    for (size_t at = 0; at < outline->chosen.count; at++) {
        uint64_t offset = outline->chosen.addresses[at] - outline->main.start;
        while (position < outline->own_count && rows[position].offset != offset)
            position++;
        if (position == outline->own_count || !give_point(outline, position, POINT_CHOSEN))
            return false;
    }
    return true;
}

/* Give the whole answer, or return false. The function has `given_count` parts so far. */
static bool give_outline(struct outline *outline, size_t given_count)
{
    struct index *index = outline->index;
    struct rows *rows = &index->main_rows;
    rows->count = 0;
    if (!find_frame(index, outline->main.start, &outline->frame) || outline->frame.code.start != outline->main.start ||
        outline->frame.code.end != outline->main.end || !read_part(outline, outline->main, rows))
        return false;
    outline->own_count = rows->count;
    size_t first = 0;
    while (first + 1 < rows->count && rows->items[first].flags & ROW_LANDING_PAD)
        first++;
    outline->entry = outline->main.start + rows->items[first].offset;
    if (!find_cold_parts(outline) || !has_ordinary_code(outline))
        return false;
    if (isas[outline->isa]->nearby) /* Otherwise a jump fits into any instruction. */
        scan_module(index, outline->isa);
    decode_neighbours(index, outline->isa, outline->main);
    read_padding(outline);

    for (size_t at = given_count; at < outline->function.part_count; at++) {
        struct outline_point part = {.address = outline->parts[at].start, .kind = POINT_COLD_PART};
        give_bytes(index, &part, sizeof part);
    }
    bool is_whole = give_point(outline, first, POINT_ENTRY);
    for (size_t at = first; is_whole && at < outline->own_count; at++)
        if (is_exit(outline, &rows->items[at]))
            is_whole = give_point(outline, at, rows->items[at].roles & ROLE_RETURN ? POINT_RETURN : POINT_TAIL_JUMP);
    return is_whole && give_chosen(outline);
}

/* Add a function's outline to the answer, or nothing if it has none. */
static void add_outline(struct index *index, unsigned isa, const struct outline_terms *terms,
                        const struct address_range *parts, size_t count, struct chosen chosen)
{
    size_t start = index->output_used;
    struct outline outline = {.index = index, .isa = isa, .terms = terms, .chosen = chosen, .main = parts[0]};
    memcpy(outline.parts, parts, count * sizeof *parts);
    outline.function = (struct function){.entry = parts[0].start, .parts = outline.parts, .part_count = count};
    if (!give_outline(&outline, count))
        index->output_used = start;
}

int64_t index_outline(struct index *index, unsigned isa, const struct outline_terms *terms,
                      const struct address_range *parts, size_t count)
{
    if (!index->has_failed && decoder_of(index, isa) && count && count <= MOST_PARTS)
        add_outline(index, isa, terms, parts, count, (struct chosen){0});
    return finish_answer(index);
}

int64_t index_outline_each(struct index *index, unsigned isa, const struct outline_terms *terms,
                           const struct address_range *functions, size_t count, const uint64_t *chosen,
                           size_t chosen_count, uint64_t *ends)
{
    for (size_t at = 0, next = 0; at < count; at++) {
        struct chosen own = {.addresses = chosen_count ? chosen + next : NULL};
        for (; next < chosen_count && chosen[next] < functions[at].end; next++)
            own.count++;
        if (!index->has_failed && decoder_of(index, isa))
            add_outline(index, isa, terms, &functions[at], 1, own);
        ends[at] = index->output_used;
    }
    return finish_answer(index);
}
