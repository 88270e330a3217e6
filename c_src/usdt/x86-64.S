#include "usdt.h"
#include "head.h"

/* xsavec and xrstor cost far more than the rest of a hit. Usually only the SSE registers are in use,
 * and the upper AVX-512 bank that glibc's string functions touch; those are saved by hand. */
#define SSE 0x02
#define UPPER_BANK 0xa0 /* zmm16 to zmm31, and the masks */
#define NOT_BY_HAND 0x45 /* x87, and the upper parts of ymm0 to ymm15 */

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

/* The site has stepped over the red zone, pushed the flags and %rax, and put its struct site in
 * %rax. Every other register comes back as it was, even from a probe that breaks the ABI.
 * markpatch/usdt/x86.py knows the order of the saved registers. */
markpatch_enter:
    push %rbp
    mov %rsp, %rbp
    push %rbx
framed:
    .irp register, rcx, rdx, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
    push %\register
    .endr
    sub $128, %rsp
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movq %xmm\n, 8 * \n(%rsp)
    .endr
    cld
    mov %rax, %rdi
    mov %rsp, %rsi
    sub $HIT_SIZE, %rsp
    and $-16, %rsp
    mov %rsp, %rbx
    mov %rsp, %rdx
    call markpatch_begin
    test %eax, %eax
    jz 9f

    /* Below the saved state: 96 bytes of stack arguments, our %rbx and %rbp, and the parts saved by hand. */
    sub HIT_STATE_SIZE(%rbx), %rsp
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
4:  mov $1, %esi

5:  mov %rbx, %rdi
    call markpatch_next
    test %eax, %eax
    jz 6f
    .irp n, 0, 1, 2, 3, 4, 5
    movups 16 * \n(%rbx), %xmm0
    movups %xmm0, 16 * \n(%rsp)
    .endr
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movq HIT_FLOATS + 8 * \n(%rbx), %xmm\n
    .endr
    mov HIT_INTEGERS(%rbx), %rdi
    mov HIT_INTEGERS + 8(%rbx), %rsi
    mov HIT_INTEGERS + 16(%rbx), %rdx
    mov HIT_INTEGERS + 24(%rbx), %rcx
    mov HIT_INTEGERS + 32(%rbx), %r8
    mov HIT_INTEGERS + 40(%rbx), %r9
    mov $8, %eax
    call *HIT_PROBE(%rbx)
    mov 96(%rsp), %rbx
    mov 104(%rsp), %rbp
    cld
    xor %esi, %esi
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

9:  lea -104(%rbp), %rsp
    .irp register, r15, r14, r13, r12, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rbx, rbp
    pop %\register
    .endr
unframed:
    ret
left:

markpatch_system_call:
    mov %rdi, %rax
    mov %rsi, %rdi
    mov %rdx, %rsi
    mov %rcx, %rdx
    mov %r8, %r10
    syscall
    ret

markpatch_call_slot:
    jmp *(%rdi)
