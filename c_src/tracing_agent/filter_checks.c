/* Guards against a seccomp filter that passes no hook, such as one that generated code installs.
 *
 * A program sets no_new_privs just before it installs a filter. For a while after that, we make no system call until
 * the tool has looked for a new filter. Asking the kernel would be such a call, and so would sleeping, so this spins.
 * markpatch/tracing/control/filter_checks.py answers.
 */
#include "tracing_agent.h"

enum { MOST_SPINS = 2000000000 }; /* This takes a second or two, after which the tool is taken to be stopped. */

void markpatch_expect_filter(void)
{
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = live_session(slot);

        if (!session)
            continue;
        markpatch_trace_prepare_threads(session, 0);
        if (markpatch_ask_tool(session, REQUEST_FILTER_CHECKS))
            __atomic_store_n(&session->expects_filter, true, __ATOMIC_RELAXED);
    }
}

/* Returns whether the tool has looked since this was called, or has stopped looking in good order. */
static bool await_check(struct trace_session *session)
{
    struct trace_shared *shared = session->shared;
    uint32_t question = __atomic_add_fetch(&shared->filter_questions, 1, __ATOMIC_SEQ_CST);

    for (unsigned spins = 0; spins < MOST_SPINS; spins++) {
        /* Pairs with the tool's system calls between its write of what is forbidden and its answer. */
        if ((int32_t)(__atomic_load_n(&shared->filter_answers, __ATOMIC_ACQUIRE) - question) >= 0)
            return true;
        if (trace_is_over(shared))
            break;
        if (!__atomic_load_n(&shared->checks_filters, __ATOMIC_ACQUIRE)) {
            __atomic_store_n(&session->expects_filter, false, __ATOMIC_RELAXED);
            return true;
        }
    }
    __atomic_store_n(&session->expects_filter, false, __ATOMIC_RELAXED);
    return false;
}

bool markpatch_await_filter_checks(void)
{
    bool is_checked = true;

    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = session_in(slot);

        if (session && __atomic_load_n(&session->expects_filter, __ATOMIC_RELAXED) && !trace_is_over(session->shared))
            is_checked &= await_check(session);
    }
    return is_checked;
}

void markpatch_stop_expecting_filter(void)
{
    markpatch_await_filter_checks();
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = session_in(slot);

        if (session)
            __atomic_store_n(&session->expects_filter, false, __ATOMIC_RELAXED);
    }
}
