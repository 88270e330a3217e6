/* Implements MARK_USDT, which makes each site the USDT probe mark:NAME as well. Internal.
 *
 * The USDT probe is on the call path, behind a semaphore that a tracer raises, so the arguments are still not
 * evaluated while nobody listens. They are copied to the stack first, because on a 32-bit machine only a memory
 * operand can describe a 64-bit value.
 */
#ifndef MARKPATCH_USDT_H
#define MARKPATCH_USDT_H

#include "pieces.h"

#define MARK__USDT_FLAG MARKPATCH_HAS_USDT

#define MARK__SEMAPHORE(name) "__markpatch1_semaphore." name
#define MARK__DEFINE_SEMAPHORE(name) \
    MARK__ONCE(".probes", MARK__SEMAPHORE(name), "2") ".short 0\n.popsection\n.endif\n"

/* The kernel raises a semaphore in the first writable mapping of its page of the file. lld and mold map one page
 * both for RELRO and for the data that follows, so the semaphores start a page of their own. */
__asm__(".ifndef __markpatch1_semaphores\n"
        ".pushsection .probes,\"awGR\",%progbits,__markpatch1_semaphores,comdat\n"
        ".weak __markpatch1_semaphores\n"
        ".hidden __markpatch1_semaphores\n"
        ".balign " MARK__LARGEST_PAGE "\n"
        "__markpatch1_semaphores: .short 0\n"
        ".popsection\n"
        ".endif\n");

#define MARK__IS_TRACED(name)                                                              \
    __builtin_expect(({                                                                    \
        volatile unsigned short *mark__semaphore;                                          \
        __asm__(MARK__ADDRESS(MARK__SEMAPHORE(name)) : MARK__ADDRESS_REGISTER(mark__semaphore)); \
        *mark__semaphore != 0;                                                             \
    }), 0)

/* MARK__DECLARE_GIVEN declares a variable for an argument, and MARK__PROMOTED is the type that printf would receive.
 * MARK__SIZE is a size, negative for a signed integer. A double is described by its bits, as "8@", because gdb 13
 * cannot parse a probe that has an "8f@". */
#ifdef __cplusplus
extern "C++" {
namespace markpatch_usdt {
template <class T> auto promote(T value, int) -> decltype(+value);
template <class T> T promote(T, long);
double promote(float, int);
template <class T> struct sign { enum { value = 1 }; };
template <> struct sign<int> { enum { value = -1 }; };
template <> struct sign<long> { enum { value = -1 }; };
template <> struct sign<long long> { enum { value = -1 }; };
template <class T> struct promoted { typedef decltype(promote(*static_cast<T *>(nullptr), 0)) type; };
/* Used only for its return type, because decltype cannot take a lambda. */
template <class T> static inline T *pointer_to(T) { return nullptr; }
template <class T> T target(T *);
}
}
#define MARK__DECLARE_GIVEN(n, value)                                          \
    auto mark__typed##n = false ? markpatch_usdt::pointer_to(value) : nullptr; \
    decltype(markpatch_usdt::target(mark__typed##n)) mark__given##n;
#define MARK__PROMOTED(given) typename markpatch_usdt::promoted<decltype(given)>::type
#define MARK__SIZE(copy) (markpatch_usdt::sign<decltype(copy)>::value * static_cast<int>(sizeof(copy)))
#else
#define MARK__DECLARE_GIVEN(n, value) __typeof__((void)0, (value)) mark__given##n;
#define MARK__PROMOTED(given) \
    __typeof__(__builtin_choose_expr(__builtin_types_compatible_p(__typeof__(given), float), 0.0, 1 ? given : 0))
#define MARK__SIZE(copy) _Generic(copy, int: -1, long: -1, long long: -1, default: 1) * (int)sizeof(copy)
#endif
#define MARK__EVALUATE(n, value) mark__given##n = (value),
#define MARK__PROMOTE(n, value) MARK__PROMOTED(mark__given##n) mark__arg##n = mark__given##n;

/* The copies are gathered in one structure, so that one register and some constants describe them all. */
#define MARK__FIELD(n, value) __typeof__(mark__arg##n) arg##n;
#define MARK__VALUE(n, value) , mark__arg##n
#define MARK__OPERAND(n, value) \
    , [size##n] "n"(MARK__SIZE(mark__arg##n)), [at##n] "n"(__builtin_offsetof(struct mark__block, arg##n))
#define MARK__OPERAND_TEXT(n, value) "%c[size" #n "]@" MARK__USDT_PLACE("%c[at" #n "]", "%[block]")
#define MARK__PASS(n, value) , mark__given##n

/* Evaluates the arguments and makes the hit in one full expression, so that temporaries live until the probes have
 * run. */
#define MARK__HIT(name, has_inline, probe, ...)                                            \
    {                                                                                      \
        MARK__EACH(MARK__DECLARE_GIVEN, __VA_ARGS__)                                       \
        MARK__QUIETLY(MARK__EACH(MARK__EVALUATE, __VA_ARGS__)                              \
                      MARK__HIT_WITH_GIVEN(name, has_inline, probe, __VA_ARGS__);)         \
    }
#define MARK__HIT_WITH_GIVEN(name, has_inline, probe, ...)                                 \
    ({                                                                                     \
        MARK__EACH(MARK__PROMOTE, __VA_ARGS__)                                             \
        struct mark__block { char first; MARK__EACH(MARK__FIELD, __VA_ARGS__) } mark__copies = \
            {0 MARK__EACH(MARK__VALUE, __VA_ARGS__)};                                      \
        __asm__ __volatile__ __inline(                                                     \
            "21: nop\n.pushsection .note.stapsdt,\"?\",%%note\n.balign 4\n"                 \
            ".long 8, 3f - 2f, 3\n.asciz \"stapsdt\"\n"                                    \
            "2: " MARK__POINTER "21b, _.stapsdt.base, " MARK__SEMAPHORE(name) "\n"          \
            ".asciz \"mark\", \"" name "\", \"" MARK__EACH_WITH(" ", MARK__OPERAND_TEXT, __VA_ARGS__) "\"\n" \
            "3: .balign 4\n.popsection\n"                                                  \
            ".ifndef _.stapsdt.base\n"                                                     \
            ".pushsection .stapsdt.base,\"aGR\",%%progbits,.stapsdt.base,comdat\n"         \
            ".weak _.stapsdt.base\n.hidden _.stapsdt.base\n_.stapsdt.base: .byte 0\n"      \
            ".popsection\n.endif\n"                                                        \
            : : [block] "r"(&mark__copies) MARK__EACH(MARK__OPERAND, __VA_ARGS__) : "memory"); \
        if (mark__way != MARK__BY_TRACER)                                                  \
            MARK__CALL_PROBES(name, has_inline, probe,                                     \
                              MARK__FIRST(__VA_ARGS__, ~) MARK__EACH(MARK__PASS, __VA_ARGS__)) \
    })

#endif
