/* MARK__CALL_PROBES for C. Internal.
 *
 * The arguments are copied and used within one full expression, so that a temporary in one of them lives long enough.
 */
#ifndef MARKPATCH_CALLS_C_H
#define MARKPATCH_CALLS_C_H

#include "pieces.h"

#pragma GCC system_header /* the conversions in here are not the user's */

#define MARK__CALL_PROBES(name, has_inline, probe, ...) \
    MARK__BY_PIECES(MARK__CALL_PLAINLY, MARK__CALL_BY_FORMAT, MARK__CALL_BY_TYPES, \
                    __VA_ARGS__)(name, has_inline, probe, __VA_ARGS__)

/* Each piece is an argument, and is copied to a variable of its type. */
#define MARK__CALL_BY_TYPES(name, has_inline, probe, ...)                                            \
    {                                                                                                \
        MARK__EACH(MARK__DECLARE_COPY, __VA_ARGS__)                                                  \
        MARK__EACH(MARK__ASSIGN_COPY, __VA_ARGS__) ({                                                \
            MARK__IF_UNSEEN_##has_inline(                                                            \
                if (MARK__CAN_HIDE MARK__EACH(MARK__AND_FITS, __VA_ARGS__)) {                        \
                    enum { mark__count = 0 MARK__EACH(MARK__PLUS_ONE, __VA_ARGS__) };                \
                    MARK__CALL_UNSEEN(name, 0 MARK__EACH(MARK__OR_DOUBLE, __VA_ARGS__),              \
                                      MARK__FORMAT(__VA_ARGS__) MARK__EACH(MARK__AS_WORD, __VA_ARGS__)) \
                } else)                                                                              \
            MARK__CALL_PLAINLY(name, has_inline, probe, \
                               MARK__FIRST(__VA_ARGS__, ~) MARK__EACH(MARK__AS_COPY, __VA_ARGS__)) \
        });                                                                                          \
    }

/* ?: promotes an integer, and makes a pointer of an array. */
#define MARK__DECLARE_COPY(n, value) __typeof__(1 ? (value) : (value)) mark__copy##n;
#define MARK__ASSIGN_COPY(n, value) mark__copy##n = (value),
#define MARK__AS_COPY(n, value) , mark__copy##n
#define MARK__FORMAT(...) (const char *)MARK__FIRST(__VA_ARGS__, ~)
#define MARK__PLUS_ONE(n, value) +1

#define MARK__IS_DOUBLE(copy) _Generic(copy, float: 1, double: 1, default: 0)
#define MARK__FITS(copy)                                                                             \
    (MARK__IS_DOUBLE(copy) ? sizeof(double) == sizeof(void *)                                        \
                           : sizeof(copy) <= sizeof(void *) && __builtin_classify_type(copy) <= MARK__POINTER_CLASS)
#define MARK__POINTER_CLASS 5 /* those below it are integers */
#define MARK__AND_FITS(n, value) && n <= MARKPATCH_MOST_WORDS && MARK__FITS(mark__copy##n)
#define MARK__OR_DOUBLE(n, value) | MARK__IS_DOUBLE(mark__copy##n) << (mark__count - n)
#define MARK__AS_WORD(n, value)                                                                      \
    , __builtin_choose_expr(MARK__FITS(mark__copy##n),                                               \
          _Generic(mark__copy##n, float: (double)_Generic(mark__copy##n, float: mark__copy##n, default: 0), \
                   default: mark__copy##n), 0)

/* The pieces must stay together, so they fill an array of words. Only the format can tell that this loses nothing:
 * it has to take an integer or a pointer for each piece, and no more. The compiler works that out. */
#define MARK__CALL_BY_FORMAT(name, has_inline, probe, ...)                                           \
    {                                                                                                \
        MARK__IF_UNSEEN_##has_inline(                                                                \
            const char *mark__at = MARK__FIRST(__VA_ARGS__, ~);                                      \
            int mark__fits = 1, mark__inside = 0;                                                    \
            enum { mark__count = 0 MARK__EACH(MARK__PLUS_ONE, __VA_ARGS__) };                        \
            MARK__EACH(MARK__READ_CONVERSION, __VA_ARGS__)                                           \
            mark__fits &= mark__count <= MARKPATCH_MOST_WORDS && !mark__at[__builtin_strcspn(mark__at, "%")]; \
            if (__builtin_constant_p(mark__fits) && mark__fits && MARK__CAN_HIDE) {                  \
                struct mark__words { __UINTPTR_TYPE__ mark__each[14]; } mark__all;                   \
                MARK__ALLOW_CONVERSIONS                                                              \
                mark__all = (struct mark__words){{0, __VA_ARGS__}}, ({                               \
                    MARK__CALL_UNSEEN(name, 0, MARK__FORMAT(__VA_ARGS__) MARK__EACH(MARK__FROM_ARRAY, __VA_ARGS__)) \
                });                                                                                  \
                _Pragma("GCC diagnostic pop")                                                        \
            } else)                                                                                  \
        MARK__CALL_PLAINLY(name, has_inline, probe, __VA_ARGS__)                                     \
    }

/* The array starts with a zero, lest the format be taken for its contents. */
#define MARK__FROM_ARRAY(n, value) , mark__all.mark__each[2 + mark__count - n]

/* Moves past the next conversion, or the next * inside one. */
#define MARK__READ_CONVERSION(n, value)                                                              \
    mark__at += mark__inside ? 0 : __builtin_strcspn(mark__at, "%");                                 \
    mark__at += __builtin_strspn(mark__at, "%0123456789.+- #'hzt");                                  \
    mark__at += sizeof(void *) == sizeof(long long) ? __builtin_strspn(mark__at, "lj") : *mark__at == 'l'; \
    mark__fits &= __builtin_strspn(mark__at, "*diuoxXcsp") != 0;                                     \
    mark__inside = *mark__at == '*';                                                                 \
    mark__at += *mark__at != 0;

/* What these would say of the user's own expressions, they say where the format is checked. */
#define MARK__ALLOW_CONVERSIONS                                \
    _Pragma("GCC diagnostic push")                             \
    _Pragma("GCC diagnostic ignored \"-Wint-conversion\"")     \
    _Pragma("GCC diagnostic ignored \"-Wconversion\"")         \
    _Pragma("GCC diagnostic ignored \"-Wsign-conversion\"")    \
    _Pragma("GCC diagnostic ignored \"-Wfloat-conversion\"")   \
    _Pragma("GCC diagnostic ignored \"-Woverflow\"")

#endif
