/* Replaces hosted.h under MARK_FREESTANDING. Internal.
 *
 * The function and the COMDAT group have different names from the hosted ones, so that a linker never substitutes
 * them for those of a hosted object.
 */
#ifndef MARKPATCH_FREESTANDING_H
#define MARKPATCH_FREESTANDING_H

#define MARK__FIRE __markpatch1_fire_bare
#define MARK__BUILD_FLAGS MARKPATCH_NO_PRINT
#define MARK__MODULE "__markpatch1_bare_module"
#define MARK__MODULE_PARTS ""

MARK__FUNCTION void __markpatch1_fire_bare(struct markpatch_marker *, const char *, ...);
extern int __markpatch1_phase;

/* A freestanding module has no destructor to report its unloading, so it starts as finished and the runtime ignores
 * it. If a hosted object is linked in too, that object's constructor changes the phase. */
MARK__SHARED int __markpatch1_phase = MARKPATCH_FINISHED;

/* Hands a hit to a trace, if there is one. */
void __markpatch1_fire_bare(struct markpatch_marker *mark__marker, const char *mark__format, ...)
{
    /* Pairs with the release store of hook, which follows hook_data. */
    markpatch_hook *hook = __atomic_load_n(&mark__marker->hook, __ATOMIC_ACQUIRE);
    __builtin_va_list args;

    if (hook) {
        __builtin_va_start(args, mark__format);
        hook(mark__marker, mark__format, args);
        __builtin_va_end(args);
    }
}

#endif
