/* The hooks at which a process is about to restrict itself: by seccomp, by dropping privileges, or by a limit.
 * markpatch/targets/process/lifecycle_hooks.py says where they go. */
#include "tracing_agent.h"

enum { PR_SET_SECCOMP = 22, PR_SET_TSC = 26, PR_TSC_SIGSEGV = 2, PRCTL_STRICT = 1, PRCTL_FILTER = 2 };
enum { PR_SET_NO_NEW_PRIVS = 38, PR_SET_SYSCALL_USER_DISPATCH = 59, DISPATCH_OFF = 0 };
enum { SECCOMP_STRICT = 0, SECCOMP_FILTER = 1, SECCOMP_ALL_THREADS = 1 };

/* The operands of a hook at a system call instruction. */
struct system_call {
    uintptr_t number, a, b, c, d;
};

/* Sends the calling thread's next hit to the slow path. The fast path reads the processor's counter, even once its
 * trace is over, and only the slow path can turn it on again. */
static void end_fast_path(void)
{
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = session_in(slot);
        uintptr_t thread_pointer;

        if (!session)
            continue;
        thread_pointer = machine_thread_key(session->has_quick_key);
        for (struct trace_writer *writer = session->writers; writer < writers_end(session); writer++)
            if (writer->thread_pointer == thread_pointer && writer->stack_size)
                writer->stack_size = 0;
    }
}

/* Prepares for a filter that forbids these calls. A sandboxed worker is less privileged than its parent, so it gets a
 * ring file of its own if it can. */
static void confine(uintptr_t forbidden, bool in_all_threads)
{
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = live_session(slot);

        if (!session)
            continue;
        markpatch_replace_ring_file(session, false);
        markpatch_trace_prepare_threads(session, forbidden);
    }
    markpatch_forbid(forbidden, in_all_threads);
    if (forbidden & FORBIDDEN(COUNTER))
        end_fast_path();
}

static void count_filter(void)
{
    __atomic_fetch_add(&agent()->restrictions.filter_count, 1, __ATOMIC_RELAXED);
}

static void before_strict_mode(void)
{
    markpatch_stop_expecting_filter();
    confine(FORBIDDEN_ALL_CALLS | FORBIDDEN(COUNTER), false);
    count_filter();
}

static void before_filter(uintptr_t program, bool in_all_threads)
{
    uintptr_t forbidden;

    if (program < SYSTEM_SMALLEST_PAGE) /* libseccomp passes a null pointer to learn which flags the kernel knows. */
        return;
    markpatch_stop_expecting_filter();
    if (!markpatch_judge_filter(program, &forbidden))
        return;
    confine(forbidden, in_all_threads);
    count_filter();
}

static void before_prctl(const struct system_call *call)
{
    if ((int)call->a == PR_SET_SECCOMP && call->b == PRCTL_STRICT)
        before_strict_mode();
    else if ((int)call->a == PR_SET_SECCOMP && call->b == PRCTL_FILTER)
        before_filter(call->c, false);
    else if ((int)call->a == PR_SET_NO_NEW_PRIVS)
        markpatch_expect_filter();
    else if ((int)call->a == PR_SET_TSC && (int)call->b == PR_TSC_SIGSEGV)
        confine(FORBIDDEN(COUNTER), false);
    else if ((int)call->a == PR_SET_SYSCALL_USER_DISPATCH && call->b != DISPATCH_OFF) /* Our calls would get SIGSYS. */
        confine(FORBIDDEN_ALL_CALLS, false);
}

/* Strict mode with a flag fails, and is ignored here. libseccomp asks for it to learn whether this call exists. */
static void before_seccomp(const struct system_call *call)
{
    if ((unsigned)call->a == SECCOMP_STRICT && !(unsigned)call->b && !call->c)
        before_strict_mode();
    else if ((unsigned)call->a == SECCOMP_FILTER)
        before_filter(call->c, call->b & SECCOMP_ALL_THREADS);
}

/* Gives the process a ring file of its own. Servers change their effective ids back and forth for each request, so only
 * the first such change does that. A change that `may_be_final` always does. */
static void before_dropping_privileges(bool may_be_final)
{
    if (!agent()->is_privileged)
        return;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = session_in(slot);

        if (session && (may_be_final || !session->process->has_own_ring_file))
            markpatch_replace_ring_file(session, true);
    }
}

static bool is_among(uintptr_t number, const unsigned short *numbers, size_t size)
{
    for (size_t index = 0; index < size / sizeof *numbers; index++)
        if (numbers[index] == number)
            return true;
    return false;
}

/* Prepares for a system call of the program's. Returns whether the call has been carried out here in its place. */
static bool before_system_call(const struct system_call *call)
{
    static const unsigned short final_calls[] = {MACHINE_USER_ID_CALLS, MACHINE_CAPSET};
    static const unsigned short other_calls[] = {MACHINE_OTHER_ID_CALLS};
    bool can_skip = is_allowed(FORBIDDEN(SCHED_YIELD));

    if (call->number == MACHINE_MLOCKALL)
        return can_skip && markpatch_lock_program((int)call->a);
    if (call->number == MACHINE_PRLIMIT)
        return can_skip && call->c && (!(int)call->a || (int)call->a == SYSTEM_CALL(GETPID, 0)) &&
               markpatch_set_limit((int)call->b, (const void *)call->c, (void *)call->d);
    if (call->number == MACHINE_PRCTL)
        before_prctl(call);
    else if (call->number == MACHINE_SECCOMP)
        before_seccomp(call);
    else if (is_among(call->number, final_calls, sizeof final_calls))
        before_dropping_privileges((int)call->a != -1); /* An id of -1 leaves the real id as it is. */
    else if (is_among(call->number, other_calls, sizeof other_calls))
        before_dropping_privileges(false);
    return false;
}

/* Returns the word from which the register with the call's number is restored. Where a machine has its accumulator
 * first among the saved registers, that is only a copy. */
static uintptr_t *saved_number(const struct hit *hit)
{
    int offset = hit->site->operands[0].base;

    return (uintptr_t *)((uintptr_t)hit->saved + (offset ? offset : MACHINE_SAVED_NUMBER));
}

/* The lifecycle hook before a system call instruction. Its operands are the call's number and first four arguments. */
void markpatch_system_call_hit(struct markpatch_marker *marker, struct hit *hit)
{
    const uint64_t *values = hit->values;
    struct system_call call;

    (void)marker;
    markpatch_read_operands(hit);
    call = (struct system_call){(unsigned)values[0], (uintptr_t)values[1], (uintptr_t)values[2], (uintptr_t)values[3],
                                (uintptr_t)values[4]};
    if (before_system_call(&call)) /* The instruction still runs, so it gets a call that only returns 0. */
        *saved_number(hit) = MACHINE_SCHED_YIELD;
}

/* The C library's syscall function can start a program too. Other code that does has a hook of its own. */
void markpatch_syscall_function_hit(struct markpatch_marker *marker, struct hit *hit)
{
    markpatch_system_call_hit(marker, hit);
    if (hit->values[0] == MACHINE_EXECVE || hit->values[0] == MACHINE_EXECVEAT)
        markpatch_exec_hit(marker, hit);
}

/* The lifecycle hook at a function that may drop privileges for good. */
void markpatch_user_change_hit(struct markpatch_marker *marker, struct hit *hit)
{
    (void)marker, (void)hit;
    before_dropping_privileges(true);
}

/* The lifecycle hook at a function that changes ids in a way that a server may repeat for each request. */
void markpatch_id_change_hit(struct markpatch_marker *marker, struct hit *hit)
{
    (void)marker, (void)hit;
    before_dropping_privileges(false);
}
