/* The fast path of a patched probe that has strings. It checks and measures each in one pass, straight into the ring. */
#ifndef MARKPATCH_QUICK_STRINGS_H
#define MARKPATCH_QUICK_STRINGS_H

#include "../recorder/quick.h"
#include "../shared/text.h"
#include "tracing_agent.h"

#define UNREADABLE SIZE_MAX

/* Returns a string's length, or UNREADABLE. `good_page` is the number of the page that was last found readable. */
static inline size_t checked_length(const char *text, uintptr_t *good_page)
{
    for (size_t length = 0;;) {
        uintptr_t address = (uintptr_t)text + length;
        size_t rest_of_page = SYSTEM_SMALLEST_PAGE - address % SYSTEM_SMALLEST_PAGE, found;

        if (address / SYSTEM_SMALLEST_PAGE != *good_page && !system_can_read(address))
            return UNREADABLE;
        *good_page = address / SYSTEM_SMALLEST_PAGE;
        length += found = length_up_to((const char *)address, rest_of_page);
        if (found < rest_of_page)
            return length;
    }
}

/* Fills in a record's values and strings, and returns its size. Returns 0 if the slow path must deal with the hit. */
static inline uint32_t fill_record(const struct quick_record *quick, const struct site *site, const unsigned char *saved)
{
    uint32_t space = quick->writer->limit - quick->ring->head, size = quick->record->size;
    uintptr_t good_page = (uintptr_t)saved / SYSTEM_SMALLEST_PAGE; /* The registers were just stored there. */

    for (unsigned index = 0; index < site->count; index++) {
        uint64_t value = plain_value(site, &site->operands[index], saved);

        if (site->operands[index].type.kind == TYPE_STRING) {
            const char *text = (const char *)(uintptr_t)value;
            size_t length = checked_length(text, &good_page);
            bool is_cut = length > TRACE_MAX_STRING;
            uint32_t kept = is_cut ? TRACE_MAX_STRING : (uint32_t)length;

            if (length == UNREADABLE || round_to_record(size + kept) > space)
                return 0;
            copy_bytes((unsigned char *)quick->record + size, (const unsigned char *)text, kept);
            size += kept;
            value = kept + (is_cut ? TRACE_CUT_STRING : 0);
        }
        quick->values[index] = value;
    }
    return round_to_record(size);
}

/* Records a hit of a quick site, or changes nothing and returns false. */
static __attribute__((noinline)) bool record_strings_quickly(struct trace_session *session, const struct trace_plan *plan,
                                                             const struct site *site, const unsigned char *saved)
{
    uintptr_t word = (uintptr_t)&word, sp = (uintptr_t)saved + site->stack_pointer;
    struct quick_record quick;
    uint32_t size;

    if (!plan->usable || !needs_no_slow_path(session, plan) || !trace_can_check_memory(session) ||
        !begin_quickly(session, plan, size_of_values(plan), sp, &word, &quick))
        return false;
    if (!(size = fill_record(&quick, site, saved))) {
        end_hit(quick.writer, quick.ring);
        return false;
    }
    quick.record->size = size;
    quick.head = quick.ring->head + size;
    end_quickly(session, &quick);
    return true;
}

#endif
