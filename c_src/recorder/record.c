/* The way into the recorder: finds the calling thread's writer, and passes a hit's values on. */
#include "event.h"
#include "quick.h"

/* Reads a marker's arguments, which uses up `args`. A string's value is its address. */
static void fetch(const struct trace_session *session, const struct trace_plan *plan, va_list args, uint64_t *values)
{
    for (uint32_t index = 0, count = plan->count; index < count; index++) {
        struct field_type type = plan->fields[index].type;

        if (type_is_integer(type))
            values[index] = TAKE_INTEGER(args, type);
        else if (type_is_string(type))
            values[index] = (uintptr_t)va_arg(args, const void *);
        else if (type.kind == TYPE_ERRNO)
            values[index] = trace_errno(session);
        else
            values[index] = MACHINE_TAKE_FLOAT(args, type.kind == TYPE_LONG_DOUBLE);
    }
}

/* Passes a hit on: to tails.c if it belongs to a tail call, and otherwise to selection.c. */
static void dispatch(struct trace_session *session, struct trace_writer *writer, const struct trace_plan *plan,
                     const uint64_t *values, const struct trace_origin *origin)
{
    struct trace_event event = {plan, values, 0, {0, 0}, NULL};

    if (plan->follows_tail_call)
        markpatch_trace_follow(session, writer, plan, values, origin);
    else
        markpatch_trace_choose(session, writer, &event, origin);
}

/* Returns the calling thread's writer, or null if it can have none. */
static inline struct trace_writer *writer_for(struct trace_session *session, uintptr_t sp, const uintptr_t *hit)
{
    uintptr_t thread_pointer = machine_thread_key(session->has_quick_key);
    struct trace_writer *writer = own_writer(session, thread_pointer, sp);

    if (UNLIKELY(!writer))
        writer = markpatch_trace_find_writer(session, thread_pointer, sp);
    if (UNLIKELY(writer && writer->hit))
        writer = markpatch_trace_idle_writer(session, writer, hit);
    return writer;
}

/* Returns the writer on which the hit is now under way, or null if the hit is dropped. */
static ALWAYS_INLINE struct trace_writer *begin(struct trace_session *session, const struct trace_plan *plan,
                                                const struct trace_origin *origin, const uintptr_t *hit)
{
    uintptr_t sp = origin ? origin->sp : (uintptr_t)hit;
    struct trace_writer *writer;

    while (trace_has_clock(session) && !session->has_no_ring_file && (writer = writer_for(session, sp, hit)) && plan &&
           plan->usable) {
        begin_hit(writer, writer->ring, hit);
        /* Pairs with the store in resume_hits. pause_hits sleeps in place of a barrier here. */
        if (!UNLIKELY(__atomic_load_n(&session->process->is_paused, __ATOMIC_ACQUIRE) || session->has_no_ring_file))
            return writer;
        end_hit(writer, writer->ring);
        if (!markpatch_trace_await_resumption(session))
            break;
    }
    markpatch_trace_drop(session);
    return NULL;
}

static inline const struct trace_plan *marker_plan(struct trace_session *session, const char *name, const char *format)
{
    struct trace_key key = {name, format};
    const struct trace_cached_plan *cached = find_cached(session, key);

    if (cached)
        return cached->plan;
    return markpatch_trace_cache_plan(session, key, markpatch_trace_marker_plan(session, name, format));
}

void markpatch_trace_record(struct trace_session *session, const char *name, const char *format, va_list args,
                            const struct trace_origin *origin)
{
    const struct trace_plan *plan = marker_plan(session, name, format);
    uintptr_t hit = (uintptr_t)&hit;
    struct trace_writer *writer = begin(session, plan, origin, &hit);
    uint64_t values[TRACE_MAX_VALUES];

    if (!writer)
        return;
    fetch(session, plan, args, values);
    dispatch(session, writer, plan, values, origin);
    end_hit(writer, writer->ring);
}

void markpatch_trace_record_values(struct trace_session *session, const struct trace_plan *plan,
                                   const uint64_t *values, const struct trace_origin *origin)
{
    uintptr_t hit = (uintptr_t)&hit;
    struct trace_writer *writer = begin(session, plan, origin, &hit);

    if (!writer)
        return;
    dispatch(session, writer, plan, values, origin);
    end_hit(writer, writer->ring);
}
