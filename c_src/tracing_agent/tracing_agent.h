/* The tracing agent is the code that `trace` and `load` map into a running process, once. It consists of the probe
 * dispatcher, the recorder and the files of this folder, linked as one block. markpatch (here "the tool") drives it
 * from markpatch/targets/process/agent/tracing_agent.py.
 *
 * Its memory, from low addresses to high, is: the stack for remote calls, the struct tracing_agent, the header of the
 * scratch region, and the code. That stays mapped for good, so anything large is mapped only while a trace lasts.
 */
#ifndef MARKPATCH_TRACING_AGENT_H
#define MARKPATCH_TRACING_AGENT_H

#include "../dispatcher/dispatcher.h"
#include "../recorder/recorder.h"

enum {
    AGENT_MODULES_SIZE = 256 << 10,  /* The table of modules is for unwinding stacks. */
    AGENT_MAPPINGS_SIZE = 128 << 10, /* The list of mappings follows it. */
    AGENT_TABLES_SIZE = AGENT_MODULES_SIZE + AGENT_MAPPINGS_SIZE,
    AGENT_STACK_SIZE = 8192,
    AGENT_LOAD_STACK_SIZE = 248 << 10, /* dlopen runs on a stack that is a scratch region of its own. */
    AGENT_STATE_SIZE = 8192,
    AGENT_CODE_OFFSET = 4096, /* The code starts this far into its scratch region. */
};

/* A remote call returns 0, one of these, or an enum trace_fault. */
enum { AGENT_NO_FILE = 100, AGENT_NOT_LOADED, AGENT_BUSY };

/* The arguments of a remote call, which the tool fills in, and the results that it reads back. */
struct remote_call {
    long socket; /* The call sets this to the socket on which it waits for descriptors. Until then it is -1. */
    struct trace_host host;
    unsigned long slot;
    void *(*dlopen)(const char *, int);
    void *(*dlsym)(void *, const char *);
    char *(*dlerror)(void);
    void (*open_channel)(void);
    const char *error_text; /* The call sets this to what dlerror said. */
    char socket_name[32], secret[16];
    char path[4096];
};

enum { MOST_REGIONS = 96, CALL_COUNTERS = 16 };
enum { LIMIT_DATA = 2, LIMIT_LOCKED = 8, LIMIT_ADDRESS_SPACE = 9 }; /* These are the kernel's RLIMIT_ numbers. */

/* The kernel's struct rlimit64. */
struct resource_limit {
    uint64_t soft, hard;
};

/* A limit on memory that has been raised by the size of the trace. Both are zero if it has not. */
struct raised_limit {
    struct resource_limit wanted, given;
};

/* The restrictions that a process has put on itself. The kernel keeps them over an exec, so the tool hands this on to
 * the new program's agent. */
struct restrictions {
    uintptr_t forbidden;    /* This has a bit of forbidden.h for each system call that the filters may forbid. */
    uintptr_t filter_count; /* A thread with more seccomp filters has one that `forbidden` does not cover. */
    struct raised_limit address_space, data;
};

/* All of the agent's writable state. A session is this process's part in one trace. */
struct tracing_agent {
    struct trace_session *sessions[TRACE_MAX_SESSIONS]; /* A marker's `traces` has a bit for each slot. */
    struct trace_session *ended[TRACE_MAX_SESSIONS];    /* A hit may still be under way in these. */
    trace_errno_function *errno_function;
    uintptr_t state_cache; /* This belongs to the probe dispatcher. */
    struct remote_call call;
    _Alignas(64) struct restrictions restrictions;
    _Alignas(64) uintptr_t is_privileged; /* The tool sets this if the process has privileges that it could drop. */
    char *tables;                         /* These AGENT_TABLES_SIZE bytes are mapped while there is a session. */
    uintptr_t load_stack;                 /* The tool sets this to the top of the stack for dlopen, if there is one. */
    uint32_t joins;                       /* This counts the sessions that there have been. */
    struct system_span regions[MOST_REGIONS]; /* The tool lists its scratch regions here. The rest are empty. */
    struct {
        _Alignas(64) unsigned count;
    } calls_under_way[CALL_COUNTERS]; /* These count our system calls in progress, by a hash of the stack address. */
};

/* The USDT semaphores of a probe that was patched in memory. This list follows the probe's marker. */
struct semaphore_list {
    unsigned count;
    struct {
        markpatch_offset semaphore;
        unsigned is_raised; /* Only its first byte is used. */
    } items[];
};

_Static_assert(sizeof(struct tracing_agent) <= AGENT_STATE_SIZE, "the state fits");

/* Returns the agent's state, which is found relative to its code. */
static inline struct tracing_agent *agent(void)
{
    return (struct tracing_agent *)((uintptr_t)&markpatch_file - AGENT_CODE_OFFSET - AGENT_STATE_SIZE);
}

/* Returns where the tool lists the mappings of a process that cannot read /proc, as text that ends with a zero. The
 * process must have a session. */
static inline char *agent_mappings(void)
{
    return agent()->tables + AGENT_MODULES_SIZE;
}

/* Returns the session in a slot, even if its trace has ended, or null. */
static inline struct trace_session *session_in(unsigned slot)
{
    /* Pairs with the store in markpatch_join. */
    return __atomic_load_n(&agent()->sessions[slot], __ATOMIC_ACQUIRE);
}

/* Returns the end of a session's array of writers. */
static inline const struct trace_writer *writers_end(const struct trace_session *session)
{
    return session->writers + session->ring_count;
}

/* Returns whether the process's seccomp filters allow all of these bits of forbidden.h. */
static inline bool is_allowed(uintptr_t calls)
{
    return !(__atomic_load_n(&agent()->restrictions.forbidden, __ATOMIC_RELAXED) & calls);
}

/* Returns the session in a slot, or null if there is none or its trace has ended. */
static inline struct trace_session *live_session(unsigned slot)
{
    struct trace_session *session = session_in(slot);

    return session && !trace_is_over(session->shared) ? session : NULL;
}

#pragma GCC visibility push(hidden)

/* hits.c. The tool makes these the hooks of markers. The first is for a program's own markers, and the rest are for
 * those in scratch regions. */
markpatch_hook markpatch_marker_hit;
agent_hook markpatch_probe_hit, markpatch_libraries_hit, markpatch_exec_hit, markpatch_vfork_hit;

/* priming.c. Lets a site's recording stub record the later hits, if it can. `session` must be its only listener. */
void markpatch_prime(struct trace_session *session, const struct site *site, const struct trace_plan *plan);

/* confinement.c. The first two run just before a system call instruction, and the others as a function begins. */
agent_hook markpatch_system_call_hit, markpatch_syscall_function_hit;
agent_hook markpatch_user_change_hit, markpatch_id_change_hit;

/* requests.c. Waits until the tool has dealt with the calling thread, or cannot be expected to. It returns false,
 * without asking, if a seccomp filter is in the way. */
bool markpatch_ask_tool(struct trace_session *session, unsigned kind);

/* filters.c. Finds the bits of forbidden.h for the struct sock_fprog at an address. Returns false if the kernel is sure
 * to reject that filter. */
bool markpatch_judge_filter(uintptr_t address, uintptr_t *forbidden);

/* filter_checks.c. Has each of our system calls wait for the tool's check, as a filter is likely to come soon. */
void markpatch_expect_filter(void);
/* Waits for that check, if a filter is expected. Returns false if the tool does not answer. */
bool markpatch_await_filter_checks(void);
/* Waits for one last check, as the filter has come by a hook. */
void markpatch_stop_expecting_filter(void);

/* guard.c. Stops the agent from making these system calls. With `in_all_threads`, it waits for those in progress. */
void markpatch_forbid(uintptr_t forbidden, bool in_all_threads);

/* ring_file.c. Moves the process to a ring file that no other has. If it can get none, it keeps the old one, or with
 * `must_leave` goes without. */
void markpatch_replace_ring_file(struct trace_session *session, bool must_leave);
/* Moves the process to a ring file that the tool has passed. Returns false, with nothing changed, if the calling thread
 * may be in a hit. */
bool markpatch_move_to_ring_file(struct trace_session *session, int descriptor);

/* footprint.c. Returns the lowest of our mappings that ends above an address, or an empty span if there is none. */
struct system_span markpatch_next_own_mapping(uintptr_t above);
/* Returns the size of all our mappings together. */
size_t markpatch_own_size(void);

/* memory_locks.c. Does what mlockall would, but not to our mappings. Returns false if it leaves that to the kernel. */
bool markpatch_lock_program(int flags);

/* limits.c. Sets a memory limit, raised by the size of the trace. Returns false if it leaves that to the kernel. */
bool markpatch_set_limit(int resource, const struct resource_limit *asked, struct resource_limit *old);
/* Raises the present memory limits, before a session is opened. */
void markpatch_widen_limits(void);
/* Puts the limits back, if the last session has left. */
void markpatch_restore_limits(void);

/* remote_calls.c. The tool has a stopped thread call these, with every signal blocked. */
long markpatch_join(struct remote_call *call);
long markpatch_change_ring_file(struct remote_call *call);
long markpatch_leave(struct remote_call *call);
long markpatch_load_runtime(struct remote_call *call);

/* Runs a hit of a site, as its stub would. It is in the dispatcher's assembly. */
void markpatch_enter_from_c(const struct site *site);

/* values.c. Reads the fields of a function's site, and returns a bit for each that cannot be read. */
uint32_t markpatch_read_values(const struct trace_session *session, const struct hit *hit, uint64_t *values);

#pragma GCC visibility pop

#endif
