/* Code that every marked module needs, whether it was built with markpatch.h or patched with the probe dispatcher.
 * Internal. */
#ifndef MARKPATCH_DUTIES_H
#define MARKPATCH_DUTIES_H

#include "notes.h"

/* Returns whether the built-in probe should print a hit: the tool wants the marker on, and chose no other probe. */
MARKPATCH_INLINE int markpatch_wants_print(struct markpatch_marker *marker, markpatch_call *call)
{
    return call == marker->idle && __atomic_load_n(&marker->wish, __ATOMIC_RELAXED) != MARKPATCH_WISH_OFF &&
           !__atomic_load_n(&marker->run_inline, __ATOMIC_RELAXED);
}

/* Returns the marker's hook, or null. Call this before markpatch_wants_print, so that it sees a current wish. */
MARKPATCH_INLINE markpatch_hook *markpatch_hook_of(struct markpatch_marker *marker)
{
    /* Pairs with the runtime's release store of hook, which follows hook_data and wish. */
    return __atomic_load_n(&marker->hook, __ATOMIC_ACQUIRE);
}

/* Returns whether the module contains a runtime that has started, and stores that runtime's listener in `found`. */
MARKPATCH_INLINE MARKPATCH_UNCHECKED int markpatch_take_listener(const struct markpatch_loaded *module, void *found)
{
    markpatch_listener **place = markpatch_find_listener(module);
    /* Pairs with the runtime's store of its listener: see markpatch_announce. */
    markpatch_listener *listener = place ? __atomic_load_n(place, __ATOMIC_SEQ_CST) : MARKPATCH_NULL;

    *MARKPATCH_CAST(markpatch_listener **, found) = listener;
    return listener != MARKPATCH_NULL;
}

/* Tells the runtime, if there is one, that a module has a new phase. `find` must call markpatch_take_listener.
 *
 * The module stores its phase and then looks for a listener. The runtime stores its listener and then reads the
 * phases. All four accesses are sequentially consistent, so at least one side sees the other.
 */
MARKPATCH_INLINE void markpatch_announce(int *phase, int now, markpatch_iterator *each, markpatch_visitor *find)
{
    markpatch_listener *listener = MARKPATCH_NULL;

    __atomic_store_n(phase, now, __ATOMIC_SEQ_CST);
    if (each && each(find, &listener))
        listener(phase);
}

#endif
