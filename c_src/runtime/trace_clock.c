/* Ties the CPU's counter to CLOCK_MONOTONIC. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "trace_clock.h"

#include <fcntl.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { WINDOW_NS = 50000, CALIBRATION_NS = 250000, TRIES = 8 };

static uint64_t monotonic_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Returns how many ticks the reading took, which bounds its error. */
static uint64_t read_both(struct trace_anchor *anchor)
{
    uint64_t before = machine_ticks(), taken;

    anchor->ns = monotonic_ns();
    taken = machine_ticks() - before;
    anchor->ticks = before + taken / 2;
    return taken;
}

static struct trace_anchor best_reading(void)
{
    struct trace_anchor best, another;
    uint64_t least = read_both(&best), taken;

    for (int tries = 1; tries < TRIES; tries++)
        if ((taken = read_both(&another)) < least) {
            least = taken;
            best = another;
        }
    return best;
}

/* The kernel uses the counter only if all CPUs agree on it. */
static bool counter_is_sound(void)
{
    char name[32] = "";
    int descriptor = open("/sys/devices/system/clocksource/clocksource0/current_clocksource", O_RDONLY | O_CLOEXEC);
    bool sound;

    if (descriptor < 0)
        return false;
    sound = read(descriptor, name, sizeof name - 1) > 0 && strcmp(name, MACHINE_CLOCKSOURCE) == 0;
    close(descriptor);
    return sound;
}

struct trace_clock markpatch_trace_calibrate(void)
{
    struct trace_anchor first, last;
    uint64_t ticks, ns;

    if (!counter_is_sound())
        return (struct trace_clock){0, 0};
    first = best_reading();
    do
        last = best_reading();
    while (last.ns - first.ns < CALIBRATION_NS);
    ticks = last.ticks - first.ticks;
    ns = last.ns - first.ns;
    if (last.ticks <= first.ticks || ns >> 32)
        return (struct trace_clock){0, 0};
    return (struct trace_clock){ticks * WINDOW_NS / ns, (ns << 32) / ticks};
}

uint64_t markpatch_trace_read_clock(const struct trace_clock *clock, struct trace_anchor *anchor)
{
    if (!clock->window)
        return monotonic_ns();
    if (read_both(anchor) > clock->window / 256) /* interrupted, so good for this hit only */
        anchor->ticks -= clock->window;
    return anchor->ns;
}
