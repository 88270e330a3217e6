/* Does what `markpatch run` asks for in the environment: switches markers on, and loads probe libraries. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "control.h"
#include "grace.h"
#include "registry.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static long system_call(long number, long a, long b, long c, long d, long e)
{
    long result = syscall(number, a, b, c, d, e);

    return result < 0 ? -errno : result;
}

#define MARK__SYSTEM(number, a, b, c, d, e) system_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e))
#include <markpatch/arch.h>
#include <markpatch/stderr.h>

static struct markpatch_stderr standard_error;

/* Writes a message as the built-in probe writes its lines: a library may be opened long after descriptor 2 has become
 * one of the program's data files. This can run under the registry's lock, so it must not call the allocator. */
static __attribute__((format(printf, 1, 2))) void report(const char *format, ...)
{
    char line[1024];
    unsigned type = markpatch_stderr_type(&standard_error);
    va_list args;
    size_t size;

    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    size = strlen(line);
    line[size++] = '\n';
    if (type)
        markpatch_write_all(&standard_error, type, line, size, 0);
}

/* Returns a copy of a variable's lines, each ended by a zero, with an empty one last. Returns null if it is not set. */
static char *lines_of(const char *variable)
{
    const char *value = getenv(variable);
    char *lines = value ? calloc(strlen(value) + 2, 1) : NULL;

    for (size_t at = 0; lines && value[at]; at++)
        lines[at] = value[at] == '\n' ? '\0' : value[at];
    return lines;
}

/* Switches a marker's sites on by hooking it for a moment. Its `wish` field keeps them on once the hook has left. */
static int switch_sites_on(const struct module *module, const struct entry *entry)
{
    static struct probe_list no_probes;
    int result = markpatch_hook_entry(module, entry, &no_probes);

    markpatch_unhook_entry(module, entry);
    markpatch_sync_threads();
    return result;
}

/* Enables a marker that matches the patterns. It is left as by `enable --pid`, so `disable --pid` can undo that. */
static void enable_if_wanted(const char *name, const char *format, struct markpatch_marker *marker, void *patterns)
{
    int result = 0;

    (void)format;
    if (!markpatch_matches_any(patterns, name))
        return;
    __atomic_store_n(&marker->wish, MARKPATCH_WISH_ON, __ATOMIC_RELAXED); /* published by the store of hook */
    if (__atomic_load_n(&marker->hook, __ATOMIC_RELAXED)) /* a probe has the sites on already */
        return;
    for (const struct module *module = markpatch_modules; module; module = module->next)
        for (size_t index = 0; index < module->entry_count; index++)
            if (module->entries[index].marker == marker)
                result = switch_sites_on(module, &module->entries[index]);
    if (result < 0)
        report("markpatch: cannot switch on '%.200s': %s; where code cannot be written, use MARK_SLOTS", name,
               strerror(-result));
}

void markpatch_control_startup(void)
{
    char *patterns = lines_of("MARKPATCH_ENABLE"), *paths = lines_of("MARKPATCH_LOAD");
    int required = getenv("MARKPATCH_LOAD_REQUIRED") != NULL, error;

    markpatch_remember_stderr(&standard_error);
    /* A library must load into the command itself, but may not suit every program that it starts. */
    unsetenv("MARKPATCH_LOAD_REQUIRED");
    if (patterns && (error = markpatch_watch(enable_if_wanted, patterns)) < 0) /* which keeps the patterns */
        report("markpatch: cannot switch markers on: %s", strerror(-error));
    for (const char *path = paths; path && *path; path += strlen(path) + 1) {
        struct control_reply reply = {0};

        markpatch_library_load(path, &reply);
        if (reply.status == CONTROL_DONE)
            continue;
        report("markpatch: %s: %s", program_invocation_name, reply.text);
        if (required)
            _exit(2);
    }
    free(paths);
}

/* AddressSanitizer asks for this. It refuses to start after another library, in case that one
 * replaces malloc; the runtime does not. A program's own definition takes precedence. */
__attribute__((weak, visibility("default"), no_sanitize("address"))) const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
