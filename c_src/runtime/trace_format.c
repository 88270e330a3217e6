/* Reads a printf format for the types of its arguments. markpatch/tracing/formats.py must agree with it. */
#include <string.h>

#include "trace.h"

struct parser {
    const char *at;
    struct trace_plan *plan;
    unsigned errnos;
    bool numbered, unnumbered;
};

static unsigned number(struct parser *parser)
{
    unsigned value = 0;

    for (; *parser->at >= '0' && *parser->at <= '9'; parser->at++)
        if (value <= TRACE_MAX_STRING)
            value = value * 10 + (unsigned)(*parser->at - '0');
    return value;
}

/* The N of `N$`, or 0. */
static unsigned position(struct parser *parser)
{
    const char *start = parser->at;
    unsigned value = number(parser);

    parser->at = value && *parser->at == '$' ? parser->at + 1 : start;
    return parser->at == start ? 0 : value;
}

static bool skip(struct parser *parser, char character)
{
    if (*parser->at != character)
        return false;
    parser->at++;
    return true;
}

/* Returns the value's index, or -1. */
static int take(struct parser *parser, unsigned place, enum value_type type)
{
    struct trace_plan *plan = parser->plan;
    unsigned index = place ? place - 1 : plan->count;

    *(place ? &parser->numbered : &parser->unnumbered) = true;
    if (type == UNKNOWN || index >= TRACE_MAX_VALUES || (parser->numbered && parser->unnumbered))
        return -1;
    if (plan->types[index] == UNKNOWN)
        plan->types[index] = (unsigned char)type;
    else if (plan->types[index] != type && (plan->types[index] > UINT32 || type > UINT32))
        return -1;
    if (index >= plan->count)
        plan->count = index + 1;
    return (int)index;
}

/* `ll` is read as q, and `hh` as h. */
static char length(struct parser *parser)
{
    if (skip(parser, 'l'))
        return skip(parser, 'l') ? 'q' : 'l';
    if (skip(parser, 'h')) {
        skip(parser, 'h');
        return 'h';
    }
    return *parser->at && strchr("qLjzZt", *parser->at) ? *parser->at++ : 0;
}

static enum value_type type_of(char size, char letter)
{
    enum value_type narrow = letter == 'd' || letter == 'i' || letter == 'c' ? INT32 : UINT32;
    enum value_type word = sizeof(long) == 8 ? INT64 : narrow;

    if (strchr("diouxXbB", letter))
        return !size || size == 'h' ? narrow : strchr("qLj", size) ? INT64 : word;
    if (strchr("aAeEfFgG", letter))
        return !size || size == 'l' ? DOUBLE : size == 'L' || size == 'q' ? LONG_DOUBLE : UNKNOWN;
    if (size == 'l')
        return letter == 'c' ? INT32 : letter == 's' ? WIDE_STRING : UNKNOWN;
    if (size)
        return UNKNOWN;
    if (letter == 'c' || letter == 'C')
        return INT32;
    return letter == 's' ? STRING : letter == 'S' ? WIDE_STRING : letter == 'p' ? word : UNKNOWN;
}

static bool conversion(struct parser *parser, bool by_position)
{
    struct trace_plan *plan = parser->plan;
    unsigned place = position(parser), limit = TRACE_MAX_STRING;
    int star = -1, index;
    char size, letter;

    parser->at += strspn(parser->at, "-+ #0'I");
    if (!skip(parser, '*'))
        number(parser);
    else if (take(parser, position(parser), INT32) < 0)
        return false;
    if (skip(parser, '.')) {
        limit = 0;
        if (!skip(parser, '*'))
            limit = number(parser);
        else if ((star = take(parser, position(parser), INT32)) < 0)
            return false;
    }
    size = length(parser);
    if (!(letter = *parser->at++))
        return false;
    if (letter == 'm') {
        parser->errnos += by_position;
        return !size && !place && (by_position || take(parser, 0, ERRNO) >= 0);
    }
    if ((index = take(parser, place, type_of(size, letter))) < 0)
        return false;
    if (plan->types[index] >= STRING) {
        plan->has_strings = true;
        if (star >= 0)
            plan->stars[index] |= (uint64_t)1 << star;
        if (limit > plan->limits[index])
            plan->limits[index] = (uint16_t)(limit < TRACE_MAX_STRING ? limit : TRACE_MAX_STRING);
    }
    return true;
}

static bool parse(struct parser *parser, bool by_position)
{
    while ((parser->at = strchr(parser->at, '%'))) {
        parser->at++;
        if (!skip(parser, '%') && !conversion(parser, by_position))
            return false;
    }
    return true;
}

/* With numbered arguments, the value of each %m comes after them all. */
bool markpatch_trace_parse(const char *format, struct trace_plan *plan)
{
    struct parser parser = {.at = format, .plan = plan};

    if (!parse(&parser, true))
        return false;
    if (!parser.numbered) {
        memset(plan, 0, sizeof *plan);
        parser = (struct parser){.at = format, .plan = plan};
        return parse(&parser, false);
    }
    for (; parser.errnos; parser.errnos--)
        if (take(&parser, plan->count + 1, ERRNO) < 0)
            return false;
    return !memchr(plan->types, UNKNOWN, plan->count);
}
