/* From the bytes of rings to events in order of time. */
#include <string.h>

#include "drain.h"

enum { TAKEN, TAKING_UNKNOWN_ENTRY, TAKING_DAMAGED };

/* The work on some bytes of one ring. It can go on after an entry has been added to the shapes. */
struct taking {
    uint64_t earliest, latest; /* a time that is out of line is moved in between; the first follows the events */
    uint32_t size, starts_before;
    uint32_t pid, tid;
    uint32_t taken, written; /* bytes; `out` has room for one and a half times `size` */
    uint32_t entry;          /* the unknown one */
    uint32_t count;          /* of events */
};

/* What is left of one thread's events. */
struct lane {
    const struct event *next, *end;
};

/* What to keep of some events. */
struct sieve {
    uint64_t until_ns, most;
    uint32_t count, is_late; /* what was kept, and whether an event came after `until_ns` */
};

/* Narrows each integer as its code says. False if a string or the details are not inside the event. */
static bool tidy(const struct shape *shape, struct event *event)
{
    const char *codes = text_at(shape, shape->codes_at);
    size_t spare = event->size - sizeof *event - 8 * shape->count;

    if (event->entry & TRACE_DETAILED) {
        uint64_t frames = spare < sizeof(struct trace_details) ? UINT64_MAX : details_of(event)->frame_count;

        if (frames > TRACE_MAX_FRAMES || spare < sizeof(struct trace_details) + frames * sizeof(struct trace_frame))
            return false;
        spare -= sizeof(struct trace_details) + frames * sizeof(struct trace_frame);
    }
    for (uint32_t index = 0; index < shape->count; index++) {
        uint64_t value = event->values[index];
        char code = codes[index], lower = code | 0x20;

        if (code == 's') {
            if (value != TRACE_NULL_STRING && (value & ~TRACE_CUT_STRING) > TRACE_MAX_STRING)
                return false;
            if (length_of(value) > spare)
                return false;
            spare -= length_of(value);
        } else if (lower == 'i' || lower == 'h' || lower == 'b') {
            event->values[index] = narrow(value, lower == 'i' ? 4 : lower == 'h' ? 2 : 1, code == lower);
        }
    }
    return true;
}

static bool has_possible_size(const struct shape *shape, const struct trace_record *record)
{
    size_t least = sizeof *record + 8 * shape->count, most = least + TRACE_MAX_STRING * shape->strings;

    if (record->entry & TRACE_DETAILED)
        most += TRACE_MAX_FRAMES * sizeof(struct trace_frame) + sizeof(struct trace_details);
    return record->size % 8 == 0 && record->size >= least && record->size <= most;
}

/* Takes the whole records that start before an offset. */
DRAIN_PUBLIC int drain_take(struct taking *job, const struct shape *const *shapes, const char *data, char *out)
{
    while (job->taken < job->starts_before && job->size - job->taken >= sizeof(struct trace_record)) {
        struct event *event = (struct event *)(void *)(out + job->written);
        struct trace_record record;
        const struct shape *shape;
        uint64_t time_ns;

        memcpy(&record, data + job->taken, sizeof record);
        job->entry = record.entry & ~TRACE_DETAILED;
        if (job->entry >= TRACE_MAX_ENTRIES)
            return TAKING_DAMAGED;
        if (!(shape = shapes[job->entry]))
            return TAKING_UNKNOWN_ENTRY;
        if (!has_possible_size(shape, &record))
            return TAKING_DAMAGED;
        if (record.size > job->size - job->taken)
            break;
        time_ns = record.time_ns < job->latest ? record.time_ns : job->latest;
        time_ns = time_ns > job->earliest ? time_ns : job->earliest;
        *event = (struct event){record.size + 8, record.entry, time_ns, job->pid, job->tid};
        copy_words(event->values, data + job->taken + sizeof record, record.size - sizeof record);
        if (!tidy(shape, event))
            return TAKING_DAMAGED;
        job->earliest = time_ns;
        job->count++;
        job->taken += record.size;
        job->written += event->size;
    }
    return TAKEN;
}

/* `heap` has the lanes that are not empty, the one with the earliest event first. */
static void sink(struct lane **heap, size_t count, size_t at)
{
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        struct lane *lane = heap[at];

        if (child + 1 < count && heap[child + 1]->next->time_ns < heap[child]->next->time_ns)
            child++;
        if (lane->next->time_ns <= heap[child]->next->time_ns)
            return;
        heap[at] = heap[child];
        heap[child] = lane;
    }
}

/* Moves the events up to a time from lanes that are not empty. None gets a time before `latest`, which follows them.
 * `heap` is room for a pointer to each lane. Returns how many events. */
DRAIN_PUBLIC size_t drain_merge(struct lane *lanes, struct lane **heap, size_t count, uint64_t horizon,
                                uint64_t *latest, char *out)
{
    size_t merged = 0;

    for (size_t index = 0; index < count; index++)
        heap[index] = &lanes[index];
    for (size_t index = count / 2; index--;)
        sink(heap, count, index);
    for (; count && heap[0]->next->time_ns <= horizon; merged++) {
        struct event *event = (struct event *)(void *)out;

        copy_words(event, heap[0]->next, heap[0]->next->size);
        *latest = event->time_ns = event->time_ns > *latest ? event->time_ns : *latest;
        out += event->size;
        if ((heap[0]->next = next_event(heap[0]->next)) == heap[0]->end)
            heap[0] = heap[--count];
        sink(heap, count, 0);
    }
    return merged;
}

/* Copies the events that pass. `unwanted` has a byte for each entry, or is null. Returns their size. */
DRAIN_PUBLIC size_t drain_sift(struct sieve *sieve, const char *unwanted, const struct event *event, size_t count,
                               char *out)
{
    size_t size = 0;

    for (; count-- && sieve->count < sieve->most; event = next_event(event)) {
        if (event->time_ns > sieve->until_ns) {
            sieve->is_late = true;
        } else if (!unwanted || !unwanted[entry_of(event)]) {
            copy_words(out + size, event, event->size);
            size += event->size;
            sieve->count++;
        }
    }
    return size;
}
