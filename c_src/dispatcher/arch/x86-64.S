#include "head.h"

/* xsavec and xrstor cost far more than the rest of a hit. Usually only the SSE registers are in use,
 * and the upper AVX-512 bank that glibc's string functions touch; those are saved by hand. */
#define SSE 0x02
#define UPPER_BANK 0xa0 /* zmm16 to zmm31, and the masks */
#define NOT_BY_HAND 0x45 /* x87, and the upper parts of ymm0 to ymm15 */

/* The offset from %rbp at which the stub has pushed the flags, and the bits of two flags in their second byte. */
#define FLAGS 24
#define DIRECTION 4
#define OVERFLOW 8

.macro save operation, register, place
    \operation \register, \place(%rsp)
.endm

.macro restore operation, register, place
    \operation \place(%rsp), \register
.endm

.macro each_xmm way
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    \way movaps, %xmm\n, 128+160+16*\n
    .endr
.endm

.macro each_upper way
    .irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
    \way vmovaps, %zmm\n, 128+576+64*\n-1024
    .endr
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    \way kmovq, %k\n, 128+1600+8*\n
    .endr
.endm

/* Restores the arithmetic flags. popf would take a quarter of a hit's time. */
.macro restore_flags
    movzwl FLAGS(%rbp), %eax
    rol $8, %ax
    and $OVERFLOW, %al
    add $0x80 - OVERFLOW, %al
    sahf
.endm

.macro pop_and_return registers:vararg
    .irp register, \registers
    pop %\register
    .cfi_same_value %\register
    .endr
    .cfi_def_cfa %rsp, 8
    ret
.endm

/* The stub has stepped over the red zone, pushed the flags and %rax, and put its struct site in
 * %rax. The flags and every other register come back as they were, even from a probe that breaks the ABI.
 * markpatch/arch/x86/stubs.py knows the order of the saved registers. */
function markpatch_enter
    push %rbp
    .cfi_def_cfa_offset 16
    .cfi_offset %rbp, -16
    mov %rsp, %rbp
    .cfi_def_cfa_register %rbp
    below = 16
    .irp register, rbx, rcx, rdx, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
    push %\register
    below = below + 8
    .cfi_offset %\register, -below
    .endr

    testb $DIRECTION, FLAGS + 1(%rbp)
    jz 10f
    cld
10: mov %rax, %rdi
    mov %rsp, %rsi
    sub $HIT_SIZE, %rsp
    and $-16, %rsp
    mov %rsp, %rbx
    mov %rsp, %rdx
    call markpatch_begin
    test %eax, %eax
    jz 9f

    /* Below the hit is the struct call, and below that the saved state. Below that are 96 bytes of stack
     * arguments, our %rbx and %rbp, and which parts are saved by hand. */
    sub $CALL_SIZE, %rsp
    mov HIT_STATE_SIZE(%rbx), %eax
    sub %rax, %rsp
    and $-64, %rsp
    add $-128, %rsp
    mov %rbx, 96(%rsp)
    mov %rbp, 104(%rsp)
    xor %edx, %edx
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    mov %rdx, 128 + 512 + 8 * \n(%rsp)
    .endr
    mov %edx, 112(%rsp)
    cmpb $STATE_IN_USE, HIT_STATE_WAY(%rbx)
    jne 0f
    mov $1, %ecx
    xgetbv
    test $NOT_BY_HAND, %al
    jnz 0f
    movl $SSE, 112(%rsp)
    stmxcsr 128 + 24(%rsp)
    each_xmm save
    test $UPPER_BANK, %al
    jz 4f
    movl $SSE | UPPER_BANK, 112(%rsp)
    each_upper save
    jmp 4f

0:  xor %edx, %edx
    mov $STATE_MASK, %eax
    cmpb $STATE_XSAVE, HIT_STATE_WAY(%rbx)
    jb 1f
    je 2f
    xsavec64 128(%rsp)
    jmp 3f
1:  fxsave64 128(%rsp)
    jmp 3f
2:  xsave64 128(%rsp)
3:  cmpb $0, 128 + 4(%rsp) /* a callee expects an empty x87 stack */
    je 4f
    emms
4:  mov $1, %edx

5:  mov %rbx, %rdi
    lea -CALL_SIZE(%rbx), %rsi
    call markpatch_next
    test %eax, %eax
    jz 6f
    .irp n, 0, 1, 2, 3, 4, 5
    movups -CALL_SIZE + 16 * \n(%rbx), %xmm0
    movups %xmm0, 16 * \n(%rsp)
    .endr
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movq CALL_FLOATS - CALL_SIZE + 8 * \n(%rbx), %xmm\n
    .endr
    mov CALL_INTEGERS - CALL_SIZE(%rbx), %rdi
    mov CALL_INTEGERS - CALL_SIZE + 8(%rbx), %rsi
    mov CALL_INTEGERS - CALL_SIZE + 16(%rbx), %rdx
    mov CALL_INTEGERS - CALL_SIZE + 24(%rbx), %rcx
    mov CALL_INTEGERS - CALL_SIZE + 32(%rbx), %r8
    mov CALL_INTEGERS - CALL_SIZE + 40(%rbx), %r9
    mov $8, %eax
    call *CALL_PROBE - CALL_SIZE(%rbx)
    mov 96(%rsp), %rbx
    mov 104(%rsp), %rbp
    cld
    xor %edx, %edx
    jmp 5b

6:  testb $SSE, 112(%rsp)
    jz 8f
    /* Whatever else the probe has begun to use goes back to its initial state, as the zeroed header says. */
    mov $1, %ecx
    xgetbv
    mov 112(%rsp), %ecx
    not %ecx
    and %ecx, %eax
    xor %edx, %edx
    and $STATE_MASK, %eax
    jz 61f
    xrstor64 128(%rsp)
61: ldmxcsr 128 + 24(%rsp)
    each_xmm restore
    testb $UPPER_BANK, 112(%rsp)
    jz 9f
    each_upper restore
    jmp 9f

8:  xor %edx, %edx
    mov $STATE_MASK, %eax
    cmpb $STATE_XSAVE, HIT_STATE_WAY(%rbx)
    jb 7f
    xrstor64 128(%rsp)
    jmp 9f
7:  fxrstor64 128(%rsp)

9:  testb $DIRECTION, FLAGS + 1(%rbp)
    jz 91f
    std
91: restore_flags
    lea -104(%rbp), %rsp
    pop_and_return r15, r14, r13, r12, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rbx, rbp
end_function markpatch_enter

function markpatch_save_vectors
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movq %xmm\n, 8 * \n(%rdi)
    .endr
    ret
end_function markpatch_save_vectors

function markpatch_system_call
    mov %rdi, %rax
    mov %rsi, %rdi
    mov %rdx, %rsi
    mov %rcx, %rdx
    mov %r8, %r10
    mov %r9, %r8
    xor %r9d, %r9d
    syscall
    ret
end_function markpatch_system_call

function markpatch_call_slot
    jmp *(%rdi)
end_function markpatch_call_slot

/* markpatch_enter, for a caller in C. */
function markpatch_enter_from_c
    pushf
    .cfi_adjust_cfa_offset 8
    push %rax
    .cfi_adjust_cfa_offset 8
    mov %rdi, %rax
    call markpatch_enter
    add $16, %rsp
    .cfi_adjust_cfa_offset -16
    ret
end_function markpatch_enter_from_c

remote_call_stub
    cld
    call *%rax
    mov %rax, %r8
    mov $MACHINE_GETPID, %eax
.Lsystem_call:
    syscall
.Ltail:
    lea .Lsaved(%rip), %rsp
    popf
    pop %rsp
    mov $2, %edi /* SIG_SETMASK; nothing from here on changes the flags */
    lea .Lmask(%rip), %rsi
    mov $0, %edx
    mov $8, %r10d
    mov $MACHINE_SIGPROCMASK, %eax
    syscall
    .set at, 16
    .irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11
    mov .Lsaved + at(%rip), %\register
    .set at, at + 8
    .endr
    notrack jmp *.Lsaved + at(%rip)
end_remote_call_stub 12, 8
