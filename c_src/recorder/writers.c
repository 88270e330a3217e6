/* Finds the calling thread's ring when the quick test in quick.h fails.
 *
 * Only gettid says for certain which thread this is. A later hit is taken to be the same thread's if it
 * has the same thread pointer and stack, and the C library's copy of the id is unchanged: a new thread
 * often reuses the first two from one that has ended. A thread with no such copy asks at every hit.
 * Where a seccomp filter forbids gettid, that copy is all that there is to go by.
 */
#include <markpatch/notes.h>

#include "event.h"

enum { SET_MASK = 2, CURRENT_DIRECTORY = -100, SAME_STACK = 16 << 10, MOST_TRIES = 64 };
enum { SPARE_RINGS = 16, LEAST_UNMISTAKABLE_TID = 256, PATIENCE_NS = 2000000000 };
enum claim_outcome { CLAIM_WON, CLAIM_LOST, CLAIM_UNMAPPED };

__attribute__((weak)) void markpatch_block_signals(struct saved_signals *saved)
{
    uint64_t all = UINT64_MAX;

    saved->is_saved = SYSTEM_CALL(SIGPROCMASK, SET_MASK, &all, &saved->mask, sizeof all) == 0;
}

__attribute__((weak)) void markpatch_restore_signals(const struct saved_signals *saved)
{
    if (saved->is_saved)
        SYSTEM_CALL(SIGPROCMASK, SET_MASK, &saved->mask, 0, sizeof saved->mask);
}

/* Returns where the C library keeps the id of the thread with this thread pointer, if some thread has shown that. */
static const uint32_t *known_tid_word(const struct trace_ids *ids, uintptr_t thread_pointer)
{
    /* Pairs with the store in learn_ids. */
    uintptr_t learnt_from = __atomic_load_n(&ids->learnt_from, __ATOMIC_ACQUIRE);

    if (!thread_pointer || !learnt_from || (thread_pointer != learnt_from && !ids->holds_for_all))
        return NULL;
    return (const uint32_t *)(thread_pointer + (uintptr_t)ids->tid_offset);
}

MARKPATCH_UNCHECKED uint32_t markpatch_trace_tid(const struct trace_session *session)
{
    long tid = SYSTEM_CALL(GETTID, 0);
    const uint32_t *word;

    if (!system_failed(tid))
        return (uint32_t)tid;
    word = known_tid_word(&session->ids, machine_thread_key(session->has_quick_key));
    return word ? *word : 0;
}

/* Returns the process's id, or 0 if that cannot be told. Without getpid it is the id of the first thread, or in a
 * forked child that of the thread which has the first thread's pointer. */
static uint32_t own_pid(struct trace_session *session, uint32_t tid)
{
    const struct trace_ids *ids = &session->ids;
    long answer = SYSTEM_CALL(GETPID, 0);
    uint32_t pid = system_failed(answer) ? session->process->pid : (uint32_t)answer;

    if (!pid && ids->first_thread && ids->first_thread == machine_thread_key(session->has_quick_key))
        pid = tid == ids->first_tid ? 0 : tid; /* a raw clone leaves the parent's id there */
    if (!session->process->pid)
        session->process->pid = pid;
    return pid;
}

bool markpatch_trace_await_resumption(const struct trace_session *session)
{
    uint64_t deadline = markpatch_trace_monotonic_ns(&session->clock) + PATIENCE_NS;

    /* Pairs with the store in resume_hits. */
    while (__atomic_load_n(&session->process->is_paused, __ATOMIC_ACQUIRE))
        if (!markpatch_trace_nap(&session->clock, deadline))
            return false;
    return true;
}

/* Keeps the ring file as it is until end_claim. */
static bool begin_claim(struct trace_session *session)
{
    struct trace_process *process = session->process;

    do {
        /* Both pair with those of pause_hits: it sees this claim, or this sees the pause. */
        __atomic_fetch_add(&process->claims, 1, __ATOMIC_SEQ_CST);
        if (!__atomic_load_n(&process->is_paused, __ATOMIC_SEQ_CST))
            return true;
        __atomic_fetch_sub(&process->claims, 1, __ATOMIC_RELAXED);
    } while (markpatch_trace_await_resumption(session));
    return false;
}

static void end_claim(struct trace_session *session)
{
    __atomic_fetch_sub(&session->process->claims, 1, __ATOMIC_RELEASE); /* pairs with the load in pause_hits */
}

uint32_t markpatch_trace_pid_space(const struct trace_session *session)
{
    char link[32] = ""; /* such as pid:[4026531836] */
    uint32_t inode = 0;

    SYSTEM_CALL(READLINKAT, CURRENT_DIRECTORY, "/proc/self/ns/pid", link, sizeof link - 1);
    for (const char *digit = link + 5; *digit >= '0' && *digit <= '9'; digit++)
        inode = 10 * inode + (uint32_t)(*digit - '0');
    return inode ? inode : session->pid_space;
}

/* Returns the number that tells this process from the others of the trace. It takes one at its first hit. */
static uint32_t own_serial(struct trace_session *session)
{
    uint32_t *place = &session->process->serial, serial = __atomic_load_n(place, __ATOMIC_RELAXED), fresh;

    if (serial)
        return serial;
    fresh = __atomic_add_fetch(&session->shared->serials, 1, __ATOMIC_RELAXED);
    if (__atomic_compare_exchange_n(place, &serial, fresh, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        return fresh;
    return serial;
}

/* Tries to claim the ring at an index, and maps it if need be. */
static enum claim_outcome take_ring(struct trace_session *session, uint32_t index)
{
    uint32_t *state = &session->rings[index].state, expected = RING_FREE, used;

    /* Pairs with the tool's store of the state as it frees the ring. */
    if (!__atomic_compare_exchange_n(state, &expected, RING_CLAIMED, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
        return CLAIM_LOST;
    if (!markpatch_trace_ready_ring(session, index)) {
        __atomic_store_n(state, RING_FREE, __ATOMIC_RELAXED);
        return CLAIM_UNMAPPED;
    }
    used = __atomic_load_n(session->rings_used, __ATOMIC_RELAXED);
    while (used <= index && !__atomic_compare_exchange_n(session->rings_used, &used, index + 1, true, __ATOMIC_RELAXED,
                                                         __ATOMIC_RELAXED))
        continue;
    return CLAIM_WON;
}

/* Resets the writer of a claimed ring for a thread, and tells the tool who owns the ring. */
static void own(struct trace_session *session, struct trace_writer *writer, uint32_t pid, uint32_t tid, bool is_inner)
{
    struct trace_ring *ring = writer->ring;

    __atomic_store_n(&writer->thread_pointer, 0, __ATOMIC_RELAXED);
    __atomic_store_n(&writer->is_inner, is_inner, __ATOMIC_RELAXED);
    __atomic_store_n(&writer->tid, tid, __ATOMIC_RELAXED);
    __atomic_store_n(&writer->serial, own_serial(session), __ATOMIC_RELAXED);
    writer->stack_size = 0;
    writer->tid_word = NULL;
    writer->hit = NULL;
    writer->inner = NULL;
    writer->own_stack.size = 0;
    if (writer->scratch)
        span_clear(&writer->scratch->spans);
    writer->has_forgotten = writer->has_forgotten_unwanted = writer->has_gap = false;
    if (writer->handovers)
        markpatch_trace_unmap_handovers(writer);
    writer->limit = ring->head;
    ring->pid = pid;
    ring->pid_space = markpatch_trace_pid_space(session);
    ring->size = writer->size;
    __atomic_store_n(&ring->tid, tid, __ATOMIC_RELAXED);
    __atomic_store_n(&ring->state, RING_OWNED, __ATOMIC_RELEASE); /* pairs with the tool's load of the state */
}

/* Returns the index of a free ring, or -1. One that this process has mapped already is preferred. */
static int free_ring(const struct trace_session *session)
{
    int found = -1;

    for (int index = 0; index < (int)session->ring_count; index++) {
        if (__atomic_load_n(&session->rings[index].state, __ATOMIC_RELAXED) != RING_FREE)
            continue;
        if (__atomic_load_n(&session->writers[index].data, __ATOMIC_RELAXED))
            return index;
        found = found < 0 ? index : found;
    }
    return found;
}

struct trace_writer *markpatch_trace_claim(struct trace_session *session, uint32_t tid, bool is_inner)
{
    struct trace_writer *writer = NULL;
    enum claim_outcome outcome = CLAIM_LOST;
    struct saved_signals signals;
    uint32_t pid;
    int index;

    if (free_ring(session) < 0 || !(pid = own_pid(session, tid)))
        return NULL;
    markpatch_block_signals(&signals); /* a handler that jumped out of here would leave the ring claimed for good */
    if (begin_claim(session)) {
        for (int tries = 0; outcome == CLAIM_LOST && tries < MOST_TRIES && (index = free_ring(session)) >= 0; tries++)
            if ((outcome = take_ring(session, (uint32_t)index)) == CLAIM_WON)
                own(session, writer = &session->writers[index], pid, tid, is_inner);
        end_claim(session);
    }
    markpatch_restore_signals(&signals);
    return writer;
}

/* Returns the writer that a thread of this process has already, or null. Inner writers do not count. */
static struct trace_writer *writer_of(struct trace_session *session, uint32_t tid)
{
    uint32_t serial = own_serial(session), used = __atomic_load_n(session->rings_used, __ATOMIC_RELAXED);

    for (uint32_t index = 0; index < used && index < session->ring_count; index++) {
        struct trace_writer *writer = &session->writers[index];

        if (__atomic_load_n(&writer->tid, __ATOMIC_RELAXED) == tid &&
            __atomic_load_n(&writer->serial, __ATOMIC_RELAXED) == serial &&
            !__atomic_load_n(&writer->is_inner, __ATOMIC_RELAXED) &&
            __atomic_load_n(&writer->ring->tid, __ATOMIC_RELAXED) == tid)
            return writer;
    }
    return NULL;
}

/* Returns where the thread's control block has its id, or null. The search starts at the thread pointer. */
static MARKPATCH_UNCHECKED const uint32_t *find_tid_word(uintptr_t thread_pointer, uint32_t tid)
{
    const int step = MACHINE_CONTROL_BLOCK < 0 ? -1 : 1;
    const uint32_t *word = (const uint32_t *)(thread_pointer & ~(uintptr_t)3) - (step < 0);
    uintptr_t good_page = 0;

    for (int left = step * MACHINE_CONTROL_BLOCK / 4; left; left--, word += step) {
        uintptr_t page = (uintptr_t)word / SYSTEM_SMALLEST_PAGE;

        if ((page != good_page || !page) && !system_can_read((uintptr_t)word))
            break;
        good_page = page;
        if (*word == tid)
            return word;
    }
    return NULL;
}

/* Notes where the C library keeps a thread's id, relative to the thread pointer. That offset is trusted for other
 * threads only if the id is too large to have been found there by chance. */
static void learn_ids(struct trace_ids *ids, const struct trace_writer *writer, uintptr_t thread_pointer)
{
    bool is_unmistakable = writer->tid >= LEAST_UNMISTAKABLE_TID;

    if (writer->tid == writer->ring->pid && !ids->first_thread) {
        ids->first_tid = writer->tid;
        ids->first_thread = thread_pointer;
    }
    if (ids->holds_for_all || (ids->learnt_from && !is_unmistakable))
        return;
    ids->tid_offset = (intptr_t)((uintptr_t)writer->tid_word - thread_pointer);
    ids->holds_for_all = is_unmistakable;
    __atomic_store_n(&ids->learnt_from, thread_pointer, __ATOMIC_RELEASE); /* pairs with the load in known_tid_word */
}

/* Widens the thread's known stack to an address that is near it. A distant address starts the range anew, since what
 * lies between may be a child's stack. */
static void learn_stack(struct trace_writer *writer, uintptr_t place)
{
    uintptr_t low = writer->stack_low, high = low + writer->stack_size;

    if (!writer->stack_size || place + SAME_STACK < low || place > high + SAME_STACK)
        low = high = place;
    writer->stack_size = 0;
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with the loads of a signal handler's hit */
    writer->stack_low = place < low ? place : low;
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with those loads too */
    writer->stack_size = (place < high ? high : place + 1) - writer->stack_low;
}

struct trace_writer *markpatch_trace_find_writer(struct trace_session *session, uintptr_t thread_pointer, uintptr_t sp)
{
    uint32_t tid = markpatch_trace_tid(session);
    struct trace_writer *writer;

    if (!tid || (!(writer = writer_of(session, tid)) && !(writer = markpatch_trace_claim(session, tid, false))))
        return NULL;
    if (writer->thread_pointer != thread_pointer) {
        writer->stack_size = writer->own_stack.size = 0;
        if (trace_forbidden(session) & FORBIDDEN(GETTID))
            writer->tid_word = known_tid_word(&session->ids, thread_pointer);
        else if ((writer->tid_word = find_tid_word(thread_pointer, tid)))
            learn_ids(&session->ids, writer, thread_pointer);
        __atomic_store_n(&writer->thread_pointer, thread_pointer, __ATOMIC_RELAXED);
    }
    if (writer->tid_word) {
        learn_stack(writer, sp);
        __atomic_store_n(&session->recent[trace_stack_bucket(sp)], writer, __ATOMIC_RELAXED);
    }
    return writer;
}

void markpatch_trace_doubt_thread(struct trace_session *session)
{
    struct trace_writer *writer = writer_of(session, markpatch_trace_tid(session));

    if (writer)
        writer->stack_size = 0;
}

/* Maps a writer's memory for --where and --stack ahead of its first use. */
static void add_scratch(const struct trace_session *session, struct trace_writer *writer)
{
    if (session->selects_events && !writer->scratch)
        writer->scratch = markpatch_trace_map(sizeof *writer->scratch);
}

/* Maps some free rings, for threads that start once a seccomp filter forbids mapping. */
static void map_spare_rings(struct trace_session *session)
{
    for (uint32_t index = 0, count = 0; index < session->ring_count && count < SPARE_RINGS; index++) {
        if (take_ring(session, index) != CLAIM_WON)
            continue;
        add_scratch(session, &session->writers[index]);
        /* Pairs with the exchange in take_ring. */
        __atomic_store_n(&session->rings[index].state, RING_FREE, __ATOMIC_RELEASE);
        count++;
    }
}

void markpatch_trace_prepare_threads(struct trace_session *session, uintptr_t forbidden)
{
    struct trace_writer *writer;

    if (!trace_has_clock(session) || session->has_no_ring_file)
        return;
    session->pid_space = markpatch_trace_pid_space(session);
    writer = markpatch_trace_find_writer(session, machine_thread_key(session->has_quick_key), (uintptr_t)&writer);
    if (writer)
        add_scratch(session, writer);
    if (forbidden & FORBIDDEN(COUNTER)) /* then no more will be recorded */
        return;
    if (forbidden & (FORBIDDEN(MMAP) | FORBIDDEN(MREMAP)) && begin_claim(session)) {
        map_spare_rings(session);
        end_claim(session);
    }
}
