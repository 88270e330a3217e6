/* Writes doubles in decimal, exactly, and several times faster than printf can. */
#include "text.h"

/* An unsigned number of 128 bits. Compilers for 32-bit machines have no such type. */
struct wide {
    uint64_t high, low;
};

static struct wide product_of(uint64_t one, uint64_t other)
{
    uint64_t one_low = (uint32_t)one, one_high = one >> 32, other_low = (uint32_t)other, other_high = other >> 32;
    uint64_t first = one_high * other_low + (one_low * other_low >> 32);
    uint64_t second = one_low * other_high + (uint32_t)first;

    return (struct wide){one_high * other_high + (first >> 32) + (second >> 32), one * other};
}

/* A number without its sign, rounded to some digits after the point. */
struct fixed {
    uint64_t whole, decimals;
    unsigned precision; /* how many digits `decimals` stands for */
};

/* Rounds a number, and a tie to even. Returns false unless its whole part and its fraction each fit in 64 bits. */
static bool round_to(double value, unsigned precision, struct fixed *rounded)
{
    struct binary number = value == 0 ? (struct binary){0, -1} : binary_of(value);
    uint64_t whole, half = (uint64_t)1 << 63;
    struct wide decimals; /* `high` has the digits after the point, and `low` the fraction that is rounded away */

    if (!__builtin_isfinite(value) || number.exponent >= 0 || number.exponent <= -64 || precision >= MOST_DIGITS)
        return false;
    whole = number.significand >> -number.exponent;
    decimals = product_of(number.significand << (64 + number.exponent), ten_to_the(precision));
    if (decimals.low > half || (decimals.low == half && (precision ? decimals.high : whole) % 2))
        decimals.high++;
    if (decimals.high == ten_to_the(precision))
        *rounded = (struct fixed){whole + 1, 0, precision};
    else
        *rounded = (struct fixed){whole, decimals.high, precision};
    return true;
}

static void put_rounded(struct line *line, bool is_negative, struct fixed number)
{
    put(line, "-", is_negative);
    put_unsigned(line, number.whole);
    put(line, ".", number.precision > 0);
    put_digits(line, number.decimals, number.precision);
}

bool put_fixed(struct line *line, double value, unsigned precision)
{
    struct fixed number;

    if (!round_to(value, precision, &number))
        return false;
    put_rounded(line, __builtin_signbit(value), number);
    return true;
}

bool put_general(struct line *line, double value, unsigned precision)
{
    double size = __builtin_fabs(value);
    struct fixed number;
    int decimals;

    if (!(size == 0 || (size > 0.001 && size < 1e15)) || !precision)
        return false;
    /* The precision counts from the first digit that is not a zero. */
    decimals = (int)precision + (size >= 1 ? -(int)digit_count((uint64_t)size) : (size < 0.1) + (size < 0.01));
    if (decimals < 0 || !round_to(value, (unsigned)decimals, &number) || digit_count(number.whole) > precision)
        return false;
    for (; number.precision && number.decimals % 10 == 0; number.precision--)
        number.decimals /= 10;
    put_rounded(line, __builtin_signbit(value), number);
    return true;
}

/* The rest is Raffaello Giulietti's method, which he calls Schubfach. It scales a double and the two ends of the range
 * that rounds to it by a power of ten, chosen so that the range holds one to ten whole numbers, and picks one. */

enum { LOWEST_POWER = -292, HIGHEST_POWER = 324 }; /* of ten, that any double needs */
enum { LIMBS = 32 };                               /* of 32 bits, in a number that can hold 5^324 with bits to spare */

/* Returns the highest 128 bits of a long number, rounded up if `is_inexact` or if any lower bit is set. */
static struct wide leading_bits(const uint32_t limbs[LIMBS], bool is_inexact)
{
    uint32_t top[4];
    int highest = LIMBS - 1, shift;
    struct wide bits;

    while (!limbs[highest])
        highest--;
    shift = __builtin_clz(limbs[highest]);
    for (int index = 0; index < 4; index++)
        top[index] = (uint32_t)(((uint64_t)limbs[highest - index] << 32 | limbs[highest - index - 1]) >> (32 - shift));
    for (int index = highest - 4; index >= 0; index--)
        is_inexact |= (index == highest - 4 ? limbs[index] << shift : limbs[index]) != 0;
    bits = (struct wide){(uint64_t)top[0] << 32 | top[1], ((uint64_t)top[2] << 32 | top[3]) + is_inexact};
    bits.high += is_inexact && !bits.low;
    return bits;
}

/* Fills in the leading bits of each power of ten. They are those of the same power of five. */
static void compute_powers(struct wide *powers)
{
    uint32_t growing[LIMBS] = {[4] = 1}, shrinking[LIMBS] = {[LIMBS - 1] = 1};

    for (int exponent = 0; exponent <= HIGHEST_POWER; exponent++) {
        uint64_t carry = 0;

        powers[exponent - LOWEST_POWER] = leading_bits(growing, false);
        for (int index = 0; index < LIMBS; index++, carry >>= 32)
            growing[index] = (uint32_t)(carry += (uint64_t)growing[index] * 5);
    }
    for (int exponent = -1; exponent >= LOWEST_POWER; exponent--) {
        uint64_t rest = 0;

        for (int index = LIMBS - 1; index >= 0; index--, rest %= 5)
            shrinking[index] = (uint32_t)((rest = rest << 32 | shrinking[index]) / 5);
        powers[exponent - LOWEST_POWER] = leading_bits(shrinking, true);
    }
}

/* Returns the leading bits of a power of ten. Threads that come first together all write the same table. */
static struct wide power_of_ten(int exponent)
{
    static struct wide powers[HIGHEST_POWER - LOWEST_POWER + 1];
    static int is_computed;

    if (!__atomic_load_n(&is_computed, __ATOMIC_ACQUIRE)) {
        compute_powers(powers);
        __atomic_store_n(&is_computed, 1, __ATOMIC_RELEASE);
    }
    return powers[exponent - LOWEST_POWER];
}

/* Returns `value * power / 2^128`, made odd if it is not whole. It then compares with even numbers as the exact one. */
static uint64_t scaled(uint64_t value, struct wide power)
{
    struct wide product = product_of(value, power.high);
    uint64_t fraction = product.low + product_of(value, power.low).high;

    return (product.high + (fraction < product.low)) | (fraction > 1);
}

/* A number is `digits` times ten to the `exponent`. */
struct decimal {
    uint64_t digits;
    int exponent;
};

/* Returns the decimal with the fewest digits that rounds to a positive double; of several, the nearest. */
static struct decimal shortest_decimal(struct binary number)
{
    /* Below a power of two the doubles are twice as dense, so the range that rounds to it is narrower there. */
    bool is_lopsided = number.significand == (uint64_t)1 << FRACTION_BITS && number.exponent > LOWEST_EXPONENT;
    bool excludes_ends = number.significand % 2;
    /* These are the floors of log10 of the range's width, and of log2 of a power of ten, in fixed point. */
    int exponent = (number.exponent * 1262611 - (is_lopsided ? 524031 : 0)) >> 22;
    int shift = number.exponent + (-exponent * 1741647 >> 19) + 1;
    struct wide power = power_of_ten(-exponent);
    /* The next three are in quarters. */
    uint64_t lowest = scaled((4 * number.significand - 2 + is_lopsided) << shift, power) + excludes_ends;
    uint64_t exact = scaled(4 * number.significand << shift, power);
    uint64_t highest = scaled((4 * number.significand + 2) << shift, power) - excludes_ends;
    uint64_t ones = exact / 4, tens = ones / 10;
    bool may_round_down = lowest <= 40 * tens, may_round_up = 40 * (tens + 1) <= highest;

    if (tens && may_round_down != may_round_up)
        return (struct decimal){tens + may_round_up, exponent + 1};
    may_round_down = lowest <= 4 * ones;
    may_round_up = 4 * (ones + 1) <= highest;
    if (may_round_down == may_round_up) /* The nearer one wins, and at a tie the even one. */
        may_round_up = exact % 4 > 2 || (exact % 4 == 2 && ones % 2);
    return (struct decimal){ones + may_round_up, exponent};
}

static struct decimal without_final_zeros(struct decimal number)
{
    for (; number.digits % 10000 == 0; number.digits /= 10000)
        number.exponent += 4;
    for (; number.digits % 10 == 0; number.digits /= 10)
        number.exponent++;
    return number;
}

void put_shortest(struct line *line, double value)
{
    struct decimal number = {0, 0};
    char digits[MOST_DIGITS];
    int count, point; /* how many digits there are, and how many of them go before the point */

    if (!__builtin_isfinite(value)) {
        put_word(line, __builtin_isnan(value) ? "nan" : value < 0 ? "-inf" : "inf");
        return;
    }
    if (__builtin_signbit(value))
        put_byte(line, '-');
    if (binary_of(value).significand)
        number = without_final_zeros(shortest_decimal(binary_of(value)));
    count = (int)digit_count(number.digits);
    point = count + number.exponent;
    put_unsigned(&(struct line){digits, digits + sizeof digits}, number.digits);
    if (point <= -4 || point > 16) {
        unsigned power = (unsigned)(point > 0 ? point - 1 : 1 - point);

        put_byte(line, digits[0]);
        put(line, ".", count > 1);
        put(line, digits + 1, (size_t)count - 1);
        put_word(line, point > 0 ? "e+" : "e-");
        put_digits(line, power, power < 100 ? 2 : 3);
    } else if (point <= 0) {
        put_word(line, "0.");
        repeat(line, '0', -point);
        put(line, digits, (size_t)count);
    } else if (point >= count) {
        put(line, digits, (size_t)count);
        repeat(line, '0', point - count);
        put_word(line, ".0");
    } else {
        put(line, digits, (size_t)point);
        put_byte(line, '.');
        put(line, digits + point, (size_t)(count - point));
    }
}
