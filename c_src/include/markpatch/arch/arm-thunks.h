/* The unseen call on Arm and Thumb-2. All of it assembles in either mode. Internal.
 *
 * The site pushes r0, which then holds its struct markpatch_unseen; ip, which a veneer may use; and lr.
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

/* The frame has r0 to pc as they were before the site's push, so one unwind instruction restores them all. The
 * index entry is written out, as .fnstart would make a C program need libgcc_s. Assemblers disagree on how to put
 * such an entry in a group, so each object has its own weak copy.
 *
 * Any function may use the vector registers, by a target attribute, so those that the processor has are saved: d0 to
 * d7 for VFP's bit in AT_HWCAP, and d16 to d31 for NEON's or VFPD32's. Numbers stand for vpush and vpop, which the
 * assembler takes only for a processor that has them. */
#define MARK__THUNKS                                                                              \
    ".ifndef __markpatch1_thunk2\n"                                                                \
    ".pushsection .text.__markpatch1_thunk2,\"ax\",%progbits\n"                                    \
    ".syntax unified\n.balign 4\n.weak __markpatch1_thunk2\n.hidden __markpatch1_thunk2\n"          \
    ".type __markpatch1_thunk2, %function\n.Lmark_thunk:\n__markpatch1_thunk2:\n"                    \
    "sub sp, sp, #16\npush {r0-r11}\nmov r4, r0\n"                                                \
    "add r1, sp, #64\nldm r1!, {r0, r2, r3}\n"                                                    \
    "str r0, [sp]\nstr r2, [sp, #48]\nstr r1, [sp, #52]\nstr r3, [sp, #56]\nstr lr, [sp, #60]\n"  \
    "add r7, sp, #16\nsub r1, sp, #80\nbic r1, r1, #7\nmov sp, r1\n"                                   \
    "mov r0, #16\nbl getauxval\n"                                                                 \
    "and r5, r0, #1 << 6\norr r0, r0, r0, lsr #7\nand r6, r0, #1 << 12\n"                         \
    "cmp r5, #0\nbeq 2f\n.inst 0xed2d0b10\ncmp r6, #0\nbeq 2f\n.inst 0xed6d0b20\n"                \
    "2: mov r0, r4\nsub r1, r7, #16\nsub r2, r1, #80\nbl __markpatch1_deliver\n"                                     \
    "cmp r5, #0\nbeq 4f\ncmp r6, #0\nbeq 3f\n.inst 0xecfd0b20\n3: .inst 0xecbd0b10\n"             \
    "4: sub r1, r7, #16\nmov sp, r1\nldr lr, [sp, #60]\npop {r0-r11}\nadd sp, sp, #16\nbx lr\n"   \
    ".size __markpatch1_thunk2, . - __markpatch1_thunk2\n.popsection\n"                             \
    ".pushsection .ARM.exidx.text.__markpatch1_thunk2,\"ao\",%0x70000001,.Lmark_thunk\n.balign 4\n" \
    ".reloc ., R_ARM_PREL31, .text.__markpatch1_thunk2\n"                                          \
    ".long 0, 0x80978fff\n" /* from r7, pop r4 to pc */                                           \
    ".popsection\n.endif\n"

#endif
