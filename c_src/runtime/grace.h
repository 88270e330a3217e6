/* Knows which threads are inside probes, and waits for them. models/grace.pml is its model. */
#ifndef MARKPATCH_GRACE_H
#define MARKPATCH_GRACE_H

#include <stdbool.h>

#include "internal.h"

/* The record of one thread that has hit a marker. It has cache lines of its own. */
struct reader {
    _Alignas(128) unsigned long state; /* counts entries and exits, so is odd inside a hit */
    int *error;                        /* the thread's errno */
    int owner;                         /* a thread id, or 0 if the record is free */
};

#pragma GCC visibility push(hidden)

extern MARKPATCH_PER_THREAD struct reader *markpatch_reader;
extern bool markpatch_has_membarrier;

/* Finds out whether the kernel has membarrier, and registers for it. */
void markpatch_grace_start(void);
/* In a forked child, frees the records of the threads that it does not have. */
void markpatch_grace_forked(void);
/* Gives this thread a record, or returns null if memory is short. It keeps errno, and is safe in a signal handler. */
struct reader *markpatch_claim_reader(void);
/* Returns whether this thread is inside a hit. */
bool markpatch_in_probe(void);
/* Returns 0 once every hit that began before the call has ended, or -errno. */
int markpatch_await_readers(void);
/* Makes every thread see the sites and probes as they are now. */
void markpatch_sync_threads(void);

#pragma GCC visibility pop

#endif
