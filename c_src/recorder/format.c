/* Reads a compiled marker's printf format for the types of its fields. markpatch/probes/markers.py has the same rules.
 *
 * This is the only place in a process that takes types from a format. A patched probe brings its types in its site.
 */
#include "../shared/conversion.h"
#include "recorder.h"

#define TYPE(kind, size) ((struct field_type){kind, (unsigned char)(size)})
#define INT_TYPE TYPE(TYPE_SIGNED, sizeof(int))
#define ERRNO_TYPE TYPE(TYPE_ERRNO, sizeof(int))

struct parser {
    const char *at;
    struct trace_field *fields;
    unsigned count, capacity;
    unsigned errnos; /* how many %m have been put off until the end */
    bool numbered, unnumbered;
};

/* Whether two conversions can show one argument. Integers can if both are passed as an int, or neither is. */
static bool agree(struct field_type first, struct field_type second)
{
    if (type_is_integer(first) && type_is_integer(second))
        return (first.size > sizeof(int)) == (second.size > sizeof(int));
    return first.kind == second.kind;
}

/* Gives a type to the argument at a position, counted from 1, or with 0 to the next. Returns its index, or -1. */
static int take(struct parser *parser, unsigned position, struct field_type type)
{
    unsigned index = position ? position - 1 : parser->count;
    struct field_type *earlier;

    *(position ? &parser->numbered : &parser->unnumbered) = true;
    if (type.kind == TYPE_UNKNOWN || index >= parser->capacity || (parser->numbered && parser->unnumbered))
        return -1;
    earlier = &parser->fields[index].type;
    if (earlier->kind != TYPE_UNKNOWN && !agree(*earlier, type))
        return -1;
    if (type.size > earlier->size) /* of two integers, the wider one decides */
        *earlier = type;
    if (index >= parser->count)
        parser->count = index + 1;
    return (int)index;
}

/* Returns the type of the value that a conversion shows, or TYPE_UNKNOWN. */
static struct field_type type_of(const struct conversion *conversion)
{
    char length = conversion->length, letter = conversion->letter;

    if (place_in("di", letter) >= 0)
        return TYPE(TYPE_SIGNED, integer_size(conversion));
    if (place_in("ouxXbB", letter) >= 0)
        return TYPE(TYPE_UNSIGNED, integer_size(conversion));
    if (place_in("aAeEfFgG", letter) >= 0 && (!length || length == 'l'))
        return TYPE(TYPE_DOUBLE, sizeof(double));
    if (place_in("aAeEfFgG", letter) >= 0 && (length == 'L' || length == 'q'))
        return TYPE(TYPE_LONG_DOUBLE, sizeof(double));
    if ((letter == 'c' && length == 'l') || (letter == 'C' && !length))
        return TYPE(TYPE_UNSIGNED, sizeof(int));
    if ((letter == 's' && length == 'l') || (letter == 'S' && !length))
        return TYPE(TYPE_WIDE_STRING, sizeof(void *));
    if (letter == 'c' && !length)
        return INT_TYPE;
    if (letter == 's' && !length)
        return TYPE(TYPE_STRING, sizeof(void *));
    if (letter == 'p' && !length)
        return TYPE(TYPE_POINTER, sizeof(void *));
    return TYPE(TYPE_UNKNOWN, 0);
}

/* Takes the arguments of one conversion: its stars, and then its value. */
static bool take_arguments(struct parser *parser, const struct conversion *conversion, bool puts_errno_off)
{
    struct amount width = conversion->width, precision = conversion->precision;
    unsigned limit = precision.kind == AMOUNT_NONE ? TRACE_NO_LIMIT : 0;
    struct trace_field *field;
    int star = -1, index;

    if (width.kind == AMOUNT_STAR && take(parser, width.number, INT_TYPE) < 0)
        return false;
    if (precision.kind == AMOUNT_STAR && (star = take(parser, precision.number, INT_TYPE)) < 0)
        return false;
    if (precision.kind == AMOUNT_FIXED)
        limit = precision.number;
    if (conversion->letter == 'm') {
        parser->errnos += puts_errno_off;
        return !conversion->length && !conversion->position && (puts_errno_off || take(parser, 0, ERRNO_TYPE) >= 0);
    }
    if ((index = take(parser, conversion->position, type_of(conversion))) < 0)
        return false;
    field = &parser->fields[index];
    if (type_is_string(field->type) && star >= 0)
        field->limiters |= (uint64_t)1 << star;
    if (type_is_string(field->type) && limit > field->limit)
        field->limit = trace_string_limit(limit);
    return true;
}

/* Makes one pass over the format. With `puts_errno_off`, each %m is only counted, and gets no field yet. */
static bool parse(struct parser *parser, bool puts_errno_off)
{
    for (int place; (place = place_in(parser->at, '%')) >= 0;) {
        bool is_percent = parser->at[place + 1] == '%';
        struct conversion conversion;

        parser->at = read_conversion(parser->at + place + 1, &conversion);
        if (!is_percent && !take_arguments(parser, &conversion, puts_errno_off))
            return false;
    }
    return true;
}

/* Among numbered arguments, the value of each %m comes after them all. Only the first pass shows whether the format
 * numbers its arguments, so one that does not is read again. */
int markpatch_trace_read_format(const char *format, struct trace_field *fields, unsigned capacity)
{
    struct parser parser = {.at = format, .fields = fields, .capacity = capacity};

    if (!parse(&parser, true))
        return -1;
    if (!parser.numbered) {
        __builtin_memset(fields, 0, capacity * sizeof *fields);
        parser = (struct parser){.at = format, .fields = fields, .capacity = capacity};
        return parse(&parser, false) ? (int)parser.count : -1;
    }
    for (; parser.errnos; parser.errnos--)
        if (take(&parser, parser.count + 1, ERRNO_TYPE) < 0)
            return -1;
    for (unsigned index = 0; index < parser.count; index++)
        if (fields[index].type.kind == TYPE_UNKNOWN)
            return -1;
    return (int)parser.count;
}

unsigned markpatch_trace_most_fields(const char *format)
{
    unsigned count = 0;

    for (; *format && count < TRACE_MAX_VALUES; format++)
        count += *format == '%' || *format == '*';
    return count;
}
