/* Judges a span or an event by the condition of --where. docs/filters.md has the rules. */
#include "condition.h"

#include "../shared/glob.h"
#include "frames.h"
#include "text.h"

enum { LONGEST_STRING = 4 * TRACE_MAX_STRING }; /* once each byte has become \xNN */
enum { UNORDERED = 0 };                         /* how a NaN compares, in place of an IF_ bit */

/* One evaluation of the condition. The arguments of verdict_on come first. */
struct judging {
    const struct selection *selection;
    const struct event *first, *last;
    const uint64_t *ended_ns;
    bool takes_ints;        /* A value of no known type is taken for an `int` where it can be a negative one. */
    bool has_doubtful_sign; /* A test has read such a value. */
    bool has_doubtful_text; /* A test has depended on the missing part of a cut string. */
};

static int verdict_of(bool holds)
{
    return holds ? VERDICT_TRUE : VERDICT_FALSE;
}

/* Returns the verdict of a comparison, given how the field compares with the test's value. */
static int verdict_for_order(const struct condition_node *test, unsigned order)
{
    return verdict_of(order == UNORDERED ? test->passes == (IF_LESS | IF_GREATER) : test->passes & order);
}

static const char *text_of_test(const struct condition_node *test)
{
    return (const char *)test + test->text_at;
}

/* Tests a text, which is followed by a zero. UTF-8 sorts as its code points do. */
static int test_text(const struct condition_node *test, const char *text, size_t size)
{
    int difference;

    if (test->compares == WITH_NUMBER)
        return VERDICT_NONE;
    if (test->compares == WITH_GLOB)
        return verdict_of(glob_matches(text_of_test(test), text));
    difference = memcmp(text, text_of_test(test), size < test->text_size ? size : test->text_size);
    if (!difference)
        difference = (size > test->text_size) - (size < test->text_size);
    return verdict_for_order(test, difference < 0 ? IF_LESS : difference > 0 ? IF_GREATER : IF_EQUAL);
}

/* Tests the text that a line holds. There must be space for a zero after it. */
static int test_line(const struct condition_node *test, const char *start, const struct line *line)
{
    *line->at = '\0';
    return test_text(test, start, (size_t)(line->at - start));
}

/* Tests an integer. If it is negative, `value` is its two's complement. */
static int test_integer(const struct condition_node *test, uint64_t value, bool is_negative)
{
    if (test->compares == WITH_TEXT)
        return VERDICT_NONE;
    if (test->compares == WITH_GLOB) {
        char text[1 + MOST_DIGITS + 1];
        struct line line = {text, text + sizeof text - 1};

        put(&line, "-", is_negative);
        put_unsigned(&line, is_negative ? -value : value);
        return test_line(test, text, &line);
    }
    if (is_negative != (bool)test->is_negative)
        return verdict_for_order(test, is_negative ? IF_LESS : IF_GREATER);
    if (value == test->integer)
        return verdict_for_order(test, test->integer_tie);
    return verdict_for_order(test, value < test->integer ? IF_LESS : IF_GREATER);
}

static int test_real(const struct condition_node *test, double value)
{
    double other = real_of(test->real);

    if (test->compares == WITH_TEXT)
        return VERDICT_NONE;
    if (test->compares == WITH_GLOB) {
        char text[32];
        struct line line = {text, text + sizeof text - 1};

        put_shortest(&line, value);
        return test_line(test, text, &line);
    }
    if (value == other)
        return verdict_for_order(test, test->real_tie);
    return verdict_for_order(test, value < other ? IF_LESS : value > other ? IF_GREATER : UNORDERED);
}

/* Returns whether a test may come out differently for longer strings with this start, for which it gave `verdict`. */
static bool depends_on_rest(const struct condition_node *test, const char *start, size_t size, int verdict)
{
    const char *own = text_of_test(test);

    if (test->compares != WITH_GLOB)
        return test->compares == WITH_TEXT && size <= test->text_size && memcmp(own, start, size) == 0;
    if (verdict == VERDICT_TRUE && test->text_size && own[test->text_size - 1] == '*')
        return false;
    return memcmp(own, start, size < test->plain_size ? size : test->plain_size) == 0;
}

/* Tests a string of the program's, given its value in an event. `doubt` is the verdict if that needs a missing part. */
static int test_string(struct judging *judging, const struct condition_node *test, const char *bytes, uint64_t value,
                       bool doubt)
{
    char text[LONGEST_STRING + 1];
    struct line line = {text, text + LONGEST_STRING};
    int verdict;

    if (value == TRACE_NULL_STRING)
        return VERDICT_NONE;
    put_as_utf8(&line, bytes, length_of(value));
    verdict = test_line(test, text, &line);
    if (!is_cut(value) || !depends_on_rest(test, text, (size_t)(line.at - text), verdict))
        return verdict;
    judging->has_doubtful_text = true;
    return verdict_of(doubt);
}

static const struct operands *operands_of(const struct judging *judging, const struct event *event)
{
    return judging->selection->operands[entry_of(event)];
}

static bool has_operand(const struct judging *judging, const struct condition_node *test, const struct event *event)
{
    return event && operands_of(judging, event)->of_tests[test->test].value != NONE;
}

/* Tests one of an event's values. The event may be null. */
static int test_value(struct judging *judging, const struct condition_node *test, const struct event *event, bool doubt)
{
    if (!has_operand(judging, test, event))
        return VERDICT_NONE;

    const struct event_type *type = judging->selection->types[entry_of(event)];
    const char *texts = (const char *)operands_of(judging, event);
    const struct operand_place *operand = &operands_of(judging, event)->of_tests[test->test];
    uint64_t value = event->values[operand->value];
    char code = text_at(type, type->codes_at)[operand->value];
    bool is_signed = is_signed_code(code);
    const struct label *label;

    if (code == 's')
        return test_string(judging, test, string_of(type, event, (uint32_t)operand->value), value, doubt);
    if (code == 'd')
        return test_real(test, real_of(value));
    if (test->compares != WITH_NUMBER &&
        (label = find_label((const void *)(texts + operand->labels_at), operand->label_count, value)))
        return test_text(test, texts + label->text_at, label->text_size);
    if (operand->pointer_size && test->is_negative) { /* so that MAP_FAILED is -1 */
        value = narrow(value, operand->pointer_size, true);
        is_signed = true;
    } else if (operand->is_untyped && value >> 31 == 1) {
        judging->has_doubtful_sign = true;
        value = narrow(value, sizeof(int32_t), judging->takes_ints);
    }
    return test_integer(test, value, is_signed && (int64_t)value < 0);
}

static int test_duration(const struct judging *judging, const struct condition_node *test)
{
    uint64_t began_ns = judging->first->time_ns, taken_ns;
    struct condition_node is_past;

    if (judging->last)
        return test_integer(test, judging->last->time_ns - began_ns, judging->last->time_ns < began_ns);
    if (!judging->ended_ns || test->compares != WITH_NUMBER)
        return VERDICT_NONE;
    /* Once an open span has taken more than the test's time, any longer time would give the same verdict. */
    taken_ns = *judging->ended_ns - began_ns;
    is_past = *test;
    is_past.passes = IF_GREATER;
    if (test_integer(&is_past, taken_ns, *judging->ended_ns < began_ns) != VERDICT_TRUE)
        return VERDICT_NONE;
    return verdict_for_order(test, IF_GREATER);
}

/* A stack passes if any function on it does, but it differs from a name only if all of them do. */
static int test_stack(const struct judging *judging, const struct condition_node *test)
{
    const struct table *frames = judging->selection->frames;
    bool needs_all = test->compares == WITH_TEXT && test->passes == (IF_LESS | IF_GREATER);

    for (struct stack stack = shown_stack(frames, judging->first); stack.next < stack.end; stack.next++) {
        const struct frame_text *frame = text_of_frame(frames, stack.next);

        if (test_text(test, frame->text, frame->size) == verdict_of(!needs_all))
            return verdict_of(!needs_all);
    }
    return verdict_of(needs_all);
}

static int run_test(struct judging *judging, const struct condition_node *test, bool doubt)
{
    const struct event *first = judging->first, *last = judging->last;
    const struct operands *operands = operands_of(judging, first);

    switch (test->reads) {
    case READS_FIRST:
        return test_value(judging, test, first, doubt);
    case READS_LAST:
        return test_value(judging, test, last, doubt);
    case READS_EITHER:
        return test_value(judging, test, has_operand(judging, test, first) ? first : last, doubt);
    case READS_PID:
        return test_integer(test, first->pid % (1u << PID_BITS), false);
    case READS_TID:
        return test_integer(test, first->tid, false);
    case READS_NAME:
        return test_text(test, (const char *)operands + operands->name_at, operands->name_size);
    case READS_DURATION:
        return test_duration(judging, test);
    default:
        return test_stack(judging, test);
    }
}

/* Returns a node's verdict. A test that depends on the missing part of a cut string comes out as `doubt` says. */
static int evaluate(struct judging *judging, const struct condition_node *node, bool doubt)
{
    int deciding = verdict_of(node->kind == NODE_OR), verdict = verdict_of(node->kind != NODE_OR);

    if (node->kind == NODE_TEST)
        return run_test(judging, node, doubt);
    if (node->kind == NODE_NOT) {
        verdict = evaluate(judging, node + 1, !doubt);
        return verdict == VERDICT_NONE ? verdict : verdict_of(verdict == VERDICT_FALSE);
    }
    for (const struct condition_node *part = node + 1; part < node + node->node_count; part += part->node_count) {
        int own = evaluate(judging, part, doubt);

        if (own == deciding) /* One true part decides an `or`, and one false part an `and`. */
            return own;
        if (own == VERDICT_NONE)
            verdict = VERDICT_NONE;
    }
    return verdict;
}

int verdict_on(struct selection *selection, const struct event *first, const struct event *last,
               const uint64_t *ended_ns)
{
    struct judging judging = {.selection = selection, .first = first, .last = last, .ended_ns = ended_ns};
    int verdict = evaluate(&judging, selection->condition, true), as_ints;

    if (verdict == VERDICT_TRUE && judging.has_doubtful_text && !selection->has_doubted)
        selection->has_doubted = evaluate(&judging, selection->condition, false) != VERDICT_TRUE;
    if (verdict == VERDICT_TRUE || !judging.has_doubtful_sign)
        return verdict;
    /* A value of no known type passes if it would as either a `long` or an `int`. */
    judging.takes_ints = true;
    as_ints = evaluate(&judging, selection->condition, true);
    return as_ints == VERDICT_FALSE ? verdict : as_ints;
}
