/* Doubles in decimal, exactly, with integer arithmetic alone. */
#include "usdt.h"

#define BILLION 1000000000u

/* m * 2^e is an integer for e >= 0, and m * 5^-e with the point moved for e < 0. */
void markpatch_decimal(struct decimal *decimal, u64 bits)
{
    unsigned limbs[88], used = 0;
    int biased = bits >> 52 & 0x7ff, exponent = (biased ? biased : 1) - 1075;
    u64 carry = (bits & ((1ul << 52) - 1)) | (u64)(biased != 0) << 52;

    for (int left = exponent < 0 ? -exponent : exponent;;) {
        u64 factor = 1;

        for (; carry; carry /= BILLION)
            limbs[used++] = carry % BILLION;
        if (!left)
            break;
        for (int step = 0; step < 12 && left; step++, left--)
            factor *= exponent < 0 ? 5 : 2;
        for (unsigned index = 0; index < used; index++, carry /= BILLION)
            limbs[index] = (carry += limbs[index] * factor) % BILLION;
    }
    decimal->count = 0;
    while (used--)
        for (unsigned unit = BILLION / 10; unit; unit /= 10)
            if (decimal->count || limbs[used] / unit)
                decimal->text[decimal->count++] = (char)('0' + limbs[used] / unit % 10);
    decimal->point = decimal->count ? decimal->count + (exponent < 0 ? exponent : 0) : 1;
    markpatch_round(decimal, decimal->count);
}

/* Keeps at most `count` digits, a tie going to the even one, and drops trailing zeros. */
void markpatch_round(struct decimal *decimal, long count)
{
    char *text = decimal->text;

    if (count < 0) {
        decimal->count = 0;
    } else if (count < decimal->count) {
        int is_tie = text[count] == '5' && decimal->count == count + 1;
        int up = is_tie ? count && text[count - 1] & 1 : text[count] >= '5';

        while (up && count && text[count - 1] == '9')
            count--;
        if (up && !count) {
            text[count++] = '0';
            decimal->point++;
        }
        if (up)
            text[count - 1]++;
        decimal->count = (int)count;
    }
    while (decimal->count && text[decimal->count - 1] == '0')
        decimal->count--;
}
