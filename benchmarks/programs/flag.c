/* flag ROUNDS: prints the nanoseconds for each round of a loop whose CONDITION, which the build defines, stays false. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <markpatch.h>

volatile int volatile_flag;

__attribute__((noinline)) unsigned long work(unsigned long rounds)
{
    unsigned long sum = 0;

    for (unsigned long i = 0; i < rounds; i++) {
        if (CONDITION)
            sum /= 7;
        sum += i;
        __asm__ __volatile__("" : "+r"(sum)); /* keeps the loop a loop when there is no condition */
    }
    return sum;
}

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

int main(int argc, char **argv)
{
    unsigned long rounds = argc == 2 ? strtoul(argv[1], NULL, 10) : 1;
    double start = now();
    unsigned long sum = work(rounds);

    printf("%f\n", (now() - start) / (double)rounds);
    return sum != (rounds % 2 ? rounds * ((rounds - 1) / 2) : rounds / 2 * (rounds - 1));
}
