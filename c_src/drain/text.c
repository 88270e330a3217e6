/* Writes the text of events as glibc's printf would in the C locale, for formats and values that cannot be trusted. */
#define _GNU_SOURCE
#include <locale.h>
#include <stdio.h>

#include "text.h"

enum { LONGEST_FIELD = 2 * WIDEST }; /* of a floating-point number */

/* A conversion's flags, width and precision, with each `*` replaced by its value. */
struct field {
    unsigned flags;
    int width, precision;
};

/* Writes a number's digits backwards from `end`, and returns their start. Zero has no digits. */
static inline char *digits_of(char *end, uint64_t value, char letter)
{
    const char *digits = letter == 'X' ? "0123456789ABCDEF" : "0123456789abcdef";
    unsigned bits = (letter | 0x20) == 'x' || letter == 'p' ? 4 : letter == 'o' ? 3 : (letter | 0x20) == 'b';

    for (; value && bits; value >>= bits)
        *--end = digits[value & ((1u << bits) - 1)];
    for (; value; value /= 10)
        *--end = (char)('0' + value % 10);
    return end;
}

static void put_padded(struct line *line, const struct field *field, const char *text, size_t size, bool has_cut_mark)
{
    long padding = field->width - (long)size - (has_cut_mark ? (long)sizeof CUT_MARK - 1 : 0);

    repeat(line, ' ', field->flags & PART_LEFT ? 0 : padding);
    put(line, text, size);
    put(line, CUT_MARK, has_cut_mark ? sizeof CUT_MARK - 1 : 0);
    repeat(line, ' ', field->flags & PART_LEFT ? padding : 0);
}

static void put_integer(struct line *line, const struct field *field, char letter, uint64_t value)
{
    bool is_signed = letter == 'd' || letter == 'i', is_negative = is_signed && (int64_t)value < 0;
    bool is_alternate = field->flags & PART_ALTERNATE;
    char text[64], *end = text + sizeof text, *start = digits_of(end, is_negative ? -value : value, letter), prefix[3];
    long zeros = (field->precision == NONE ? 1 : field->precision) - (end - start), padding, prefix_size = 0;

    if (is_negative || ((is_signed || letter == 'p') && field->flags & (PART_PLUS | PART_SPACE)))
        prefix[prefix_size++] = is_negative ? '-' : field->flags & PART_PLUS ? '+' : ' ';
    if (letter == 'p' || (is_alternate && value && ((letter | 0x20) == 'x' || (letter | 0x20) == 'b'))) {
        prefix[prefix_size++] = '0';
        prefix[prefix_size++] = letter == 'p' ? 'x' : letter;
    }
    if (zeros <= 0)
        zeros = is_alternate && letter == 'o';
    padding = field->width - prefix_size - zeros - (end - start);
    if (padding > 0 && (field->flags & (PART_ZEROS | PART_LEFT)) == PART_ZEROS && field->precision == NONE)
        zeros += padding, padding = 0;
    repeat(line, ' ', field->flags & PART_LEFT ? 0 : padding);
    put(line, prefix, (size_t)prefix_size);
    repeat(line, '0', zeros);
    put(line, start, (size_t)(end - start));
    repeat(line, ' ', field->flags & PART_LEFT ? padding : 0);
}

static void put_string(struct line *line, const struct field *field, const char *text, uint64_t value)
{
    size_t size = length_of(value), most = field->precision == NONE ? SIZE_MAX : (size_t)field->precision;

    if (value == TRACE_NULL_STRING) {
        put_padded(line, field, "(null)", most < 6 ? 0 : 6, false);
        return;
    }
    while (field->flags & PART_LONG && most && most < size && (text[most] & 0xc0) == 0x80)
        most--; /* a wide character is written whole or not at all */
    put_padded(line, field, text, size < most ? size : most, is_cut(value) && most > size);
}

static void put_character(struct line *line, const struct field *field, uint64_t value)
{
    bool is_valid = value < 0xd800 || (value >= 0xe000 && value < 0x110000);
    uint32_t point = !(field->flags & PART_LONG) ? (unsigned char)value : is_valid ? (uint32_t)value : 0xfffd;
    unsigned extra = field->flags & PART_LONG ? (point >= 0x80) + (point >= 0x800) + (point >= 0x10000) : 0;
    char text[4] = {(char)(extra ? 0xff80 >> extra | point >> 6 * extra : point)};

    for (unsigned index = 1; index <= extra; index++)
        text[index] = (char)(0x80 | (point >> 6 * (extra - index) & 0x3f));
    put_padded(line, field, text, 1 + extra, false);
}

/* Writes an errno: its message for %m, or its name for %#m. */
static void put_error(struct line *line, const struct field *field, const char *const *names, uint64_t code)
{
    const char *name = !(field->flags & PART_ALTERNATE) ? strerror((int)code) : code < ERROR_NAMES ? names[code] : NULL;
    size_t most = field->precision == NONE ? WIDEST : (size_t)field->precision;

    if (name)
        put_padded(line, field, name, strnlen(name, most), false);
    else
        put_integer(line, field, 'd', code);
}

static void put_real_by_printf(struct line *line, const struct field *field, char letter, double value)
{
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0), before = uselocale(plain);
    char format[12] = "%", *at = format + 1, text[LONGEST_FIELD];
    int size;

    for (unsigned bit = 0; bit < 5; bit++)
        if (field->flags >> bit & 1)
            *at++ = "-+ #0"[bit];
    at = stpcpy(at, field->flags & PART_LONG ? "*.*L" : "*.*");
    *at = letter;
    if (field->flags & PART_LONG)
        size = snprintf(text, sizeof text, format, field->width, field->precision, (long double)value);
    else
        size = snprintf(text, sizeof text, format, field->width, field->precision, value);
    put(line, text, size < 0 ? 0 : (size_t)size);
    uselocale(before);
    if (plain)
        freelocale(plain);
}

static void put_real(struct line *line, const struct field *field, char letter, double value)
{
    unsigned precision = field->precision == NONE ? 6 : (unsigned)field->precision;
    bool is_bare = !field->flags && !field->width;

    if (is_bare && letter == 'f' && put_fixed(line, value, precision))
        return;
    if (is_bare && letter == 'g' && put_general(line, value, precision))
        return;
    put_real_by_printf(line, field, letter, value);
}

/* Returns the type letter of an argument, or '?' if the event has no such argument. */
static char code_of(const struct event_type *type, int32_t index)
{
    return (uint32_t)index < type->arguments ? text_at(type, type->codes_at)[index] : '?';
}

static bool is_integer(char code)
{
    return code != '?' && code != 's' && code != 'd';
}

/* Reads a width or a precision from a value. Returns false if that is not an integer. */
static bool take_amount(const struct event_type *type, const struct event *event, int32_t index, int *amount)
{
    char code = code_of(type, index);
    int64_t value;

    if (!is_integer(code))
        return false;
    value = code == 'Q' && event->values[index] > WIDEST ? WIDEST : (int64_t)event->values[index];
    *amount = value > WIDEST ? WIDEST : value < -WIDEST ? -WIDEST : (int)value;
    return true;
}

static uint64_t value_of_label(const struct label *label)
{
    return label->low | (uint64_t)label->high << 32;
}

const struct label *find_label(const struct label *labels, uint32_t count, uint64_t value)
{
    for (uint32_t half; count > 1; count -= half) {
        half = count / 2;
        labels += value_of_label(labels + half) <= value ? half : 0;
    }
    return count && value_of_label(labels) == value ? labels : NULL;
}

/* Writes the name of an enumeration's value. Returns false if it has none. */
static bool put_label(struct line *line, const struct event_type *type, const struct part *part, uint64_t value)
{
    const struct label *label = find_label((const void *)text_at(type, part->labels_at), part->label_count, value);

    if (label)
        put(line, text_at(type, label->text_at), label->text_size);
    return label;
}

/* Writes one conversion. Returns false if a value that it needs is missing, or of another type. */
static __attribute__((noinline)) bool convert(struct line *line, const struct event_type *type,
                                              const struct event *event, const struct part *part,
                                              const char *const *error_names)
{
    struct field field = {part->flags, part->width, part->precision};
    char letter = (char)part->letter, lower = letter | 0x20, code = code_of(type, part->value);
    uint64_t value = code == '?' ? 0 : event->values[part->value];
    double real = code == 'd' ? real_of(value) : 0;

    if ((part->width_value != NONE && !take_amount(type, event, part->width_value, &field.width)) ||
        (part->precision_value != NONE && !take_amount(type, event, part->precision_value, &field.precision)))
        return false;
    if (field.width < 0)
        field.flags |= PART_LEFT, field.width = -field.width;
    if (field.precision < 0)
        field.precision = NONE;
    if (letter == 'n')
        return true;
    if (letter == 's') {
        if (code == 's')
            put_string(line, &field, string_of(type, event, (uint32_t)part->value), value);
        return code == 's';
    }
    if (lower == 'a' || (lower >= 'e' && lower <= 'g')) {
        if (code == 'd' || is_integer(code))
            put_real(line, &field, letter, code == 'd' ? real : code == 'Q' ? (double)value : (double)(int64_t)value);
        return code == 'd' || is_integer(code);
    }
    if (!is_integer(code))
        return false;
    if (part->label_count && put_label(line, type, part, value))
        return true;
    if (letter == 'c')
        put_character(line, &field, value);
    else if (letter == 'm')
        put_error(line, &field, error_names, value);
    else if (letter == 'p' && !value)
        put_padded(line, &field, "(nil)", 5, false);
    else /* a numbered argument may serve conversions of several sizes and signs */
        put_integer(line, &field, letter, narrow(value, part->integer_size, letter == 'd' || letter == 'i'));
    return true;
}

void put_raw_text(struct line *line, const struct event_type *type, const struct event *event,
                  const char *const *error_names)
{
    struct line text = {line->at, space_in(line) < LONGEST ? line->end : line->at + LONGEST};

    for (const struct part *part = type->parts, *end = part + type->part_count; part < end; part++) {
        put(&text, text_at(type, part->text_at), part->text_size);
        if (part->flags & PART_BARE_DECIMAL && part->letter == 'u') {
            put_unsigned(&text, narrow(event->values[part->value], part->integer_size, false));
        } else if (part->flags & PART_BARE_DECIMAL) {
            put_signed(&text, (int64_t)narrow(event->values[part->value], part->integer_size, true));
        } else if (part->letter) {
            struct line rest = text; /* As nothing else has the address of `text`, that can stay in registers. */

            if (!convert(&rest, type, event, part, error_names))
                put_word(&rest, "(?)");
            text.at = rest.at;
        }
    }
    line->at = text.at;
}

/* Writes the texts of events one after another, while `out` has space for the longest that there can be.
 *
 * `ends` gets the offset at which each ends. Returns how many it has written. */
DRAIN_PUBLIC size_t drain_format(const struct event_type *const *types, const struct event **next, size_t count,
                                 const char *const *error_names, char *out, size_t capacity, uint32_t *ends)
{
    struct line line = {out, out + capacity};
    size_t done = 0;

    for (; done < count && space_in(&line) >= LONGEST; *next = next_event(*next)) {
        put_raw_text(&line, types[entry_of(*next)], *next, error_names);
        ends[done++] = (uint32_t)(line.at - out);
    }
    return done;
}
