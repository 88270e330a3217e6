/* Does what `markpatch run` asks for in the environment: switches markers and flags on, and loads probe libraries. */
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

#define MARK__SHARED static
#define MARK__FUNCTION static
#include <markpatch/arch.h>
#include <markpatch/print.h>

/* How many of this thread's hits have passed request_print, and have yet to reach print_if_requested. */
static MARKPATCH_PER_THREAD volatile unsigned requested_prints;

/* Writes a message as the built-in probe writes its lines: a library may be opened long after descriptor 2 has become
 * one of the program's data files. This can run under the registry's lock, so it must not call the allocator. */
static __attribute__((format(printf, 1, 2))) void report(const char *format, ...)
{
    char line[1024];
    unsigned type = markpatch_stderr_type(&__markpatch1_stderr);
    va_list args;
    size_t size;

    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    size = strlen(line);
    line[size++] = '\n';
    if (type)
        __markpatch1_write(&__markpatch1_stderr, type, line, size, 0);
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

static void request_print(const char *format, ...)
{
    (void)format;
    requested_prints++;
}

static __attribute__((format(printf, 3, 0))) void print_if_requested(void *unused, const char *name, const char *format,
                                                                     va_list args)
{
    (void)unused;
    if (!requested_prints)
        return;
    requested_prints--;
    __markpatch1_print_line(name, format, args);
}

/* Returns whether a marker would print with an earlier release's built-in probe, which writes to any descriptor 2. */
static bool prints_unchecked(const struct entry *entry)
{
    if (entry->marker->call != entry->marker->idle)
        return false;
    for (size_t index = 0; index < entry->record_count; index++) {
        const struct markpatch_record *record = entry->records[index];

        if (record->kind != MARKPATCH_USE && record->kind != MARKPATCH_SEMAPHORE &&
            !(record->flags & (MARKPATCH_CAREFUL_PRINT | MARKPATCH_NO_PRINT | MARKPATCH_WAS_USDT)))
            return true;
    }
    return false;
}

/* Has a marker print with the runtime's copy of the built-in probe. A marker that has a probe to call does not print
 * by itself, and `disable --pid` takes that probe away. Only an attached probe is told the marker's name. */
static int print_for(const struct entry *entry)
{
    int result;

    __atomic_store_n(&entry->marker->call, request_print, __ATOMIC_RELAXED); /* published by the store of hook */
    result = markpatch_attach(entry->name, NULL, print_if_requested, NULL);
    return result == -EEXIST ? 0 : result;
}

static int enable(const struct module *module, const struct entry *entry)
{
    int result = prints_unchecked(entry) ? print_for(entry) : 0;

    __atomic_store_n(&entry->marker->wish, MARKPATCH_WISH_ON, __ATOMIC_RELAXED); /* published by the store of hook */
    if (result < 0 || __atomic_load_n(&entry->marker->hook, __ATOMIC_RELAXED)) /* a probe has the sites on already */
        return result;
    return switch_sites_on(module, entry);
}

/* Enables a marker that matches the patterns. It is left as by `enable --pid`, so `disable --pid` can undo that. */
static void enable_if_wanted(const char *name, const char *format, struct markpatch_marker *marker, void *patterns)
{
    int result = 0;

    (void)format;
    if (!markpatch_matches_any(patterns, name))
        return;
    for (const struct module *module = markpatch_modules; module; module = module->next)
        for (size_t index = 0; index < module->entry_count; index++)
            if (module->entries[index].marker == marker)
                result = enable(module, &module->entries[index]);
    if (result < 0)
        report("markpatch: cannot switch on '%.200s': %s; where code cannot be written, use MARK_SLOTS", name,
               strerror(-result));
}

static void report_flag(const char *name, int error)
{
    report("markpatch: cannot switch the flag '%.200s': %s; where code cannot be written, use MARK_SLOTS", name,
           strerror(error));
}

void markpatch_control_startup(void)
{
    char *patterns = lines_of("MARKPATCH_ENABLE"), *paths = lines_of("MARKPATCH_LOAD");
    int required = getenv("MARKPATCH_LOAD_REQUIRED") != NULL, error;

    __markpatch1_remember_stderr();
    markpatch_switch_requested_flags(report_flag);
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
