/* Reads memory that may not be mapped. The kernel is asked about each page before it is touched. */
#include <markpatch/notes.h>

#include "event.h"

MARKPATCH_UNCHECKED uint64_t markpatch_trace_peek(struct careful *memory, uintptr_t address, unsigned size)
{
    uint64_t value = 0;

    while (size--) {
        uintptr_t at = address + size, page = at / SYSTEM_SMALLEST_PAGE;

        if (page != memory->good_pages[page % 2] || !page) {
            if (memory->has_failed || !system_can_read(at)) {
                memory->has_failed = true;
                return 0;
            }
            memory->good_pages[page % 2] = page;
        }
        value = value << 8 | *(const volatile unsigned char *)at;
    }
    return value;
}
