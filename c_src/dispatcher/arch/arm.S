#include "head.h"

    .syntax unified
    .arm
    .fpu vfpv3 /* the dispatcher's C is compiled without floating point */

/* The stub has pushed r0, r1 and lr, and put its struct site in r0 and in r1 the return address
 * that unwinding is to go on from. Every other register comes back as it was, even from a probe that breaks
 * the ABI. markpatch/arch/arm/stubs.py and unwind.py know this frame:
 *
 *   0 the site's r0 to r15   64 APSR   68 our return address   72 FPSCR   76 the stub's pushes
 *
 * r11 points at r4's place. Below the frame is the struct hit. For a call of a user's probe function, d0 to d31,
 * our r4 and r11, and the struct call follow. */
#define FRAME 76
#define VECTORS (CALL_SIZE + 16)

.macro each_kept directive
    .irp n, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12
    \directive \n
    .endr
.endm

.macro in_frame n
    .cfi_offset \n, 4 * \n - FRAME
.endm

function markpatch_enter
    sub sp, sp, #FRAME
    .cfi_def_cfa_offset FRAME
    str lr, [sp, #68]
    .cfi_offset 14, 68 - FRAME
    add lr, sp, #8
    stm lr, {r2-r12}
    each_kept in_frame
    mrs r2, APSR
    str r2, [sp, #64]
    add r3, sp, #FRAME
    ldm r3!, {r4, r5, r6}
    stm sp, {r4, r5}
    str r3, [sp, #52]
    str r6, [sp, #56]
    str r1, [sp, #60]
    add r11, sp, #16
    .cfi_def_cfa 11, FRAME - 16
    mov r1, sp
    sub r4, sp, #HIT_SIZE
    bic r4, r4, #7
    mov sp, r4
    mov r2, r4
    bl markpatch_begin
    cmp r0, #0
    beq 9f

    sub sp, sp, #VECTORS + 256
    str r4, [sp, #CALL_SIZE]
    str r11, [sp, #CALL_SIZE + 4]
    mov r2, #1
    ldr r0, [r4, #HIT_STATE_WAY]
    cmp r0, #STATE_16
    blo 1f
    vmrs r0, fpscr
    str r0, [r11, #72 - 16]
    add r0, sp, #VECTORS
    vstmia r0!, {d0-d15}
    beq 1f
    vstmia r0, {d16-d31}

1:  mov r0, r4
    mov r1, sp
    bl markpatch_next
    cmp r0, #0
    beq 2f
    ldr r0, [r4, #HIT_STATE_WAY]
    cmp r0, #STATE_16
    addhs r0, sp, #CALL_FLOATS
    vldmiahs r0, {d0-d7}
    ldr ip, [sp, #CALL_PROBE]
    pop {r0-r3} /* the struct call starts with the probe's arguments */
    blx ip
    sub sp, sp, #16
    ldr r4, [sp, #CALL_SIZE]
    ldr r11, [sp, #CALL_SIZE + 4]
    mov r2, #0
    b 1b

2:  ldr r0, [r4, #HIT_STATE_WAY]
    cmp r0, #STATE_16
    blo 9f
    ldr r0, [r11, #72 - 16]
    vmsr fpscr, r0
    add r0, sp, #VECTORS
    vldmia r0!, {d0-d15}
    beq 9f
    vldmia r0, {d16-d31}

9:  sub sp, r11, #16
    .cfi_def_cfa 13, FRAME
    ldm sp, {r0, r1} /* a hook may have changed them, and the stub pops its own copies */
    add lr, sp, #FRAME
    stm lr, {r0, r1}
    ldr r2, [sp, #64]
    msr APSR_nzcvqg, r2
    add lr, sp, #8
    ldm lr, {r2-r12}
    each_kept .cfi_same_value
    ldr lr, [sp, #68]
    .cfi_same_value 14
    add sp, sp, #FRAME
    .cfi_def_cfa_offset 0
    bx lr
end_function markpatch_enter

/* Not every processor has d16 to d31, so they are stored only if an operand is in one of them. */
function markpatch_save_vectors
    vstmia r0!, {d0-d15}
    cmp r1, #128
    bxlo lr
    vstmia r0, {d16-d31}
    bx lr
end_function markpatch_save_vectors

function markpatch_system_call
    push {r4, r5, r7, lr}
    .cfi_def_cfa_offset 16
    .cfi_offset 4, -16
    .cfi_offset 5, -12
    .cfi_offset 7, -8
    .cfi_offset 14, -4
    mov r7, r0
    mov r0, r1
    mov r1, r2
    mov r2, r3
    ldr r3, [sp, #16]
    ldr r4, [sp, #20]
    mov r5, #0
    svc #0
    pop {r4, r5, r7, pc}
end_function markpatch_system_call

function markpatch_call_slot
    mov ip, r0
    ldr pc, [ip]
end_function markpatch_call_slot

/* markpatch_enter, for a caller in C. */
function markpatch_enter_from_c
    b markpatch_enter
end_function markpatch_enter_from_c

remote_call_stub
    blx r7
    mov r4, r0
    mov r7, #MACHINE_GETPID
.Lsystem_call:
    svc #0
.Ltail:
    adr ip, .Lsaved
    ldm ip!, {r0, r1}
    msr APSR_nzcvqg, r0
    mov sp, r1
    mov r0, #2 /* SIG_SETMASK */
    adr r1, .Lmask
    mov r2, #0
    mov r3, #8
    mov r7, #MACHINE_SIGPROCMASK
    svc #0
    ldr lr, [ip], #4
    ldm ip, {r0-r12, pc}
end_remote_call_stub 17, 4
