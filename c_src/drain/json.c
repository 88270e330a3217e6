/* Writes events as JSON Lines. markpatch/tracing/output/json_lines.py lays out the line of each event type. */
#include "frames.h"
#include "text.h"

static void put_json_ids(struct line *line, uint64_t ids)
{
    put_word(line, ",\"pid\":");
    put_unsigned(line, ids >> 32);
    put_word(line, ",\"tid\":");
    put_unsigned(line, (uint32_t)ids);
}

static void put_json_head(struct line *line, struct printing *job, const struct event *event)
{
    put_unsigned(line, event->time_ns);
    put_repeated(line, &job->thread, shown_ids(event->pid, event->tid), put_json_ids);
}

/* JSON has no number for infinity or NaN, so those become strings. */
static void put_json_real(struct line *line, double value)
{
    put(line, "\"", !__builtin_isfinite(value));
    put_shortest(line, value);
    put(line, "\"", !__builtin_isfinite(value));
}

static void put_json_string(struct line *line, const char *text, size_t size, bool has_cut_mark)
{
    put_byte(line, '"');
    put_as_json(line, text, size);
    if (has_cut_mark)
        put_word(line, CUT_MARK);
    put_byte(line, '"');
}

/* Appends the value of a JSON_ARGUMENT or a JSON_FIELD. */
static void put_json_value(struct line *line, const struct event_type *layout, const struct part *part,
                           const struct event *event)
{
    uint64_t value = event->values[part->value];
    char code = text_at(layout, layout->codes_at)[part->value];
    const struct label *label = NULL;

    if (part->label_count)
        label = find_label((const void *)text_at(layout, part->labels_at), part->label_count, value);
    if (label)
        put(line, text_at(layout, label->text_at), label->text_size); /* It is JSON already. */
    else if (code == 's' && value == TRACE_NULL_STRING)
        put_word(line, "null");
    else if (code == 's')
        put_json_string(line, string_of(layout, event, (uint32_t)part->value), length_of(value),
                        part->letter == JSON_FIELD && is_cut(value));
    else if (code == 'd')
        put_json_real(line, real_of(value));
    else if (is_signed_code(code))
        put_signed(line, (int64_t)value);
    else
        put_unsigned(line, value);
}

/* Appends the member that lists the strings which were cut, among the first `count` values, if there are any. */
static void put_cut_indexes(struct line *line, const struct event_type *layout, int32_t count,
                            const struct event *event)
{
    bool has_any = false;

    for (int32_t index = 0; index < count; index++) {
        if (text_at(layout, layout->codes_at)[index] == 's' && is_cut(event->values[index])) {
            put_word(line, has_any ? "," : ",\"cut\":[");
            put_signed(line, index);
            has_any = true;
        }
    }
    put(line, "]", has_any);
}

static void put_json_frames(struct line *line, const struct table *frames, const struct event *event)
{
    for (struct stack stack = shown_stack(frames, event); stack.next < stack.end; stack.next++) {
        const struct frame_text *frame = text_of_frame(frames, stack.next);

        put(line, frame->text, frame->size);
        put(line, ",", stack.next + 1 < stack.end);
    }
}

static inline void put_json_line(struct line *line, struct printing *job, const void *item)
{
    const struct event *event = item;
    const struct event_type *layout = job->layouts[entry_of(event)];

    for (const struct part *part = layout->parts, *end = part + layout->part_count; part < end; part++) {
        put(line, text_at(layout, part->text_at), part->text_size);
        if (part->letter == JSON_HEAD)
            put_json_head(line, job, event);
        else if (part->letter == JSON_ARGUMENT || part->letter == JSON_FIELD)
            put_json_value(line, layout, part, event);
        else if (part->letter == JSON_TEXT)
            put_event_text(line, job, event, true);
        else if (part->letter == JSON_CUT)
            put_cut_indexes(line, layout, part->value, event);
        else if (part->letter == JSON_STACK)
            put_json_frames(line, job->frames, event);
    }
}

DRAIN_PUBLIC int drain_print_json(struct printing *job)
{
    return print_each(job, put_json_line);
}
