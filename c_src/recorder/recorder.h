/* The recorder behind `markpatch trace`, which writes each hit into its thread's ring buffer. The markpatch
 * process (the tool) reads those rings.
 *
 * The tracing agent and the runtime both contain it, so it uses no library, no static data, no thread-local variable
 * and no floating point. A hit never waits for the tool.
 *
 * Each file calls only those below it in this list, which tests/tracing/test_recorder_layers.py reads:
 *
 *   record.c      takes a hit, and finds the thread's writer
 *   tails.c       follows tail calls
 *   plans.c       keeps the plan of each probe: its kind, its typed fields and its catalog entry
 *   format.c      reads a compiled marker's format into typed fields
 *   catalog.c     publishes catalog entries to the tool
 *   selection.c   decides whether an event is written now, later or never
 *   filter.c      evaluates --where
 *   unwind.c      walks the stack for --stack
 *   frames.c      reads .eh_frame
 *   peek.c        reads memory that may not be mapped
 *   ring_write.c  writes a record into a ring
 *   nesting.c     gives a ring to a hit that interrupts another
 *   writers.c     gives each thread a ring
 *   mapping.c     maps the buffers and the rings
 *   clock.c       tells the time
 */
#ifndef MARKPATCH_RECORDER_H
#define MARKPATCH_RECORDER_H

#include <stdarg.h>

#include "../shared/machine.h"
#include "../shared/probe.h"
#include "../shared/system.h"
#include "../shared/text.h"
#include "buffers.h"
#include "forbidden.h"

enum { TRACE_BUCKETS = 8192, TRACE_POOL_SIZE = 4 << 20 };
enum { TRACE_NO_LIMIT = TRACE_MAX_STRING + 1 }; /* one byte more than is recorded shows that a string goes on */

/* One value of a probe. A string's `limit` is its fixed precision, and its limiters are the fields that give it a
 * precision through `.*`. No more of it is read than the largest of those. */
struct trace_field {
    struct field_type type;
    uint16_t limit;    /* at most TRACE_NO_LIMIT */
    uint8_t number;    /* by which --where knows a named value, or 0 */
    uint64_t limiters; /* a bit for the index of each limiter */
};

/* A probe, as the recorder is told of it at its first hit. */
struct trace_probe {
    unsigned char kind;    /* a probe_kind */
    bool is_followed_jump; /* the hit is at a tail jump whose target is patched too */
    unsigned count;
    const struct trace_field *fields;
    const char *name;
    const char *field_names; /* as in a catalog entry */
    const char *format;      /* for display */
};

/* How the hits of one probe are recorded. It has its own copy of all that the struct trace_probe said. */
struct trace_plan {
    struct trace_plan *next;
    const char *name, *format, *field_names;
    uint32_t entry;      /* in the catalog */
    uint32_t count;      /* of fields */
    uint32_t plain_size; /* of a record, if a hit may take the fast path; else 0 */
    unsigned char kind;
    bool usable; /* if not, its hits are counted as dropped */
    bool has_strings, is_followed_jump;
    bool is_function;           /* it is a function's entry or return, so its last field is the stack pointer */
    bool follows_tail_call;     /* its hits go to tails.c, and are not events themselves */
    unsigned char begins, ends; /* a bit for each kind of span that its name's last word can begin, or end */
    uint32_t span;              /* a hash of the rest of its name */
    struct trace_field fields[];
};

/* What a hit finds its plan by, until another library is loaded. A marker has the addresses of its name and its
 * format. A patched probe has that of its site, and in place of a format a bit for each field that is unknown. */
struct trace_key {
    const void *place;
    const char *format;
};

struct trace_cached_plan {
    struct trace_key key;
    const struct trace_plan *plan;
    struct trace_cached_plan *next;
};

typedef int *trace_errno_function(void);
typedef int trace_clock_function(int clock, struct system_time *now);

/* CLOCK_MONOTONIC for less than clock_gettime costs: a thread that read the clock in the last
 * 50 microseconds adds what the processor's counter has gained since. */
struct trace_clock {
    uint64_t window; /* in ticks; 0 if the counter is not to be used */
    uint64_t scale;  /* nanoseconds in 2^32 ticks */
    trace_clock_function *read; /* null for the system call */
    uint64_t lead_ns;           /* by which the process's time namespace is ahead of the tool's, modulo 2^64 */
    bool is_last_resort;        /* `read` is only for when a filter forbids the system call */
};

/* One moment, by the processor's counter and by the clock. */
struct trace_anchor {
    uint64_t ticks, ns;
};

/* Where a hit's stack is unwound from. */
struct trace_origin {
    uintptr_t pc, sp, fp, link;
    bool is_caller; /* pc is a return address; at a hit it is in markpatch.h's code, whose frame is not shown */
};

/* The modules of a process, as the tool lists them. A later module hides an earlier one at the same addresses. */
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
    uint32_t size, limit; /* the head may reach `limit` with no look at the tail, on the tool's cache line */
    uint32_t serial, tid; /* the serial number of the process, and the id of the thread, that own the ring */
    /* These show, with no system call, that a hit is that thread's. */
    uintptr_t thread_pointer, stack_low, stack_size;
    const uint32_t *tid_word;
    const uintptr_t *hit;       /* a word on the stack of the hit that is under way, or null */
    struct trace_writer *inner; /* for a signal handler that interrupts that hit */
    bool is_inner;
    struct trace_anchor anchor;
    struct system_span mapping;
    struct trace_scratch *scratch; /* null until --where or --stack needs it */
    struct handovers *handovers;   /* null until a function has left by a tail jump */
    bool has_forgotten;            /* It once had too many open spans. */
    bool has_forgotten_unwanted;   /* Among those was a marker's span that fails --where. */
    bool has_gap;                  /* `gap` is to be written before the next record. */
    uint32_t gap_span;             /* the `span` of the plan of the gap's entry */
    struct trace_gap gap;
    struct system_span own_stack;  /* the stack that the thread began on; empty until nesting.c needs it */
} __attribute__((aligned(64)));

/* What a forked child must not inherit. It lies in a page that the kernel zeroes there. */
struct trace_process {
    uint32_t serial;    /* 0 until the first hit, so that a child's threads get rings of their own */
    uint32_t pid;       /* 0 until it is known */
    uint32_t is_paused; /* a thread is replacing the ring file, and hits on the slow path wait for that */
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

/* A function's return that has come in a thread which had not seen its entry, as when a fiber has moved. */
struct stray_return {
    uintptr_t call; /* made of its frame and its name */
    uint32_t count; /* of the stray returns that have been noted here */
};

/* One trace, as one process sees it. Other processes can write to `shared`, so what bounds a write is copied. */
struct trace_session {
    struct trace_shared *shared;
    struct trace_process *process;
    uint32_t number;   /* The tracing agent gives no two sessions of a process the same, and none 0. */
    uint32_t slot_bit; /* the session's bit in a marker's `traces` */
    struct trace_clock clock;
    struct trace_writer *recent[TRACE_BUCKETS]; /* by trace_stack_bucket */
    struct system_span ring_file; /* the start of the file that has the rings; for a runtime, that is `shared` */
    struct trace_ring *rings;
    uint32_t *rings_used;
    bool has_no_ring_file;      /* the process has given up its ring file, and has got no other */
    bool expects_filter;        /* see c_src/tracing_agent/filter_checks.c */
    const uintptr_t *forbidden; /* the bits of forbidden.h; may be null */
    struct trace_ids ids;
    uint32_t ring_size, ring_count;
    uint32_t pid_space; /* for a process that has lost sight of /proc */
    uintptr_t first_stack; /* an address above every frame of the first thread's stack */
    bool has_quick_key; /* see machine_thread_key */
    size_t budget;      /* of address space, for more rings */
    trace_errno_function *const *errno_function; /* for %m; what it points to may be null */
    bool selects_events; /* the configuration has a filter or asks for stacks */
    bool tests_only_ends; /* the filter tests only durations and results, so no first event decides it */
    struct trace_configuration configuration;
    const struct trace_modules *modules; /* may be null */
    size_t pool_used;
    struct trace_cached_plan *cached_plans[TRACE_BUCKETS]; /* by key */
    struct trace_plan *plans[TRACE_BUCKETS];               /* by name */
    struct stray_return strays[TRACE_BUCKETS];             /* by call; only --where needs them */
    struct trace_writer writers[TRACE_MAX_RINGS];
    _Alignas(16) char pool[TRACE_POOL_SIZE]; /* memory that a hit can take */
};

/* What the recorder cannot find out for itself. */
struct trace_host {
    trace_clock_function *clock; /* null for the system call */
    unsigned long capabilities;  /* AT_HWCAP2 */
    unsigned long pid_space;
    unsigned long is_clock_opaque; /* `clock` has no unwind tables, so a thread cancelled there skips its cleanup */
    unsigned long first_stack;     /* AT_RANDOM, which points near the top of the first thread's stack */
    uint32_t clock_lead_ns[2];     /* as in struct trace_clock; the low half is first */
};

enum trace_fault { TRACE_NO_FAULT, TRACE_NOT_BUFFERS, TRACE_OTHER_VERSION, TRACE_NO_ROOM };

/* Hashes a key to an index below TRACE_BUCKETS. */
static inline unsigned trace_bucket(uintptr_t key)
{
    return (uint32_t)(key ^ key >> 20) * 0x9e3779b9u >> 19;
}

/* Hashes a stack pointer to such an index, which is the same for 16 KiB. A hit looks for its writer by this, and not by
 * its thread pointer: on some processors that is slow to read, and a hit takes a sixth longer if loads wait for it. */
static inline unsigned trace_stack_bucket(uintptr_t sp)
{
    return (uint32_t)(sp >> 14) * 0x9e3779b9u >> 19;
}

/* Returns the FNV-1a hash of a name. */
static inline uint32_t trace_hash(const char *name)
{
    uint32_t hash = 0x811c9dc5;

    while (*name)
        hash = (hash ^ (unsigned char)*name++) * 0x01000193;
    return hash;
}

/* Returns the size of a string with its zero. */
static inline size_t trace_text_size(const char *text)
{
    return length_up_to(text, SIZE_MAX) + 1;
}

static inline uint16_t trace_string_limit(uint32_t limit)
{
    return (uint16_t)(limit < TRACE_NO_LIMIT ? limit : TRACE_NO_LIMIT);
}

static inline unsigned trace_bucket_of(struct trace_key key)
{
    return (uintptr_t)key.place / 8 % TRACE_BUCKETS;
}

/* Returns the bits of forbidden.h for what the process's seccomp filters may forbid. */
static inline uintptr_t trace_forbidden(const struct trace_session *session)
{
    return session->forbidden ? __atomic_load_n(session->forbidden, __ATOMIC_RELAXED) : 0;
}

/* Whether the time can be read. The vDSO makes a system call unless the kernel's clock is the counter. */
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
    unsigned *calls_under_way; /* the tracing agent's count */
};

#pragma GCC visibility push(hidden)

/* record.c */

/* Records a hit of a compiled marker. `name` and `format` must stay at their addresses until markpatch_trace_forget.
 * `origin` may be null. */
void markpatch_trace_record(struct trace_session *session, const char *name, const char *format, va_list args,
                            const struct trace_origin *origin);
/* Records a hit of a patched probe, whose values have been read already. With a null plan the hit is dropped. */
void markpatch_trace_record_values(struct trace_session *session, const struct trace_plan *plan,
                                   const uint64_t *values, const struct trace_origin *origin);

/* plans.c. These take no lock and make no system call. They return null once the session's pool is used up. */

const struct trace_plan *markpatch_trace_marker_plan(struct trace_session *session, const char *name,
                                                     const char *format);
const struct trace_plan *markpatch_trace_probe_plan(struct trace_session *session, const struct trace_probe *probe);
/* Lets later hits find a plan by a key, if there is space for that. Returns the plan, which may be null. */
const struct trace_plan *markpatch_trace_cache_plan(struct trace_session *session, struct trace_key key,
                                                    const struct trace_plan *plan);
/* Returns zeroed memory for what only makes hits quicker, or null if the rest of the pool must be kept for plans. */
void *markpatch_trace_spare_memory(struct trace_session *session, size_t size);
/* Empties the cache of keys. A new library may lie where a closed one did, with other probes at the same addresses. */
void markpatch_trace_forget(struct trace_session *session);

/* format.c */

/* Fills in zeroed fields from a marker's format. Returns how many it has, or -1 if their types cannot be known. */
int markpatch_trace_read_format(const char *format, struct trace_field *fields, unsigned capacity);
/* Returns a capacity that is enough for any format that can be recorded. */
unsigned markpatch_trace_most_fields(const char *format);

/* catalog.c */

/* Returns the number of the entry with this kind, name and body, or -1 if the catalog is full. */
int markpatch_trace_publish(struct trace_shared *shared, int kind, const char *name, const char *body,
                            size_t body_size);

/* ring_write.c */

/* Counts a hit that is lost before it has a ring. */
void markpatch_trace_drop(struct trace_session *session);

/* nesting.c */

/* Returns a writer of this thread on which no hit is under way, or null. `hit` is a word on the caller's stack. */
struct trace_writer *markpatch_trace_idle_writer(struct trace_session *session, struct trace_writer *outermost,
                                                 const uintptr_t *hit);

/* writers.c */

/* Returns the calling thread's writer, and claims a ring for it if need be. Returns null if no ring is free. */
struct trace_writer *markpatch_trace_find_writer(struct trace_session *session, uintptr_t thread_pointer, uintptr_t sp);
/* Claims a free ring for a thread, or returns null. An inner ring is for a signal handler that interrupts a hit. */
struct trace_writer *markpatch_trace_claim(struct trace_session *session, uint32_t tid, bool is_inner);
/* Makes the calling thread's next hit ask for its id, as a child of vfork will share its stack and thread pointer. */
void markpatch_trace_doubt_thread(struct trace_session *session);
/* Returns the inode of the process's pid namespace. */
uint32_t markpatch_trace_pid_space(const struct trace_session *session);
/* Returns the calling thread's id, or 0 if that cannot be told. */
uint32_t markpatch_trace_tid(const struct trace_session *session);
/* Claims a ring for the calling thread, and maps spare rings for later ones, before a seccomp filter forbids that. */
void markpatch_trace_prepare_threads(struct trace_session *session, uintptr_t forbidden);
/* Waits while the ring file is being replaced. Returns false if that takes too long. */
bool markpatch_trace_await_resumption(const struct trace_session *session);
/* The tracing agent overrides these two, so that no new seccomp filter comes between blocking and restoring. */
void markpatch_block_signals(struct saved_signals *saved);
void markpatch_restore_signals(const struct saved_signals *saved);

/* mapping.c */

/* Maps a trace's buffers. The descriptors are not needed afterwards. With a `ring_file` of -1, the rings are those of
 * `buffers`. */
enum trace_fault markpatch_trace_open(int buffers, int ring_file, const struct trace_host *host,
                                      struct trace_session **opened);
/* Unmaps all that a session has. No hit may be under way. */
void markpatch_trace_close(struct trace_session *session);
/* Maps the start of a file, or returns null. */
void *markpatch_trace_map_file(size_t size, int descriptor);
/* Maps a ring unless it is mapped already. Returns false if that fails. */
bool markpatch_trace_ready_ring(struct trace_session *session, uint32_t index);
/* Maps a ring a second time, and returns the system call's result. */
long markpatch_trace_map_ring_again(const struct trace_session *session, uint32_t index);

/* clock.c */

/* Measures the processor's counter against the clock, if the kernel's clocksource is that counter. */
void markpatch_trace_calibrate(struct trace_clock *clock, const char *clocksource);
/* Returns the time, and makes it the anchor from which the thread's next hits count. */
uint64_t markpatch_trace_read_clock(const struct trace_clock *clock, struct trace_anchor *anchor);
uint64_t markpatch_trace_monotonic_ns(const struct trace_clock *clock);
/* Sleeps for a moment, if the seccomp filters allow that. Returns false, without sleeping, from `until_ns` on. */
bool markpatch_trace_nap(const struct trace_clock *clock, uint64_t until_ns);

#pragma GCC visibility pop

/* Returns the time of a hit: from the processor's counter while the anchor is fresh, or else from the clock. */
static inline uint64_t trace_now(const struct trace_clock *clock, struct trace_anchor *anchor)
{
    if (clock->window) {
        uint64_t gained = machine_ticks() - anchor->ticks;

        if (gained < clock->window)
            return anchor->ns + (gained * clock->scale >> 32);
    }
    return markpatch_trace_read_clock(clock, anchor);
}

/* Returns the slot in which the tool can see a first event that is held back. */
static inline struct trace_record *trace_held_slot(const struct trace_writer *writer, size_t index)
{
    return (struct trace_record *)(void *)(writer->data + writer->size + TRACE_HELD_AT + index * TRACE_HELD_SIZE);
}

/* Returns the calling thread's errno, or 0 if the tool has not found where that is. */
static inline uint64_t trace_errno(const struct trace_session *session)
{
    return *session->errno_function ? (uint64_t)(int64_t)*(*session->errno_function)() : 0;
}

#endif
