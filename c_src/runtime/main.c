/* Starts the runtime as it is loaded. Every other file is below this one, and calls only downward.
 *
 * A file that `enable --load` has changed loads a runtime of its own, and `run` preloads another. Probe libraries are
 * bound to the one that the dynamic linker finds first, so only that one obeys the environment and serves the channel.
 */
#include "control.h"
#include "registry.h"

typedef void opener(void);

static void open_channel(void);

/* The tool calls this in a process that was started without the channel, when `load` or `unload` first asks.
 * It is weak so that the compiler leaves each use of the name for the dynamic linker to bind. */
__attribute__((weak, alias("open_channel"), visibility("default"))) void __mark_open_channel(void);

static opener *const volatile first_opener = __mark_open_channel;

static void open_channel(void)
{
    if (first_opener == open_channel)
        markpatch_control_open();
    else
        first_opener();
}

static __attribute__((constructor(101))) void construct(void)
{
    if (markpatch_start() != 0)
        return;
    markpatch_call_after_fork(markpatch_control_forked);
    if (first_opener == open_channel)
        markpatch_control_start();
}
