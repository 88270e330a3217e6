/* Separates a marker's arguments in C under clang, where overloaded functions reveal their types. See calls_c.h.
 * Internal. */
#ifndef MARKPATCH_ARGUMENTS_CLANG_H
#define MARKPATCH_ARGUMENTS_CLANG_H

#pragma GCC system_header /* the conversions in here are not the user's */

/* Declares overloads of markpatch_kindN, which is never defined. The size of the array that it returns a pointer to
 * encodes the kind of argument N. Earlier arguments are declared _Bool, to which any scalar converts. enable_if
 * breaks ties between overloads. */
#define MARK__OVERLOAD(n, kind, ...) \
    __attribute__((__overloadable__)) char (*markpatch_kind##n(__VA_ARGS__, ...))[kind + 1]
#define MARK__OVERLOADS(n, ...)                                                                      \
    MARK__OVERLOAD(n, MARK__INT, __VA_ARGS__, int);                                                  \
    MARK__OVERLOAD(n, MARK__UNSIGNED, __VA_ARGS__, unsigned);                                        \
    MARK__OVERLOAD(n, MARK__LONG, __VA_ARGS__, long);                                                \
    MARK__OVERLOAD(n, MARK__UNSIGNED_LONG, __VA_ARGS__, unsigned long);                              \
    MARK__OVERLOAD(n, MARK__LONG_LONG, __VA_ARGS__, long long);                                      \
    MARK__OVERLOAD(n, MARK__UNSIGNED_LONG_LONG, __VA_ARGS__, unsigned long long);                    \
    MARK__OVERLOAD(n, MARK__DOUBLE, __VA_ARGS__, double);                                            \
    MARK__OVERLOAD(n, MARK__STRING, __VA_ARGS__, const char *) __attribute__((__enable_if__(1, ""))); \
    MARK__OVERLOAD(n, MARK__ANY_POINTER, __VA_ARGS__, const volatile void *);                        \
    MARK__OVERLOAD(n, MARK__OTHER, __VA_ARGS__, _Bool) __attribute__((__enable_if__(1, ""), __enable_if__(1, ""))); \
    MARK__OVERLOAD(n, MARK__OTHER, const char *);

MARK__OVERLOADS(1, const char *)
MARK__OVERLOADS(2, const char *, _Bool)
MARK__OVERLOADS(3, const char *, _Bool, _Bool)
MARK__OVERLOADS(4, const char *, _Bool, _Bool, _Bool)
MARK__OVERLOADS(5, const char *, _Bool, _Bool, _Bool, _Bool)
MARK__OVERLOADS(6, const char *, _Bool, _Bool, _Bool, _Bool, _Bool)

#define MARK__FIND_KIND(n, previous, ...) MARK__CONSTANT(mark__kind##n, (), sizeof *markpatch_kind##n(__VA_ARGS__) - 1)
#define MARK__FIND_LAST(...)
#define MARK__KIND(n) ((int)mark__kind##n)

/* The arguments initialise the second of two structures. If they do not fit in registers, the initialiser puts them
 * past the end of that structure, where clang does not check their types. */
#define MARK__WITH_WORDS(count, statement, ...)                                                      \
    if (mark__fit && MARK__CAN_HIDE) {                                                               \
        struct mark__words {                                                                         \
            const char *mark__format;                                                                \
            MARK__UP_TO(count, MARK__WORD_FIELD, ~)                                                  \
            char mark__end;                                                                          \
        } mark__all __attribute__((__unused__));                                                     \
        MARK__QUIETLY(mark__all = (struct mark__words[2]){[!mark__fit].mark__end = 0, __VA_ARGS__}[1], statement;) \
    } else
#define MARK__WORD_FIELD(n, ...) \
    __typeof__(__builtin_choose_expr(mark__fit && MARK__KIND(n) == MARK__DOUBLE, 0.0, (__UINTPTR_TYPE__)0)) \
        mark__word##n;
#define MARK__WORD(n) mark__all.mark__word##n

#endif
