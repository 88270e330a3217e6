"""Exceptions, cancellation and backtraces pass through a wrapper, its thunk and the original."""

import re

import pytest
from support.fixes import fix_object, fixed, output_of
from support.tools import ISAS, build_text, check, need

import markpatch

UNWINDING = r"""
#include <pthread.h>
#include <stdio.h>
#define SMALL extern "C" __attribute__((noinline, noclone))
volatile int source = 3;
struct Guard { const char *name; ~Guard() { printf("%s ", name); } };
SMALL int fail(int x) { if (x) throw x; pthread_exit(nullptr); }
SMALL int outer(int x) { return fail(x) + 1; }
static void *in_thread(void *)
{
    Guard guard{"thread"};
    return (void *)(long)outer(0);
}
int main()
{
    int kept = source * 7;
    try { outer(source); } catch (int thrown) { printf("%d ", thrown + kept); }
    pthread_t thread;
    pthread_create(&thread, nullptr, in_thread, nullptr);
    return pthread_join(thread, nullptr);
}
"""
PASSING = r"""
#include <stdio.h>
int __real_outer(int);
static void leave(int *name) { printf("wrapper%d ", *name); }
int __wrap_outer(int x) { __attribute__((cleanup(leave))) int name = x; return __real_outer(x) + 1; }
"""


@pytest.mark.parametrize("isa", ISAS)
def test_an_exception_and_a_threads_exit_pass_through(isa, tmp_path):
    program = build_text(tmp_path, UNWINDING, "-O2", "-pthread", suffix=".cpp", isa=isa)
    output = fixed(program, fix_object(tmp_path, PASSING, "-fexceptions", isa=isa))
    assert output_of(output, isa=isa) == "wrapper3 24 wrapper0 thread "


TRACING = r"""
#include <stdio.h>
#define SMALL __attribute__((noinline, noclone))
volatile int source = 3;
SMALL int light(int x) { return 3 * x; }
SMALL int keeps(int x, int a, int b, int c) { return light(x) + a * b * c; }
SMALL int innermost(void) { return puts(""); }
SMALL int calls_first(int x) { return innermost() + x; }
int main(void)
{
    printf("%d", keeps(source, source, source, source));
    return calls_first(source) < 0;
}
"""
WALKING = r"""
#include <stdio.h>
#include <unwind.h>
#include "scribble.h"
int keeps(int, int, int, int), main(void), __real_light(int), __real_calls_first(int);
static _Unwind_Reason_Code show(struct _Unwind_Context *context, void *unused)
{
    _Unwind_Word address = _Unwind_GetIP(context);
    int is_main = address - (_Unwind_Word)main < 100;
    printf("%s", is_main ? "main " : address - (_Unwind_Word)keeps < 60 ? "keeps " : "");
    return unused || is_main ? _URC_END_OF_STACK : _URC_NO_REASON;
}
int __wrap_light(int x) { _Unwind_Backtrace(show, 0); scribble(); return __real_light(x) + 1; }
int __wrap_calls_first(int x) { return __real_calls_first(x) + 1; }
"""


@pytest.mark.parametrize("isa", ISAS)
def test_a_programs_own_backtrace_passes_through_a_thunk(isa, tmp_path):
    program = build_text(tmp_path, TRACING, "-O2", "-funwind-tables", isa=isa)
    fix = fix_object(tmp_path, WALKING, "-funwind-tables", isa=isa)
    assert any("(thunk)" in edit.subject for edit in markpatch.patch(program, fixes=[fix], dry_run=True).edits)
    assert output_of(fixed(program, fix), isa=isa) == "keeps main 37\n"


def test_gdb_shows_the_wrapper_among_just_the_true_frames(tmp_path):
    need("gdb")
    output = fixed(build_text(tmp_path, TRACING, "-O2"), fix_object(tmp_path, WALKING))
    commands = "break scribble", "break innermost", "run", "backtrace", "continue", "backtrace"
    shown = check("gdb", "-nx", "-batch", *(word for command in commands for word in ("-ex", command)), output)
    frames = re.findall(r"^#\d+ +(?:0x\w+ in )?(\S+)", shown, re.MULTILINE)
    assert frames == [
        *("scribble", "__wrap_light", "markpatch_thunk_light", "keeps", "main"),
        *("innermost", "calls_first", "__wrap_calls_first", "main"),
    ]
