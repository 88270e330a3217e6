/* Defines what each marked executable or library has once: the empty probe, and the note that locates its marker
 * table. Internal.
 *
 * The definitions are weak and hidden rather than static, because a C inline function may not refer to a static one.
 */
#ifndef MARKPATCH_MODULE_H
#define MARKPATCH_MODULE_H

#ifdef __cplusplus
extern "C" {
#endif

#define MARK__SHARED __attribute__((__weak__, __used__, __visibility__("hidden")))
#define MARK__FUNCTION MARK__SHARED __attribute__((__noinline__, __no_instrument_function__))

MARK__FUNCTION void __mark_empty_function(const char *, ...);

void __mark_empty_function(const char *mark__format, ...)
{
    (void)mark__format;
}

MARK__FUNCTION void __markpatch1_miss(struct markpatch_marker *, ...);

/* Tells a trace to count a hit as dropped, by calling the hook with a null format. A runtime's hook does not
 * understand a null format, so this does nothing if a runtime has hooked the marker. */
void __markpatch1_miss(struct markpatch_marker *mark__marker, ...)
{
    /* Pairs with the release store of hook, which follows hook_data. */
    markpatch_hook *mark__hook = __atomic_load_n(&mark__marker->hook, __ATOMIC_ACQUIRE);
    __builtin_va_list mark__none;

    if (mark__hook && __atomic_load_n(&mark__marker->traces, __ATOMIC_RELAXED) &&
        !__atomic_load_n(&mark__marker->hook_data, __ATOMIC_RELAXED)) {
        __builtin_va_start(mark__none, mark__marker);
        mark__hook(mark__marker, MARKPATCH_NULL, mark__none);
        __builtin_va_end(mark__none);
    }
}

#ifdef MARK_FREESTANDING
#include "freestanding.h"
#else
#include "hosted.h"
#endif

#ifdef __cplusplus
}
#endif

#ifdef MARK__HELPERS
__asm__(MARK__HELPERS);
#endif

/* The note's offsets to the start and end of the marker table. No linker defines those symbols for a kernel module,
 * so there the range is empty and the tool finds the table by its section. */
#ifdef __KERNEL__
#define MARK__TABLE_BOUNDS ".long 4, 0\n"
#else
#define MARK__TABLE_BOUNDS                                                                        \
    ".hidden __start_markpatch1\n" /* one at a time: clang's LTO cannot parse a list */            \
    ".hidden __stop_markpatch1\n"                                                                 \
    ".long __start_markpatch1 - .\n"                                                              \
    ".long __stop_markpatch1 - .\n"
#endif

/* Opens a section in the module's one COMDAT group. The group has an empty piece of the marker table, which makes
 * the linker define the table's bounds even if there is no marker. */
#define MARK__MODULE_SECTION(name, flags, type) \
    ".pushsection " name ",\"" flags "GR\",%" type "," MARK__MODULE ",comdat\n"

__asm__(".ifndef " MARK__MODULE "\n"
        MARK__MODULE_SECTION("markpatch1", "a", "progbits")
        ".balign 4\n"
        ".popsection\n"
        MARK__MODULE_SECTION(".note.markpatch", "a", "note")
        ".balign 4\n"
        ".weak " MARK__MODULE "\n"
        ".hidden " MARK__MODULE "\n"
        MARK__MODULE ":\n"
        ".long 10, 16, " MARK__TEXT(MARKPATCH_NOTE_MODULE) "\n"
        ".asciz \"" MARKPATCH_NOTE_OWNER "\"\n"
        ".balign 4\n"
        ".long " MARK__TEXT(MARKPATCH_FORMAT) "\n"
        MARK__TABLE_BOUNDS
        ".long __markpatch1_phase - .\n"
        ".popsection\n"
        MARK__MODULE_PARTS
        ".endif\n");

#endif
