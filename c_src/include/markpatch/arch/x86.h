/* The definitions that x86-64 and i386 share. arch.h describes them. Internal. */
#ifndef MARKPATCH_ARCH_X86_H
#define MARKPATCH_ARCH_X86_H

/* "test $rel32, %eax" and "jmp rel32" differ in their first byte only. Instructions are
 * written as bytes or in both dialects so that -masm=intel works. */
#define MARK__TEST_OR_JUMP "21: .byte 0xa9\n.long %l[mark__on] - . - 4\n2:\n"
#ifdef __KERNEL__
/* This alternative is never chosen. It shows objtool a jump to the call path, so that the path gets unwind entries. */
#include <asm/alternative.h>
#include <asm/cpufeatures.h>
#define MARK__NOP_SITE ALTERNATIVE(MARK__TEST_OR_JUMP, "jmp %l[mark__on]", ALT_NOT(X86_FEATURE_ALWAYS))
#else
#define MARK__NOP_SITE MARK__TEST_OR_JUMP
#endif
/* A USDT note needs the AT&T form of a register in either dialect. */
#define MARK__USDT_PLACE(offset, base) offset "({" base "|%%" base "})"
#define MARK__NOP_KIND MARKPATCH_NOP
#define MARK__NOP_DETAIL "0"
#define MARK__JUMP "jmp"
#define MARK__ACQUIRE ""

#if defined(__CET__) && (__CET__ & 1)
#define MARK__PAD MARK__ENDBR
#endif

/* Emits functions that are written in AT&T syntax, in a COMDAT group of this name. */
#define MARK__ASSEMBLY_GROUP(name, text)                                                          \
    ".ifndef " name "\n.pushsection .text." name ",\"axG\",@progbits," name ",comdat\n"           \
    MARK__IN_ATT_SYNTAX(text) ".popsection\n.endif\n"
#ifdef __clang__
#define MARK__IN_ATT_SYNTAX(text) ".att_syntax\n" text
#else
/* No macro reveals -masm=intel, but "push 1" takes two bytes only in that dialect. The push is never executed. */
#define MARK__IN_ATT_SYNTAX(text)                                                                 \
    "2: push 1\n3:\n.set .Lmark_is_intel, 3b - 2b == 2\n.att_syntax\n" text                       \
    ".if .Lmark_is_intel\n.intel_syntax noprefix\n.endif\n"
#endif
#define MARK__ASSEMBLY_FUNCTION(name, text)                                                       \
    ".balign 16\n.weak " name "\n.hidden " name "\n.type " name ", @function\n" name ":\n"        \
    ".cfi_startproc\n" text ".cfi_endproc\n.size " name ", . - " name "\n"

#ifdef MARKPATCH_INTERNALS

#define MACHINE_CLOCKSOURCE "tsc\n"

/* The ways in which the probe dispatcher can save the vector state. */
#define STATE_FNSAVE 0
#define STATE_FXSAVE 1
#define STATE_XSAVE 2
#define STATE_XSAVEC 3
#define STATE_IN_USE 4 /* xsavec too, and xgetbv tells which parts are in use */
#define STATE_MASK 0x800e7 /* x87, SSE, AVX, AVX-512 and APX: what a C function may change */

#ifndef __ASSEMBLER__

static inline uint64_t machine_ticks(void)
{
    return __builtin_ia32_rdtsc();
}

static inline bool machine_site_forms(uintptr_t code, unsigned width, uintptr_t target, struct site_forms *forms)
{
    int32_t distance;

    if (width != 5)
        return false;
    __builtin_memcpy(&distance, (void *)(code + 1), sizeof distance);
    *forms = (struct site_forms){code, 1, 0xa9, 0xe9};
    return code + 5 + (uintptr_t)distance == target;
}

/* Returns the bits of the double that is nearest to an 80-bit x87 number. */
static inline uint64_t double_of_extended(const unsigned char *bytes)
{
    uint64_t mantissa;

    __builtin_memcpy(&mantissa, bytes, sizeof mantissa);
    return nearest_double((unsigned)bytes[9] << 8 | bytes[8], mantissa << 1);
}

static inline void cpuid(unsigned leaf, unsigned part, unsigned out[4])
{
    __asm__("cpuid" : "=a"(out[0]), "=b"(out[1]), "=c"(out[2]), "=d"(out[3]) : "a"(leaf), "c"(part));
}

static inline unsigned machine_vector_state(void)
{
    enum { apx_part = 19 };
    unsigned out[4];
    unsigned size = 576;
    int has_short_masks, has_apx;

    cpuid(1, 0, out);
    if (!(out[2] >> 27 & 1))
        return size | (out[3] >> 24 & 1 ? STATE_FXSAVE : STATE_FNSAVE);
    for (unsigned part = 2; part <= apx_part; part++) {
        if (!(STATE_MASK >> part & 1))
            continue;
        cpuid(13, part, out);
        if (out[0] + out[1] > size)
            size = (out[0] + out[1] + 63) & ~63u;
    }
    has_apx = out[0] != 0; /* only xsave saves its registers */
    cpuid(7, 0, out);
    has_short_masks = (out[1] >> 16 & 1) && !(out[1] >> 30 & 1); /* AVX-512 without kmovq */
    cpuid(13, 1, out);
    if ((out[0] & 6) == 6 && !has_short_masks && !has_apx)
        return size | STATE_IN_USE;
    return size | (out[0] & 2 ? STATE_XSAVEC : STATE_XSAVE);
}

#endif

#endif
#endif
