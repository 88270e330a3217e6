/* Wraps both functions of busy.c, so that the patch can go in only while no thread is in either. */
int __real_outer(int), __real_inner(int);

int __wrap_outer(int n)
{
    return __real_outer(n) - 2;
}

int __wrap_inner(int n)
{
    return __real_inner(n) + 1;
}
