/* The loaded markers and the attached probes. All of it is guarded by markpatch_lock.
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

/* One probe on one channel. Hits read `next`, `probe` and `data` with no lock. */
struct link {
    struct link *next;
    mark_probe *probe;
    void *data;
    struct channel *channel;
    struct link *sibling; /* of the same attachment */
};

/* What hook_data points to: one for each name and format. Never freed, because a finished
 * module keeps the pointer and can still be hit while the process exits. */
struct channel {
    markpatch_hook *hook; /* for a trace that has taken its place in the marker */
    struct link *first;
    char *name;
    char *format; /* null if the marker has no single format */
    struct channel *next;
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

struct module {
    struct module *next;
    struct markpatch_loaded loaded;
    const struct markpatch_record **records; /* grouped by marker */
    struct entry *entries;
    size_t entry_count;
};

#pragma GCC visibility push(hidden)

/* start.c */
int markpatch_start(void);
/* Names the one function to call in a forked child, as soon as the registry can be used there. */
void markpatch_call_after_fork(void (*handler)(void));

/* lock.c. The lock is recursive. */
void markpatch_lock(void);
void markpatch_unlock(void);
bool markpatch_holds_lock(void);

/* memory.c. What it gives is zeroed, or null. */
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
/* Whether the module holds a whole string there. */
bool markpatch_is_text(const struct markpatch_loaded *loaded, const char *text);
/* Whether the record's marker, and that marker's name, can be read. */
bool markpatch_is_record(const struct markpatch_loaded *loaded, const struct markpatch_record *record);
/* Start with a zeroed table; false when there are no more. */
bool markpatch_next_table(const struct markpatch_loaded *loaded, struct table *table);

/* attachments.c. The first two are mark_attach and mark_detach, for a registry that has started. */
int markpatch_attach(const char *name, const char *format, mark_probe *probe, void *data);
int markpatch_detach(const char *name, mark_probe *probe, void *data);
void markpatch_attach_waiting(const struct module *module);

/* watch.c */
void markpatch_tell_watchers(const struct module *module);

/* hooks.c */
int markpatch_hook_entry(const struct module *module, const struct entry *entry, struct channel *channel);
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

/* spelling.c. The result is allocated. */
char *markpatch_literal_value(const char *spelling);

#pragma GCC visibility pop

#endif
