/* Keeps the tracing agent from making a system call that the process's seccomp filters forbid.
 *
 * A filter belongs to one thread and its descendants, but what it forbids is withheld from the whole process.
 */
#define SYSTEM_HAS_GUARD
#include "tracing_agent.h"

enum { SET_MASK = 2, WAIT_PRIVATE = 128, NAP_NS = 100000, MOST_NAPS = 10000, SPINS_FOR_A_NAP = 100000 };

/* Returns the bit of forbidden.h for a system call's number. */
static uintptr_t bit_of(long number)
{
#define RETURN_IF_IT_IS(name) \
    if (number == MACHINE_##name) \
        return FORBIDDEN(name);
    EACH_FILTERED_CALL(RETURN_IF_IT_IS)
    return FORBIDDEN(OTHERS);
}

/* Counts a call as under way, until end_call. Returns null if it is forbidden. */
static unsigned *begin_call(long number)
{
    unsigned index = trace_bucket((uintptr_t)__builtin_frame_address(0) >> 16) % CALL_COUNTERS;
    unsigned *count = &agent()->calls_under_way[index].count;
    uintptr_t forbidden;

    if (!markpatch_await_filter_checks())
        return NULL;
    /* Both operations pair with those of markpatch_forbid: either that sees this call, or this the new filter. */
    __atomic_fetch_add(count, 1, __ATOMIC_SEQ_CST);
    forbidden = __atomic_load_n(&agent()->restrictions.forbidden, __ATOMIC_SEQ_CST);
    if (!forbidden || !(forbidden & bit_of(number)))
        return count;
    __atomic_fetch_sub(count, 1, __ATOMIC_RELAXED);
    return NULL;
}

static void end_call(unsigned *count)
{
    __atomic_fetch_sub(count, 1, __ATOMIC_RELEASE); /* Pairs with the load in markpatch_forbid. */
}

long markpatch_guarded_call(long number, long a, long b, long c, long d, long e)
{
    unsigned *count = begin_call(number);
    long result;

    if (!count)
        return SYSTEM_FORBIDDEN;
    result = markpatch_system_call(number, a, b, c, d, e);
    end_call(count);
    return result;
}

/* Blocking and restoring count as one call, so that a new filter cannot leave a thread with its signals blocked. */
void markpatch_block_signals(struct saved_signals *saved)
{
    uint64_t all = UINT64_MAX;

    saved->calls_under_way = begin_call(MACHINE_SIGPROCMASK);
    saved->is_saved = saved->calls_under_way &&
                      !markpatch_system_call(MACHINE_SIGPROCMASK, SET_MASK, (long)&all, (long)&saved->mask, 8, 0);
}

void markpatch_restore_signals(const struct saved_signals *saved)
{
    if (saved->is_saved)
        markpatch_system_call(MACHINE_SIGPROCMASK, SET_MASK, (long)&saved->mask, 0, 8, 0);
    if (saved->calls_under_way)
        end_call(saved->calls_under_way);
}

/* Waits briefly. The new filter is not in force yet, so `forbidden` is what was forbidden before it. */
static void nap(uintptr_t forbidden)
{
    struct system_time time = {0, NAP_NS};
    uint32_t word = 0;

    if (!(forbidden & FORBIDDEN(FUTEX))) {
        markpatch_system_call(MACHINE_FUTEX, (long)&word, WAIT_PRIVATE, 0, (long)&time, 0);
        return;
    }
    for (volatile unsigned spins = 0; spins < SPINS_FOR_A_NAP; spins++)
        continue;
}

/* The wait here is bounded, since a counter stays up for good if its thread was cancelled or lost in a fork. */
void markpatch_forbid(uintptr_t forbidden, bool in_all_threads)
{
    uintptr_t before = __atomic_fetch_or(&agent()->restrictions.forbidden, forbidden, __ATOMIC_SEQ_CST);
    unsigned naps = 0;

    if (!in_all_threads)
        return;
    for (unsigned index = 0; index < CALL_COUNTERS; index++)
        while (__atomic_load_n(&agent()->calls_under_way[index].count, __ATOMIC_SEQ_CST) && naps++ < MOST_NAPS)
            nap(before);
}
