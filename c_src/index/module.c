/* Scans the raw bytes of a whole module for whatever may lead into its code: long branches, pointers and tables.
 *
 * Nothing is decoded here, so it errs toward too many targets, and takes about a nanosecond for a byte.
 */
#include "internal.h"

enum { MOST_TABLE_ENTRIES = 1 << 16, BYTES_PER_CHAIN = 256 };

static void add_segment(struct index *index, const struct contents *contents)
{
    const struct code *last = index->segment_count ? &index->segments[index->segment_count - 1].contents : NULL;
    struct code code = {(const uint8_t *)(uintptr_t)contents->bytes, contents->size, contents->address};
    if (code.size > UINT64_MAX - code.address)
        code.size = UINT64_MAX - code.address;
    if (last && code.address < last->address + last->size) /* Only in a damaged file do segments overlap. */
        code = code_after(code, last->address + last->size - code.address);
    size_t words = code.size / 64 + 1;
    uint64_t *marks = code.size ? allocate(index, words, MARK_COUNT * sizeof *marks) : NULL;
    if (marks)
        index->segments[index->segment_count++] = (struct segment){code, words, marks};
}

static void add_block(struct index *index, struct address_range range)
{
    uint64_t earlier_end = index->code_start + index->code_size;
    struct code block = code_at(index, range.start > earlier_end ? range.start : earlier_end);
    if (range.end <= block.address || !block.size)
        return;
    if (block.size > range.end - block.address)
        block.size = range.end - block.address;
    if (!index->block_count)
        index->code_start = block.address;
    index->code_size = block.address + block.size - index->code_start;
    index->blocks[index->block_count++] = block;
    index->chain_count += block.size / BYTES_PER_CHAIN + 1;
}

int64_t index_describe(struct index *index, const struct module_facts *facts, const struct contents *segments,
                       size_t segment_count, const struct address_range *code, size_t code_count)
{
    index->facts = *facts;
    index->segments = allocate(index, segment_count, sizeof *index->segments);
    index->blocks = allocate(index, code_count, sizeof *index->blocks);
    for (size_t at = 0; at < segment_count && !index->has_failed; at++)
        add_segment(index, &segments[at]);
    for (size_t at = 0; at < code_count && !index->has_failed; at++)
        add_block(index, code[at]);
    index->chains = allocate(index, index->chain_count, sizeof *index->chains);
    return finish_answer(index);
}

static inline void pin(struct index *index, uint64_t pointer)
{
    mark_code(index, MARK_PINNED, pointer & ~index->facts.mode_mask);
}

void index_add_starts(struct index *index, const uint64_t *pointers, size_t count)
{
    for (size_t at = 0; at < count; at++)
        mark_code(index, MARK_START, pointers[at] & ~index->facts.mode_mask);
}

void index_add_table_starts(struct index *index, const uint8_t *table, size_t size, uint64_t origin)
{
    for (size_t at = 0; at + 8 <= size; at += 8)
        mark_code(index, MARK_START, (origin + read_distance(table + at)) & ~index->facts.mode_mask);
}

void index_pin(struct index *index, const uint64_t *pointers, size_t count)
{
    for (size_t at = 0; at < count; at++)
        pin(index, pointers[at]);
}

void index_pin_words(struct index *index, uint64_t start, uint64_t end, unsigned word_size, uint64_t origin)
{
    struct code data = code_at(index, address_after(start, -start % word_size));
    size_t size = address_before(end, data.address) < data.size ? address_before(end, data.address) : data.size;
    if (word_size == 8)
        for (size_t at = 0; at + 8 <= size; at += 8)
            pin(index, origin + read_unsigned(data.bytes + at, 8));
    else
        for (size_t at = 0; at + 4 <= size; at += 4)
            pin(index, (uint32_t)(origin + read_unsigned(data.bytes + at, 4)));
}

void index_pin_words_at(struct index *index, const uint64_t *addresses, size_t count, unsigned word_size)
{
    for (size_t at = 0; at < count; at++) {
        struct code word = code_at(index, addresses[at]);
        if (word.size >= word_size)
            pin(index, word_size == 8 ? read_unsigned(word.bytes, 8) : read_unsigned(word.bytes, 4));
    }
}

/* Pin the targets of what may be a table of offsets. It ends at `limit`, or at an entry that leads outside the code. */
static void pin_table(struct index *index, struct code table, uint64_t limit)
{
    for (size_t at = 0; at < limit - table.address && at + 4 <= table.size && at < 4 * MOST_TABLE_ENTRIES; at += 4) {
        uint64_t distance = read_distance(table.bytes + at);
        if (distance == 0 || distance == UINT64_MAX)
            continue; /* It is the upper half of an entry, in the large code model. */
        if (!is_among_code(index, table.address + distance))
            return;
        set_mark(index, MARK_PINNED, table.address + distance);
    }
}

/* Pin the targets of all the tables in a segment. Each ends where the next may start. */
static void pin_tables(struct index *index, struct code segment)
{
    uint64_t end = segment.address + segment.size;
    for (uint64_t table = next_mark(index, MARK_TABLE, segment.address, end), next; table < end; table = next) {
        next = table + 1 < end ? next_mark(index, MARK_TABLE, table + 1, end) : end;
        pin_table(index, code_after(segment, table - segment.address), next);
    }
}

void mark_inline_table(struct index *index, enum mark kind, struct address_range table, unsigned entry_size)
{
    struct code entries = code_at(index, table.start);
    uint64_t end = entries.size < table.end - table.start ? entries.size : table.end - table.start;
    for (uint64_t at = 0; at + entry_size <= end; at += entry_size) {
        uint64_t distance = 2 * (entry_size == 1 ? entries.bytes[at] : read_unsigned(entries.bytes + at, 2));
        if (distance > at) { /* Otherwise it is the padding after the last entry. */
            end = distance < end ? distance : end; /* The table ends where its first target begins. */
            mark_code(index, kind, table.start + distance);
        }
    }
}

static void scan_blocks(struct index *index, unsigned isa)
{
    for (size_t at = 0; at < index->block_count; at++)
        isas[isa]->scan(index, index->blocks[at]);
}

void scan_module(struct index *index, unsigned isa)
{
    if (isa >= isa_count || index->is_scanned[isa] || !isas[isa]->scan)
        return;
    index->is_scanned[isa] = true;
    scan_blocks(index, isa);
    for (size_t at = 0; at < index->segment_count; at++)
        pin_tables(index, index->segments[at].contents);
}

static size_t *chain_of(struct index *index, uint64_t target)
{
    return &index->chains[(size_t)(target / BYTES_PER_CHAIN) % index->chain_count];
}

void add_branch(struct index *index, uint64_t end, uint64_t target)
{
    struct branch *branches =
        grown(index, index->branches, index->branch_count, &index->branch_capacity, sizeof *branches);
    if (!branches)
        return;
    size_t *chain = chain_of(index, target);
    index->branches = branches;
    branches[index->branch_count++] = (struct branch){target, end, *chain};
    *chain = index->branch_count;
}

int64_t index_branches_to(struct index *index, unsigned isa, uint64_t target)
{
    if (isa >= isa_count || index->has_failed || !is_among_code(index, target))
        return finish_answer(index);
    scan_module(index, isa);
    if (isas[isa]->scan && !index->has_far_branches[isa] && has_mark(index, MARK_FAR, target)) {
        /* The first scan kept only the targets, since few jobs ask where a branch comes from. */
        index->has_far_branches[isa] = index->keeps_far_branches = true;
        scan_blocks(index, isa);
        index->keeps_far_branches = false;
    }
    for (size_t link = *chain_of(index, target); link; link = index->branches[link - 1].next)
        if (index->branches[link - 1].target == target)
            give(index, index->branches[link - 1].end);
    return finish_answer(index);
}

int64_t index_guesses(struct index *index, unsigned isa, uint64_t start, uint64_t end)
{
    scan_module(index, isa);
    give_marked(index, (struct address_range){start, end}, 1u << MARK_PINNED | 1u << MARK_FAR, 0, 0);
    return finish_answer(index);
}
