/* Turns --where into the tests that a recording stub makes, for the fields of one plan.
 *
 * Each test asks whether a value is in a range, and names the test that comes next for either answer. So `and`, `or`
 * and `not` cost a hit nothing, and it makes only the tests that decide. recorder/filter.c gives the same verdicts.
 */
#include "../recorder/event.h"
#include "recording_stubs.h"

enum { ANY_ORDER = IF_LESS | IF_EQUAL | IF_GREATER };
enum { RIGHT_SIDE = UINT16_MAX }; /* leads to the right side of an `and` or an `or`, whose tests are not made yet */

/* What is asked of a part of the condition: can it come out as `wanted`? Each answer leads to a test, or to the end. */
struct question {
    bool wanted;
    uint16_t if_yes, if_no;
};

int markpatch_count_range_tests(const struct trace_configuration *configuration, const struct trace_plan *plan)
{
    int tests = 0, depth = 0;

    for (uint32_t index = 0; index < configuration->step_count; index++) {
        const struct trace_step *step = &configuration->steps[index];
        int field = step->kind == STEP_TEST ? markpatch_trace_tested_field(step, plan) : -1;

        depth += step->kind == STEP_TEST || step->kind == STEP_UNTESTABLE ? 1 : step->kind == STEP_NOT ? 0 : -1;
        if (depth < 1) /* The steps are damaged. */
            return -1;
        if (step->kind == STEP_TEST && (step->field == FIELD_PID || step->field == FIELD_TID))
            return -1;
        if (field >= 0 && plan->fields[field].type.kind == TYPE_UNTYPED) /* One range cannot say what passes. */
            return -1;
        tests += field >= 0;
    }
    return depth <= 1 ? tests : -1;
}

/* Adds the test of an integer field, unless the step's number decides it. Returns where a hit is to begin. */
static uint16_t add_comparison(struct stub_plan *for_stub, unsigned *count, const struct trace_step *step,
                               struct field_type type, unsigned field, struct question question)
{
    /* Adding `bias` orders signed values as unsigned ones, from 0 to `mask`. */
    uint64_t mask = narrowed(UINT64_MAX, type.size, false);
    uint64_t bias = compares_as_signed(step, type) ? mask / 2 + 1 : 0, rank = step->number + bias;
    unsigned orders = (question.wanted ? step->passes : ~step->passes) & ANY_ORDER;
    bool is_one_order = !(orders & (orders - 1));
    unsigned inside = is_one_order ? orders : ~orders & ANY_ORDER; /* Two orders are all but the third. */
    struct range_test *test;

    if (step->is_negative && (!bias || step->number < -bias))
        return orders & IF_GREATER ? question.if_yes : question.if_no;
    if (!step->is_negative && step->number > mask - bias)
        return orders & IF_LESS ? question.if_yes : question.if_no;
    test = &for_stub->tests[(*count)++];
    test->low = (inside == IF_LESS ? 0 : inside == IF_EQUAL ? rank : rank + 1) - bias;
    test->count = inside == IF_LESS ? rank : inside == IF_EQUAL ? 1 : inside == IF_GREATER ? mask - rank : 0;
    test->mask = mask;
    test->value_at = (uint32_t)offsetof(struct trace_record, values) + 8 * field;
    test->if_inside = is_one_order ? question.if_yes : question.if_no;
    test->if_outside = is_one_order ? question.if_no : question.if_yes;
    return (uint16_t)((char *)test - (char *)for_stub);
}

/* Answers a question about a single test, now or by a range test. Returns where a hit is to begin. */
static uint16_t add_test(struct stub_plan *for_stub, unsigned *count, const struct trace_step *step,
                         const struct trace_plan *plan, struct question question)
{
    int field;

    if (step->kind == STEP_UNTESTABLE)
        return question.if_yes;
    if ((field = markpatch_trace_tested_field(step, plan)) < 0)
        return question.if_no;
    if (!type_is_integer(plan->fields[field].type)) /* The tool judges it. */
        return question.if_yes;
    return add_comparison(for_stub, count, step, plan->fields[field].type, (unsigned)field, question);
}

/* The steps are in postfix order. Going backwards meets an operator, then its right side, and then its left side. So a
 * test is made after all those that it can lead to. */
void markpatch_make_range_tests(const struct trace_configuration *configuration, const struct trace_plan *plan,
                                struct stub_plan *for_stub)
{
    struct question open[TRACE_MAX_STEPS];
    unsigned depth = 0, count = 0;
    uint16_t start = LEAD_TO_RECORD; /* of the part that was finished last */

    open[depth++] = (struct question){true, LEAD_TO_RECORD, LEAD_TO_DISCARD};
    for (uint32_t index = configuration->step_count; index--;) {
        const struct trace_step *step = &configuration->steps[index];
        struct question question = open[--depth];

        question.if_yes = question.if_yes == RIGHT_SIDE ? start : question.if_yes;
        question.if_no = question.if_no == RIGHT_SIDE ? start : question.if_no;
        if (step->kind == STEP_TEST || step->kind == STEP_UNTESTABLE) {
            start = add_test(for_stub, &count, step, plan, question);
        } else if (step->kind == STEP_NOT) {
            open[depth++] = (struct question){!question.wanted, question.if_yes, question.if_no};
        } else if ((step->kind == STEP_AND) == question.wanted) { /* Both sides must say yes. */
            open[depth++] = (struct question){question.wanted, RIGHT_SIDE, question.if_no};
            open[depth++] = question;
        } else {
            open[depth++] = (struct question){question.wanted, question.if_yes, RIGHT_SIDE};
            open[depth++] = question;
        }
    }
    for_stub->first_test = start;
}
