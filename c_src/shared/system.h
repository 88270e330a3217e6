/* Linux, for code that has no C library. These constants are the same on every supported machine. */
#ifndef MARKPATCH_SYSTEM_H
#define MARKPATCH_SYSTEM_H

#include "machine.h"

enum { SYSTEM_READ_WRITE = 3, SYSTEM_SHARED = 1, SYSTEM_PRIVATE_ANONYMOUS = 0x22 };
enum { SYSTEM_INTERRUPTED = -4, SYSTEM_INVALID = -22 };
enum { SYSTEM_SMALLEST_PAGE = 4096, SYSTEM_LARGEST_PAGE = 1 << 16 };

struct system_time {
    long seconds, nanoseconds;
};

struct system_span {
    uintptr_t start;
    size_t size;
};

/* Makes the call MACHINE_name with up to five arguments. Gives its result, or minus an errno. */
#define SYSTEM_CALL(name, ...) SYSTEM__CALL(MACHINE_##name, __VA_ARGS__, 0, 0, 0, 0, 0)
#define SYSTEM__CALL(number, a, b, c, d, e, ...) \
    markpatch_system_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e))

static inline bool system_failed(long result)
{
    return (unsigned long)result > -4096ul;
}

/* The kernel reads the mask before it rejects the request, so EINVAL tells of the page and nothing changes. */
static inline bool system_can_read(uintptr_t address)
{
    return address >= SYSTEM_SMALLEST_PAGE && SYSTEM_CALL(SIGPROCMASK, -1, address & ~7ul, 0, 8) == SYSTEM_INVALID;
}

/* Divides in place by at most 2^31, and returns the remainder. A 32-bit compiler would call its library for that. */
static inline unsigned divide(uint64_t *value, unsigned by)
{
    unsigned rest = 0;

    if (sizeof(uintptr_t) == sizeof *value) {
        rest = (unsigned)((uintptr_t)*value % by);
        *value = (uintptr_t)*value / by;
        return rest;
    }
    for (int bits = 64; bits; bits--) {
        rest = rest << 1 | (unsigned)(*value >> 63);
        *value = *value << 1 | (rest >= by);
        rest -= rest >= by ? by : 0;
    }
    return rest;
}

#endif
