/* The definitions for x86-64. arch.h describes them. Internal. */
#ifndef MARKPATCH_ARCH_X86_64_H
#define MARKPATCH_ARCH_X86_64_H

#include "x86.h"

#define MARK__SLOT_JUMP "8: .byte 0xff, 0x25\n.long 7f - . - 4\n9:\n"
#define MARK__SLOT_SCRATCH "cc"
#define MARK__ADDRESS(symbol) "lea {" symbol "(%%rip), %0|%0, [rip + " symbol "]}\n"
#define MARK__ENDBR ".byte 0xf3, 0x0f, 0x1e, 0xfa\n"
#define MARK__WRITE 1
#define MARK__FCNTL 72
#define MARK__FSTATAT 262
#define MARK__IOCTL 16
#define MARK__PPOLL 271
#define MARK__READLINKAT 267
#define MARK__SIGPENDING 127
#define MARK__SIGPROCMASK 14
#define MARK__SIGTIMEDWAIT 128
#define MARK__STAT_MODE 24

/* The tee's frame holds the register save area of a va_list, the va_list itself, and %rax. */
#define MARK__TEE                                                                                 \
    MARK__ASSEMBLY_GROUP("__markpatch1_tee", MARK__ASSEMBLY_FUNCTION("__markpatch1_tee",          \
        MARK__ENDBR "sub $216, %rsp\n.cfi_def_cfa_offset 224\nmov %rax, 200(%rsp)\n"              \
        MARK__EACH_ARGUMENT("mov %\\name, .Lmark_at(%rsp)", "movaps %xmm\\n, 48 + 16 * \\n(%rsp)") \
        "movl $8, 176(%rsp)\nmovl $48, 180(%rsp)\nlea 224(%rsp), %rax\nmov %rax, 184(%rsp)\nmov %rsp, 192(%rsp)\n" \
        "mov %rsp, %rdi\nlea 176(%rsp), %rsi\ncall __markpatch1_feed_hook\nmov %rax, %r11\n"      \
        MARK__EACH_ARGUMENT("mov .Lmark_at(%rsp), %\\name", "movaps 48 + 16 * \\n(%rsp), %xmm\\n") \
        "mov 200(%rsp), %rax\nadd $216, %rsp\n.cfi_def_cfa_offset 8\njmp *%r11\n"))
#define MARK__EACH_ARGUMENT(integer, vector) \
    MARK__EACH_SAVED(0, "rdi, rsi, rdx, rcx, r8, r9", integer) ".irp n, 0, 1, 2, 3, 4, 5, 6, 7\n" vector "\n.endr\n"
#define MARK__EACH_SAVED(start, names, move) \
    ".set .Lmark_at, " #start "\n.irp name, " names "\n" move "\n.set .Lmark_at, .Lmark_at + 8\n.endr\n"

/* With gcc, a file built for AVX makes plain calls, because every function would need the slow thunk that saves all
 * the vector state. */
#if defined(__SSE2__) && !defined(_SOFT_FLOAT) && !defined(__APX_F__) && (defined(__clang__) || !defined(__AVX__))
#include "x86-64-thunks.h"
#endif

#ifdef MARKPATCH_INTERNALS

#define MACHINE_MMAP 9
#define MACHINE_MUNMAP 11
#define MACHINE_SIGPROCMASK 14
#define MACHINE_MREMAP 25
#define MACHINE_MADVISE 28
#define MACHINE_MUNLOCK 150
#define MACHINE_PRLIMIT 302
#define MACHINE_GETPID 39
#define MACHINE_GETTID 186
#define MACHINE_FUTEX 202
#define MACHINE_CLOCK_GETTIME 228
#define MACHINE_READLINKAT 267
#define MACHINE_SOCKET 41
#define MACHINE_BIND 49
#define MACHINE_RECVMSG 47
#define MACHINE_CLOSE 3
#define MACHINE_PRCTL 157
#define MACHINE_SECCOMP 317
#define MACHINE_MLOCKALL 151
#define MACHINE_MLOCK2 325
#define MACHINE_OPENAT 257
#define MACHINE_READ 0
#define MACHINE_MEMFD_CREATE 319
#define MACHINE_SIGALTSTACK 131
#define MACHINE_SCHED_YIELD 24
#define MACHINE_RESTART_SYSCALL 219
#define MACHINE_FLOCK 73
#define MACHINE_EXECVE 59
#define MACHINE_EXECVEAT 322
#define MACHINE_CAPSET 126
#define MACHINE_USER_ID_CALLS 105, 113, 117
#define MACHINE_OTHER_ID_CALLS 122, 106, 114, 119, 123
#define MACHINE_AUDIT_ARCH 0xc000003e

#define MACHINE_CONTROL_BLOCK 1024
#define MACHINE_QUICK_KEY 2 /* FSGSBASE */
#define MACHINE_TAKE_FLOAT(args, is_long) take_float((void *)(args), is_long)
#define MACHINE_INTEGER_ARGUMENTS 6
#define MACHINE_FLOAT_ARGUMENTS 8
#define MACHINE_WIDE_ALIGNMENT 1

#define MACHINE_SP_COLUMN 7
#define MACHINE_FP_COLUMN 6
#define MACHINE_LINK_COLUMN UINT32_MAX
#define MACHINE_CODE_BITS UINTPTR_MAX
#define MACHINE_SAVED_FP 104
#define MACHINE_SAVED_NUMBER 120
#define MACHINE_SAVED_LINK 0 /* there is no link register */

#ifndef __ASSEMBLER__

static inline uintptr_t machine_thread_pointer(void)
{
    uintptr_t pointer;

    __asm__("mov %%fs:0, %0" : "=r"(pointer));
    return pointer;
}

/* This reads the segment base itself, because %fs:0 faults in a thread whose base is 0. */
static inline uintptr_t machine_thread_key(bool is_quick)
{
    enum { arch_prctl = 158, get_fs = 0x1003 };
    uintptr_t base = 0;

    if (is_quick)
        __asm__ volatile("rdfsbase %0" : "=r"(base));
    else
        markpatch_guarded_call(arch_prctl, get_fs, (long)&base, 0, 0, 0);
    return base;
}

static inline bool machine_has_thread_pointer(void)
{
    return machine_thread_key(false) != 0;
}

/* The layout of a va_list. */
struct __attribute__((may_alias)) argument_list {
    unsigned integers_used, floats_used;
    const unsigned char *in_memory, *in_registers;
};

/* Takes the next double or long double from a va_list, and returns the bits of a double. */
static inline uint64_t take_float(struct argument_list *list, bool is_long)
{
    const unsigned char *at = list->in_memory;
    uint64_t bits;

    if (is_long) {
        at += -(uintptr_t)at % 16;
        list->in_memory = at + 16;
        return double_of_extended(at);
    }
    if (list->floats_used < 176) {
        at = list->in_registers + list->floats_used;
        list->floats_used += 16;
    } else {
        list->in_memory += 8;
    }
    __builtin_memcpy(&bits, at, sizeof bits);
    return bits;
}

static inline uintptr_t machine_va_list(uint64_t room[4], void *arguments)
{
    room[0] = 48 | 176ul << 32; /* the registers are used up */
    room[1] = (uintptr_t)arguments;
    return (uintptr_t)room;
}

#endif

#endif
#endif
