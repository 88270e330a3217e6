/* Converts numbers as C does, with no floating-point instruction, since those would change the program's registers. */
#ifndef MARKPATCH_CONVERSIONS_H
#define MARKPATCH_CONVERSIONS_H

#include "../dispatcher/dispatcher.h"
#include "call_plan.h"

#define TOP_BIT ((u64)1 << 63)

enum { DOUBLE_FRACTION_BITS = 52, DOUBLE_BIAS = 1023, FLOAT_FRACTION_BITS = 23, FLOAT_BIAS = 127 };

/* A finite number: `digits` times two to the `exponent`. */
struct binary {
    bool is_negative;
    u64 digits;
    int exponent;
};

/* Returns the number that the bits of a double stand for. An infinity becomes one that is too large for any type. */
static struct binary binary_of_double(u64 bits)
{
    const u64 leading_one = (u64)1 << DOUBLE_FRACTION_BITS;
    int stored = bits >> DOUBLE_FRACTION_BITS & 0x7ff;
    u64 digits = (bits & (leading_one - 1)) | (stored ? leading_one : 0);

    return (struct binary){bits >> 63, digits, (stored ? stored : 1) - DOUBLE_BIAS - DOUBLE_FRACTION_BITS};
}

static bool is_not_a_number(u64 bits)
{
    return (bits & ~TOP_BIT) > (u64)0x7ff << DOUBLE_FRACTION_BITS;
}

/* Returns the bits of the nearest float or double, by `size`. Ties go to the even one. */
static u64 nearest_float(struct binary number, unsigned size)
{
    const int fraction_bits = size == 4 ? FLOAT_FRACTION_BITS : DOUBLE_FRACTION_BITS;
    const int bias = size == 4 ? FLOAT_BIAS : DOUBLE_BIAS;
    const u64 sign = (u64)number.is_negative << (8 * size - 1);
    u64 whole = number.digits, rest;
    int stored = number.exponent + 63 + bias;

    if (!whole)
        return sign;
    for (; !(whole & TOP_BIT); whole <<= 1)
        stored--;
    if (stored > 2 * bias)
        return sign | (u64)(2 * bias + 1) << fraction_bits;
    rest = whole << (fraction_bits + 1);
    whole >>= 63 - fraction_bits;
    for (; stored < 1; stored++, whole >>= 1) /* It is subnormal. */
        rest = whole << 63 | rest >> 1 | (rest & 1);
    whole += rest > TOP_BIT || (rest == TOP_BIT && whole & 1);
    return sign | (((u64)(stored - 1) << fraction_bits) + whole); /* The leading one adds to the exponent. */
}

/* Returns a number without its fraction, or the nearest integer that a parameter can hold. */
static u64 truncated(struct binary number, const struct parameter *parameter)
{
    const bool is_signed = parameter->kind == PARAMETER_SIGNED;
    const u64 largest = ~(u64)0 >> (64 - 8 * parameter->size + is_signed);
    u64 whole = ~(u64)0;

    if (number.exponent < 0)
        whole = number.exponent > -64 ? number.digits >> -number.exponent : 0;
    else if (number.exponent <= 63 - DOUBLE_FRACTION_BITS)
        whole = number.digits << number.exponent;
    if (!number.is_negative)
        return whole < largest ? whole : largest;
    if (!is_signed)
        return 0;
    return whole <= largest ? -whole : ~largest;
}

static u64 from_double(u64 bits, const struct parameter *parameter)
{
    enum { QUIET_FLOAT = 0x7fc00000 };

    if (parameter->kind == PARAMETER_BOOL)
        return (bits & ~TOP_BIT) != 0;
    if (parameter->kind != PARAMETER_FLOAT)
        return is_not_a_number(bits) ? 0 : truncated(binary_of_double(bits), parameter);
    if (parameter->size == sizeof bits)
        return bits;
    return is_not_a_number(bits) ? bits >> 63 << 31 | QUIET_FLOAT : nearest_float(binary_of_double(bits), 4);
}

static u64 from_integer(u64 value, bool is_signed, const struct parameter *parameter)
{
    const bool is_negative = is_signed && value & TOP_BIT;

    if (parameter->kind == PARAMETER_BOOL)
        return value != 0;
    if (parameter->kind == PARAMETER_FLOAT)
        return nearest_float((struct binary){is_negative, is_negative ? -value : value, 0}, parameter->size);
    return narrowed(value, parameter->size, parameter->kind == PARAMETER_SIGNED);
}

/* Converts a value to a parameter's type. The value is an integer of 64 bits, or else a double. */
static u64 converted(u64 value, struct field_type type, const struct parameter *parameter)
{
    if (type.kind == TYPE_DOUBLE)
        return from_double(value, parameter);
    return from_integer(narrowed(value, type.size, type.kind == TYPE_SIGNED), type.kind == TYPE_SIGNED, parameter);
}

#endif
