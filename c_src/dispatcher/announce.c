/* A patched file's constructor and destructor. They note which file standard error is, and tell the runtime
 * (libmarkpatch), if the process has one, that a patched library has been loaded or is being unloaded. */
#include "dispatcher.h"
#include "print.h"

/* A callback for dl_iterate_phdr, which stops at the module that has the runtime. */
static int find_runtime(struct markpatch_loaded *module, __SIZE_TYPE__ size, void *found)
{
    (void)size;
    return markpatch_take_listener(module, found);
}

/* Records the library's new phase, MARKPATCH_RUNNING or MARKPATCH_FINISHED, and tells the runtime of it. */
static void announce(int now)
{
    if (!markpatch_file.iterate_slot) /* a runtime finds the program by itself */
        return;
    markpatch_announce(MARKPATCH_FOLLOW(int *, markpatch_file.phase), now,
                       *MARKPATCH_FOLLOW(markpatch_iterator **, markpatch_file.iterate_slot), find_runtime);
}

/* Takes the place of the file's DT_INIT function, and calls that last. */
void markpatch_init(int count, char **arguments, char **environment)
{
    markpatch_note_stderr();
    announce(MARKPATCH_RUNNING);
    if (markpatch_file.next_init)
        MARKPATCH_FOLLOW(void (*)(int, char **, char **), markpatch_file.next_init)(count, arguments, environment);
}

/* Takes the place of the file's DT_FINI function, and calls that first. */
void markpatch_fini(void)
{
    if (markpatch_file.next_fini)
        MARKPATCH_FOLLOW(void (*)(void), markpatch_file.next_fini)();
    announce(MARKPATCH_FINISHED);
}
