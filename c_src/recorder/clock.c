/* Ties the CPU's counter to CLOCK_MONOTONIC. */
#include "recorder.h"

enum { MONOTONIC = 1, WINDOW_NS = 50000, CALIBRATION_NS = 250000, TRIES = 8 };

uint64_t markpatch_trace_monotonic_ns(const struct trace_clock *clock)
{
    struct system_time now = {0, 0};
    bool is_read = (!clock->read || clock->is_last_resort) && SYSTEM_CALL(CLOCK_GETTIME, MONOTONIC, &now) == 0;

    if (!is_read && clock->read)
        clock->read(MONOTONIC, &now);
    if (!now.seconds && !now.nanoseconds) /* It could not be read. */
        return 0;
    return (uint64_t)now.seconds * 1000000000 + (uint64_t)now.nanoseconds - clock->lead_ns;
}

/* Reads the clock and the counter together. Returns how many ticks the reading took, which bounds its error. */
static uint64_t read_both(const struct trace_clock *clock, struct trace_anchor *anchor)
{
    uint64_t before = machine_ticks(), taken;

    anchor->ns = markpatch_trace_monotonic_ns(clock);
    taken = machine_ticks() - before;
    anchor->ticks = before + taken / 2;
    return taken;
}

/* Returns the most precise of several readings of the clock and the counter. */
static struct trace_anchor best_reading(const struct trace_clock *clock)
{
    struct trace_anchor best, another;
    uint64_t least = read_both(clock, &best), taken;

    for (int tries = 1; tries < TRIES; tries++)
        if ((taken = read_both(clock, &another)) < least) {
            least = taken;
            best = another;
        }
    return best;
}

/* The kernel uses the counter as its clocksource only if all CPUs agree on it. */
void markpatch_trace_calibrate(struct trace_clock *clock, const char *clocksource)
{
    struct trace_anchor first, last;
    uint64_t ticks, ns;

    if (sizeof MACHINE_CLOCKSOURCE == 1 ||
        __builtin_memcmp(clocksource, MACHINE_CLOCKSOURCE, sizeof MACHINE_CLOCKSOURCE) != 0)
        return;
    first = best_reading(clock);
    do
        last = best_reading(clock);
    while (last.ns - first.ns < CALIBRATION_NS && last.ns);
    ticks = last.ticks - first.ticks;
    ns = last.ns - first.ns;
    if (!ticks || !ns || (ticks | ns) >> 31)
        return;
    clock->window = ticks * WINDOW_NS;
    divide(&clock->window, (unsigned)ns);
    clock->scale = ns << 32;
    divide(&clock->scale, (unsigned)ticks);
}

uint64_t markpatch_trace_read_clock(const struct trace_clock *clock, struct trace_anchor *anchor)
{
    uint64_t longest = clock->read && !clock->is_last_resort ? clock->window / 256 : clock->window / 32;

    if (!clock->window)
        return markpatch_trace_monotonic_ns(clock);
    if (read_both(clock, anchor) > longest) /* interrupted, so good for this hit only */
        anchor->ticks -= clock->window;
    return anchor->ns;
}

bool markpatch_trace_nap(const struct trace_clock *clock, uint64_t until_ns)
{
    enum { WAIT_PRIVATE = 128 };
    struct system_time nap = {0, WINDOW_NS};
    uint32_t word = 0;

    if (markpatch_trace_monotonic_ns(clock) >= until_ns)
        return false;
    SYSTEM_CALL(FUTEX, &word, WAIT_PRIVATE, 0, &nap);
    return true;
}
