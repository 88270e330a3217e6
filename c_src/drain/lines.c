/* Writes events as lines of text, as `trace` does by default. */
#include "frames.h"
#include "text.h"

void put_stack_lines(struct line *line, const struct printing *job, const struct event *event, long indent)
{
    for (struct stack stack = shown_stack(job->frames, event); stack.next < stack.end; stack.next++) {
        const struct frame_text *frame = text_of_frame(job->frames, stack.next);

        repeat(line, ' ', indent);
        put(line, frame->text, frame->size);
        put_byte(line, '\n');
    }
}

/* Appends a time in tenths of a second. */
static void put_tenths(struct line *line, uint64_t tenths)
{
    put_unsigned(line, tenths / 10);
    put_byte(line, '.');
    put_digits(line, tenths, 1);
}

/* Appends the time, PID/TID, the probe's name and the event's text, and then any stack. */
static inline void put_event_lines(struct line *line, struct printing *job, const void *item)
{
    const struct event *event = item;
    const struct event_type *type = job->types[entry_of(event)];

    put_repeated(line, &job->time, event->time_ns / EIGHT_DIGITS, put_tenths);
    put_digits(line, event->time_ns, 8);
    put_repeated(line, &job->thread, shown_ids(event->pid, event->tid), put_thread_ids);
    put(line, text_at(type, type->name_at), type->name_size);
    put_event_text(line, job, event, false);
    put_byte(line, '\n');
    if (job->frames)
        put_stack_lines(line, job, event, 0);
}

DRAIN_PUBLIC int drain_print_text(struct printing *job)
{
    return print_each(job, put_event_lines);
}
