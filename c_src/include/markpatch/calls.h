/* A call path's way to the probes. Internal.
 *
 * MARK__CALL_PROBES(name, has_inline, probe, format, args...) makes an unseen call where it can, and else plain ones.
 * Either way it evaluates the arguments once. Each language has a header of its own for that, which also defines:
 *   MARK__SHARE_INLINE(probe, format, args...)  gives one evaluation to an inline probe and to the hook, if it can
 */
#ifndef MARKPATCH_CALLS_H
#define MARKPATCH_CALLS_H

#include "pieces.h"

#pragma GCC system_header /* the conversions in here are not the user's */

#if defined(__has_feature)
#if __has_feature(memory_sanitizer) /* it would take what the thunk saves to be uninitialised */
#undef MARK__THUNKS
#endif
#endif

#if defined(MARK__THUNKS) && defined(__OPTIMIZE__) && !defined(MARK_FREESTANDING) && !defined(MARK_PLAIN_CALLS)
#include "unseen.h"
#define MARK__IF_UNSEEN(...) __VA_ARGS__
#else
#define MARK__IF_UNSEEN(...)
#endif

#define MARK__FIND_MARKER(name)                                                       \
    __asm__ __volatile__(MARK__ACQUIRE MARK__ADDRESS(MARK__MARKER(name))              \
                         : MARK__ADDRESS_REGISTER(mark__marker) : : "memory")

/* Runs a statement that makes plain calls, with mark__marker in scope. */
#define MARK__WITH_MARKER(name, ...)                                                  \
    {                                                                                 \
        struct markpatch_marker *mark__marker;                                        \
        MARK__FIND_MARKER(name);                                                      \
        /* Always true. The odds make the compiler pay for the calls on this path only. */ \
        if (__builtin_expect_with_probability(mark__marker != MARKPATCH_NULL, 1, 0.0)) \
            __VA_ARGS__;                                                              \
    }

/* Pairs with a loader's barrier between its probe's data and its store of call. */
#define MARK__LOAD_CALL __atomic_load_n(&mark__marker->call, __ATOMIC_ACQUIRE)
#define MARK__IS_HOOKED (__atomic_load_n(&mark__marker->hook, __ATOMIC_RELAXED) != MARKPATCH_NULL)

/* Makes plain calls with values that may be named twice. A probe with the signature (format, ...) is called from
 * here, as only the site can pass its arguments on. Everything else goes through MARK__FIRE, as a va_list. */
#define MARK__SERVE_COPIES(...)                                                       \
    do {                                                                              \
        markpatch_call *mark__call = MARK__LOAD_CALL;                                 \
        if (mark__call != mark__marker->idle)                                         \
            mark__call(__VA_ARGS__);                                                  \
        if (mark__call == mark__marker->idle || MARK__IS_HOOKED)                      \
            MARK__FIRE(mark__marker, __VA_ARGS__);                                    \
    } while (0)

/* An inline probe may be a macro, be overloaded or take references, so it gets the arguments as they are written.
 * Where the hook wants them too and they cannot be shared, the hook misses the hit, and a trace counts a drop. */
#define MARK__SERVE_INLINE(probe, ...)                                                \
    {                                                                                 \
        if (MARK__IS_HOOKED) {                                                        \
            if (!MARK__HAS_NO_SIDE_EFFECTS(__VA_ARGS__)) {                            \
                MARK__UNLESS_MACRO(probe, __VA_ARGS__)(MARK__SHARE_INLINE, probe, __VA_ARGS__) \
                __markpatch1_miss(mark__marker);                                      \
            } else {                                                                  \
                MARK__FIRE(mark__marker, __VA_ARGS__);                                \
            }                                                                         \
        }                                                                             \
        probe(__VA_ARGS__);                                                           \
    }

/* Chooses between the inline probe and `others`. MARK__SHARE_INLINE leaves by a break once both have had the hit. */
#define MARK__CALL_INLINE_OR(others, name, probe, ...)                                \
    MARK__WITH_MARKER(name, do {                                                      \
        if (MARK__WANTS_INLINE(mark__marker))                                         \
            MARK__SERVE_INLINE(probe, __VA_ARGS__)                                    \
        else                                                                          \
            others;                                                                   \
    } while (0))

MARK__FUNCTION __attribute__((__const__)) int __markpatch1_ignore(const char *mark__format, ...)
{
    return !mark__format;
}

/* __builtin_constant_p is false of whatever has a side effect, and then evaluates nothing. Each compiler has its own
 * way to make a constant of a call when it does not optimise. */
#ifdef __clang__
#define MARK__HAS_NO_SIDE_EFFECTS(...) __builtin_constant_p(((void)__markpatch1_ignore(__VA_ARGS__), 1))
#else
#define MARK__HAS_NO_SIDE_EFFECTS(...) __builtin_constant_p(__markpatch1_ignore(__VA_ARGS__) * 0)
#endif

/* MARK__QUIETLY is for code that only looks the arguments over. What a compiler has to say of the user's own
 * expressions, it says where the format is checked. */
#ifdef __clang__
#define MARK__IGNORE_WARNINGS \
    _Pragma("clang diagnostic ignored \"-Weverything\"") _Pragma("clang diagnostic ignored \"-Wint-conversion\"")
#else
#define MARK__IGNORE_WARNINGS _Pragma("GCC diagnostic ignored \"-Wunused-value\"")
#endif
#define MARK__QUIETLY(...) \
    _Pragma("GCC diagnostic push") MARK__IGNORE_WARNINGS __VA_ARGS__ _Pragma("GCC diagnostic pop")

#define MARK__CALL_PROBES(name, has_inline, probe, ...) MARK__CALL_PROBES_##has_inline(name, probe, __VA_ARGS__)

#ifdef __cplusplus
#include "calls_cxx.h"
#else
#include "calls_c.h"
#endif

#endif
