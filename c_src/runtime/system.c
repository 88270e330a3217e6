/* Makes system calls for the recorder, which expects minus an errno and must not change the program's. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <unistd.h>

#include "../shared/machine.h"

long markpatch_system_call(long number, long a, long b, long c, long d, long e)
{
    int saved = errno;
    long result = syscall(number, a, b, c, d, e, 0L);

    if (result == -1)
        result = -errno;
    errno = saved;
    return result;
}
