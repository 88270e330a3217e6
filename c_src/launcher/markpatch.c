/* The `markpatch` command. It notes which signals its caller ignores, and becomes the Python command beside it.
 *
 * Python ignores SIGPIPE and SIGXFSZ before any script runs, and forgets what they were. A program
 * that markpatch starts must get them as they were given to us: see markpatch/targets/process/launch/signals.py.
 */
#define _XOPEN_SOURCE 700
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

static const char suffix[] = "-python";

static int is_ignored(int number)
{
    struct sigaction action;

    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

int main(int count, char **arguments)
{
    const char *own = (const char *)getauxval(AT_EXECFN);
    char path[PATH_MAX + sizeof suffix], ignored[64];

    (void)count;
    snprintf(ignored, sizeof ignored, "%d%s%s", (int)getpid(), is_ignored(SIGPIPE) ? " SIGPIPE" : "",
             is_ignored(SIGXFSZ) ? " SIGXFSZ" : "");
    if (realpath(own, path) && setenv("MARKPATCH_IGNORED_SIGNALS", ignored, 1) == 0)
        execv(strcat(path, suffix), arguments);
    fprintf(stderr, "markpatch: cannot run %s%s: %s; install markpatch again\n", own, suffix, strerror(errno));
    return 2;
}
