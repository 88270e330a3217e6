/* A replacement for strnlen, for code that has no C library. */
#ifndef MARKPATCH_TEXT_H
#define MARKPATCH_TEXT_H

#include "machine.h"

#include <markpatch/notes.h>

/* Returns the length of a text, up to `limit`. It reads whole words, so it may read past the terminating zero, but
 * never past the limit or into another page. */
static inline MARKPATCH_UNCHECKED size_t length_up_to(const char *text, size_t limit)
{
    typedef uintptr_t __attribute__((may_alias)) word;
    const volatile char *bytes = text; /* without volatile, the compiler would call a library */
    const word ones = (word)-1 / 0xff;
    size_t size = 0;

    for (; size < limit && (uintptr_t)(text + size) % sizeof(word); size++)
        if (!bytes[size])
            return size;
    for (; limit - size >= sizeof(word); size += sizeof(word)) {
        word next = *(const word *)(const void *)(text + size);

        if ((next - ones) & ~next & ones << 7)
            break;
    }
    while (size < limit && bytes[size])
        size++;
    return size;
}

#endif
