/* Maps a trace's buffers: the header at once, and each ring when a thread of this process first claims it. */
#include "event.h"

enum { MAY_MOVE = 1, DONT_DUMP = 16, WIPE_ON_FORK = 18, ADDRESS_SPACE = 9 };
enum { SMALLEST_SHARE = 64 << 10, SHORTEST_HOP = 4 << 20, LONGEST_HOP = 1 << 30 };

static uint64_t offset_of_ring(uint32_t ring_size, uint32_t index)
{
    return TRACE_RINGS_AT + (uint64_t)index * (ring_size + TRACE_SPILL);
}

/* Returns how much address space the rings may take: an eighth of what the process may have. */
static size_t budget(void)
{
    uint64_t limits[2] = {UINT64_MAX, UINT64_MAX}, most = sizeof(void *) == 4 ? 1u << 31 : UINT64_MAX;

    SYSTEM_CALL(PRLIMIT, 0, ADDRESS_SPACE, 0, limits);
    return (size_t)((limits[0] < most ? limits[0] : most) / 8);
}

/* Maps the ring file from an offset on, with no descriptor. mremap can copy a shared mapping and extend it, so this
 * slides a small mapping along the file, in hops that fit in the address space. */
static long map_at(const struct trace_session *session, uint64_t offset, size_t size)
{
    /* Without a limit on the address space, the budget is far larger than any hop. */
    bool is_unlimited = __atomic_load_n(&session->budget, __ATOMIC_RELAXED) / 1024 > LONGEST_HOP;
    size_t longest = is_unlimited ? LONGEST_HOP : SHORTEST_HOP;
    long slider = SYSTEM_CALL(MREMAP, session->ring_file.start, 0, SYSTEM_LARGEST_PAGE, MAY_MOVE), grown;

    if (system_failed(slider))
        return slider;
    SYSTEM_CALL(MUNLOCK, slider, SYSTEM_LARGEST_PAGE); /* after mlockall, each hop would be filled in */
    do {
        size_t hop = offset < longest ? (size_t)offset : longest;

        offset -= hop;
        grown = SYSTEM_CALL(MREMAP, slider, SYSTEM_LARGEST_PAGE, hop + (offset ? SYSTEM_LARGEST_PAGE : size), MAY_MOVE);
        if (system_failed(grown)) {
            SYSTEM_CALL(MUNMAP, slider, SYSTEM_LARGEST_PAGE);
            return grown;
        }
        SYSTEM_CALL(MUNMAP, grown, hop);
        slider = (long)((uintptr_t)grown + hop);
    } while (offset);
    return slider;
}

/* Maps one ring. Where address space is short, later threads get smaller rings rather than none. */
static bool map_ring(struct trace_session *session, uint32_t index)
{
    struct trace_writer *writer = &session->writers[index];
    uint64_t offset = offset_of_ring(session->ring_size, index);
    size_t lead = (size_t)(offset % SYSTEM_LARGEST_PAGE), length;
    size_t left = __atomic_load_n(&session->budget, __ATOMIC_RELAXED);
    uint32_t later_size = session->shared->later_size, size;
    uint32_t most = later_size && index >= TRACE_FIRST_RINGS ? later_size : session->ring_size;
    long start;

    do {
        for (size = session->ring_size; size > SMALLEST_SHARE && (size > most || size > left / 8);)
            size /= 2;
        length = lead + size + TRACE_SPILL;
    } while (!__atomic_compare_exchange_n(&session->budget, &left, left > length ? left - length : 0, true,
                                          __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    if (system_failed(start = map_at(session, offset - lead, length))) {
        __atomic_fetch_add(&session->budget, left > length ? length : left, __ATOMIC_RELAXED);
        return false;
    }
    writer->mapping = (struct system_span){(uintptr_t)start, length};
    writer->ring = &session->rings[index];
    writer->size = size;
    __atomic_store_n(&writer->data, (char *)start + lead, __ATOMIC_RELAXED); /* published by the ring's state */
    return true;
}

bool markpatch_trace_ready_ring(struct trace_session *session, uint32_t index)
{
    return session->writers[index].data || map_ring(session, index);
}

long markpatch_trace_map_ring_again(const struct trace_session *session, uint32_t index)
{
    uint64_t offset = offset_of_ring(session->ring_size, index);

    return map_at(session, offset - offset % SYSTEM_LARGEST_PAGE, session->writers[index].mapping.size);
}

void markpatch_trace_unmap_handovers(struct trace_writer *writer)
{
    SYSTEM_CALL(MUNMAP, writer->handovers, sizeof *writer->handovers);
    writer->handovers = NULL;
}

void markpatch_trace_close(struct trace_session *session)
{
    for (uint32_t index = 0; index < session->ring_count; index++) {
        struct trace_writer *writer = &session->writers[index];

        if (writer->handovers)
            markpatch_trace_unmap_handovers(writer);
        if (writer->data)
            SYSTEM_CALL(MUNMAP, writer->mapping.start, writer->mapping.size);
        if (writer->scratch)
            SYSTEM_CALL(MUNMAP, writer->scratch, sizeof *writer->scratch);
    }
    if (session->ring_file.size)
        SYSTEM_CALL(MUNMAP, session->ring_file.start, session->ring_file.size);
    if (session->shared)
        SYSTEM_CALL(MUNMAP, session->shared, TRACE_RINGS_AT);
    if (session->process)
        SYSTEM_CALL(MUNMAP, session->process, sizeof *session->process);
    SYSTEM_CALL(MUNMAP, session, sizeof *session);
}

/* After mlockall(MCL_FUTURE), a new mapping would be filled in, and be counted against the program's own allowance.
 * One that grows is as locked as it was, so this maps a single page, unlocks it, and extends it. */
void *markpatch_trace_map_file(size_t size, int descriptor)
{
    int sharing = descriptor < 0 ? SYSTEM_PRIVATE_ANONYMOUS : SYSTEM_SHARED;
    long page = SYSTEM_CALL(MMAP, 0, 1, SYSTEM_READ_WRITE, sharing, descriptor), start;

    if (system_failed(page))
        return NULL;
    SYSTEM_CALL(MUNLOCK, page, 1);
    if (system_failed(start = SYSTEM_CALL(MREMAP, page, 1, size, MAY_MOVE))) {
        SYSTEM_CALL(MUNMAP, page, 1);
        if (start != SYSTEM_FORBIDDEN ||
            system_failed(start = SYSTEM_CALL(MMAP, 0, size, SYSTEM_READ_WRITE, sharing, descriptor)))
            return NULL;
    }
    SYSTEM_CALL(MADVISE, start, size, DONT_DUMP); /* a core dump would fill in every page */
    return (void *)start;
}

void *markpatch_trace_map(size_t size)
{
    return markpatch_trace_map_file(size, -1);
}

/* Whether each test of --where is of a span's duration or of its result. */
static bool tests_only_ends(const struct trace_configuration *configuration)
{
    for (uint32_t index = 0; index < configuration->step_count; index++) {
        const struct trace_step *step = &configuration->steps[index];
        bool is_of_end = step->field == FIELD_DURATION || step->field == FIELD_RESULT;

        if (step->kind == STEP_UNTESTABLE || (step->kind == STEP_TEST && !is_of_end))
            return false;
    }
    return true;
}

/* Checks the shared header, and copies what the session must not let another process change. */
static enum trace_fault read_header(struct trace_session *session)
{
    const struct trace_shared *shared = session->shared;
    uint32_t size = shared->ring_size, count = shared->ring_count;

    if (__builtin_memcmp(shared->magic, TRACE_MAGIC, sizeof shared->magic) != 0)
        return TRACE_NOT_BUFFERS;
    if (shared->version != TRACE_VERSION)
        return TRACE_OTHER_VERSION;
    if (size < 64 || size > 1u << 30 || size & (size - 1) || !count || count > TRACE_MAX_RINGS)
        return TRACE_NOT_BUFFERS;
    session->ring_size = size;
    session->ring_count = count;
    __builtin_memcpy(&session->configuration, &shared->configuration, sizeof session->configuration);
    if (session->configuration.step_count > TRACE_MAX_STEPS)
        return TRACE_NOT_BUFFERS;
    session->selects_events = session->configuration.step_count || session->configuration.wants_stacks;
    session->tests_only_ends = tests_only_ends(&session->configuration);
    return TRACE_NO_FAULT;
}

/* Points the session at the states of its rings: in the ring file, or in the shared file if `ring_file` is -1. */
static enum trace_fault find_rings(struct trace_session *session, int ring_file)
{
    size_t size = sizeof(struct trace_ring_file) + session->ring_count * sizeof(struct trace_ring);
    struct trace_ring_file *file;

    if (ring_file < 0) {
        session->ring_file = (struct system_span){(uintptr_t)session->shared, 0};
        session->rings = session->shared->rings;
        session->rings_used = &session->shared->rings_used;
        return TRACE_NO_FAULT;
    }
    if (!(file = markpatch_trace_map_file(size, ring_file)))
        return TRACE_NO_ROOM;
    session->ring_file = (struct system_span){(uintptr_t)file, size};
    session->rings = file->rings;
    session->rings_used = &file->rings_used;
    return TRACE_NO_FAULT;
}

enum trace_fault markpatch_trace_open(int buffers, int ring_file, const struct trace_host *host,
                                      struct trace_session **opened)
{
    struct trace_session *session = markpatch_trace_map(sizeof *session);
    enum trace_fault fault = TRACE_NO_ROOM;

    if (!session)
        return fault;
    if ((session->process = markpatch_trace_map(sizeof *session->process)) &&
        (session->shared = markpatch_trace_map_file(TRACE_RINGS_AT, buffers)))
        fault = read_header(session);
    if (!fault)
        fault = find_rings(session, ring_file);
    session->budget = budget();
    /* The first ring shows that rings can be mapped, and is ready should the program tighten its own limits. */
    if (!fault && !map_ring(session, 0))
        fault = TRACE_NO_ROOM;
    if (fault) {
        markpatch_trace_close(session);
        return fault;
    }
    SYSTEM_CALL(MADVISE, session->process, sizeof *session->process, WIPE_ON_FORK);
    session->pid_space = (uint32_t)host->pid_space;
    session->first_stack = host->first_stack;
    session->has_quick_key = host->capabilities & MACHINE_QUICK_KEY;
    session->clock.read = host->clock;
    session->clock.lead_ns = (uint64_t)host->clock_lead_ns[1] << 32 | host->clock_lead_ns[0];
    markpatch_trace_calibrate(&session->clock, session->shared->clocksource);
    session->clock.is_last_resort = host->is_clock_opaque; /* set after calibrating, as ptrace slows system calls */
    *opened = session;
    return TRACE_NO_FAULT;
}
