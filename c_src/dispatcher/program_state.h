/* Finds what must be kept around a call of a user's function, besides the general registers. */
#ifndef MARKPATCH_PROGRAM_STATE_H
#define MARKPATCH_PROGRAM_STATE_H

#include "dispatcher.h"

/* Notes how the assembly is to save the vector registers. The processor is asked only once. */
static void choose_state_saving(struct hit *hit)
{
    unsigned *cache = MARKPATCH_FOLLOW(unsigned *, markpatch_file.state_cache);
    unsigned known = __atomic_load_n(cache, __ATOMIC_RELAXED);

    if (!known)
        __atomic_store_n(cache, known = machine_vector_state(), __ATOMIC_RELAXED);
    hit->state_size = known & ~7u;
    hit->state_way = known & 7;
}

/* Returns the address of this thread's errno, or null if the file has no way to find it. */
static int *errno_address(void)
{
    const struct file *file = &markpatch_file;

    if (file->errno_function)
        return MARKPATCH_FOLLOW(int *(*)(void), file->errno_function)();
    if (file->errno_pointer)
        return ((int *(*)(void))(uintptr_t)file->errno_pointer)();
    if (file->errno_slot && *MARKPATCH_FOLLOW(void **, file->errno_slot))
        return markpatch_call_slot(MARKPATCH_FOLLOW(void *, file->errno_slot), MARKPATCH_FOLLOW(void *, file->got));
    return file->errno_offset ? (int *)(machine_thread_pointer() + (uintptr_t)file->errno_offset) : 0;
}

#endif
