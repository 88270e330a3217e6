/* Wraps the function that gaps.c calls all the time. */
double __real_now(void);

static long calls;

double __wrap_now(void)
{
    calls++;
    return __real_now();
}
