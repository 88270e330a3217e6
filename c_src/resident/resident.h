/* The resident: the code that `trace` and `load` map into a running process, once. It is the agent, the
 * recorder and these files, linked as one block. markpatch/live/resident.py is the tool's side.
 *
 * Its state lies just below its code. Every field is a word, so that the tool can write it for any machine.
 */
#ifndef MARKPATCH_RESIDENT_H
#define MARKPATCH_RESIDENT_H

#include "../agent/agent.h"
#include "../recorder/recorder.h"

enum { RESIDENT_STATE_SIZE = 8192, RESIDENT_CODE_OFFSET = 4096 }; /* the room's header comes between them */
enum { RESIDENT_STACK_SIZE = 248 << 10 }; /* below the state, for the orders; dlopen runs on it */
enum { RESIDENT_MODULES_SIZE = 256 << 10 }; /* below that, for unwinding */
enum { RESIDENT_NO_FILE = 100, RESIDENT_NOT_LOADED }; /* results, besides an enum trace_fault */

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

struct resident {
    struct trace_session *sessions[TRACE_MAX_SESSIONS]; /* a marker's `traces` has a bit for each */
    struct trace_session *ended[TRACE_MAX_SESSIONS];    /* a hit may still be under way in these */
    trace_errno_function *errno_function;
    uintptr_t state_cache; /* the agent's */
    struct order order;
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

static inline const struct trace_modules *resident_modules(void)
{
    return (const struct trace_modules *)((uintptr_t)resident() - RESIDENT_STACK_SIZE - RESIDENT_MODULES_SIZE);
}

/* The session in a slot, unless its trace has ended. */
static inline struct trace_session *live_session(unsigned slot)
{
    /* Pairs with the store in markpatch_join. */
    struct trace_session *session = __atomic_load_n(&resident()->sessions[slot], __ATOMIC_ACQUIRE);

    return session && !trace_is_over(session->shared) ? session : NULL;
}

#pragma GCC visibility push(hidden)

/* hits.c. The tool puts these in markers: the first in a program's own, and the rest in its room's. */
markpatch_hook markpatch_marker_hit;
agent_hook markpatch_probe_hit, markpatch_libraries_hit, markpatch_exec_hit, markpatch_vfork_hit;

/* requests.c. Waits until the tool has dealt with the calling thread, or cannot be expected to. */
void markpatch_ask_tool(struct trace_session *session, unsigned kind);

/* orders.c. The tool has a stopped thread call these, with every signal blocked. */
long markpatch_join(struct order *order);
long markpatch_leave(struct order *order);
long markpatch_load_runtime(struct order *order);

void markpatch_enter_from_c(const struct site *site);

#pragma GCC visibility pop

#endif
