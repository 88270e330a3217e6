/* Finds a writer for a hit whose thread seems to be in another hit already.
 *
 * Either a signal handler has interrupted that hit, which will go on, or a handler has jumped out of it. A hit that may
 * go on keeps its writer, and the new hit takes an inner one.
 */
#include <markpatch/notes.h>

#include "event.h"
#include "quick.h"

enum { MOST_NESTED = 4, ON_SIGNAL_STACK = 1 };
enum { LARGEST_STACK = 128 << 20 }; /* The kernel keeps at least this much free below the first thread's stack. */

/* The kernel's stack_t. */
struct signal_stack {
    uintptr_t start;
    int flags;
    size_t size;
};

/* Whether an earlier hit of this thread may still be running. A hit keeps a word on its stack that holds its own
 * address. If a signal handler has jumped out of the hit, that word is usually overwritten soon. */
static MARKPATCH_UNCHECKED bool is_under_way(const struct trace_session *session, const uintptr_t *earlier,
                                             const uintptr_t *hit)
{
    if (!earlier || earlier == hit)
        return false;
    if (!trace_can_check_memory(session))
        return true;
    return system_can_read((uintptr_t)earlier) && *earlier == (uintptr_t)earlier;
}

/* Returns the stack that a writer's thread began on. A C library puts a thread's stack between a guard page and the
 * thread pointer. */
static struct system_span find_own_stack(const struct trace_session *session, const struct trace_writer *writer)
{
    uintptr_t top = writer->thread_pointer, low = top & -(uintptr_t)SYSTEM_SMALLEST_PAGE;

    if (writer->tid == writer->ring->pid)
        return (struct system_span){session->first_stack - LARGEST_STACK, LARGEST_STACK};
    while (low && top - low < LARGEST_STACK && system_can_read(low - 1))
        low -= SYSTEM_SMALLEST_PAGE;
    return (struct system_span){low, top - low};
}

static bool is_within(struct system_span span, const uintptr_t *word)
{
    return (uintptr_t)word - span.start < span.size;
}

static bool may_be_on_signal_stack(void)
{
    struct signal_stack stack = {0, 0, 0};

    return SYSTEM_CALL(SIGALTSTACK, 0, &stack) != 0 || stack.flags & ON_SIGNAL_STACK;
}

/* Ends the hits that lie below a new one on the thread's own stack, since their frames are gone. Returns the first
 * writer that this frees, or null. On any other stack, a hit may be that of a coroutine which has been preempted. */
static struct trace_writer *end_abandoned_hits(const struct trace_session *session, struct trace_writer *outermost,
                                               const uintptr_t *hit)
{
    struct trace_writer *freed = NULL;

    if (!outermost->own_stack.size)
        outermost->own_stack = find_own_stack(session, outermost);
    if (!is_within(outermost->own_stack, hit) || may_be_on_signal_stack())
        return NULL;
    for (struct trace_writer *writer = outermost; writer; writer = writer->inner) {
        if (is_within(outermost->own_stack, writer->hit) && writer->hit < hit) {
            end_hit(writer, writer->ring);
            freed = freed ? freed : writer;
        }
    }
    return freed;
}

struct trace_writer *markpatch_trace_idle_writer(struct trace_session *session, struct trace_writer *outermost,
                                                 const uintptr_t *hit)
{
    struct trace_writer *writer = outermost;

    for (int depth = 1; writer && is_under_way(session, writer->hit, hit); depth++) {
        if (!writer->inner && depth < MOST_NESTED)
            writer->inner = markpatch_trace_claim(session, writer->tid, true);
        writer = writer->inner;
    }
    return writer ? writer : end_abandoned_hits(session, outermost, hit);
}
