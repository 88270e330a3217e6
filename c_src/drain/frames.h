/* A table with a text for each frame of the stacks so far: its line in the output, or its name for --where.
 *
 * Python has the symbols, and adds each new frame before the events that have it are printed or judged.
 */
#ifndef MARKPATCH_FRAMES_H
#define MARKPATCH_FRAMES_H

#include "drain.h"
#include "table.h"

struct frame_text {
    size_t size;
    bool is_hidden_at_top; /* Its function belongs to markpatch.h. */
    char text[];           /* It is followed by a zero. */
};

/* Some frames of an event, from the innermost on. */
struct stack {
    const struct trace_frame *next, *end;
};

static inline const struct frame_text *text_of_frame(const struct table *frames, const struct trace_frame *frame)
{
    return table_find(frames, (const uint64_t[]){frame->module, frame->address}, 2);
}

static inline struct stack whole_stack(const struct event *event)
{
    const struct trace_frame *end = (const void *)details_of(event);

    return (struct stack){event->entry & TRACE_DETAILED ? end - details_of(event)->frame_count : end, end};
}

/* Returns an event's stack as the user sees it. */
static inline struct stack shown_stack(const struct table *frames, const struct event *event)
{
    struct stack stack = whole_stack(event);

    while (stack.next < stack.end && text_of_frame(frames, stack.next)->is_hidden_at_top)
        stack.next++;
    return stack;
}

#endif
