/* What every assembly file starts with: the struct file that the tool fills in, and a way to define functions. */
#include "../agent.h"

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
