/* Gives a forked child its own control thread, once the program's fork handlers have all run.
 *
 * glibc's pthread_create calls the program's allocator, which stays locked in a child until its own
 * handler has run. Handlers run there in the order of their registration. So ours is registered
 * again after each of the program's, and only the last of those does the work.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <pthread.h>

#include "control.h"
#include "internal.h"

typedef void handler(void);
typedef int registrar(handler *prepare, handler *parent, handler *child, void *module);

static MARKPATCH_PER_THREAD unsigned handlers_left;
/* Volatile, because ThreadSanitizer instruments an atomic access even where it is told not to. */
static volatile int following;
static registrar *volatile next_registrar;
static handler *restart_in_child;

static void before_fork(void)
{
    handlers_left++;
}

static void in_parent(void)
{
    handlers_left--;
}

static void in_child(void)
{
    if (--handlers_left == 0)
        restart_in_child();
}

void markpatch_control_follow_forks(handler *restart)
{
    restart_in_child = restart;
    if (pthread_atfork(before_fork, in_parent, in_child) == 0)
        following = 1;
}

/* Stands in front of the function that glibc's pthread_atfork calls. In a static program, glibc's own takes its place.
 * A sanitizer calls this before it can check anything. */
#if __has_attribute(disable_sanitizer_instrumentation)
__attribute__((disable_sanitizer_instrumentation))
#endif
__attribute__((weak, visibility("default"), no_sanitize("address", "thread"))) int
__register_atfork(handler *prepare, handler *parent, handler *child, void *module)
{
    registrar *next = next_registrar;
    int error;

    /* Under musl only the runtime's own calls come here, and pthread_atfork ignores the last argument. */
    if (!next && !(next = (registrar *)dlsym(RTLD_NEXT, "__register_atfork")))
        next = (registrar *)dlsym(RTLD_NEXT, "pthread_atfork");
    if (!next)
        return 0; /* a static program that has no fork */
    next_registrar = next;
    error = next(prepare, parent, child, module);
    if (!error && child && following)
        next(before_fork, in_parent, in_child, module); /* so these go when that module is closed */
    return error;
}
