/* What every assembly file starts with: the struct file that the tool fills in, and a way to define functions. */
#include "../dispatcher.h"

    .cfi_sections .debug_frame
    .section .head, "ax"
    .globl markpatch_file
    .hidden markpatch_file
markpatch_file:
    .zero 48
    .section .note.GNU-stack, "", %progbits
    .text
    .balign 16

.macro function name
    .globl \name
    .hidden \name
    .type \name, %function
\name:
    .cfi_startproc
.endm

.macro end_function name
    .cfi_endproc
    .size \name, . - \name
.endm

/* The remote-call stub, which the tool copies into a process to have a stopped thread make a call for it. The
 * thread enters at .Lcall with a function in the register of a system call's number, or at .Lsystem_call.
 *
 * The tool stops the thread again at .Ltail. If the tool has died, the thread goes on: it puts back its signal
 * mask and its registers, from .Lmask and .Lsaved, and returns to where it was. None of this uses the
 * thread's stack. markpatch/arch/NAME/threads.py has the order of the registers. */
.macro remote_call_stub
    .section .gate, ""
    .balign 8
.Lstub:
    .ascii "mkp gate"
    .short .Lcall - .Lstub, .Lsystem_call - .Lstub, .Ltail - .Lstub, .Lmask - .Lstub
.Lcall:
.endm

/* Ends the stub with space for the thread's signal mask, and for `words` registers of `word` bytes each. */
.macro end_remote_call_stub words, word
    .balign 8
.Lmask:
    .quad 0
    .quad -1 /* a mask of every signal */
.Lsaved:
    .zero \words * \word
.endm
