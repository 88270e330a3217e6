/* Publishing a probe and waiting for its readers, as in c_src/runtime/{attach,hit,grace}.c.
 *
 * A reader's stores to its state go through a store buffer, so its load of the list can overtake
 * them. The writer's stores are in order, as they are release stores in C.
 *
 *   -DFALLBACK       readers fence, and the writer has no membarrier
 *   -DNO_WAIT        must fail: the writer frees without waiting
 *   -DNO_BARRIER     must fail: neither side has its barrier
 *   -DEARLY_PUBLISH  must fail: the link is published before its data
 *   -DNESTED_EXIT    must fail: leaving a nested hit ends the outer one
 */
#define READERS 2
#define HITS 2
#define ROUNDS 2

bool linked, alive, attached;
byte window;          /* counts attaches */
byte state[READERS];  /* as the writer sees it */
byte latest[READERS]; /* as the reader does; later values than state's are still buffered */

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
