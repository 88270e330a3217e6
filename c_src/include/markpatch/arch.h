/* Includes the header of the target architecture, and supplies defaults for what it leaves out. Internal.
 *
 * Each architecture's header defines these macros for sites:
 *   MARK__NOP_SITE              the assembly of a site in the nop layout, from label 21 to label 2
 *   MARK__NOP_KIND              the kind of that site's record
 *   MARK__NOP_DETAIL            the detail field of that site's record
 *   MARK__SLOT_JUMP             a jump through the pointer at label 7; its last instruction runs from label 8 to 9
 *   MARK__SLOT_SCRATCH          the registers that MARK__SLOT_JUMP clobbers
 *   MARK__PAD                   the landing pad that an indirect jump needs, if any
 *   MARK__JUMP                  the mnemonic of a direct branch
 *   MARK__ADDRESS               puts a hidden symbol's address in %0, with no relocation at load time
 *   MARK__ACQUIRE               a barrier that orders the site before the loads of its call path
 *   MARK__WRITE and so on       the numbers of the built-in probe's system calls
 *   MARK__STAT_MODE             the offset of st_mode in the structure that MARK__FSTATAT fills in
 *   MARK__USDT_PLACE            the text of a USDT operand at an offset from a register
 *   MARK__LARGEST_PAGE          the largest page size of the architecture's kernels, if that is not 4096
 *   MARK__COMPARE_AND_SWAP      compares and swaps an unsigned, if the compiler's builtin would call a library
 *   MARK__HELPERS               assembly that the macros above need in each file, if any
 *   MARK__TEE                   the assembly of __markpatch1_tee (see tee.h)
 *   MARK__PASSES_DOUBLES_ALIKE  0 if variadic and other functions take a double in different registers
 *
 * An architecture that supports unseen calls (see unseen.h) also has NAME-thunks.h, which defines:
 *   MARK__THUNKS                the assembly that each file carries: the thunks and __markpatch1_shield. The shield
 *                               calls __markpatch1_deliver_all in a frame that stops exceptions but not backtraces
 *   MARK__ENTER_THUNK           calls a thunk with the struct at label 7, and resumes at label 8. It also loads the
 *                               marker's first word, by which every release's audit matches call paths to markers
 *   MARK__UNSEEN_CLOBBERS       the registers that MARK__ENTER_THUNK changes
 *   MARK__UNSEEN_STATEMENT      the whole asm statement, where a list of clobbers is not enough
 *   MARK__REGISTER_NAMES        the saved registers, in the order in which the thunk saves them
 *   MARK__REGISTER_ALIASES      gives the other names of those registers the same numbers
 *   MARK__WHOLE_REGISTER        the operand modifier that prints a register by its name in MARK__REGISTER_NAMES
 *   MARK__CAN_HIDE              whether the thunks save every register that the current function uses; default 1
 *   MARK__START_LIST            fills in a va_list whose arguments are all in memory
 *
 * The part of each header under MARKPATCH_INTERNALS is only for markpatch's own C. c_src/shared/machine.h lists it.
 *
 * No label consists only of ones and zeros, because clang's Intel syntax would read a reference to it as binary.
 * Every site is switched by one store that the architecture allows while other cores run the site.
 */
#ifndef MARKPATCH_ARCH_H
#define MARKPATCH_ARCH_H

#if defined(__x86_64__) && defined(__LP64__)
#define MARK__ARCH_HEADER "arch/x86-64.h"
#elif defined(__i386__)
#define MARK__ARCH_HEADER "arch/i386.h"
#elif defined(__aarch64__) && defined(__LP64__)
#define MARK__ARCH_HEADER "arch/aarch64.h"
#elif defined(__arm__) && __ARM_ARCH >= 7
#define MARK__ARCH_HEADER "arch/arm.h"
#endif

#ifdef MARK__ARCH_HEADER
#include MARK__ARCH_HEADER
#endif

#ifndef MARK__PAD
#define MARK__PAD ""
#endif
#ifndef MARK__PASSES_DOUBLES_ALIKE
#define MARK__PASSES_DOUBLES_ALIKE 1
#endif
#ifndef MARK__COMPARE_AND_SWAP
#define MARK__COMPARE_AND_SWAP __sync_bool_compare_and_swap
#endif
#ifndef MARK__LARGEST_PAGE
#define MARK__LARGEST_PAGE "4096"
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
