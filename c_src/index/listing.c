/* Lists the instructions of a range of code as rows. */
#include "sweep.h"

static inline void give_row(struct index *index, const struct decoded *instruction, uint64_t address,
                            struct address_range range)
{
    struct row row = row_of(instruction, address, range);
    give_bytes(index, &row, sizeof row);
}

static void give_padding(struct sweep *sweep, struct address_range range)
{
    uint64_t end = address_after(range.end, MOST_PADDING);
    for (uint64_t address; (address = sweep->rest.address) < end && !is_at_data(sweep);) {
        const struct decoded *instruction = next_instruction(sweep);
        if (!instruction || !(instruction->shape.flags & ROW_PADDING))
            return;
        give_row(sweep->index, instruction, address, range);
    }
}

static bool has_row_at(const struct row *rows, size_t count, uint64_t offset)
{
    for (size_t half; count > 1; count -= half) {
        half = count / 2;
        rows += rows[half].offset <= offset ? half : 0;
    }
    return rows->offset == offset;
}

static bool has_stray_jump(const struct row *rows, size_t count, uint64_t start)
{
    for (size_t at = 0; at < count; at++)
        if (rows[at].roles & ROLE_JUMP_INSIDE && !has_row_at(rows, count, rows[at].value - start))
            return true;
    return false;
}

int64_t index_list(struct index *index, unsigned isa, const uint8_t *code, size_t size, uint64_t start, uint64_t length)
{
    struct address_range range = {start, address_after(start, length < UINT32_MAX / 2 ? length : UINT32_MAX / 2)};
    struct listing_head head = {0};
    struct sweep sweep;
    if (!start_sweep(&sweep, index, isa,
                     (struct code){code, size < UINT64_MAX - start ? size : UINT64_MAX - start, start}))
        return finish_answer(index);
    give_bytes(index, &head, sizeof head);
    uint64_t last_end = start;
    while (!head.is_cut && skip_data(&sweep, range.end)) {
        uint64_t address = sweep.rest.address;
        const struct decoded *instruction = next_instruction(&sweep);
        if (instruction) {
            give_row(index, instruction, address, range);
            head.count++;
            last_end = sweep.rest.address;
        } else {
            head.is_cut = true;
            head.undecodable = address;
        }
    }
    if (!head.is_cut && last_end >= range.end)
        give_padding(&sweep, range);
    if (index->output_used <= index->output_size) {
        head.has_stray_jump = has_stray_jump((const struct row *)(index->output + sizeof head), head.count, start);
        memcpy(index->output, &head, sizeof head);
    }
    return finish_answer(index);
}
