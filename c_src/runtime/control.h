/* The control channel: its messages (docs/formats.md) and its commands. Internal. */
#ifndef MARKPATCH_CONTROL_H
#define MARKPATCH_CONTROL_H

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#define CONTROL_MAGIC "mkpc"
#define CONTROL_VERSION 1
#define CONTROL_HEADER (sizeof(struct control_header))
#define CONTROL_MAX_BODY 4096

enum { CONTROL_LOAD = 1, CONTROL_UNLOAD = 2, CONTROL_TRACE = 3 }; /* a request's code */
enum { CONTROL_DONE = 0, CONTROL_FAILED = 1 }; /* a reply's code */

/* Starts every message, and is followed by its body. */
struct control_header {
    char magic[4];
    uint16_t version, code;
};

/* A request that has been parsed. */
struct control_request {
    unsigned command;
    size_t size;
    char body[CONTROL_MAX_BODY + 1]; /* a zero follows its `size` bytes */
    /* The descriptor that the client passed, or -1. It is closed after the command. */
    int descriptor;
};

/* What a command answers. */
struct control_reply {
    unsigned status;
    char text[CONTROL_MAX_BODY];
    /* A command that sets this keeps the connection open, and is called when it ends. A forked
     * child drops its parent's connections without the call. */
    void (*disconnected)(void *context);
    void *context;
};

/* Commands run one at a time, on the channel's thread. The reply starts as CONTROL_DONE with no text. */
typedef void control_command(struct control_request *request, struct control_reply *reply);

/* Fills in a request, and returns null or what is wrong with the message. It touches nothing but its arguments. */
const char *markpatch_control_parse(const unsigned char *message, size_t size, struct control_request *request);
/* Writes a reply into a buffer that can hold a header and a whole body, and returns its size. */
size_t markpatch_control_encode(const struct control_reply *reply, unsigned char *message);
/* Makes a reply a failure, with this text. */
__attribute__((format(printf, 2, 3))) void markpatch_control_fail(struct control_reply *reply, const char *format, ...);

/* library.c. These load and unload a probe library, and put any failure in the reply. */
void markpatch_library_load(const char *path, struct control_reply *reply);
void markpatch_library_unload(const char *path, struct control_reply *reply);

/* Does what `markpatch run` asked for in the environment. */
void markpatch_control_startup(void);

/* Reads MARKPATCH_CONTROL, and opens the channel if that asks for it. */
void markpatch_control_start(void);
/* Opens the channel of a process that was started without it. */
void markpatch_control_open(void);
/* In a forked child, lets go of the parent's connections. */
void markpatch_control_forked(void);

/* control_fork.c. Has `restart` called in each forked child, after the program's own fork handlers. */
void markpatch_control_follow_forks(void (*restart)(void));

/* control_table.c. Runs `serve` on a second thread, which has a descriptor table of its own, while the calling thread
 * runs the commands that it is handed. Returns 1 once `serve` has returned. Returns 0 if there can be no such thread,
 * and in a child that a command has forked. */
int markpatch_control_serve_apart(void (*serve)(void));
/* Runs a command on the channel's thread that has the program's descriptors, and waits for it. */
void markpatch_control_run_in_program(control_command *command, struct control_request *request,
                                      struct control_reply *reply);
/* Returns whether the channel has that second thread. */
int markpatch_control_is_apart(void);
/* In a forked child, forgets the second thread. */
void markpatch_control_table_forked(void);

/* control_exit.c. Returns whether the program's own threads have all ended. If they left a status, this ends the
 * process with it. */
int markpatch_program_has_ended(void);

#pragma GCC visibility pop

#endif
