/* The templates of recording stubs, which ../recording_stubs.h explains. Only their copies run.
 *
 * The site's own stub has stepped over the red zone and one word for the flags, pushed %rax, put its struct site in
 * %rax, and called this. markpatch/arch/x86/field_code.py knows the frame: */
#define TESTED_VALUES 0 /* VALUES_SIZE bytes */
#define SAVED_SESSION 256
#define HIT_WORD 264
#define NEXT_HEAD 272
#define ARITHMETIC_FLAGS 276
#define SAVED_SITE 280
#define SAVED_RDI 288
#define SAVED_RSI 296
#define SAVED_RDX 304
#define SAVED_RCX 312
#define FRAME 320 /* Then come the return address and %rax. */
#define DISPATCHERS_FLAGS 336
#define SITES_STACK 472

#include "../recording_stubs.h"

    .cfi_sections .debug_frame
    .section .note.GNU-stack, "", %progbits
    .text

/* These two are far quicker than pushf and popf. */
.macro save_arithmetic_flags
    lahf
    seto %al
    mov %eax, ARITHMETIC_FLAGS(%rsp)
    mov SAVED_SITE(%rsp), %rax
.endm

.macro restore_arithmetic_flags
    mov ARITHMETIC_FLAGS(%rsp), %eax
    add $0x7f, %al
    sahf
.endm

/* Stores all the flags where markpatch_enter expects them. The return address must be on top of the stack. */
.macro give_flags_to_dispatcher
    pushf
    .cfi_adjust_cfa_offset 8
    popq DISPATCHERS_FLAGS - FRAME(%rsp)
    .cfi_adjust_cfa_offset -8
.endm

.macro save register, place
    mov %\register, \place(%rsp)
    .cfi_rel_offset %\register, \place
.endm

.macro restore register, place
    mov \place(%rsp), %\register
    .cfi_same_value %\register
.endm

.macro each_register operation
    \operation rcx, SAVED_RCX
    \operation rdx, SAVED_RDX
    \operation rsi, SAVED_RSI
    \operation rdi, SAVED_RDI
.endm

.macro leave_frame
    each_register restore
    lea FRAME(%rsp), %rsp
    .cfi_adjust_cfa_offset -FRAME
.endm

/* Leaves the session in %rsi and the stub_plan in %rdi, if the site is primed and that trace is its only listener. */
.macro find_plan otherwise
    movslq SITE_STUB_STATE(%rax), %rcx
    mov SITE_STUB_STATE + STATE_TICKET(%rax, %rcx), %rdi
    mov SITE_STUB_STATE + STATE_SLOT(%rax, %rcx), %rsi
    test %rsi, %rsi
    jz \otherwise
    mov (%rsi), %rsi
    test %rsi, %rsi
    jz \otherwise
    cmp SESSION_NUMBER(%rsi), %edi
    jne \otherwise
    shr $32, %rdi
    add %rsi, %rdi

    movslq SITE_MARKER(%rax), %rcx
    movzbl SITE_MARKER + MARKER_TRACES(%rax, %rcx), %edx
    cmp SESSION_SLOT_BIT(%rsi), %edx
    jne \otherwise
    cmpb $WISH_OFF, SITE_MARKER + MARKER_WISH(%rax, %rcx)
    jne \otherwise
    cmpq $0, SITE_MARKER + MARKER_CALL(%rax, %rcx)
    jne \otherwise
    cmpq $0, SITE_MARKER + MARKER_HOOK(%rax, %rcx)
    je \otherwise
.endm

/* This is is_in_own_process. */
.macro check_process otherwise
    mov PLAN_PROCESS(%rdi), %rax
    mov PROCESS_SERIAL(%rax), %eax
    cmp WRITER_SERIAL(%rcx), %eax
    jne \otherwise
.endm

/* Leaves the thread's writer in %rcx and its ring in %rdx, as own_writer would, if no other hit is under way. */
.macro find_writer otherwise
    lea SITES_STACK(%rsp), %rax
    mov %rax, %rdx /* This is trace_stack_bucket. */
    shr $14, %rdx
    imul $0x9e3779b9 - 0x100000000, %edx, %edx
    shr $19, %edx
    mov SESSION_RECENT(%rsi, %rdx, 8), %rcx
    test %rcx, %rcx
    jz \otherwise
    sub WRITER_STACK_LOW(%rcx), %rax
    cmp WRITER_STACK_SIZE(%rcx), %rax
    jae \otherwise
    check_process \otherwise
    mov WRITER_RING(%rcx), %rdx
    mov WRITER_TID(%rcx), %eax
    cmp RING_TID(%rdx), %eax
    jne \otherwise
    cmpq $0, WRITER_HIT(%rcx)
    jne \otherwise
    rdfsbase %rax /* This is slow, and costs least when it comes just before rdtsc. */
    cmp WRITER_THREAD_POINTER(%rcx), %rax
    jne \otherwise
    mov WRITER_TID_WORD(%rcx), %rax /* Only now is that known to be mapped. */
    mov (%rax), %eax
    cmp WRITER_TID(%rcx), %eax
    jne \otherwise
.endm

.macro begin_hit
    lea HIT_WORD(%rsp), %rax
    mov %rax, (%rax)
    mov %rax, WRITER_HIT(%rcx)
    movl $1, RING_BUSY(%rdx)
.endm

.macro end_hit
    mov WRITER_RING(%rcx), %rdx
    movl $0, RING_BUSY(%rdx)
    movq $0, WRITER_HIT(%rcx)
.endm

/* Leaves in %rsi a record that has all but its values, if the time is known and the ring has space. */
.macro begin_record otherwise
    rdtsc
    shl $32, %rdx
    or %rdx, %rax
    sub WRITER_ANCHOR_TICKS(%rcx), %rax
    cmp SESSION_WINDOW(%rsi), %rax
    jae \otherwise
    imul SESSION_SCALE(%rsi), %rax
    shr $32, %rax
    add WRITER_ANCHOR_NS(%rcx), %rax

    mov WRITER_RING(%rcx), %rdx
    mov RING_HEAD(%rdx), %edx
    mov WRITER_LIMIT(%rcx), %esi
    sub %edx, %esi
    cmp PLAN_RECORD_SIZE(%rdi), %esi
    jb \otherwise
    mov WRITER_SIZE(%rcx), %esi
    sub $8, %esi
    and %edx, %esi
    add WRITER_DATA(%rcx), %rsi
    prefetcht0 PREFETCH_DISTANCE(%rsi)
    mov %rax, RECORD_TIME(%rsi)
    mov PLAN_RECORD_SIZE(%rdi), %rax
    mov %rax, (%rsi)
    add %eax, %edx
    mov %edx, NEXT_HEAD(%rsp)
.endm

/* Makes the range test whose offset is in %edx, and leaves in %edx what that leads to. */
.macro make_test
    mov TEST_VALUE_AT(%rdi, %rdx), %eax
    mov (%rsi, %rax), %rax
    sub TEST_LOW(%rdi, %rdx), %rax
    and TEST_MASK(%rdi, %rdx), %rax
    cmp TEST_COUNT(%rdi, %rdx), %rax
    mov TEST_IF_OUTSIDE(%rdi, %rdx), %eax
    cmovb TEST_IF_INSIDE(%rdi, %rdx), %eax
    mov %eax, %edx
.endm

/* This is trace_is_over, for the session in %rsi. */
.macro if_over then
    mov SESSION_SHARED(%rsi), %rax
    cmpl $0, SHARED_CLOSED(%rax)
    jne \then
    testl $TOOL_DIED, SHARED_TOOL_LIFE(%rax)
    jnz \then
.endm

/* The tool appends the code that stores the values in the record at %rsi. That may change %rax and %rdx, and ends at
 * NAME.finish, or at NAME.abandon if a value is out of its reach. While the values are stored only to be tested, %rcx
 * is 0. The tool also writes the jump to markpatch_enter. */
.macro template name, keeps_flags
    .balign 16
    .type \name, %function
\name:
    .cfi_startproc
    lea -FRAME(%rsp), %rsp
    .cfi_adjust_cfa_offset FRAME
    each_register save
    mov %rax, SAVED_SITE(%rsp)
    .if \keeps_flags
    save_arithmetic_flags
    .endif
    find_plan .Lslow\@
    cmpl $LEAD_TO_RECORD, PLAN_FIRST_TEST(%rdi)
    jne .Lfetch_for_tests\@
.Lrecord\@:
    find_writer .Lslow\@
    begin_hit
    begin_record \name\().abandon
    jmp .Lvalues\@

\name\().finish:
    test %rcx, %rcx
    jz .Lfirst_test\@
    check_process .Lend_hit\@
    mov WRITER_RING(%rcx), %rdx
    mov NEXT_HEAD(%rsp), %eax
    mov %eax, RING_HEAD(%rdx) /* This publishes the record, since stores are seen in order. */
.Lend_hit\@:
    end_hit
.Lreturn\@:
    .if \keeps_flags
    restore_arithmetic_flags
    .endif
    .cfi_remember_state
    leave_frame
    ret
    .cfi_restore_state

.Lfetch_for_tests\@:
    mov %rsi, SAVED_SESSION(%rsp)
    lea TESTED_VALUES - RECORD_VALUES(%rsp), %rsi
    xor %ecx, %ecx
    jmp .Lvalues\@
.Ltest\@:
    make_test
    jmp .Lverdict\@
.Lfirst_test\@:
    mov PLAN_FIRST_TEST(%rdi), %edx
.Lverdict\@:
    cmp $LEAD_TO_DISCARD, %edx
    ja .Ltest\@
    mov SAVED_SESSION(%rsp), %rsi
    jb .Lrecord\@
    if_over .Lslow\@
    jmp .Lreturn\@

\name\().abandon:
    test %rcx, %rcx
    jz .Lslow\@
    end_hit
.Lslow\@:
    .if \keeps_flags
    restore_arithmetic_flags
    .endif
    mov SAVED_SITE(%rsp), %rax
    .cfi_remember_state
    leave_frame
    give_flags_to_dispatcher
\name\().to_dispatcher:
    .fill 5, 1, 0xcc
    .cfi_restore_state

.Lvalues\@:
    .cfi_endproc
    .size \name, . - \name
.endm

template stub_template, 0
template stub_template_keeping_flags, 1
