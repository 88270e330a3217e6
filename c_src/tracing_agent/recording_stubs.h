/* Recording stubs: code that is made for the fields of a site, and writes a hit into the thread's ring by itself.
 *
 * arch/ has the part that all of them share, as a template. markpatch/patching/probes/recording_stubs.py copies that
 * beside a module's trampolines, and appends the instructions that load the fields. A stub makes the same tests as
 * begin_quickly in recorder/quick.h. If one fails, it changes nothing and goes to the dispatcher.
 *
 * With --where, a stub first stores the values on its own stack and tests them there. A hit that fails the condition
 * so needs neither a ring nor the time.
 *
 * A stub outlives the trace that it was made for. So all that belongs to one trace is in a struct stub_plan, which
 * the agent gives to the site at a hit that has come the slow way. The site is then *primed*.
 */
#ifndef MARKPATCH_RECORDING_STUBS_H
#define MARKPATCH_RECORDING_STUBS_H

/* Where the templates find the fields of each structure. priming.c checks these numbers. A stub stays in its process,
 * so a change to one takes a new version of the scratch regions. */
#define SITE_MARKER 0
#define SITE_STUB_STATE 24

#define MARKER_CALL 0
#define MARKER_HOOK 16
#define MARKER_WISH 36
#define MARKER_TRACES 38
#define WISH_OFF 1

#define STATE_SLOT 0
#define STATE_TICKET 8

#define PLAN_RECORD_SIZE 0 /* and the entry, so that these eight bytes are the start of a record */
#define PLAN_PROCESS 8
#define PLAN_FIRST_TEST 16

#define TEST_LOW 0
#define TEST_MASK 8
#define TEST_COUNT 16
#define TEST_VALUE_AT 24
#define TEST_IF_INSIDE 28
#define TEST_IF_OUTSIDE 32

#define SESSION_SHARED 0
#define SESSION_NUMBER 16
#define SESSION_SLOT_BIT 20
#define SESSION_WINDOW 24
#define SESSION_SCALE 32
#define SESSION_RECENT 64

#define SHARED_CLOSED 24
#define SHARED_TOOL_LIFE 32
#define TOOL_DIED 0x40000000

#define PROCESS_SERIAL 0

#define WRITER_RING 0
#define WRITER_DATA 8
#define WRITER_SIZE 16
#define WRITER_LIMIT 20
#define WRITER_SERIAL 24
#define WRITER_TID 28
#define WRITER_THREAD_POINTER 32
#define WRITER_STACK_LOW 40
#define WRITER_STACK_SIZE 48
#define WRITER_TID_WORD 56
#define WRITER_HIT 64
#define WRITER_ANCHOR_TICKS 88
#define WRITER_ANCHOR_NS 96

#define RING_TID 8
#define RING_HEAD 64
#define RING_BUSY 68

#define RECORD_TIME 8
#define RECORD_VALUES 16
#define VALUES_SIZE 256 /* of the most values that a site has */

#define PREFETCH_DISTANCE 1024

/* What a test can lead to, besides another test. */
#define LEAD_TO_RECORD 0
#define LEAD_TO_DISCARD 1

#ifndef __ASSEMBLER__

#include "../recorder/recorder.h"

/* The writable state of a site that has a recording stub. It is zero until the site is first primed.
 *
 * The tool never resets it. A stub uses it only while the slot still has the session whose number is in the ticket, so
 * a ticket that is stale, or that does not go with the slot, is harmless. */
struct stub_state {
    _Alignas(8) uint64_t slot; /* the address of an element of the agent's `sessions` */
    uint64_t ticket; /* The low half is the session's `number`, and the high half the offset from it to a stub_plan. */
};

/* One comparison of --where. A value is inside if `(value - low) & mask` is less than `count`. */
struct range_test {
    _Alignas(8) uint64_t low;
    uint64_t mask, count;
    uint32_t value_at;              /* the offset of the value in a record */
    uint32_t if_inside, if_outside; /* the offset of the next test in the stub_plan, or a LEAD_TO_ constant */
};

/* How one site's hits are recorded in one session. It lies in the session's pool. */
struct stub_plan {
    uint32_t record_size, entry;
    _Alignas(8) uint64_t process; /* the address of the session's struct trace_process */
    uint32_t first_test; /* as `if_inside` */
    struct range_test tests[];
};

#pragma GCC visibility push(hidden)

/* range_tests.c. Returns how many tests --where takes for a plan's events at most, or -1 if a stub cannot apply it. */
int markpatch_count_range_tests(const struct trace_configuration *configuration, const struct trace_plan *plan);
/* Fills in `first_test` and `tests`, so that a stub records just the events that markpatch_trace_may_pass passes. */
void markpatch_make_range_tests(const struct trace_configuration *configuration, const struct trace_plan *plan,
                                struct stub_plan *for_stub);

#pragma GCC visibility pop

#endif
#endif
