/* What the registry offers to the rest of the runtime. None of it is exported. */
#ifndef MARKPATCH_INTERNAL_H
#define MARKPATCH_INTERNAL_H

#include <markpatch/abi.h>
#include <markpatch/runtime.h>

#define MARKPATCH_HIDDEN __attribute__((visibility("hidden")))
#ifdef MARKPATCH_FOR_DLOPEN /* musl cannot open a library of the other model, and never allocates on first use */
#define MARKPATCH_PER_THREAD _Thread_local
#else
/* With glibc, other models may allocate on first use, which a signal handler must not. */
#define MARKPATCH_PER_THREAD _Thread_local __attribute__((tls_model("initial-exec")))
#endif

/* The callbacks below run under the registry's lock, so must not enter the dynamic loader. */

/* Detaches every attachment that matches and waits for the grace period. Returns how many, or -errno. */
MARKPATCH_HIDDEN int markpatch_detach_matching(int (*matches)(mark_probe *probe, void *data, void *context),
                                               void *context);

/* Calls `seen` for every marker loaded now, and for every later one before its module's own constructors
 * run. One name may be seen repeatedly. `seen` may call mark_attach. Returns 0 or -errno. */
MARKPATCH_HIDDEN int markpatch_watch(
    void (*seen)(const char *name, const char *format, struct markpatch_marker *marker, void *context), void *context);

/* Once this returns, `seen` is not running and is not called again. */
MARKPATCH_HIDDEN void markpatch_unwatch(void (*seen)(const char *, const char *, struct markpatch_marker *, void *),
                                        void *context);

#endif
