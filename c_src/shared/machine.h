/* The part of an architecture's header that the runtime and the agent use. Include this before any other of ours.
 *
 * For the runtime, each defines:
 *   machine_site_forms    how a site of this width that can branch to target is switched; false if there is none
 *   machine_ticks         the processor's counter, which the kernel calls MACHINE_CLOCKSOURCE; that is "" for none
 *   MACHINE_GUARD_*       if code that is checked for landing pads needs a flag of its own for mprotect
 * For the agent:
 *   MACHINE_MMAP, MACHINE_MUNMAP, MACHINE_SIGPROCMASK   the numbers of those system calls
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

/* The agent's assembly defines it. */
__attribute__((visibility("hidden"))) long markpatch_system_call(long number, long a, long b, long c, long d, long e);

#endif

#define MARKPATCH_INTERNALS
#include <markpatch/arch.h>

#ifndef MARK__ARCH_HEADER
#error "markpatch does not support this architecture"
#endif

#endif
