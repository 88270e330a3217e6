/* Eight threads call two nested functions for ever. They spend INSIDE tenths of their time in those.
 * It prints a line once they have started. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

#ifndef INSIDE
#define INSIDE 5
#endif

static inline __attribute__((always_inline)) void work(int tenths)
{
    for (volatile int step = 0; step < 20 * tenths; step++)
        continue;
}

__attribute__((noipa)) int inner(int n)
{
    work(INSIDE);
    return n;
}

__attribute__((noipa)) int outer(int n)
{
    return 2 * inner(n);
}

static void *call_for_ever(void *unused)
{
    while (outer(1))
        work(10 - INSIDE);
    return unused;
}

int main(void)
{
    pthread_t thread;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_PTRACER, getppid()); /* under Yama, lets in the benchmark's other children */
    for (int count = 0; count < 8; count++)
        pthread_create(&thread, NULL, call_for_ever, NULL);
    dprintf(STDOUT_FILENO, "started\n");
    return pause();
}
