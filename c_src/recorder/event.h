/* An event on its way into a ring, and the state that --where, --stack and tail calls keep for a thread. */
#ifndef MARKPATCH_EVENT_H
#define MARKPATCH_EVENT_H

#include "recorder.h"

enum { MOST_HELD_VALUES = 12, KNOWN_ROWS = 512, MOST_HANDOVERS = 1 << 16 };

/* One event. A string's value is its address. */
struct trace_event {
    const struct trace_plan *plan;
    const uint64_t *values;
    uint64_t time_ns; /* 0 for when it is written */
    struct trace_details details;
    const struct trace_frame *frames;
};

_Static_assert(sizeof(struct trace_record) + 8 * MOST_HELD_VALUES + sizeof(struct trace_details) <= TRACE_HELD_SIZE,
               "an event that is held back fits in its slot");

/* Returns the stack pointer that a function's call began with, or 0 for any other event. */
static inline uint64_t frame_of(const struct trace_event *event)
{
    return event->plan->is_function ? event->values[event->plan->count - 1] : 0;
}

/* Returns whether a test takes an integer to be signed. A pointer can be compared with -1, which is MAP_FAILED. */
static inline bool compares_as_signed(const struct trace_step *step, struct field_type type)
{
    return type.kind == TYPE_POINTER ? step->is_negative : type.kind != TYPE_UNSIGNED;
}

/* What a writer keeps of a span's first event, until the last one comes. */
struct span_start {
    const struct trace_plan *plan;
    enum { SPAN_WRITTEN, SPAN_UNWANTED, SPAN_HELD } state;
    uint64_t values[MOST_HELD_VALUES]; /* if it is held back; the trace_held_slot with the same index has a copy */
    uint32_t strays;                   /* for a function, the count of its struct stray_return as the call began */
};

/* A thread's spans nearly always end newest first, so one chain is quicker than hashing. */
enum { SPAN_SLOTS = TRACE_HELD_SLOTS, SPAN_CHAINS = 1 };
#include "../shared/spans.h"

/* The registers that unwinding follows. AT_LINK is the link register, on machines that have one. */
enum { AT_SP, AT_FP, AT_LINK, AT_RETURN, FOLLOWED };

/* Where one of the caller's registers is: unchanged, lost, or at an offset from the CFA, the stack pointer or the frame
 * pointer. In a trampoline it can also be computed: it is the stack pointer, the program counter or the address for
 * which the row was found, plus the offset. */
struct place {
    enum {
        PLACE_SAME, PLACE_LOST, PLACE_BY_FRAME, PLACE_BY_SP, PLACE_BY_FP, PLACE_IS_SP, PLACE_IS_PC, PLACE_IS_ROW
    } base;
    int32_t offset;
};

/* How to get from one instruction to its caller. */
struct unwind_row {
    struct place frame; /* DWARF's CFA, which is the caller's stack pointer unless that is saved */
    bool is_indirect;   /* the CFA is the pointer stored at `frame`, and not that address */
    bool is_signal;     /* the caller was interrupted, and made no call */
    bool returns_by_link;
    struct place saved[FOLLOWED];
};

/* One writer's memory for --where and --stack. */
struct trace_scratch {
    struct span_table spans;
    struct trace_frame frames[TRACE_MAX_FRAMES];
    struct known_row {
        struct trace_frame at;
        struct unwind_row row;
    } rows[KNOWN_ROWS];
};

/* The pending return event of a function that has left by a tail jump. It is written when the jump's target returns. */
struct handover {
    struct handover *next;
    uintptr_t frame;
    const struct trace_plan *plan; /* of the function's return, with the type of its result */
    struct trace_origin origin;    /* the jump's, whose callers are still there when it is written */
    bool is_expecting;             /* the jump's target has not begun yet */
};

/* The handovers of one writer, chained by the hash of their frames. */
struct handovers {
    struct handover *chains[TRACE_BUCKETS], *free;
    uint32_t used;
    struct handover each[MOST_HANDOVERS];
};

/* What --where is tested on: a span, or an event that is not part of one. */
struct trace_subject {
    const struct trace_event *first;
    const struct trace_event *last; /* null if there is none yet */
    uint64_t duration_ns;           /* if there is a last event */
    bool may_end;
    uint32_t pid, tid;
};

/* The state of a series of reads by peek.c: the pages last found readable, and whether any read has failed. */
struct careful {
    uintptr_t good_pages[2];
    bool has_failed;
};

#pragma GCC visibility push(hidden)

/* tails.c. Handles a hit at a tail jump, or at the entry or return of its target. */
void markpatch_trace_follow(struct trace_session *session, struct trace_writer *writer, const struct trace_plan *plan,
                            const uint64_t *values, const struct trace_origin *origin);

/* selection.c. Writes an event, holds it back or leaves it out, as --where says, and adds any stack. */
void markpatch_trace_choose(struct trace_session *session, struct trace_writer *writer, struct trace_event *event,
                            const struct trace_origin *origin);
/* selection.c. Notes in a plan which spans its events can begin and end. */
void markpatch_trace_name_span(struct trace_plan *plan);

/* filter.c. Returns false only if the subject is sure to fail --where. */
bool markpatch_trace_may_pass(const struct trace_configuration *configuration, const struct trace_subject *subject);

/* filter.c. Returns the index of the field that a test of an argument or of a named value is about, or else -1. */
int markpatch_trace_tested_field(const struct trace_step *step, const struct trace_plan *plan);

/* unwind.c. Fills in the scratch's frames, and returns how many. */
unsigned markpatch_trace_unwind(const struct trace_modules *modules, struct trace_scratch *scratch,
                                struct trace_origin from);

/* frames.c. Finds how to unwind from an instruction. Returns false if the module's tables do not say. */
bool markpatch_trace_find_row(const struct trace_module *module, uintptr_t pc, struct unwind_row *row);

/* peek.c. Reads a little-endian number. Once a read has failed, this gives 0 for every page that is not known yet. */
uint64_t markpatch_trace_peek(struct careful *memory, uintptr_t address, unsigned size);

/* ring_write.c. Writes an event, or counts it as dropped if the ring is full. */
void markpatch_trace_write(const struct trace_session *session, struct trace_writer *writer,
                           const struct trace_event *event);

/* ring_write.c. Tells the tool, as soon as the ring has space, that an event of a span is not recorded. */
void markpatch_trace_leave_gap(const struct trace_session *session, struct trace_writer *writer,
                               const struct trace_plan *plan, uint64_t frame);

/* mapping.c. Returns zeroed memory, or null. */
void *markpatch_trace_map(size_t size);
void markpatch_trace_unmap_handovers(struct trace_writer *writer);

#pragma GCC visibility pop

#endif
