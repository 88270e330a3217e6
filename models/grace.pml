/* A SPIN model of how the runtime attaches a probe, detaches it, and waits for the threads that are in it. The code
 * is in c_src/runtime/{attach,hit,grace}.c.
 *
 * A reader is a thread that hits the marker. Its state is a counter that is odd during a hit. Its stores to that
 * counter go through a store buffer, so its load of the probe list can overtake them. The writer attaches and
 * detaches. Its stores stay in order, because they are release stores in C.
 *
 * These options select a variant:
 *   -DFALLBACK       must hold: readers use a barrier, and the writer has no membarrier
 *   -DNO_WAIT        must fail: the writer frees the probe without waiting
 *   -DNO_BARRIER     must fail: neither side has its barrier
 *   -DEARLY_PUBLISH  must fail: the writer links the probe before its data is ready
 *   -DNESTED_EXIT    must fail: leaving a nested hit also ends the outer hit
 */
#define READERS 2
#define HITS 2
#define ROUNDS 2

/* Whether the probe is in the list, whether its data is valid, and whether mark_attach has returned with no detach
 * begun. */
bool linked, alive, attached;
byte window;          /* the number of attaches so far */
byte state[READERS];  /* each reader's counter, as the writer sees it */
byte latest[READERS]; /* the counter as its reader sees it; the difference is still in the store buffer */

/* Empties a reader's store buffer, as a barrier does. */
inline drain(who) { state[who] = latest[who] }

active [READERS] proctype reader()
{
    byte hits, began;
    bool found;

    do
    :: hits < HITS ->
        atomic { began = (attached -> window : 0); latest[_pid]++ }
#if defined(FALLBACK) && !defined(NO_BARRIER)
        drain(_pid);
#endif
        atomic {
            found = linked;
            assert(found || !attached || began != window) /* no lost hit */
        }
        if
        :: found ->
#ifdef NESTED_EXIT
            latest[_pid]++;
#endif
            assert(alive) /* no call before the data is ready, or after detach returns */
        :: else
        fi;
        atomic { latest[_pid] = latest[_pid] + latest[_pid] % 2; hits++; found = false; began = 0 }
    :: else -> break
    od
}

active [READERS] proctype store_buffer()
{
end:
    do
    :: atomic { state[_pid - READERS] < latest[_pid - READERS] -> state[_pid - READERS]++ }
    od
}

active proctype writer()
{
    byte who, seen;

    do
    :: window < ROUNDS ->
#ifdef EARLY_PUBLISH
        linked = true;
        alive = true;
#else
        alive = true;
        linked = true;
#endif
        atomic { window++; attached = true }
        attached = false;
        linked = false;
#if !defined(FALLBACK) && !defined(NO_BARRIER)
        for (who : 0 .. READERS - 1) { drain(who) }
#endif
#ifndef NO_WAIT
        for (who : 0 .. READERS - 1) {
            seen = state[who];
            atomic { (seen % 2 == 0 || state[who] != seen) -> seen = 0 }
        }
#endif
        alive = false
    :: else -> break
    od
}
