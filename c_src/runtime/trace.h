/* Serves the traces that come through the control channel or the environment, without ptrace. Internal. */
#ifndef MARKPATCH_TRACE_H
#define MARKPATCH_TRACE_H

#include "control.h"

#pragma GCC visibility push(hidden)

control_command markpatch_trace_command;
/* Joins the traces that MARKPATCH_TRACE names. */
void markpatch_trace_startup(void);
/* Ends the sessions whose tool has gone. */
void markpatch_trace_check(void);
/* Ends the sessions that the process joined as a user whom it has just given up for good. */
void markpatch_trace_user_changed(void);
/* Is called in a forked child. */
void markpatch_trace_forked(void);

#pragma GCC visibility pop

#endif
