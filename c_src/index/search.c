/* Searches for a few fixed bytes in a large block. memmem and Python are five times slower for so short a needle. */
#include "internal.h"

typedef uint8_t byte_vector __attribute__((vector_size(16)));

enum { STRIDE = 4 * sizeof(byte_vector) };

/* Return whether the needle's first and last bytes are in place at any of the STRIDE positions from `bytes` on. */
static inline bool may_match(const uint8_t *bytes, uint8_t first, uint8_t last, size_t distance)
{
    byte_vector found = {0};
    uint64_t halves[2];
#pragma GCC unroll 4
    for (size_t at = 0; at < STRIDE; at += sizeof found) {
        byte_vector firsts, lasts;
        memcpy(&firsts, bytes + at, sizeof firsts);
        memcpy(&lasts, bytes + at + distance, sizeof lasts);
        found |= (byte_vector)((firsts == first) & (lasts == last));
    }
    memcpy(halves, &found, sizeof halves);
    return halves[0] | halves[1];
}

size_t index_find(const uint8_t *bytes, size_t size, const uint8_t *needle, size_t length, uint64_t *offsets,
                  size_t most)
{
    if (!length || length > size)
        return 0;
    size_t positions = size - length + 1, count = 0;
    uint8_t first = needle[0], last = needle[length - 1];
    for (size_t start = 0; start < positions; start += STRIDE) {
        bool is_whole = positions - start >= STRIDE;
        if (is_whole && !may_match(bytes + start, first, last, length - 1))
            continue;
        for (size_t at = start, end = is_whole ? start + STRIDE : positions; at < end; at++) {
            if (bytes[at] != first || bytes[at + length - 1] != last || memcmp(bytes + at, needle, length))
                continue;
            if (count == most)
                return count;
            offsets[count++] = at;
        }
    }
    return count;
}
