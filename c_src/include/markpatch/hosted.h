/* The parts of a module that need a C library: the built-in probe, and the constructor and destructor that report
 * the module to the runtime. Internal.
 *
 * A linker takes a weak definition from the first object that has it, and that object may come from an older
 * release. So a function whose behaviour changes must get a new name.
 */
#ifndef MARKPATCH_HOSTED_H
#define MARKPATCH_HOSTED_H

#include "duties.h"
#include "print.h"

#define MARK__FIRE __markpatch1_dispatch
#define MARK__BUILD_FLAGS MARKPATCH_CAREFUL_PRINT
#define MARK__MODULE "__markpatch1_module"

/* Registers the constructor and the destructor. Priority 100 runs them before the program's own constructors, and
 * after its destructors. */
#define MARK__MODULE_PARTS                                                    \
    MARK__MODULE_SECTION(".init_array.00100", "aw", "init_array")             \
    ".balign " MARK__POINTER_SIZE "\n" MARK__POINTER "__markpatch1_start\n"   \
    ".popsection\n"                                                           \
    MARK__MODULE_SECTION(".fini_array.00100", "aw", "fini_array")             \
    ".balign " MARK__POINTER_SIZE "\n" MARK__POINTER "__markpatch1_finish\n"  \
    ".popsection\n"

/* Has the built-in probe note which file standard error is, as a constructor. This has its own COMDAT group, because
 * the module's group may come from an object of an older release. */
__asm__(".ifndef __markpatch1_stderr_start\n"
        ".pushsection .init_array.00100,\"awGR\",%init_array,__markpatch1_stderr_start,comdat\n"
        ".weak __markpatch1_stderr_start\n.hidden __markpatch1_stderr_start\n.balign " MARK__POINTER_SIZE "\n"
        "__markpatch1_stderr_start: " MARK__POINTER "__markpatch1_remember_stderr\n.popsection\n.endif\n");

MARK__FUNCTION void __markpatch1_dispatch(struct markpatch_marker *, const char *, ...);
MARK__FUNCTION MARKPATCH_UNCHECKED int __markpatch1_find_runtime(struct markpatch_loaded *, __SIZE_TYPE__, void *);
MARK__FUNCTION void __markpatch1_announce(int);
MARK__FUNCTION void __markpatch1_start(void);
MARK__FUNCTION void __markpatch1_finish(void);
extern int __markpatch1_phase;

MARK__SHARED int __markpatch1_phase = MARKPATCH_MAPPED;

/* Passes a hit to the built-in probe if the tool wants that, and to the hook if there is one. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
#pragma GCC diagnostic ignored "-Wmissing-format-attribute"
void __markpatch1_dispatch(struct markpatch_marker *mark__marker, const char *mark__format, ...)
{
    markpatch_hook *hook = markpatch_hook_of(mark__marker);
    __builtin_va_list args;

    if (markpatch_wants_print(mark__marker, __atomic_load_n(&mark__marker->call, __ATOMIC_RELAXED))) {
        __builtin_va_start(args, mark__format);
        __markpatch1_print_line(MARKPATCH_FOLLOW(const char *, mark__marker->name), mark__format, args);
        __builtin_va_end(args);
    }
    if (hook) {
        __builtin_va_start(args, mark__format);
        hook(mark__marker, mark__format, args);
        __builtin_va_end(args);
    }
}
#pragma GCC diagnostic pop

#include "announce.h"

#endif
