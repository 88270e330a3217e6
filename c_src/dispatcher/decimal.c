/* Converts doubles to decimal exactly, with integer arithmetic alone and little stack.
 *
 * The limbs hold the whole part in base 10^9, lowest first, and from `fraction_start` on the
 * fraction in base 2^32, lowest first. A double with a long whole part has no fraction.
 */
#include "dispatcher.h"

#define BILLION 1000000000u
#define LIMBS ((int)(sizeof ((struct decimal *)0)->limbs / sizeof(unsigned)))

/* Sets the whole part to `carry` times two to the power of `doublings`. */
static void load_whole(struct decimal *decimal, u64 carry, int doublings)
{
    unsigned *limbs = decimal->limbs;
    int used = 0;

    for (;;) {
        int step = doublings < 29 ? doublings : 29;

        while (carry)
            limbs[used++] = divide(&carry, BILLION);
        if (!step)
            break;
        for (int index = 0; index < used; index++) {
            carry += (u64)limbs[index] << step;
            limbs[index] = divide(&carry, BILLION);
        }
        doublings -= step;
    }
    decimal->whole_digits = used ? 9 * (used - 1) : 0;
    for (unsigned top = used ? limbs[used - 1] : 0; top; top /= 10)
        decimal->whole_digits++;
}

/* Sets the fraction to the mantissa's lowest `bits` bits, divided by two to the power of `bits`. */
static void load_fraction(struct decimal *decimal, u64 mantissa, int bits)
{
    u64 rest = bits < 64 ? mantissa & (((u64)1 << bits) - 1) : mantissa;
    int shift = -bits & 31;

    decimal->fraction_start = LIMBS - (bits + 31) / 32;
    for (int index = decimal->fraction_start; index < LIMBS; index++) {
        decimal->limbs[index] = (unsigned)rest << shift;
        rest >>= 32 - shift;
        shift = 0;
    }
}

/* Splits the double into its whole part and its fraction. */
static void load(struct decimal *decimal)
{
    int biased = decimal->bits >> 52 & 0x7ff, exponent = (biased ? biased : 1) - 1075;
    u64 mantissa = (decimal->bits & (((u64)1 << 52) - 1)) | (u64)(biased != 0) << 52;
    int fraction_bits = exponent < 0 ? -exponent : 0;

    load_whole(decimal, fraction_bits < 64 ? mantissa >> fraction_bits : 0, exponent > 0 ? exponent : 0);
    load_fraction(decimal, mantissa, fraction_bits);
}

/* Takes the next digit, unrounded: from the whole part while that lasts, and then from the fraction. */
static unsigned exact_digit(struct decimal *decimal)
{
    u64 carry = 0;

    if (decimal->whole_digits) {
        unsigned limb = decimal->limbs[--decimal->whole_digits / 9];

        for (int place = decimal->whole_digits % 9; place; place--)
            limb /= 10;
        return limb % 10;
    }
    for (int index = decimal->fraction_start; index < LIMBS; index++, carry >>= 32)
        decimal->limbs[index] = (unsigned)(carry += (u64)decimal->limbs[index] * 10);
    return (unsigned)carry;
}

/* Whether any digit that is left is not zero. This uses up the whole part. */
static int has_more(struct decimal *decimal)
{
    while (decimal->whole_digits)
        if (exact_digit(decimal))
            return 1;
    for (int index = decimal->fraction_start; index < LIMBS; index++)
        if (decimal->limbs[index])
            return 1;
    return 0;
}

/* Gives the first significant digit of a number that is not zero, and where the point is. */
static unsigned first_digit(struct decimal *decimal, int *point)
{
    unsigned digit;

    load(decimal);
    for (*point = decimal->whole_digits; !(digit = exact_digit(decimal));)
        --*point;
    return digit;
}

/* Rounding is to the nearest, and a tie goes to the even digit. */
void markpatch_decimal(struct decimal *decimal, u64 bits, long digits, int significant)
{
    int last_nonzero = 0, last_below_nine = 0;
    unsigned digit, previous = 0;

    decimal->bits = bits;
    decimal->count = decimal->rounded_up = decimal->taken = 0;
    decimal->point = 1;
    if (!(bits << 1))
        return;
    digit = first_digit(decimal, &decimal->point);
    if (!significant && (digits += decimal->point) < 0)
        return;
    for (int place = 1; place <= digits; place++, previous = digit, digit = exact_digit(decimal)) {
        last_nonzero = digit ? place : last_nonzero;
        last_below_nine = digit < 9 ? place : last_below_nine;
    }
    decimal->rounded_up = digit > 5 || (digit == 5 && (previous & 1 || has_more(decimal)));
    decimal->count = decimal->rounded_up ? last_below_nine : last_nonzero;
    if (decimal->rounded_up && !decimal->count) { /* all were nines, so it is now a power of ten */
        decimal->bits = 0;
        decimal->count = 1;
        decimal->point++;
    }
}

char markpatch_next_digit(struct decimal *decimal)
{
    unsigned digit = 0;
    int point;

    if (decimal->taken == decimal->count)
        return '0';
    if (decimal->bits)
        digit = decimal->taken ? exact_digit(decimal) : first_digit(decimal, &point);
    decimal->taken++;
    return (char)('0' + digit + (decimal->rounded_up && decimal->taken == decimal->count));
}
