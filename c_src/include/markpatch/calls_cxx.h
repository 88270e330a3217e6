/* Implements MARK__CALL_PROBES for C++. Internal.
 *
 * The arguments are copied and used within one full expression, so that a temporary in one of them lives long enough.
 */
#ifndef MARKPATCH_CALLS_CXX_H
#define MARKPATCH_CALLS_CXX_H

#pragma GCC system_header /* the conversions in here are not the user's */

extern "C++" {
namespace markpatch_calls {

/* Makes plain calls, with the arguments evaluated once. It is static because each module has its own MARK__FIRE. */
template <class... T>
static inline __attribute__((__no_instrument_function__)) void
serve(markpatch_marker *mark__marker, const char *mark__format, T... mark__values)
{
    MARK__SERVE_COPIES(mark__format, static_cast<T &&>(mark__values)...);
}

/* target<T *> derives from T. The macros use it on a variable's type, because decltype cannot take the arguments
 * themselves if one is a lambda. */
template <class Pointer> struct target;
template <class T> struct target<T *> : T {};

#ifdef __cpp_generic_lambdas

/* integers<T...> has a bit for each argument that could be NULL or 0. A copy of such an argument is an integer,
 * which a probe that takes a pointer would reject. */
template <class T> struct may_be_null { enum { value = 0 }; };
template <> struct may_be_null<int> { enum { value = 1 }; };
template <> struct may_be_null<long> { enum { value = 1 }; };
template <class... T> struct integers { static constexpr markpatch_checking::bits value = 0; };
template <class First, class... T> struct integers<First, T...> {
    static constexpr markpatch_checking::bits value = integers<T...>::value << 1 | may_be_null<First>::value;
};

/* Runs an inline probe and the hook with the same copies of the arguments. */
template <bool can_copy> struct sharing {
    enum { is_possible = true };
    template <class Fire, class Probe, class... T>
    static __attribute__((__no_instrument_function__)) void
    share(Fire mark__fire, markpatch_marker *mark__marker, Probe mark__probe, const char *mark__format,
          T... mark__values)
    {
        mark__probe(mark__values...);
        mark__fire(mark__marker, mark__format, mark__values...);
    }
};
template <> struct sharing<false> {
    enum { is_possible = false };
    template <class... T> static void share(T...) {}
};
template <markpatch_checking::bits pointers, class... T>
static inline sharing<!(pointers & integers<T...>::value)> *sharing_for(const char *, T...) { return nullptr; }

#endif

#ifdef MARK__CALL_UNSEEN

#define MARK__TINY __attribute__((__no_instrument_function__, __visibility__("hidden")))

/* Says whether an argument of type T fits a register. If it does, bits() converts it to the register's value. */
template <class T, bool = __is_enum(T)> struct kind {
    enum { fits = false, is_double = false };
    static MARK__TINY __UINTPTR_TYPE__ bits(const T &) { return 0; }
};
template <class T> struct integer {
    enum { fits = sizeof(T) <= sizeof(void *), is_double = false };
    static MARK__TINY __UINTPTR_TYPE__ bits(T mark__value) { return (__UINTPTR_TYPE__)mark__value; }
};
struct floating {
    enum { fits = sizeof(double) == sizeof(void *), is_double = true };
    static MARK__TINY __UINTPTR_TYPE__ bits(double mark__value)
    {
        __UINTPTR_TYPE__ mark__bits;
        __builtin_memcpy(&mark__bits, &mark__value, sizeof mark__bits);
        return mark__bits;
    }
};
template <class T> struct kind<T, true> : integer<T> {};
template <class T> struct kind<T *, false> : integer<T *> {};
template <> struct kind<bool> : integer<bool> {};
template <> struct kind<char> : integer<char> {};
template <> struct kind<signed char> : integer<signed char> {};
template <> struct kind<unsigned char> : integer<unsigned char> {};
template <> struct kind<short> : integer<short> {};
template <> struct kind<unsigned short> : integer<unsigned short> {};
template <> struct kind<int> : integer<int> {};
template <> struct kind<unsigned> : integer<unsigned> {};
template <> struct kind<long> : integer<long> {};
template <> struct kind<unsigned long> : integer<unsigned long> {};
template <> struct kind<long long> : integer<long long> {};
template <> struct kind<unsigned long long> : integer<unsigned long long> {};
template <> struct kind<float> : floating {};
template <> struct kind<double> : floating {};

/* The register value of one argument. */
struct word {
    __UINTPTR_TYPE__ bits;
    word() = default;
    template <class T> MARK__TINY word(T mark__value) : bits(kind<T>::bits(mark__value)) {}
};

/* Describes a list of argument types: how many there are, whether all fit registers, and which are doubles. */
template <class... T> struct shape {
    enum { fits = true, doubles = 0, count = 0 };
};
template <class First, class... T> struct shape<First, T...> {
    enum {
        count = 1 + sizeof...(T),
        fits = count <= MARKPATCH_MOST_WORDS && kind<First>::fits && shape<T...>::fits,
        doubles = fits ? shape<T...>::doubles << 1 | kind<First>::is_double : 0,
    };
};
/* Adds a type that holds the register values of the format and the arguments. */
template <class... T> struct words : shape<T...> {
    struct type { word each[1 + sizeof...(T)]; };
};

/* Used only for its return type, because decltype cannot take a lambda. */
template <class... T> static inline words<T...> *words_for(const char *, T...) { return nullptr; }

#endif

}
}

#define MARK__CALL_PROBES_1(name, probe, ...) \
    MARK__CALL_INLINE_OR(::markpatch_calls::serve(mark__marker, __VA_ARGS__), name, probe, __VA_ARGS__)

#ifdef __cpp_generic_lambdas
#define MARK__SHARE_INLINE(probe, ...)                                                               \
    auto mark__typed = false ? ::markpatch_calls::sharing_for<MARK__CONVERSIONS("sp", __VA_ARGS__)>(__VA_ARGS__) \
                             : nullptr;                                                              \
    typedef ::markpatch_calls::target<decltype(mark__typed)> mark__sharing;                          \
    if (mark__sharing::is_possible != 0) {                                                           \
        MARK__QUIETLY(mark__sharing::share(MARK__FIRE, mark__marker, [&](auto &...mark__values) {    \
            probe(MARK__FIRST(__VA_ARGS__, ~), mark__values...);                                     \
        }, __VA_ARGS__);)                                                                            \
        break;                                                                                       \
    }
#else
#define MARK__SHARE_INLINE(probe, ...)
#endif

#define MARK__CALL_PROBES_0(name, probe, ...)                                                        \
    {                                                                                                \
        MARK__IF_UNSEEN(                                                                             \
            auto mark__typed = false ? ::markpatch_calls::words_for(__VA_ARGS__) : nullptr;          \
            typedef ::markpatch_calls::target<decltype(mark__typed)> mark__shape;                    \
            if (mark__shape::fits != 0 && MARK__CAN_HIDE) {                                          \
                typename mark__shape::type mark__all = {};                                           \
                mark__all = {{__VA_ARGS__}}, ({                                                      \
                    /* Use few operands if possible: clang's inliner counts each. */                 \
                    if (mark__shape::count <= 2)                                                     \
                        MARK__CALL_UNSEEN(name, +mark__shape::doubles, MARK__WORD(0), MARK__WORD(1), MARK__WORD(2)) \
                    else                                                                             \
                        MARK__CALL_UNSEEN(name, +mark__shape::doubles, MARK__WORD(0), MARK__WORD(1), MARK__WORD(2), \
                                          MARK__WORD(3), MARK__WORD(4), MARK__WORD(5), MARK__WORD(6)) \
                });                                                                                  \
            } else)                                                                                  \
        MARK__WITH_MARKER(name, ::markpatch_calls::serve(mark__marker, __VA_ARGS__))                 \
    }

/* The value of argument n. An argument that the marker lacks repeats the format, so it takes no extra register. */
#define MARK__WORD(n) mark__all.each[n <= mark__shape::count ? n : 0].bits

#endif
