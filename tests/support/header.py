"""The builds, programs and checks that the tests of markpatch.h share."""

import functools

import markpatch
from support import tools
from support.tools import run

# Where the header itself is under test, no part of it comes from a library.
build = functools.partial(tools.build, whole_header=True)
build_text = functools.partial(tools.build_text, whole_header=True)


def check_once(program, isa="x86_64"):
    """Switch on the markers of fixtures/header/once.c, and check that it passes its own checks."""
    markpatch.enable(program, "m", "scope_begin", probe="probe", in_place=True)
    markpatch.enable(program, "inlined", inline=True, in_place=True)
    result = run(program, isa=isa)
    assert (result.returncode, result.stdout, result.stderr) == (0, "done\n", "")


# The first argument says what the probe does. The marked function is a leaf, so its caller expects no exception.
UNWINDING = r"""#include <markpatch.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>
static char action;
static void clean(int *) { puts("cleaned"); }
#ifdef __cplusplus
struct Guard { ~Guard() { clean(0); } };
#define GUARD Guard guard
extern "C"
#else
#define GUARD __attribute__((cleanup(clean))) int guard
#endif
__attribute__((used)) void probe(const char *, ...) {
    if (action == 'c') pthread_cancel(pthread_self()), pthread_testcancel();
    if (action == 'e') pthread_exit(0);
#ifdef __cplusplus
    if (action == 't') throw 1;
    try { throw 2; } catch (int) {}
#endif
}
static __attribute__((noinline)) int leaf(int n) { MARK(m, "%d", n); return n + 1; }
static __attribute__((noinline)) void guarded(int n) { GUARD; if (leaf(n)) pthread_testcancel(); }
static void *work(void *) {
#ifdef __cplusplus
    try { guarded(action); } catch (int) {}
#else
    guarded(action);
#endif
    return 0;
}
int main(int, char **words) {
    pthread_t thread;
    void *result;
    action = *words[1];
    pthread_create(&thread, 0, work, 0);
    pthread_join(thread, &result);
    return result == PTHREAD_CANCELED;
}"""
