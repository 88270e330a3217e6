/* The definitions for AArch64. arch.h describes them. Internal. */
#ifndef MARKPATCH_ARCH_AARCH64_H
#define MARKPATCH_ARCH_AARCH64_H

#define MARK__NOP_SITE "21: nop\n2:\n"
#define MARK__NOP_KIND MARKPATCH_NOP
#define MARK__NOP_DETAIL "0"
#define MARK__SLOT_JUMP "adrp x16, 7f\nldr x16, [x16, :lo12:7f]\n8: br x16\n9:\n"
#define MARK__SLOT_SCRATCH "x16"
#define MARK__JUMP "b"
#define MARK__ADDRESS(symbol) "adrp %0, " symbol "\nadd %0, %0, :lo12:" symbol "\n"
/* Pairs with the barrier that comes before the store that switches a site on. */
#define MARK__ACQUIRE "dmb ishld\n"
#define MARK__WRITE 64
#define MARK__FCNTL 25
#define MARK__FSTATAT 79
#define MARK__IOCTL 29
#define MARK__PPOLL 73
#define MARK__READLINKAT 78
#define MARK__SIGPENDING 136
#define MARK__SIGPROCMASK 135
#define MARK__SIGTIMEDWAIT 137
#define MARK__STAT_MODE 16
#define MARK__USDT_PLACE(offset, base) "[" base ", " offset "]"
#define MARK__LARGEST_PAGE "65536"

#ifdef __ARM_FEATURE_BTI_DEFAULT
#define MARK__PAD "hint #36\n" /* bti j */
#endif

/* The compiler's builtin would call libgcc. That may lack landing pads, which would turn BTI off for the whole
 * module. */
#define MARK__COMPARE_AND_SWAP(place, expected, wanted)                                           \
    __extension__({                                                                               \
        unsigned mark__seen, mark__failed;                                                        \
        __asm__ __volatile__("2: ldxr %w0, %2\ncmp %w0, %w3\nb.ne 3f\nstxr %w1, %w4, %2\ncbnz %w1, 2b\n3:\n" \
                             : "=&r"(mark__seen), "=&r"(mark__failed), "+Q"(*(place))             \
                             : "r"(expected), "r"(wanted) : "cc");                                \
        mark__seen == (expected);                                                                 \
    })

/* Emits a function in its own COMDAT group. */
#define MARK__ASSEMBLY_FUNCTION(name, text)                                                       \
    ".ifndef " name "\n.pushsection .text." name ",\"axG\",%progbits," name ",comdat\n"           \
    ".balign 4\n.weak " name "\n.hidden " name "\n.type " name ", %function\n" name ":\n"         \
    ".cfi_startproc\nhint #34\n" /* bti c */                                                      \
    text ".cfi_endproc\n.size " name ", . - " name "\n.popsection\n.endif\n"

/* The tee's frame holds a frame record, a va_list, q0 to q7, and x0 to x7. */
#define MARK__TEE                                                                                 \
    MARK__ASSEMBLY_FUNCTION("__markpatch1_tee",                                                   \
        ".arch_extension fp\nstp x29, x30, [sp, -240]!\n"                                         \
        ".cfi_def_cfa_offset 240\n.cfi_offset 29, -240\n.cfi_offset 30, -232\nmov x29, sp\n"      \
        MARK__ARGUMENT_PAIRS("stp")                                                               \
        "add x2, sp, 240\nadd x0, sp, 176\nstp x2, x2, [sp, 16]\nstr x0, [sp, 32]\n"              \
        "mov w2, -56\nmov w3, -128\nstp w2, w3, [sp, 40]\n"                                       \
        "add x1, sp, 16\nbl __markpatch1_feed_hook\nmov x16, x0\n"                                \
        MARK__ARGUMENT_PAIRS("ldp")                                                               \
        "ldp x29, x30, [sp], 240\n.cfi_def_cfa_offset 0\n.cfi_restore 29\n.cfi_restore 30\nbr x16\n")
#define MARK__ARGUMENT_PAIRS(move)                                                                \
    move " q0, q1, [sp, 48]\n" move " q2, q3, [sp, 80]\n" move " q4, q5, [sp, 112]\n" move " q6, q7, [sp, 144]\n" \
    move " x0, x1, [sp, 176]\n" move " x2, x3, [sp, 192]\n" move " x4, x5, [sp, 208]\n" move " x6, x7, [sp, 224]\n"

/* A file built for SME makes plain calls, because only the compiler can leave streaming mode for a call. */
#if defined(__ARM_FP) && !defined(__ARM_FEATURE_SME)
#include "aarch64-thunks.h"
#endif

#ifdef MARKPATCH_INTERNALS

#define MACHINE_CLOCKSOURCE "arch_sys_counter\n"
#define MACHINE_MMAP 222
#define MACHINE_MUNMAP 215
#define MACHINE_SIGPROCMASK 135
#define MACHINE_MREMAP 216
#define MACHINE_MADVISE 233
#define MACHINE_MUNLOCK 229
#define MACHINE_PRLIMIT 261
#define MACHINE_GETPID 172
#define MACHINE_GETTID 178
#define MACHINE_FUTEX 98
#define MACHINE_CLOCK_GETTIME 113
#define MACHINE_READLINKAT 78
#define MACHINE_SOCKET 198
#define MACHINE_BIND 200
#define MACHINE_RECVMSG 212
#define MACHINE_CLOSE 57
#define MACHINE_PRCTL 167
#define MACHINE_SECCOMP 277
#define MACHINE_MLOCKALL 230
#define MACHINE_MLOCK2 284
#define MACHINE_OPENAT 56
#define MACHINE_READ 63
#define MACHINE_MEMFD_CREATE 279
#define MACHINE_SIGALTSTACK 132
#define MACHINE_SCHED_YIELD 124
#define MACHINE_RESTART_SYSCALL 128
#define MACHINE_FLOCK 32
#define MACHINE_EXECVE 221
#define MACHINE_EXECVEAT 281
#define MACHINE_CAPSET 91
#define MACHINE_USER_ID_CALLS 146, 145, 147
#define MACHINE_OTHER_ID_CALLS 151, 144, 143, 149, 152
#define MACHINE_AUDIT_ARCH 0xc00000b7

#define MACHINE_CONTROL_BLOCK (-2304)
#define MACHINE_QUICK_KEY 0
#define MACHINE_TAKE_FLOAT(args, is_long) take_float((void *)&(args), is_long)
#define MACHINE_INTEGER_ARGUMENTS 8
#define MACHINE_FLOAT_ARGUMENTS 8
#define MACHINE_WIDE_ALIGNMENT 1

#define MACHINE_SP_COLUMN 31
#define MACHINE_FP_COLUMN 29
#define MACHINE_LINK_COLUMN 30
#define MACHINE_CODE_BITS 0xffffffffffff /* drops a pointer authentication code */
#define MACHINE_SAVED_FP 0
#define MACHINE_SAVED_NUMBER 72
#define MACHINE_SAVED_LINK 280

/* How to tell that code is guarded by BTI, and the mprotect flag that keeps it guarded. */
#define MACHINE_GUARD_PROPERTY 0xc0000000
#define MACHINE_GUARD_HWCAP2 (1 << 17)
#define MACHINE_GUARD_PROTECTION 0x10

#ifndef __ASSEMBLER__

static inline uint64_t machine_ticks(void)
{
    uint64_t ticks;

    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
}

static inline bool machine_site_forms(uintptr_t code, unsigned width, uintptr_t target, struct site_forms *forms)
{
    *forms = (struct site_forms){code, 4, 0xd503201f, with_distance(0x14000000, 26, (intptr_t)(target - code) / 4)};
    return width == 4 && code % 4 == 0;
}

/* Every AArch64 processor has the same vector registers, apart from SVE. */
static inline unsigned machine_vector_state(void)
{
    return 512;
}

static inline uintptr_t machine_thread_pointer(void)
{
    uintptr_t pointer;

    __asm__("mrs %0, tpidr_el0" : "=r"(pointer));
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

/* The layout of a va_list. */
struct __attribute__((may_alias)) argument_list {
    const unsigned char *in_memory, *integers_end, *floats_end;
    int integers_left, floats_left; /* negative while some are in registers */
};

/* Takes the next double or long double from a va_list, and returns the bits of a double. */
static inline uint64_t take_float(struct argument_list *list, bool is_long)
{
    const unsigned char *at = list->floats_end + list->floats_left;
    uint64_t low, high;

    if (list->floats_left < 0) {
        list->floats_left += 16;
    } else {
        at = list->in_memory + (is_long ? -(uintptr_t)list->in_memory % 16 : 0);
        list->in_memory = at + (is_long ? 16 : 8);
    }
    __builtin_memcpy(&low, at, sizeof low);
    if (!is_long)
        return low;
    __builtin_memcpy(&high, at + 8, sizeof high);
    return nearest_double((unsigned)(high >> 48), high << 16 | low >> 48 | (low << 16 != 0));
}

static inline uintptr_t machine_va_list(uint64_t room[4], void *arguments)
{
    room[0] = (uintptr_t)arguments;
    room[3] = 0; /* the registers are used up */
    return (uintptr_t)room;
}

#endif

#endif
#endif
