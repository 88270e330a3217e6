/* The assembly that differs between instruction sets. Internal.
 *
 * Each set defines:
 *   MARK__NOP_SITE    the site of the nop layout, from label 21 to label 2
 *   MARK__NOP_KIND    its record's kind; MARK__NOP_DETAIL is that record's detail
 *   MARK__SLOT_JUMP   a jump through the pointer at label 7, ending from label 8 to 9
 *   MARK__SLOT_SCRATCH  what that jump clobbers
 *   MARK__PAD         the landing pad that an indirect jump needs
 *   MARK__JUMP        the mnemonic of a direct branch
 *   MARK__ADDRESS     puts a hidden symbol's address in %0, with no relocation at load time
 *   MARK__ACQUIRE     orders the site before the loads of its call path
 *
 * No label is made of ones and zeros, as clang's Intel syntax would read a reference to it as binary.
 * Every site is switched by one store that the architecture allows while other cores run it.
 */
#ifndef MARKPATCH_ARCH_H
#define MARKPATCH_ARCH_H

#if defined(__x86_64__) || defined(__i386__)

/* "test $rel32, %eax" and "jmp rel32" differ in their first byte only. Instructions are
 * written as bytes or in both dialects so that -masm=intel works. */
#define MARK__NOP_SITE "21: .byte 0xa9\n.long %l[mark__on] - . - 4\n2:\n"
#define MARK__NOP_KIND MARKPATCH_NOP
#define MARK__NOP_DETAIL "0"
#define MARK__JUMP "jmp"
#define MARK__ACQUIRE ""

#ifdef __x86_64__
#define MARK__SLOT_JUMP "8: .byte 0xff, 0x25\n.long 7f - . - 4\n9:\n"
#define MARK__SLOT_SCRATCH "cc"
#define MARK__ADDRESS(symbol) "lea {" symbol "(%%rip), %0|%0, [rip + " symbol "]}\n"
#define MARK__ENDBR ".byte 0xf3, 0x0f, 0x1e, 0xfa\n"
#define MARK__WRITE 1
#else
/* call .+5; pop %ecx; jmp *disp32(%ecx). Shadow stacks exempt a call of distance zero. */
#define MARK__SLOT_JUMP ".byte 0xe8, 0, 0, 0, 0, 0x59\n8: .byte 0xff, 0xa1\n.long 7f - . + 3\n9:\n"
#define MARK__SLOT_SCRATCH "ecx", "cc"
/* call .+5; pop %eax; add $imm32, %eax */
#define MARK__ADDRESS(symbol) ".byte 0xe8, 0, 0, 0, 0, 0x58, 0x05\n.long " symbol " - . + 2\n"
#define MARK__ADDRESS_REGISTER "=a"
#define MARK__ENDBR ".byte 0xf3, 0x0f, 0x1e, 0xfb\n"
#define MARK__WRITE 4
#endif

#if defined(__CET__) && (__CET__ & 1)
#define MARK__PAD MARK__ENDBR
#endif

#elif defined(__aarch64__)

#define MARK__NOP_SITE "21: nop\n2:\n"
#define MARK__NOP_KIND MARKPATCH_NOP
#define MARK__NOP_DETAIL "0"
#define MARK__SLOT_JUMP "adrp x16, 7f\nldr x16, [x16, :lo12:7f]\n8: br x16\n9:\n"
#define MARK__SLOT_SCRATCH "x16"
#define MARK__JUMP "b"
#define MARK__ADDRESS(symbol) "adrp %0, " symbol "\nadd %0, %0, :lo12:" symbol "\n"
/* Pairs with the barrier that whoever switches a site on puts before that store. */
#define MARK__ACQUIRE "dmb ishld\n"
#define MARK__WRITE 64

#ifdef __ARM_FEATURE_BTI_DEFAULT
#define MARK__PAD "hint #36\n" /* bti j */
#endif

#else /* Arm and Thumb-2 */

/* A target attribute can put a function in the other mode without changing __thumb__,
 * so all of this assembles in both, and the record's width tells which it was. */
#ifdef __thumb__
/* Only the 16-bit nop and b may replace each other in running code, and that b reaches
 * 2 KiB. So the site steps over a long branch, and is switched on by becoming a nop. */
#define MARK__NOP_SITE "21: b 3f\n2: b %l[mark__on]\n3:\n"
#define MARK__NOP_KIND MARKPATCH_SKIP
#define MARK__NOP_DETAIL "3b - ."
#else
#define MARK__NOP_SITE "21: nop\n2:\n"
#define MARK__NOP_KIND MARKPATCH_NOP
#define MARK__NOP_DETAIL "0"
#endif

/* In either mode, pc reads as the address of the add plus twice the add's width. */
#define MARK__ADD_PC(reg) "ldr " reg ", 6f\n61: add " reg ", pc\n62:\n"
#define MARK__LITERAL(symbol) ".balign 4\n6: .long " symbol " - 61b - 2 * (62b - 61b)\n"
#define MARK__SLOT_JUMP MARK__ADD_PC("ip") "ldr ip, [ip]\n8: mov pc, ip\n9:\n" MARK__LITERAL("7f")
#define MARK__SLOT_SCRATCH "ip"
#define MARK__JUMP "b"
#define MARK__ADDRESS(symbol) MARK__ADD_PC("%0") "b 63f\n" MARK__LITERAL(symbol) "63:\n"
/* Pairs with the barrier that whoever switches a site on puts before that store. */
#define MARK__ACQUIRE "dmb ish\n"
#define MARK__WRITE 4

#endif

#ifndef MARK__PAD
#define MARK__PAD ""
#endif
#ifndef MARK__ADDRESS_REGISTER
#define MARK__ADDRESS_REGISTER "=r"
#endif

#if __SIZEOF_POINTER__ == 8
#define MARK__POINTER ".quad "
#define MARK__POINTER_SIZE "8"
#else
#define MARK__POINTER ".long "
#define MARK__POINTER_SIZE "4"
#endif

#endif
