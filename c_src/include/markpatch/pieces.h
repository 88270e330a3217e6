/* Preprocessor helpers that split a marker's arguments at their commas. Internal.
 *
 * Each resulting piece is one argument, unless the argument has a comma outside parentheses, as (char[]){c, 0} does.
 * Only MARK_USDT treats pieces as arguments. All other code only counts them.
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

/* Expands to `yes` if any tokens follow the argument `no`, and otherwise to `no`. */
#define MARK__IF_ANY(yes, no, ...) MARK__SECOND(__VA_OPT__(~, yes,) ~, no, ~)
#define MARK__SECOND(...) MARK__SECOND_OF(__VA_ARGS__)
#define MARK__SECOND_OF(first, second, ...) second

/* Expands to the arguments after the format, each with a comma before it. */
#define MARK__REST(...) MARK__AFTER_FORMAT(__VA_ARGS__)
#define MARK__AFTER_FORMAT(format, ...) __VA_OPT__(,) __VA_ARGS__

#define MARK__UNIQUE __COUNTER__ /* in a system header, __COUNTER__ causes no warning */
#define MARK__NOTHING(...)
#define MARK__APPLY(m, ...) m(__VA_ARGS__)

/* MARK__IF_FEW(format, args...)(m, ...) is m(...) if there are at most six pieces, which MARK__COUNT_PIECES counts. */
#define MARK__IF_FEW(...) MARK__UNLESS_SEVENTH(__VA_ARGS__, , , , , , , , ~)
#define MARK__UNLESS_SEVENTH(format, a, b, c, d, e, f, seventh, ...) \
    MARK__IF_ANY(MARK__NOTHING, MARK__APPLY_TO_FEW, seventh)
#define MARK__APPLY_TO_FEW(m, ...) m(__VA_ARGS__) /* MARK__APPLY cannot be used inside itself */
#define MARK__COUNT_PIECES(...) MARK__EIGHTH(__VA_ARGS__, 6, 5, 4, 3, 2, 1, 0, ~)
#define MARK__EIGHTH(format, a, b, c, d, e, f, count, ...) count

/* MARK__UP_TO(2, m, ...) is m(1, 0, ...) m(2, 1, ...). */
#define MARK__UP_TO(count, ...) MARK__JOIN(MARK__UP_TO_, count)(__VA_ARGS__)
#define MARK__UP_TO_0(m, ...)
#define MARK__UP_TO_1(m, ...) m(1, 0, __VA_ARGS__)
#define MARK__UP_TO_2(m, ...) MARK__UP_TO_1(m, __VA_ARGS__) m(2, 1, __VA_ARGS__)
#define MARK__UP_TO_3(m, ...) MARK__UP_TO_2(m, __VA_ARGS__) m(3, 2, __VA_ARGS__)
#define MARK__UP_TO_4(m, ...) MARK__UP_TO_3(m, __VA_ARGS__) m(4, 3, __VA_ARGS__)
#define MARK__UP_TO_5(m, ...) MARK__UP_TO_4(m, __VA_ARGS__) m(5, 4, __VA_ARGS__)
#define MARK__UP_TO_6(m, ...) MARK__UP_TO_5(m, __VA_ARGS__) m(6, 5, __VA_ARGS__)

/* MARK__UNLESS_MACRO(probe, format, args...)(m, ...) is m(...) unless the probe is a function-like macro.
 *
 * The test passes the probe a format that expands to MARK__ASK only on its second scan. If the probe is a macro,
 * that scan happens while MARK__ASK is still being expanded, so it cannot expand again. Otherwise the scan happens
 * later, and MARK__ASK_REPLY breaks out of the parentheses to select MARK__APPLY.
 */
#define MARK__UNLESS_MACRO(...) MARK__READ_REPLY(MARK__ASK(CALL, __VA_ARGS__))
#define MARK__READ_REPLY(call) MARK__SECOND(call, MARK__NOTHING, ~)
#define MARK__ASK(step, ...) MARK__ASK_##step(__VA_ARGS__)
#define MARK__ASK_CALL(probe, format, ...) (probe(MARK__ASK_LATER MARK__NOTHING()() __VA_OPT__(,) __VA_ARGS__))
#define MARK__ASK_LATER() MARK__ASK(REPLY, ~)
#define MARK__ASK_REPLY(...) )), MARK__APPLY, ((

#endif
