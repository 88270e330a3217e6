/* Runs --where at a hit. The tool runs it again on what is recorded, so a doubt lets an event through. */
#include "choosing.h"

/* A test of something that the subject lacks may be neither. */
enum { MAY_BE_TRUE = 1, MAY_BE_FALSE = 2, MAY_BE_EITHER = 3 };

static unsigned compare(const struct trace_step *step, uint64_t value, bool is_negative)
{
    unsigned order = value == step->number ? IF_EQUAL : value < step->number ? IF_LESS : IF_GREATER;

    if (is_negative != !!step->is_negative)
        order = is_negative ? IF_LESS : IF_GREATER;
    return step->passes & order ? MAY_BE_TRUE : MAY_BE_FALSE;
}

static unsigned test_value(const struct trace_step *step, const struct trace_event *event, unsigned index)
{
    const struct trace_plan *plan = event->plan;
    unsigned reading;

    if (index + plan->is_function >= plan->count)
        return 0;
    reading = plan->values[index].reading;
    if (reading != AS_SIGNED && reading != AS_UNSIGNED)
        return MAY_BE_EITHER;
    return compare(step, event->values[index], reading == AS_SIGNED && (int64_t)event->values[index] < 0);
}

static unsigned test(const struct trace_step *step, const struct trace_subject *subject)
{
    if (step->field == FIELD_ARGUMENT)
        return test_value(step, subject->first, step->argument);
    if (step->field == FIELD_PID || step->field == FIELD_TID)
        return compare(step, step->field == FIELD_PID ? subject->pid : subject->tid, false);
    if (!subject->last)
        return subject->may_end ? MAY_BE_EITHER : 0;
    if (step->field == FIELD_RESULT)
        return test_value(step, subject->last, 0);
    return compare(step, subject->last->time_ns - subject->first->time_ns, false);
}

/* Of two outcomes: `both` is possible if it is for each, and the other if it is for either. */
static unsigned combine(unsigned left, unsigned right, unsigned both)
{
    return (left & right & both) | ((left | right) & ~both);
}

bool markpatch_trace_may_pass(const struct trace_wishes *wishes, const struct trace_subject *subject)
{
    unsigned char outcomes[TRACE_MAX_STEPS];
    unsigned count = 0;

    for (const struct trace_step *step = wishes->steps; step < wishes->steps + wishes->step_count; step++) {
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
