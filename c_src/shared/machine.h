/* Gives markpatch's own C the internal part of the architecture's header. Include this before any other markpatch
 * header.
 *
 * For the runtime, each architecture defines:
 *   machine_site_forms         fills in the off and on forms of a site, or returns false if it cannot be switched
 *   MACHINE_GUARD_*            defined if code that is checked for landing pads needs its own mprotect flag
 *
 * For the recorder:
 *   machine_ticks              reads the processor's counter
 *   MACHINE_CLOCKSOURCE        the kernel's name for that counter, or "" if there is none
 *   machine_thread_key         returns the thread pointer, or 0 if the thread has none
 *   MACHINE_QUICK_KEY          the AT_HWCAP2 bit that lets machine_thread_key avoid a system call
 *   MACHINE_CONTROL_BLOCK      how far from the thread pointer, and on which side, a C library may keep the thread id
 *   MACHINE_TAKE_FLOAT         like va_arg for a double or a long double, but gives the bits of a double
 *   MACHINE_SP_COLUMN, MACHINE_FP_COLUMN, MACHINE_LINK_COLUMN
 *                              DWARF's numbers for the stack pointer, the frame pointer and the link register
 *   MACHINE_CODE_BITS          a mask for the bits of a return address that hold the address
 *
 * For the tracing agent:
 *   MACHINE_AUDIT_ARCH         the number by which a seccomp filter identifies the architecture
 *   MACHINE_SAVED_NUMBER       the offset, among a hit's saved registers, of the one with the system call number
 *   MACHINE_USER_ID_CALLS      the numbers of setuid, setreuid and setresuid, for ids of either width
 *   MACHINE_OTHER_ID_CALLS     the numbers of setfsuid, and of the calls that set a group id
 *
 * For the probe dispatcher:
 *   MACHINE_SAVED_FP, MACHINE_SAVED_LINK
 *                              the offsets at which markpatch_enter saves the frame pointer and the link register
 *   MACHINE_MMAP and so on     the numbers of system calls
 *   MACHINE_INTEGER_ARGUMENTS, MACHINE_FLOAT_ARGUMENTS
 *                              how many registers of each kind a variadic call fills before it uses the stack
 *   MACHINE_WIDE_ALIGNMENT     the alignment, in words, of an argument that takes two words
 *   machine_va_list            returns the value to pass as a va_list for arguments that are all in memory
 *   machine_vector_state       returns the size of the vector registers, with how to save them in the low three bits
 *   machine_thread_pointer     returns the thread pointer; call it only if machine_has_thread_pointer
 */
#ifndef MARKPATCH_MACHINE_H
#define MARKPATCH_MACHINE_H

#ifndef __ASSEMBLER__

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The bytes of a site that change when it is switched, with their values as a no-op and as a branch. */
struct site_forms {
    uintptr_t address;
    size_t size;
    uint32_t idle, branch; /* branch is 0 if the target is out of range */
};

/* Returns a branch instruction with a signed distance in its low `bits` bits, or 0 if the distance does not fit. */
static inline uint32_t with_distance(uint32_t opcode, unsigned bits, intptr_t steps)
{
    intptr_t reach = (intptr_t)1 << (bits - 1);

    return steps < -reach || steps >= reach ? 0 : opcode | (uint32_t)(steps & (2 * reach - 1));
}

/* Rounds a wider floating-point number to the bits of a double, with ties to even. `top` holds the number's sign and
 * its 15-bit exponent, and `fraction` holds the bits after its leading one. */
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

/* Makes a system call, and returns its result or -errno. The probe dispatcher defines this in assembly, and the
 * runtime in system.c. */
__attribute__((visibility("hidden"))) long markpatch_system_call(long number, long a, long b, long c, long d, long e);
/* Makes a system call, unless the process's seccomp filter is known to forbid it. See SYSTEM_FORBIDDEN in system.h. */
__attribute__((visibility("hidden"))) long markpatch_guarded_call(long number, long a, long b, long c, long d, long e);

#endif

#define MARKPATCH_INTERNALS
#include <markpatch/arch.h>

#ifndef MARK__ARCH_HEADER
#error "markpatch does not support this architecture"
#endif

#endif
