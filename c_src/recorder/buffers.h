/* The file that the tool shares with every traced process (docs/formats.md). markpatch/tracing/buffers is the other
 * side. Programs that were linked with an earlier release's runtime use it too, so fields are only ever added, in spare
 * space, and kinds of catalog entry are never taken away. */
#ifndef MARKPATCH_BUFFERS_H
#define MARKPATCH_BUFFERS_H

#include <stdbool.h>
#include <stdint.h>

#include "../shared/probe.h"

#define TRACE_MAGIC "mkpt"
#define TRACE_NULL_STRING UINT64_MAX
#define TRACE_CUT_STRING ((uint64_t)1 << 32) /* added to the length of a string that was truncated */
#define TRACE_DETAILED 0x80000000u          /* added to the entry of a record that ends in a trace_details */

enum {
    TRACE_VERSION = 1,
    TRACE_MAX_SESSIONS = 8,
    TRACE_MAX_VALUES = 64,
    TRACE_MAX_STRING = 1024,
    TRACE_MAX_RINGS = 4096,
    TRACE_FIRST_RINGS = 4,
    TRACE_MAX_ENTRIES = 1 << 16,
    TRACE_GAP = TRACE_MAX_ENTRIES - 1, /* the entry of a record whose values are a struct trace_gap */
    TRACE_MAX_REQUESTS = 128,
    TRACE_MAX_STEPS = 64,
    TRACE_MAX_FRAMES = 64,
    TRACE_TEXT_SIZE = 4 << 20,
    TRACE_SPILL = 128 << 10, /* follows each ring, so that no record has to be split */
    /* The end of the spill has a slot for each first event that --where holds back. A slot has a record, or a size of
     * 0. The tool reads them once the thread or the trace has ended, since those spans are then unfinished. */
    TRACE_HELD_SLOTS = 256,
    TRACE_HELD_SIZE = 128,
    TRACE_HELD_AT = TRACE_SPILL - TRACE_HELD_SLOTS * TRACE_HELD_SIZE,
    TRACE_RINGS_AT = 6 << 20,
    TRACE_TOOL_DIED = 1 << 30, /* FUTEX_OWNER_DIED */
};
enum { RING_FREE, RING_CLAIMED, RING_OWNED };
/* A catalog entry is one of these as a byte, and then a probe's name with a zero. What follows depends on the kind. */
enum {
    /* A marker's format with a zero. A recorder publishes this if it cannot tell the types from the format. The
     * runtimes of earlier releases publish every marker so. */
    ENTRY_FORMAT,
    /* Why a marker could not be switched on, with a zero. */
    ENTRY_FAILURE,
    /* A format with a zero, the fields' names with a zero, and a struct trace_event_type. The names are JSON,
     * which only the tool reads (markpatch/probes/fields.py). If they are empty, the fields are known by position. */
    ENTRY_EVENT_TYPE,
};
/* What a waiting thread asks the tool to do: trace its new libraries, follow its exec, read the ring file that it has
 * made, list its mappings, or begin to check for seccomp filters. */
enum { REQUEST_LIBRARIES = 1, REQUEST_EXEC, REQUEST_RING_FILE, REQUEST_MAPPINGS, REQUEST_FILTER_CHECKS };
enum { REQUEST_KINDS = 256 }; /* a request for a ring file adds its descriptor's number times this */
/* The bits of `notices`: what has happened in some process, and the tool is to tell the user. */
enum {
    NOTICE_FILTERED_HIT = 1,    /* a hit was dropped under a seccomp filter */
    NOTICE_NOT_FOLLOWED = 2,    /* a filter kept a thread from waiting at a dlopen or an exec */
    NOTICE_NO_RING_FILE = 4,    /* a hit was dropped because its process has given up its ring file */
    NOTICE_RING_FILE_KEPT = 8,  /* a filter kept a process from unmapping the ring file that it shares */
    NOTICE_LIMIT_RAISED = 16,   /* a limit on memory was raised by the size of the trace */
    NOTICE_USER_LEFT = 32,      /* a process that the runtime records gave up its user, and so left the trace */
};

/* The state of one ring. Only its thread writes to it, except that the tool moves `tail`, and writes the first cache
 * line as it frees the ring. Positions wrap at 2^32. */
struct trace_ring {
    _Alignas(128) uint32_t state;
    uint32_t pid, tid;
    uint32_t pid_space; /* the inode of the namespace that those are numbers of; 0 if unknown */
    uint32_t size;      /* 0 for the header's ring_size */
    _Alignas(64) uint32_t head;
    uint32_t busy; /* the thread is in the middle of a hit */
    _Alignas(8) uint64_t dropped;
    _Alignas(128) uint32_t tail;
};

/* A thread that waits for the tool. Ticket N is at place N modulo TRACE_MAX_REQUESTS. */
struct trace_request {
    uint32_t ticket, kind, tid, pid_space;
    uint32_t answered; /* the last ticket at this place that the tool has dealt with */
};

enum { STEP_TEST, STEP_UNTESTABLE, STEP_NOT, STEP_AND, STEP_OR };
enum { FIELD_ARGUMENT, FIELD_RESULT, FIELD_DURATION, FIELD_PID, FIELD_TID, FIELD_VALUE };
enum { IF_LESS = 1, IF_EQUAL = 2, IF_GREATER = 4 };

/* One step of --where, in postfix order. A test compares a field with a number. */
struct trace_step {
    unsigned char kind, field, argument, passes; /* `argument` is also a value's number; `passes` has the IF_ bits */
    uint32_t is_negative;
    uint64_t number;
};

/* Which events the tool wants, and whether with their stacks. */
struct trace_configuration {
    uint32_t step_count, wants_stacks;
    struct trace_step steps[TRACE_MAX_STEPS];
};

/* The start of the shared file. */
struct trace_shared {
    char magic[4];
    uint32_t version, ring_count, ring_size, tool, tool_pid_space;
    uint32_t closed; /* the tool has ended the trace */
    uint32_t reserved;
    uint32_t tool_life;   /* a robust futex, in which the kernel sets TRACE_TOOL_DIED */
    char clocksource[32]; /* the kernel's, as sysfs has it */
    uint32_t later_size;  /* if not 0, the most that a ring after the TRACE_FIRST_RINGS is to use */
    _Alignas(128) uint32_t dropped[2]; /* hits lost with no ring to count them in; the low half is first */
    uint32_t rings_used, entry_count, text_used;
    uint32_t serials;         /* the last serial number that a process has taken */
    uint32_t pulse;           /* changes while the tool runs */
    uint32_t stopped_pulse;   /* the value of `pulse` when a thread last gave up waiting */
    uint32_t missed;          /* how many threads have given up waiting */
    uint32_t tickets, posted; /* requests begun, and requests complete; the tool sleeps on `posted` */
    uint32_t notices;
    uint32_t checks_filters;                   /* the tool answers questions about new seccomp filters */
    uint32_t filter_questions, filter_answers; /* the numbers of the last of each */
    _Alignas(256) struct trace_request requests[TRACE_MAX_REQUESTS];
    struct trace_configuration configuration;
    _Alignas(4096) char patterns[4096]; /* each ended by a zero, with an empty one last */
    uint32_t entries[TRACE_MAX_ENTRIES]; /* where each entry's name starts in `text`, or 0 */
    char text[TRACE_TEXT_SIZE];          /* the catalog entries */
    struct trace_ring rings[TRACE_MAX_RINGS];
    uint32_t hashed[2 * TRACE_MAX_ENTRIES]; /* one more than an entry's index, near the hash of its name; or 0 */
};

/* The start of a file that has only rings, at the same offsets as they have after a trace_shared. Processes with
 * different privileges have different ones. A runtime has none, and uses the rings of the trace_shared. */
struct trace_ring_file {
    uint32_t is_ready; /* the tool has given the file its size, and reads it */
    uint32_t rings_used;
    _Alignas(256) struct trace_ring rings[];
};

/* The end of an ENTRY_EVENT_TYPE. Each record of that entry has a value for each field. */
struct trace_event_type {
    unsigned char kind; /* a probe_kind */
    unsigned char count;
    struct field_type fields[];
};

/* One event in a ring. */
struct trace_record {
    uint32_t size, entry;
    uint64_t time_ns;
    uint64_t values[]; /* a string's is its length; its bytes follow the values */
};

/* Says that some events of spans are missing before this record, so that a span which they may belong to is not paired
 * with the last event of another. A marker's frame counts as 0. */
struct trace_gap {
    uint64_t lowest, highest; /* of their frames */
    uint64_t entry;           /* that of one of them, if all are of one span's name; else TRACE_GAP */
};

/* One function on a hit's stack. */
struct trace_frame {
    uint64_t module;  /* the tool's number for it, or 0 */
    uint64_t address; /* as it was linked */
};

/* The end of a record whose entry has TRACE_DETAILED. Its frames come just before this. */
struct trace_details {
    uint64_t began_ns; /* the true time of a span's first event, if that was held back until its last; else 0 */
    uint64_t frame_count;
};

_Static_assert(sizeof(struct trace_ring) == 256 && sizeof(struct trace_shared) <= TRACE_RINGS_AT, "the layout");
_Static_assert(16 + TRACE_MAX_VALUES * (8 + TRACE_MAX_STRING) + 16 * TRACE_MAX_FRAMES + 16 <= TRACE_HELD_AT,
               "the longest record fits");

/* Sets a NOTICE_ bit, for the tool to tell the user. */
static inline void trace_notice(struct trace_shared *shared, uint32_t notice)
{
    if (!(__atomic_load_n(&shared->notices, __ATOMIC_RELAXED) & notice))
        __atomic_fetch_or(&shared->notices, notice, __ATOMIC_RELAXED);
}

/* Whether the tool has ended the trace, or has died. */
static inline bool trace_is_over(const struct trace_shared *shared)
{
    return __atomic_load_n(&shared->closed, __ATOMIC_RELAXED) |
           (__atomic_load_n(&shared->tool_life, __ATOMIC_RELAXED) & TRACE_TOOL_DIED);
}

#endif
