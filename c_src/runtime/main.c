/* Starts the runtime as it is loaded. Every other file is below this one, and calls only downward. */
#include "control.h"
#include "registry.h"

static __attribute__((constructor(101))) void construct(void)
{
    if (markpatch_start() != 0)
        return;
    markpatch_call_after_fork(markpatch_control_forked);
    markpatch_control_start();
}
