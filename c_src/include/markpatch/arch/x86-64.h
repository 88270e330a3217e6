/* x86-64. Internal. */
#ifndef MARKPATCH_ARCH_X86_64_H
#define MARKPATCH_ARCH_X86_64_H

#include "x86.h"

#define MARK__SLOT_JUMP "8: .byte 0xff, 0x25\n.long 7f - . - 4\n9:\n"
#define MARK__SLOT_SCRATCH "cc"
#define MARK__ADDRESS(symbol) "lea {" symbol "(%%rip), %0|%0, [rip + " symbol "]}\n"
#define MARK__ENDBR ".byte 0xf3, 0x0f, 0x1e, 0xfa\n"
#define MARK__WRITE 1

#ifdef MARKPATCH_INTERNALS

#define MACHINE_MMAP 9
#define MACHINE_MUNMAP 11
#define MACHINE_SIGPROCMASK 14
#define MACHINE_INTEGER_ARGUMENTS 6
#define MACHINE_FLOAT_ARGUMENTS 8
#define MACHINE_WIDE_ALIGNMENT 1

#ifndef __ASSEMBLER__

static inline uintptr_t machine_thread_pointer(void)
{
    uintptr_t pointer;

    __asm__("mov %%fs:0, %0" : "=r"(pointer));
    return pointer;
}

/* %fs:0 faults in a thread whose base is 0. */
static inline bool machine_has_thread_pointer(void)
{
    enum { arch_prctl = 158, get_fs = 0x1003 };
    uintptr_t base = 0;

    return markpatch_system_call(arch_prctl, get_fs, (long)&base, 0, 0, 0) == 0 && base;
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
