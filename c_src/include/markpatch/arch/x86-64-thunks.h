/* The unseen call on x86-64. Internal.
 *
 * A call instruction would overwrite the red zone, and moving the stack pointer past it would make the function's
 * unwind entry wrong. So the site jumps, with its struct markpatch_unseen in %r11, and the thunk jumps back.
 */
#ifndef MARKPATCH_ARCH_X86_64_THUNKS_H
#define MARKPATCH_ARCH_X86_64_THUNKS_H

#pragma GCC system_header /* silences -Winline for the functions that are meant not to be inlined */

#define MARK__SCRATCH "rax, rcx, rdx, rsi, rdi, r8, r9, r10"
#define MARK__PRESERVED "rbx, r12, r13, r14, r15"
#define MARK__REGISTER_NAMES MARK__SCRATCH ", " MARK__PRESERVED ", rsp, rbp"
#define MARK__REGISTER_ALIASES ""
#define MARK__WHOLE_REGISTER "V"
#define MARK__START_LIST(fields, words) (fields[0] = 48 | 176ul << 32, fields[1] = words) /* no registers are left */

/* Jumps to a thunk. The jz is never taken, but shows tools that analyse the code that execution resumes at label 8. */
#define MARK__AROUND(jump, marker)                                                                \
    "lea {7f(%%rip), %%r11|r11, [rip + 7f]}\ntest {%%r11, %%r11|r11, r11}\njz 8f\n" jump          \
    "8: mov {" marker "(%%rip), %%r11|r11, [rip + " marker "]}\n"

/* A thunk's frame holds the registers in the order of MARK__REGISTER_NAMES, the resume address, and the red zone. */
#define MARK__THUNK(name, save, restore)                                                          \
    MARK__ASSEMBLY_FUNCTION(name, ".cfi_def_cfa %rsp, 0\n"                                        \
    /* The return address is %r11 plus the signed word there. */                                  \
    ".cfi_escape 0x16, 16, 12, 0x7b, 0, 0x12, 0x94, 4, 0x08, 32, 0x24, 0x08, 32, 0x26, 0x22\n"    \
    "lea -256(%rsp), %rsp\n.cfi_def_cfa_offset 256\n"                                             \
    MARK__EACH_SAVED(0, MARK__SCRATCH, "mov %\\name, .Lmark_at(%rsp)")                            \
    /* Stores are costly, so save the other registers only if one holds an argument: its number has bit 3. */ \
    "movabs $0x0808080808080800, %rax\ntest %rax, 8(%r11)\njz 4f\n"                               \
    MARK__EACH_SAVED(64, MARK__PRESERVED, "mov %\\name, .Lmark_at(%rsp)")                         \
    "lea 256(%rsp), %rax\nmov %rax, 104(%rsp)\n"                                                  \
    "4: mov %rbp, 112(%rsp)\n"                                                                    \
    "movslq (%r11), %rax\nadd %r11, %rax\nmov %rax, 120(%rsp)\n"                                  \
    ".cfi_offset %rbp, -144\n.cfi_offset %rip, -136\n"                                            \
    "lea 112(%rsp), %rbp\n.cfi_def_cfa %rbp, 144\n"                                               \
    "mov %r11, %rdi\nmov %rsp, %rsi\n"                                                            \
    save "lea -80(%rsi), %rdx\ncall __markpatch1_deliver\n" restore                                 \
    MARK__EACH_SAVED(0, MARK__SCRATCH, "mov .Lmark_at - 112(%rbp), %\\name")                      \
    "mov 8(%rbp), %r11\n.cfi_register %rip, %r11\n"                                               \
    "leave\n.cfi_def_cfa %rsp, 136\n.cfi_same_value %rbp\n"                                       \
    "lea 136(%rsp), %rsp\n.cfi_def_cfa_offset 0\n"                                                \
    ".byte 0x3e\njmp *%r11\n") /* notrack, so label 8 needs no landing pad */

/* The shield's personality routine returns _URC_FATAL_PHASE1_ERROR, which stops any exception. */
#define MARK__SHIELD                                                                              \
    MARK__ASSEMBLY_FUNCTION("__markpatch1_shield",                                                \
        ".cfi_personality 0x1b, __markpatch1_personality\n"                                       \
        "push %rbp\n.cfi_def_cfa_offset 16\n.cfi_offset %rbp, -16\nmov %rsp, %rbp\n"              \
        "call __markpatch1_deliver_all\npop %rbp\n.cfi_def_cfa_offset 8\nret\n")                  \
    MARK__ASSEMBLY_FUNCTION("__markpatch1_personality", MARK__ENDBR "mov $3, %eax\nret\n")

#define MARK__X87 "st", "st(1)", "st(2)", "st(3)", "st(4)", "st(5)", "st(6)", "st(7)"
#define MARK__LOW_XMM "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5"
#define MARK__HIGH_XMM "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15"

#ifdef __clang__

/* clang saves a live vector register itself, on the call path alone. */
#define MARK__THUNKS                                                                              \
    MARK__ASSEMBLY_GROUP("__markpatch1_thunk2", \
                         MARK__THUNK("__markpatch1_thunk2", "sub $80, %rsp\nand $-16, %rsp\n", "")) \
    MARK__ASSEMBLY_GROUP("__markpatch1_shield", MARK__SHIELD)
#define MARK__ENTER_THUNK(marker) MARK__AROUND("jmp __markpatch1_thunk2\n", marker)
#define MARK__UNSEEN_CLOBBERS                                                                     \
    , "r11", MARK__X87, MARK__LOW_XMM, MARK__HIGH_XMM, "xmm16", "xmm17", "xmm18", "xmm19",        \
    "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25", "xmm26", "xmm27", "xmm28", "xmm29", "xmm30", "xmm31", \
    "k0", "k1", "k2", "k3", "k4", "k5", "k6", "k7", "mm0", "mm1", "mm2", "mm3", "mm4", "mm5", "mm6", "mm7" MARK__APX
#if __clang_major__ >= 19 /* any function may use these, by a target attribute */
#define MARK__APX \
    , "r16", "r17", "r18", "r19", "r20", "r21", "r22", "r23", "r24", "r25", "r26", "r27", "r28", "r29", "r30", "r31"
#else
#define MARK__APX
#endif

#else

/* gcc would keep values out of a clobbered register on every path. So the thunk saves the six vector registers that
 * gcc uses first, and only the others are clobbered. Saving more would make a hit slower than XRay's. */
#define MARK__EACH_XMM(move) ".irp n, 0, 1, 2, 3, 4, 5\n" move "\n.endr\n"
#define MARK__SSE_THUNK                                                                           \
    MARK__THUNK("__markpatch1_thunk2_sse",                                                         \
                "sub $80 + 96, %rsp\nand $-16, %rsp\n" MARK__EACH_XMM("movaps %xmm\\n, 16 * \\n(%rsp)"), \
                MARK__EACH_XMM("movaps 16 * \\n(%rsp), %xmm\\n"))

/* The mask 0xe6 selects SSE, AVX and AVX-512, whose state ends at byte 2,688. xsave does not fill all of the header
 * at byte 512, so the thunk clears it first. */
#define MARK__VECTOR_STATE(move) "mov $0xe6, %eax\nxor %edx, %edx\n" move " (%rsp)\n"
#define MARK__AVX_THUNK                                                                           \
    MARK__THUNK("__markpatch1_thunk2_avx",                                                         \
                "sub $80 + 2688, %rsp\nand $-64, %rsp\n"                                               \
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7\nmovq $0, 512 + 8 * \\n(%rsp)\n.endr\n" MARK__VECTOR_STATE("xsave"), \
                MARK__VECTOR_STATE("xrstor"))

#define MARK__THUNKS                                                                              \
    MARK__ASSEMBLY_GROUP("__markpatch1_thunk2_sse", MARK__SSE_THUNK MARK__AVX_THUNK)              \
    MARK__ASSEMBLY_GROUP("__markpatch1_shield", MARK__SHIELD)

/* Chooses the thunk. %d prints an operand twice only in a function that may use AVX, as by a target attribute. */
#define MARK__ENTER_THUNK(marker) \
    MARK__AROUND(".ifc %0,%d0\njmp __markpatch1_thunk2_sse\n.else\njmp __markpatch1_thunk2_avx\n.endif\n", marker)

/* A function whose target attribute removes SSE or the x87 cannot name their registers, so it makes plain calls.
 * MARK__CAN_HIDE detects such a function because gcc will not inline this one into it. */
extern __inline __attribute__((__gnu_inline__, __const__, __no_instrument_function__)) int
markpatch_same(int mark__value)
{
    return mark__value;
}
#if __GNUC__ >= 14
/* A function whose target attribute adds APX makes plain calls too. gcc inlines this one only into such a function. */
extern __inline __attribute__((__gnu_inline__, __const__, __no_instrument_function__, __target__("apxf"))) int
markpatch_same_with_apx(int mark__value)
{
    return mark__value;
}
#define MARK__CAN_HIDE (__builtin_constant_p(markpatch_same(1)) && !__builtin_constant_p(markpatch_same_with_apx(1)))
#else
#define MARK__CAN_HIDE __builtin_constant_p(markpatch_same(1))
#endif

/* Under -fipa-ra, a caller that uses AVX would keep values in registers that the marked function seems to preserve,
 * although the thunk does not save their upper halves. So this clobbers those registers on a dead-end path that is
 * never taken. */
#define MARK__UNSEEN_STATEMENT(text, ...)                                                         \
    {                                                                                             \
        __label__ mark__nowhere;                                                                  \
        __asm__ __inline goto(text : : __VA_ARGS__ : "memory", "cc", "r11", MARK__X87, MARK__HIGH_XMM : mark__nowhere); \
        if (0) {                                                                                  \
        mark__nowhere:                                                                            \
            __asm__ __volatile__("" : : : MARK__LOW_XMM);                                         \
            __builtin_unreachable();                                                              \
        }                                                                                         \
    }

#endif

#endif
