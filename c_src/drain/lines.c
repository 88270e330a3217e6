/* Writes events as lines of text, as `trace` does by default. */
#include "frames.h"
#include "text.h"

enum { NS_IN_SECOND = 1000000000 };

void put_stack_lines(struct line *line, const struct printing *job, const struct event *event, long indent)
{
    for (struct stack stack = shown_stack(job->frames, event); stack.next < stack.end; stack.next++) {
        const struct frame_text *frame = text_of_frame(job->frames, stack.next);

        repeat(line, ' ', indent);
        put(line, frame->text, frame->size);
        put_byte(line, '\n');
    }
}

/* Appends the time, PID/TID, the probe's name and the event's text, and then any stack. */
static inline void put_event_lines(struct line *line, struct printing *job, const void *item)
{
    const struct event *event = item;
    const struct event_type *type = job->types[entry_of(event)];
    size_t size = format_event(job->text, type, event, job->error_names);

    put_unsigned(line, event->time_ns / NS_IN_SECOND);
    put_byte(line, '.');
    put_digits(line, event->time_ns % NS_IN_SECOND, 9);
    put_byte(line, ' ');
    put_thread_ids(line, event->pid, event->tid);
    put_byte(line, ' ');
    put(line, text_at(type, type->name_at), type->name_size);
    put_printable(line, &job->printable, job->text, size);
    put_byte(line, '\n');
    if (job->frames)
        put_stack_lines(line, job, event, 0);
}

DRAIN_PUBLIC int drain_print_text(struct printing *job)
{
    return print_each(job, put_event_lines);
}
