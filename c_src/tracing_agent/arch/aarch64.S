/* The templates of recording stubs, which ../recording_stubs.h explains. Only their copies run.
 *
 * The site's own stub has pushed x0 and x30, put its struct site in x0, and called this.
 * markpatch/arch/aarch64/field_code.py knows the frame: */
#define TESTED_VALUES 0 /* VALUES_SIZE bytes */
#define SAVED_SESSION 256
#define HIT_WORD 264
#define NEXT_HEAD 272
#define SAVED_FLAGS 280
#define SAVED_X1 288 /* and so on to x6 */
#define FRAME 336    /* Then come x0 and x30. */
#define SITES_STACK 368

#include "../recording_stubs.h"

    .cfi_sections .debug_frame
    .section .note.GNU-stack, "", %progbits
    .text

.macro save first, second
    stp x\first, x\second, [sp, #SAVED_X1 + 8 * (\first - 1)]
    .cfi_rel_offset \first, SAVED_X1 + 8 * (\first - 1)
    .cfi_rel_offset \second, SAVED_X1 + 8 * (\second - 1)
.endm

.macro restore first, second
    ldp x\first, x\second, [sp, #SAVED_X1 + 8 * (\first - 1)]
    .cfi_same_value \first
    .cfi_same_value \second
.endm

.macro each_pair operation
    \operation 1, 2
    \operation 3, 4
    \operation 5, 6
.endm

.macro leave_frame keeps_flags
    .if \keeps_flags
    ldr w1, [sp, #SAVED_FLAGS]
    msr nzcv, x1
    .endif
    each_pair restore
    add sp, sp, #FRAME
    .cfi_adjust_cfa_offset -FRAME
.endm

/* Leaves the session in x5 and the stub_plan in x2, if the site is primed and that trace is its only listener. */
.macro find_plan otherwise
    ldrsw x1, [x0, #SITE_STUB_STATE]
    add x1, x1, x0
    add x1, x1, #SITE_STUB_STATE + STATE_TICKET
    ldar x2, [x1] /* Pairs with the store in markpatch_prime. */
    ldur x5, [x1, #STATE_SLOT - STATE_TICKET]
    cbz x5, \otherwise
    ldar x5, [x5] /* Pairs with the store in markpatch_join. */
    cbz x5, \otherwise
    ldr w1, [x5, #SESSION_NUMBER]
    cmp w1, w2
    b.ne \otherwise
    add x2, x5, x2, lsr #32

    ldrsw x3, [x0, #SITE_MARKER]
    add x3, x3, x0
    ldrb w1, [x3, #SITE_MARKER + MARKER_TRACES]
    ldr w6, [x5, #SESSION_SLOT_BIT]
    cmp w1, w6
    b.ne \otherwise
    ldrb w1, [x3, #SITE_MARKER + MARKER_WISH]
    cmp w1, #WISH_OFF
    b.ne \otherwise
    ldr x1, [x3, #SITE_MARKER + MARKER_CALL]
    cbnz x1, \otherwise
    ldr x1, [x3, #SITE_MARKER + MARKER_HOOK]
    cbz x1, \otherwise
.endm

/* This is is_in_own_process. */
.macro check_process otherwise
    ldr x1, [x2, #PLAN_PROCESS]
    ldr w1, [x1, #PROCESS_SERIAL]
    ldr w6, [x3, #WRITER_SERIAL]
    cmp w1, w6
    b.ne \otherwise
.endm

/* Leaves the thread's writer in x3 and its ring in x4, as own_writer would, if no other hit is under way. */
.macro find_writer otherwise
    add x4, sp, #SITES_STACK
    lsr x1, x4, #14 /* This is trace_stack_bucket. */
    mov w6, #0x79b9
    movk w6, #0x9e37, lsl #16
    mul w1, w1, w6
    lsr w1, w1, #19
    add x1, x5, x1, lsl #3
    ldr x3, [x1, #SESSION_RECENT]
    cbz x3, \otherwise
    mrs x6, tpidr_el0
    ldr x1, [x3, #WRITER_THREAD_POINTER]
    cmp x1, x6
    b.ne \otherwise
    ldr x1, [x3, #WRITER_STACK_LOW]
    ldr x6, [x3, #WRITER_STACK_SIZE]
    sub x4, x4, x1
    cmp x4, x6
    b.hs \otherwise
    check_process \otherwise
    ldr x1, [x3, #WRITER_TID_WORD]
    ldr w1, [x1]
    ldr w6, [x3, #WRITER_TID]
    cmp w1, w6
    b.ne \otherwise
    ldr x4, [x3, #WRITER_RING]
    ldr w1, [x4, #RING_TID]
    cmp w1, w6
    b.ne \otherwise
    ldr x1, [x3, #WRITER_HIT]
    cbnz x1, \otherwise
.endm

.macro begin_hit
    add x1, sp, #HIT_WORD
    str x1, [x1]
    str x1, [x3, #WRITER_HIT]
    mov w1, #1
    str w1, [x4, #RING_BUSY]
.endm

.macro end_hit
    add x1, x4, #RING_BUSY
    stlr wzr, [x1] /* Pairs with the tool's load of `busy`. */
    str xzr, [x3, #WRITER_HIT]
.endm

/* Leaves in x5 a record that has all but its values, if the time is known and the ring has space. */
.macro begin_record otherwise
    mrs x6, cntvct_el0
    ldr x1, [x3, #WRITER_ANCHOR_TICKS]
    sub x6, x6, x1
    ldr x1, [x5, #SESSION_WINDOW]
    cmp x6, x1
    b.hs \otherwise
    ldr x1, [x5, #SESSION_SCALE]
    mul x6, x6, x1
    ldr x1, [x3, #WRITER_ANCHOR_NS]
    add x6, x1, x6, lsr #32

    ldr w1, [x4, #RING_HEAD]
    ldr w5, [x3, #WRITER_LIMIT]
    sub w5, w5, w1
    ldr w4, [x2, #PLAN_RECORD_SIZE]
    cmp w5, w4
    add w4, w4, w1
    str w4, [sp, #NEXT_HEAD]
    ldr x4, [x3, #WRITER_RING]
    b.lo \otherwise
    ldr w5, [x3, #WRITER_SIZE]
    sub w5, w5, #8
    and w1, w1, w5
    ldr x5, [x3, #WRITER_DATA]
    add x5, x5, x1
    prfm pstl1keep, [x5, #PREFETCH_DISTANCE]
    ldr x1, [x2, #PLAN_RECORD_SIZE]
    str x1, [x5]
    str x6, [x5, #RECORD_TIME]
.endm

/* Makes the range test whose offset is in w4, and leaves in w4 what that leads to. */
.macro make_test
    add x4, x2, x4
    ldr w1, [x4, #TEST_VALUE_AT]
    ldr x1, [x5, x1]
    ldr x6, [x4, #TEST_LOW]
    sub x1, x1, x6
    ldr x6, [x4, #TEST_MASK]
    and x1, x1, x6
    ldr x6, [x4, #TEST_COUNT]
    cmp x1, x6
    ldr w1, [x4, #TEST_IF_INSIDE]
    ldr w6, [x4, #TEST_IF_OUTSIDE]
    csel w4, w1, w6, lo
.endm

/* This is trace_is_over, for the session in x5. */
.macro if_over then
    ldr x6, [x5, #SESSION_SHARED]
    ldr w1, [x6, #SHARED_CLOSED]
    cbnz w1, \then
    ldr w1, [x6, #SHARED_TOOL_LIFE]
    tst w1, #TOOL_DIED
    b.ne \then
.endm

/* The tool appends the code that stores the values in the record at x5. That may change x1 and x6, and ends at
 * NAME.finish, or at NAME.abandon if a value is out of its reach. While the values are stored only to be tested, x3 is
 * 0. The tool also writes the jump to markpatch_enter. */
.macro template name, keeps_flags
    .balign 16
    .type \name, %function
\name:
    .cfi_startproc
    sub sp, sp, #FRAME
    .cfi_adjust_cfa_offset FRAME
    each_pair save
    .if \keeps_flags
    mrs x1, nzcv
    str w1, [sp, #SAVED_FLAGS]
    .endif
    find_plan .Lslow\@
    ldr w1, [x2, #PLAN_FIRST_TEST]
    cmp w1, #LEAD_TO_RECORD
    b.ne .Lfetch_for_tests\@
.Lrecord\@:
    find_writer .Lslow\@
    begin_hit
    begin_record \name\().abandon
    b .Lvalues\@

\name\().finish:
    cbz x3, .Lfirst_test\@
    check_process .Lend_hit\@
    add x6, x4, #RING_HEAD
    ldr w1, [sp, #NEXT_HEAD]
    stlr w1, [x6] /* This publishes the record, and pairs with the tool's load of the head. */
.Lend_hit\@:
    end_hit
.Lreturn\@:
    .cfi_remember_state
    leave_frame \keeps_flags
    ret
    .cfi_restore_state

.Lfetch_for_tests\@:
    str x5, [sp, #SAVED_SESSION]
    sub x5, sp, #RECORD_VALUES - TESTED_VALUES
    mov x3, #0
    b .Lvalues\@
.Ltest\@:
    make_test
    b .Lverdict\@
.Lfirst_test\@:
    ldr w4, [x2, #PLAN_FIRST_TEST]
.Lverdict\@:
    cmp w4, #LEAD_TO_DISCARD
    b.hi .Ltest\@
    ldr x5, [sp, #SAVED_SESSION]
    b.lo .Lrecord\@
    if_over .Lslow\@
    b .Lreturn\@

\name\().abandon:
    cbz x3, .Lslow\@
    end_hit
.Lslow\@:
    .cfi_remember_state
    leave_frame \keeps_flags
\name\().to_dispatcher:
    brk #0
    .cfi_restore_state

.Lvalues\@:
    .cfi_endproc
    .size \name, . - \name
.endm

template stub_template, 0
template stub_template_keeping_flags, 1
