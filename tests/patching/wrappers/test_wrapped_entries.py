"""Every call of a wrapped function enters the wrapper once, and `__real_F` runs the original."""

import pytest
from support.fixes import fix_object, fixed, output_of
from support.tools import ISAS, build_text

CALLS = r"""
#include <stdio.h>
#define KEEP __attribute__((noipa))
KEEP int zero(void) { return 0; }
KEEP void empty(void) {}
KEEP int twice(int x) { return 2 * x; }
KEEP int through_tail(int x) { return twice(x + 1); }
KEEP int calls_first(int x) { return zero() + 7; }
KEEP int depth(int n) { return n ? 1 + (depth(n - 1) ^ zero()) : 0; }
KEEP int skip_spaces(const volatile char *text) { while (*text++ == ' ') {} return *text; }
static KEEP int local(int x) { return x + 3; }
int (*volatile pointer)(int) = twice;
int entered;

int main(void)
{
#define SHOW(call) entered = 0, result = call, printf("%d/%d ", result, entered)
    int result;
    SHOW(zero());
    SHOW((empty(), 0));
    SHOW(twice(1));
    SHOW(pointer(2));
    SHOW(through_tail(2));
    SHOW(calls_first(0));
    SHOW(depth(3));
    SHOW(skip_spaces("    ab"));
    SHOW(local(1));
    return 0;
}
"""
COUNTING = r"""
extern int entered;
#define WRAP(name, added, parameters, arguments) \
    int __real_##name parameters; \
    int __wrap_##name parameters { entered++; return __real_##name arguments + added; }
WRAP(zero, 0, (void), ())
WRAP(twice, 100, (int x), (x))
WRAP(calls_first, 100, (int x), (x))
WRAP(depth, 0, (int n), (n))
WRAP(skip_spaces, 0, (const volatile char *text), (text))
WRAP(local, 100, (int x), (x))
void __real_empty(void);
void (*volatile original)(void) = __real_empty;
void __wrap_empty(void) { entered++; original(); }
"""
COUNTED = "0/1 0/1 102/1 104/1 106/1 107/2 3/7 98/1 104/1 "


@pytest.mark.parametrize("level", ["-O2", "-Os", "-O0"])
@pytest.mark.parametrize("isa", ISAS)
def test_each_call_enters_the_wrapper_once(isa, level, tmp_path):
    program = build_text(tmp_path, CALLS, level, "-Wno-unused-parameter", isa=isa)
    assert output_of(fixed(program, fix_object(tmp_path, COUNTING, isa=isa)), isa=isa) == COUNTED
