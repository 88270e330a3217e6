/* Starts the registry, and follows the process through dlopen, dlclose and fork. */
#include <errno.h>
#include <pthread.h>

#include "grace.h"
#include "registry.h"

#define QUOTE(text) #text
#define TEXT(text) QUOTE(text)

/* The shared runtime has the definition in early_listener.c instead. */
MARKPATCH_HIDDEN __attribute__((used, weak)) struct markpatch_signed_listener markpatch_own_listener = {
    NULL, {MARKPATCH_SIGNATURE_LOW, MARKPATCH_SIGNATURE_HIGH}};

/* Modules find the listener through the second of these notes. R keeps them under --gc-sections.
 *
 * One built with an older header follows that note unchecked. In a library or a PIE, patchelf moves
 * only the sections that the growing program headers reach, so the first note keeps it out of their way. */
__asm__(".pushsection .note.markpatch.gap,\"aR\",%note\n"
        ".balign 4\n"
        ".long 4, 1024, 0\n"
        ".asciz \"gap\"\n"
        ".zero 1024\n"
        ".popsection\n"
        ".pushsection .note.markpatch.runtime,\"aR\",%note\n"
        ".balign 4\n"
        ".long 10, 12, " TEXT(MARKPATCH_NOTE_RUNTIME) "\n"
        ".asciz \"" MARKPATCH_NOTE_OWNER "\"\n"
        ".balign 4\n"
        ".long " TEXT(MARKPATCH_FORMAT) "\n"
        ".long markpatch_own_listener - .\n"
        ".long 1\n"
        ".popsection\n");

/* Takes the place of the header's weak definition, however old, in a module that has the runtime linked in. */
MARKPATCH_HIDDEN MARKPATCH_UNCHECKED int __markpatch1_find_runtime(struct markpatch_loaded *module, size_t size,
                                                                   void *found)
{
    (void)size;
    return markpatch_take_listener(module, found);
}

static int start_error;
static void (*forked)(void);

/* The state of a search through the loaded modules, for one module and for the next copy of the runtime. */
struct search {
    int *phase;
    struct markpatch_loaded module; /* the one that holds the phase */
    bool past_us;
    markpatch_listener *next; /* of another copy of the runtime; a module tells only the first */
};

static MARKPATCH_UNCHECKED int search_module(struct markpatch_loaded *loaded, size_t size, void *context)
{
    struct search *search = context;
    markpatch_listener **listener = markpatch_find_listener(loaded);

    (void)size;
    if (markpatch_segment_at(loaded, (uintptr_t)search->phase, sizeof *search->phase, 0))
        search->module = *loaded;
    if (listener) {
        if (search->past_us && !search->next)
            /* Pairs with that copy's store in start_once. */
            search->next = __atomic_load_n(listener, __ATOMIC_SEQ_CST);
        search->past_us |= listener == &markpatch_own_listener.listener;
    }
    return 0;
}

/* Adds a module to the registry or removes it. A new one gets the probes that wait for its markers. `is_starting` says
 * that none of its own code has run yet, so that its flags can be switched. */
static void follow_module(const struct markpatch_loaded *loaded, bool is_starting)
{
    const struct module *added;

    markpatch_lock();
    if ((added = markpatch_update_module(loaded))) {
        if (is_starting)
            markpatch_switch_new_flags(added);
        markpatch_attach_waiting(added);
        markpatch_tell_watchers(added);
    }
    markpatch_unlock();
}

/* The runtime's listener. A module calls it from its constructor and its destructor, with its own phase word. */
static void on_phase(int *phase)
{
    struct search search = {.phase = phase};
    int saved = errno;

    markpatch_each_loaded(search_module, &search);
    if (search.module.segments)
        follow_module(&search.module, true);
    if (search.next)
        search.next(phase);
    errno = saved;
}

/* Works for the listener `early` until the registry starts. It only switches flags, since the registry finds the modules
 * for itself. */
void markpatch_on_early_phase(int *phase, markpatch_listener *early)
{
    static bool has_switched_flags;
    struct search search = {.phase = phase};
    int saved = errno;

    /* Pairs with itself: the first module to start switches the flags of all. */
    if (!__atomic_exchange_n(&has_switched_flags, true, __ATOMIC_SEQ_CST))
        markpatch_switch_requested_flags(NULL);
    markpatch_each_loaded(search_module, &search);
    if (search.next && search.next != early) /* Another copy of the shared runtime may have been bound to ours. */
        search.next(phase);
    errno = saved;
}

static int add_module(struct markpatch_loaded *loaded, size_t size, void *context)
{
    (void)size;
    (void)context;
    follow_module(loaded, false);
    return 0;
}

static void after_fork_in_child(void)
{
    markpatch_grace_forked();
    markpatch_unlock();
    if (forked)
        forked();
}

static void start_once(void)
{
    int saved = errno;

    markpatch_grace_start();
    start_error = -pthread_atfork(markpatch_lock, markpatch_unlock, after_fork_in_child);
    /* Pairs with the load in __markpatch1_find_runtime: a module tells us its phase, or we read it below. */
    __atomic_store_n(&markpatch_own_listener.listener, on_phase, __ATOMIC_SEQ_CST);
    /* The loader relocates all that it has listed before it runs any constructor. */
    markpatch_each_loaded(add_module, NULL);
    markpatch_switch_requested_flags(NULL);
    errno = saved;
}

/* This may run before our own constructor, since in a static link another constructor can attach first. */
int markpatch_start(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, start_once);
    return start_error;
}

void markpatch_call_after_fork(void (*handler)(void))
{
    forked = handler;
}
