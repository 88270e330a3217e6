"""Callers find what they keep in scratch registers, whatever the wrapper does to those."""

import os
import random
import subprocess

import pytest
from support.fixes import fix_object, fixed, output_of
from support.generated_wrappers import GeneratedWrappers
from support.processes import native
from support.tools import ISAS, binutil, build_text, check, exhaustive_if

import markpatch

FIRST, LAST = map(int, os.environ.get("MARKPATCH_SEEDS", "0-9").split("-"))
LENIENT = "-Wno-unused-parameter", "-Wno-unused-variable", "-Wno-missing-field-initializers"


def thunks_in(program, fix):
    return [
        edit.subject for edit in markpatch.patch(program, fixes=[fix], dry_run=True).edits if "(thunk)" in edit.subject
    ]


@pytest.mark.parametrize("seed", [exhaustive_if(seed >= 5, seed) for seed in range(FIRST, LAST + 1)])
def test_a_generated_program_does_as_its_reference(seed, tmp_path):
    """Each seed also chooses an instruction set, a compiler and its flags. clang's i386 records are refused."""
    isa, choose = ISAS[seed % len(ISAS)], random.Random(seed).choice
    cc = "gcc" if seed < 5 or isa == "i386" else choose(["gcc", "clang"])
    flags = (
        "-O2" if seed < 5 else choose(["-O0", "-O1", "-O2", "-O3", "-Os"]),
        choose(["-g", "-fno-omit-frame-pointer"]),
    )
    generated = GeneratedWrappers(seed, has_identities=cc == "gcc")
    reference = build_text(tmp_path, generated.program, "-DREFERENCE", *LENIENT, name="reference")
    program = build_text(tmp_path, generated.program, *flags, *LENIENT, isa=isa, cc=cc)
    names = check(binutil("nm", isa), program).split()
    source = generated.fix_file(generated.fix(function) for function in generated.wrapped if function.name in names)
    fix = fix_object(tmp_path, source, *LENIENT, isa=isa)
    assert output_of(fixed(program, fix, ignore_copies=True), isa=isa) == output_of(reference)


KEEPING = r"""
#include <stdarg.h>
#include <stdio.h>
#define SMALL __attribute__((noinline, noclone))
volatile int source = 3, count;
static SMALL int scale(int x) { return 3 * x; }
SMALL void bump(void) { count++; }
SMALL int sum(int n, ...)
{
    va_list more;
    va_start(more, n);
    int total = 0;
    while (n--)
        total += va_arg(more, int);
    va_end(more);
    return total;
}
SMALL int between(int x) { return scale(x) + 1; }
SMALL double keeps(double d, int a, int b, int c)
{
    int first = between(a);
    bump();
    return d * first + b * c + a + sum(source + 17, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10) + d;
}
int (*volatile pointer)(int, ...) = sum;
int main(void)
{
    double kept = keeps(source * 0.5, source, source + 1, source + 2);
    printf("%g %d\n", kept, pointer(2, 10, 20));
    return 0;
}
"""
SCRIBBLING = r"""
#include <stdarg.h>
#include "scribble.h"
int __real_scale(int);
int __wrap_scale(int x) { scribble(); return __real_scale(x) + 10; }
void __wrap_bump(void) { scribble(); }
int __wrap_sum(int n, ...)
{
    va_list more;
    va_start(more, n);
    int total = 0;
    for (scribble(); n--;)
        total += 2 * va_arg(more, int);
    va_end(more);
    return total;
}
"""


@pytest.mark.parametrize("flags", [("-g0", "-O0"), ("-g0", "-O2"), ("-g", "-O2")], ids=" ".join)
@pytest.mark.parametrize("isa", ISAS)
def test_registers_are_kept_with_or_without_debug_information(isa, flags, tmp_path):
    program = build_text(tmp_path, KEEPING, "-O2", isa=isa)
    assert output_of(fixed(program, fix_object(tmp_path, SCRIBBLING, *flags, isa=isa)), isa=isa) == "274.5 60\n"


@pytest.mark.parametrize("flags", [("-mcmodel=large",), ("-mcmodel=large", "-fno-pie", "-no-pie")], ids=" ".join)
def test_a_caller_in_the_large_code_model(flags, tmp_path):
    program = build_text(tmp_path, KEEPING, "-O2", *flags)
    fix = fix_object(tmp_path, SCRIBBLING.partition("int __wrap_sum")[0])
    assert output_of(fixed(program, fix)) == "164.5 30\n"


@pytest.mark.parametrize(
    "flags",
    [
        ("-mindirect-branch=thunk", "-mfunction-return=thunk"),
        ("-mindirect-branch=thunk-inline", "-mfunction-return=thunk-inline"),
        ("-pg",),
        ("-pg", "-mfentry", "-fno-pie", "-no-pie"),
        ("-static",),
    ],
    ids=" ".join,
)
def test_calls_that_the_compiler_overlooks(flags, tmp_path):
    program = build_text(tmp_path, KEEPING, "-O2", *flags)
    assert output_of(fixed(program, fix_object(tmp_path, SCRIBBLING)), cwd=tmp_path) == "274.5 60\n"


WIDE = r"""
#include <stdio.h>
typedef int vector __attribute__((vector_size(WIDTH)));
volatile int source = 3;
__attribute__((noinline, noclone)) int scale(int x) { return 3 * x; }
__attribute__((noinline, noclone)) vector keeps(vector v, vector w) { return v * scale(source) + w; }
int main(void)
{
    vector result = keeps((vector){0} + source, (vector){0} + 2 * source);
    printf("%d %d\n", result[0], result[WIDTH / 4 - 1]);
    return 0;
}
"""


@pytest.mark.parametrize(("feature", "width"), [("avx2", 32), ("avx512f", 64)])
def test_a_wide_vector_is_kept_whole(feature, width, tmp_path):
    with open("/proc/cpuinfo") as processors:
        if feature not in processors.read().split():
            pytest.skip(f"this processor has no {feature}")
    program = build_text(tmp_path, WIDE, "-O2", f"-m{feature}", f"-DWIDTH={width}")
    fix = fix_object(tmp_path, 'int __wrap_scale(int x) { __asm__ volatile("vzeroall"); return x; }')
    assert output_of(fixed(program, fix)) == "15 15\n"


LOOP = r"""
#include <stdio.h>
#include <stdlib.h>
__attribute__((noipa)) int scale(int x) { return 3 * x; }
__attribute__((noipa)) int noisy(int x) { return printf("%d", x) + 1; }
int main(int argc, char **argv)
{
    int total = 0;
    for (int i = atoi(argv[argc - 1]); i; i--)
        total += scale(i);
    return noisy(total) < 0;
}
"""


@pytest.mark.parametrize("isa", ISAS)
def test_no_thunk_is_added_where_none_is_needed(isa, tmp_path):
    program = build_text(tmp_path, LOOP, "-O2", isa=isa)
    fix = """
        #include "scribble.h"
        int calls, __real_scale(int), __real_noisy(int);
        int __wrap_scale(int x) { calls++; return x < 0 ? 0 : __real_scale(x) + 1; }
        int __wrap_noisy(int x) { scribble(); return __real_noisy(x); }
    """
    assert thunks_in(program, fix_object(tmp_path, fix, isa=isa)) == []


IDENTITY = r"""
#include <stdio.h>
volatile double source = 3;
volatile int count;
__attribute__((noinline, noclone)) double same(double x) { count++; return x; }
int main(void) { return printf("%g\n", same(source) + 1) < 0; }
"""
DOUBLING = "double __wrap_same(double x) { return 2 * x; }"


def test_a_result_that_the_original_leaves_alone_needs_a_prototype(tmp_path):
    program = build_text(tmp_path, IDENTITY, "-O2")
    assert output_of(fixed(program, fix_object(tmp_path, DOUBLING))) == "7\n"
    with pytest.raises(markpatch.RefusedError, match=r"cannot wrap 'same': it leaves v0 alone.*the FIX with -g"):
        fixed(program, fix_object(tmp_path, DOUBLING, "-g0"))
    with_types = build_text(tmp_path, IDENTITY, "-O2", "-g")
    assert output_of(fixed(with_types, fix_object(tmp_path, DOUBLING, "-g0"))) == "7\n"


UNUSUAL = r"""
#include <stdio.h>
#define SMALL __attribute__((noinline, noclone))
volatile int source = 3;
SMALL TYPE square(TYPE x) { return x * x; }
SMALL double keeps(double d, long a, long b, long c) { return (double)square(source) * d + a * b + c + d; }
int main(void) { return printf("%g\n", keeps(source, source, source, source)) < 0; }
"""
UNUSUAL_FIX = """
#include "scribble.h"
TYPE __real_square(TYPE);
TYPE __wrap_square(TYPE x) { scribble(); return __real_square(x + 1) + 1; }
"""


@pytest.mark.parametrize("kind", ["long double", "__int128"])
@pytest.mark.parametrize("isa", ["x86_64", "aarch64"])
def test_a_result_of_an_unusual_type(isa, kind, tmp_path):
    program = build_text(tmp_path, UNUSUAL, "-O2", f"-DTYPE={kind}", isa=isa)
    fix = fix_object(tmp_path, UNUSUAL_FIX, f"-DTYPE={kind}", isa=isa)
    assert output_of(fixed(program, fix), isa=isa) == "66\n"


PRIVATE = r"""
#include <stdio.h>
volatile int source = 3;
#ifdef __clang__
#define SMALL __attribute__((noinline))
#else
#define SMALL __attribute__((noinline, noclone))
#endif
static SMALL int mix(int a, float b, long long c, int d, int e) { return printf("%d %g %lld %d %d ", a, b, c, d, e); }
int main(void) { return printf("%d\n", mix(source, source + 1, source + 2, source + 3, source + 4)) < 0; }
"""
MIXING = """
int __real_mix(int, float, long long, int, int);
int __wrap_mix(int a, float b, long long c, int d, int e) { return __real_mix(e, 2 * b, c << 32, d + 1, a) + a; }
"""


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_arguments_are_moved_for_a_private_convention(cc, tmp_path):
    program = build_text(tmp_path, PRIVATE, "-O2", "-mno-sse", isa="i386", cc=cc)
    assert output_of(fixed(program, fix_object(tmp_path, MIXING, isa="i386")), isa="i386") == "7 8 21474836480 7 3 23\n"


def test_floats_in_vector_registers_are_refused(tmp_path):
    program = build_text(tmp_path, PRIVATE, "-O2", "-msse2", "-mfpmath=sse", isa="i386")
    with pytest.raises(markpatch.RefusedError, match="passes floating-point numbers in vector registers"):
        fixed(program, fix_object(tmp_path, MIXING, isa="i386"))


DROPPING = r"""
volatile int source = 3, count;
static __attribute__((noinline)) int unused(int a, int b, int c) { (void)b; return a * c; }
static __attribute__((noinline)) int constant(int a) { count += a; return 1; }
int main(void) { return unused(source, source, source) + constant(source) + count; }
"""


@pytest.mark.parametrize("isa", ["x86_64", "aarch64"])
@pytest.mark.parametrize(
    ("fix", "cause"),
    [
        ("int __wrap_unused(int a, int b, int c) { return a + b + c; }", "dropped an argument"),
        ("int __wrap_constant(int a) { return a; }", "dropped its result"),
    ],
)
def test_what_clang_has_dropped_is_refused(isa, fix, cause, tmp_path):
    program = build_text(tmp_path, DROPPING, "-O2", isa=isa, cc="clang")
    with pytest.raises(markpatch.RefusedError, match=cause):
        fixed(program, fix_object(tmp_path, fix, isa=isa))


@pytest.mark.parametrize("isa", ["x86_64", "i386"])
def test_registers_are_kept_in_a_running_program(isa, tmp_path):
    waiting = KEEPING.replace("    double kept =", '    puts("ready"), fflush(stdout), getchar();\n    double kept =')
    program = build_text(tmp_path, waiting, "-O2", *native(isa), isa=isa)
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        markpatch.patch(None, fixes=[fix_object(tmp_path, SCRIBBLING, isa=isa)], pid=process.pid)
        assert process.communicate("\n")[0] == "274.5 60\n"
