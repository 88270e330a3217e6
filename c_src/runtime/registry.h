/* The registry holds the loaded markers and the attached probes. All of it is guarded by markpatch_lock.
 *
 * The dynamic loader's locks come before that one, and no grace period is awaited under it.
 */
#ifndef MARKPATCH_REGISTRY_H
#define MARKPATCH_REGISTRY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <markpatch/duties.h>

#include "internal.h"

/* One probe in one probe list. Hits read `next`, `probe` and `data` with no lock. */
struct link {
    struct link *next;
    mark_probe *probe;
    void *data;
    struct probe_list *list;
    struct link *sibling; /* the same attachment's next link */
};

/* The probes of the markers with one name and format. A marker's hook_data points to this. It is never freed, because a
 * finished module keeps the pointer and can still be hit while the process exits. */
struct probe_list {
    markpatch_hook *hook; /* the runtime's hook, for a trace that has replaced that in the marker */
    struct link *first;
    char *name;
    char *format; /* null if the marker has no single format */
    struct probe_list *next;
};

/* One struct markpatch_marker of a loaded module. */
struct entry {
    struct markpatch_marker *marker;
    const char *name;
    char *format; /* of its first use */
    bool formats_differ;
    const struct markpatch_record **records;
    size_t record_count;
};

/* A marker table, checked against its module's segments. */
struct table {
    uintptr_t note; /* the contents of the note that led to it */
    const struct markpatch_record *records;
    size_t length;
    int *phase;
};

/* A loaded executable or library that has markers. */
struct module {
    struct module *next;
    struct markpatch_loaded loaded;
    const struct markpatch_record **records; /* grouped by marker */
    struct entry *entries;
    size_t entry_count;
    bool has_flags; /* they have no entries, so that no probe or trace can switch them */
};

#pragma GCC visibility push(hidden)

/* start.c. Starts the registry if it has not started yet, and returns 0 or -errno. */
int markpatch_start(void);
/* Names the one function to call in a forked child, as soon as the registry can be used there. */
void markpatch_call_after_fork(void (*handler)(void));

/* The listener that modules call, and what it can be until the registry starts. */
extern struct markpatch_signed_listener markpatch_own_listener;
void markpatch_on_early_phase(int *phase, markpatch_listener *early);

/* flags.c */
typedef void flag_reporter(const char *name, int error);
/* Switches on the flags that `markpatch run` has named, in the modules that the program starts with. `reporter`, unless
 * it is null, is told of failures from now on. The caller does not hold the lock, and the registry need not have started. */
void markpatch_switch_requested_flags(flag_reporter *reporter);
/* Switches the flags of a module whose constructors are about to run. */
void markpatch_switch_new_flags(const struct module *added);

/* lock.c. The lock is recursive. */
void markpatch_lock(void);
void markpatch_unlock(void);
bool markpatch_holds_lock(void);

/* memory.c. New memory is zeroed. Null is returned if there is none. */
void *markpatch_allocate(size_t size);
char *markpatch_copy_text(const char *text);
void markpatch_release(void *memory);

/* glob.c. `patterns` each end with a zero, and an empty one comes last. */
bool markpatch_matches_any(const char *patterns, const char *name);

/* modules.c */
extern struct module *markpatch_modules;
/* Adds or forgets a relocated module, as its phase says, and returns it if it was added. The caller
 * holds the lock and keeps the module mapped. */
const struct module *markpatch_update_module(const struct markpatch_loaded *loaded);

/* tables.c */
/* Returns whether a whole string lies in the module at this address. */
bool markpatch_is_text(const struct markpatch_loaded *loaded, const char *text);
/* Returns whether the record's marker, and that marker's name, can be read. */
bool markpatch_is_record(const struct markpatch_loaded *loaded, const struct markpatch_record *record);
/* Steps to a module's next table, starting from a zeroed one. Returns false when there are no more. */
bool markpatch_next_table(const struct markpatch_loaded *loaded, struct table *table);

/* attachments.c. The first two are mark_attach and mark_detach, for a registry that has started. */
int markpatch_attach(const char *name, const char *format, mark_probe *probe, void *data);
int markpatch_detach(const char *name, mark_probe *probe, void *data);
/* Gives a module that has just been loaded the probes that were attached to its markers' names before. */
void markpatch_attach_waiting(const struct module *module);

/* watch.c */
void markpatch_tell_watchers(const struct module *module);

/* hooks.c */
int markpatch_hook_entry(const struct module *module, const struct entry *entry, struct probe_list *list);
void markpatch_unhook_entry(const struct module *module, const struct entry *entry);

/* sites.c. Both return -errno on failure. */
enum site_state { SITE_NONE, SITE_OFF, SITE_CALL, SITE_INLINE };
int markpatch_read_site(const struct markpatch_loaded *loaded, const struct markpatch_record *record);
int markpatch_write_site(const struct markpatch_loaded *loaded, const struct markpatch_record *record,
                         enum site_state from, enum site_state to);

/* code.c */
int markpatch_write_code(const struct markpatch_loaded *loaded, uintptr_t address, size_t size, uint32_t old,
                         uint32_t new);

/* hit.c */
markpatch_hook markpatch_hit;

/* spelling.c. Returns the value of adjacent string literals, in memory from markpatch_allocate. */
char *markpatch_literal_value(const char *spelling);

#pragma GCC visibility pop

#endif
