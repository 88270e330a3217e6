/* Writes the shared catalog, which tells the tool what the entry number in a record stands for.
 *
 * Every traced process adds to the same catalog, with no lock, and perhaps from a signal handler.
 */
#include "recorder.h"

enum { HASH_SLOTS = 2 * TRACE_MAX_ENTRIES }; /* in the shared `hashed` */

/* Takes `amount` more of a shared counter's range. Returns the start of that, or -1 if the range is used up. */
static int take_range(uint32_t *counter, size_t amount, uint32_t limit)
{
    uint32_t used = __atomic_load_n(counter, __ATOMIC_RELAXED);

    do {
        if (used > limit || amount > limit - used)
            return -1;
    } while (!__atomic_compare_exchange_n(counter, &used, used + (uint32_t)amount, true, __ATOMIC_RELAXED,
                                          __ATOMIC_RELAXED));
    return (int)used;
}

/* An entry that is there already is reused, so that running a program again and again takes no more space. */
int markpatch_trace_publish(struct trace_shared *shared, int kind, const char *name, const char *body, size_t body_size)
{
    size_t name_size = trace_text_size(name), size = name_size + body_size;
    uint32_t slot = trace_hash(name) % HASH_SLOTS, found, at;
    int index, start;

    for (unsigned tries = 0; tries < HASH_SLOTS; tries++, slot = (slot + 1) % HASH_SLOTS) {
        if (!(found = __atomic_load_n(&shared->hashed[slot], __ATOMIC_RELAXED)))
            break;
        index = (int)((found - 1) % TRACE_MAX_ENTRIES);
        at = __atomic_load_n(&shared->entries[index], __ATOMIC_ACQUIRE); /* pairs with the store below */
        if (at && at < TRACE_TEXT_SIZE && size <= TRACE_TEXT_SIZE - at && shared->text[at - 1] == kind &&
            __builtin_memcmp(shared->text + at, name, name_size) == 0 &&
            __builtin_memcmp(shared->text + at + name_size, body, body_size) == 0)
            return index;
    }
    if ((start = take_range(&shared->text_used, 1 + size, TRACE_TEXT_SIZE)) < 0 ||
        (index = take_range(&shared->entry_count, 1, TRACE_GAP)) < 0)
        return -1;
    shared->text[start++] = (char)kind;
    __builtin_memcpy(shared->text + start, name, name_size);
    __builtin_memcpy(shared->text + start + name_size, body, body_size);
    /* Pairs with the load above, and with the tool's load of the entry. */
    __atomic_store_n(&shared->entries[index], (uint32_t)start, __ATOMIC_RELEASE);
    /* If another thread takes the same slot, one of the two entries may be published again. That does no harm. */
    __atomic_store_n(&shared->hashed[slot], (uint32_t)index + 1, __ATOMIC_RELAXED);
    return index;
}
