"""markpatch.h in the places and dialects that users put it."""

import re

import pytest
from support.header import build, build_text
from support.tools import (
    FIXTURES,
    ISAS,
    binutil,
    capture,
    check,
    compiler,
    markers,
    need,
    run,
    switched_on,
)

import markpatch

HEADER = FIXTURES / "header"
LAYOUTS = {"nop": [], "slot": ["-DMARK_SLOTS"], "usdt": ["-DMARK_USDT"]}

PLAIN_HITS = [
    *(f"{name}: {n}" for n in range(3) for name in ("in_inline", "unrolled")),
    "counted: 1",
    "shadowed: ",
    'escapes: "{a|b}" $1 \\ \\tABA\\x07? \xe9 100%; # @ //',
    "types: -9223372036854775808 1.5 x -2 5 end",
    "many: 1 2 3 4 5 6 7 8 9.5 10 11 12",
    *(f"{name}: {name}" for name in ("a", "a_jump", "a_call", "kprobe_a")),
    "longer: " + "x" * 5000,
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("cc", "level"), [("gcc", "-O0"), ("gcc", "-O3"), ("clang", "-O2"), ("clang14", "-O0")])
@pytest.mark.parametrize("isa", ISAS)
def test_strict_c99(isa, cc, level, layout, tmp_path):
    flags = ["-std=c99", "-pedantic", level, *LAYOUTS[layout]]
    program = build(tmp_path / "plain", HEADER / "plain.c", *flags, isa=isa, cc=cc)
    off = run(program, isa=isa)
    assert (off.stdout, off.stderr) == ("evaluated=0 errno kept=1\n", "")
    on = run(switched_on(program), isa=isa)
    assert on.stdout == "evaluated=1 errno kept=1\n"
    assert on.stderr.split("\n")[:-1] == PLAIN_HITS
    found = markers(program)
    assert found["escapes"].format == '"{a|b}" $1 \\ \tABA\a? \xe9 100%%; # @ //'
    assert found["shadowed"].format == ""
    assert {marker.layout for marker in found.values()} - {"usdt"} == {"slot" if layout == "slot" else "nop"}


CXX_HITS = """\
built: 0
repeated: first 1
built: 1
repeated: second 2
in_lambda: 2
in_forced: 1
in_forced: 2
built: 2
destroyed: 2
in_inline: n=1
in_template: size=1
in_template: size=4
repeated: other 3
in_template: size=4
in_inline: n=6
destroyed: 1
destroyed: 0
"""
CXX_WAYS = [
    *((isa, *way) for isa in ISAS for way in [("gcc", "bfd", "-O2 -std=c++11"), ("clang14", "lld", "-O1 -std=c++11")]),
    ("x86_64", "gcc", "gold", "-O0 -std=c++20 -ffunction-sections -Wl,--gc-sections"),
    ("x86_64", "gcc", "mold", "-O2 -ffunction-sections -Wl,--gc-sections"),
    ("x86_64", "gcc", "bfd", "-O2 -flto -flto-partition=max -flto=2"),
    ("x86_64", "clang", "lld", "-O2 -flto=thin -std=c++20"),
    ("x86_64", "clang", "mold", "-O0"),
    ("x86_64", "clang14", "bfd", "-O0"),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("isa", "cc", "ld", "flags"), CXX_WAYS)
def test_cxx_copies(isa, cc, ld, flags, layout, tmp_path):
    sources = HEADER / "copies.cpp", HEADER / "copies_other.cpp"
    program = build(tmp_path / "copies", *sources, "-pedantic", *flags.split(), *LAYOUTS[layout], isa=isa, cc=cc, ld=ld)
    assert run(program, isa=isa).stdout == "15\n"
    markpatch.enable(program, "*", in_place=True)
    result = run(switched_on(program, "throwing", inline=True), isa=isa)
    assert (result.stdout, result.stderr) == ("caught from the probe\n15\n", CXX_HITS)
    found = markers(program)
    assert {site.format for site in found["repeated"].sites} == {"first %d", "second %d", "other %d"}
    assert {site.function for site in found["in_template"].sites} == {"char twice<char>(char)", "int twice<int>(int)"}
    assert len(found["in_inline"].sites) == 1


@pytest.mark.parametrize("layout", ["nop", "slot"])
@pytest.mark.parametrize("cc", ["gcc", "clang"])
@pytest.mark.parametrize("isa", ["arm", "thumb"])
def test_functions_in_the_other_arm_mode(isa, cc, layout, tmp_path):
    text = """#include <markpatch.h>
    __attribute__((noinline, target("arm"))) void a(int n) { MARK(in_arm, "%d", n); }
    __attribute__((noinline, target("thumb"))) void t(int n) { MARK(in_thumb, "%d", n); }
    int main(void) { a(1); t(2); }"""
    program = build_text(tmp_path, text, "-O2", "-s", *LAYOUTS[layout], isa=isa, cc=cc)
    assert [marker.sites[0].isa for marker in markers(program).values()] == ["arm", "thumb"]
    assert run(switched_on(program), isa=isa).stderr == "in_arm: 1\nin_thumb: 2\n"


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_markers_across_a_variable_length_array(cc, tmp_path):
    text = """#include <markpatch.h>
    int main(int n, char **v) { MARK(before, "%d", n); char a[n + 1]; a[0] = !v; MARK(after, "%d", a[0]); }"""
    program = build_text(tmp_path, text, "-O2", "-DMARK_SLOTS", cc=cc)
    assert run(switched_on(program)).stderr == "before: 1\nafter: 0\n"


@pytest.mark.parametrize("layout", ["nop", "slot"])
@pytest.mark.parametrize("isa", ISAS)
def test_label_is_at_the_site(isa, layout, tmp_path):
    program = build(tmp_path / "plain", HEADER / "plain.c", "-O3", *LAYOUTS[layout], isa=isa)
    symbols = re.findall(r"^(\w+) t __mark_kprobe_unrolled\b", check(binutil("nm", isa), program), re.MULTILINE)
    sites = markers(program)["unrolled"].sites
    assert sorted(int(address, 16) for address in symbols) == [site.address for site in sites]


@pytest.mark.parametrize("cc", ["gcc", "clang"])
@pytest.mark.parametrize("define", ["MARK_SLOTS", "MARK_USDT", "MARK_DISABLE", "NOTHING"])
def test_formats_are_checked(cc, define):
    text = '#include <markpatch.h>\nvoid f(void) { MARK(m, "%s", 1); }'
    command = *compiler(cc=cc), *markpatch.cflags(), "-Wall", f"-D{define}", "-fsyntax-only", "-xc", "-"
    assert capture(*command, input=text).stderr.count("[-Wformat") == 1


def test_disabled_markers_compile_to_nothing(tmp_path):
    text = """#include <markpatch.h>
    static void probe(const char *format, int n) { (void)format; (void)n; }
    int f(int n, int unused) { MARK(m, "%d", unused); MARK_INLINE(i, probe, "%d", n); return n; }"""
    marked = build_text(tmp_path, text, "-O2", "-c", "-DMARK_DISABLE").read_bytes()
    assert marked == build_text(tmp_path, "int f(int n) { return n; }", "-O2", "-c").read_bytes()


@pytest.mark.parametrize("target", ["riscv64-linux-gnu", "aarch64_be-linux-gnu", "x86_64-linux-gnux32"])
def test_other_architectures_get_nothing(target):
    need("clang-19")
    text = '#include <markpatch.h>\nvoid f(int n) { MARK(m, "%d", n); }'
    command = "clang-19", f"--target={target}", *markpatch.cflags(), "-Wall", "-Werror", "-S", "-xc", "-", "-o-"
    assert "mark" not in check(*command, input=text)


def test_lines_from_threads_are_whole(tmp_path):
    text = """#include <markpatch.h>
    #include <pthread.h>
    static void *work(void *id) { for (int i = 0; i < 2000; i++) MARK(hit, "%ld %0600d", (long)id, i); return id; }
    int main(void) {
        pthread_t threads[4];
        for (long i = 0; i < 4; i++) pthread_create(&threads[i], 0, work, (void *)i);
        for (int i = 0; i < 4; i++) pthread_join(threads[i], 0);
    }"""
    lines = run(switched_on(build_text(tmp_path, text, "-O2", "-pthread"))).stderr.splitlines()
    assert sorted(lines) == [f"hit: {thread} {i:0600}" for thread in range(4) for i in range(2000)]


def test_errno_is_kept_when_standard_error_is_closed(tmp_path):
    text = """#include <markpatch.h>
    #include <errno.h>
    #include <unistd.h>
    int main(void) { errno = EDOM; MARK(open, "%m"); close(2); MARK(closed, "x"); return errno != EDOM; }"""
    result = run(switched_on(build_text(tmp_path, text, "-O2")))
    assert (result.returncode, result.stderr) == (0, "open: Numerical argument out of domain\n")


def test_slot_layout_obeys_a_2006_loader(tmp_path):
    text = """#include <markpatch.h>
    #include <stdio.h>
    extern void *volatile over __asm__("__mark_m_jump_over"), *volatile to_call __asm__("__mark_m_jump_call");
    extern markpatch_call *volatile call __asm__("__mark_m_call");
    static __attribute__((noipa)) void hit(int n) { MARK(m, "%d", n); }
    static void probe(const char *format, ...) { puts(format); }
    int main(void) { hit(1); over = to_call; hit(2); call = probe; hit(3); }"""
    result = run(build_text(tmp_path, text, "-O2", "-DMARK_SLOTS"))
    assert (result.stdout, result.stderr) == ("%d\n", "")
