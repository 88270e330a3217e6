/* Stands in front of the C library's functions with which a process can give up its user for good, so that it then
 * leaves its traces. It could otherwise read the events of the processes that are still privileged.
 *
 * libmarkpatch.a lacks this file, since in a static program these would replace the C library's own functions.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <errno.h>
#include <unistd.h>

#include "trace.h"

#define EXPORTED __attribute__((weak, visibility("default")))

static struct {
    int (*setuid)(uid_t);
    int (*setreuid)(uid_t, uid_t);
    int (*setresuid)(uid_t, uid_t, uid_t);
} next;

/* Returns the C library's function of a name, even if that library was loaded before this one. */
static void *next_function(const char *name)
{
    void *function = dlsym(RTLD_NEXT, name);

    if (function)
        return function;
    dlerror(); /* so that the program does not find our error */
    return dlsym(RTLD_DEFAULT, name);
}

/* Finds the functions that ours stand in front of. It does so early, as a signal handler may call one of those, but not
 * dlsym. Only an earlier constructor can get to them sooner. */
static __attribute__((constructor(101))) void find_next(void)
{
    if (next.setresuid)
        return;
    next.setuid = (int (*)(uid_t))next_function("setuid");
    next.setreuid = (int (*)(uid_t, uid_t))next_function("setreuid");
    next.setresuid = (int (*)(uid_t, uid_t, uid_t))next_function("setresuid");
}

/* Passes on a function's result and its errno. */
static int after_change(int result)
{
    int saved = errno;

    if (result == 0)
        markpatch_trace_user_changed();
    errno = saved;
    return result;
}

EXPORTED int setuid(uid_t user)
{
    find_next();
    return after_change(next.setuid(user));
}

EXPORTED int setreuid(uid_t real, uid_t effective)
{
    find_next();
    return after_change(next.setreuid(real, effective));
}

EXPORTED int setresuid(uid_t real, uid_t effective, uid_t saved)
{
    find_next();
    return after_change(next.setresuid(real, effective, saved));
}
