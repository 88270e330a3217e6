/* Chooses the header of the architecture that is being compiled for. Internal.
 *
 * Each defines, for the sites:
 *   MARK__NOP_SITE    the site of the nop layout, from label 21 to label 2
 *   MARK__NOP_KIND    its record's kind; MARK__NOP_DETAIL is that record's detail
 *   MARK__SLOT_JUMP   a jump through the pointer at label 7, ending from label 8 to 9
 *   MARK__SLOT_SCRATCH  what that jump clobbers
 *   MARK__PAD         the landing pad that an indirect jump needs, if any
 *   MARK__JUMP        the mnemonic of a direct branch
 *   MARK__ADDRESS     puts a hidden symbol's address in %0, with no relocation at load time
 *   MARK__ACQUIRE     orders the site before the loads of its call path
 *   MARK__WRITE and so on  the numbers of the built-in probe's system calls
 *   MARK__STAT_MODE   the offset of st_mode in what MARK__FSTATAT fills in
 *   MARK__USDT_PLACE  a USDT operand at an offset from a register
 *   MARK__LARGEST_PAGE  that any of its kernels uses, if not 4096
 *   MARK__COMPARE_AND_SWAP  of an unsigned, if the compiler's own would call a library
 *   MARK__HELPERS     assembly that those need in each file, if any
 *   MARK__TEE         the assembly of __markpatch1_tee: see tee.h
 *   MARK__PASSES_DOUBLES_ALIKE  0 if a variadic function gets a double in other registers than another function does
 * If it can make an unseen call, it includes a second header, NAME-thunks.h, which defines:
 *   MARK__THUNKS      the assembly that each file carries: the thunks, and __markpatch1_shield, which calls
 *                     __markpatch1_deliver_all in a frame that a backtrace passes, but no exception
 *   MARK__ENTER_THUNK  calls a thunk with the struct at label 7, and goes on at label 8. It also loads the marker's
 *                     first word, by which the audit of every release knows whose call path this is
 *   MARK__UNSEEN_CLOBBERS  what that changes; or else MARK__UNSEEN_STATEMENT, the whole asm statement
 *   MARK__REGISTER_NAMES  in the order in which they are saved; MARK__REGISTER_ALIASES gives other names a number
 *   MARK__WHOLE_REGISTER  the operand modifier that prints such a name
 *   MARK__CAN_HIDE    whether the function at hand uses only registers that the thunks save, if not always
 *   MARK__START_LIST  fills in a va_list of words in memory
 * Its second part is for the runtime and the agent alone: c_src/shared/machine.h lists that.
 *
 * No label is made of ones and zeros, as clang's Intel syntax would read a reference to it as binary.
 * Every site is switched by one store that the architecture allows while other cores run it.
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
