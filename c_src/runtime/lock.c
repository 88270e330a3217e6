/* The registry's lock. It counts its own depth, as a recursive mutex cannot be unlocked after fork. */
#include <pthread.h>

#include "registry.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int cancel_state; /* the holder's */
static MARKPATCH_PER_THREAD volatile unsigned depth;

void markpatch_lock(void)
{
    if (depth++ == 0) {
        pthread_mutex_lock(&mutex);
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    }
}

void markpatch_unlock(void)
{
    if (depth == 1) {
        int ignored;

        pthread_setcancelstate(cancel_state, &ignored);
        pthread_mutex_unlock(&mutex);
    }
    depth--;
}

bool markpatch_holds_lock(void)
{
    return depth != 0;
}
