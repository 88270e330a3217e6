/* The pieces from which the drain's lines are made: the texts of events, escapes and floating-point numbers. */
#ifndef MARKPATCH_DRAIN_TEXT_H
#define MARKPATCH_DRAIN_TEXT_H

#include "drain.h"
#include "line.h"
#include "printing.h"

#define CUT_MARK "...(cut)" /* follows a string that was too long to record whole */

/* text.c */

/* Appends an event's text as printf would write it, up to LONGEST bytes. */
void put_raw_text(struct line *line, const struct event_type *type, const struct event *event,
                  const char *const *error_names);

/* Returns the label of a value, among `count` that are in order of value; or null. */
const struct label *find_label(const struct label *labels, uint32_t count, uint64_t value);

/* escapes.c. Each of these takes any bytes, and writes one that is not part of a UTF-8 character as \xNN. */

/* Appends a text as valid UTF-8. */
void put_as_utf8(struct line *line, const char *text, size_t size);

/* Appends a text with escapes for the characters that could control a terminal, as markpatch.names.printable does. */
void put_printable(struct line *line, struct printable *printable, const char *text, size_t size);

/* Appends the inside of a JSON string, in ASCII. */
void put_as_json(struct line *line, const char *text, size_t size);

/* reals.c */

/* Appends a number with the fewest digits that read back as the same double, as Python's repr spells it. */
void put_shortest(struct line *line, double value);

/* Appends a number as %.*f would, and returns true; or returns false if it is very large or very small. */
bool put_fixed(struct line *line, double value, unsigned precision);

/* Appends a number as %.*g would, and returns true; or returns false if it is large or small. */
bool put_general(struct line *line, double value, unsigned precision);

/* Writes an event's text to the job's own buffer, and returns its size. */
static inline size_t buffer_text(struct printing *job, const struct event *event)
{
    struct line line = {job->text, job->text + sizeof job->text};

    put_raw_text(&line, job->types[entry_of(event)], event, job->error_names);
    return (size_t)(line.at - job->text);
}

/* Appends an event's text, with escapes for a terminal or else for JSON. */
static inline void put_event_text(struct line *line, struct printing *job, const struct event *event, bool is_json)
{
    const struct event_type *type = job->types[entry_of(event)];

    if (type->is_plain)
        put_raw_text(line, type, event, job->error_names);
    else if (is_json)
        put_as_json(line, job->text, buffer_text(job, event));
    else
        put_printable(line, &job->printable, job->text, buffer_text(job, event));
}

/* Returns the double that has these bits. */
static inline double real_of(uint64_t bits)
{
    double value;

    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A positive double is `significand` times two to the `exponent`. */
struct binary {
    uint64_t significand;
    int exponent;
};

enum { FRACTION_BITS = 52, LOWEST_EXPONENT = -1074 };

/* Takes a finite double apart, ignoring its sign. */
static inline struct binary binary_of(double value)
{
    uint64_t bits, one = (uint64_t)1 << FRACTION_BITS;
    int biased;

    memcpy(&bits, &value, sizeof bits);
    biased = (int)(bits >> FRACTION_BITS & 0x7ff);
    if (!biased)
        return (struct binary){bits % one, LOWEST_EXPONENT};
    return (struct binary){one + bits % one, LOWEST_EXPONENT + biased - 1};
}

/* Returns whether a string was cut, given its value in an event. */
static inline bool is_cut(uint64_t value)
{
    return value != TRACE_NULL_STRING && value & TRACE_CUT_STRING;
}

/* Returns whether the integers with this code, a letter of Python's struct, are signed. */
static inline bool is_signed_code(char code)
{
    return code >= 'a';
}

#endif
