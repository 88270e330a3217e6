/* The resident: the code that `trace` and `load` map into a running process, once. It is the agent, the
 * recorder and these files, linked as one block. markpatch/targets/process/agent/tracing_agent.py is the tool's side.
 *
 * Its state lies just below its code. Every field is a word, so that the tool can write it for any machine.
 */
#ifndef MARKPATCH_RESIDENT_H
#define MARKPATCH_RESIDENT_H

#include "../dispatcher/dispatcher.h"
#include "../recorder/recorder.h"

enum { RESIDENT_STATE_SIZE = 8192, RESIDENT_CODE_OFFSET = 4096 }; /* the room's header comes between them */
enum { RESIDENT_STACK_SIZE = 248 << 10 }; /* below the state, for the orders; dlopen runs on it */
enum { RESIDENT_MODULES_SIZE = 256 << 10 }; /* below that, for unwinding */
enum { RESIDENT_NO_FILE = 100, RESIDENT_NOT_LOADED, RESIDENT_BUSY }; /* results, besides an enum trace_fault */

/* What the tool asks of one call. */
struct order {
    long socket; /* the descriptor that waits for the tool's file, once it does; else -1 */
    struct trace_host host;
    unsigned long slot;
    void *(*dlopen)(const char *, int);
    void *(*dlsym)(void *, const char *);
    char *(*dlerror)(void);
    void (*open_channel)(void);
    const char *complaint;
    char socket_name[32], secret[16];
    char path[4096];
};

enum { MOST_ROOMS = 96, CALL_COUNTERS = 16 };
enum { LIMIT_DATA = 2, LIMIT_LOCKED = 8, LIMIT_ADDRESS_SPACE = 9 }; /* the kernel's RLIMIT_ numbers */

struct resource_limit {
    uint64_t soft, hard;
};

/* A limit on memory that has been raised by the size of the trace. Both are zero if it has not. */
struct raised_limit {
    struct resource_limit wanted, given;
};

/* What the kernel keeps over an exec, and so the tool hands on to the new program's resident. */
struct restrictions {
    uintptr_t forbidden;    /* the bits of forbidden.h */
    uintptr_t filter_count; /* a thread with more seccomp filters has one that `forbidden` does not cover */
    struct raised_limit address_space, data;
};

struct resident {
    struct trace_session *sessions[TRACE_MAX_SESSIONS]; /* a marker's `traces` has a bit for each */
    struct trace_session *ended[TRACE_MAX_SESSIONS];    /* a hit may still be under way in these */
    trace_errno_function *errno_function;
    uintptr_t state_cache; /* the agent's */
    struct order order;
    _Alignas(64) struct restrictions restrictions;
    _Alignas(64) uintptr_t is_privileged; /* the tool's: whether the process has privileges that it could drop */
    struct system_span rooms[MOST_ROOMS]; /* the tool's: all that it has mapped, and then empty ones */
    struct {
        _Alignas(64) unsigned count;
    } calls_under_way[CALL_COUNTERS]; /* of ours that have passed the guard; threads spread over the counters */
};

/* Follows the marker of a probe that was patched in memory. */
struct semaphore_list {
    unsigned count;
    struct {
        markpatch_offset semaphore;
        unsigned is_raised; /* in its first byte */
    } items[];
};

_Static_assert(sizeof(struct resident) <= RESIDENT_STATE_SIZE, "the state fits");

static inline struct resident *resident(void)
{
    return (struct resident *)((uintptr_t)&markpatch_file - RESIDENT_CODE_OFFSET - RESIDENT_STATE_SIZE);
}

/* Where the tool lists the mappings of a process that cannot read /proc, as text that ends with a zero. That is the
 * far end of the orders' stack. */
static inline char *resident_mappings(void)
{
    return (char *)resident() - RESIDENT_STACK_SIZE;
}

static inline const struct trace_modules *resident_modules(void)
{
    return (const struct trace_modules *)((uintptr_t)resident() - RESIDENT_STACK_SIZE - RESIDENT_MODULES_SIZE);
}

/* The session in a slot, be its trace over or not. */
static inline struct trace_session *session_in(unsigned slot)
{
    return __atomic_load_n(&resident()->sessions[slot], __ATOMIC_ACQUIRE); /* pairs with the store in markpatch_join */
}

static inline const struct trace_writer *writers_end(const struct trace_session *session)
{
    return session->writers + session->ring_count;
}

/* Whether the process's seccomp filters allow all of these bits of forbidden.h. */
static inline bool is_allowed(uintptr_t calls)
{
    return !(__atomic_load_n(&resident()->restrictions.forbidden, __ATOMIC_RELAXED) & calls);
}

/* The session in a slot, unless its trace has ended. */
static inline struct trace_session *live_session(unsigned slot)
{
    struct trace_session *session = session_in(slot);

    return session && !trace_is_over(session->shared) ? session : NULL;
}

#pragma GCC visibility push(hidden)

/* hits.c. The tool puts these in markers: the first in a program's own, and the rest in its room's. */
markpatch_hook markpatch_marker_hit;
agent_hook markpatch_probe_hit, markpatch_libraries_hit, markpatch_exec_hit, markpatch_vfork_hit;

/* watching.c. The first two run just before a system call instruction, and the others as a function begins. */
agent_hook markpatch_system_call_hit, markpatch_syscall_function_hit;
agent_hook markpatch_user_change_hit, markpatch_id_change_hit;

/* requests.c. Waits until the tool has dealt with the calling thread, or cannot be expected to. It is false, and
 * does not ask, if a seccomp filter is in the way. */
bool markpatch_ask_tool(struct trace_session *session, unsigned kind);

/* filters.c. The bits of forbidden.h for a struct sock_fprog. False if the kernel is sure to reject it. */
bool markpatch_judge_filter(uintptr_t address, uintptr_t *forbidden);

/* guard.c. None of these is used from now on. With `in_all_threads`, this waits for those that are under way. */
void markpatch_forbid(uintptr_t forbidden, bool in_all_threads);

/* ring_file.c. Moves the process to a ring file that no other has. If it can get none, it keeps the old one, or with
 * `must_leave` goes without. */
void markpatch_replace_ring_file(struct trace_session *session, bool must_leave);
/* Moves it to a file that the tool has passed. False, with nothing changed, if the calling thread may be in a hit. */
bool markpatch_move_to_ring_file(struct trace_session *session, int descriptor);

/* footprint.c. The lowest of our mappings that ends above an address; an empty one if there is none. */
struct system_span markpatch_next_own_mapping(uintptr_t above);
size_t markpatch_own_size(void);

/* locking.c. Does what mlockall would, but to none of our mappings. False if it has left that to the kernel. */
bool markpatch_lock_program(int flags);

/* limits.c. The first sets a limit with room for the trace, and is false if it has left that to the kernel. */
bool markpatch_set_limit(int resource, const struct resource_limit *asked, struct resource_limit *old);
void markpatch_widen_limits(void); /* before a session is opened */
void markpatch_restore_limits(void);

/* orders.c. The tool has a stopped thread call these, with every signal blocked. */
long markpatch_join(struct order *order);
long markpatch_change_ring_file(struct order *order);
long markpatch_leave(struct order *order);
long markpatch_load_runtime(struct order *order);

void markpatch_enter_from_c(const struct site *site);

#pragma GCC visibility pop

#endif
