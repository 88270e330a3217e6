/* A call path's way to the probes. Internal.
 *
 * MARK__CALL_PROBES(name, has_inline, probe, format, args...) makes an unseen call where it can, and else plain ones.
 * Each language has its own way to take the arguments apart for that.
 */
#ifndef MARKPATCH_CALLS_H
#define MARKPATCH_CALLS_H

#if defined(__has_feature)
#if __has_feature(memory_sanitizer) /* it would take what the thunk saves to be uninitialised */
#undef MARK__THUNKS
#endif
#endif

#if defined(MARK__THUNKS) && defined(__OPTIMIZE__) && !defined(MARK_FREESTANDING) && !defined(MARK_PLAIN_CALLS)
#include "unseen.h"
#define MARK__IF_UNSEEN_0(...) __VA_ARGS__
#else
#define MARK__IF_UNSEEN_0(...)
#endif
#define MARK__IF_UNSEEN_1(...) /* the compiler has to see an inline probe */

#define MARK__FIND_MARKER(name)                                                       \
    __asm__ __volatile__(MARK__ACQUIRE MARK__ADDRESS(MARK__MARKER(name))              \
                         : MARK__ADDRESS_REGISTER(mark__marker) : : "memory")

/* A probe with the signature (format, ...) is called from here, as only the site can pass
 * its arguments on. Everything else goes through MARK__FIRE, as a va_list. */
#define MARK__SERVE(has_inline, probe, ...)                                           \
    do {                                                                              \
        /* Pairs with a loader's barrier between its probe's data and its store of call. */ \
        markpatch_call *mark__call = __atomic_load_n(&mark__marker->call, __ATOMIC_ACQUIRE); \
        int mark__served = 1;                                                         \
        MARK__IF_##has_inline(if (MARK__WANTS_INLINE(mark__marker)) { probe(__VA_ARGS__); } else) \
        if (mark__call != mark__marker->idle)                                         \
            mark__call(__VA_ARGS__);                                                  \
        else                                                                          \
            mark__served = 0;                                                         \
        if (!mark__served || __atomic_load_n(&mark__marker->hook, __ATOMIC_RELAXED))  \
            MARK__FIRE(mark__marker, __VA_ARGS__);                                    \
    } while (0)
#define MARK__IF_0(...)
#define MARK__IF_1(...) __VA_ARGS__

/* Runs a statement that makes plain calls, with mark__marker in scope. */
#define MARK__WITH_MARKER(name, ...)                                                  \
    {                                                                                 \
        struct markpatch_marker *mark__marker;                                        \
        MARK__FIND_MARKER(name);                                                      \
        /* Always true. The odds make the compiler pay for the calls on this path only. */ \
        if (__builtin_expect_with_probability(mark__marker != MARKPATCH_NULL, 1, 0.0)) \
            __VA_ARGS__;                                                              \
    }

/* This takes any arguments, and evaluates them for each probe. */
#define MARK__CALL_PLAINLY(name, has_inline, probe, ...) \
    MARK__WITH_MARKER(name, MARK__SERVE(has_inline, probe, __VA_ARGS__))

#if defined(MARK_PLAIN_CALLS)
#define MARK__CALL_PROBES MARK__CALL_PLAINLY
#elif defined(__cplusplus)
#include "calls_cxx.h"
#else
#include "calls_c.h"
#endif

#endif
