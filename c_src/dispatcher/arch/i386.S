#include "head.h"

#define STATE 128 /* below it are the probe's arguments, and our %ebx and %ebp */
#define ARGUMENT_WORDS (2 * MOST_OPERANDS + 1)

/* The stub has pushed the flags and %eax, and put in %eax how far its struct site is from the return
 * address. Every other register comes back as it was, even from a probe that breaks the ABI.
 * markpatch/arch/x86/stubs.py knows the order of the saved registers. */
function markpatch_enter
    push %ebp
    .cfi_def_cfa_offset 8
    .cfi_offset %ebp, -8
    mov %esp, %ebp
    .cfi_def_cfa_register %ebp
    below = 8
    .irp register, edi, esi, ebx, ecx, edx
    push %\register
    below = below + 4
    .cfi_offset %\register, -below
    .endr
    pushl 8(%ebp)
    cld
    add 4(%ebp), %eax
    mov %esp, %ecx
    sub $HIT_SIZE, %esp
    and $-16, %esp
    mov %esp, %ebx
    push %ebx /* for alignment */
    push %ebx
    push %ecx
    push %eax
    call markpatch_begin
    test %eax, %eax
    jz 9f

    /* Below the hit is the struct call, and below that the saved state. */
    lea -CALL_SIZE(%ebx), %eax
    sub HIT_STATE_SIZE(%ebx), %eax
    and $-64, %eax
    lea -STATE(%eax), %esp
    mov %ebx, STATE - 8(%esp)
    mov %ebp, STATE - 4(%esp)
    lea STATE + 512(%esp), %edi
    xor %eax, %eax
    mov $16, %ecx
    rep stosl /* xsave's header */
    xor %edx, %edx
    mov $STATE_MASK, %eax
    cmpb $STATE_FXSAVE, HIT_STATE_WAY(%ebx)
    jb 1f
    je 2f
    xsave STATE(%esp)
    jmp 3f
1:  fnsave STATE(%esp)
    jmp 4f
2:  fxsave STATE(%esp)
3:  emms /* a callee expects an empty x87 stack */
4:  mov $1, %edx

5:  lea -CALL_SIZE(%ebx), %esi
    mov %ebx, (%esp)
    mov %esi, 4(%esp)
    mov %edx, 8(%esp)
    call markpatch_next
    test %eax, %eax
    jz 6f
    .set at, 0
    .rept ARGUMENT_WORDS
    mov at(%esi), %eax
    mov %eax, at(%esp)
    .set at, at + 4
    .endr
    call *CALL_PROBE(%esi)
    mov STATE - 8(%esp), %ebx
    mov STATE - 4(%esp), %ebp
    cld
    xor %edx, %edx
    jmp 5b

6:  xor %edx, %edx
    mov $STATE_MASK, %eax
    cmpb $STATE_FXSAVE, HIT_STATE_WAY(%ebx)
    jb 7f
    je 8f
    xrstor STATE(%esp)
    jmp 9f
7:  frstor STATE(%esp)
    jmp 9f
8:  fxrstor STATE(%esp)

9:  lea -20(%ebp), %esp
    .irp register, edx, ecx, ebx, esi, edi, ebp
    pop %\register
    .cfi_same_value %\register
    .endr
    .cfi_def_cfa %esp, 4
    ret
end_function markpatch_enter

function markpatch_save_vectors
    mov 4(%esp), %eax
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movlps %xmm\n, 8 * \n(%eax)
    .endr
    ret
end_function markpatch_save_vectors

.macro keep register
    push \register
    .cfi_adjust_cfa_offset 4
    .cfi_rel_offset \register, 0
.endm

.macro give_back register
    pop \register
    .cfi_adjust_cfa_offset -4
    .cfi_same_value \register
.endm

function markpatch_system_call
    .irp register, ebx, esi, edi, ebp
    keep %\register
    .endr
    mov 20(%esp), %eax
    mov 24(%esp), %ebx
    mov 28(%esp), %ecx
    mov 32(%esp), %edx
    mov 36(%esp), %esi
    mov 40(%esp), %edi
    xor %ebp, %ebp
    int $0x80
    .irp register, ebp, edi, esi, ebx
    give_back %\register
    .endr
    ret
end_function markpatch_system_call

/* A position-independent PLT needs the GOT in %ebx. */
function markpatch_call_slot
    .irp register, ebx, esi, edi /* the last two for alignment */
    keep %\register
    .endr
    mov 16(%esp), %eax
    mov 20(%esp), %ebx
    call *(%eax)
    .irp register, edi, esi, ebx
    give_back %\register
    .endr
    ret
end_function markpatch_call_slot

/* markpatch_enter, for a caller in C. */
function markpatch_enter_from_c
    mov 4(%esp), %eax
    sub (%esp), %eax
    jmp markpatch_enter
end_function markpatch_enter_from_c

/* Only a call gives the stub its own address, and that would use the stack. So the tool adds the address to
 * each operand of the form `.Lsaved - .Lstub + MARKED`. */
#define MARKED 0x6b6d0000
remote_call_stub
    cld
    sub $12, %esp
    push %ebx
    call *%eax
    mov %eax, %edi
    mov $MACHINE_GETPID, %eax
.Lsystem_call:
    int $0x80
.Ltail:
    mov $.Lsaved - .Lstub + MARKED, %esp
    popf
    pop %esp
    mov $2, %ebx /* SIG_SETMASK; nothing from here on changes the flags */
    mov $.Lmask - .Lstub + MARKED, %ecx
    mov $0, %edx
    mov $8, %esi
    mov $MACHINE_SIGPROCMASK, %eax
    int $0x80
    .set at, 8
    .irp register, eax, ebx, ecx, edx, esi, edi, ebp
    mov .Lsaved - .Lstub + MARKED + at, %\register
    .set at, at + 4
    .endr
    jmp *.Lsaved - .Lstub + MARKED + at
end_remote_call_stub 10, 4
