/* Expands a marker into a site, its table records and its call path, in the nop or the slot layout. Internal.
 *
 * A site is an asm goto statement that defines everything it refers to under numbered labels, so the compiler can
 * copy it freely. It takes no symbol operands, because those are not portable to every compiler on 32-bit targets.
 */
#ifndef MARKPATCH_SITE_H
#define MARKPATCH_SITE_H

/* Defines a label. The first copy in a file gets the plain symbol, and later copies get a numbered suffix. */
#define MARK__LABEL(symbol) ".ifndef " symbol "\n" symbol ":\n.else\n" symbol ".%=:\n.endif\n"

/* Emits a struct markpatch_record. The section flag R keeps it under --gc-sections, and ? puts it in its function's
 * COMDAT group, if any. `percent` is "%%" in an extended asm statement and "%" in a basic one. */
#define MARK__RECORD(percent, kind, flags, width, name, code, target, detail)        \
    ".pushsection markpatch1,\"aR?\"," percent "progbits\n.balign 4\n"               \
    ".byte " MARK__TEXT(kind) ", " flags " + " MARK__TEXT(MARK__USDT_FLAG + MARK__BUILD_FLAGS) ", " width ", 0\n" \
    ".long " MARK__TEXT(__LINE__) "\n.long " MARK__MARKER(name) " - .\n"             \
    ".long " code " - .\n.long " target " - .\n.long " detail "\n.popsection\n"

#ifdef MARK_SLOTS

#define MARK__MARKER(name) "__markpatch1_slot." name
/* The wish starts as off, so that a loader that writes only the slots gets its own probe and not the built-in one. */
#define MARK__FIRST_WISH MARKPATCH_WISH_OFF
#define MARK__CALL_SYMBOL(name) ".ifndef __mark_" name "_call\n__mark_" name "_call:\n.endif\n"

#define MARK__SLOT(symbol, label) MARK__LABEL(symbol) MARK__POINTER label "\n"
#define MARK__INLINE_PATH_0 ""
#define MARK__INLINE_PATH_1 "4:\n" MARK__PAD MARK__JUMP " %l[mark__inline]\n"
#define MARK__INLINE_SLOT_0(name) MARK__POINTER "0\n"
#define MARK__INLINE_SLOT_1(name) MARK__SLOT("__mark_" name "_jump_inline", "4b")

/* The jump and its landing pads are in assembly, not a computed goto. So the compiler cannot fold the jump, hoist
 * its load, or share it between markers. */
#define MARK__ASM_GOTO(name, has_inline)                                              \
    __asm__ __inline goto(                                                          \
        MARK__LABEL("__mark_kprobe_" name) "21:\n" MARK__SLOT_JUMP                     \
        "3:\n" MARK__PAD MARK__JUMP " %l[mark__on]\n"                                 \
        MARK__INLINE_PATH_##has_inline                                                \
        "5:\n" MARK__PAD                                                              \
        ".pushsection .data.markpatch_slots,\"aw?\",%%progbits\n"                     \
        ".balign " MARK__POINTER_SIZE "\n7:\n"                                        \
        MARK__SLOT("__mark_" name "_jump_over", "5b")                                 \
        MARK__SLOT("__mark_" name "_jump_call", "3b")                                 \
        MARK__INLINE_SLOT_##has_inline(name) MARK__POINTER "5b\n.popsection\n"        \
        MARK__RECORD("%%", MARKPATCH_SLOT, #has_inline, "9b - 8b", name, "21b", "%l[mark__on]", "7b - .") \
        : : : MARK__SLOT_SCRATCH : MARK__TARGETS_##has_inline)
#define MARK__TARGETS_0 mark__on
#define MARK__TARGETS_1 mark__on, mark__inline
#define MARK__IF_INLINE_TARGET_1(...) __VA_ARGS__
#define MARK__WANTS_INLINE(marker) (mark__way == MARK__BY_INLINE)

#else

#define MARK__MARKER(name) "__markpatch1_nop." name
#define MARK__FIRST_WISH MARKPATCH_WISH_AS_SITES
#define MARK__CALL_SYMBOL(name) ""

#define MARK__ASM_GOTO(name, has_inline)                                              \
    __asm__ __inline goto(                                                          \
        MARK__LABEL("__mark_kprobe_" name) MARK__NOP_SITE                             \
        MARK__RECORD("%%", MARK__NOP_KIND, #has_inline, "2b - 21b", name, "21b", "%l[mark__on]", MARK__NOP_DETAIL) \
        : : : : mark__on)
#define MARK__IF_INLINE_TARGET_1(...)
#define MARK__WANTS_INLINE(marker) __atomic_load_n(&(marker)->run_inline, __ATOMIC_RELAXED)

#endif
#define MARK__IF_INLINE_TARGET_0(...)

/* The values of mark__way, which says how control reached the call path. */
#define MARK__BY_CALL 1
#define MARK__BY_INLINE 2
#define MARK__BY_TRACER 3

#if defined(__cplusplus) && defined(__clang__) && (__clang_major__ < 17 || defined(__cpp_impl_coroutine))
/* clang allows no asm goto in a coroutine. Before version 17, it also assumes that an asm goto can reach the labels
 * of every other one in the function, so it rejects a destructor between two. Each site therefore gets its own
 * function. */
#if __clang_major__ < 17
#define MARK__ALWAYS_INLINED __attribute__((__always_inline__))
#define MARK__INLINED_HERE
#else /* at the call, the attribute is also allowed in a function that has a target attribute */
#define MARK__ALWAYS_INLINED
#define MARK__INLINED_HERE [[_Clang::__always_inline__]]
#endif
#define MARK__SWITCH(name, has_inline)                                                \
    struct mark__site {                                                               \
        static MARK__ALWAYS_INLINED __attribute__((__no_instrument_function__)) int way() \
        {                                                                             \
            MARK__ASM_GOTO(name, has_inline);                                         \
            return 0;                                                                 \
        mark__on:                                                                     \
            return MARK__BY_CALL;                                                     \
            MARK__IF_INLINE_TARGET_##has_inline(mark__inline: return MARK__BY_INLINE;) \
        }                                                                             \
    };                                                                                \
    MARK__INLINED_HERE switch (mark__site::way()) {                                   \
    case MARK__BY_CALL: goto mark__on;                                                \
    MARK__IF_INLINE_TARGET_##has_inline(case MARK__BY_INLINE: goto mark__inline;)     \
    default: break;                                                                   \
    }
#else
#define MARK__SWITCH(name, has_inline) MARK__ASM_GOTO(name, has_inline);
#endif
#define MARK__LABELS(has_inline) mark__on MARK__IF_INLINE_TARGET_##has_inline(, mark__inline)

#ifdef __clang__
#define MARK__COLD
#else
#define MARK__COLD __attribute__((__cold__))
#endif

/* Emits the use record and, once for each name, the struct markpatch_marker.
 *
 * This is a basic asm statement, so the % and braces of a format have no special meaning. gcc assumes that a basic
 * asm clobbers memory, so it goes on the call path. Quoting the format twice stores its C spelling, whichever
 * escapes the assembler knows. The strings are not mergeable, because GNU ld misreads a PC-relative REL reference to
 * a merged string.
 */
#define MARK__DESCRIBE(name, format)                                                  \
    __asm__ __inline(                                                               \
        "21:\n.pushsection .rodata.markpatch,\"a?\",%progbits\n"                       \
        "2: .asciz " MARK__TEXT(MARK__TEXT(format)) "\n"                              \
        "3: .asciz " MARK__TEXT(MARK__TEXT(__FILE__)) "\n.popsection\n"               \
        MARK__RECORD("%", MARKPATCH_USE, "0", "0", name, "21b", "2b", "3b - .")        \
        MARK__ONCE(".data.markpatch", MARK__MARKER(name), MARK__POINTER_SIZE)         \
        MARK__CALL_SYMBOL(name) MARK__POINTER "__mark_empty_function, __mark_empty_function, 0, 0\n" \
        ".long 8\n.byte " MARK__TEXT(MARK__FIRST_WISH) ", 0, 0, 0\n"                  \
        ".asciz \"" name "\"\n.popsection\n.endif\n" MARK__DEFINE_SEMAPHORE(name))

/* Opens the definition of writable data that a module has once; .popsection and .endif close it. */
#define MARK__ONCE(section, symbol, alignment)                                        \
    ".ifndef " symbol "\n.pushsection " section ",\"awG\",%progbits," symbol ",comdat\n" \
    ".weak " symbol "\n.hidden " symbol "\n.balign " alignment "\n" symbol ":\n"

#include "calls.h"

#ifdef MARK_USDT
#include "usdt.h"
#else
#define MARK__USDT_FLAG 0
#define MARK__DEFINE_SEMAPHORE(name) ""
#define MARK__IS_TRACED(name) 0
#define MARK__HIT MARK__CALL_PROBES
#endif

/* One site and its call path. The site jumps to mark__on, and with MARK_USDT a raised semaphore also leads in. */
#define MARK__SITE(name, has_inline, probe, ...)                                      \
    __extension__({                                                                   \
        __label__ MARK__LABELS(has_inline);                                           \
        int mark__way __attribute__((__unused__));                                    \
        MARK__SWITCH(name, has_inline)                                                \
        if (MARK__IS_TRACED(name)) {                                                  \
            mark__way = MARK__BY_TRACER;                                              \
            if (0) { mark__on: MARK__COLD; mark__way = MARK__BY_CALL; }               \
            MARK__IF_INLINE_TARGET_##has_inline(                                      \
                if (0) { mark__inline: MARK__COLD; mark__way = MARK__BY_INLINE; })    \
            MARK__DESCRIBE(name, MARK__FIRST(__VA_ARGS__, ~));                        \
            MARK__HIT(name, has_inline, probe, __VA_ARGS__)                           \
        }                                                                             \
        (void)0;                                                                      \
    })

/* Keeps markers off while the compiler evaluates a constexpr function. */
#if defined(__cplusplus) && __cplusplus > 201703L
#define MARK__AT_RUN_TIME if (!__builtin_is_constant_evaluated())
#else
#define MARK__AT_RUN_TIME
#endif

#define MARK__CHECKED_SITE(name, has_inline, probe, ...)                              \
    do {                                                                              \
        MARK__CHECK_FORMAT(__VA_ARGS__)                                               \
        MARK__AT_RUN_TIME MARK__SITE(name, has_inline, probe, __VA_ARGS__);           \
    } while (0)

#endif
