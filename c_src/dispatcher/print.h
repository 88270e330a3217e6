/* What the dispatcher's constructor needs of the built-in probe. */
#ifndef MARKPATCH_DISPATCHER_PRINT_H
#define MARKPATCH_DISPATCHER_PRINT_H

/* Notes which file standard error is. Where this is not called, the first hit does so. */
__attribute__((visibility("hidden"))) void markpatch_note_stderr(void);

#endif
