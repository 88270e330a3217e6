/* Writes the returns of functions that have left by a tail jump. markpatch/probes/tail_calls.py places these probes.
 *
 * The hit at the jump puts the function's return aside, as a handover. The hit at which the jump's target returns
 * writes it. All of these hits have the same frame, which is the stack pointer that the call began with. After an
 * exception or a longjmp a handover waits in vain, and the next call with that frame discards it.
 */
#include "event.h"
#include "quick.h"

/* The fields of a tail target's return, before its frame. Only a target in a patch has more than the first. */
enum { AS_INTEGER, AS_DOUBLE, AS_FLOAT };

static struct handover **chain_of(struct handovers *all, uintptr_t frame)
{
    return &all->chains[trace_bucket(frame)];
}

/* Returns the link to the next handover with this frame, the latest first; or the link that ends the chain. */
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

/* Returns an unused handover, or null if there is none. */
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

/* Returns the plan of the same function's return for when its result is not known; or null. */
static __attribute__((noinline)) const struct trace_plan *without_result(struct trace_session *session,
                                                                         const struct trace_plan *plan)
{
    struct trace_key key = {plan, NULL};
    const struct trace_cached_plan *cached = find_cached(session, key);
    struct trace_field fields[plan->count];
    struct trace_probe probe = {.kind = PROBE_FUNCTION_RETURN, .name = plan->name, .format = plan->format,
                                .field_names = plan->field_names, .count = plan->count, .fields = fields};

    if (cached)
        return cached->plan;
    __builtin_memcpy(fields, plan->fields, sizeof fields);
    for (uint32_t index = 0; index + 1 < plan->count; index++)
        fields[index].type = (struct field_type){TYPE_UNKNOWN, 0};
    return markpatch_trace_cache_plan(session, key, markpatch_trace_probe_plan(session, &probe));
}

/* Writes the return event that a handover has kept. `results` has `known` of the target's, which may be none.
 * Each field before the frame is errno, or the result as some type of number, or unknown. */
static void write_return(struct trace_session *session, struct trace_writer *writer, const struct handover *handover,
                         const uint64_t *results, uint32_t known)
{
    const struct trace_plan *plan = known ? handover->plan : without_result(session, handover->plan);
    uint32_t count = handover->plan->count;
    uint64_t values[count];
    struct trace_event event = {NULL, values, 0, {0, 0}, NULL};

    for (uint32_t index = 0; index < count; index++) {
        struct field_type type = handover->plan->fields[index].type;
        uint32_t which = type.kind != TYPE_DOUBLE ? AS_INTEGER : type.size == sizeof(double) ? AS_DOUBLE : AS_FLOAT;

        if (known && which >= known)
            plan = without_result(session, handover->plan);
        values[index] = type.kind == TYPE_ERRNO ? trace_errno(session) : which < known ? results[which] : 0;
    }
    values[count - 1] = handover->frame;
    event.plan = plan;
    if (plan && plan->usable)
        markpatch_trace_choose(session, writer, &event, &handover->origin);
    else
        markpatch_trace_drop(session);
}

/* A tail target makes a tail jump of its own, so the handovers at its frame expect one more function to begin. */
static void jump_on(struct handovers *all, uintptr_t frame)
{
    for (struct handover **link = chain_of(all, frame); *(link = next_at(link, frame)); link = &(*link)->next)
        (*link)->is_expecting = true;
}

/* A tail target begins. A handover that does not expect this is from a call that never returned. */
static void enter_target(struct handovers *all, uintptr_t frame)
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

/* A tail target returns, and so does every function that has jumped to it. */
static void leave_target(struct trace_session *session, struct trace_writer *writer, uintptr_t frame,
                         const struct trace_plan *plan, const uint64_t *results)
{
    uint32_t known = 0;

    while (known + 1 < plan->count && plan->fields[known].type.kind != TYPE_UNKNOWN)
        known++;
    for (struct handover **link = chain_of(writer->handovers, frame); *(link = next_at(link, frame));) {
        write_return(session, writer, *link, results, known);
        release(writer->handovers, link);
    }
}

/* A traced function makes a tail jump. If its return cannot be put aside, the jump counts as the return. */
static void hand_over(struct trace_session *session, struct trace_writer *writer, const struct handover *given)
{
    struct handover *handover = take(writer), **chain;

    if (!handover) {
        write_return(session, writer, given, NULL, 0);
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
    uintptr_t frame = (uintptr_t)values[plan->count - 1];

    if (plan->kind == PROBE_FUNCTION_RETURN)
        hand_over(session, writer, &(struct handover){NULL, frame, plan, *origin, true});
    else if (!writer->handovers)
        return;
    else if (plan->kind == PROBE_TAIL_TARGET_ENTRY)
        enter_target(writer->handovers, frame);
    else if (plan->is_followed_jump)
        jump_on(writer->handovers, frame);
    else
        leave_target(session, writer, frame, plan, values);
}
