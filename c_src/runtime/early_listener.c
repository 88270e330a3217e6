/* Lets the shared runtime hear of modules before its own constructor has run.
 *
 * glibc runs the constructors of a program's libraries before those of a preloaded one, and they may test flags. So the
 * listener is set by a relocation. The resolver of an indirect function would do too, but musl cannot load one.
 */
#include "registry.h"

extern char **environ __attribute__((weak));

/* It is exported so that its relocation names a symbol. The listener is then null until that has been applied. */
__attribute__((visibility("default"))) markpatch_listener markpatch_early_listener;

MARKPATCH_HIDDEN __attribute__((used)) struct markpatch_signed_listener markpatch_own_listener = {
    markpatch_early_listener, {MARKPATCH_SIGNATURE_LOW, MARKPATCH_SIGNATURE_HIGH}};

/* Returns whether `markpatch run` has preloaded the runtime, which is then relocated in full before any module runs.
 * Otherwise another thread may be in the middle of opening it, so this calls nothing. */
static bool is_preloaded(void)
{
    for (char **entry = &environ ? environ : NULL; entry && *entry; entry++) {
        const char *have = *entry, *wanted = "MARKPATCH_CONTROL=";

        while (*wanted && *have == *wanted)
            have++, wanted++;
        if (!*wanted)
            return true;
    }
    return false;
}

void markpatch_early_listener(int *phase)
{
    if (is_preloaded())
        markpatch_on_early_phase(phase, markpatch_early_listener);
}
