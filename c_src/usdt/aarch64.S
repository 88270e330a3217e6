#include "usdt.h"
#include "head.h"

    .arch armv8-a+fp+simd /* which the C beside it is compiled without */

/* The site has pushed x0 and x30, and put its struct site in x0. Every other register comes back
 * as it was, even from a probe that breaks the ABI. markpatch/usdt/aarch64.py knows this frame:
 *
 *   0 x29, x30   16 x1 to x28   240 nzcv, fpsr   256 fpcr   272 q0 to q31   784 the site's pushes */
.macro each_pair operation
    \operation x1, x2, [sp, #16]
    \operation x3, x4, [sp, #32]
    \operation x5, x6, [sp, #48]
    \operation x7, x8, [sp, #64]
    \operation x9, x10, [sp, #80]
    \operation x11, x12, [sp, #96]
    \operation x13, x14, [sp, #112]
    \operation x15, x16, [sp, #128]
    \operation x17, x18, [sp, #144]
    \operation x19, x20, [sp, #160]
    \operation x21, x22, [sp, #176]
    \operation x23, x24, [sp, #192]
    \operation x25, x26, [sp, #208]
    \operation x27, x28, [sp, #224]
.endm

.macro each_vector operation
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    \operation q\n, [x29, #272 + 16 * \n]
    .endr
.endm

markpatch_enter:
    sub sp, sp, #784
    stp x29, x30, [sp]
    mov x29, sp
framed:
    each_pair stp
    mrs x1, nzcv
    mrs x2, fpsr
    mrs x3, fpcr
    stp x1, x2, [sp, #240]
    str x3, [sp, #256]
    each_vector str
    mov x1, sp
    sub sp, sp, #HIT_SIZE /* the struct hit, which starts with the probe's stack arguments */
    mov x2, sp
    bl markpatch_begin
    cbz w0, 9f
    mov w1, #1

1:  mov x0, sp
    bl markpatch_next
    cbz w0, 2f
    ldp d0, d1, [sp, #HIT_FLOATS]
    ldp d2, d3, [sp, #HIT_FLOATS + 16]
    ldp d4, d5, [sp, #HIT_FLOATS + 32]
    ldp d6, d7, [sp, #HIT_FLOATS + 48]
    ldp x0, x1, [sp, #HIT_INTEGERS]
    ldp x2, x3, [sp, #HIT_INTEGERS + 16]
    ldp x4, x5, [sp, #HIT_INTEGERS + 32]
    ldp x6, x7, [sp, #HIT_INTEGERS + 48]
    ldr x16, [sp, #HIT_PROBE]
    blr x16
    add x29, sp, #HIT_SIZE
    mov w1, #0
    b 1b

2:  each_vector ldr
    ldp x2, x3, [x29, #248]
    msr fpsr, x2
    mrs x2, fpcr
    cmp x2, x3
    b.eq 9f
    msr fpcr, x3

9:  mov sp, x29
    ldr x1, [sp, #240]
    msr nzcv, x1
    each_pair ldp
    ldp x29, x30, [sp]
unframed:
    add sp, sp, #784
    ret
left:

markpatch_system_call:
    mov x8, x0
    mov x0, x1
    mov x1, x2
    mov x2, x3
    mov x3, x4
    svc #0
    ret

markpatch_call_slot:
    mov x16, x0
    ldr x17, [x16]
    br x17
