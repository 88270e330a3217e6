/* Makes and frees an index, and runs capstone for it. */
#include <stdlib.h>

#include "internal.h"

#define CAPSTONE(index, name) ((__typeof__(cs_##name) *)(uintptr_t)(index)->capstone.name)

unsigned index_isa(const char *name)
{
    for (unsigned isa = 0; isa < isa_count; isa++)
        if (!strcmp(isas[isa]->name, name))
            return isa;
    return NO_ISA;
}

void *allocate(struct index *index, size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    index->has_failed |= !memory;
    return memory;
}

void *grown(struct index *index, void *items, size_t count, size_t *capacity, size_t size)
{
    if (count < *capacity)
        return items;
    size_t larger = 2 * count + 64;
    items = larger < SIZE_MAX / size ? realloc(items, larger * size) : NULL;
    if (items)
        *capacity = larger;
    index->has_failed |= !items;
    return items;
}

struct index *index_new(const struct capstone_calls *capstone)
{
    struct index *index = calloc(1, sizeof *index);
    if (index)
        index->capstone = *capstone;
    return index;
}

int64_t index_set_mappings(struct index *index, const struct mapping *mappings, size_t count)
{
    free(index->mappings);
    index->mappings = allocate(index, count, sizeof *mappings);
    index->mapping_count = index->mappings ? count : 0;
    if (index->mapping_count)
        memcpy(index->mappings, mappings, count * sizeof *mappings);
    return finish_answer(index);
}

static void free_decoder(struct index *index, struct decoder *decoder)
{
    if (decoder && decoder->instruction)
        CAPSTONE(index, free)(decoder->instruction, 1);
    if (decoder && decoder->handle)
        CAPSTONE(index, close)(&decoder->handle);
    free(decoder);
}

void index_free(struct index *index)
{
    for (unsigned isa = 0; isa < isa_count; isa++)
        free_decoder(index, index->decoders[isa]);
    for (size_t at = 0; at < index->segment_count; at++)
        free(index->segments[at].marks);
    free(index->segments);
    free(index->blocks);
    free(index->branches);
    free(index->chains);
    free(index->mappings);
    free(index->main_rows.items);
    free(index->cold_rows.items);
    free(index);
}

void index_set_output(struct index *index, void *buffer, size_t size)
{
    index->output = buffer;
    index->output_size = size;
}

static struct decoder *new_decoder(struct index *index, const struct isa *isa)
{
    struct decoder *decoder = allocate(index, 1, sizeof *decoder);
    if (decoder && CAPSTONE(index, open)(isa->family, isa->mode, &decoder->handle) == CS_ERR_OK) {
        decoder->isa = isa;
        decoder->disasm_iter = CAPSTONE(index, disasm_iter);
        if (isa->needs_detail)
            CAPSTONE(index, option)(decoder->handle, CS_OPT_DETAIL, CS_OPT_ON);
        if ((decoder->instruction = CAPSTONE(index, malloc)(decoder->handle)))
            return decoder;
    }
    free_decoder(index, decoder);
    return NULL;
}

struct decoder *decoder_of(struct index *index, unsigned isa)
{
    if (isa < isa_count && !index->decoders[isa])
        index->decoders[isa] = new_decoder(index, isas[isa]);
    struct decoder *decoder = isa < isa_count ? index->decoders[isa] : NULL;
    index->has_failed |= !decoder;
    return decoder;
}

const cs_insn *disassemble(struct decoder *decoder, struct code code)
{
    cs_insn *instruction = decoder->instruction;
    size_t size = code.size;
    if (!size || !decoder->disasm_iter(decoder->handle, &code.bytes, &code.size, &code.address, instruction))
        return NULL;
    return instruction->size && instruction->size <= size ? instruction : NULL;
}

void remember_shape(struct decoder *decoder, struct code code, unsigned length, const struct shape *shape)
{
    if (length > LONGEST_KEY || code.size < sizeof(uint64_t))
        return;
    uint64_t bytes = read_unsigned(code.bytes, sizeof(uint64_t)), key = shape_key(bytes, length);
    decoder->key_lengths[bytes & 0xffff] |= 1u << length;
    if (decoder->shape_count == MOST_SHAPES) {
        memset(decoder->slots, 0, sizeof decoder->slots);
        decoder->shape_count = 0;
    }
    decoder->shapes[decoder->shape_count++] = (struct known_shape){key, *shape};
    *shape_slot(decoder, key) = (uint16_t)decoder->shape_count;
}

unsigned mapped_isa(const struct index *index, uint64_t address, unsigned usual, uint64_t *end)
{
    size_t low = 0, high = index->mapping_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (index->mappings[middle].address <= address)
            low = middle + 1;
        else
            high = middle;
    }
    *end = low < index->mapping_count ? index->mappings[low].address : UINT64_MAX;
    return low ? (unsigned)index->mappings[low - 1].isa : usual;
}
