/* The control channel: its messages (docs/formats.md) and its commands. Internal. */
#ifndef MARKPATCH_CONTROL_H
#define MARKPATCH_CONTROL_H

#include <stddef.h>

#pragma GCC visibility push(hidden)

#define CONTROL_MAGIC "mkpc"
#define CONTROL_VERSION 1
#define CONTROL_HEADER 8 /* the magic, then the version and a code: 16 bits each, little-endian */
#define CONTROL_MAX_BODY 4096

enum { CONTROL_LOAD = 1, CONTROL_UNLOAD = 2, CONTROL_TRACE = 3 }; /* a request's code */
enum { CONTROL_DONE = 0, CONTROL_FAILED = 1 }; /* a reply's code */

struct control_request {
    unsigned command;
    size_t size;
    char body[CONTROL_MAX_BODY + 1]; /* a zero follows its `size` bytes */
    /* What the client passed, or -1. It is closed after the command, unless that sets this to -1. */
    int descriptor;
};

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

/* Returns NULL, or what is wrong with the message. It touches nothing but its arguments. */
const char *markpatch_control_parse(const unsigned char *message, size_t size, struct control_request *request);
/* Returns the size of the message, for which there must be room for a header and a body. */
size_t markpatch_control_encode(const struct control_reply *reply, unsigned char *message);
__attribute__((format(printf, 2, 3))) void markpatch_control_fail(struct control_reply *reply, const char *format, ...);

void markpatch_library_load(const char *path, struct control_reply *reply);
void markpatch_library_unload(const char *path, struct control_reply *reply);

/* Does what `markpatch run` asked for in the environment. */
void markpatch_control_startup(void);

void markpatch_control_start(void);
/* Opens the channel of a process that was started without it. */
void markpatch_control_open(void);
/* In a forked child, lets go of the parent's connections. */
void markpatch_control_forked(void);

/* control_fork.c. Has `restart` called in each forked child, after the program's own fork handlers. */
void markpatch_control_follow_forks(void (*restart)(void));

/* control_exit.c. Whether the program's threads have all ended. If they left a status, the process ends with it. */
int markpatch_program_has_ended(void);

#pragma GCC visibility pop

#endif
