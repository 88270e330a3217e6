/* Reads the clock for ever. At the start, and after each SIGUSR1, prints its longest gap in milliseconds.
 * With an argument it ends at once. */
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static volatile sig_atomic_t asked = 1;

static void ask(int number)
{
    asked = 1;
}

static __attribute__((noipa)) double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

#ifdef SLEEPERS
#include <pthread.h>
#include <sys/sdt.h>

static void *sleeper(void *unused)
{
    for (;; pause())
        STAP_PROBE1(bench, woken, unused);
}

static __attribute__((constructor)) void start_sleepers(void)
{
    pthread_t thread;

    for (int count = 0; count < SLEEPERS; count++)
        pthread_create(&thread, NULL, sleeper, NULL);
}
#endif

int main(int count, char **arguments)
{
    if (count > 1)
        return 0;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_PTRACER, getppid()); /* under Yama, lets in the benchmark's other children */
    signal(SIGUSR1, ask);
    for (double last = now(), longest = 0;;) {
        int report = asked; /* read before the clock, so that a report covers every gap before its request */
        double time = now();
        longest = time - last > longest ? time - last : longest;
        last = time;
        if (report) {
            asked = 0;
            dprintf(STDOUT_FILENO, "%f\n", longest);
            longest = 0;
            last = now();
        }
    }
}
