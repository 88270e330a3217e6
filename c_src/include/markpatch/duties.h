/* What every marked module does, be it built with the header or given the agent by the tool. Internal. */
#ifndef MARKPATCH_DUTIES_H
#define MARKPATCH_DUTIES_H

#include "notes.h"

/* Whether a hit is for the built-in probe: the tool wants the marker on, and has chosen no other probe. */
MARKPATCH_INLINE int markpatch_wants_print(struct markpatch_marker *marker, markpatch_call *call)
{
    return call == marker->idle && __atomic_load_n(&marker->wish, __ATOMIC_RELAXED) != MARKPATCH_WISH_OFF &&
           !__atomic_load_n(&marker->run_inline, __ATOMIC_RELAXED);
}

/* The runtime's share of a hit, or null. Ask for this first. */
MARKPATCH_INLINE markpatch_hook *markpatch_hook_of(struct markpatch_marker *marker)
{
    /* Pairs with the runtime's release store of hook, which follows hook_data and wish. */
    return __atomic_load_n(&marker->hook, __ATOMIC_ACQUIRE);
}

/* Whether the module has a runtime that has started. If so, its listener is put in `found`. */
MARKPATCH_INLINE MARKPATCH_UNCHECKED int markpatch_take_listener(const struct markpatch_loaded *module, void *found)
{
    markpatch_listener **place = markpatch_find_listener(module);
    /* Pairs with the runtime's store of its listener: see markpatch_announce. */
    markpatch_listener *listener = place ? __atomic_load_n(place, __ATOMIC_SEQ_CST) : MARKPATCH_NULL;

    *MARKPATCH_CAST(markpatch_listener **, found) = listener;
    return listener != MARKPATCH_NULL;
}

/* Tells a runtime, if there is one, of a module's new phase. `find` calls markpatch_take_listener.
 *
 * We store the phase and then look for a listener; the runtime stores its listener and then
 * reads phases. All four are sequentially consistent, so one side sees the other. */
MARKPATCH_INLINE void markpatch_announce(int *phase, int now, markpatch_iterator *each, markpatch_visitor *find)
{
    markpatch_listener *listener = MARKPATCH_NULL;

    __atomic_store_n(phase, now, __ATOMIC_SEQ_CST);
    if (each && each(find, &listener))
        listener(phase);
}

#endif
