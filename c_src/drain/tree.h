/* The tree of `trace --tree` is made in three stages, and this header has what they pass on:
 *
 *   tree_steps.c  pairs the events, and queues a step for each. It sorts the steps if the events are out of order.
 *   tree.c        takes the steps, keeps the open spans of each thread, and adds a row for each line of the tree.
 *   tree_lines.c  writes the rows as text.
 */
#ifndef MARKPATCH_TREE_H
#define MARKPATCH_TREE_H

#include "drain.h"
#include "table.h"

enum { DEEPEST = 64 }; /* Deeper spans are indented no further. */

enum step_kind {
    STEP_SHOWS,   /* an event that is not part of a span */
    STEP_BEGINS,  /* a span's first event */
    STEP_ENDS,    /* a span's last event */
    STEP_GIVES_UP /* A span will have no last event. */
};

/* A copy of its event follows, except after STEP_GIVES_UP. */
struct step {
    uint32_t size, kind;
    uint64_t time_ns;
    uint64_t span, call; /* the pairing's number for the span; and as in struct span_key */
};

enum line_kind {
    LINE_OF_EVENT, /* name: text */
    LINE_OPENS,    /* name(text) { */
    LINE_CLOSES,   /* } name = text */
    LINE_OF_SPAN   /* name(text) = text */
};

/* One line of the tree. Copies of the events whose texts it shows follow; an unfinished span has no last one. */
struct tree_row {
    uint32_t size, kind;
    uint32_t pid, tid;
    uint32_t depth;
    uint32_t entry;       /* the type of its event, or of its span's first */
    uint64_t duration_ns; /* if it ends a span that is finished */
    uint64_t is_finished;
};

struct tree {
    struct pairing *pairing;
    struct growing steps;   /* those that are queued */
    uint64_t latest_ns;     /* the time of the last of those */
    bool needs_sorting;     /* Some step is earlier than the one before it. */
    bool has_stacks;        /* A span's opening line then has a stack, and so is never joined with its closing line. */
    struct table branches;  /* a struct branch for each span that is drawn as open, by its number */
    struct table trunks;    /* a struct trunk for each thread, by its ids */
    size_t most_trunks;     /* At this many, those without a branch are removed. */
    uint64_t rooted_count;  /* how often a trunk without branches has got one */
    struct branch *pending; /* the latest span, if its opening line waits for the next step */
    struct growing opening; /* the first event of that */
    struct growing *rows;
    bool is_out_of_memory;
};

static inline const struct event *event_of_step(const struct step *step)
{
    return (const struct event *)(const void *)(step + 1);
}

/* These are in tree.c. They set `is_out_of_memory` if they must. */

/* Adds the rows that one step brings. */
void take_step(struct tree *tree, const struct step *step);

/* Adds the opening line of the pending span, if there is one. */
void show_opening(struct tree *tree);

/* Closes all open spans as unfinished. */
void close_all_spans(struct tree *tree);

#endif
