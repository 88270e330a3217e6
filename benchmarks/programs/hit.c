/* hit THREADS BATCHES ROUNDS [PAUSE]: prints the nanoseconds for a hit in the fastest batch and in them all, the
 * probe's total, and the whole time. Each hit passes 1 as its second value, so the total counts hits.
 * PAUSE is microseconds between batches; or, negated, from the start of one to the start of the next. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "site.h"

#define MOST_THREADS 16

static long batches, rounds, pause_us, total;
static volatile long one = 1;
static __thread volatile long probed;
static pthread_barrier_t together;
static double best = 1e18, busy;

#if defined SITE_XRAY
#define INSTRUMENTED __attribute__((xray_always_instrument))
int __xray_set_customevent_handler(void (*)(void *, size_t));
int __xray_patch(void);

__attribute__((xray_never_instrument)) static void probe(void *event, size_t size)
{
    probed += ((long *)event)[1];
}

static int attach(void)
{
    return __xray_set_customevent_handler(probe) && __xray_patch() == 1;
}
#elif defined ATTACH
#include <markpatch/runtime.h>

static void probe(void *data, const char *name, const char *format, va_list args)
{
    (void)va_arg(args, long);
    probed += va_arg(args, long);
}

static int attach(void)
{
    return mark_attach(SITE_NAME, NULL, probe, NULL) > 0;
}
#else
static int attach(void)
{
    return 1;
}
#endif

#ifndef INSTRUMENTED
#define INSTRUMENTED
#endif

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

INSTRUMENTED __attribute__((noinline)) static void batch(long count, long second)
{
    for (long i = 0; i < count; i++)
        SITE(i, second);
}

/* A batch lasts from the first thread's start to the last one's end, so threads that take turns gain nothing. */
static void *work(void *argument)
{
    static double began[MOST_THREADS], ended[MOST_THREADS];
    long self = (long)argument;
    double started = now();

    for (long n = 0; n < batches; n++) {
        pthread_barrier_wait(&together);
        began[self] = now();
        batch(rounds, one);
        ended[self] = now();
        if (pthread_barrier_wait(&together) != PTHREAD_BARRIER_SERIAL_THREAD)
            continue;
        double first = began[0], last = ended[0];
        for (int other = 1; other < MOST_THREADS && began[other]; other++) {
            first = began[other] < first ? began[other] : first;
            last = ended[other] > last ? ended[other] : last;
        }
        best = last - first < best ? last - first : best;
        busy += last - first;
        if (pause_us > 0)
            usleep(pause_us);
        while (pause_us < 0 && now() < started - (n + 1) * pause_us * 1e3)
            continue;
    }
    __atomic_fetch_add(&total, probed, __ATOMIC_RELAXED);
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t others[MOST_THREADS];
    long threads = argc > 3 ? atol(argv[1]) : 0;

    if (threads < 1 || threads > MOST_THREADS)
        return fputs("usage: hit THREADS BATCHES ROUNDS [PAUSE]\n", stderr), 2;
    batches = atol(argv[2]);
    rounds = atol(argv[3]);
    pause_us = argc > 4 ? atol(argv[4]) : 0;
    if (!attach())
        return fputs("cannot attach the probe\n", stderr), 1;

    double began = now();
    pthread_barrier_init(&together, NULL, threads);
    for (long n = 1; n < threads; n++)
        if (pthread_create(&others[n], NULL, work, (void *)n))
            return fputs("cannot start a thread\n", stderr), 1;
    work(NULL);
    for (long n = 1; n < threads; n++)
        pthread_join(others[n], NULL);
    printf("best: %.3f\nmean: %.3f\n", best / rounds, busy / batches / rounds);
    printf("probed: %ld\nseconds: %f\n", total, (now() - began) / 1e9);
}
