/* Lets the shared runtime hear of modules before its own constructor has run.
 *
 * glibc runs the constructors of a program's libraries before those of a preloaded one, and they may test flags. But it
 * calls the resolver of an indirect function as it relocates, which is before all constructors. Instrumented code could
 * not run so early.
 */
#include <limits.h>

#include "registry.h"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define IS_INSTRUMENTED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer) || __has_feature(memory_sanitizer)
#define IS_INSTRUMENTED
#endif
#endif

#if defined(__GLIBC__) && !defined(IS_INSTRUMENTED)

typedef void function(void);

static void nothing(void)
{
}

static __attribute__((used, no_instrument_function)) function *listen_early(void)
{
    /* Pairs with the load in markpatch_take_listener. */
    __atomic_store_n(&markpatch_own_listener.listener, markpatch_on_early_phase, __ATOMIC_RELEASE);
    return nothing;
}

MARKPATCH_HIDDEN void markpatch_indirect(void) __attribute__((ifunc("listen_early")));

static __attribute__((used)) function *const resolved = markpatch_indirect;

#endif
