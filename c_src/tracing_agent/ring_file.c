/* Moves a process to a ring file of its own, before it drops its privileges.
 *
 * Whoever maps any part of a file can reach all of it with mremap. So every mapping of the old file must go: those
 * of this process's threads are replaced at the same addresses, and the rest are unmapped. The process makes the
 * new file itself, and the tool opens it through /proc. markpatch/tracing/buffers/ring_files.py is its side.
 */
#include "../recorder/quick.h"
#include "tracing_agent.h"

enum { CLOSE_ON_EXEC_AND_SEALABLE = 3, SHARED_LOCK = 1, MOVE_TO_ADDRESS = 3, SHARED_ANONYMOUS_FIXED = 0x31 };
enum { SETTLING_NS = 100000 }; /* This is longer than a reading of the clock lasts, or a store takes to be seen. */
enum { PATIENCE_NS = 1000000000 };

#define CALLS_FOR_A_NEW_FILE                                                                             \
    (FORBIDDEN(MEMFD_CREATE) | FORBIDDEN(FLOCK) | FORBIDDEN(READ) | FORBIDDEN(CLOSE) | FORBIDDEN(MMAP) | \
     FORBIDDEN(MREMAP))

/* Makes a new ring file and returns its mapping, or null. Any process of the trace could forge the tool's answer, so
 * the file itself must show that it is ready.
 * The lock lasts as long as any mapping, and tells the tool that the file is in use. */
static struct trace_ring_file *new_file(struct trace_session *session)
{
    struct trace_ring_file *file = NULL;
    uint32_t is_ready = 0;
    long descriptor;

    if (trace_is_over(session->shared) || !is_allowed(CALLS_FOR_A_NEW_FILE) ||
        (descriptor = SYSTEM_CALL(MEMFD_CREATE, "markpatch-rings", CLOSE_ON_EXEC_AND_SEALABLE)) < 0)
        return NULL;
    if (SYSTEM_CALL(FLOCK, descriptor, SHARED_LOCK) == 0 &&
        markpatch_ask_tool(session, REQUEST_RING_FILE + REQUEST_KINDS * (unsigned)descriptor))
        SYSTEM_CALL(READ, descriptor, &is_ready, sizeof is_ready);
    if (is_ready)
        file = markpatch_trace_map_file(session->ring_file.size, (int)descriptor);
    SYSTEM_CALL(CLOSE, descriptor);
    return file;
}

/* Returns whether a writer is in use, and is not one that the process has inherited through a fork. */
static bool is_of_this_process(const struct trace_session *session, const struct trace_writer *writer)
{
    return writer->data && writer->serial && is_in_own_process(session, writer);
}

static bool is_of_another_thread(const struct trace_session *session, const struct trace_writer *writer, uint32_t tid)
{
    return is_of_this_process(session, writer) && writer->tid != tid;
}

/* Waits for SETTLING_NS. */
static void settle(const struct trace_clock *clock)
{
    uint64_t until = markpatch_trace_monotonic_ns(clock) + SETTLING_NS;

    while (markpatch_trace_nap(clock, until))
        continue;
}

/* Waits until each other thread of this process has been seen outside a hit, or until the deadline. */
static void await_other_threads(const struct trace_session *session, uint32_t tid, uint64_t deadline)
{
    bool has_settled = false;

    for (const struct trace_writer *writer = session->writers; writer < writers_end(session); writer++) {
        if (!is_of_another_thread(session, writer, tid))
            continue;
        if (!has_settled)
            settle(&session->clock);
        has_settled = true;
        while (__atomic_load_n(&writer->hit, __ATOMIC_ACQUIRE) && markpatch_trace_nap(&session->clock, deadline))
            continue;
    }
}

/* Returns once no thread writes to a ring. The fast path does not look at `is_paused`, but it needs a fresh reading
 * of the clock, and only the slow path takes one. So the first wait is for the last readings, and the second for
 * the last hits that could use them. */
static void pause_hits(struct trace_session *session)
{
    struct trace_process *process = session->process;
    uint32_t tid = markpatch_trace_tid(session);
    uint64_t deadline;

    /* Pairs with the load in begin_claim, as the load of `claims` does with its addition. */
    while (__atomic_exchange_n(&process->is_paused, 1, __ATOMIC_SEQ_CST) && trace_has_clock(session) &&
           markpatch_trace_await_resumption(session))
        continue;
    if (!trace_has_clock(session)) /* Without a clock, nothing is being recorded. */
        return;
    deadline = markpatch_trace_monotonic_ns(&session->clock) + PATIENCE_NS;
    while (__atomic_load_n(&process->claims, __ATOMIC_SEQ_CST) && markpatch_trace_nap(&session->clock, deadline))
        continue;
    await_other_threads(session, tid, deadline);
    await_other_threads(session, tid, deadline);
}

static void resume_hits(struct trace_session *session)
{
    /* Pairs with the loads in record.c and writers.c. */
    __atomic_store_n(&session->process->is_paused, 0, __ATOMIC_RELEASE);
}

/* Puts a new mapping in the place of an old one of the same size. */
static bool move_over(long mapping, struct system_span old)
{
    if (system_failed(mapping))
        return false;
    if (!system_failed(SYSTEM_CALL(MREMAP, mapping, old.size, old.size, MOVE_TO_ADDRESS, old.start)))
        return true;
    SYSTEM_CALL(MUNMAP, mapping, old.size);
    return false;
}

/* Replaces a mapping with zeroed memory. The addresses stay mapped, as a thread may be about to use them. */
static bool blank(struct system_span span)
{
    return !system_failed(SYSTEM_CALL(MMAP, span.start, span.size, SYSTEM_READ_WRITE, SHARED_ANONYMOUS_FIXED, -1));
}

/* Unmaps a ring, and leaves its writer with no owner. Returns false if that fails. */
static bool unmap_ring(struct trace_session *session, struct trace_writer *writer)
{
    if (SYSTEM_CALL(MUNMAP, writer->mapping.start, writer->mapping.size) != 0)
        return false;
    session->budget += writer->mapping.size;
    writer->data = NULL;
    writer->serial = 0;
    writer->thread_pointer = 0;
    return true;
}

/* Moves the process to a new file. Each thread keeps its writer, with its open spans, and the number of its ring. */
static bool move_to(struct trace_session *session, struct trace_ring_file *file)
{
    for (uint32_t index = 0; index < session->ring_count; index++) {
        const struct trace_writer *writer = &session->writers[index];
        struct trace_ring *ring = &file->rings[index];

        if (!is_of_this_process(session, writer) || writer->ring->tid != writer->tid)
            continue;
        ring->pid = writer->ring->pid;
        ring->tid = writer->tid;
        ring->pid_space = writer->ring->pid_space;
        ring->size = writer->size;
        /* Pairs with the tool's load of the ring's state. */
        __atomic_store_n(&ring->state, RING_OWNED, __ATOMIC_RELEASE);
        __atomic_store_n(&file->rings_used, index + 1, __ATOMIC_RELAXED);
    }
    if (!move_over((long)file, session->ring_file))
        return false;
    for (uint32_t index = 0; index < session->ring_count; index++) {
        struct trace_writer *writer = &session->writers[index];

        if (!writer->data)
            continue;
        writer->limit = 0;
        if (writer->ring->tid ? !move_over(markpatch_trace_map_ring_again(session, index), writer->mapping)
                              : !unmap_ring(session, writer))
            return false;
    }
    return true;
}

/* Gives up every mapping of the ring file. The process's hits are counted as dropped from then on. */
static void go_without(struct trace_session *session)
{
    bool has_left = blank(session->ring_file);

    for (struct trace_writer *writer = session->writers; writer < writers_end(session); writer++) {
        if (!writer->data)
            continue;
        writer->anchor.ticks -= session->clock.window; /* This ends the fast path for the calling thread too. */
        has_left &= (is_of_this_process(session, writer) && blank(writer->mapping)) || unmap_ring(session, writer);
    }
    if (!has_left)
        trace_notice(session->shared, NOTICE_RING_FILE_KEPT);
}

/* Moves the process to a file, or with null leaves it without one. No signal handler may run meanwhile, since its hit
 * would wait for us. */
static void replace(struct trace_session *session, struct trace_ring_file *file)
{
    pause_hits(session);
    session->has_no_ring_file = !file || !move_to(session, file);
    session->process->has_own_ring_file = !session->has_no_ring_file;
    if (session->has_no_ring_file)
        go_without(session);
    resume_hits(session);
}

/* Returns whether the calling thread was interrupted in a hit, which would go on to write into the wrong file. */
static bool is_in_a_hit(const struct trace_session *session)
{
    uint32_t tid = markpatch_trace_tid(session);

    for (const struct trace_writer *writer = session->writers; writer < writers_end(session); writer++)
        if (is_of_this_process(session, writer) && writer->tid == tid && writer->hit)
            return true;
    return false;
}

bool markpatch_move_to_ring_file(struct trace_session *session, int descriptor)
{
    struct trace_ring_file *file;

    if (session->process->is_paused || session->process->claims || is_in_a_hit(session))
        return false;
    if ((file = markpatch_trace_map_file(session->ring_file.size, descriptor)))
        replace(session, file);
    return file;
}

void markpatch_replace_ring_file(struct trace_session *session, bool must_leave)
{
    struct trace_ring_file *file;
    struct saved_signals signals;

    /* A C library has each thread repeat a setuid in a signal handler. The one that began it is in no hit. */
    if (is_in_a_hit(session))
        return;
    file = new_file(session);
    if (!file && !must_leave)
        return;
    if (!file && !is_allowed(FORBIDDEN(MMAP))) {
        if (!session->process->has_own_ring_file)
            trace_notice(session->shared, NOTICE_RING_FILE_KEPT);
        return;
    }
    markpatch_block_signals(&signals);
    replace(session, file);
    markpatch_restore_signals(&signals);
}
