/* The loops over every function for moving an .eh_frame and its search table, and for checking the copies.
 *
 * Both are arrays of 32-bit words, some of which are distances. Sums wrap around, as the distances do.
 */
#include "internal.h"

enum { FDE_LENGTH, FDE_COMMON, FDE_CODE, FDE_CODE_SIZE }; /* the first words of an FDE */

size_t index_list_plain_frames(const uint32_t *words, size_t count, const uint8_t *is_usual_common, size_t *at,
                               uint32_t *places)
{
    size_t found = 0;
    while (*at + FDE_CODE_SIZE < count) {
        const uint32_t *entry = words + *at;
        uint32_t length = entry[FDE_LENGTH], way_back = entry[FDE_COMMON];
        if ((length | way_back) % 4 || length / 4 < FDE_CODE_SIZE || way_back / 4 > *at + FDE_COMMON)
            break;
        if (!is_usual_common[*at + FDE_COMMON - way_back / 4] || !entry[FDE_CODE])
            break;
        places[found++] = *at + FDE_CODE;
        *at += 1 + length / 4;
    }
    return found;
}

void index_add_to_words(uint32_t *words, const uint32_t *places, size_t count, uint32_t amount)
{
    for (size_t at = 0; at < count; at++)
        words[places[at]] += amount;
}

void index_add_to_words_between(int32_t *words, size_t count, int64_t low, int64_t high, uint32_t amount)
{
    for (size_t at = 0; at < count; at++)
        if (low <= words[at] && words[at] < high)
            words[at] = (int32_t)((uint32_t)words[at] + amount);
}

int index_words_differ_by(const uint32_t *words, const uint32_t *others, const uint32_t *places, size_t count,
                          uint32_t amount)
{
    for (size_t at = 0; at < count; at++) {
        size_t place = places ? places[at] : at;
        if (words[place] - others[place] != amount)
            return false;
    }
    return true;
}
