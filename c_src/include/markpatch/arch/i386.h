/* The definitions for i386. arch.h describes them. Internal. */
#ifndef MARKPATCH_ARCH_I386_H
#define MARKPATCH_ARCH_I386_H

#include "x86.h"

/* Helper functions that get the program counter. A call and a pop in the marked function itself would make its
 * unwind entry wrong. */
#define MARK__HELPERS MARK__GET_PC("ax") MARK__GET_PC("cx")
#define MARK__GET_PC(reg)                                                                         \
    MARK__ASSEMBLY_GROUP("__markpatch1_get_pc_" reg,                                              \
                         MARK__ASSEMBLY_FUNCTION("__markpatch1_get_pc_" reg, "mov (%esp), %e" reg "\nret\n"))

/* The bytes are jmp *disp32(%ecx). */
#define MARK__SLOT_JUMP "call __markpatch1_get_pc_cx\n8: .byte 0xff, 0xa1\n.long 7f - . + 2\n9:\n"
#define MARK__SLOT_SCRATCH "ecx", "cc"
/* The bytes are add $imm32, %eax. */
#define MARK__ADDRESS(symbol) "call __markpatch1_get_pc_ax\n.byte 0x05\n.long " symbol " - . + 1\n"
#define MARK__ADDRESS_REGISTER "=a"
#define MARK__ENDBR ".byte 0xf3, 0x0f, 0x1e, 0xfb\n"
#define MARK__WRITE 4
#define MARK__FCNTL 221
#define MARK__FSTATAT 300
#define MARK__IOCTL 54
#define MARK__PPOLL 309
#define MARK__READLINKAT 305
#define MARK__SIGPENDING 176
#define MARK__SIGPROCMASK 175
#define MARK__SIGTIMEDWAIT 177
#define MARK__STAT_MODE 16

#define MARK__TEE                                                                                 \
    MARK__ASSEMBLY_GROUP("__markpatch1_tee", MARK__ASSEMBLY_FUNCTION("__markpatch1_tee",          \
        MARK__ENDBR "sub $12, %esp\n.cfi_def_cfa_offset 16\n"                                     \
        "lea 16(%esp), %eax\nmov %eax, (%esp)\nlea 20(%esp), %edx\nmov %edx, 4(%esp)\n"           \
        "call __markpatch1_feed_hook\nadd $12, %esp\n.cfi_def_cfa_offset 4\njmp *%eax\n"))

#ifdef MARKPATCH_INTERNALS

#define MACHINE_MMAP 192
#define MACHINE_MUNMAP 91
#define MACHINE_SIGPROCMASK 175
#define MACHINE_MREMAP 163
#define MACHINE_MADVISE 219
#define MACHINE_MUNLOCK 151
#define MACHINE_PRLIMIT 340
#define MACHINE_GETPID 20
#define MACHINE_GETTID 224
#define MACHINE_FUTEX 240
#define MACHINE_CLOCK_GETTIME 265
#define MACHINE_READLINKAT 305
#define MACHINE_SOCKET 359
#define MACHINE_BIND 361
#define MACHINE_RECVMSG 372
#define MACHINE_CLOSE 6
#define MACHINE_PRCTL 172
#define MACHINE_SECCOMP 354
#define MACHINE_MLOCKALL 152
#define MACHINE_MLOCK2 376
#define MACHINE_OPENAT 295
#define MACHINE_READ 3
#define MACHINE_MEMFD_CREATE 356
#define MACHINE_SIGALTSTACK 186
#define MACHINE_SCHED_YIELD 158
#define MACHINE_RESTART_SYSCALL 0
#define MACHINE_FLOCK 143
#define MACHINE_EXECVE 11
#define MACHINE_EXECVEAT 358
#define MACHINE_CAPSET 185
#define MACHINE_USER_ID_CALLS 23, 70, 213, 203, 164, 208
#define MACHINE_OTHER_ID_CALLS 138, 215, 46, 214, 71, 204, 170, 210, 139, 216
#define MACHINE_AUDIT_ARCH 0x40000003

#define MACHINE_CONTROL_BLOCK 512
#define MACHINE_QUICK_KEY 0
#define MACHINE_TAKE_FLOAT(args, is_long) \
    ((is_long) ? double_of_words(__builtin_va_arg(args, struct extended)) : __builtin_va_arg(args, uint64_t))
#define MACHINE_INTEGER_ARGUMENTS 0
#define MACHINE_FLOAT_ARGUMENTS 0
#define MACHINE_WIDE_ALIGNMENT 1

#define MACHINE_SP_COLUMN 4
#define MACHINE_FP_COLUMN 5
#define MACHINE_LINK_COLUMN UINT32_MAX
#define MACHINE_CODE_BITS UINTPTR_MAX
#define MACHINE_SAVED_FP 24
#define MACHINE_SAVED_NUMBER 32
#define MACHINE_SAVED_LINK 0 /* there is no link register */

#ifndef __ASSEMBLER__

static inline uintptr_t machine_thread_pointer(void)
{
    uintptr_t pointer;

    __asm__ volatile("mov %%gs:0, %0" : "=r"(pointer));
    return pointer;
}

static inline bool machine_has_thread_pointer(void)
{
    unsigned short selector;

    __asm__("mov %%gs, %0" : "=r"(selector));
    return selector != 0;
}

static inline uintptr_t machine_thread_key(bool is_quick)
{
    (void)is_quick;
    return machine_has_thread_pointer() ? machine_thread_pointer() : 0;
}

/* A long double as it is passed on the stack. */
struct extended {
    unsigned char bytes[12];
};

static inline uint64_t double_of_words(struct extended number)
{
    return double_of_extended(number.bytes);
}

static inline uintptr_t machine_va_list(uint64_t room[4], void *arguments)
{
    (void)room;
    return (uintptr_t)arguments;
}

#endif

#endif
#endif
