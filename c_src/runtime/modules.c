/* Indexes the tables of the loaded modules.
 *
 * A module on the list stays mapped while the lock is held, because its destructor has to
 * take the lock to leave.
 */
#include <string.h>

#include "registry.h"

#define EACH_TABLE(loaded, table) for (struct table table = {0}; markpatch_next_table(loaded, &table);)

struct module *markpatch_modules;

static struct markpatch_marker *marker_of(const struct markpatch_record *record)
{
    return MARKPATCH_FOLLOW(struct markpatch_marker *, record->marker);
}

static bool comes_before(const struct markpatch_record *one, const struct markpatch_record *other)
{
    return marker_of(one) == marker_of(other) ? one < other : marker_of(one) < marker_of(other);
}

/* Sorts records by Shell's method, as qsort may call the program's allocator. */
static void sort_by_marker(const struct markpatch_record **records, size_t count)
{
    size_t gap = 1;

    while (gap < count / 3)
        gap = 3 * gap + 1;
    for (; gap; gap /= 3)
        for (size_t next = gap; next < count; next++) {
            const struct markpatch_record *record = records[next];
            size_t at = next;

            for (; at >= gap && comes_before(record, records[at - gap]); at -= gap)
                records[at] = records[at - gap];
            records[at] = record;
        }
}

/* Notes the format of one use of a marker, and whether it differs from the first. Returns false if memory is short. */
static bool note_format(const struct module *module, struct entry *entry, const struct markpatch_record *use)
{
    const char *spelling = MARKPATCH_FOLLOW(const char *, use->target);
    char *format;

    if (!markpatch_is_text(&module->loaded, spelling))
        return true;
    if (!(format = markpatch_literal_value(spelling)))
        return false;
    if (entry->format) {
        entry->formats_differ |= strcmp(entry->format, format) != 0;
        markpatch_release(format);
    } else {
        entry->format = format;
    }
    return true;
}

/* Makes an entry for each marker, with its records. Returns false if memory is short. */
static bool group_records(struct module *module, size_t count)
{
    struct entry *entry = NULL;
    size_t kept = 0;

    sort_by_marker(module->records, count);
    for (size_t index = 0; index < count; index++) {
        const struct markpatch_record *record = module->records[index];

        if (kept && record == module->records[kept - 1]) /* two notes for one table */
            continue;
        if (!entry || entry->marker != marker_of(record)) {
            entry = &module->entries[module->entry_count++];
            entry->marker = marker_of(record);
            entry->name = MARKPATCH_FOLLOW(const char *, entry->marker->name);
            entry->records = &module->records[kept];
        }
        module->records[kept++] = record;
        entry->record_count++;
        if (record->kind == MARKPATCH_USE && !note_format(module, entry, record))
            return false;
    }
    return true;
}

/* Collects the records of all a module's tables. Returns false if memory is short. */
static bool index_tables(struct module *module)
{
    const struct markpatch_loaded *loaded = &module->loaded;
    size_t capacity = 1, count = 0;

    EACH_TABLE(loaded, table)
        capacity += table.length;
    module->records = markpatch_allocate(capacity * sizeof *module->records);
    module->entries = markpatch_allocate(capacity * sizeof *module->entries);
    if (!module->records || !module->entries)
        return false;
    EACH_TABLE(loaded, table)
        for (size_t index = 0; index < table.length; index++) {
            if (table.records[index].flags & MARKPATCH_OF_FLAG)
                module->has_flags = true;
            else if (markpatch_is_record(loaded, &table.records[index]))
                module->records[count++] = &table.records[index];
        }
    return group_records(module, count);
}

static void free_module(struct module *module)
{
    for (size_t index = 0; index < module->entry_count; index++)
        markpatch_release(module->entries[index].format);
    markpatch_release(module->entries);
    markpatch_release(module->records);
    markpatch_release(module);
}

/* Returns whether a module has markers, and has not yet run its destructor. */
static bool is_live(const struct markpatch_loaded *loaded)
{
    bool marked = false;

    EACH_TABLE(loaded, table) {
        /* Pairs with the store in __markpatch1_announce. */
        if (__atomic_load_n(table.phase, __ATOMIC_SEQ_CST) == MARKPATCH_FINISHED)
            return false;
        marked = true;
    }
    return marked;
}

const struct module *markpatch_update_module(const struct markpatch_loaded *loaded)
{
    struct module **at = &markpatch_modules, *module;
    bool live = is_live(loaded);

    while ((module = *at) && module->loaded.segments != loaded->segments)
        at = &module->next;
    if (module && !live) {
        *at = module->next;
        free_module(module);
    } else if (!module && live && (module = markpatch_allocate(sizeof *module))) {
        module->loaded = *loaded;
        if (index_tables(module)) {
            *at = module;
            return module;
        }
        free_module(module);
    }
    return NULL;
}
