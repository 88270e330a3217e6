/* CLOCK_MONOTONIC for less than clock_gettime costs: a thread that read the clock in the last
 * 50 microseconds adds what the CPU's counter has gained since. Internal. */
#ifndef MARKPATCH_TRACE_CLOCK_H
#define MARKPATCH_TRACE_CLOCK_H

#include "../shared/machine.h"
#include "trace.h"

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
        uint64_t gained = machine_ticks() - anchor->ticks;

        if (__builtin_expect(gained < clock->window, 1))
            return anchor->ns + (gained * clock->scale >> 32);
    }
    return markpatch_trace_read_clock(clock, anchor);
}

#endif
