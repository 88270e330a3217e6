/* Finds the calling thread's ring when record.c cannot tell it at a glance.
 *
 * Only gettid says for certain which thread this is. A later hit is taken to be the same thread's if it
 * has the same thread pointer and stack, and the C library's copy of the id is unchanged: a new thread
 * usually inherits the other two from one that has ended. A thread with no such copy asks at every hit.
 */
#include <markpatch/notes.h>

#include "choosing.h"

enum { SET_MASK = 2, CURRENT_DIRECTORY = -100, SAME_STACK = 16 << 10, MOST_NESTED = 4, MOST_TRIES = 64 };

uint32_t markpatch_trace_pid_space(const struct trace_session *session)
{
    char link[32] = ""; /* such as pid:[4026531836] */
    uint32_t inode = 0;

    SYSTEM_CALL(READLINKAT, CURRENT_DIRECTORY, "/proc/self/ns/pid", link, sizeof link - 1);
    for (const char *digit = link + 5; *digit >= '0' && *digit <= '9'; digit++)
        inode = 10 * inode + (uint32_t)(*digit - '0');
    return inode ? inode : session->pid_space;
}

static uint32_t own_serial(struct trace_session *session)
{
    uint32_t serial = __atomic_load_n(session->serial, __ATOMIC_RELAXED), fresh;

    if (serial)
        return serial;
    fresh = __atomic_add_fetch(&session->shared->serials, 1, __ATOMIC_RELAXED);
    return __atomic_compare_exchange_n(session->serial, &serial, fresh, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)
               ? fresh
               : serial;
}

static bool take_ring(struct trace_session *session, uint32_t index)
{
    struct trace_shared *shared = session->shared;
    uint32_t *state = &shared->rings[index].state, expected = RING_FREE, used;

    /* Pairs with the tool's store of the state in Buffers.free. */
    if (!__atomic_compare_exchange_n(state, &expected, RING_CLAIMED, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
        return false;
    if (!markpatch_trace_ready_ring(session, index)) {
        __atomic_store_n(state, RING_FREE, __ATOMIC_RELAXED);
        return false;
    }
    used = __atomic_load_n(&shared->rings_used, __ATOMIC_RELAXED);
    while (used <= index && !__atomic_compare_exchange_n(&shared->rings_used, &used, index + 1, true, __ATOMIC_RELAXED,
                                                         __ATOMIC_RELAXED))
        continue;
    return true;
}

static void own(struct trace_session *session, struct trace_writer *writer, uint32_t tid, bool is_inner)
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
    writer->open_spans = 0;
    writer->has_forgotten = false;
    if (writer->handovers)
        markpatch_trace_unmap_handovers(writer);
    writer->limit = ring->head;
    ring->pid = (uint32_t)SYSTEM_CALL(GETPID, 0);
    ring->pid_space = markpatch_trace_pid_space(session);
    ring->size = writer->size;
    __atomic_store_n(&ring->tid, tid, __ATOMIC_RELAXED);
    __atomic_store_n(&ring->state, RING_OWNED, __ATOMIC_RELEASE); /* pairs with the tool's load in Buffers.owned */
}

/* A free ring, and for choice one that this process has mapped already. */
static int free_ring(const struct trace_session *session)
{
    int found = -1;

    for (int index = 0; index < (int)session->ring_count; index++) {
        if (__atomic_load_n(&session->shared->rings[index].state, __ATOMIC_RELAXED) != RING_FREE)
            continue;
        if (__atomic_load_n(&session->writers[index].data, __ATOMIC_RELAXED))
            return index;
        found = found < 0 ? index : found;
    }
    return found;
}

static struct trace_writer *claim(struct trace_session *session, uint32_t tid, bool is_inner)
{
    struct trace_writer *writer = NULL;
    uint64_t all = UINT64_MAX, before;
    int index;

    for (int tries = 0; !writer && tries < MOST_TRIES && (index = free_ring(session)) >= 0; tries++) {
        /* A handler that jumped out of here would leave the ring claimed for good. */
        SYSTEM_CALL(SIGPROCMASK, SET_MASK, &all, &before, sizeof all);
        if (take_ring(session, (uint32_t)index))
            own(session, writer = &session->writers[index], tid, is_inner);
        SYSTEM_CALL(SIGPROCMASK, SET_MASK, &before, 0, sizeof before);
    }
    return writer;
}

static struct trace_writer *writer_of(struct trace_session *session, uint32_t tid)
{
    uint32_t serial = own_serial(session), used = __atomic_load_n(&session->shared->rings_used, __ATOMIC_RELAXED);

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

/* Where the thread's control block has its id, or null. The search starts at the thread pointer. */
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

/* Takes in a place that is near those seen so far. One that is far off may be on a child's stack next time. */
static void learn_stack(struct trace_writer *writer, uintptr_t place)
{
    uintptr_t low = writer->stack_low, high = low + writer->stack_size;

    if (!writer->stack_size || place + SAME_STACK < low || place > high + SAME_STACK)
        low = high = place;
    writer->stack_size = 0;
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with the loads of a signal handler's hit */
    writer->stack_low = place < low ? place : low;
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* the same */
    writer->stack_size = (place < high ? high : place + 1) - writer->stack_low;
}

struct trace_writer *markpatch_trace_find_writer(struct trace_session *session, uintptr_t thread_pointer, uintptr_t sp)
{
    uint32_t tid = (uint32_t)SYSTEM_CALL(GETTID, 0);
    struct trace_writer *writer = writer_of(session, tid);

    if (!writer && !(writer = claim(session, tid, false)))
        return NULL;
    if (writer->thread_pointer != thread_pointer) {
        writer->stack_size = 0;
        writer->tid_word = find_tid_word(thread_pointer, tid);
        __atomic_store_n(&writer->thread_pointer, thread_pointer, __ATOMIC_RELAXED);
    }
    if (writer->tid_word) {
        learn_stack(writer, sp);
        __atomic_store_n(&session->recent[trace_bucket(thread_pointer)], writer, __ATOMIC_RELAXED);
    }
    return writer;
}

/* A hit keeps its own address in its word. If a handler has jumped out of it, that is overwritten
 * before long, or a new hit has the very same word. */
static MARKPATCH_UNCHECKED bool is_under_way(const uintptr_t *earlier, const uintptr_t *hit)
{
    return earlier && earlier != hit && system_can_read((uintptr_t)earlier) && *earlier == (uintptr_t)earlier;
}

struct trace_writer *markpatch_trace_idle_writer(struct trace_session *session, struct trace_writer *writer,
                                                 const uintptr_t *hit)
{
    for (int depth = 1; writer && is_under_way(writer->hit, hit); depth++) {
        if (!writer->inner && depth < MOST_NESTED)
            writer->inner = claim(session, writer->tid, true);
        writer = writer->inner;
    }
    return writer;
}

void markpatch_trace_doubt_thread(struct trace_session *session)
{
    struct trace_writer *writer = writer_of(session, (uint32_t)SYSTEM_CALL(GETTID, 0));

    if (writer)
        writer->stack_size = 0;
}
