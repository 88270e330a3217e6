/* The built-in probe. The tool has checked the format against the operands. */
#include "usdt.h"

#ifdef __x86_64__
enum { WRITE = 1 };
#else
enum { WRITE = 64 };
#endif
enum { INTERRUPTED = -4, WIDEST = 1 << 16 };

struct line {
    long used;  /* of the buffer */
    long total; /* ever put */
    int is_dry; /* only counting */
    char buffer[4096]; /* what a pipe takes whole */
};

struct conversion {
    int left, zeros, alternate;
    char sign, letter;
    long width, precision; /* a negative precision is none */
    unsigned bits;
};

static void flush(struct line *line)
{
    for (long sent = 0, count; sent < line->used; sent += count > 0 ? count : 0)
        if ((count = markpatch_system_call(WRITE, 2, (long)(line->buffer + sent), line->used - sent, 0)) <= 0 &&
            count != INTERRUPTED)
            break;
    line->used = 0;
}

static void repeat(struct line *line, char character, long count)
{
    for (; count > 0; count--, line->total++) {
        if (line->is_dry)
            continue;
        if (line->used == sizeof line->buffer)
            flush(line);
        line->buffer[line->used++] = character;
    }
}

static void put(struct line *line, const char *text, long most)
{
    for (; most && *text; most--)
        repeat(line, *text++, 1);
}

static void put_digits(struct line *line, u64 value, unsigned base, int upper, long least)
{
    char text[24], *start = text + sizeof text;

    for (; value; value /= base)
        *--start = (upper ? "0123456789ABCDEF" : "0123456789abcdef")[value % base];
    repeat(line, '0', least - (text + sizeof text - start));
    put(line, start, text + sizeof text - start);
}

static void put_integer(struct line *line, const struct conversion *how, u64 value, long zeros)
{
    char letter = how->letter;
    int is_signed = letter == 'd' || letter == 'i';
    unsigned spare = 64 - how->bits, base = letter == 'o' ? 8 : is_signed || letter == 'u' ? 10 : 16;
    long least = how->precision < 0 ? 1 : how->precision, digits = 0;

    value = is_signed ? (u64)((long)(value << spare) >> spare) : value << spare >> spare;
    if (is_signed && (long)value < 0) {
        repeat(line, '-', 1);
        value = -value;
    } else if (is_signed || letter == 'p') {
        repeat(line, how->sign, how->sign != 0);
    }
    if (base == 16 && value && (how->alternate || letter == 'p'))
        put(line, letter == 'X' ? "0X" : "0x", 2);
    for (u64 rest = value; rest; rest /= base)
        digits++;
    if (base == 8 && how->alternate && least <= digits)
        least = digits + 1;
    repeat(line, '0', zeros);
    put_digits(line, value, base, letter == 'X', least);
}

/* Digits from..to of a number, counted from its first significant one. */
static void put_places(struct line *line, const struct decimal *decimal, long from, long to)
{
    for (; from < to; from++)
        repeat(line, from >= 0 && from < decimal->count ? decimal->text[from] : '0', 1);
}

static void put_finite(struct line *line, const struct conversion *how, u64 bits)
{
    struct decimal decimal;
    char style = how->letter | 0x20;
    long places = how->precision < 0 ? 6 : how->precision, whole;

    markpatch_decimal(&decimal, bits);
    places += style == 'g' && !places;
    markpatch_round(&decimal, style == 'f' ? decimal.point + places : places + (style == 'e'));
    if (style == 'g') {
        style = decimal.point <= -4 || decimal.point > places ? 'e' : 'f';
        places = (how->alternate ? places : decimal.count) - (style == 'e' ? 1 : decimal.point);
    }
    whole = style == 'e' ? 1 : decimal.point;
    put_places(line, &decimal, whole > 0 ? 0 : -1, whole > 0 ? whole : 0);
    repeat(line, '.', places > 0 || how->alternate);
    put_places(line, &decimal, whole, whole + places);
    if (style == 'e') {
        repeat(line, how->letter & 0x20 ? 'e' : 'E', 1);
        repeat(line, decimal.point > 0 ? '+' : '-', 1);
        put_digits(line, (u64)(decimal.point > 0 ? decimal.point - 1 : 1 - decimal.point), 10, 0, 2);
    }
}

static int is_finite(u64 bits)
{
    return (bits >> 52 & 0x7ff) != 0x7ff;
}

static int is_float(char letter)
{
    return (letter | 0x20) >= 'e' && (letter | 0x20) <= 'g';
}

static void put_value(struct line *line, const struct conversion *how, u64 value, long zeros)
{
    if (is_float(how->letter)) {
        repeat(line, value >> 63 ? '-' : how->sign, value >> 63 || how->sign);
        repeat(line, '0', zeros);
        if (is_finite(value))
            put_finite(line, how, value);
        else
            put(line, how->letter & 0x20 ? (value << 12 ? "nan" : "inf") : value << 12 ? "NAN" : "INF", -1);
    } else if (how->letter == 's') {
        put(line, (const char *)value, how->precision);
    } else if (how->letter == 'c') {
        repeat(line, (char)value, 1);
    } else if (how->letter == 'p' && !value) {
        put(line, "(nil)", -1);
    } else {
        put_integer(line, how, value, zeros);
    }
}

static void put_padded(struct line *line, const struct conversion *how, u64 value)
{
    int is_number = how->letter != 's' && how->letter != 'c' && (how->letter != 'p' || value);
    int zeros = how->zeros && !how->left && (is_float(how->letter) ? is_finite(value) : is_number && how->precision < 0);
    long padding = how->width + line->total;

    line->is_dry = 1;
    if (how->width)
        put_value(line, how, value, 0);
    line->is_dry = 0;
    padding -= line->total;
    repeat(line, ' ', zeros || how->left ? 0 : padding);
    put_value(line, how, value, zeros ? padding : 0);
    repeat(line, ' ', how->left ? padding : 0);
}

static long read_amount(const char **format, const u64 *values, unsigned *next)
{
    long amount = 0;

    if (**format == '*') {
        amount = (int)values[(*next)++];
        ++*format;
    }
    while (**format >= '0' && **format <= '9' && amount < WIDEST)
        amount = amount * 10 + *(*format)++ - '0';
    return amount > WIDEST ? WIDEST : amount < -WIDEST ? -WIDEST : amount;
}

static const char *read_conversion(const char *format, struct conversion *how, const u64 *values, unsigned *next)
{
    *how = (struct conversion){.precision = -1, .bits = 32};
    for (;; format++) {
        if (*format == '+' || *format == ' ')
            how->sign = how->sign == '+' ? '+' : *format;
        else if (*format == '-' || *format == '0' || *format == '#')
            *(*format == '-' ? &how->left : *format == '0' ? &how->zeros : &how->alternate) = 1;
        else
            break;
    }
    if ((how->width = read_amount(&format, values, next)) < 0) {
        how->width = -how->width;
        how->left = 1;
    }
    if (*format == '.') {
        format++;
        how->precision = read_amount(&format, values, next);
    }
    for (; *format == 'h' || *format == 'l' || *format == 'j' || *format == 'z' || *format == 't'; format++)
        how->bits = *format == 'h' ? how->bits / 2 : 64;
    how->letter = *format;
    how->bits = *format == 'p' ? 64 : how->bits;
    return format;
}

/* Each bit of `unreadable` stands for a value that could not be read. */
void markpatch_print(const char *name, const char *format, const u64 *values, unsigned unreadable)
{
    struct line line;
    struct conversion how;

    line.used = line.total = line.is_dry = 0;
    put(&line, name, -1);
    put(&line, ": ", -1);
    for (unsigned next = 0; *format; format++) {
        unsigned first = next;

        if (*format != '%' || *++format == '%') {
            repeat(&line, *format, 1);
            continue;
        }
        format = read_conversion(format, &how, values, &next);
        if (unreadable >> first & ((2u << (next - first)) - 1))
            put(&line, "(unreadable)", -1);
        else
            put_padded(&line, &how, values[next]);
        next++;
    }
    repeat(&line, '\n', 1);
    flush(&line);
}
