/* Implements MARK__CALL_PROBES for C. Internal.
 *
 * The preprocessor cannot tell the comma in &(struct pair){1, 2} from a comma between arguments. So these macros use
 * the arguments only as a whole list, in places that accept any type, and the compiler separates them.
 *
 * arguments_gcc.h and arguments_clang.h define:
 *   MARK__FIND_KIND(n, previous, format, args...)
 *       declares the constant mark__kind##n, the kind of argument n
 *   MARK__FIND_LAST(format, args...)
 *       declares anything else that MARK__KIND needs
 *   MARK__KIND(n)
 *       is the kind to use for argument n
 *   MARK__WITH_WORDS(count, statement, format, args...)
 *       if possible, evaluates the arguments into MARK__WORD(1) and so on, and runs the statement in the same full
 *       expression, so that temporaries live long enough. It ends in `else`, and the fallback follows it
 */
#ifndef MARKPATCH_CALLS_C_H
#define MARKPATCH_CALLS_C_H

#include "tee.h"

#pragma GCC system_header /* the conversions in here are not the user's */

/* The kinds of argument: the types that printf usually gets. Each unsigned kind follows its signed one. */
enum {
    MARK__OTHER, MARK__INT, MARK__UNSIGNED, MARK__LONG, MARK__UNSIGNED_LONG, MARK__LONG_LONG, MARK__UNSIGNED_LONG_LONG,
    MARK__DOUBLE, MARK__STRING, MARK__ANY_POINTER
};
/* A zero that has the type of this kind. */
#define MARK__VALUE_OF(kind)                                                                         \
    _Generic((char (*)[(kind) + 1])0, char (*)[MARK__INT + 1]: 0, char (*)[MARK__UNSIGNED + 1]: 0u,  \
             char (*)[MARK__LONG + 1]: 0l, char (*)[MARK__UNSIGNED_LONG + 1]: 0ul,                   \
             char (*)[MARK__LONG_LONG + 1]: 0ll, char (*)[MARK__UNSIGNED_LONG_LONG + 1]: 0ull,       \
             char (*)[MARK__DOUBLE + 1]: 0.0, char (*)[MARK__STRING + 1]: (const char *)0, default: (void *)0)

/* Declares a constant whose expression mentions the arguments, after any declarations that it needs.
 *
 * The declarations get their own block, because an argument may define a structure. They are inside sizeof, because
 * __typeof__ would evaluate a pointer to a variable-length array. They cannot go in the enumeration, where clang
 * would treat a compound literal as being outside any function.
 */
#define MARK__CONSTANT(name, declarations, ...)                                                      \
    typedef char name##_size[sizeof *({ MARK__SAME declarations (char (*)[(__VA_ARGS__) + 1])0; })]; \
    enum { name = sizeof(name##_size) - 1 };
#define MARK__SAME(...) __VA_ARGS__

/* Declares mark__own as the type of the last argument, which is the type of the list read as a comma expression. */
#define MARK__DECLARE_LAST(...) typedef __typeof__((void)0, __VA_ARGS__) mark__own;
#define MARK__LAST (*(mark__own *)0)

#ifdef __clang__
#include "arguments_clang.h"
#else
#include "arguments_gcc.h"
#endif

/* The suffix is has_inline: 0 for MARK, and 1 for MARK_INLINE. */
#define MARK__CALL_PROBES_0(name, probe, ...)                                                        \
    {                                                                                                \
        MARK__IF_UNSEEN(MARK__IF_FEW(__VA_ARGS__)(MARK__TRY_UNSEEN, name, __VA_ARGS__))              \
        MARK__WITH_MARKER(name, MARK__SERVE(__VA_ARGS__))                                            \
    }
#define MARK__CALL_PROBES_1(name, probe, ...) MARK__CALL_INLINE_OR(MARK__SERVE(__VA_ARGS__), name, probe, __VA_ARGS__)

/* Makes one plain call. If both a probe and the hook want the hit, the call goes through the tee (see tee.h). */
#define MARK__SERVE(...)                                                                             \
    do {                                                                                             \
        markpatch_call *mark__call = MARK__LOAD_CALL;                                                \
        const char *mark__first = MARK__FIRST(__VA_ARGS__, ~);                                       \
        if (mark__call == mark__marker->idle) {                                                      \
            MARK__FIRE(mark__marker, __VA_ARGS__);                                                   \
        } else {                                                                                     \
            if (MARK__IS_HOOKED)                                                                     \
                MARK__INSERT_TEE(mark__call, mark__first)                                            \
            mark__call(mark__first MARK__REST(__VA_ARGS__));                                         \
        }                                                                                            \
    } while (0)

/* Makes an unseen call if each argument fits a register. It ends in `else`, and the fallback follows it. */
#define MARK__TRY_UNSEEN(name, ...) MARK__TRY_UNSEEN_WITH(MARK__COUNT_PIECES(__VA_ARGS__), name, __VA_ARGS__)
#define MARK__TRY_UNSEEN_WITH(count, name, ...)                                                      \
    MARK__QUIETLY(MARK__FIND_KINDS(__VA_ARGS__) MARK__FIND_LAST(__VA_ARGS__))                       \
    enum {                                                                                           \
        mark__fit = 1 MARK__UP_TO(count, MARK__AND_FITS, ~),                                         \
        mark__doubles = 0 MARK__UP_TO(count, MARK__OR_DOUBLE, ~)                                     \
    };                                                                                               \
    MARK__WITH_WORDS(count, ({                                                                       \
        MARK__CALL_UNSEEN(name, mark__doubles,                                                       \
                          (const char *)MARK__FIRST(__VA_ARGS__, ~) MARK__UP_TO(count, MARK__AND_WORD, ~)) \
    }), __VA_ARGS__)

#define MARK__FIND_KINDS(...)                                                                        \
    enum { mark__count = MARK__COUNT_PIECES(__VA_ARGS__), mark__end0 = 0, mark__inside0 = 0 };       \
    MARK__UP_TO(MARK__COUNT_PIECES(__VA_ARGS__), MARK__FIND_KIND, __VA_ARGS__)

#define MARK__POINTER_CLASS 5 /* from __builtin_classify_type; the lower classes are integers */
#define MARK__AND_FITS(n, ...) \
    && MARK__KIND(n) != MARK__OTHER && sizeof MARK__VALUE_OF(MARK__KIND(n)) <= sizeof(void *)
#define MARK__OR_DOUBLE(n, ...) | (MARK__KIND(n) == MARK__DOUBLE) << (n - 1)
#define MARK__AND_WORD(n, ...) , MARK__WORD(n)

/* Calls an inline probe through the tee, if the probe takes its arguments exactly as a variadic function would. */
#define MARK__SHARE_INLINE(probe, ...)                                                               \
    MARK__QUIETLY(MARK__CONSTANT(mark__can_share, (MARK__IF_FEW(__VA_ARGS__)(MARK__FIND_TYPES, __VA_ARGS__)), \
                                 MARK__HAS_PARAMETERS(probe, const char *, ...)                      \
                                 MARK__IF_FEW(__VA_ARGS__)(MARK__OR_IS_TYPED, probe,              \
                                                           MARK__COUNT_PIECES(__VA_ARGS__)))) \
    if (mark__can_share) {                                                                           \
        __auto_type mark__typed = __builtin_choose_expr(mark__can_share, probe, (markpatch_call *)0); \
        markpatch_call *mark__call = (markpatch_call *)(void *)mark__typed;                          \
        const char *mark__first = MARK__FIRST(__VA_ARGS__, ~);                                       \
        MARK__INSERT_TEE(mark__call, mark__first)                                                    \
        ((__typeof__(mark__typed))(void *)mark__call)(mark__first MARK__REST(__VA_ARGS__));          \
        break;                                                                                       \
    }
#define MARK__HAS_PARAMETERS(probe, ...)                                                             \
    (__builtin_types_compatible_p(__typeof__(probe), void(__VA_ARGS__)) ||                           \
     __builtin_types_compatible_p(__typeof__(probe), int(__VA_ARGS__)))

/* These test whether a probe's parameters have the types of the arguments' kinds. If the last argument is a pointer,
 * its parameter may have the argument's own type instead. */
#define MARK__FIND_TYPES(...) MARK__FIND_KINDS(__VA_ARGS__) MARK__DECLARE_LAST(__VA_ARGS__)
#define MARK__OR_IS_TYPED(probe, count)                                                              \
    || (1 MARK__UP_TO(count, MARK__AND_PASSES_ALIKE, ~) &&                                           \
        (MARK__HAS_PARAMETERS(probe, const char *MARK__UP_TO(count, MARK__PARAMETER, 0)) ||          \
         MARK__HAS_PARAMETERS(probe, const char *MARK__UP_TO(count, MARK__PARAMETER, MARK__LAST_IS_POINTER))))
#define MARK__LAST_IS_POINTER (__builtin_classify_type(MARK__LAST) == MARK__POINTER_CLASS)
#define MARK__AND_PASSES_ALIKE(n, ...) \
    && (int)mark__kind##n != MARK__OTHER && ((int)mark__kind##n != MARK__DOUBLE || MARK__PASSES_DOUBLES_ALIKE)
#define MARK__PARAMETER(n, previous, is_own) \
    , __typeof__(__builtin_choose_expr(is_own && n == mark__count, MARK__LAST, MARK__VALUE_OF(mark__kind##n)))

#endif
