/* Checks the records of a ring and makes events of them, merges those of several threads, and sifts them. */
#include <string.h>

#include "drain.h"

/* Narrows each integer as its code says. Returns false if a string or the details are not inside the event. */
static bool check_values(const struct event_type *type, struct event *event)
{
    const char *codes = text_at(type, type->codes_at);
    size_t spare = event->size - sizeof *event - 8 * type->count;

    if (event->entry & TRACE_DETAILED) {
        uint64_t frames = spare < sizeof(struct trace_details) ? UINT64_MAX : details_of(event)->frame_count;

        if (frames > TRACE_MAX_FRAMES || spare < sizeof(struct trace_details) + frames * sizeof(struct trace_frame))
            return false;
        spare -= sizeof(struct trace_details) + frames * sizeof(struct trace_frame);
    }
    for (uint32_t index = 0; index < type->count; index++) {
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

/* Returns whether a record's size is one that an event of this type can have. */
static bool has_possible_size(const struct event_type *type, const struct trace_record *record)
{
    size_t least = sizeof *record + 8 * type->count, most = least + TRACE_MAX_STRING * type->strings;

    if (record->entry & TRACE_DETAILED)
        most += TRACE_MAX_FRAMES * sizeof(struct trace_frame) + sizeof(struct trace_details);
    return record->size % 8 == 0 && record->size >= least && record->size <= most;
}

/* Writes an event for each whole record, up to one that is damaged or has an unknown type. Returns why it stopped. */
DRAIN_PUBLIC int drain_take(struct taking *job, const struct event_type *const *types, const char *data, char *out)
{
    while (job->taken < job->starts_before && job->size - job->taken >= sizeof(struct trace_record)) {
        struct event *event = (struct event *)(void *)(out + job->written);
        struct trace_record record;
        const struct event_type *type;
        uint64_t time_ns;

        memcpy(&record, data + job->taken, sizeof record);
        job->entry = record.entry & ~TRACE_DETAILED;
        if (job->entry >= TRACE_MAX_ENTRIES)
            return TAKING_DAMAGED;
        if (!(type = types[job->entry]))
            return TAKING_UNKNOWN_ENTRY;
        if (!has_possible_size(type, &record))
            return TAKING_DAMAGED;
        if (record.size > job->size - job->taken)
            break;
        time_ns = record.time_ns < job->latest ? record.time_ns : job->latest;
        time_ns = time_ns > job->earliest ? time_ns : job->earliest;
        *event = (struct event){record.size + 8, record.entry, time_ns, job->pid, job->tid};
        copy_words(event->values, data + job->taken + sizeof record, record.size - sizeof record);
        if (!check_values(type, event))
            return TAKING_DAMAGED;
        if (is_gap(event) && gap_of(event)->entry < TRACE_GAP && !types[gap_of(event)->entry]) {
            job->entry = (uint32_t)gap_of(event)->entry; /* Pairing needs the role of what is missing. */
            return TAKING_UNKNOWN_ENTRY;
        }
        job->earliest = time_ns;
        job->count++;
        job->taken += record.size;
        job->written += event->size;
    }
    return TAKEN;
}

/* Moves a lane down to its place in a heap, which has the lane with the earliest event first. */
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

/* Merges the events up to a time, from lanes that are not empty, and returns how many.
 *
 * A time before `*latest` is raised to it, and `*latest` advances with each event. `heap` has space for a pointer to
 * each lane. */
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

    for (; count-- && sieve->count - sieve->gaps < sieve->most; event = next_event(event)) {
        if (event->time_ns > sieve->until_ns) {
            sieve->is_late = true;
        } else if (!unwanted || !unwanted[entry_of(event)]) {
            copy_words(out + size, event, event->size);
            size += event->size;
            sieve->count++;
            sieve->gaps += is_gap(event);
        }
    }
    return size;
}
