/* A patched library's constructor and destructor, which tell a runtime of it as markpatch/module.h does. */
#include <markpatch/notes.h>

#include "usdt.h"

typedef int visitor(struct markpatch_loaded *, __SIZE_TYPE__, void *);

static int find_runtime(struct markpatch_loaded *module, __SIZE_TYPE__ size, void *found)
{
    (void)size;
    return markpatch_take_listener(module, found);
}

static void announce(int now)
{
    int (*iterate)(visitor *, void *) = *MARKPATCH_FOLLOW(int (**)(visitor *, void *), markpatch_file.iterate_slot);
    int *phase = MARKPATCH_FOLLOW(int *, markpatch_file.phase);
    markpatch_listener *listener = 0;

    /* Pairs with the runtime's load of each module's phase. */
    __atomic_store_n(phase, now, __ATOMIC_SEQ_CST);
    if (iterate && iterate(find_runtime, &listener))
        listener(phase);
}

void markpatch_init(int count, char **arguments, char **environment)
{
    announce(MARKPATCH_RUNNING);
    if (markpatch_file.next_init)
        MARKPATCH_FOLLOW(void (*)(int, char **, char **), markpatch_file.next_init)(count, arguments, environment);
}

void markpatch_fini(void)
{
    if (markpatch_file.next_fini)
        MARKPATCH_FOLLOW(void (*)(void), markpatch_file.next_fini)();
    announce(MARKPATCH_FINISHED);
}
