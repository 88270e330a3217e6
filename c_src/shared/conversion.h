/* Parses one conversion of a printf format, with no library. markpatch/printf.py has the same grammar, and the tests
 * check both against tests/data/conversions.tsv. */
#ifndef MARKPATCH_CONVERSION_H
#define MARKPATCH_CONVERSION_H

enum { FLAG_LEFT = 1, FLAG_PLUS = 2, FLAG_SPACE = 4, FLAG_ALTERNATE = 8, FLAG_ZEROS = 16 };
enum { FLAG_GROUP = 32, FLAG_LOCAL = 64 };
enum { LARGEST_NUMBER = 999999999 }; /* any larger number is read as this */

/* A width or a precision. */
struct amount {
    enum { AMOUNT_NONE, AMOUNT_FIXED, AMOUNT_STAR } kind;
    unsigned number; /* for a star, the N of `*N$`, or 0 */
};

/* One conversion, such as %2$-8.3ld. */
struct conversion {
    unsigned position; /* the N of `%N$`, or 0 */
    unsigned flags;
    struct amount width, precision;
    char length; /* H for hh, q for ll, or 0 */
    char letter; /* 0 if the format ends first */
};

/* Returns the index of a character in a text, or -1. */
static inline int place_in(const char *text, char character)
{
    for (int place = 0; text[place]; place++)
        if (text[place] == character)
            return place;
    return -1;
}

/* Reads decimal digits, and advances *at past them. */
static inline unsigned read_number(const char **at)
{
    unsigned number = 0;

    for (; **at >= '0' && **at <= '9'; ++*at)
        number = number > LARGEST_NUMBER / 10 ? LARGEST_NUMBER : number * 10 + (unsigned)(**at - '0');
    return number;
}

/* Reads an argument number such as `2$`. If there is none, returns 0 and leaves *at unchanged. */
static inline unsigned read_position(const char **at)
{
    const char *end = *at;
    unsigned position = read_number(&end);

    if (!position || *end != '$')
        return 0;
    *at = end + 1;
    return position;
}

/* Reads a width or a precision: digits, `*` or `*N$`. */
static inline struct amount read_amount(const char **at)
{
    if (**at != '*')
        return (struct amount){AMOUNT_FIXED, read_number(at)};
    ++*at;
    return (struct amount){AMOUNT_STAR, read_position(at)};
}

/* Parses the conversion at `at`, which is just after a %. Returns the address after the conversion. */
static inline const char *read_conversion(const char *at, struct conversion *conversion)
{
    int flag;

    conversion->position = read_position(&at);
    for (conversion->flags = 0; (flag = place_in("-+ #0'I", *at)) >= 0; at++)
        conversion->flags |= 1u << flag;
    conversion->width = conversion->precision = (struct amount){AMOUNT_NONE, 0};
    if (place_in("*123456789", *at) >= 0)
        conversion->width = read_amount(&at);
    if (*at == '.') {
        at++;
        conversion->precision = read_amount(&at);
    }
    conversion->length = place_in("hlqLjzZt", *at) >= 0 ? *at++ : 0;
    if ((conversion->length == 'h' || conversion->length == 'l') && *at == conversion->length)
        conversion->length = *at++ == 'h' ? 'H' : 'q';
    conversion->letter = *at;
    return *at ? at + 1 : at;
}

/* Returns how many bytes of its argument an integer conversion prints. */
static inline unsigned integer_size(const struct conversion *conversion)
{
    char length = conversion->length;

    if (conversion->letter == 'p' || place_in("lzZt", length) >= 0)
        return sizeof(long);
    return length == 'H' ? 1 : length == 'h' ? 2 : length ? 8 : 4;
}

#endif
