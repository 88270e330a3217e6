/* Prints the nanoseconds that a call of `scale` takes. Each part is compiled by itself, as `ld --wrap` needs. */
#if defined CALLEE
long scale(long number)
{
    return number * 3 + (number >> 7);
}
#elif defined WRAPPER
long __real_scale(long number);

long __wrap_scale(long number)
{
    return number < 0 ? -1 : __real_scale(number) + ADDED;
}
#else
#include <stdio.h>
#include <time.h>

long scale(long number);

int main(void)
{
    enum { CALLS = 100000000 };
    struct timespec start, end;
    long sum = 0;

    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long number = 0; number < CALLS; number++)
        sum += scale(number);
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%f %ld %ld\n", ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / CALLS, sum, scale(-5));
    return 0;
}
#endif
