/* The code with which a call path calls its probes. Internal.
 *
 * MARK__CALL_PROBES(name, has_inline, probe, format, args...) makes an unseen call (see unseen.h) where it can, and
 * plain calls otherwise. Either way, it evaluates the arguments once. calls_c.h and calls_cxx.h implement it for
 * each language, and also define:
 *   MARK__SHARE_INLINE(probe, format, args...)  evaluates the arguments once for both an inline probe and the hook,
 *                                               if that is possible
 */
#ifndef MARKPATCH_CALLS_H
#define MARKPATCH_CALLS_H

#include "pieces.h"

#pragma GCC system_header /* the conversions in here are not the user's */

#if defined(__has_feature)
#if __has_feature(memory_sanitizer) /* MemorySanitizer would treat the thunk's saved registers as uninitialised */
#undef MARK__THUNKS
#endif
#endif

#if defined(MARK__THUNKS) && defined(__OPTIMIZE__) && !defined(MARK_FREESTANDING) && !defined(MARK_PLAIN_CALLS)
#include "unseen.h"
#define MARK__IF_UNSEEN(...) __VA_ARGS__
#else
#define MARK__IF_UNSEEN(...)
#endif

/* Loads the address of the named marker into mark__marker, after the barrier that orders the site. */
#define MARK__FIND_MARKER(name)                                                       \
    __asm__ __volatile__(MARK__ACQUIRE MARK__ADDRESS(MARK__MARKER(name))              \
                         : MARK__ADDRESS_REGISTER(mark__marker) : : "memory")

/* Runs a statement that makes plain calls, with mark__marker in scope. */
#define MARK__WITH_MARKER(name, ...)                                                  \
    {                                                                                 \
        struct markpatch_marker *mark__marker;                                        \
        MARK__FIND_MARKER(name);                                                      \
        /* Always true. The low odds keep the cost of the calls on this path. */ \
        if (__builtin_expect_with_probability(mark__marker != MARKPATCH_NULL, 1, 0.0)) \
            __VA_ARGS__;                                                              \
    }

/* Pairs with a loader's barrier between its probe's data and its store of call. */
#define MARK__LOAD_CALL __atomic_load_n(&mark__marker->call, __ATOMIC_ACQUIRE)
#define MARK__IS_HOOKED (__atomic_load_n(&mark__marker->hook, __ATOMIC_RELAXED) != MARKPATCH_NULL)

/* Makes plain calls with arguments that are safe to evaluate twice. It calls a probe with the signature (format,
 * ...) directly, because only the site can pass variadic arguments on. The built-in probe and the hook get a va_list
 * from MARK__FIRE. */
#define MARK__SERVE_COPIES(...)                                                       \
    do {                                                                              \
        markpatch_call *mark__call = MARK__LOAD_CALL;                                 \
        if (mark__call != mark__marker->idle)                                         \
            mark__call(__VA_ARGS__);                                                  \
        if (mark__call == mark__marker->idle || MARK__IS_HOOKED)                      \
            MARK__FIRE(mark__marker, __VA_ARGS__);                                    \
    } while (0)

/* Runs an inline probe. The probe may be a macro, be overloaded or take references, so it gets the arguments as they
 * are written. If the hook also wants the arguments and they cannot be shared, the hook misses the hit and a trace
 * counts it as dropped. */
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

/* Runs either the inline probe or the statement `others`. MARK__SHARE_INLINE breaks out of the loop once both the
 * probe and the hook have had the hit. */
#define MARK__CALL_INLINE_OR(others, name, probe, ...)                                \
    MARK__WITH_MARKER(name, do {                                                      \
        if (MARK__WANTS_INLINE(mark__marker))                                         \
            MARK__SERVE_INLINE(probe, __VA_ARGS__)                                    \
        else                                                                          \
            others;                                                                   \
    } while (0))

/* A function with no side effects, through which MARK__HAS_NO_SIDE_EFFECTS names the arguments. */
MARK__FUNCTION __attribute__((__const__)) int __markpatch1_ignore(const char *mark__format, ...)
{
    return !mark__format;
}

/* Tests the arguments for side effects. __builtin_constant_p is false for an expression that has any, and does not
 * evaluate it. Without optimisation, each compiler needs a different trick to turn the call into a constant. */
#ifdef __clang__
#define MARK__HAS_NO_SIDE_EFFECTS(...) __builtin_constant_p(((void)__markpatch1_ignore(__VA_ARGS__), 1))
#else
#define MARK__HAS_NO_SIDE_EFFECTS(...) __builtin_constant_p(__markpatch1_ignore(__VA_ARGS__) * 0)
#endif

/* MARK__QUIETLY silences warnings in code that only inspects the arguments. The user still gets the warnings for
 * their own expressions, from the format check. */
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
