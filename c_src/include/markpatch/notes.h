/* Finds markpatch's ELF notes in the loaded modules. Internal.
 *
 * <link.h> is not used: it hides dl_iterate_phdr unless _GNU_SOURCE comes before every
 * include, and a header of ours must not decide that for the program.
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

extern int markpatch_each_loaded(int (*)(struct markpatch_loaded *, __SIZE_TYPE__, void *),
                                 void *) __asm__("dl_iterate_phdr");

/* The contents of the note at this address if it is wanted and comes before best; else best. */
static __inline__ __attribute__((__always_inline__, __no_instrument_function__)) __UINTPTR_TYPE__
markpatch_better_note(__UINTPTR_TYPE__ at, unsigned type, __UINTPTR_TYPE__ after, __UINTPTR_TYPE__ best)
{
    const struct markpatch_note *note = MARKPATCH_CAST(const struct markpatch_note *, at);
    __UINTPTR_TYPE__ contents = at + sizeof *note;

    if (note->type == type && note->owner_size == sizeof MARKPATCH_NOTE_OWNER &&
        __builtin_memcmp(note->owner, MARKPATCH_NOTE_OWNER, sizeof MARKPATCH_NOTE_OWNER) == 0 &&
        *MARKPATCH_CAST(const unsigned *, contents) == MARKPATCH_FORMAT && contents > after &&
        (!best || contents < best))
        return contents;
    return best;
}

/* The contents of the module's next note of this type and format, or 0. Start with after = 0. */
static __inline__ __attribute__((__always_inline__, __no_instrument_function__)) __UINTPTR_TYPE__
markpatch_next_note(const struct markpatch_loaded *module, unsigned type, __UINTPTR_TYPE__ after)
{
    __UINTPTR_TYPE__ best = 0;
    unsigned index;

    for (index = 0; index < module->segment_count; index++) {
        const struct markpatch_segment *segment = &module->segments[index];
        __UINTPTR_TYPE__ at = module->bias + segment->address, end = at + segment->size;

        if (segment->type == 1 /* PT_LOAD */ && segment->flags == 5 /* PF_R | PF_X */ && segment->offset &&
            segment->size >= sizeof(struct markpatch_added)) {
            const struct markpatch_added *added = MARKPATCH_CAST(const struct markpatch_added *, at);
            __UINTPTR_TYPE__ link, limit = segment->size - sizeof(struct markpatch_note) - 2 * sizeof(unsigned) + 1;

            if (__builtin_memcmp(added->magic, MARKPATCH_ADDED_MAGIC, sizeof added->magic) != 0 ||
                added->format != MARKPATCH_ADDED_FORMAT)
                continue;
            for (link = added->last_note; link && link < limit; link = *MARKPATCH_CAST(const unsigned *, at + link)) {
                best = markpatch_better_note(at + link + sizeof(unsigned), type, after, best);
                limit = link;
            }
        }
        if (segment->type != 4 /* PT_NOTE */)
            continue;
        while (at < end && end - at >= sizeof(struct markpatch_note) + sizeof(unsigned)) {
            const struct markpatch_note *note = MARKPATCH_CAST(const struct markpatch_note *, at);

            if (note->owner_size > end - at || note->size > end - at)
                break;
            best = markpatch_better_note(at, type, after, best);
            at += 12 + ((note->owner_size + 3) & ~3u) + ((note->size + 3) & ~3u);
        }
    }
    return best;
}

#endif
