/* The built-in probe, which prints a hit as one line on standard error. The tool has checked the format
 * against the operands. */
#include "dispatcher.h"
#include "print.h"
#include "../shared/conversion.h"

#define MARK__SYSTEM(...) SYSTEM__CALL(__VA_ARGS__, 0)
#include <markpatch/escape.h>
#include <markpatch/stderr.h>

enum { WIDEST = 1 << 16 };
enum { LONG_LINE = 4096 }; /* PIPE_BUF: the most that a pipe takes in one atomic write */

const char markpatch_null_text[] = "(null)", markpatch_bad_text[] = "(bad pointer)";

/* A line starts on the stack, and moves to a mapping if it outgrows that. */
struct line {
    char *buffer;
    int used, capacity;
    long total; /* how many bytes have been put so far */
    int is_dry; /* bytes are only counted */
    unsigned file_type; /* of standard error; 0 once the line is given up */
    bool has_begun;     /* a piece of it has been written */
    unsigned char held_count;
    char held[MARKPATCH_LONGEST_CHARACTER]; /* bytes that are not yet escaped */
    char small[256];
};

/* A printf conversion, with the values of any `*` width and precision filled in. */
struct style {
    int left, zeros, alternate;
    char sign, letter;
    long width, precision; /* a negative precision is none */
    unsigned size;
};

_Static_assert(sizeof(unsigned) + sizeof(struct markpatch_stderr) <= DISPATCHER_STATE_SIZE, "the state fits");

/* What is known of standard error is kept after the word that says how vector registers are saved. */
static struct markpatch_stderr *stderr_state(void)
{
    return (struct markpatch_stderr *)(MARKPATCH_FOLLOW(unsigned *, markpatch_file.state_cache) + 1);
}

void markpatch_note_stderr(void)
{
    markpatch_remember_stderr(stderr_state());
}

static __attribute__((noinline)) int write_all(struct markpatch_stderr *state, unsigned file_type, const char *text,
                                               size_t size, int has_begun)
{
    return markpatch_write_all(state, file_type, text, size, has_begun);
}

/* Returns the type of standard error's file, or 0 if no line is to be written now. */
static __attribute__((noinline)) unsigned begin_line(void)
{
    unsigned file_type = markpatch_stderr_type(stderr_state());

    return file_type && markpatch_report_drops(stderr_state(), file_type, write_all) ? file_type : 0;
}

static void flush(struct line *line)
{
    if (line->file_type &&
        !write_all(stderr_state(), line->file_type, line->buffer, (size_t)line->used, line->has_begun))
        line->file_type = 0;
    line->has_begun = true;
    line->used = 0;
}

/* Moves a full line to a larger mapping. If there is none to be had, the line is written in pieces. */
static void grow_or_flush(struct line *line)
{
    long mapping = -1;

    if (line->buffer == line->small)
        mapping = SYSTEM_CALL(MMAP, 0, LONG_LINE, SYSTEM_READ_WRITE, SYSTEM_PRIVATE_ANONYMOUS, -1);
    if (system_failed(mapping)) {
        flush(line);
        return;
    }
    line->buffer = __builtin_memcpy((char *)mapping, line->small, (size_t)line->used);
    line->capacity = LONG_LINE;
}

static void append(struct line *line, char byte)
{
    if (line->used == line->capacity)
        grow_or_flush(line);
    line->buffer[line->used++] = byte;
}

/* Escapes the first character of those that are held, and moves it to the line. */
static void release_character(struct line *line)
{
    struct markpatch_shown shown;

    markpatch_escape(line->held, line->held_count, &shown);
    for (unsigned at = 0; at < shown.mark__size; at++)
        append(line, shown.mark__bytes[at]);
    line->held_count -= shown.mark__taken;
    for (unsigned at = shown.mark__taken; at < sizeof line->held; at++)
        line->held[at - shown.mark__taken] = line->held[at];
}

/* Puts a character into the line `count` times. All output passes through here, to be counted and escaped. */
static void repeat(struct line *line, char character, long count)
{
    for (; count > 0; count--, line->total++) {
        if (line->is_dry)
            continue;
        line->held[line->held_count++] = character;
        if (line->held_count == sizeof line->held)
            release_character(line);
    }
}

/* Puts at most `most` bytes of a string, or all of it if `most` is negative. */
static void put(struct line *line, const char *text, long most)
{
    for (; most && *text; most--)
        repeat(line, *text++, 1);
}

static void put_digits(struct line *line, u64 value, unsigned base, int upper, long least)
{
    char text[24], *start = text + sizeof text;

    while (value)
        *--start = (upper ? "0123456789ABCDEF" : "0123456789abcdef")[divide(&value, base)];
    repeat(line, '0', least - (text + sizeof text - start));
    put(line, start, text + sizeof text - start);
}

static void put_integer(struct line *line, const struct style *how, u64 value, long zeros)
{
    char letter = how->letter;
    int is_signed = letter == 'd' || letter == 'i';
    unsigned base = letter == 'o' ? 8 : is_signed || letter == 'u' ? 10 : 16;
    long least = how->precision < 0 ? 1 : how->precision, digits = 0;

    value = narrowed(value, how->size, is_signed);
    if (is_signed && (int64_t)value < 0) {
        repeat(line, '-', 1);
        value = -value;
    } else if (is_signed || letter == 'p') {
        repeat(line, how->sign, how->sign != 0);
    }
    if (base == 16 && value && (how->alternate || letter == 'p'))
        put(line, letter == 'X' ? "0X" : "0x", 2);
    for (u64 rest = value; rest; divide(&rest, base))
        digits++;
    if (base == 8 && how->alternate && least <= digits)
        least = digits + 1;
    repeat(line, '0', zeros);
    put_digits(line, value, base, letter == 'X', least);
}

/* Puts digits from..to of a number, counted from its first significant one. They must be asked for in order. */
static void put_places(struct line *line, struct decimal *decimal, long from, long to)
{
    for (; from < to; from++)
        repeat(line, from >= 0 ? markpatch_next_digit(decimal) : '0', 1);
}

static __attribute__((noinline)) void put_finite(struct line *line, const struct style *how, u64 bits)
{
    struct decimal decimal;
    char style = how->letter | 0x20;
    long places = how->precision < 0 ? 6 : how->precision, whole;

    places += style == 'g' && !places;
    markpatch_decimal(&decimal, bits, places + (style == 'e'), style != 'f');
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

static void put_value(struct line *line, const struct style *how, u64 value, long zeros)
{
    if (is_float(how->letter)) {
        repeat(line, value >> 63 ? '-' : how->sign, value >> 63 || how->sign);
        repeat(line, '0', zeros);
        if (is_finite(value))
            put_finite(line, how, value);
        else
            put(line, how->letter & 0x20 ? (value << 12 ? "nan" : "inf") : value << 12 ? "NAN" : "INF", -1);
    } else if (how->letter == 's') {
        const char *text = (const char *)(uintptr_t)value;

        put(line, text, text == markpatch_null_text || text == markpatch_bad_text ? -1 : how->precision);
    } else if (how->letter == 'c') {
        repeat(line, (char)value, 1);
    } else if (how->letter == 'p' && !value) {
        put(line, "(nil)", -1);
    } else {
        put_integer(line, how, value, zeros);
    }
}

/* Puts a value, padded to its width. A dry run measures the value first. */
static void put_padded(struct line *line, const struct style *how, u64 value)
{
    int is_number = how->letter != 's' && how->letter != 'c' && (how->letter != 'p' || value);
    int zeros = how->zeros && !how->left &&
                (is_float(how->letter) ? is_finite(value) : is_number && how->precision < 0);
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

/* Where the printer is in its format, and in the values. */
struct reader {
    const char *at;
    const u64 *values;
    unsigned next;  /* the index of the next value that has no number */
    unsigned taken; /* a bit for each value of this conversion */
};

/* Returns the value that a conversion numbers, as in %2$d, or the next one if `position` is 0. */
static u64 take(struct reader *reader, unsigned position)
{
    unsigned index = position ? position - 1 : reader->next++;

    reader->taken |= 1u << index;
    return reader->values[index];
}

static long amount_of(struct reader *reader, struct amount amount)
{
    return amount.kind == AMOUNT_STAR ? (int)take(reader, amount.number) : (long)amount.number;
}

/* Reads what follows a %, and returns the value to print. */
static __attribute__((noinline)) u64 read_style(struct reader *reader, struct style *how)
{
    struct conversion conversion;
    long width;

    reader->at = read_conversion(reader->at, &conversion);
    reader->taken = 0;
    width = amount_of(reader, conversion.width);
    how->precision = conversion.precision.kind == AMOUNT_NONE ? -1 : amount_of(reader, conversion.precision);
    if (how->precision > WIDEST && conversion.letter != 's')
        how->precision = WIDEST;
    how->width = width < -WIDEST || width > WIDEST ? WIDEST : width < 0 ? -width : width;
    how->left = width < 0 || conversion.flags & FLAG_LEFT;
    how->zeros = conversion.flags & FLAG_ZEROS;
    how->alternate = conversion.flags & FLAG_ALTERNATE;
    how->sign = conversion.flags & FLAG_PLUS ? '+' : conversion.flags & FLAG_SPACE ? ' ' : 0;
    how->letter = conversion.letter;
    how->size = integer_size(&conversion);
    return take(reader, conversion.position);
}

static void start_line(struct line *line, unsigned file_type)
{
    line->buffer = line->small;
    line->capacity = sizeof line->small;
    line->total = line->used = line->is_dry = line->held_count = 0;
    line->file_type = file_type;
    line->has_begun = false;
}

static void finish_line(struct line *line)
{
    while (line->held_count)
        release_character(line);
    append(line, '\n');
    flush(line);
    if (line->buffer != line->small)
        SYSTEM_CALL(MUNMAP, line->buffer, LONG_LINE);
}

static __attribute__((noinline)) void print_line(unsigned file_type, const char *name, const char *format,
                                                 const u64 *values, unsigned unreadable)
{
    struct reader reader = {format, values, 0, 0};
    struct line line;
    struct style how;

    start_line(&line, file_type);
    put(&line, name, -1);
    put(&line, ": ", -1);
    while (*reader.at) {
        u64 value;

        if (*reader.at != '%' || *++reader.at == '%') {
            repeat(&line, *reader.at++, 1);
            continue;
        }
        value = read_style(&reader, &how);
        if (unreadable & reader.taken)
            put(&line, "(unreadable)", -1);
        else
            put_padded(&line, &how, value);
    }
    finish_line(&line);
}

/* Prints a hit. Each bit of `unreadable` stands for a value that could not be read. */
void markpatch_print(const char *name, const char *format, const u64 *values, unsigned unreadable)
{
    unsigned file_type = begin_line();

    if (file_type)
        print_line(file_type, name, format, values, unreadable);
}

/* Runs before an earlier release's built-in probe calls syscall(SYS_write, 2, line, size). This prints the line, and
 * spoils the descriptor. The call then fails, and that probe gives up and restores errno. */
void markpatch_guard_print(struct hit *hit)
{
    const char *text = (const char *)*argument(hit, 2);
    size_t size = *argument(hit, 3);
    unsigned file_type;
    struct line line;

    if (*argument(hit, 0) != MARK__WRITE || *argument(hit, 1) != 2)
        return;
    *argument(hit, 1) = (uintptr_t)-1;
    if (!(file_type = begin_line()))
        return;
    start_line(&line, file_type);
    for (size_t at = 0; at + 1 < size; at++) /* the last byte is the newline */
        repeat(&line, text[at], 1);
    finish_line(&line);
}
