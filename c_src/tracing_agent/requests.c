/* Holds a thread while the tool looks at its process. markpatch/tracing/control/requests.py answers. */
#include "tracing_agent.h"

enum { WAIT = 0, WAKE = 1, NAP_NS = 50000000 };
enum { PATIENCE_NS = 1500000000 }; /* A tool with no pulse for this long is taken to be stopped. */

static uint64_t now(const struct trace_session *session)
{
    return markpatch_trace_monotonic_ns(&session->clock);
}

static uint32_t load(const uint32_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE); /* Pairs with the tool's system calls before its stores. */
}

/* Publishes a request, wakes the tool, and returns the request's ticket. */
static uint32_t post(struct trace_session *session, unsigned kind, uint32_t tid)
{
    struct trace_shared *shared = session->shared;
    uint32_t pid_space = markpatch_trace_pid_space(session);
    uint32_t ticket = __atomic_add_fetch(&shared->tickets, 1, __ATOMIC_RELAXED);
    struct trace_request *request = &shared->requests[ticket % TRACE_MAX_REQUESTS];

    request->kind = kind;
    request->tid = tid;
    request->pid_space = pid_space;
    /* Both operations pair with the tool's loads in RequestQueue.waiting. */
    __atomic_store_n(&request->ticket, ticket, __ATOMIC_RELEASE);
    __atomic_fetch_add(&shared->posted, 1, __ATOMIC_RELEASE);
    SYSTEM_CALL(FUTEX, &shared->posted, WAKE, 1);
    return ticket;
}

/* Posts a request and sleeps until it is answered, the trace ends, or the tool's pulse stops. */
static void wait_for_tool(struct trace_session *session, unsigned kind, uint32_t tid)
{
    struct trace_shared *shared = session->shared;
    uint32_t pulse = load(&shared->pulse), ticket = post(session, kind, tid);
    uint64_t deadline = pulse == load(&shared->stopped_pulse) ? 0 : now(session) + PATIENCE_NS;

    while (!trace_is_over(shared) && is_allowed(FORBIDDEN(FUTEX))) {
        struct trace_request *request = &shared->requests[ticket % TRACE_MAX_REQUESTS];
        struct system_time nap = {0, NAP_NS};
        uint32_t answered = load(&request->answered);

        if (answered == ticket)
            return;
        if (load(&shared->pulse) != pulse) {
            pulse = load(&shared->pulse);
            deadline = now(session) + PATIENCE_NS;
        } else if (now(session) >= deadline) {
            __atomic_store_n(&shared->stopped_pulse, pulse, __ATOMIC_RELAXED);
            __atomic_fetch_add(&shared->missed, 1, __ATOMIC_RELAXED);
            return;
        }
        SYSTEM_CALL(FUTEX, &request->answered, WAIT, answered, &nap);
        if (load(&request->answered) != ticket && load(&request->ticket) != ticket)
            ticket = post(session, kind, tid); /* So many threads are waiting that another has taken the place. */
    }
}

bool markpatch_ask_tool(struct trace_session *session, unsigned kind)
{
    /* The tool stops the thread for these two, after which its wait goes on as restart_syscall. */
    bool is_stopped = kind == REQUEST_LIBRARIES || kind == REQUEST_EXEC;
    uintptr_t needed = FORBIDDEN(FUTEX) | (is_stopped ? FORBIDDEN(RESTART_SYSCALL) : 0);
    uint32_t tid = markpatch_trace_tid(session);

    if (!tid || !is_allowed(needed) || !trace_has_clock(session))
        return false;
    wait_for_tool(session, kind, tid);
    return true;
}
