/* Linux system calls, for code that has no C library. The constants are the same on every supported architecture. */
#ifndef MARKPATCH_SYSTEM_H
#define MARKPATCH_SYSTEM_H

#include "machine.h"

enum { SYSTEM_READ_WRITE = 3, SYSTEM_SHARED = 1, SYSTEM_PRIVATE_ANONYMOUS = 0x22 };
enum { SYSTEM_INTERRUPTED = -4, SYSTEM_TRY_AGAIN = -11, SYSTEM_INVALID = -22 };
enum { SYSTEM_FORBIDDEN = -4095 }; /* the call was not made, because of a seccomp filter */
enum { SYSTEM_SMALLEST_PAGE = 4096, SYSTEM_LARGEST_PAGE = 1 << 16 };

/* The kernel's struct timespec. */
struct system_time {
    long seconds, nanoseconds;
};

/* A range of addresses. */
struct system_span {
    uintptr_t start;
    size_t size;
};

/* Makes the system call MACHINE_name with up to five arguments, and gives its result or -errno. */
#define SYSTEM_CALL(name, ...) SYSTEM__CALL(MACHINE_##name, __VA_ARGS__, 0, 0, 0, 0, 0)
#define SYSTEM__CALL(number, a, b, c, d, e, ...) \
    markpatch_guarded_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e))

/* The default allows every call. Only the tracing agent knows about seccomp filters, and it defines its own guard. */
#ifndef SYSTEM_HAS_GUARD
__attribute__((weak)) long markpatch_guarded_call(long number, long a, long b, long c, long d, long e)
{
    return markpatch_system_call(number, a, b, c, d, e);
}
#endif

/* Returns whether a system call's result is an error. */
static inline bool system_failed(long result)
{
    return (unsigned long)result > -4096ul;
}

/* Returns whether an address is readable, without risking a fault.
 *
 * It passes the address to rt_sigprocmask with an invalid request. The kernel reads the mask before it rejects the
 * request, so EINVAL means that the page is readable, and nothing changes. If seccomp forbids that call, it uses a
 * futex call that compares the word and wakes no waiter.
 */
static inline bool system_can_read(uintptr_t address)
{
    enum { COMPARE_AND_REQUEUE_PRIVATE = 132 };
    uintptr_t word = address & ~7ul;
    long result;

    if (address < SYSTEM_SMALLEST_PAGE)
        return false;
    result = SYSTEM_CALL(SIGPROCMASK, -1, word, 0, 8);
    if (result != SYSTEM_FORBIDDEN)
        return result == SYSTEM_INVALID;
    result = SYSTEM_CALL(FUTEX, word, COMPARE_AND_REQUEUE_PRIVATE, 0, 0, word);
    return result == 0 || result == SYSTEM_TRY_AGAIN;
}

/* Returns whether every page of a range is readable. */
static inline bool system_can_read_all(uintptr_t address, size_t size)
{
    for (size_t done = 0; done < size; done += SYSTEM_SMALLEST_PAGE)
        if (!system_can_read(address + done))
            return false;
    return system_can_read(address + size - 1);
}

/* Divides *value in place by at most 2^31, and returns the remainder. On a 32-bit target, the compiler's own 64-bit
 * division would call a library. */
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
