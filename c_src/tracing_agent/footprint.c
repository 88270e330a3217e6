/* Tells which of a process's memory is ours: the scratch regions, and what its traces have mapped. */
#include "../recorder/event.h"
#include "tracing_agent.h"

/* What one pass over our mappings finds. */
struct survey {
    uintptr_t above;
    struct system_span lowest; /* This is the lowest mapping that ends beyond `above`. */
    size_t total;
};

static void add(struct survey *survey, const void *address, size_t size)
{
    struct system_span span = {(uintptr_t)address, size + -size % SYSTEM_SMALLEST_PAGE};

    if (!address || !size)
        return;
    survey->total += span.size;
    if (span.start + span.size > survey->above && (!survey->lowest.size || span.start < survey->lowest.start))
        survey->lowest = span;
}

static void add_session(struct survey *survey, const struct trace_session *session)
{
    add(survey, session, sizeof *session);
    add(survey, session->process, sizeof *session->process);
    add(survey, session->shared, TRACE_RINGS_AT);
    add(survey, (const void *)session->ring_file.start, session->ring_file.size);
    for (const struct trace_writer *writer = session->writers; writer < writers_end(session); writer++) {
        if (writer->data)
            add(survey, (const void *)writer->mapping.start, writer->mapping.size);
        add(survey, writer->scratch, sizeof *writer->scratch);
        add(survey, writer->handovers, sizeof *writer->handovers);
    }
}

static void add_all(struct survey *survey)
{
    for (unsigned index = 0; index < MOST_REGIONS; index++)
        add(survey, (const void *)agent()->regions[index].start, agent()->regions[index].size);
    add(survey, agent()->tables, AGENT_TABLES_SIZE);
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        const struct trace_session *session = session_in(slot);

        if (session)
            add_session(survey, session);
    }
}

struct system_span markpatch_next_own_mapping(uintptr_t above)
{
    struct survey survey = {above, {0, 0}, 0};

    add_all(&survey);
    return survey.lowest;
}

size_t markpatch_own_size(void)
{
    struct survey survey = {0, {0, 0}, 0};

    add_all(&survey);
    return survey.total;
}
