/* The recorder behind `markpatch trace`. docs/formats.md describes the buffers. Internal. */
#ifndef MARKPATCH_TRACE_H
#define MARKPATCH_TRACE_H

#include <stdbool.h>
#include <stdint.h>

#include "control.h"
#include "internal.h"

#define TRACE_MAGIC "mkpt"

enum {
    TRACE_VERSION = 1,
    TRACE_MAX_SESSIONS = 8,
    TRACE_MAX_VALUES = 64,
    TRACE_MAX_STRING = 1024,
    TRACE_MAX_RINGS = 4096,
    TRACE_MAX_ENTRIES = 1 << 16,
    TRACE_TEXT_SIZE = 4 << 20,
    TRACE_SPILL = 128 << 10, /* follows each ring, so that no record has to be split */
    TRACE_RINGS_AT = 6 << 20,
    TRACE_WARM = 16 << 20, /* how much of the first rings the tool fills in beforehand */
};
enum { RING_FREE, RING_CLAIMED, RING_OWNED };
enum { ENTRY_FORMAT, ENTRY_FAILURE };

/* Written by one thread, but for `tail`, and `state` when the tool frees it. Positions wrap at 2^32. */
struct trace_ring {
    _Alignas(128) uint32_t state;
    uint32_t pid, tid;
    uint32_t pid_space; /* where the tool can ask if the thread lives; 0 for nowhere */
    _Alignas(64) uint32_t head;
    uint32_t busy;
    _Alignas(8) uint64_t dropped;
    _Alignas(128) uint32_t tail;
};

/* The start of the file that the tool shares with every traced process. */
struct trace_shared {
    char magic[4];
    uint32_t version, ring_count, ring_size, tool, tool_pid_space;
    uint32_t closed;
    uint32_t rings_freed;
    _Alignas(128) uint64_t dropped; /* with no ring to count it in */
    uint32_t rings_used, entry_count, text_used;
    _Alignas(4096) char patterns[4096]; /* each ended by a zero, with an empty one last */
    uint32_t entries[TRACE_MAX_ENTRIES]; /* where each one's name starts in `text`, or 0 */
    char text[TRACE_TEXT_SIZE];          /* a kind, then a name and a text that each end with a zero */
    struct trace_ring rings[TRACE_MAX_RINGS];
};

struct trace_record {
    uint32_t size, entry;
    uint64_t time_ns;
    uint64_t values[]; /* a string's is its length, or all ones; its bytes follow the values */
};

_Static_assert(sizeof(struct trace_ring) == 256 && sizeof(struct trace_shared) <= TRACE_RINGS_AT, "the layout");
_Static_assert(16 + TRACE_MAX_VALUES * (8 + TRACE_MAX_STRING) <= TRACE_SPILL, "the longest record fits");

enum value_type { UNKNOWN, INT32, UINT32, INT64, DOUBLE, LONG_DOUBLE, ERRNO, STRING, WIDE_STRING };

/* How to fetch a format's arguments. */
struct trace_plan {
    struct trace_plan *next; /* of the same marker */
    const char *format;
    uint32_t entry, count;
    bool usable, has_strings;
    unsigned char types[TRACE_MAX_VALUES];
    uint16_t limits[TRACE_MAX_VALUES]; /* a string's largest fixed precision */
    uint64_t stars[TRACE_MAX_VALUES];  /* a bit for each value that is a precision of that string */
};

/* A format's address, known until another module with the marker is loaded. */
struct trace_use {
    const char *format;
    const struct trace_plan *plan;
    struct trace_use *next;
};

/* The probe's data: one for each session and name. */
struct trace_marker {
    struct trace_use *uses;
    struct trace_session *session;
    struct trace_plan *plans;
    struct trace_marker *next;
    char name[];
};

struct trace_clock {
    uint64_t window; /* in ticks; 0 if the counter is not to be used */
    uint64_t scale;  /* nanoseconds in 2^32 ticks */
};

/* One trace, as one process sees it. What a hit needs is copied from the shared header. */
struct trace_session {
    struct trace_shared *shared;
    unsigned slot, serial; /* the serial changes in a forked child, whose thread needs a ring of its own */
    uint32_t ring_size, ring_count, pid, pid_space;
    struct trace_clock clock;
    size_t mapped;
    int descriptor;
    uint64_t inode, device;
    struct trace_marker *markers;
    char *pool; /* memory that a hit can take */
    size_t pool_used;
    char patterns[4096 + 2];
};

enum { TRACE_POOL_SIZE = 16 << 20 };

/* From the start of one ring to that of the next. */
static inline size_t trace_stride(uint32_t ring_size)
{
    return (size_t)ring_size + TRACE_SPILL;
}

#pragma GCC visibility push(hidden)

/* trace.c */
control_command markpatch_trace_command;
void markpatch_trace_startup(void);
/* Ends the sessions whose tool has gone. Only the channel's thread ends sessions. */
void markpatch_trace_check(void);
void markpatch_trace_forked(void);

/* trace_format.c. Fills in a zeroed plan; false if the types of the arguments cannot be known. */
bool markpatch_trace_parse(const char *format, struct trace_plan *plan);

/* trace_catalog.c. These take no lock and make no system call, and return null or -1 when full. */
int markpatch_trace_publish(struct trace_shared *shared, int kind, const char *name, const char *text);
const struct trace_plan *markpatch_trace_plan(struct trace_marker *marker, const char *format);
const struct trace_plan *markpatch_trace_learn_use(struct trace_marker *marker, const char *format);

/* trace_record.c */
mark_probe markpatch_trace_record;

#pragma GCC visibility pop

#endif
