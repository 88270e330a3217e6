/* Gives the control channel a descriptor table of its own, in a program that closes descriptors which it never opened.
 *
 * In the program's table, a new socket has the lowest free number until it has been moved. The program may take that
 * number meanwhile, and would then lose its own file. So the channel moves to a second thread, with an empty table. The
 * first stays behind, since a probe library's constructor must see the program's files, and so must its exit handlers.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "control.h"

#include <pthread.h>
#include <semaphore.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_close_range
#define SYS_close_range 436 /* since Linux 5.9, on every architecture */
#endif

enum { CLOSE_IN_NEW_TABLE = 2 }; /* CLOSE_RANGE_UNSHARE */

/* What the second thread wants the first to run. With no command, the second is ending. */
static struct {
    control_command *command;
    struct control_request *request;
    struct control_reply *reply;
    sem_t posted, done;
} job;

static int is_apart;
static void (*serve_apart)(void);

static void await(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0) /* the C library's own signals interrupt it, as at a setuid */
        continue;
}

/* Is the second thread. Unlike unshare, close_range never copies the program's descriptors, which would keep its files
 * open for a moment. */
static void *second_thread(void *has_served)
{
    if (syscall(SYS_close_range, 0u, ~0u, CLOSE_IN_NEW_TABLE) == 0) {
        *(int *)has_served = is_apart = 1;
        serve_apart();
    }
    job.command = NULL;
    sem_post(&job.posted);
    return NULL;
}

int markpatch_control_serve_apart(void (*serve)(void))
{
    pthread_t second;
    int has_served = 0;

    if (prctl(PR_GET_SECCOMP) > 0) /* a filter may kill the process for either call */
        return 0;
    serve_apart = serve;
    sem_init(&job.posted, 0, 0);
    sem_init(&job.done, 0, 0);
    if (pthread_create(&second, NULL, second_thread, &has_served) != 0)
        return 0;
    for (await(&job.posted); job.command; await(&job.posted)) {
        job.command(job.request, job.reply);
        if (!is_apart) /* the command has forked, and this is the child */
            return 0;
        sem_post(&job.done);
    }
    pthread_join(second, NULL);
    return has_served;
}

void markpatch_control_run_in_program(control_command *command, struct control_request *request,
                                      struct control_reply *reply)
{
    if (!is_apart) {
        command(request, reply);
        return;
    }
    job.command = command;
    job.request = request;
    job.reply = reply;
    sem_post(&job.posted);
    await(&job.done);
}

int markpatch_control_is_apart(void)
{
    return is_apart;
}

void markpatch_control_table_forked(void)
{
    is_apart = 0;
}
