/* The returns of functions that have left by a tail jump. markpatch/probes/tail_calls.py places these hits.
 *
 * The jump hands the return over, and the hit at which its target is left writes it. All of them have the same stack
 * pointer. After an exception or a longjmp, a return waits in vain; the next call with that stack pointer ends that.
 */
#include "choosing.h"
#include "quick.h"

static const char no_result[] = "?%.0s\x1f%p";

static struct handover **chain_of(struct handovers *all, uintptr_t frame)
{
    return &all->chains[trace_bucket(frame)];
}

/* The link to the next one with this stack pointer, the latest first; or to the chain's end. */
static struct handover **next_at(struct handover **link, uintptr_t frame)
{
    while (*link && (*link)->frame != frame)
        link = &(*link)->next;
    return link;
}

static void release(struct handovers *all, struct handover **link)
{
    struct handover *handover = *link;

    *link = handover->next;
    handover->next = all->free;
    all->free = handover;
}

/* Null if there is no room. */
static struct handover *take(struct trace_writer *writer)
{
    struct handovers *all = writer->handovers;
    struct handover *handover;

    if (!all && !(all = writer->handovers = markpatch_trace_map(sizeof *all)))
        return NULL;
    if (!(handover = all->free))
        return all->used < MOST_HANDOVERS ? &all->each[all->used++] : NULL;
    all->free = handover->next;
    return handover;
}

/* `result` is null if it is not known. */
static void write_return(struct trace_session *session, struct trace_writer *writer, const struct handover *handover,
                         const uintptr_t *result)
{
    struct trace_key key = {handover->name, result ? handover->format : no_result};
    const struct trace_plan *plan = plan_for(session, key, handover->name, key.format);
    uint64_t values[2] = {0, handover->frame};
    struct trace_event event = {plan, values, 0, {0, 0}, NULL};

    if (!plan || !plan->usable || plan->count != 2) {
        markpatch_trace_drop(session);
        return;
    }
    if (result && plan->values[0].type < STRING)
        values[0] = widened(plan->values[0].type, *result);
    markpatch_trace_choose(session, writer, &event, &handover->origin);
}

/* Those that wait at a stack pointer expect one more function to begin there. */
static void go_on(struct handovers *all, uintptr_t frame)
{
    for (struct handover **link = chain_of(all, frame); *(link = next_at(link, frame)); link = &(*link)->next)
        (*link)->is_expecting = true;
}

static void arrive(struct handovers *all, uintptr_t frame)
{
    for (struct handover **link = chain_of(all, frame); *(link = next_at(link, frame));) {
        if ((*link)->is_expecting) {
            (*link)->is_expecting = false;
            link = &(*link)->next;
        } else {
            release(all, link);
        }
    }
}

static void leave(struct trace_session *session, struct trace_writer *writer, uintptr_t frame, const uintptr_t *result)
{
    for (struct handover **link = chain_of(writer->handovers, frame); *(link = next_at(link, frame));) {
        write_return(session, writer, *link, result);
        release(writer->handovers, link);
    }
}

static void hand_over(struct trace_session *session, struct trace_writer *writer, const struct handover *given)
{
    struct handover *handover = take(writer), **chain;

    if (!handover) {
        write_return(session, writer, given, NULL);
        return;
    }
    chain = chain_of(writer->handovers, given->frame);
    __builtin_memcpy(handover, given, sizeof *handover);
    handover->next = *chain;
    *chain = handover;
}

void markpatch_trace_follow(struct trace_session *session, struct trace_writer *writer, const struct trace_plan *plan,
                            const uint64_t *values, const struct trace_origin *origin)
{
    uintptr_t result = (uintptr_t)values[0], frame = (uintptr_t)values[plan->count - 1];
    const char *rest = plan->format + 2;

    if (plan->tail == TAIL_HANDING_OVER && origin)
        hand_over(session, writer, &(struct handover){NULL, frame, plan->name, rest, *origin, true});
    else if (!writer->handovers)
        return;
    else if (plan->tail == TAIL_GOING_ON)
        go_on(writer->handovers, frame);
    else if (plan->tail == TAIL_ARRIVING)
        arrive(writer->handovers, frame);
    else
        leave(session, writer, frame, *rest == *no_result ? NULL : &result);
}

bool markpatch_trace_plan_tail(struct trace_plan *plan, const char *format)
{
    char tail = format[0] == TRACE_FRAME_MARK ? format[1] : 0;

    if (tail != TAIL_HANDING_OVER && tail != TAIL_ARRIVING && tail != TAIL_LEAVING && tail != TAIL_GOING_ON)
        return false;
    plan->tail = tail;
    plan->count = tail == TAIL_ARRIVING ? 1 : 2;
    plan->usable = plan->count <= plan->room;
    for (uint32_t index = 0; plan->usable && index < plan->count; index++)
        plan->values[index].type = sizeof(uintptr_t) == 8 ? INT64 : UINT32;
    return true;
}
