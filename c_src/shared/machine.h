/* The part of an architecture's header that our own C uses. Include this before any other of ours.
 *
 * For the runtime, each defines:
 *   machine_site_forms    how a site of this width that can branch to target is switched; false if there is none
 *   MACHINE_GUARD_*       if code that is checked for landing pads needs a flag of its own for mprotect
 * For the recorder:
 *   machine_ticks         the processor's counter, which the kernel calls MACHINE_CLOCKSOURCE; that is "" for none
 *   machine_thread_key    the thread pointer, or 0; it is quick if AT_HWCAP2 has the bit MACHINE_QUICK_KEY
 *   MACHINE_CONTROL_BLOCK how far from that, and on which side, a C library keeps the thread's id
 *   MACHINE_TAKE_FLOAT    as va_arg for a double or a long double, but gives the bits of a double
 *   MACHINE_SP_COLUMN, MACHINE_FP_COLUMN, MACHINE_LINK_COLUMN  DWARF's numbers for those registers
 *   MACHINE_CODE_BITS     those of a return address that are the address
 * For the resident:
 *   MACHINE_AUDIT_ARCH    the number by which a seccomp filter knows the machine
 *   MACHINE_SAVED_NUMBER  where a hit restores the register that selects a system call from
 *   MACHINE_USER_ID_CALLS  the numbers of setuid, setreuid and setresuid, for ids of either width
 *   MACHINE_OTHER_ID_CALLS  those of setfsuid, and of the calls that set a group id
 * For the agent:
 *   MACHINE_SAVED_FP, MACHINE_SAVED_LINK  where markpatch_enter saves those
 *   MACHINE_MMAP and so on  the numbers of system calls
 *   MACHINE_INTEGER_ARGUMENTS, MACHINE_FLOAT_ARGUMENTS  how many registers a variadic call fills before the stack
 *   MACHINE_WIDE_ALIGNMENT  of an argument of two words, in words
 *   machine_va_list       the argument that stands for a va_list of arguments in memory
 *   machine_vector_state  how many bytes the vector registers take, and in the low three bits how they are saved
 *   machine_thread_pointer  which can be read if machine_has_thread_pointer
 */
#ifndef MARKPATCH_MACHINE_H
#define MARKPATCH_MACHINE_H

#ifndef __ASSEMBLER__

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The part of an instruction that switches. */
struct site_forms {
    uintptr_t address;
    size_t size;
    uint32_t idle, branch; /* 0 for a branch that cannot reach */
};

/* A branch whose low bits hold a signed number of steps, or 0 if that does not fit. */
static inline uint32_t with_distance(uint32_t opcode, unsigned bits, intptr_t steps)
{
    intptr_t reach = (intptr_t)1 << (bits - 1);

    return steps < -reach || steps >= reach ? 0 : opcode | (uint32_t)(steps & (2 * reach - 1));
}

/* The bits of the double that is nearest to a wider number: its sign and 15 bits of exponent, and what follows
 * its leading one. A tie goes to the even one. */
static inline uint64_t nearest_double(unsigned top, uint64_t fraction)
{
    const uint64_t sign = (uint64_t)(top >> 15) << 63, infinity = (uint64_t)0x7ff << 52, half = (uint64_t)1 << 63;
    uint64_t whole = (uint64_t)1 << 52 | fraction >> 12, rest = fraction << 52;
    int exponent = (int)(top & 0x7fff) - 0x3fff + 1023;

    if (exponent >= 0x7ff)
        return sign | infinity | (uint64_t)((top & 0x7fff) == 0x7fff && fraction) << 51;
    if (exponent < -53)
        return sign;
    for (; exponent < 1; exponent++, whole >>= 1)
        rest = whole << 63 | rest >> 1 | (rest & 1);
    whole += rest > half || (rest == half && whole & 1);
    return sign | (((uint64_t)(exponent - 1) << 52) + whole);
}

/* Returns the result, or minus an errno. The agent's assembly defines it, and the runtime's system.c. */
__attribute__((visibility("hidden"))) long markpatch_system_call(long number, long a, long b, long c, long d, long e);
/* The same, unless the process's seccomp filter is known to forbid the call. See system.h. */
__attribute__((visibility("hidden"))) long markpatch_guarded_call(long number, long a, long b, long c, long d, long e);

#endif

#define MARKPATCH_INTERNALS
#include <markpatch/arch.h>

#ifndef MARK__ARCH_HEADER
#error "markpatch does not support this architecture"
#endif

#endif
