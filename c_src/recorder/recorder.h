/* The recorder behind `markpatch trace`. The resident and the runtime both have it, so it uses no
 * library, no static data, no thread-local variable and no floating point. A hit never waits for the tool. */
#ifndef MARKPATCH_RECORDER_H
#define MARKPATCH_RECORDER_H

#include <stdarg.h>

#include "../shared/machine.h"
#include "../shared/system.h"
#include "buffers.h"
#include "forbidden.h"

enum { TRACE_BUCKETS = 8192, TRACE_POOL_SIZE = 4 << 20 };

enum value_type { UNKNOWN, INT32, UINT32, INT64, DOUBLE, LONG_DOUBLE, ERRNO, STRING, WIDE_STRING };

enum value_reading { UNREAD, AS_SIGNED, AS_UNSIGNED, AS_OTHER }; /* whether a hit can test it */

/* After a TRACE_FRAME_MARK, one of these starts the format of a hit that follows a tail call. */
enum { TAIL_HANDING_OVER = '>', TAIL_ARRIVING = '+', TAIL_LEAVING = '-', TAIL_GOING_ON = '=' };

struct trace_value {
    unsigned char type, reading;
    uint16_t limit; /* a string's largest fixed precision, and at most TRACE_MAX_STRING + 1 */
    uint64_t stars; /* a bit for each value that is a precision of that string */
};

/* How to fetch the arguments of one marker's format. */
struct trace_plan {
    struct trace_plan *next;
    const char *name, *format;
    uint32_t entry, count, room; /* `room` is how many values follow */
    uint32_t plain_size;         /* of a record, if a hit may go the short way; else 0 */
    bool usable, has_strings;
    bool is_function;
    char tail;                  /* a TAIL_ sign, if its hits are no events */
    unsigned char begins, ends; /* a bit for each kind of span that its name's last word can begin, or end */
    uint32_t span;              /* a hash of the rest of its name */
    struct trace_value values[];
};

/* What a hit finds its plan by, until another library is loaded: where its name and its format are. A patched probe
 * has only a place, which is its site. */
struct trace_key {
    const void *place;
    const char *format;
};

struct trace_use {
    struct trace_key key;
    const struct trace_plan *plan;
    struct trace_use *next;
};

typedef int *trace_errno_function(void);
typedef int trace_clock_function(int clock, struct system_time *now);

/* CLOCK_MONOTONIC for less than clock_gettime costs: a thread that read the clock in the last
 * 50 microseconds adds what the processor's counter has gained since. */
struct trace_clock {
    uint64_t window; /* in ticks; 0 if the counter is not to be used */
    uint64_t scale;  /* nanoseconds in 2^32 ticks */
    trace_clock_function *read; /* null for the system call */
    bool is_last_resort;        /* `read` is only for when a filter forbids the system call */
};

/* One moment by both measures. */
struct trace_anchor {
    uint64_t ticks, ns;
};

/* Where a hit's stack is unwound from. */
struct trace_origin {
    uintptr_t pc, sp, fp, link;
    bool is_caller; /* pc is a return address, in a function of the header's that is not to be shown */
};

/* The code that a process has, as the tool writes it. A later one hides an earlier one at the same addresses. */
struct trace_modules {
    uint64_t count;
    struct trace_module {
        uint64_t start, end, bias, number;
        uint64_t index;                /* its .eh_frame_hdr, if that is of the usual form */
        uint64_t entries, entries_end; /* or else its .eh_frame */
    } each[];
};

/* One process's side of a ring. Only the thread that has claimed the ring changes it. */
struct trace_writer {
    struct trace_ring *ring;
    char *data; /* null until this process has mapped the ring */
    uint32_t size, limit; /* the head may go that far with no look at the tail, which is on the tool's cache line */
    uint32_t serial, tid;
    /* What shows, with no system call, that a hit is that thread's. */
    uintptr_t thread_pointer, stack_low, stack_size;
    const uint32_t *tid_word;
    const uintptr_t *hit;       /* a word on the stack of the hit that is under way, or null */
    struct trace_writer *inner; /* for a signal handler that interrupts that hit */
    bool is_inner;
    struct trace_anchor anchor;
    struct system_span mapping;
    struct trace_scratch *scratch; /* null until --where or --stack needs it */
    struct handovers *handovers;   /* null until a function has left by a tail jump */
    uint32_t open_spans;           /* how many the scratch holds */
    bool has_forgotten;            /* it once had too many */
} __attribute__((aligned(64)));

/* What a forked child must not inherit. It lies in a page that the kernel zeroes there. */
struct trace_process {
    uint32_t serial;    /* 0 until the first hit, so that a child's threads get rings of their own */
    uint32_t pid;       /* 0 until it is known */
    uint32_t is_paused; /* a thread is replacing the ring file, and hits that go the long way wait for that */
    uint32_t claims;    /* how many threads are claiming a ring */
    bool has_own_ring_file; /* the file was made for this process, and not for one that it descends from */
};

/* What tells a thread's ids where a seccomp filter forbids asking the kernel. */
struct trace_ids {
    uintptr_t learnt_from; /* the thread pointer of the thread that showed `tid_offset`, or 0 */
    intptr_t tid_offset;   /* from a thread pointer to the C library's copy of the id */
    bool holds_for_all;    /* that thread's id was too large for another word to have had it by chance */
    uintptr_t first_thread; /* the thread pointer of the process's first thread, or 0 */
    uint32_t first_tid;
};

/* One trace, as one process sees it. Other processes can write to `shared`, so what bounds a write is copied. */
struct trace_session {
    struct trace_shared *shared;
    struct trace_process *process;
    struct system_span ring_file; /* the start of the file that has the rings; for a runtime, that is `shared` */
    struct trace_ring *rings;
    uint32_t *rings_used;
    bool has_no_ring_file;      /* it has given that up, and has got no other */
    const uintptr_t *forbidden; /* the bits of forbidden.h; may be null */
    struct trace_ids ids;
    uint32_t ring_size, ring_count;
    uint32_t pid_space; /* for a process that has lost sight of /proc */
    bool has_quick_key; /* see machine_thread_key */
    size_t budget;      /* of address space, for more rings */
    struct trace_clock clock;
    trace_errno_function *const *errno_function; /* for %m; what it points to may be null */
    bool is_choosy; /* its wishes ask for something */
    struct trace_wishes wishes;
    const struct trace_modules *modules; /* may be null */
    size_t pool_used;
    struct trace_writer *recent[TRACE_BUCKETS]; /* by thread pointer */
    struct trace_use *uses[TRACE_BUCKETS];      /* by address */
    struct trace_plan *plans[TRACE_BUCKETS];    /* by name */
    struct trace_writer writers[TRACE_MAX_RINGS];
    _Alignas(16) char pool[TRACE_POOL_SIZE]; /* memory that a hit can take */
};

/* What the recorder cannot find out for itself. */
struct trace_host {
    trace_clock_function *clock; /* null for the system call */
    unsigned long capabilities;  /* AT_HWCAP2 */
    unsigned long pid_space;
    unsigned long is_clock_opaque; /* it has no unwind tables, so a thread that is cancelled there skips its cleanup */
};

enum trace_fault { TRACE_NO_FAULT, TRACE_NOT_BUFFERS, TRACE_OTHER_VERSION, TRACE_NO_ROOM };

static inline unsigned trace_bucket(uintptr_t key)
{
    return (uint32_t)(key ^ key >> 20) * 0x9e3779b9u >> 19;
}

static inline unsigned trace_bucket_of(struct trace_key key)
{
    return (uintptr_t)key.place / 8 % TRACE_BUCKETS;
}

static inline uintptr_t trace_forbidden(const struct trace_session *session)
{
    return session->forbidden ? __atomic_load_n(session->forbidden, __ATOMIC_RELAXED) : 0;
}

/* The vDSO makes a system call unless the kernel's clock is the processor's counter. */
static inline bool trace_has_clock(const struct trace_session *session)
{
    uintptr_t forbidden = trace_forbidden(session);

    if (forbidden & FORBIDDEN(COUNTER))
        return false;
    return !(forbidden & FORBIDDEN(CLOCK_GETTIME)) || (session->clock.window && session->clock.read);
}

/* Whether system_can_read tells the truth. If not, it calls everything unreadable. */
static inline bool trace_can_check_memory(const struct trace_session *session)
{
    return ~trace_forbidden(session) & (FORBIDDEN(SIGPROCMASK) | FORBIDDEN(FUTEX));
}

/* A thread's signal mask, while every signal is blocked. */
struct saved_signals {
    uint64_t mask;
    bool is_saved;
    unsigned *calls_under_way; /* the resident's */
};

#pragma GCC visibility push(hidden)

/* record.c. `name` and `format` must stay at their addresses until markpatch_trace_forget. `origin` may be null. */
void markpatch_trace_record(struct trace_session *session, const char *name, const char *format, va_list args,
                            const struct trace_origin *origin);
/* The same for values that have been read already. It may change them. With no plan the hit is dropped. */
void markpatch_trace_record_values(struct trace_session *session, const struct trace_plan *plan,
                                   uint64_t *values, const struct trace_origin *origin);
void markpatch_trace_drop(struct trace_session *session);

/* writers.c. `hit` is a word on the caller's stack. These give null if no ring is free. */
struct trace_writer *markpatch_trace_find_writer(struct trace_session *session, uintptr_t thread_pointer, uintptr_t sp);
struct trace_writer *markpatch_trace_idle_writer(struct trace_session *session, struct trace_writer *writer,
                                                 const uintptr_t *hit);
/* The calling thread is about to lend its stack and its thread pointer to a child of vfork. */
void markpatch_trace_doubt_thread(struct trace_session *session);
uint32_t markpatch_trace_pid_space(const struct trace_session *session);
uint32_t markpatch_trace_tid(const struct trace_session *session); /* 0 if it cannot be told */
/* Does for the calling thread, and for some that are to come, what a seccomp filter is about to forbid. */
void markpatch_trace_prepare_threads(struct trace_session *session, uintptr_t forbidden);
/* False if the ring file is still being replaced after a long time. */
bool markpatch_trace_await_resumption(const struct trace_session *session);
/* The resident has its own of these two, which keep a new filter from coming between them. */
void markpatch_block_signals(struct saved_signals *saved);
void markpatch_restore_signals(const struct saved_signals *saved);

/* mapping.c. The descriptors are not needed afterwards. With a `ring_file` of -1, the rings are those of `buffers`. */
enum trace_fault markpatch_trace_open(int buffers, int ring_file, const struct trace_host *host,
                                      struct trace_session **opened);
void *markpatch_trace_map_file(size_t size, int descriptor); /* null if that fails */
long markpatch_trace_map_ring_again(const struct trace_session *session, uint32_t index); /* at another address */
void markpatch_trace_close(struct trace_session *session); /* no hit may be under way */
bool markpatch_trace_ready_ring(struct trace_session *session, uint32_t index);

/* catalog.c. These take no lock and make no system call, and return null or -1 when full. */
int markpatch_trace_publish(struct trace_shared *shared, int kind, const char *name, const char *text);
const struct trace_plan *markpatch_trace_plan(struct trace_session *session, const char *name, const char *format);
const struct trace_plan *markpatch_trace_learn_use(struct trace_session *session, struct trace_key key,
                                                   const char *name, const char *format);
/* A new library may lie where a closed one did, with other formats at the same addresses. */
void markpatch_trace_forget(struct trace_session *session);

/* format.c. Fills in a plan that is zeroed but for its room; false if the types of the arguments cannot be known. */
bool markpatch_trace_parse(const char *format, struct trace_plan *plan);
uint32_t markpatch_trace_most_values(const char *format);

/* clock.c */
void markpatch_trace_calibrate(struct trace_clock *clock, const char *clocksource);
uint64_t markpatch_trace_read_clock(const struct trace_clock *clock, struct trace_anchor *anchor);
uint64_t markpatch_trace_monotonic_ns(const struct trace_clock *clock);
/* Sleeps for a moment, if a filter allows that. False once the time has come. */
bool markpatch_trace_nap(const struct trace_clock *clock, uint64_t until_ns);

#pragma GCC visibility pop

static inline uint64_t trace_now(const struct trace_clock *clock, struct trace_anchor *anchor)
{
    if (clock->window) {
        uint64_t gained = machine_ticks() - anchor->ticks;

        if (gained < clock->window)
            return anchor->ns + (gained * clock->scale >> 32);
    }
    return markpatch_trace_read_clock(clock, anchor);
}

#endif
