/* Implements the end of a MARK_SCOPE: a marker that is hit at every exit from a block. Internal.
 *
 * A site's name is part of its assembly, so each scope needs its own cleanup function to hold the site.
 */
#ifndef MARKPATCH_SCOPE_H
#define MARKPATCH_SCOPE_H

#define MARK__AT_END(name, number) MARK__AT_END_AS(name, number) /* expands the counter first */
#define MARK__VANISHING __attribute__((__always_inline__, __no_instrument_function__))

#if defined(__cplusplus)

#if __cplusplus > 201703L && __cpp_constexpr >= 201907L
#define MARK__CONSTEXPR constexpr
#else
#define MARK__CONSTEXPR
#endif

#define MARK__AT_END_AS(name, number)                                                                  \
    struct mark__scope##number {                                                                       \
        MARK__VANISHING MARK__CONSTEXPR ~mark__scope##number() { MARK__CHECKED_SITE(name, 0, ~, ""); } \
    } mark__guard##number __attribute__((__unused__))

#elif !defined(__clang__)

/* A nested function whose address is not taken needs no trampoline, and so no executable stack. */
#define MARK__AT_END_AS(name, number)                                                  \
    __extension__ __inline MARK__VANISHING void mark__scope##number(char *mark__unused) \
    {                                                                                  \
        (void)mark__unused;                                                            \
        MARK__CHECKED_SITE(name, 0, ~, "");                                            \
    }                                                                                  \
    char mark__guard##number __attribute__((__cleanup__(mark__scope##number), __unused__))

#else

/* clang's C has no nested functions. So the end marker's site is at the start of the block, and only records whether
 * the marker is on. At the exit, this one function makes the hit for every scope. */
MARK__SHARED MARK__VANISHING void __markpatch1_leave(struct markpatch_marker *const *);
void __markpatch1_leave(struct markpatch_marker *const *mark__noted)
{
    struct markpatch_marker *mark__marker = *mark__noted;

    if (__builtin_expect(mark__marker != MARKPATCH_NULL, 0)) {
        __asm__ __volatile__(MARK__ACQUIRE : : : "memory"); /* here the audit sees it on every path to the probe */
        MARK__SERVE_COPIES("");
    }
}

#define MARK__AT_END_AS(name, number)                                                  \
    struct markpatch_marker *const mark__noted##number = __extension__({               \
        __label__ mark__on;                                                            \
        struct markpatch_marker *mark__marker = MARKPATCH_NULL;                        \
        MARK__ASM_GOTO(name, 0);                                                       \
        if (0) {                                                                       \
        mark__on:                                                                      \
            MARK__DESCRIBE(name, "");                                                  \
            MARK__FIND_MARKER(name);                                                   \
        }                                                                              \
        mark__marker;                                                                  \
    });                                                                                \
    struct markpatch_marker *const mark__guard##number                                 \
        __attribute__((__cleanup__(__markpatch1_leave), __unused__)) = mark__noted##number

#endif

#endif
