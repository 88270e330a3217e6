#include "head.h"

    .arch armv8-a+fp+simd /* the dispatcher's C is compiled without these extensions */

/* The stub has pushed x0 and x30, and put its struct site in x0. Every other register comes back
 * as it was, even from a probe that breaks the ABI. markpatch/arch/aarch64/stubs.py knows this frame:
 *
 *   0 x29, x30   16 x1 to x28   240 nzcv, fpsr   256 fpcr   272 the stub's pushes
 *
 * Below it is the struct hit. For a call of a user's probe function, q0 to q31 and the struct call follow. */
#define FRAME 272
#define VECTORS_SIZE 512

.macro save first, second
    stp x\first, x\second, [sp, #8 + 8 * \first]
    .cfi_rel_offset \first, 8 + 8 * \first
    .cfi_rel_offset \second, 8 + 8 * \second
.endm

.macro restore first, second
    ldp x\first, x\second, [sp, #8 + 8 * \first]
    .cfi_same_value \first
    .cfi_same_value \second
.endm

.macro each_pair operation
    \operation 1, 2
    \operation 3, 4
    \operation 5, 6
    \operation 7, 8
    \operation 9, 10
    \operation 11, 12
    \operation 13, 14
    \operation 15, 16
    \operation 17, 18
    \operation 19, 20
    \operation 21, 22
    \operation 23, 24
    \operation 25, 26
    \operation 27, 28
.endm

.macro each_vector operation, kind, base, start, step
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    \operation \kind\n, [\base, #\start + \step * \n]
    .endr
.endm

function markpatch_enter
    stp x29, x30, [sp, #-FRAME]!
    .cfi_def_cfa_offset FRAME
    .cfi_rel_offset 29, 0
    .cfi_rel_offset 30, 8
    mov x29, sp
    .cfi_def_cfa_register 29
    each_pair save
    mrs x1, nzcv
    mrs x2, fpsr
    mrs x3, fpcr
    stp x1, x2, [sp, #240]
    str x3, [sp, #256]
    mov x1, sp
    sub sp, sp, #HIT_SIZE
    mov x2, sp
    bl markpatch_begin
    cbz w0, 9f
    sub sp, sp, #VECTORS_SIZE + CALL_SIZE /* the struct call starts with the probe's stack arguments */
    each_vector str, q, sp, CALL_SIZE, 16
    mov w2, #1

1:  sub x0, x29, #HIT_SIZE
    mov x1, sp
    bl markpatch_next
    cbz w0, 2f
    ldp d0, d1, [sp, #CALL_FLOATS]
    ldp d2, d3, [sp, #CALL_FLOATS + 16]
    ldp d4, d5, [sp, #CALL_FLOATS + 32]
    ldp d6, d7, [sp, #CALL_FLOATS + 48]
    ldp x0, x1, [sp, #CALL_INTEGERS]
    ldp x2, x3, [sp, #CALL_INTEGERS + 16]
    ldp x4, x5, [sp, #CALL_INTEGERS + 32]
    ldp x6, x7, [sp, #CALL_INTEGERS + 48]
    ldr x16, [sp, #CALL_PROBE]
    blr x16
    add x29, sp, #CALL_SIZE + VECTORS_SIZE + HIT_SIZE
    mov w2, #0
    b 1b

2:  each_vector ldr, q, sp, CALL_SIZE, 16
    ldp x2, x3, [x29, #248]
    msr fpsr, x2
    mrs x2, fpcr
    cmp x2, x3
    b.eq 9f
    msr fpcr, x3

9:  mov sp, x29
    .cfi_def_cfa_register 31
    ldr x1, [sp, #240]
    msr nzcv, x1
    each_pair restore
    ldp x29, x30, [sp], #FRAME
    .cfi_def_cfa_offset 0
    .cfi_same_value 29
    .cfi_same_value 30
    ret
end_function markpatch_enter

function markpatch_save_vectors
    each_vector str, d, x0, 0, 8
    ret
end_function markpatch_save_vectors

function markpatch_system_call
    mov x8, x0
    mov x0, x1
    mov x1, x2
    mov x2, x3
    mov x3, x4
    mov x4, x5
    mov x5, #0
    svc #0
    ret
end_function markpatch_system_call

function markpatch_call_slot
    mov x16, x0
    ldr x17, [x16]
    br x17
end_function markpatch_call_slot

/* markpatch_enter, for a caller in C. */
function markpatch_enter_from_c
    b markpatch_enter
end_function markpatch_enter_from_c

/* No register is free for the last jump, and a direct one may not reach. So x16 leads to a few instructions
 * that the tool has put near where the thread stopped. They load the true x16, and jump. */
remote_call_stub
    blr x8
    mov x4, x0
    mov x8, #MACHINE_GETPID
.Lsystem_call:
    svc #0
.Ltail:
    adr x16, .Lsaved
    ldp x0, x1, [x16], #16
    msr nzcv, x0
    mov sp, x1
    mov x0, #2 /* SIG_SETMASK */
    adr x1, .Lmask
    mov x2, #0
    mov x3, #8
    mov x8, #MACHINE_SIGPROCMASK
    svc #0
    ldp x0, x1, [x16], #16
    ldp x2, x3, [x16], #16
    ldp x4, x5, [x16], #16
    ldp x6, x7, [x16], #16
    ldp x8, x9, [x16], #16
    ldp x10, x11, [x16], #16
    ldp x12, x13, [x16], #16
    ldp x14, x15, [x16], #16
    ldp x17, x18, [x16], #16
    ldp x30, x16, [x16]
    br x16 /* a guarded control stack would reject a ret, which no call matches */
end_remote_call_stub 22, 8
