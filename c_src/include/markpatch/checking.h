/* Checks a marker's arguments against its format, without evaluating them. Internal. */
#ifndef MARKPATCH_CHECKING_H
#define MARKPATCH_CHECKING_H

#define MARK__FIRST(first, ...) first

#if defined(__GNUC__) && defined(__cplusplus) && __cplusplus >= 201103L

/* Makes a class that is passed for %s an error. gcc only warns, and then passes something that is not a string. */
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

/* Returns the next % or the end of the string, if that is within `size` bytes. Otherwise returns at + size.
 * Searching by halves keeps the recursion shallow. */
constexpr const char *search(const char *at, unsigned size)
{
    return !*at || *at == '%' ? at : size == 1 ? at + 1 : search(search(at, size / 2), size / 2);
}

constexpr bits arguments_of(const char *letters, const char *at, unsigned next);

/* Continues arguments_of from inside a conversion. The conversion's argument is `own`, unless a * comes first. */
constexpr bits conversion(const char *letters, const char *at, unsigned own, unsigned next)
{
    return !*at ? 0
           : *at == '*' && !is_digit(at[1]) ? conversion(letters, at + 1, own + 1, next + 1)
           : is_among(*at, "0123456789$*.+- #'IhlLqjztZ") ? conversion(letters, at + 1, own, next)
           : (is_among(*at, letters) ? bit(own) : 0) |
                 arguments_of(letters, search(at + 1, 1 << 16), next + !is_among(*at, "%m"));
}

/* Returns a bit for each argument whose conversion ends in one of `letters`. `at` is a % or the end of the format. */
constexpr bits arguments_of(const char *letters, const char *at, unsigned next)
{
    return *at != '%' ? 0
                      : conversion(letters, at + 1, *past_digits(at + 1) == '$' ? number(at + 1, 0) - 1 : next, next);
}

/* classes<T...> has a bit for each argument that is a class or a union. */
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

/* Has the compiler check the format. The leading space avoids a warning for an empty format, and makes a format that
 * is not a literal an error. */
#ifdef __GNUC__
#define MARK__CHECK_FORMAT(...) if (0) { __builtin_printf(" " __VA_ARGS__); MARK__CHECK_CLASSES(__VA_ARGS__) }
#else
#include <stdio.h>
#define MARK__CHECK_FORMAT(...) if (0) { printf(" " __VA_ARGS__); }
#endif

#endif
