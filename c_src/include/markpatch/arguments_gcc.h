/* Separates a marker's arguments in C under gcc, where the format reveals their types. See calls_c.h. Internal. */
#ifndef MARKPATCH_ARGUMENTS_GCC_H
#define MARKPATCH_ARGUMENTS_GCC_H

#pragma GCC system_header /* the conversions in here are not the user's */

/* Finds the kind of argument n from the format's next conversion, or from the next * inside a conversion. It first
 * skips one run of %%. gcc evaluates these string functions of a literal while it parses. */
#define MARK__FIND_KIND(n, previous, ...) enum { MARK__READ_CONVERSION(n, previous, MARK__FIRST(__VA_ARGS__, ~)) };
#define MARK__READ_CONVERSION(n, previous, format)                                                   \
    mark__run##n = mark__end##previous + __builtin_strcspn(&format[mark__end##previous], "%"),       \
    mark__past##n = mark__run##n + (MARK__SPAN(format, mark__run##n, "%") & ~1),                     \
    mark__sign##n = mark__past##n + __builtin_strcspn(&format[mark__past##n], "%"),                  \
    mark__flags##n = mark__inside##previous ? mark__end##previous                                    \
                                            : mark__sign##n + !!MARK__SPAN(format, mark__sign##n, "%"), \
    mark__length##n = mark__flags##n + MARK__SPAN(format, mark__flags##n, "0123456789.+- #'h"),      \
    mark__letter##n = mark__length##n + MARK__SPAN(format, mark__length##n, "ljzt"),                 \
    mark__longs##n = MARK__SPAN(format, mark__length##n, "j") && sizeof(long) < sizeof(long long) ? 2 \
                     : MARK__SPAN(format, mark__length##n, "zt") && sizeof(long) < sizeof(long long) ? 0 \
                     : mark__letter##n - mark__length##n,                                            \
    mark__inside##n = !!MARK__SPAN(format, mark__letter##n, "*"),                                    \
    mark__kind##n = mark__longs##n > 2 ? MARK__OTHER                                                 \
                    : MARK__SPAN(format, mark__letter##n, "*dic") ? MARK__INT + 2 * mark__longs##n   \
                    : MARK__SPAN(format, mark__letter##n, "uoxX") ? MARK__UNSIGNED + 2 * mark__longs##n \
                    : MARK__SPAN(format, mark__letter##n, "aefgAEFG") && mark__longs##n < 2 ? MARK__DOUBLE \
                    : MARK__SPAN(format, mark__letter##n, "s") ? MARK__STRING                        \
                    : MARK__SPAN(format, mark__letter##n, "p") ? MARK__ANY_POINTER : MARK__OTHER,    \
    mark__end##n = mark__letter##n + (mark__kind##n != 0)
#define MARK__SPAN(format, at, set) (int)__builtin_strspn(&format[at], set)

/* Finds the kind of the last argument from its type, whatever the format says. A comma in braces makes the count too
 * high, but that only adds a zero argument. */
#define MARK__FIND_LAST(...) MARK__CONSTANT(mark__last, (MARK__DECLARE_LAST(__VA_ARGS__)), MARK__KIND_OF(MARK__LAST))
#define MARK__KIND(n) (n == mark__count ? (int)mark__last : (int)mark__kind##n)
#define MARK__KIND_OF(value)                                                                         \
    _Generic(value, float: MARK__DOUBLE, double: MARK__DOUBLE,                                       \
             default: __builtin_classify_type(value) <= MARK__POINTER_CLASS && sizeof(value) <= sizeof(long) \
                          ? MARK__LONG : MARK__OTHER)

#if defined(MARK__CALL_UNSEEN) && __GNUC__ >= 10

/* Only a variadic call accepts any argument without an error. So the functions below are called as if they were
 * variadic, and are always inlined. While inlining such a call, gcc converts an integer or a pointer to the
 * parameter's type. It passes the bits of a structure, or of a value that has the parameter's size, and passes zero
 * for anything else. */
#define MARK__ONLY_INLINED extern __inline __attribute__((__gnu_inline__, __const__, __no_instrument_function__))
#define MARK__AS_VARIADIC(type, function) (1 ? (type (*)(const char *, ...))(void (*)(void))function : 0)

struct markpatch_words {
    __UINTPTR_TYPE__ mark__word1, mark__word2, mark__word3, mark__word4, mark__word5, mark__word6;
};

MARK__ONLY_INLINED struct markpatch_words
markpatch_gather(const char *mark__format, __UINTPTR_TYPE__ mark__1, __UINTPTR_TYPE__ mark__2, __UINTPTR_TYPE__ mark__3,
                 __UINTPTR_TYPE__ mark__4, __UINTPTR_TYPE__ mark__5, __UINTPTR_TYPE__ mark__6, ...)
{
    return (struct markpatch_words){mark__1, mark__2, mark__3, mark__4, mark__5, mark__6};
}

/* No scalar has the size of this structure, so a parameter of this type is zero unless its argument is a structure. */
struct markpatch_odd {
    unsigned mark__a, mark__b, mark__c, mark__d, mark__e;
};
#define MARK__ANY_BITS(odd) (odd.mark__a | odd.mark__b | odd.mark__c | odd.mark__d | odd.mark__e)

MARK__ONLY_INLINED unsigned
markpatch_structure_bits(const char *mark__format, struct markpatch_odd mark__1, struct markpatch_odd mark__2,
                         struct markpatch_odd mark__3, struct markpatch_odd mark__4, struct markpatch_odd mark__5, ...)
{
    return MARK__ANY_BITS(mark__1) | MARK__ANY_BITS(mark__2) | MARK__ANY_BITS(mark__3) | MARK__ANY_BITS(mark__4) |
           MARK__ANY_BITS(mark__5);
}

/* A wrong format can describe a structure as a number. To detect that without evaluating anything, this passes the
 * arguments to markpatch_structure_bits in a branch that gcc removes only late. Until then, mark__bits is a constant
 * only if it is also zero in that branch. */
#define MARK__WITH_WORDS(count, statement, ...)                                                      \
    unsigned mark__bits = 0;                                                                         \
    if (mark__fit && count > 1 && MARK__FALSE_AT_LAST)                                               \
        mark__bits = MARK__AS_VARIADIC(unsigned, markpatch_structure_bits)(__VA_ARGS__, 0, 0, 0, 0, 0); \
    if (mark__fit && MARK__CAN_HIDE && __builtin_constant_p(mark__bits) && !mark__bits &&            \
        __builtin_constant_p(markpatch_gather("", 1, 2, 3, 4, 5, 6).mark__word1)) {                  \
        struct markpatch_words mark__all;                                                            \
        mark__all = MARK__AS_VARIADIC(struct markpatch_words, markpatch_gather)(__VA_ARGS__, 0, 0, 0, 0, 0, 0), \
        statement;                                                                                   \
    } else
/* A condition that is always false, but that gcc evaluates only during code generation, after it has resolved every
 * __builtin_constant_p. */
#define MARK__FALSE_AT_LAST (__builtin_dwarf_sp_column() == ~0u)
#define MARK__WORD(n) mark__all.mark__word##n

#else
#define MARK__WITH_WORDS(...)
#endif

#endif
