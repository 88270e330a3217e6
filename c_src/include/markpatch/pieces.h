/* Splits a marker's arguments at their commas, in the preprocessor. Internal.
 *
 * A piece is an argument unless that has a comma outside any parentheses, as (char[]){c, 0} has.
 */
#ifndef MARKPATCH_PIECES_H
#define MARKPATCH_PIECES_H

#pragma GCC system_header /* for __VA_OPT__, in any standard */

/* MARK__EACH(m, format, a, b) is m(2, a) m(1, b). Tracers read at most 12 operands. */
#define MARK__EACH(m, ...) MARK__EACH_WITH(, m, __VA_ARGS__)
#define MARK__EACH_WITH(gap, m, ...)                                                       \
    MARK__JOIN(MARK__EACH_, MARK__COUNT(__VA_ARGS__, TOO_MANY_ARGUMENTS_FOR_USDT, 12, 11, 10, 9, 8, \
                                        7, 6, 5, 4, 3, 2, 1, 0, ~))(gap, m, __VA_ARGS__, ~)
#define MARK__COUNT(f, a, b, c, d, e, g, h, i, j, k, l, m, extra, count, ...) count
#define MARK__JOIN(a, b) MARK__PASTE(a, b)
#define MARK__PASTE(a, b) a##b
#define MARK__EACH_0(gap, m, f, ...)
#define MARK__EACH_1(gap, m, f, a, ...) m(1, a)
#define MARK__EACH_2(gap, m, f, a, ...) m(2, a) gap MARK__EACH_1(gap, m, f, __VA_ARGS__)
#define MARK__EACH_3(gap, m, f, a, ...) m(3, a) gap MARK__EACH_2(gap, m, f, __VA_ARGS__)
#define MARK__EACH_4(gap, m, f, a, ...) m(4, a) gap MARK__EACH_3(gap, m, f, __VA_ARGS__)
#define MARK__EACH_5(gap, m, f, a, ...) m(5, a) gap MARK__EACH_4(gap, m, f, __VA_ARGS__)
#define MARK__EACH_6(gap, m, f, a, ...) m(6, a) gap MARK__EACH_5(gap, m, f, __VA_ARGS__)
#define MARK__EACH_7(gap, m, f, a, ...) m(7, a) gap MARK__EACH_6(gap, m, f, __VA_ARGS__)
#define MARK__EACH_8(gap, m, f, a, ...) m(8, a) gap MARK__EACH_7(gap, m, f, __VA_ARGS__)
#define MARK__EACH_9(gap, m, f, a, ...) m(9, a) gap MARK__EACH_8(gap, m, f, __VA_ARGS__)
#define MARK__EACH_10(gap, m, f, a, ...) m(10, a) gap MARK__EACH_9(gap, m, f, __VA_ARGS__)
#define MARK__EACH_11(gap, m, f, a, ...) m(11, a) gap MARK__EACH_10(gap, m, f, __VA_ARGS__)
#define MARK__EACH_12(gap, m, f, a, ...) m(12, a) gap MARK__EACH_11(gap, m, f, __VA_ARGS__)

/* `yes` if any tokens follow `no`. */
#define MARK__IF_ANY(yes, no, ...) MARK__SECOND(__VA_OPT__(~, yes,) ~, no, ~)
#define MARK__SECOND(...) MARK__SECOND_OF(__VA_ARGS__)
#define MARK__SECOND_OF(first, second, ...) second

/* `whole` for 13 pieces or more. Else `doubtful` if a piece before the last may be the start of a compound literal,
 * which cannot be told from a cast. Else `split`. */
#define MARK__BY_PIECES(whole, doubtful, split, ...) \
    MARK__JUDGE(whole, doubtful, split, __VA_ARGS__, , , , , , , , , , , , , , ~)
#define MARK__JUDGE(whole, doubtful, split, format, a, b, c, d, e, f, g, h, i, j, k, l, extra, ...)   \
    MARK__IF_ANY(whole, MARK__IF_ANY(doubtful, split,                                                 \
        MARK__DOUBT(a, b) MARK__DOUBT(b, c) MARK__DOUBT(c, d) MARK__DOUBT(d, e) MARK__DOUBT(e, f)     \
        MARK__DOUBT(f, g) MARK__DOUBT(g, h) MARK__DOUBT(h, i) MARK__DOUBT(i, j) MARK__DOUBT(j, k)     \
        MARK__DOUBT(k, l)), extra)

/* Of a piece that starts with a group in parentheses, what follows that group and any second one. */
#define MARK__DOUBT(piece, ...) __VA_OPT__(MARK__SECOND(MARK__FIRST_GROUP piece, MARK__NOTHING, ~)(piece))
#define MARK__FIRST_GROUP(...) ~, MARK__PAST_FIRST,
#define MARK__PAST_FIRST(piece) MARK__FROM_SECOND(MARK__NOTHING piece)
#define MARK__FROM_SECOND(rest) MARK__SECOND(MARK__SECOND_GROUP rest, MARK__SAME, ~)(rest)
#define MARK__SECOND_GROUP(...) ~, MARK__PAST_SECOND,
#define MARK__PAST_SECOND(rest) MARK__NOTHING rest
#define MARK__NOTHING(...)
#define MARK__SAME(...) __VA_ARGS__

#endif
