/* Reads a printf format for the types of its arguments. markpatch/tracing/events/formats.py must agree with it. */
#include "../shared/conversion.h"
#include "recorder.h"

struct parser {
    const char *at;
    struct trace_plan *plan;
    unsigned errnos;
    bool numbered, unnumbered;
};

/* Returns the value's index, or -1. */
static int take(struct parser *parser, unsigned place, enum value_type type)
{
    struct trace_plan *plan = parser->plan;
    unsigned index = place ? place - 1 : plan->count;

    *(place ? &parser->numbered : &parser->unnumbered) = true;
    if (type == UNKNOWN || index >= plan->room || (parser->numbered && parser->unnumbered))
        return -1;
    if (plan->values[index].type == UNKNOWN)
        plan->values[index].type = (unsigned char)type;
    else if (plan->values[index].type != type && (plan->values[index].type > UINT32 || type > UINT32))
        return -1;
    if (index >= plan->count)
        plan->count = index + 1;
    return (int)index;
}

static enum value_type type_of(const struct conversion *conversion)
{
    char size = conversion->length, letter = conversion->letter;

    if (!letter)
        return UNKNOWN;
    if (place_in("diouxXbB", letter) >= 0 || (letter == 'p' && !size))
        return integer_size(conversion) == 8 ? INT64 : letter == 'd' || letter == 'i' ? INT32 : UINT32;
    if (place_in("aAeEfFgG", letter) >= 0)
        return !size || size == 'l' ? DOUBLE : size == 'L' || size == 'q' ? LONG_DOUBLE : UNKNOWN;
    if (size == 'l')
        return letter == 'c' ? INT32 : letter == 's' ? WIDE_STRING : UNKNOWN;
    if (size)
        return UNKNOWN;
    if (letter == 'c' || letter == 'C')
        return INT32;
    return letter == 's' ? STRING : letter == 'S' ? WIDE_STRING : UNKNOWN;
}

/* The tool narrows a char or a short further. */
static unsigned char reading_of(const struct conversion *conversion)
{
    if (conversion->length == 'h' || conversion->length == 'H')
        return AS_OTHER;
    if (place_in("di", conversion->letter) >= 0)
        return AS_SIGNED;
    return place_in("ouxXbBp", conversion->letter) >= 0 ? AS_UNSIGNED : AS_OTHER;
}

static bool take_arguments(struct parser *parser, const struct conversion *conversion, bool by_position)
{
    struct trace_plan *plan = parser->plan;
    struct amount width = conversion->width, precision = conversion->precision;
    unsigned limit = precision.kind == AMOUNT_NONE ? TRACE_MAX_STRING + 1 : 0;
    int star = -1, index;

    if (width.kind == AMOUNT_STAR && take(parser, width.number, INT32) < 0)
        return false;
    if (precision.kind == AMOUNT_STAR && (star = take(parser, precision.number, INT32)) < 0)
        return false;
    if (precision.kind == AMOUNT_FIXED)
        limit = precision.number;
    if (conversion->letter == 'm') {
        parser->errnos += by_position;
        return !conversion->length && !conversion->position && (by_position || take(parser, 0, ERRNO) >= 0);
    }
    if ((index = take(parser, conversion->position, type_of(conversion))) < 0)
        return false;
    plan->values[index].reading = plan->values[index].reading == UNREAD ? reading_of(conversion) : AS_OTHER;
    if (plan->values[index].type >= STRING) {
        plan->has_strings = true;
        if (star >= 0)
            plan->values[index].stars |= (uint64_t)1 << star;
        if (limit > plan->values[index].limit)
            plan->values[index].limit = (uint16_t)(limit <= TRACE_MAX_STRING ? limit : TRACE_MAX_STRING + 1);
    }
    return true;
}

static bool parse(struct parser *parser, bool by_position)
{
    for (int place; (place = place_in(parser->at, '%')) >= 0;) {
        bool is_percent = parser->at[place + 1] == '%';
        struct conversion conversion;

        parser->at = read_conversion(parser->at + place + 1, &conversion);
        if (!is_percent && !take_arguments(parser, &conversion, by_position))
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
        __builtin_memset(plan->values, 0, plan->room * sizeof *plan->values);
        plan->count = 0;
        parser = (struct parser){.at = format, .plan = plan};
        return parse(&parser, false);
    }
    for (; parser.errnos; parser.errnos--)
        if (take(&parser, plan->count + 1, ERRNO) < 0)
            return false;
    for (uint32_t index = 0; index < plan->count; index++)
        if (plan->values[index].type == UNKNOWN)
            return false;
    return true;
}

uint32_t markpatch_trace_most_values(const char *format)
{
    uint32_t count = 0;

    for (; *format && count < TRACE_MAX_VALUES; format++)
        count += *format == '%' || *format == '*';
    return count;
}
