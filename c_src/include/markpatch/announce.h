/* Defines the constructor and the destructor that report a module to the runtime. hosted.h declares them. Internal. */
#ifndef MARKPATCH_ANNOUNCE_H
#define MARKPATCH_ANNOUNCE_H

/* The callback for dl_iterate_phdr, which stops at the first module that contains a started runtime. */
int __markpatch1_find_runtime(struct markpatch_loaded *mark__module, __SIZE_TYPE__ mark__size, void *mark__found)
{
    (void)mark__size;
    return markpatch_take_listener(mark__module, mark__found);
}

void __markpatch1_announce(int mark__phase)
{
    markpatch_announce(&__markpatch1_phase, mark__phase, markpatch_each_loaded, __markpatch1_find_runtime);
}

void __markpatch1_start(void)
{
    __markpatch1_announce(MARKPATCH_RUNNING);
}

void __markpatch1_finish(void)
{
    __markpatch1_announce(MARKPATCH_FINISHED);
}

#endif
