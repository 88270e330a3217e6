/* Fills the table of frames.h. markpatch/tracing/events/frame_texts.py is the other side. */
#include "frames.h"

#include <string.h>

/* Returns an empty table, or null if there is no memory. */
DRAIN_PUBLIC struct table *drain_new_frames(void)
{
    return calloc(1, sizeof(struct table));
}

/* Returns the first frame that has no text yet, and leaves `*next` at its event. Returns null at `end`. */
DRAIN_PUBLIC const struct trace_frame *drain_next_new_frame(const struct table *frames, const struct event **next,
                                                            const struct event *end)
{
    for (; *next < end; *next = next_event(*next))
        for (struct stack stack = whole_stack(*next); stack.next < stack.end; stack.next++)
            if (!text_of_frame(frames, stack.next))
                return stack.next;
    return NULL;
}

/* Gives a new frame its text. Returns false if there is no memory. */
DRAIN_PUBLIC bool drain_add_frame(struct table *frames, const struct trace_frame *frame, bool is_hidden_at_top,
                                  const char *text, size_t size)
{
    const uint64_t key[] = {frame->module, frame->address};
    struct frame_text *added = table_add(frames, key, 2, sizeof *added + size + 1);

    if (!added)
        return false;
    added->size = size;
    added->is_hidden_at_top = is_hidden_at_top;
    memcpy(added->text, text, size);
    return true;
}

DRAIN_PUBLIC void drain_free_frames(struct table *frames)
{
    table_free(frames);
    free(frames);
}
