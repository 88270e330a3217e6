/* Reads and writes the bits that the index keeps for each byte of a module. */
#include "internal.h"

/* Return the position of the first segment that ends after an address. */
static size_t first_segment_after(const struct index *index, uint64_t address)
{
    size_t low = 0, high = index->segment_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const struct code *contents = &index->segments[middle].contents;
        if (contents->address + contents->size <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct segment *search_segment(struct index *index, uint64_t address)
{
    size_t position = first_segment_after(index, address);
    if (position == index->segment_count || address < index->segments[position].contents.address)
        return NULL;
    return index->recent_segment = &index->segments[position];
}

struct code code_at(struct index *index, uint64_t address)
{
    const struct segment *segment = segment_at(index, address);
    return segment ? code_after(segment->contents, address - segment->contents.address)
                   : (struct code){NULL, 0, address};
}

bool has_mark(struct index *index, enum mark kind, uint64_t address)
{
    const struct segment *segment = segment_at(index, address);
    uint64_t offset = segment ? address - segment->contents.address : 0;
    return segment && marks_of(segment, kind)[offset / 64] >> offset % 64 & 1;
}

/* Return the bits of word number `word` that stand for the offsets from `first` up to `stop`. */
static uint64_t bits_between(uint64_t word, uint64_t first, uint64_t stop)
{
    uint64_t bits = word == first / 64 ? UINT64_MAX << first % 64 : UINT64_MAX;
    return word == stop / 64 ? bits & ~(UINT64_MAX << stop % 64) : bits;
}

/* Return the offset in a segment that is nearest to an address. */
static uint64_t offset_in(const struct segment *segment, uint64_t address)
{
    uint64_t offset = address_before(address, segment->contents.address);
    return offset < segment->contents.size ? offset : segment->contents.size;
}

void mark_range(struct index *index, enum mark kind, uint64_t start, size_t size)
{
    const struct segment *segment = segment_at(index, start);
    if (!segment)
        return;
    uint64_t first = offset_in(segment, start), stop = offset_in(segment, address_after(start, size));
    for (uint64_t word = first / 64; word * 64 < stop; word++)
        marks_of(segment, kind)[word] |= bits_between(word, first, stop);
}

uint64_t next_mark(struct index *index, enum mark kind, uint64_t start, uint64_t end)
{
    const struct segment *segment = segment_at(index, start);
    if (!segment)
        return end;
    uint64_t first = offset_in(segment, start), stop = offset_in(segment, end);
    for (uint64_t word = first / 64; word * 64 < stop; word++) {
        uint64_t bits = marks_of(segment, kind)[word] & bits_between(word, first, stop);
        if (bits)
            return segment->contents.address + word * 64 + __builtin_ctzll(bits);
    }
    return end;
}

uint64_t previous_mark(struct index *index, enum mark kind, uint64_t address)
{
    const struct segment *segment = segment_at(index, address);
    if (!segment)
        return address;
    uint64_t stop = offset_in(segment, address) + 1;
    for (uint64_t word = (stop + 63) / 64; word--;) {
        uint64_t bits = marks_of(segment, kind)[word] & bits_between(word, 0, stop);
        if (bits)
            return segment->contents.address + word * 64 + 63 - __builtin_clzll(bits);
    }
    return segment->contents.address;
}

static uint64_t chosen_bits(const struct segment *segment, uint64_t word, unsigned any, unsigned all, unsigned none)
{
    uint64_t bits = 0;
    for (; any; any &= any - 1)
        bits |= marks_of(segment, __builtin_ctz(any))[word];
    for (; all; all &= all - 1)
        bits &= marks_of(segment, __builtin_ctz(all))[word];
    for (; none; none &= none - 1)
        bits &= ~marks_of(segment, __builtin_ctz(none))[word];
    return bits;
}

void give_marked(struct index *index, struct address_range range, unsigned any, unsigned all, unsigned none)
{
    for (size_t at = first_segment_after(index, range.start); at < index->segment_count; at++) {
        const struct segment *segment = &index->segments[at];
        if (segment->contents.address >= range.end)
            return;
        uint64_t first = offset_in(segment, range.start), stop = offset_in(segment, range.end);
        for (uint64_t word = first / 64; word * 64 < stop; word++) {
            uint64_t bits = chosen_bits(segment, word, any, all, none) & bits_between(word, first, stop);
            for (; bits; bits &= bits - 1)
                give(index, segment->contents.address + word * 64 + __builtin_ctzll(bits));
        }
    }
}
