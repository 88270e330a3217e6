/* The condition of --where, as markpatch/tracing/filter/packing.py lays it out for the drain.
 *
 * markpatch/layouts/condition.py is generated from this. Each text is UTF-8, and is followed by a zero.
 */
#ifndef MARKPATCH_CONDITION_H
#define MARKPATCH_CONDITION_H

#include "drain.h"

enum { NODE_TEST, NODE_NOT, NODE_AND, NODE_OR };

/* What a test reads. The first three are values: of the first event, of the last, and of whichever has it. */
enum { READS_FIRST, READS_LAST, READS_EITHER, READS_PID, READS_TID, READS_NAME, READS_DURATION, READS_STACK };

/* What it compares that with. */
enum { WITH_NUMBER, WITH_TEXT, WITH_GLOB };

/* A test, or a combination of the nodes that follow it. The texts of a condition follow its nodes.
 *
 * A test's number may be neither an integer of 64 bits nor a double, so it has a stand-in of each kind. A value that
 * differs from the stand-in compares with the number as it does with that. For one that is equal, the `_tie` says. */
struct condition_node {
    uint64_t integer, real;         /* `real` is the bits of a double */
    uint32_t integer_tie, real_tie; /* IF_LESS, IF_EQUAL or IF_GREATER */
    uint32_t is_negative;           /* whether the number is, and so `integer` */
    uint32_t kind;                  /* a NODE_ */
    uint32_t node_count;            /* itself, and those inside it */
    uint32_t test;                  /* its number among the tests */
    uint32_t reads, compares;       /* a READS_ and a WITH_ */
    uint32_t passes;                /* the outcomes for which it holds, as IF_ bits */
    uint32_t text_at, text_size;    /* from the start of this node */
    uint32_t plain_size;            /* of a glob's start, before its first special character */
};

/* Where the events of one type have the value that a test reads. */
struct operand_place {
    int32_t value;                   /* NONE, or its index */
    uint32_t pointer_size;           /* 0, unless it is a pointer */
    uint32_t is_untyped;             /* It was taken from a whole register, and may be an `int` or a `long`. */
    uint32_t labels_at, label_count; /* an array of struct label, in order of value */
};

/* What the tests need to know of an event type. Its texts follow, and each `_at` is an offset from its start. */
struct operands {
    uint32_t name_at, name_size; /* the name of its span, or else its own */
    struct operand_place of_tests[];
};

/* The job of applying a condition to the events of one trace. */
struct selection {
    struct pairing *pairing;
    const struct event_type *const *types;
    const struct operands *const *operands; /* by entry */
    const struct condition_node *condition;
    const struct table *frames; /* the name of each frame's function (frames.h), if a test reads the stack */
    struct growing *kept;       /* gets the events that pass */
    uint32_t has_doubted;       /* It has kept an event only because the rest of a cut string may pass. */
};

/* The logic has three values. A test of a field that is missing is neither true nor false, and nor is its opposite. */
enum { VERDICT_NONE, VERDICT_FALSE, VERDICT_TRUE };

/* Returns the verdict on a span, or on an event that is not part of one. This is in condition.c.
 *
 * `last` is null unless the span has ended. `ended_ns` is null unless the trace has ended with the span open. */
int verdict_on(struct selection *selection, const struct event *first, const struct event *last,
               const uint64_t *ended_ns);

#endif
