/* Checks a marker's arguments against its format, without evaluating them. Internal. */
#ifndef MARKPATCH_CHECKING_H
#define MARKPATCH_CHECKING_H

#define MARK__FIRST(first, ...) first

#if defined(__GNUC__) && defined(__cplusplus) && __cplusplus >= 201103L

/* gcc only warns of a class for %s, and then passes something that is no pointer to text. */
extern "C++" {
namespace markpatch_checking {

typedef unsigned long long bits; /* one for each of the first 64 arguments */

constexpr bits bit(unsigned argument) { return argument < 64 ? 1ull << argument : 0; }
constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_among(char c, const char *set) { return *set && (c == *set || is_among(c, set + 1)); }
constexpr const char *past_digits(const char *at) { return is_digit(*at) ? past_digits(at + 1) : at; }
constexpr unsigned number(const char *at, unsigned sum)
{
    return is_digit(*at) ? number(at + 1, sum * 10 + static_cast<unsigned>(*at - '0')) : sum;
}

/* The next % or the end, if that is within `size` bytes, and else the place after those. Halving keeps the
 * recursion shallow. */
constexpr const char *search(const char *at, unsigned size)
{
    return !*at || *at == '%' ? at : size == 1 ? at + 1 : search(search(at, size / 2), size / 2);
}

constexpr bits arguments_of(const char *letters, const char *at, unsigned next);

/* From inside a conversion, whose argument is `own` unless a * comes first. */
constexpr bits conversion(const char *letters, const char *at, unsigned own, unsigned next)
{
    return !*at ? 0
           : *at == '*' && !is_digit(at[1]) ? conversion(letters, at + 1, own + 1, next + 1)
           : is_among(*at, "0123456789$*.+- #'IhlLqjztZ") ? conversion(letters, at + 1, own, next)
           : (is_among(*at, letters) ? bit(own) : 0) |
                 arguments_of(letters, search(at + 1, 1 << 16), next + !is_among(*at, "%m"));
}

/* The arguments of the conversions that end in one of these letters, from a % or the end of a format. */
constexpr bits arguments_of(const char *letters, const char *at, unsigned next)
{
    return *at != '%' ? 0
                      : conversion(letters, at + 1, *past_digits(at + 1) == '$' ? number(at + 1, 0) - 1 : next, next);
}

template <class... T> struct classes { static constexpr bits value = 0; };
template <class First, class... T> struct classes<First, T...> {
    static constexpr bits value = classes<T...>::value << 1 | (__is_class(First) || __is_union(First));
};

template <bits for_strings, class... T> void check(const char *, T...)
{
    static_assert(!(for_strings & classes<T...>::value), "MARK: %s takes a pointer, not a class; pass its c_str()");
}

}
}

#define MARK__CONVERSIONS(letters, ...) \
    ::markpatch_checking::arguments_of(letters, \
        ::markpatch_checking::search("" MARK__FIRST(__VA_ARGS__, ~), 1 << 16), 0)
#define MARK__CHECK_CLASSES(...) ::markpatch_checking::check<MARK__CONVERSIONS("s", __VA_ARGS__)>(__VA_ARGS__);
#else
#define MARK__CHECK_CLASSES(...)
#endif

/* The space keeps an empty format from drawing a warning, and rejects one that is no literal. */
#ifdef __GNUC__
#define MARK__CHECK_FORMAT(...) if (0) { __builtin_printf(" " __VA_ARGS__); MARK__CHECK_CLASSES(__VA_ARGS__) }
#else
#include <stdio.h>
#define MARK__CHECK_FORMAT(...) if (0) { printf(" " __VA_ARGS__); }
#endif

#endif
