/* Finds a module's marker tables. markpatch/markers/bounds.py does the same.
 *
 * A note's offsets count from where it was linked, and tools such as patchelf move notes. So a note
 * is followed only if a table is where it points. If none is, the note's first address is searched for.
 */
#include <elf.h>

#include "registry.h"

MARKPATCH_UNCHECKED bool markpatch_is_text(const struct markpatch_loaded *loaded, const char *text)
{
    const struct markpatch_segment *segment = markpatch_segment_at(loaded, (uintptr_t)text, 1, PF_R);

    for (; segment && (uintptr_t)text - loaded->bias - segment->address < segment->size; text++)
        if (!*text)
            return true;
    return false;
}

MARKPATCH_UNCHECKED bool markpatch_is_record(const struct markpatch_loaded *loaded,
                                             const struct markpatch_record *record)
{
    const struct markpatch_marker *marker = MARKPATCH_FOLLOW(const struct markpatch_marker *, record->marker);

    if (record->kind < MARKPATCH_USE || record->kind > MARKPATCH_SEMAPHORE || record->reserved ||
        (uintptr_t)marker % sizeof(void *) || !markpatch_segment_at(loaded, (uintptr_t)marker, sizeof *marker, PF_W))
        return false;
    return marker->name && markpatch_is_text(loaded, MARKPATCH_FOLLOW(const char *, marker->name));
}

/* Fills in the table if there is one where the note would point from `origin`. */
static bool follow_from(const struct markpatch_loaded *loaded, uintptr_t origin, struct table *table)
{
    const struct markpatch_module *note = (const void *)table->note;
    uintptr_t shift = origin - table->note;
    uintptr_t start = MARKPATCH_FOLLOW(uintptr_t, note->records) + shift;
    uintptr_t phase = MARKPATCH_FOLLOW(uintptr_t, note->phase) + shift;
    const struct markpatch_segment *home =
        markpatch_segment_at(loaded, start, table->length * sizeof *table->records, PF_R);

    if (!home || (home->flags & (PF_W | PF_X)) == PF_W || start % 4 || phase % 4 ||
        !markpatch_segment_at(loaded, phase, sizeof(int), PF_W))
        return false;
    table->records = (const void *)start;
    table->phase = (int *)phase;
    return markpatch_is_record(loaded, &table->records[0]) &&
           markpatch_is_record(loaded, &table->records[table->length - 1]);
}

/* Fills in the table that a note stands for, searching for it if the note has been moved. Returns whether it is found.
 */
static bool follow(const struct markpatch_loaded *loaded, struct table *table)
{
    const struct markpatch_module *note = (const void *)table->note;
    uintptr_t lowest = markpatch_lowest_address(loaded), size;

    if (markpatch_note_size(table->note) < sizeof *note)
        return false;
    size = MARKPATCH_FOLLOW(uintptr_t, note->records_end) - MARKPATCH_FOLLOW(uintptr_t, note->records);
    if (!size || size % sizeof *table->records)
        return false;
    table->length = size / sizeof *table->records;
    if (follow_from(loaded, table->note, table))
        return true;
    for (uintptr_t tried = 0; tried < MARKPATCH_NOTE_REACH; tried += 4)
        if (follow_from(loaded, lowest + tried, table))
            return true;
    return false;
}

bool markpatch_next_table(const struct markpatch_loaded *loaded, struct table *table)
{
    while ((table->note = markpatch_next_note(loaded, MARKPATCH_NOTE_MODULE, table->note)))
        if (follow(loaded, table))
            return true;
    return false;
}
