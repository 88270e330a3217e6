/* Writes the rows of the tree as lines of text. */
#include "text.h"
#include "tree.h"

enum { DURATION_WIDTH = 8, DURATION_DIGITS = 3 };

/* Returns whether a duration that lies halfway between two roundings goes up. `lower` is the digits of the other.
 *
 * `stat` rounds the double that is nearest to the duration in its unit, and this comes out the same. */
static bool rounds_up_from_half(uint64_t ns, uint64_t unit_ns, uint64_t lower)
{
    struct binary quotient = binary_of((double)ns / (double)unit_ns);
    /* Both terms overflow, but their difference is small. */
    int64_t error = (int64_t)(quotient.significand * unit_ns - (ns << -quotient.exponent));

    return error ? error > 0 : lower % 2;
}

/* Appends a duration to three digits, as markpatch/tracing/events/durations.py does. */
static void put_duration(struct line *line, uint64_t ns)
{
    static const char units[][3] = {"ns", "us", "ms", "s"};
    unsigned unit = 0, digits = digit_count(ns), decimals;
    uint64_t step = ten_to_the(digits > DURATION_DIGITS ? digits - DURATION_DIGITS : 0), rounded = ns / step, unit_ns;

    if (ns >= 999500000000u) {
        put_unsigned(line, ns / 1000000000);
        put_byte(line, 's');
        return;
    }
    while (2 * ns >= 1999 * ten_to_the(3 * unit)) /* It has 999.5 of this unit or more. */
        unit++;
    unit_ns = ten_to_the(3 * unit);
    if (2 * (ns % step) > step || (2 * (ns % step) == step && rounds_up_from_half(ns, unit_ns, rounded)))
        rounded++;
    for (decimals = 3 * unit - (digit_count(step) - 1); decimals && rounded % 10 == 0; decimals--)
        rounded /= 10;
    put_unsigned(line, rounded / ten_to_the(decimals));
    put(line, ".", decimals > 0);
    put_digits(line, rounded, decimals);
    put_word(line, units[unit]);
}

/* Appends the duration, PID/TID and the indentation. */
static void put_margin(struct line *line, struct printing *job, const struct tree_row *row)
{
    char text[MOST_DIGITS];
    struct line duration = {text, text + sizeof text};

    if (row->is_finished)
        put_duration(&duration, row->duration_ns);
    else if (row->kind == LINE_CLOSES || row->kind == LINE_OF_SPAN)
        put_byte(&duration, '?');
    repeat(line, ' ', DURATION_WIDTH - (duration.at - text));
    put(line, text, (size_t)(duration.at - text));
    put_byte(line, ' ');
    put_repeated(line, &job->thread, shown_ids(row->pid, row->tid), put_thread_ids);
    repeat(line, ' ', 1 + 2 * (long)row->depth);
}

/* Appends the span's name, and the text of its first event in parentheses. */
static void put_call(struct line *line, struct printing *job, const struct event *first)
{
    put_word(line, job->layouts[entry_of(first)]);
    put_byte(line, '(');
    put_event_text(line, job, first, false);
    put_byte(line, ')');
}

/* Appends how a span has ended. `last` is its last event, if it is finished. */
static void put_result(struct line *line, struct printing *job, const struct tree_row *row, const struct event *last)
{
    static const char name[] = "ret=";
    size_t size, skipped;

    if (!row->is_finished) {
        put_word(line, " unfinished");
        return;
    }
    size = buffer_text(job, last);
    skipped = size >= strlen(name) && memcmp(job->text, name, strlen(name)) == 0 ? strlen(name) : 0;
    if (size)
        put_word(line, " = ");
    put_printable(line, &job->printable, job->text + skipped, size - skipped);
}

static inline void put_tree_lines(struct line *line, struct printing *job, const void *item)
{
    const struct tree_row *row = item;
    const struct event *event = (const struct event *)(const void *)(row + 1);
    const struct event_type *type = job->types[row->entry];
    const char *start = line->at;
    long margin;

    put_margin(line, job, row);
    margin = line->at - start;
    switch (row->kind) {
    case LINE_OF_EVENT:
        put(line, text_at(type, type->name_at), type->name_size);
        put_event_text(line, job, event, false);
        break;
    case LINE_OPENS:
        put_call(line, job, event);
        put_word(line, " {");
        break;
    case LINE_CLOSES:
        put_word(line, "} ");
        put_word(line, job->layouts[row->entry]);
        put_result(line, job, row, event);
        break;
    default:
        put_call(line, job, event);
        put_result(line, job, row, next_event(event));
    }
    put_byte(line, '\n');
    if (job->frames && (row->kind == LINE_OF_EVENT || row->kind == LINE_OPENS))
        put_stack_lines(line, job, event, margin);
}

DRAIN_PUBLIC int drain_print_tree(struct printing *job)
{
    return print_each(job, put_tree_lines);
}
