/* The unseen call on Arm and Thumb-2. All of it assembles in either mode. Internal.
 *
 * The site pushes r0, ip and lr. It then puts its struct markpatch_unseen in r0, and a linker's veneer may use ip.
 */
#ifndef MARKPATCH_ARCH_ARM_THUNKS_H
#define MARKPATCH_ARCH_ARM_THUNKS_H

#define MARK__REGISTER_NAMES "r0, r1, r2, r3, r4, r5, r6, r7, r8, r9, r10, r11, r12, sp, lr"
#define MARK__REGISTER_ALIASES ".set .Lmark_sl, .Lmark_r10\n.set .Lmark_fp, .Lmark_r11\n.set .Lmark_ip, .Lmark_r12\n"
#define MARK__WHOLE_REGISTER ""
#define MARK__START_LIST(fields, words) (fields[0] = words)
#define MARK__ENTER_THUNK(marker)                                                                 \
    "push {r0, ip, lr}\n" MARK__ADDRESS_IN("r0", marker) "ldr r0, [r0]\n"                         \
    MARK__ADDRESS_IN("r0", "7f") "bl __markpatch1_thunk2\n8: pop {r0, ip, lr}\n"
#define MARK__UNSEEN_CLOBBERS

/* The thunk's frame holds r0 to pc as they were before the site's push, so one unwind instruction restores them all.
 *
 * Any function can use the vector registers through a target attribute, so the thunk saves those that the processor
 * has. It saves d0 to d7 if AT_HWCAP has the VFP bit, and d16 to d31 if it has NEON or VFPD32. vpush and vpop are
 * written as numbers, because the assembler accepts them only for a processor that has them.
 */
#define MARK__THUNKS                                                                              \
    MARK__ASSEMBLY_FUNCTION("__markpatch1_thunk2",                                                \
    "sub sp, sp, #16\npush {r0-r11}\nmov r4, r0\n"                                                \
    "add r1, sp, #64\nldm r1!, {r0, r2, r3}\n"                                                    \
    "str r0, [sp]\nstr r2, [sp, #48]\nstr r1, [sp, #52]\nstr r3, [sp, #56]\nstr lr, [sp, #60]\n"  \
    "add r7, sp, #16\nsub r1, sp, #80\nbic r1, r1, #7\nmov sp, r1\n"                                   \
    "mov r0, #16\nbl getauxval\n"                                                                 \
    "and r5, r0, #1 << 6\norr r0, r0, r0, lsr #7\nand r6, r0, #1 << 12\n"                         \
    "cmp r5, #0\nbeq 2f\n.inst 0xed2d0b10\ncmp r6, #0\nbeq 2f\n.inst 0xed6d0b20\n"                \
    "2: mov r0, r4\nsub r1, r7, #16\nsub r2, r1, #80\nbl __markpatch1_deliver\n"                                     \
    "cmp r5, #0\nbeq 4f\ncmp r6, #0\nbeq 3f\n.inst 0xecfd0b20\n3: .inst 0xecbd0b10\n"             \
    "4: sub r1, r7, #16\nmov sp, r1\nldr lr, [sp, #60]\npop {r0-r11}\nadd sp, sp, #16\nbx lr\n",  \
    ".long 0x80978fff\n") /* from r7, pop r4 to pc */                                             \
    MARK__SHIELD

/* On Arm, a backtrace also calls the personality routine, with the state 8. The shield's routine returns
 * _URC_CONTINUE_UNWIND for that state, and _URC_FAILURE for all others. The shield's table entry pops r4 and lr. */
#define MARK__SHIELD                                                                              \
    MARK__ASSEMBLY_FUNCTION("__markpatch1_shield",                                                \
        "push {r4, lr}\nbl __markpatch1_deliver_all\npop {r4, pc}\n"                              \
        ".pushsection .ARM.extab.text.__markpatch1_shield,\"a\",%progbits\n.balign 4\n"           \
        ".reloc ., R_ARM_PREL31, __markpatch1_personality\n.long 0, 0x00a8b0b0, 0\n.popsection\n", \
        ".reloc ., R_ARM_PREL31, .ARM.extab.text.__markpatch1_shield\n.long 0\n")                 \
    MARK__ASSEMBLY_FUNCTION("__markpatch1_personality",                                           \
        ".weak __gnu_unwind_frame\npush {r4, lr}\nmov r4, #9\ncmp r0, #8\nbne 2f\n"               \
        "mov r0, r1\nmov r1, r2\nbl __gnu_unwind_frame\ncmp r0, #0\nbne 2f\nmov r4, #8\n"         \
        "2: mov r0, r4\npop {r4, pc}\n",                                                          \
        ".long 0x80a8b0b0\n")

#endif
