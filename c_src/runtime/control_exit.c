/* Keeps the control thread from changing how a process ends, when the program's threads end one by one. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "control.h"
#include "file_status.h"

enum { EXIT_CODE_FIELD = 52 }; /* of /proc/PID/stat, in which the name is the second */

/* Returns whether all threads but the channel's have ended. The first thread then lingers without an executable,
 * and the task directory has two links more than it has threads. */
static int is_last_thread(void)
{
    file_status tasks;
    unsigned threads = markpatch_control_is_apart() ? 3 : 2;
    char byte;

    return status_of_path("/proc/self/task", &tasks) == 0 && tasks.st_nlink == 2 + threads &&
           readlink("/proc/self/exe", &byte, 1) < 0 && errno == ENOENT;
}

/* Returns how the first thread ended, as wait would report it, or 0 if that cannot be read. */
static int first_threads_status(void)
{
    char text[2048] = "";
    int descriptor = open("/proc/self/stat", O_RDONLY | O_CLOEXEC), status = 0;
    const char *at;

    if (descriptor < 0)
        return 0;
    at = read(descriptor, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
    close(descriptor);
    for (int field = 2; at && field < EXIT_CODE_FIELD; field++)
        at = strchr(at + 1, ' ');
    while (at && *++at >= '0' && *at <= '9')
        status = 10 * status + (*at - '0');
    return status;
}

int markpatch_program_has_ended(void)
{
    int status;

    if (!is_last_thread())
        return 0;
    status = first_threads_status();
    if (WIFSIGNALED(status)) { /* as seccomp kills a thread */
        sigset_t fatal;

        signal(WTERMSIG(status), SIG_DFL);
        sigemptyset(&fatal);
        sigaddset(&fatal, WTERMSIG(status));
        pthread_sigmask(SIG_UNBLOCK, &fatal, NULL);
        raise(WTERMSIG(status));
    }
    if (status)
        _exit(WEXITSTATUS(status));
    return 1;
}
