/* The unseen call on AArch64. Internal.
 *
 * The site puts its struct markpatch_unseen in x14, and copies its link register to x15. The thunk restores the link
 * register before it returns, so the function's unwind entry is right at every instruction. A linker's veneer may
 * use x16 and x17.
 */
#ifndef MARKPATCH_ARCH_AARCH64_THUNKS_H
#define MARKPATCH_ARCH_AARCH64_THUNKS_H

#pragma GCC system_header /* silences -Winline for the functions that are meant not to be inlined */

#define MARK__REGISTER_NAMES                                                                      \
    "x0, x1, x2, x3, x4, x5, x6, x7, x8, x9, x10, x11, x12, x13, x18, x19, x20, x21, x22, x23, "  \
    "x24, x25, x26, x27, x28, x30, x29"
#define MARK__REGISTER_ALIASES ""
#define MARK__WHOLE_REGISTER "x"
#define MARK__START_LIST(fields, words) (fields[0] = words, fields[3] = 0) /* no registers are left */
#define MARK__ENTER_THUNK(marker)                                                                 \
    "adrp x16, " marker "\nldr x16, [x16, :lo12:" marker "]\n"                                    \
    "adrp x14, 7f\nadd x14, x14, :lo12:7f\nmov x15, x30\nbl __markpatch1_thunk2\n8:\n"
#define MARK__UNSEEN_CLOBBERS , "x14", "x15", "x16", "x17"

#define MARK__SCRATCH_PAIRS(move)                                                                 \
    move " x0, x1, [sp]\n" move " x2, x3, [sp, 16]\n" move " x4, x5, [sp, 32]\n"                  \
    move " x6, x7, [sp, 48]\n" move " x8, x9, [sp, 64]\n" move " x10, x11, [sp, 80]\n"            \
    move " x12, x13, [sp, 96]\n" move " x18, x19, [sp, 112]\n"
#define MARK__SIXTEEN(move) ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n" move "\n.endr\n"
#define MARK__THIRTY_TWO(move) \
    MARK__SIXTEEN(move) ".irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31\n" move "\n.endr\n"

/* The thunk's frame holds the registers in the order of MARK__REGISTER_NAMES, and then the resume address.
 *
 * Any function can use SVE through a target attribute, so the thunk saves the SVE registers if the processor has
 * them. It finds that out from an ID register, which Linux emulates slowly, and caches the answer plus one. It
 * cannot call getauxval, which could clobber the very registers that it has to save.
 */
#define MARK__THUNKS                                                                              \
    ".ifndef __markpatch1_thunk2\n"                                                                \
    ".pushsection .bss.__markpatch1_thunk2,\"awG\",%nobits,__markpatch1_thunk2,comdat\n"            \
    ".Lmark_has_sve: .zero 1\n.popsection\n"                                                      \
    ".pushsection .text.__markpatch1_thunk2,\"axG\",%progbits,__markpatch1_thunk2,comdat\n"         \
    ".arch_extension sve\n.balign 4\n.weak __markpatch1_thunk2\n.hidden __markpatch1_thunk2\n"      \
    ".type __markpatch1_thunk2, %function\n__markpatch1_thunk2:\n"                                  \
    ".cfi_startproc\n.cfi_return_column 17\n.cfi_register 17, 30\n.cfi_register 30, 15\n"         \
    "hint #34\n" /* bti c */                                                                      \
    "sub sp, sp, 224\n.cfi_def_cfa_offset 224\n" MARK__SCRATCH_PAIRS("stp")                       \
    "stp x20, x21, [sp, 128]\nstp x22, x23, [sp, 144]\nstp x24, x25, [sp, 160]\n"                 \
    "stp x26, x27, [sp, 176]\nstp x28, x15, [sp, 192]\nstp x29, x30, [sp, 208]\n"                 \
    ".cfi_offset 30, -24\n.cfi_offset 29, -16\n.cfi_offset 17, -8\n"                              \
    "add x29, sp, 208\n.cfi_def_cfa 29, 16\n"                                                     \
    "mov x0, x14\nmov x1, sp\nsub sp, sp, 80\n"                                                                 \
    "adrp x2, .Lmark_has_sve\nldrb w3, [x2, :lo12:.Lmark_has_sve]\ncbnz w3, 2f\n"                 \
    "mrs x3, id_aa64pfr0_el1\nubfx x3, x3, 32, 4\nadd w3, w3, 1\nstrb w3, [x2, :lo12:.Lmark_has_sve]\n" \
    "2: mov x2, sp\ncmp w3, 1\nb.ne 3f\n"                                                          \
    "sub sp, sp, 512\n" MARK__THIRTY_TWO("str q\\n, [sp, 16 * \\n]")                              \
    "bl __markpatch1_deliver\n" MARK__THIRTY_TWO("ldr q\\n, [sp, 16 * \\n]") "b 4f\n"               \
    "3: addvl sp, sp, -32\n" MARK__THIRTY_TWO("str z\\n, [sp, \\n, mul vl]")                      \
    "addvl sp, sp, -3\n" MARK__SIXTEEN("str p\\n, [sp, \\n, mul vl]")                             \
    "rdffr p0.b\nstr p0, [sp, 16, mul vl]\n"                                                      \
    "bl __markpatch1_deliver\n"                                                                     \
    "ldr p0, [sp, 16, mul vl]\nwrffr p0.b\n" MARK__SIXTEEN("ldr p\\n, [sp, \\n, mul vl]")         \
    "addvl sp, sp, 3\n" MARK__THIRTY_TWO("ldr z\\n, [sp, \\n, mul vl]")                           \
    "4: sub sp, x29, 208\n.cfi_def_cfa sp, 224\n" MARK__SCRATCH_PAIRS("ldp")                      \
    "ldr x30, [sp, 200]\nldp x29, x17, [sp, 208]\n"                                               \
    ".cfi_same_value 29\n.cfi_same_value 30\n.cfi_same_value 17\n"                                \
    "add sp, sp, 224\n.cfi_def_cfa_offset 0\nret x17\n"                                           \
    ".cfi_endproc\n.size __markpatch1_thunk2, . - __markpatch1_thunk2\n.popsection\n.endif\n" MARK__SHIELD

/* The shield's personality routine returns _URC_FATAL_PHASE1_ERROR, which stops any exception. */
#define MARK__SHIELD                                                                              \
    MARK__ASSEMBLY_FUNCTION("__markpatch1_shield",                                                \
        ".cfi_personality 0x1b, __markpatch1_personality\nstp x29, x30, [sp, -16]!\n"             \
        ".cfi_def_cfa_offset 16\n.cfi_offset 29, -16\n.cfi_offset 30, -8\nmov x29, sp\n"          \
        "bl __markpatch1_deliver_all\n"                                                           \
        "ldp x29, x30, [sp], 16\n.cfi_def_cfa_offset 0\n.cfi_restore 29\n.cfi_restore 30\nret\n") \
    MARK__ASSEMBLY_FUNCTION("__markpatch1_personality", "mov w0, 3\nret\n")

/* Only the compiler can leave streaming mode or save ZA for a call, so a function whose target attribute adds SME
 * makes plain calls. MARK__CAN_HIDE detects such a function because this one is inlined into no other kind. */
#if __clang_major__ >= 17 || __GNUC__ >= 14
extern __inline __attribute__((__gnu_inline__, __const__, __no_instrument_function__, __target__("+sme"))) int
markpatch_same_with_sme(int mark__value)
{
    return mark__value;
}
#define MARK__CAN_HIDE !__builtin_constant_p(markpatch_same_with_sme(1))
#endif

#endif
