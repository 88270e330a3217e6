/* The recorder behind `markpatch trace`. The resident and the runtime both have it, so it uses no
 * library, no static data, no thread-local variable and no floating point. A hit never waits. */
#ifndef MARKPATCH_RECORDER_H
#define MARKPATCH_RECORDER_H

#include <stdarg.h>

#include "../shared/machine.h"
#include "../shared/system.h"
#include "buffers.h"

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

/* One trace, as one process sees it. Other processes can write to `shared`, so what bounds a write is copied. */
struct trace_session {
    struct trace_shared *shared;
    uint32_t *serial; /* in a page that the kernel zeroes in a child, whose threads so need rings of their own */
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

/* mapping.c. The descriptor is not needed afterwards. */
enum trace_fault markpatch_trace_open(int descriptor, const struct trace_host *host, struct trace_session **opened);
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
