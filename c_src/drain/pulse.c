/* Keeps the pulse by which a waiting thread of a traced process knows that the tool still runs.
 *
 * A loop in Python would need the interpreter's lock, which one long call of another thread can hold for seconds on a
 * slow or busy machine. The process would then go on untraced.
 */
#include <poll.h>

#include "drain.h"

/* Changes the pulse at each interval, until a descriptor can be read. The pulse is never 0. */
DRAIN_PUBLIC void drain_keep_pulse(uint32_t *pulse, int closing, int milliseconds)
{
    struct pollfd wait = {.fd = closing, .events = POLLIN};

    while (poll(&wait, 1, milliseconds) <= 0)
        __atomic_store_n(pulse, __atomic_load_n(pulse, __ATOMIC_RELAXED) % 0x80000000u + 1, __ATOMIC_RELAXED);
}
