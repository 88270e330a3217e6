/* Runs --where at a hit. The tool runs it again on what is recorded, so a doubt lets an event through. */
#include "event.h"

/* What a test can come to. A test of a value that the subject lacks has neither bit. */
enum { MAY_BE_TRUE = 1, MAY_BE_FALSE = 2, MAY_BE_EITHER = 3 };

/* Compares a value with a step's number. Each has a separate sign, so that signed and unsigned values both work. */
static unsigned compare(const struct trace_step *step, uint64_t value, bool is_negative)
{
    unsigned order = value == step->number ? IF_EQUAL : value < step->number ? IF_LESS : IF_GREATER;

    if (is_negative != !!step->is_negative)
        order = is_negative ? IF_LESS : IF_GREATER;
    return step->passes & order ? MAY_BE_TRUE : MAY_BE_FALSE;
}

/* Returns an index if it is that of a plan's argument or result, or else -1. A function's last field is its frame. */
static int argument_at(const struct trace_plan *plan, unsigned index)
{
    return index + plan->is_function < plan->count ? (int)index : -1;
}

int markpatch_trace_tested_field(const struct trace_step *step, const struct trace_plan *plan)
{
    if (step->field == FIELD_ARGUMENT)
        return argument_at(plan, step->argument);
    for (uint32_t index = 0; step->field == FIELD_VALUE && index < plan->count; index++)
        if (plan->fields[index].number == step->argument)
            return argument_at(plan, index);
    return -1;
}

/* Tests the value at an index, which is -1 if the event lacks it. Anything but an integer is left for the tool. */
static unsigned test_value(const struct trace_step *step, const struct trace_event *event, int index)
{
    struct field_type type;
    uint64_t value;
    bool is_signed;

    if (index < 0)
        return 0;
    type = event->plan->fields[index].type;
    if (!type_is_integer(type))
        return MAY_BE_EITHER;
    is_signed = compares_as_signed(step, type);
    value = narrowed(event->values[index], type.size, is_signed);
    if (type.kind == TYPE_UNTYPED && value >> 31 == 1) /* It may be a negative int. */
        return MAY_BE_EITHER;
    return compare(step, value, is_signed && (int64_t)value < 0);
}

/* Tests the named value of a span's first event, or else that of its last. */
static unsigned test_named(const struct trace_step *step, const struct trace_subject *subject)
{
    const struct trace_event *events[] = {subject->first, subject->last};

    for (unsigned which = 0; which < 2 && events[which]; which++) {
        int index = markpatch_trace_tested_field(step, events[which]->plan);

        if (index >= 0)
            return test_value(step, events[which], index);
    }
    return !subject->last && subject->may_end ? MAY_BE_EITHER : 0;
}

static unsigned test(const struct trace_step *step, const struct trace_subject *subject)
{
    if (step->field == FIELD_ARGUMENT)
        return test_value(step, subject->first, argument_at(subject->first->plan, step->argument));
    if (step->field == FIELD_VALUE)
        return test_named(step, subject);
    if (step->field == FIELD_PID || step->field == FIELD_TID)
        return compare(step, step->field == FIELD_PID ? subject->pid : subject->tid, false);
    if (!subject->last)
        return subject->may_end ? MAY_BE_EITHER : 0;
    if (step->field == FIELD_RESULT)
        return test_value(step, subject->last, argument_at(subject->last->plan, 0));
    return compare(step, subject->duration_ns, false);
}

/* Combines the outcomes of `and` or `or`. The outcome `both` needs both sides to allow it, and the other only one. */
static unsigned combine(unsigned left, unsigned right, unsigned both)
{
    return (left & right & both) | ((left | right) & ~both);
}

bool markpatch_trace_may_pass(const struct trace_configuration *configuration, const struct trace_subject *subject)
{
    unsigned char outcomes[TRACE_MAX_STEPS];
    unsigned count = 0;

    for (uint32_t index = 0; index < configuration->step_count; index++) {
        const struct trace_step *step = &configuration->steps[index];

        if (step->kind == STEP_TEST || step->kind == STEP_UNTESTABLE) {
            outcomes[count++] = (unsigned char)(step->kind == STEP_TEST ? test(step, subject) : MAY_BE_EITHER);
        } else if (step->kind == STEP_NOT && count) {
            outcomes[count - 1] = (outcomes[count - 1] << 1 | outcomes[count - 1] >> 1) & MAY_BE_EITHER;
        } else if (count > 1) {
            unsigned both = step->kind == STEP_AND ? MAY_BE_TRUE : MAY_BE_FALSE;

            count--;
            outcomes[count - 1] = (unsigned char)combine(outcomes[count - 1], outcomes[count], both);
        }
    }
    return !count || outcomes[0] & MAY_BE_TRUE;
}
