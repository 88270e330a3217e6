/* CLOCK_MONOTONIC for less than clock_gettime costs: a thread that read the clock in the last
 * 50 microseconds adds what the CPU's counter has gained since. Internal. */
#ifndef MARKPATCH_TRACE_CLOCK_H
#define MARKPATCH_TRACE_CLOCK_H

#include "trace.h"

/* TRACE_CLOCKSOURCE is the kernel's name for the counter. It uses it only if all CPUs agree on it. */
#if defined(__x86_64__) || defined(__i386__)
#define TRACE_CLOCKSOURCE "tsc\n"
static inline uint64_t trace_ticks(void)
{
    return __builtin_ia32_rdtsc();
}
#elif defined(__aarch64__)
#define TRACE_CLOCKSOURCE "arch_sys_counter\n"
static inline uint64_t trace_ticks(void)
{
    uint64_t ticks;

    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
}
#else
#define TRACE_CLOCKSOURCE ""
static inline uint64_t trace_ticks(void)
{
    return 0;
}
#endif

/* One moment by both measures. */
struct trace_anchor {
    uint64_t ticks, ns;
};

MARKPATCH_HIDDEN struct trace_clock markpatch_trace_calibrate(void);
/* Reads the clock itself, and renews the anchor. */
MARKPATCH_HIDDEN uint64_t markpatch_trace_read_clock(const struct trace_clock *clock, struct trace_anchor *anchor);

static inline uint64_t trace_now(const struct trace_clock *clock, struct trace_anchor *anchor)
{
    if (__builtin_expect(clock->window != 0, 1)) {
        uint64_t gained = trace_ticks() - anchor->ticks;

        if (__builtin_expect(gained < clock->window, 1))
            return anchor->ns + (gained * clock->scale >> 32);
    }
    return markpatch_trace_read_clock(clock, anchor);
}

#endif
