/* Turns the events that have passed --where back into records, for `record`. markpatch/tracing/recording/encoder.py is
 * the other side. */
#include <string.h>

#include "drain.h"
#include "table.h"

/* The records of one thread in the output. */
struct thread_output {
    uint32_t size;
    char *next; /* where its next record goes, or null before the first */
};

/* Returns the time by which a reader is to sort an event, given that of the one before it.
 *
 * The first event of a span may have waited for the verdict on its last, and then goes just before that one. */
static uint64_t place_in_time(const struct event *event, const struct event *end, uint64_t latest)
{
    const struct event *following = next_event(event);

    if (event->time_ns >= latest)
        return event->time_ns;
    if (following < end && following->pid == event->pid && following->tid == event->tid && following->time_ns > latest)
        return following->time_ns;
    return latest;
}

/* Returns the size of an event's values and strings, without their padding. */
static size_t body_size(const struct event_type *type, const struct event *event)
{
    return (size_t)(string_of(type, event, type->count) - (const char *)event->values);
}

static size_t frames_size(const struct event *event)
{
    return event->entry & TRACE_DETAILED ? (size_t)details_of(event)->frame_count * sizeof(struct trace_frame) : 0;
}

/* Returns whether an event's record has details: if the event has, or to keep the event's true time. */
static bool needs_details(const struct event *event, uint64_t time_ns)
{
    return event->entry & TRACE_DETAILED || time_ns != event->time_ns;
}

static uint32_t record_size(const struct event_type *type, const struct event *event, uint64_t time_ns)
{
    size_t details = needs_details(event, time_ns) ? frames_size(event) + sizeof(struct trace_details) : 0;

    return (uint32_t)(sizeof(struct trace_record) + (body_size(type, event) + 7) / 8 * 8 + details);
}

/* Writes a record, and returns its end. The padding is zeroed, since it may hold bytes of rejected events. */
static char *write_record(char *out, const struct event_type *type, const struct event *event, uint64_t time_ns)
{
    uint32_t entry = event->entry | (needs_details(event, time_ns) ? TRACE_DETAILED : 0);
    struct trace_record record = {record_size(type, event, time_ns), entry, time_ns};
    size_t body = body_size(type, event), frames = frames_size(event);
    uint64_t began_ns = time_ns != event->time_ns ? event->time_ns : 0;
    struct trace_details details = {began_ns, frames / sizeof(struct trace_frame)};
    char *end = out + record.size;

    memset(out, 0, record.size);
    memcpy(out, &record, sizeof record);
    memcpy(out + sizeof record, event->values, body);
    if (record.entry & TRACE_DETAILED) {
        memcpy(end - sizeof details - frames, (const char *)details_of(event) - frames, frames);
        memcpy(end - sizeof details, &details, sizeof details);
    }
    return end;
}

/* Returns the output of an event's thread, which is added if it is new; or null if there is no memory. */
static struct thread_output *output_of(struct table *threads, const struct event *event)
{
    uint64_t key = (uint64_t)event->pid << 32 | event->tid;
    struct thread_output *found = table_find(threads, &key, 1);

    return found ? found : table_add(threads, &key, 1, sizeof *found);
}

/* Adds up each thread's records. Returns the end of the events that fit the output, or null if there is no memory. */
static const struct event *measure(const struct encoding *job, const struct event_type *const *types,
                                   struct table *threads)
{
    const struct event *event = job->next;
    uint64_t latest = job->latest;

    for (size_t total = 0; event < job->end; event = next_event(event)) {
        struct thread_output *thread = output_of(threads, event);
        uint32_t size;

        if (!thread)
            return NULL;
        latest = place_in_time(event, job->end, latest);
        size = record_size(types[entry_of(event)], event, latest);
        if ((total += size + (thread->size ? 0 : sizeof(struct thread_records))) > job->capacity)
            break;
        thread->size += size;
    }
    return event;
}

/* Encodes as many events as fit. For each thread, the output gets a struct thread_records and then its records.
 * Returns false if there is no memory. */
DRAIN_PUBLIC bool drain_encode(struct encoding *job, const struct event_type *const *types, char *out)
{
    struct table threads = {0};
    const struct event *end = measure(job, types, &threads);

    for (job->written = 0; end && job->next < end; job->next = next_event(job->next)) {
        const struct event *event = job->next;
        struct thread_output *thread = output_of(&threads, event);

        if (!thread->next) {
            struct thread_records head = {event->pid, event->tid, thread->size};

            memcpy(out + job->written, &head, sizeof head);
            thread->next = out + job->written + sizeof head;
            job->written += (uint32_t)sizeof head + thread->size;
        }
        job->latest = place_in_time(event, job->end, job->latest);
        thread->next = write_record(thread->next, types[entry_of(event)], event, job->latest);
    }
    table_free(&threads);
    return end;
}
