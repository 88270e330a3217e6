/* A patched file's constructor and destructor. They note which file standard error is, and tell a runtime of a
 * library. */
#include "dispatcher.h"
#include "print.h"

static int find_runtime(struct markpatch_loaded *module, __SIZE_TYPE__ size, void *found)
{
    (void)size;
    return markpatch_take_listener(module, found);
}

static void announce(int now)
{
    if (!markpatch_file.iterate_slot) /* a runtime finds the program by itself */
        return;
    markpatch_announce(MARKPATCH_FOLLOW(int *, markpatch_file.phase), now,
                       *MARKPATCH_FOLLOW(markpatch_iterator **, markpatch_file.iterate_slot), find_runtime);
}

void markpatch_init(int count, char **arguments, char **environment)
{
    markpatch_note_stderr();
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
