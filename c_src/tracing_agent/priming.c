/* Primes the sites that have a recording stub, so that their later hits need neither the dispatcher nor the recorder. */
#include "../recorder/quick.h"
#include "recording_stubs.h"
#include "tracing_agent.h"

#if __SIZEOF_POINTER__ == 8 /* No other machine has recording stubs. */
#define IS_AT(type, field, offset) _Static_assert(offsetof(struct type, field) == offset, #offset)
IS_AT(site, marker, SITE_MARKER);
IS_AT(site, stub_state, SITE_STUB_STATE);
IS_AT(markpatch_marker, call, MARKER_CALL);
IS_AT(markpatch_marker, hook, MARKER_HOOK);
IS_AT(markpatch_marker, wish, MARKER_WISH);
IS_AT(markpatch_marker, traces, MARKER_TRACES);
IS_AT(stub_state, slot, STATE_SLOT);
IS_AT(stub_state, ticket, STATE_TICKET);
IS_AT(stub_plan, record_size, PLAN_RECORD_SIZE + offsetof(struct trace_record, size));
IS_AT(stub_plan, entry, PLAN_RECORD_SIZE + offsetof(struct trace_record, entry));
IS_AT(stub_plan, process, PLAN_PROCESS);
IS_AT(stub_plan, first_test, PLAN_FIRST_TEST);
IS_AT(range_test, low, TEST_LOW);
IS_AT(range_test, mask, TEST_MASK);
IS_AT(range_test, count, TEST_COUNT);
IS_AT(range_test, value_at, TEST_VALUE_AT);
IS_AT(range_test, if_inside, TEST_IF_INSIDE);
IS_AT(range_test, if_outside, TEST_IF_OUTSIDE);
IS_AT(trace_session, shared, SESSION_SHARED);
IS_AT(trace_session, number, SESSION_NUMBER);
IS_AT(trace_session, slot_bit, SESSION_SLOT_BIT);
IS_AT(trace_session, clock.window, SESSION_WINDOW);
IS_AT(trace_session, clock.scale, SESSION_SCALE);
IS_AT(trace_session, recent, SESSION_RECENT);
IS_AT(trace_shared, closed, SHARED_CLOSED);
IS_AT(trace_shared, tool_life, SHARED_TOOL_LIFE);
IS_AT(trace_process, serial, PROCESS_SERIAL);
IS_AT(trace_writer, ring, WRITER_RING);
IS_AT(trace_writer, data, WRITER_DATA);
IS_AT(trace_writer, size, WRITER_SIZE);
IS_AT(trace_writer, limit, WRITER_LIMIT);
IS_AT(trace_writer, serial, WRITER_SERIAL);
IS_AT(trace_writer, tid, WRITER_TID);
IS_AT(trace_writer, thread_pointer, WRITER_THREAD_POINTER);
IS_AT(trace_writer, stack_low, WRITER_STACK_LOW);
IS_AT(trace_writer, stack_size, WRITER_STACK_SIZE);
IS_AT(trace_writer, tid_word, WRITER_TID_WORD);
IS_AT(trace_writer, hit, WRITER_HIT);
IS_AT(trace_writer, anchor.ticks, WRITER_ANCHOR_TICKS);
IS_AT(trace_writer, anchor.ns, WRITER_ANCHOR_NS);
IS_AT(trace_ring, tid, RING_TID);
IS_AT(trace_ring, head, RING_HEAD);
IS_AT(trace_ring, busy, RING_BUSY);
IS_AT(trace_record, time_ns, RECORD_TIME);
IS_AT(trace_record, values, RECORD_VALUES);
_Static_assert(TOOL_DIED == TRACE_TOOL_DIED && VALUES_SIZE == 8 * MOST_VALUES, "the constants agree");
_Static_assert(WISH_OFF == MARKPATCH_WISH_OFF && PREFETCH_DISTANCE == PREFETCHED, "the constants agree");

/* Returns whether a stub can do all that the recorder does with a plan's hits, but for applying --where. */
static bool suits_a_stub(const struct trace_session *session, const struct trace_plan *plan)
{
    bool is_judged_as_a_span = session->configuration.step_count && (plan->begins || plan->ends);

    return plan->usable && can_count_ticks(session) && !session->configuration.wants_stacks && !is_judged_as_a_span;
}

/* Returns a new plan for a stub, or null if the site is to stay with the recorder. */
static const struct stub_plan *new_stub_plan(struct trace_session *session, const struct trace_plan *plan)
{
    struct stub_plan *for_stub;
    int tests;

    if (!suits_a_stub(session, plan) || (tests = markpatch_count_range_tests(&session->configuration, plan)) < 0)
        return NULL;
    if (!(for_stub = markpatch_trace_spare_memory(session, sizeof *for_stub + (size_t)tests * sizeof *for_stub->tests)))
        return NULL;
    for_stub->record_size = size_of_values(plan);
    for_stub->entry = plan->entry;
    for_stub->process = (uintptr_t)session->process;
    markpatch_make_range_tests(&session->configuration, plan, for_stub);
    return for_stub;
}

void markpatch_prime(struct trace_session *session, const struct site *site, const struct trace_plan *plan)
{
    struct stub_state *state = MARKPATCH_FOLLOW(struct stub_state *, site->stub_state);
    uint64_t slot = (uintptr_t)&agent()->sessions[__builtin_ctz(session->slot_bit)];
    const struct stub_plan *for_stub;

    if (__atomic_load_n(&state->slot, __ATOMIC_RELAXED) != slot)
        __atomic_store_n(&state->slot, slot, __ATOMIC_RELAXED);
    if ((uint32_t)__atomic_load_n(&state->ticket, __ATOMIC_RELAXED) == session->number)
        return;
    if ((for_stub = new_stub_plan(session, plan))) {
        uint64_t offset = (uintptr_t)for_stub - (uintptr_t)session;

        /* Pairs with the stub's load of the ticket. */
        __atomic_store_n(&state->ticket, offset << 32 | session->number, __ATOMIC_RELEASE);
    }
}
#else
void markpatch_prime(struct trace_session *session, const struct site *site, const struct trace_plan *plan)
{
    (void)session, (void)site, (void)plan;
}
#endif
