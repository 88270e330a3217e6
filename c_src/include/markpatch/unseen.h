/* The unseen call: a call from a site to its probes that is hidden from the compiler. Internal.
 *
 * An ordinary call also slows the paths around it, because the function needs a frame and values move to
 * callee-saved registers. So the call path leaves the format and the arguments in whichever registers they are in,
 * and enters a thunk that preserves every register. The thunk passes __markpatch1_deliver the saved registers, and a
 * struct markpatch_unseen that says which register holds which argument.
 */
#ifndef MARKPATCH_UNSEEN_H
#define MARKPATCH_UNSEEN_H

#include "pieces.h"

#define MARKPATCH_MOST_WORDS 6

/* A flag in markpatch_unseen.doubles, set if the file is built with exceptions. The compiler emits no cleanup for an
 * unseen call, so unwinding out of a probe could skip destructors. */
#define MARKPATCH_MUST_RETURN 128
#ifdef __EXCEPTIONS
#define MARK__UNSEEN_FLAGS MARKPATCH_MUST_RETURN
#else
#define MARK__UNSEEN_FLAGS 0
#endif

/* Describes one unseen call. Objects from all releases share the weak functions that read this structure, so if it
 * changes, those functions need new names. */
struct markpatch_unseen {
    markpatch_offset resume; /* where the call path resumes */
    markpatch_offset marker;
    unsigned char doubles;                          /* a bit for each argument that is a double */
    unsigned char places[1 + MARKPATCH_MOST_WORDS]; /* registers of the format and arguments, from 1; 0 ends */
};

/* Scratch space for one hit, which the thunk reserves in 80 bytes below the saved registers. It is not in the frame
 * of __markpatch1_deliver, so that function can end in a tail call of the hook. */
struct markpatch_room {
    __UINTPTR_TYPE__ words[MARKPATCH_MOST_WORDS];
    union {
        __builtin_va_list list;
        __UINTPTR_TYPE__ fields[4];
    } unread;
};

__asm__(MARK__THUNKS);

#ifdef __cplusplus
extern "C" {
#endif

MARK__FUNCTION void __markpatch1_deliver(const struct markpatch_unseen *, const __UINTPTR_TYPE__ *,
                                         struct markpatch_room *);
MARK__FUNCTION void __markpatch1_deliver_all(struct markpatch_marker *, const char *, struct markpatch_room *,
                                             unsigned);
MARK__FUNCTION void __markpatch1_deliver_shielded(struct markpatch_marker *, const char *, struct markpatch_room *,
                                                  unsigned);
__attribute__((__visibility__("hidden"))) void
__markpatch1_shield(struct markpatch_marker *, const char *, struct markpatch_room *, unsigned);
extern int markpatch_set_cancel_state(int, int *) __asm__("pthread_setcancelstate");

/* Calls a probe with arguments that include doubles. On 64-bit machines, integers and doubles are passed in separate
 * sets of registers, so only the order within each set matters. */
MARKPATCH_INLINE void markpatch_pass(markpatch_call *call, const char *format, const __UINTPTR_TYPE__ *words,
                                     unsigned doubles)
{
    __UINTPTR_TYPE__ mark__i[MARKPATCH_MOST_WORDS] = {0};
    double mark__d[MARKPATCH_MOST_WORDS] = {0};
    unsigned at, integers = 0;

    for (at = 0; at < MARKPATCH_MOST_WORDS; at++) {
        if (doubles >> at & 1)
            __builtin_memcpy(&mark__d[at - integers], &words[at], sizeof *words);
        else
            mark__i[integers++] = words[at];
    }
    call(format, mark__i[0], mark__i[1], mark__i[2], mark__i[3], mark__i[4], mark__i[5],
         mark__d[0], mark__d[1], mark__d[2], mark__d[3], mark__d[4], mark__d[5]);
}

/* Makes room->unread.list a va_list of the gathered arguments. */
MARKPATCH_INLINE void markpatch_start_list(struct markpatch_room *room)
{
    MARK__START_LIST(room->unread.fields, MARKPATCH_CAST(__UINTPTR_TYPE__, room->words));
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
/* Passes a hit to the chosen probe or the built-in one, and to the hook, as MARK__SERVE_COPIES does for a plain
 * call. */
void __markpatch1_deliver_all(struct markpatch_marker *mark__marker, const char *mark__format,
                              struct markpatch_room *mark__room, unsigned mark__doubles)
{
    /* Pairs with a loader's barrier between its probe's data and its store of call. */
    markpatch_call *mark__call = __atomic_load_n(&mark__marker->call, __ATOMIC_ACQUIRE);
    const __UINTPTR_TYPE__ *mark__w = mark__room->words;
    markpatch_hook *mark__hook;

    if (mark__call != mark__marker->idle && mark__doubles)
        markpatch_pass(mark__call, mark__format, mark__w, mark__doubles);
    else if (mark__call != mark__marker->idle)
        mark__call(mark__format, mark__w[0], mark__w[1], mark__w[2], mark__w[3], mark__w[4], mark__w[5]);
    mark__hook = markpatch_hook_of(mark__marker);
    if (markpatch_wants_print(mark__marker, mark__call)) {
        markpatch_start_list(mark__room);
        __markpatch1_print_line(MARKPATCH_FOLLOW(const char *, mark__marker->name), mark__format,
                                mark__room->unread.list);
    }
    if (mark__hook) {
        markpatch_start_list(mark__room);
        mark__hook(mark__marker, mark__format, mark__room->unread.list);
    }
}
#pragma GCC diagnostic pop

/* Delivers a hit so that nothing can unwind out of it. A cancellation waits until the probes have returned, and an
 * exception or a pthread_exit ends the program. */
void __markpatch1_deliver_shielded(struct markpatch_marker *mark__marker, const char *mark__format,
                                   struct markpatch_room *mark__room, unsigned mark__doubles)
{
    enum { mark__disabled = 1 };
    int mark__state = 0;

    markpatch_set_cancel_state(mark__disabled, &mark__state);
    __markpatch1_shield(mark__marker, mark__format, mark__room, mark__doubles);
    markpatch_set_cancel_state(mark__state, &mark__state);
}

/* Gathers the arguments from the saved registers and delivers the hit, by a fast path if only the hook wants it. */
void __markpatch1_deliver(const struct markpatch_unseen *mark__site, const __UINTPTR_TYPE__ *mark__saved,
                          struct markpatch_room *mark__room)
{
    struct markpatch_marker *mark__marker = MARKPATCH_FOLLOW(struct markpatch_marker *, mark__site->marker);
    const char *mark__format = MARKPATCH_CAST(const char *, mark__saved[mark__site->places[0] - 1L]);
    markpatch_hook *mark__hook;
    unsigned mark__at, mark__must_return = mark__site->doubles & MARKPATCH_MUST_RETURN;

#pragma GCC unroll 6
    for (mark__at = 0; mark__at < MARKPATCH_MOST_WORDS; mark__at++) {
        if (!mark__site->places[1 + mark__at])
            break;
        mark__room->words[mark__at] = mark__saved[mark__site->places[1 + mark__at] - 1L];
    }
    mark__hook = markpatch_hook_of(mark__marker);
    /* A trace's hook needs no shield, unless it has a runtime's probes to call. */
    if (__builtin_expect(mark__hook && __atomic_load_n(&mark__marker->wish, __ATOMIC_RELAXED) == MARKPATCH_WISH_OFF &&
                         __atomic_load_n(&mark__marker->call, __ATOMIC_RELAXED) == mark__marker->idle &&
                         !(mark__must_return && __atomic_load_n(&mark__marker->hook_data, __ATOMIC_RELAXED)), 1)) {
        markpatch_start_list(mark__room);
        mark__hook(mark__marker, mark__format, mark__room->unread.list);
    } else if (mark__must_return) {
        __markpatch1_deliver_shielded(mark__marker, mark__format, mark__room, mark__site->doubles - mark__must_return);
    } else {
        __markpatch1_deliver_all(mark__marker, mark__format, mark__room, mark__site->doubles);
    }
}

#ifdef __cplusplus
}
#endif

/* Defines an assembler symbol .Lmark_NAME for each register. Its value is the register's number among the saved
 * ones. */
#define MARK__NUMBER_REGISTERS                                                            \
    ".ifndef .Lmark_count\n.set .Lmark_count, 0\n.irp name, " MARK__REGISTER_NAMES "\n"   \
    ".set .Lmark_count, .Lmark_count + 1\n.set .Lmark_\\name, .Lmark_count\n.endr\n"      \
    MARK__REGISTER_ALIASES ".endif\n"
#define MARK__PLACE(n, value) ", .Lmark_%" MARK__WHOLE_REGISTER "[word" #n "]"
#define MARK__WORD_OPERAND(n, value) , [word##n] "r"(value)

/* Makes gcc assume that a hit can change static variables. gcc works out which static variables a function leaves
 * alone, and assumes that an asm statement touches none. So this shows it an unknown call, which it removes only
 * after that analysis. */
#ifdef __clang__
#define MARK__SEEM_TO_CALL
#else
#define MARK__SEEM_TO_CALL                                                                \
    __UINTPTR_TYPE__ mark__unknown;                                                       \
    __asm__ __inline("" : "=r"(mark__unknown));                                           \
    if (__builtin_constant_p(mark__unknown))                                              \
        MARKPATCH_CAST(void (*)(void), mark__unknown)();
#endif

/* MARK__CALL_UNSEEN(name, doubles, format, words...), where `doubles` is a constant. */
#define MARK__CALL_UNSEEN(name, doubles, ...)                                             \
    {                                                                                     \
        MARK__SEEM_TO_CALL                                                                \
        MARK__UNSEEN_STATEMENT(                                                           \
            MARK__ACQUIRE MARK__ENTER_THUNK(MARK__MARKER(name)) MARK__NUMBER_REGISTERS    \
            ".pushsection .rodata.markpatch,\"a?\",%%progbits\n.balign 4\n"               \
            "7: .long 8b - ., " MARK__MARKER(name) " - .\n"                               \
            ".byte %c1 + " MARK__TEXT(MARK__UNSEEN_FLAGS)                                  \
            MARK__PLACE(, ~) MARK__EACH(MARK__PLACE, __VA_ARGS__) ", 0, 0, 0, 0, 0, 0\n.popsection\n", \
            [word] "r"(MARK__FIRST(__VA_ARGS__, ~)), "n"(doubles) MARK__EACH(MARK__WORD_OPERAND, __VA_ARGS__)) \
    }

#ifndef MARK__CAN_HIDE
#define MARK__CAN_HIDE 1 /* true in every function */
#endif

#ifndef MARK__UNSEEN_STATEMENT
#define MARK__UNSEEN_STATEMENT(text, ...) \
    __asm__ __volatile__ __inline(text : : __VA_ARGS__ : "memory", "cc" MARK__UNSEEN_CLOBBERS);
#endif

#endif
