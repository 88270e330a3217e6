"""MARK_SCOPE, MARK_FREESTANDING, C++20, and what a tracer reads of MARK_USDT."""

import sys

import pytest
from support.auditing import complaints
from support.header import build, build_text
from support.tools import (
    FIXTURES,
    ISAS,
    binutil,
    capture,
    check,
    cli,
    compiler,
    exhaustive_if,
    markers,
    need,
    need_root,
    run,
    switched_on,
)

import markpatch
from markpatch.elf.headers import PT_GNU_RELRO
from markpatch.elf.opening import open_linked

LAYOUTS = ["-DNOP", "-DMARK_SLOTS", "-DMARK_USDT"]


def scope(way, round, *inside):
    return [f"loop_begin: way={way} round={round}", *inside, "loop_end: "]


LOOPS = [*scope(0, 0), *scope(0, 1), *scope(1, 0), *scope(2, 0, "returning"), *scope(3, 0)]
NESTED = ["outer_begin: nested", "inner_begin: ", "between: ", "inner_end: ", "outer_end: "]


@pytest.mark.parametrize("language", ["c", "c++"])
@pytest.mark.parametrize(
    ("isa", "cc", "level", "layout"),
    [
        exhaustive_if(isa != "x86_64" and index > 1, isa, cc, level, LAYOUTS[(index + shift) % 3])
        for shift, isa in enumerate(ISAS)
        for index, (cc, level) in enumerate(
            [("gcc", "-O2"), ("clang", "-O2"), ("gcc", "-O0"), ("clang", "-O0"), ("clang14", "-O1")]
        )
    ],
)
def test_a_scope_ends_on_every_way_out(isa, cc, level, layout, language, tmp_path):
    source = tmp_path / ("scopes.c" if language == "c" else "scopes.cpp")
    source.write_text((FIXTURES / "header/scopes.c").read_text())
    flags = level, layout, "-pedantic", "-Wshadow", "-std=c99" if language == "c" else "-std=c++11"
    program = build(tmp_path / "scopes", source, *flags, isa=isa, cc=cc)
    assert (run(program, isa=isa).stdout, complaints(program)) == ("0\n", [])
    assert "RWE" not in check(binutil("readelf", isa), "-lW", program)
    expected = LOOPS + NESTED * ((cc, language) != ("clang14", "c"))
    expected += [*scope(4, 0), "caught"] * (language == "c++")
    assert run(switched_on(program), isa=isa).stderr.splitlines() == expected
    ends = run(switched_on(program, "loop_end"), isa=isa)
    assert (ends.stdout, ends.stderr.count("loop_end")) == ("0\n", expected.count("loop_end: "))


def test_a_disabled_scope_is_nothing(tmp_path):
    program = build(tmp_path / "scopes", FIXTURES / "header/scopes.c", "-DMARK_DISABLE")
    assert (markers(program), run(program).stdout) == ({}, "0\n")


CXX20 = """#include <markpatch.h>
#include <coroutine>
std::coroutine_handle<> waiting;
struct Pause : std::suspend_always { void await_suspend(std::coroutine_handle<> it) { waiting = it; } };
struct Task { struct promise_type {
    Task get_return_object() { return {}; }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() {}
}; };
Task task(int n) { MARK_SCOPE(task, "%d", n); co_await Pause{}; MARK(resumed, "%d", n + 1); }
constexpr int twice(int n) { MARK_SCOPE(twice, "%s %d", __func__, n); MARK(inside, "%d", n); return 2 * n; }
static_assert(twice(2) == 4);
int main(int n, char **) { task(n); MARK(paused, ""); waiting.resume(); return twice(n) - 2; }
"""


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("cc", "level"), [("gcc", "-O0"), ("gcc", "-O2"), ("clang", "-O0"), ("clang", "-O2")])
def test_coroutines_and_constexpr_functions(cc, level, layout, tmp_path):
    program = build_text(tmp_path, CXX20, "-std=c++20", "-pedantic", level, layout, suffix=".cpp", cc=cc)
    assert (run(program).returncode, complaints(program)) == (0, [])
    assert run(switched_on(program)).stderr.splitlines() == [
        *("task_begin: 1", "paused: ", "resumed: 2", "task_end: "),
        *("twice_begin: twice 1", "inside: 1", "twice_end: "),
    ]


@pytest.mark.parametrize("cc", ["gcc", "clang"])
@pytest.mark.parametrize(
    ("isa", "target"), [("x86_64", "arch=haswell"), ("x86_64", "no-sse2"), ("thumb", "arm"), ("arm", "thumb")]
)
def test_a_function_with_a_target_of_its_own_in_cxx20(isa, target, cc, tmp_path):
    text = f'#include <markpatch.h>\n__attribute__((target("{target}"))) void f(int n) {{ MARK(m, "%d", n); }}'
    built = build_text(tmp_path, text, "-std=c++20", "-O2", "-c", suffix=".cpp", isa=isa, cc=cc)
    assert [site.function for site in markers(built)["m"].sites] == ["f(int)"]


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_class_for_a_string_does_not_compile(cc):
    def errors(statement, *flags):
        text = "#include <markpatch.h>\n#include <string>\n#include <string_view>\nstruct Bits { int low : 3; };\n"
        text += f"void f(std::string s, std::string_view v, Bits b, int n) {{ char a[n]; {statement}; }}"
        command = *compiler(cc=cc, cxx=True), *markpatch.cflags(), "-std=c++17", "-w", *flags, "-fsyntax-only"
        return capture(*command, "-xc++", "-", input=text).stderr

    long = "x" * 3000
    for arguments in ('"%s", s', '"%d%% %m %-*.*s", n, n, n, v', '"%2$s %1$d", n, v', f'"{long}%s{long}", b'):
        assert "pass its c_str()" in errors(f"MARK(m, {arguments})"), arguments
    assert "pass its c_str()" in errors('MARK_SCOPE(m, "%s", v)', "-DMARK_DISABLE")
    assert errors('MARK(m, "%s %s %d %p %d", s.c_str(), a, b.low, NULL, [n] { return n; }())') == ""
    assert errors('MARK(m, "%%s %d %s", b, a)') == ""  # as released: a probe of the user's own may take it


BARE = """#include <markpatch.h>
int seen;
__attribute__((used)) void probe(const char *format, ...) {
    __builtin_va_list args;
    __builtin_va_start(args, format);
    seen += __builtin_va_arg(args, int);
    __builtin_va_end(args);
}
int work(int n) { MARK(bare, "%d", n); return seen; }
"""


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("cc", "ld", "level"), [("gcc", "bfd", "-O0"), ("clang", "lld", "-O2")])
@pytest.mark.parametrize("isa", ISAS)
def test_freestanding_needs_no_library(isa, cc, ld, level, layout, tmp_path):
    flags = "-DMARK_FREESTANDING", "-ffreestanding", "-nostdinc", "-nostdlib", "-shared", "-fPIC", "-Wl,-z,defs"
    library = build_text(tmp_path, BARE, level, layout, *flags, name="libbare.so", isa=isa, cc=cc, ld=ld)
    program = build_text(tmp_path, "int work(int); int main(void) { return work(7); }", library, isa=isa)
    assert (run(program, isa=isa).returncode, complaints(library)) == (0, [])
    assert "has no built-in probe" in cli("enable", library, "bare", "--in-place").err
    assert run(program, isa=isa).stderr == ""
    markpatch.enable(library, "bare", probe="probe", in_place=True)
    assert run(program, isa=isa).returncode == 7


@pytest.mark.parametrize("order", [1, -1])
def test_freestanding_and_hosted_objects_link_together(order, tmp_path):
    bare = build_text(tmp_path, BARE, "-c", "-O2", "-DMARK_FREESTANDING", name="bare.o")
    text = '#include <markpatch.h>\nint work(int); int main(void) { MARK(hosted, "x"); return work(7); }'
    program = build(tmp_path / "both", *[bare, build_text(tmp_path, text, "-c", name="main.o")][::order])
    assert run(switched_on(program)).stderr == "hosted: x\n"
    assert capture(sys.executable, "-m", "markpatch", "run", "-e", "hosted", "--", program).stderr == "hosted: x\n"
    with markpatch.trace("*", command=[program]) as trace:
        assert [event.marker for event in trace] == ["hosted", "bare"]


def test_a_marked_library_calls_no_helper_of_libgcc(tmp_path):
    """Those for atomics have no landing pads, and would take BTI from the library."""
    built = build_text(tmp_path, BARE, "-O2", "-c", isa="aarch64")
    assert "__aarch64_" not in check(binutil("nm", "aarch64"), built)


def test_a_bare_metal_target():
    need("clang-19")
    command = "clang-19", "--target=aarch64-none-elf", "-DMARK_FREESTANDING", *markpatch.cflags(), "-S", "-xc", "-"
    assert "__mark_kprobe_bare" in check(*command, "-o-", input=BARE)


PROBED = """#include <markpatch.h>
int main(int n, char **v) { volatile short small = n - 3; MARK(ev, "%d %lld %s", small, n + 0x500000000LL, v[1]); }"""


@pytest.mark.parametrize("dialect", ["att", "intel"])
@pytest.mark.parametrize("cc", ["gcc", "clang"])
@pytest.mark.parametrize("isa", ["x86_64", "i386"])
def test_usdt_operands_are_the_same_in_either_dialect(isa, cc, dialect, tmp_path):
    program = build_text(tmp_path, PROBED, "-O2", "-DMARK_USDT", f"-masm={dialect}", isa=isa, cc=cc)
    on = switched_on(program, "mark:ev=%d %llx %s")
    assert run(on, "text", isa=isa).stderr == "mark:ev: -1 500000002 text\n"
    if isa == "x86_64":
        need("gdb")
        commands = "break -probe-stap mark:ev", "run text", "print $_probe_arg0"
        assert "= -1" in capture("gdb", "-nx", "-batch", *(f"-ex={it}" for it in commands), program).stdout


@pytest.mark.parametrize("ld", ["bfd", "gold", "lld", "mold"])
def test_the_kernel_finds_the_semaphore(ld, tmp_path):
    program = build_text(tmp_path, PROBED, "-O2", "-DMARK_USDT", "-Wl,--gc-sections", ld=ld)
    elf = open_linked(str(program))[0]
    relro, offset = (
        elf.segment_of_type(PT_GNU_RELRO),
        elf.offset_of(markers(program)["mark:ev"].sites[0].usdt.semaphore),
    )
    assert offset // 4096 > (relro.offset + relro.file_size - 1) // 4096
    need("bpftrace")
    need_root("for bpftrace")
    script = f'usdt:{program}:mark:ev {{ printf("got %d\\n", arg0); }}'
    assert "got -1" in capture("bpftrace", "-e", script, "-c", f"{program} text").stdout
