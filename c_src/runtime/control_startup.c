/* What `markpatch run` asks for in the environment: markers to switch on, and libraries to load. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "control.h"
#include "grace.h"
#include "registry.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A copy of a variable's lines, each ended by a zero, with an empty one last. NULL if it is not set. */
static char *lines_of(const char *variable)
{
    const char *value = getenv(variable);
    char *lines = value ? calloc(strlen(value) + 2, 1) : NULL;

    for (size_t at = 0; lines && value[at]; at++)
        lines[at] = value[at] == '\n' ? '\0' : value[at];
    return lines;
}

/* Hooking switches the sites on, and the wish keeps them on when the hook leaves. */
static int switch_sites_on(const struct module *module, const struct entry *entry)
{
    static struct channel no_probes;
    int result = markpatch_hook_entry(module, entry, &no_probes);

    markpatch_unhook_entry(module, entry);
    markpatch_sync_threads();
    return result;
}

/* This runs under the registry's lock, and dprintf would call the program's allocator. */
static void report_failure(const char *name, int error)
{
    char line[512];
    int size = snprintf(line, sizeof line,
                        "markpatch: cannot switch on '%.200s': %.200s; where code cannot be written, use MARK_SLOTS\n",
                        name, strerror(error));

    if (write(STDERR_FILENO, line, (size_t)size) < 0)
        return; /* there is nowhere else to say it */
}

/* Leaves the marker as `enable --pid` would, so that `disable --pid` can undo it. */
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
        report_failure(name, -result);
}

void markpatch_control_startup(void)
{
    char *patterns = lines_of("MARKPATCH_ENABLE"), *paths = lines_of("MARKPATCH_LOAD");
    int required = getenv("MARKPATCH_LOAD_REQUIRED") != NULL, error;

    /* A library must load into the command itself, but may not suit every program that it starts. */
    unsetenv("MARKPATCH_LOAD_REQUIRED");
    if (patterns && (error = markpatch_watch(enable_if_wanted, patterns)) < 0) /* which keeps the patterns */
        dprintf(STDERR_FILENO, "markpatch: cannot switch markers on: %s\n", strerror(-error));
    for (const char *path = paths; path && *path; path += strlen(path) + 1) {
        struct control_reply reply = {0};

        markpatch_library_load(path, &reply);
        if (reply.status == CONTROL_DONE)
            continue;
        dprintf(STDERR_FILENO, "markpatch: %s: %s\n", program_invocation_name, reply.text);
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
