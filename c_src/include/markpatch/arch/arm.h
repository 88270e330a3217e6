/* The definitions for Arm and Thumb-2. arch.h describes them. Internal. */
#ifndef MARKPATCH_ARCH_ARM_H
#define MARKPATCH_ARCH_ARM_H

/* A target attribute can put a function in the other mode without changing __thumb__. So all of this assembles in
 * both modes, and the record's width tells which mode a site is in. */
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
#define MARK__ADDRESS_IN(reg, symbol) MARK__ADD_PC(reg) "b 63f\n" MARK__LITERAL(symbol) "63:\n"
#define MARK__ADDRESS(symbol) MARK__ADDRESS_IN("%0", symbol)
/* Pairs with the barrier that comes before the store that switches a site on. */
#define MARK__ACQUIRE "dmb ish\n"
#define MARK__WRITE 4
#define MARK__FCNTL 221
#define MARK__FSTATAT 327
#define MARK__IOCTL 54
#define MARK__PPOLL 336
#define MARK__READLINKAT 332
#define MARK__SIGPENDING 176
#define MARK__SIGPROCMASK 175
#define MARK__SIGTIMEDWAIT 177
#define MARK__STAT_MODE 16
#define MARK__USDT_PLACE(offset, base) "[" base ", #" offset "]"

/* Emits a function and its entry in the unwind index, whose second word is `unwinding`. The entry is written by
 * hand, because .fnstart would make a C program need libgcc_s. Assemblers disagree on how to put such an entry in a
 * COMDAT group, so each object has its own weak copy. */
#define MARK__ASSEMBLY_FUNCTION(name, text, unwinding)                                            \
    ".ifndef " name "\n.pushsection .text." name ",\"ax\",%progbits\n"                            \
    ".syntax unified\n.balign 4\n.weak " name "\n.hidden " name "\n.type " name ", %function\n"   \
    ".L" name ":\n" name ":\n" text ".size " name ", . - " name "\n.popsection\n"                 \
    ".pushsection .ARM.exidx.text." name ",\"ao\",%0x70000001,.L" name "\n.balign 4\n"            \
    ".reloc ., R_ARM_PREL31, .text." name "\n.long 0\n" unwinding ".popsection\n.endif\n"

#define MARK__TEE                                                                                 \
    MARK__ASSEMBLY_FUNCTION("__markpatch1_tee",                                                   \
        "push {r0-r3}\npush {r4, lr}\nadd r0, sp, #8\nadd r1, sp, #12\nbl __markpatch1_feed_hook\n" \
        "mov ip, r0\npop {r4, lr}\npop {r0-r3}\nbx ip\n",                                         \
        ".long 0x80a803b0\n") /* pop r4 and lr, and then 16 bytes */
#ifdef __ARM_PCS_VFP
#define MARK__PASSES_DOUBLES_ALIKE 0
#endif

#ifdef __ARM_EABI__
#include "arm-thunks.h"
#endif

#ifdef MARKPATCH_INTERNALS

#define MACHINE_CLOCKSOURCE ""
#define MACHINE_MMAP 192
#define MACHINE_MUNMAP 91
#define MACHINE_SIGPROCMASK 175
#define MACHINE_MREMAP 163
#define MACHINE_MADVISE 220
#define MACHINE_MUNLOCK 151
#define MACHINE_PRLIMIT 369
#define MACHINE_GETPID 20
#define MACHINE_GETTID 224
#define MACHINE_FUTEX 240
#define MACHINE_CLOCK_GETTIME 263
#define MACHINE_READLINKAT 332
#define MACHINE_SOCKET 281
#define MACHINE_BIND 282
#define MACHINE_RECVMSG 297
#define MACHINE_CLOSE 6
#define MACHINE_PRCTL 172
#define MACHINE_SECCOMP 383
#define MACHINE_MLOCKALL 152
#define MACHINE_MLOCK2 390
#define MACHINE_OPENAT 322
#define MACHINE_READ 3
#define MACHINE_MEMFD_CREATE 385
#define MACHINE_SIGALTSTACK 186
#define MACHINE_SCHED_YIELD 158
#define MACHINE_RESTART_SYSCALL 0
#define MACHINE_FLOCK 143
#define MACHINE_EXECVE 11
#define MACHINE_EXECVEAT 387
#define MACHINE_CAPSET 185
#define MACHINE_USER_ID_CALLS 23, 70, 213, 203, 164, 208
#define MACHINE_OTHER_ID_CALLS 138, 215, 46, 214, 71, 204, 170, 210, 139, 216
#define MACHINE_AUDIT_ARCH 0x40000028

#define MACHINE_CONTROL_BLOCK (-1536)
#define MACHINE_QUICK_KEY 0
#define MACHINE_TAKE_FLOAT(args, is_long) __builtin_va_arg(args, uint64_t) /* a long double is a double */
#define MACHINE_INTEGER_ARGUMENTS 0 /* arm.S pops the first four words into registers */
#define MACHINE_FLOAT_ARGUMENTS 0
#define MACHINE_WIDE_ALIGNMENT 2

#define MACHINE_SP_COLUMN 13
#define MACHINE_FP_COLUMN 11
#define MACHINE_LINK_COLUMN 14
#define MACHINE_CODE_BITS UINTPTR_MAX
#define MACHINE_SAVED_FP 44
#define MACHINE_SAVED_NUMBER 28
#define MACHINE_SAVED_LINK 56

/* How many double registers the processor has. */
#define STATE_NONE 0
#define STATE_16 1
#define STATE_32 2

#ifndef __ASSEMBLER__

static inline uint64_t machine_ticks(void)
{
    return 0;
}

static inline bool machine_site_forms(uintptr_t code, unsigned width, uintptr_t target, struct site_forms *forms)
{
    intptr_t distance = (intptr_t)((target & ~1u) - (code & ~1u) - 2 * width);

    code &= ~1u;
    if (width == 2)
        *forms = (struct site_forms){code, 2, 0xbf00, with_distance(0xe000, 11, distance / 2)};
    else
        *forms = (struct site_forms){code, 4, 0xe320f000, with_distance(0xea000000, 24, distance / 4)};
    return width == 2 || (width == 4 && code % 4 == 0);
}

/* No instruction tells a program which vector registers it has, so this reads /proc/self/auxv. If that fails, it
 * assumes that the processor has them all. */
static inline unsigned machine_vector_state(void)
{
    enum { call_read = 3, call_open = 5, call_close = 6, close_on_exec = 02000000, hwcap = 16, size = 256 };
    enum { has_vfp = 1 << 6, has_neon = 1 << 12, has_32 = 1 << 19 };
    long file = markpatch_system_call(call_open, (long)"/proc/self/auxv", close_on_exec, 0, 0, 0);
    unsigned entry[2] = {0, 0};

    while (file >= 0 && entry[0] != hwcap && markpatch_system_call(call_read, file, (long)entry, 8, 0, 0) == 8)
        continue;
    if (file >= 0)
        markpatch_system_call(call_close, file, 0, 0, 0, 0);
    if (entry[0] != hwcap || entry[1] & (has_neon | has_32))
        return size | STATE_32;
    return size | (entry[1] & has_vfp ? STATE_16 : STATE_NONE);
}

static inline uintptr_t machine_thread_pointer(void)
{
    uintptr_t pointer;

    __asm__("mrc p15, 0, %0, c13, c0, 3" : "=r"(pointer));
    return pointer;
}

static inline bool machine_has_thread_pointer(void)
{
    return true;
}

static inline uintptr_t machine_thread_key(bool is_quick)
{
    (void)is_quick;
    return machine_thread_pointer();
}

static inline uintptr_t machine_va_list(uint64_t room[4], void *arguments)
{
    (void)room;
    return (uintptr_t)arguments;
}

#endif

#endif
#endif
