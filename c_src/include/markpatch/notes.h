/* Finds markpatch's ELF notes in the loaded modules. Internal.
 *
 * This avoids <link.h>, which hides dl_iterate_phdr unless _GNU_SOURCE comes before every
 * include. markpatch.h must not make that choice for the program.
 */
#ifndef MARKPATCH_NOTES_H
#define MARKPATCH_NOTES_H

#include "abi.h"

struct markpatch_segment { /* ElfW(Phdr) */
    unsigned type;
#if __SIZEOF_POINTER__ == 8
    unsigned flags;
    __UINTPTR_TYPE__ offset, address, physical, file_size, size, align;
#else
    __UINTPTR_TYPE__ offset, address, physical, file_size, size;
    unsigned flags;
    __UINTPTR_TYPE__ align;
#endif
};

struct markpatch_loaded { /* the start of struct dl_phdr_info */
    __UINTPTR_TYPE__ bias;
    const char *path;
    const struct markpatch_segment *segments;
    unsigned short segment_count;
};

struct markpatch_note { /* ElfW(Nhdr) and our owner's name, padded */
    unsigned owner_size, size, type;
    char owner[12];
};

typedef int markpatch_visitor(struct markpatch_loaded *, __SIZE_TYPE__, void *);
typedef int markpatch_iterator(markpatch_visitor *, void *);
extern int markpatch_each_loaded(markpatch_visitor *, void *) __asm__("dl_iterate_phdr");

/* Turns sanitizers off for a function that searches a module's data, since it reads the gaps between variables. */
#define MARKPATCH_UNCHECKED __attribute__((__no_sanitize_address__, __no_sanitize_thread__))
#define MARKPATCH_INLINE static __inline__ __attribute__((__always_inline__, __no_instrument_function__))

enum { MARKPATCH_PT_LOAD = 1, MARKPATCH_PT_NOTE = 4, MARKPATCH_PF_X = 1, MARKPATCH_PF_W = 2, MARKPATCH_PF_R = 4 };

/* Returns the loaded segment that holds all these bytes and has at least these permissions, or null. */
MARKPATCH_INLINE const struct markpatch_segment *
markpatch_segment_at(const struct markpatch_loaded *module, __UINTPTR_TYPE__ address, __SIZE_TYPE__ size,
                     unsigned flags)
{
    unsigned index;

    for (index = 0; index < module->segment_count; index++) {
        const struct markpatch_segment *segment = &module->segments[index];
        __UINTPTR_TYPE__ offset = address - module->bias - segment->address;

        if (segment->type == MARKPATCH_PT_LOAD && (segment->flags & flags) == flags && offset < segment->size &&
            size <= segment->size - offset)
            return segment;
    }
    return MARKPATCH_NULL;
}

/* Returns the module's lowest address, where the search for a moved note's original address starts. */
MARKPATCH_INLINE __UINTPTR_TYPE__ markpatch_lowest_address(const struct markpatch_loaded *module)
{
    unsigned index;

    for (index = 0; index < module->segment_count; index++)
        if (module->segments[index].type == MARKPATCH_PT_LOAD)
            return (module->bias + module->segments[index].address) & ~MARKPATCH_WIDEN(3);
    return 0;
}

/* Returns the size of a note's contents, given their address. */
MARKPATCH_INLINE unsigned markpatch_note_size(__UINTPTR_TYPE__ contents)
{
    return MARKPATCH_CAST(const struct markpatch_note *, contents - sizeof(struct markpatch_note))->size;
}

/* Considers the note at `at`. Returns the address of its contents if it is markpatch's note of this type, ends by
 * `end`, and lies after `after` and before `best`. Otherwise returns `best`. */
MARKPATCH_INLINE __UINTPTR_TYPE__ markpatch_better_note(__UINTPTR_TYPE__ at, __UINTPTR_TYPE__ end, unsigned type,
                                                        __UINTPTR_TYPE__ after, __UINTPTR_TYPE__ best)
{
    const struct markpatch_note *note = MARKPATCH_CAST(const struct markpatch_note *, at);
    __UINTPTR_TYPE__ contents = at + sizeof *note;

    if (at % 4 == 0 && note->type == type && note->owner_size == sizeof MARKPATCH_NOTE_OWNER &&
        note->size <= end - contents &&
        __builtin_memcmp(note->owner, MARKPATCH_NOTE_OWNER, sizeof MARKPATCH_NOTE_OWNER) == 0 &&
        *MARKPATCH_CAST(const unsigned *, contents) == MARKPATCH_FORMAT && contents > after &&
        (!best || contents < best))
        return contents;
    return best;
}

/* Returns the address of the contents of the module's next note of this type, or 0. Start with after = 0. It
 * searches the PT_NOTE segments, and the list of notes in a segment that the tool added. */
MARKPATCH_INLINE __UINTPTR_TYPE__ markpatch_next_note(const struct markpatch_loaded *module, unsigned type,
                                                      __UINTPTR_TYPE__ after)
{
    __UINTPTR_TYPE__ best = 0;
    unsigned index;

    for (index = 0; index < module->segment_count; index++) {
        const struct markpatch_segment *segment = &module->segments[index];
        __UINTPTR_TYPE__ at = module->bias + segment->address, end = at + segment->size;

        if (segment->type == MARKPATCH_PT_LOAD && segment->flags == (MARKPATCH_PF_R | MARKPATCH_PF_X) &&
            segment->offset && segment->size >= sizeof(struct markpatch_added)) {
            const struct markpatch_added *added = MARKPATCH_CAST(const struct markpatch_added *, at);
            __UINTPTR_TYPE__ link, limit = segment->size - sizeof(struct markpatch_note) - 2 * sizeof(unsigned) + 1;

            if (__builtin_memcmp(added->magic, MARKPATCH_ADDED_MAGIC, sizeof added->magic) != 0 ||
                added->format != MARKPATCH_ADDED_FORMAT)
                continue;
            for (link = added->last_note; link && link < limit; link = *MARKPATCH_CAST(const unsigned *, at + link)) {
                best = markpatch_better_note(at + link + sizeof(unsigned), end, type, after, best);
                limit = link;
            }
        }
        if (segment->type != MARKPATCH_PT_NOTE || !markpatch_segment_at(module, at, segment->size, MARKPATCH_PF_R))
            continue;
        while (at < end && end - at >= sizeof(struct markpatch_note) + sizeof(unsigned)) {
            const struct markpatch_note *note = MARKPATCH_CAST(const struct markpatch_note *, at);

            if (note->owner_size > end - at || note->size > end - at)
                break;
            best = markpatch_better_note(at, end, type, after, best);
            at += 12 + ((note->owner_size + 3) & ~3u) + ((note->size + 3) & ~3u);
        }
    }
    return best;
}

/* Returns whether `at` can be the runtime's listener pointer: aligned, writable, and with the signature if it has
 * one. */
MARKPATCH_INLINE MARKPATCH_UNCHECKED int markpatch_is_listener(const struct markpatch_loaded *module,
                                                               __UINTPTR_TYPE__ at, int is_signed)
{
    const struct markpatch_signed_listener *place = MARKPATCH_CAST(const struct markpatch_signed_listener *, at);

    if (at % sizeof(void *) ||
        !markpatch_segment_at(module, at, is_signed ? sizeof *place : sizeof(void *), MARKPATCH_PF_W))
        return 0;
    return !is_signed ||
           (place->signature[0] == MARKPATCH_SIGNATURE_LOW && place->signature[1] == MARKPATCH_SIGNATURE_HIGH);
}

/* Returns where the module's copy of the runtime keeps its listener, or null. The caller must be
 * MARKPATCH_UNCHECKED.
 *
 * A note's offsets count from where it was linked, but patchelf moves notes to a writable segment. If the listener
 * has a signature, this searches for it. If it has none, this trusts the note only if the note has not moved.
 */
MARKPATCH_INLINE MARKPATCH_UNCHECKED markpatch_listener **markpatch_find_listener(const struct markpatch_loaded *module)
{
    __UINTPTR_TYPE__ contents = markpatch_next_note(module, MARKPATCH_NOTE_RUNTIME, 0), at, tried;
    const struct markpatch_runtime *note = MARKPATCH_CAST(const struct markpatch_runtime *, contents);
    int is_signed;

    if (!contents || markpatch_note_size(contents) < __builtin_offsetof(struct markpatch_runtime, is_signed))
        return MARKPATCH_NULL;
    is_signed = markpatch_note_size(contents) >= sizeof *note && note->is_signed;
    if (!is_signed && markpatch_segment_at(module, contents, 1, MARKPATCH_PF_W))
        return MARKPATCH_NULL;
    at = MARKPATCH_CAST(__UINTPTR_TYPE__, &note->listener) + MARKPATCH_WIDEN(note->listener);
    if (markpatch_is_listener(module, at, is_signed))
        return MARKPATCH_CAST(markpatch_listener **, at);
    at += markpatch_lowest_address(module) - contents;
    for (tried = 0; is_signed && tried < MARKPATCH_NOTE_REACH; tried += 4)
        if (markpatch_is_listener(module, at + tried, is_signed))
            return MARKPATCH_CAST(markpatch_listener **, at + tried);
    return MARKPATCH_NULL;
}

#endif
