/* What a module has in place of hosted.h under MARK_FREESTANDING. Internal.
 *
 * Its function and its group have names of their own, so that a linker never takes them for another
 * object's hosted ones.
 */
#ifndef MARKPATCH_FREESTANDING_H
#define MARKPATCH_FREESTANDING_H

#define MARK__FIRE __markpatch1_fire_bare
#define MARK__BUILD_FLAGS MARKPATCH_NO_PRINT
#define MARK__MODULE "__markpatch1_bare_module"
#define MARK__MODULE_PARTS ""

MARK__FUNCTION void __markpatch1_fire_bare(struct markpatch_marker *, const char *, ...);
extern int __markpatch1_phase;

/* Nothing would tell a runtime that the module is being unloaded, so it must never take the module on. If a hosted
 * object is linked in too, that one's constructor changes this. */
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
