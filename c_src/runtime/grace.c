/* Keeps a record for each thread that hits markers, and waits until the hits under way have ended: a grace period.
 *
 * A record outlives its thread, and is reused once the kernel says that the thread is gone.
 * A thread-specific destructor would need pthread_setspecific, which may allocate, and would
 * miss hits in later destructors.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "grace.h"

enum { BARRIER = 1 << 3, REGISTER_BARRIER = 1 << 4, SYNC_CORE = 1 << 5, REGISTER_SYNC_CORE = 1 << 6 };
enum { FREE = 0, FOR_EVER = -1 }; /* special values of a record's owner */
enum { BLOCK_READERS = 127, SPINS = 2000, SHORTEST_SLEEP_NS = 10000, LONGEST_SLEEP_NS = 2000000 };

struct block {
    struct reader readers[BLOCK_READERS];
    struct block *next;
};

MARKPATCH_PER_THREAD struct reader *markpatch_reader;
bool markpatch_has_membarrier;

static bool has_sync_core;
static pid_t process;
static struct block first_block, *blocks = &first_block;

/* This load pairs with the exchange in add_block. */
#define EACH_READER(reader)                                                                           \
    for (struct block *block = __atomic_load_n(&blocks, __ATOMIC_SEQ_CST); block; block = block->next) \
        for (struct reader *reader = block->readers; reader < block->readers + BLOCK_READERS; reader++)

static int membarrier(int command)
{
    return syscall(SYS_membarrier, command, 0, 0) == 0 ? 0 : -errno;
}

void markpatch_grace_start(void)
{
    const char *forced = secure_getenv("MARKPATCH_NO_MEMBARRIER");

    process = getpid();
    if (forced && strcmp(forced, "1") == 0)
        return;
    markpatch_has_membarrier = membarrier(REGISTER_BARRIER) == 0 && membarrier(BARRIER) == 0;
    has_sync_core = membarrier(REGISTER_SYNC_CORE) == 0;
}

void markpatch_grace_forked(void)
{
    process = getpid();
    EACH_READER(reader) {
        if (reader == markpatch_reader)
            __atomic_store_n(&reader->owner, process, __ATOMIC_RELAXED);
        else if (__atomic_load_n(&reader->owner, __ATOMIC_RELAXED) != FREE)
            __atomic_store_n(&reader->owner, FREE, __ATOMIC_RELAXED);
    }
}

/* Frees a record whose thread has ended, and returns whether it did. */
static bool free_if_abandoned(struct reader *reader)
{
    int owner = __atomic_load_n(&reader->owner, __ATOMIC_RELAXED);

    /* The exchange pairs with the one in claim_free. */
    return owner > 0 && syscall(SYS_tgkill, process, owner, 0) != 0 && errno == ESRCH && getpid() == process &&
           __atomic_compare_exchange_n(&reader->owner, &owner, FREE, false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED);
}

/* Takes a free record for a thread, or returns null if there is none. */
static struct reader *claim_free(int owner)
{
    EACH_READER(reader) {
        int expected = FREE;

        /* Pairs with the load of owner in await_reader: a writer that passes over this record
         * as free has already unlinked its probe, as far as this thread can see. */
        if (__atomic_load_n(&reader->owner, __ATOMIC_RELAXED) == FREE &&
            __atomic_compare_exchange_n(&reader->owner, &expected, owner, false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED))
            return reader;
    }
    return NULL;
}

/* Maps more records, and returns whether that worked. */
static bool add_block(void)
{
    struct block *block = mmap(NULL, sizeof *block, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (block == MAP_FAILED)
        return false;
    block->next = __atomic_load_n(&blocks, __ATOMIC_RELAXED);
    /* Pairs with the load in EACH_READER. */
    while (!__atomic_compare_exchange_n(&blocks, &block->next, block, false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED))
        continue;
    return true;
}

/* Returns the thread's id, from the name that the C library gives its CPU clock. This needs no system call, which a
 * seccomp filter might kill for, and in a child of vfork it gives the parent's thread. */
static int own_thread_id(void)
{
    clockid_t clock;

    return pthread_getcpuclockid(pthread_self(), &clock) == 0 ? ~clock >> 3 : FOR_EVER;
}

struct reader *markpatch_claim_reader(void)
{
    int saved = errno;
    int owner = own_thread_id();
    struct reader *claimed;

    while (!(claimed = claim_free(owner))) {
        unsigned freed = 0;

        EACH_READER(reader)
            freed += free_if_abandoned(reader);
        /* Growing after a poor sweep keeps the next thread from having to sweep again. */
        if (freed < BLOCK_READERS / 4 && !add_block() && !freed)
            break;
    }
    if (claimed) {
        /* The last owner may have ended inside a probe. Both pair with the release stores in
         * markpatch_hit and the loads in await_reader, passing that owner's exit on to a writer. */
        unsigned long state = __atomic_load_n(&claimed->state, __ATOMIC_ACQUIRE);

        __atomic_store_n(&claimed->state, state + (state & 1), __ATOMIC_RELEASE);
        __atomic_store_n(&claimed->error, &errno, __ATOMIC_RELAXED);
        /* Pairs with a signal handler's load of the pointer in markpatch_hit. */
        __atomic_signal_fence(__ATOMIC_RELEASE);
        __atomic_store_n(&markpatch_reader, claimed, __ATOMIC_RELAXED);
    }
    errno = saved;
    return claimed;
}

bool markpatch_in_probe(void)
{
    struct reader *reader = __atomic_load_n(&markpatch_reader, __ATOMIC_RELAXED);

    return reader && (__atomic_load_n(&reader->state, __ATOMIC_RELAXED) & 1);
}

/* Waits until a thread has left the hit that it is in now, if any. */
static void await_reader(struct reader *reader)
{
    /* Pairs with the entry in markpatch_hit: we see it, or that hit sees the probe unlinked. */
    unsigned long state = __atomic_load_n(&reader->state, __ATOMIC_SEQ_CST);
    struct timespec pause = {0, SHORTEST_SLEEP_NS};
    unsigned spins = 0;

    /* The load of state pairs with the exit in markpatch_hit, and that of owner with claim_free. */
    while ((state & 1) && __atomic_load_n(&reader->state, __ATOMIC_ACQUIRE) == state &&
           __atomic_load_n(&reader->owner, __ATOMIC_SEQ_CST) != FREE) {
        if (spins < SPINS) {
            spins++;
            continue;
        }
        nanosleep(&pause, NULL);
        if (pause.tv_nsec < LONGEST_SLEEP_NS)
            pause.tv_nsec *= 2;
        else
            free_if_abandoned(reader);
    }
}

int markpatch_await_readers(void)
{
    /* Pairs with the compiler barrier in markpatch_hit, which it turns into a full one. */
    int cancel_state, error = markpatch_has_membarrier ? membarrier(BARRIER) : 0;

    if (error)
        return error;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    EACH_READER(reader)
        await_reader(reader);
    pthread_setcancelstate(cancel_state, &cancel_state);
    return 0;
}

void markpatch_sync_threads(void)
{
    /* Pairs with other cores' instruction fetch, and with their plain loads of slots and of hook. */
    if ((!has_sync_core || membarrier(SYNC_CORE) != 0) && markpatch_has_membarrier)
        membarrier(BARRIER);
}
