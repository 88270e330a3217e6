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

static bool is_earlier(const struct lane *lane, const struct lane *other)
{
    return lane->next->time_ns < other->next->time_ns;
}

/* Adds some events of one thread to a merge, whose heap has space for another lane. */
DRAIN_PUBLIC void drain_add_lane(struct merging *job, const char *events, size_t size)
{
    struct lane lane = {(const void *)events, (const void *)(events + size)};
    size_t at = job->lane_count++;

    for (; at && is_earlier(&lane, &job->lanes[(at - 1) / 2]); at = (at - 1) / 2)
        job->lanes[at] = job->lanes[(at - 1) / 2];
    job->lanes[at] = lane;
}

/* Moves the first lane of a heap down to its place. */
static void sink(struct lane *heap, size_t count)
{
    for (size_t at = 0, child; (child = 2 * at + 1) < count; at = child) {
        struct lane lane = heap[at];

        if (child + 1 < count && is_earlier(&heap[child + 1], &heap[child]))
            child++;
        if (!is_earlier(&heap[child], &lane))
            return;
        heap[at] = heap[child];
        heap[child] = lane;
    }
}

/* Appends the events of the earliest lane to the output, up to a time. Returns false if the output is full. */
static bool take_from_lane(struct merging *job, uint64_t until_ns, char *out)
{
    const struct event *next = job->lanes->next, *end = job->lanes->end;
    uint64_t latest = job->latest;
    uint32_t written = job->written, count = job->count, capacity = job->capacity;

    for (; next < end && next->time_ns <= until_ns && next->size <= capacity - written; count++) {
        struct event *event = (struct event *)(void *)(out + written);
        uint32_t size = next->size;

        latest = next->time_ns > latest ? next->time_ns : latest;
        copy_words(event, next, size);
        event->time_ns = latest;
        written += size;
        next = (const struct event *)(const void *)((const char *)next + size);
    }
    job->lanes->next = next;
    job->latest = latest;
    job->written = written;
    job->count = count;
    return next == end || next->time_ns > until_ns;
}

/* Appends the events of the only lane with one copy: those up to a time that fit, but never the lane's last.
 *
 * A lane is in order, so if its first event is not late, none is. */
static void copy_only_lane(struct merging *job, uint64_t horizon, char *out)
{
    const struct event *first = job->lanes->next, *event = first, *end = job->lanes->end;
    size_t space = job->capacity - job->written, size = 0, count = 0;
    uint64_t latest = job->latest;

    if (first->time_ns < latest)
        return;
    for (; event->time_ns <= horizon && event->size <= space - size && next_event(event) != end; count++) {
        latest = event->time_ns;
        size += event->size;
        event = next_event(event);
    }
    memcpy(out + job->written, first, size);
    job->lanes->next = event;
    job->latest = latest;
    job->written += (uint32_t)size;
    job->count += (uint32_t)count;
}

/* Appends the lanes' events to the output in order, up to a time. Returns why it stopped.
 *
 * It stops as soon as a lane is empty, since that thread's next event may be the earliest. An event that comes too late
 * for its place gets the time of the one before it. */
DRAIN_PUBLIC int drain_merge(struct merging *job, uint64_t horizon, char *out)
{
    struct lane *earliest = job->lanes;

    if (job->lane_count == 1)
        copy_only_lane(job, horizon, out);
    while (job->lane_count && earliest->next->time_ns <= horizon) {
        uint64_t until_ns = horizon; /* or the turn of another lane, which is a child in the heap */

        for (size_t child = 1; child <= 2 && child < job->lane_count; child++)
            until_ns = earliest[child].next->time_ns < until_ns ? earliest[child].next->time_ns : until_ns;
        if (!take_from_lane(job, until_ns, out))
            return MERGE_FILLED_OUTPUT;
        if (earliest->next == earliest->end) {
            job->emptied = earliest->end;
            *earliest = job->lanes[--job->lane_count];
            sink(job->lanes, job->lane_count);
            return MERGE_EMPTIED_LANE;
        }
        sink(job->lanes, job->lane_count);
    }
    return MERGED_TO_HORIZON;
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
