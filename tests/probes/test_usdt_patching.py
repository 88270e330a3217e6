"""Switching on USDT probes, in fixtures that are then run."""

import os
import random
import re
import struct
import sys
from pathlib import Path

import pytest
from support.auditing import rules
from support.processes import Target
from support.tools import (
    FIXTURES,
    ISAS,
    binutil,
    build,
    build_runtime,
    build_text,
    check,
    cli,
    compile_dispatcher_with_clang,
    compiler,
    fixture_build,
    isa_name,
    launcher,
    markers,
    need,
    release_compiler,
    run,
    switched_on,
)

import markpatch
from markpatch.arch import ARCHITECTURES
from markpatch.native import blocks
from markpatch.resources import c_files

SOURCES = FIXTURES / "usdt"
each_isa = pytest.mark.parametrize("isa", ISAS)
QUIET, RAISED = "errno kept=1 semaphore=0\n", "errno kept=1 semaphore=1\n"
VALUES = [
    f"app:registers: 241 -15 240 -3855 {0x80A0F0F1} {0x80A0F0F1 - 2**32} {0x1122334480A0F0F1} -1",
    "app:memory: -7 10 -20 30 60 -20",
    "app:floats: 1.5 1.5 0.100000001",
    "app:wild: (unreadable) 4",
]
NOTE = '#include "usdt/note.h"\n#include <stdio.h>\n'


def forms(directory, isa, *flags, **options):
    return build(directory / "forms", SOURCES / "forms.c", "-O1", "-funwind-tables", *flags, isa=isa, **options)


@pytest.mark.parametrize(("ld", "mode"), [("bfd", "-pie"), ("lld", "-no-pie"), ("bfd", "-static"), ("mold", "-pie")])
@each_isa
def test_every_operand_form(isa, ld, mode, tmp_path):
    program = forms(tmp_path, isa, mode, ld=ld)
    status, _, err = cli("enable", program, "app:[!t]*", "--in-place")
    assert (status, err.count("operand 1 of 'app:unknown'")) == (0, 1)
    markpatch.enable(program, "app:text", format="<%s>", in_place=True)
    texts = [f"app:text: <{text}>" for text in ("fine", "(null)", "(bad pointer)", "(bad pointer)")]
    for _ in range(2):
        result = run(program, isa=isa)
        assert (result.stdout, result.stderr.splitlines()) == (
            RAISED,
            [*VALUES, "app:unknown: ?", *texts, "app:guarded: "],
        )
        check(binutil("strip", isa), program)
    assert rules(program) == ["left-enabled"]
    markpatch.disable(program, "*", in_place=True)
    result = run(program, isa=isa)
    assert (result.stdout, result.stderr, rules(program)) == (QUIET, "", [])
    assert run(switched_on(program, "app:guarded"), isa=isa).stdout == RAISED


@pytest.mark.parametrize("mode", ["-pie", "-static"])
@each_isa
def test_a_named_probe_gets_the_values_and_cannot_change_errno(isa, mode, tmp_path):
    result = run(switched_on(forms(tmp_path, isa, mode), "app:[rmfw]*", probe="show"), isa=isa)
    assert result.stdout.splitlines() == [*(line.split(": ")[1] for line in VALUES[:3]), QUIET.strip()]


@each_isa
def test_a_backtrace_passes_the_site(isa, tmp_path):
    program = switched_on(forms(tmp_path, isa), "app:text", probe="unwind")
    assert run(program, isa=isa).stdout == f"{'%lu' if '64' in isa else '%u'} reached main: 1\n" * 4 + QUIET


@pytest.mark.parametrize(
    ("isa", "feature", "flags"),
    [
        ("x86_64", "sse2", []),
        ("x86_64", "sse2", ["-DX87"]),
        ("x86_64", "avx", ["-mavx"]),
        ("x86_64", "avx512bw", ["-DUPPER"]),
        ("x86_64", "avx512bw", ["-DUPPER", "-DX87", "-mavx"]),
        ("aarch64", "", []),
    ],
)
def test_every_register_and_flag_is_kept(isa, feature, flags, tmp_path):
    if feature not in Path("/proc/cpuinfo").read_text():
        pytest.skip(f"this processor has no {feature}")
    program = build(tmp_path / "live", SOURCES / "live.c", "-O1", *flags, isa=isa)
    assert run(program, isa=isa).stdout == "changed=0 hits=0 misaligned=0\n"
    assert run(switched_on(program, probe="clobber"), isa=isa).stdout == "changed=0 hits=1 misaligned=0\n"
    result = run(switched_on(program), isa=isa)
    assert (result.stdout, result.stderr[:9]) == ("changed=0 hits=0 misaligned=0\n", "app:live:")


@pytest.mark.parametrize(
    ("isa", "processor", "flags"),
    [
        ("i386", "max", "-mavx"),
        ("i386", "pentium3", "-msse"),
        ("i386", "pentium2,-fxsr", ""),
        ("arm", "max", "-mfpu=neon"),
        ("thumb", "max", "-mfpu=neon"),
        ("thumb", "cortex-r5f", ""),  # it has only 16 double registers
    ],
)
def test_every_register_and_flag_is_kept_on_32_bit_machines(isa, processor, flags, tmp_path):
    program = build(tmp_path / "live", SOURCES / "live32.c", "-O1", "-static", *flags.split(), isa=isa)
    qemu = *launcher(isa), "-cpu", processor
    assert check(*qemu, program) == "changed=0 hits=0 misaligned=0\n"
    assert check(*qemu, switched_on(program, probe="clobber")) == "changed=0 hits=1 misaligned=0\n"
    assert check(*qemu, switched_on(program)) == "changed=0 hits=0 misaligned=0\n"


@pytest.mark.parametrize("processor", ["qemu64", "SandyBridge,check=off"])
def test_older_processors_save_their_state_in_other_ways(processor, tmp_path):
    need("qemu-x86_64")
    program = switched_on(build(tmp_path / "live", SOURCES / "live.c", "-O1", "-DX87"), probe="clobber")
    assert check("qemu-x86_64", "-cpu", processor, program) == "changed=0 hits=1 misaligned=0\n"


@each_isa
def test_clang_can_compile_the_added_code(isa, tmp_path, monkeypatch):
    compile_dispatcher_with_clang(isa, monkeypatch)
    assert run(switched_on(forms(tmp_path, isa), "app:[rmfw]*"), isa=isa).stderr.splitlines() == VALUES


@pytest.mark.parametrize("isa", ["x86_64", "i386", "thumb"])
def test_the_built_in_probe_prints_what_printf_does(isa, tmp_path):
    chance, cases = random.Random(6), []
    doubles = [0.0, -0.0, 0.5, 2.5, 9.9999995, 1e-5, 123456789.0, 5e-324, 1.7976931348623157e308, float("inf"), 1e6]
    for _ in range(4000):
        letter = chance.choice("diuxXocspfFeEgGfeg")
        length = chance.choice(["", "hh", "h", "l", "ll", "z"]) if letter in "diuxXo" else ""
        flags = "".join(
            chance.sample("-" if letter in "csp" else "-+ #0", chance.randint(0, 1 if letter in "csp" else 3))
        )
        places = chance.choice([chance.randint(0, 25), chance.randint(0, 25), chance.randint(0, 1100)])
        precision = "" if letter in "cp" else chance.choice(["", ".", f".{places}"])
        anything = struct.unpack("<d", chance.randbytes(8))[0]
        others = [chance.uniform(-1e4, 1e4), chance.expovariate(1) ** 40, anything, chance.randint(0, 9999) / 16]
        double = chance.choice(chance.choice([doubles, others]))
        value = chance.choice([0, 1, chance.getrandbits(64), chance.getrandbits(9)])
        value = {"s": "0", "c": "65"}.get(letter, f"{value}u")
        value = f"{struct.unpack('<Q', struct.pack('<d', double))[0]}u" if letter in "fFeEgG" else value
        kind = "REAL" if letter in "fFeEgG" else "WIDE" if length == "ll" else "WORD"
        text = '"some text"' if letter == "s" else "0"
        width = chance.choice(["", chance.randint(1, 30)])
        cases.append(f'{{"[%{flags}{width}{precision}{length}{letter}]", {value}, {kind}, {text}}}')
    text = """#include "dispatcher.h"
    #include <stdio.h>
    #include <string.h>
    #include <unistd.h>
    long markpatch_system_call(long n, long a, long b, long c, long d, long e) { return syscall(n, a, b, c, d, e, 0); }
    __asm__(".pushsection .data; .balign 4; .globl markpatch_file; markpatch_file: .long 0, 60; .zero 72; .popsection");
    enum kind { WORD, WIDE, REAL };
    static const struct { const char *format; u64 value; enum kind kind; const char *text; } cases[] = {CASES};
    int main(void) {
        for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
            const char *format = cases[i].format;
            u64 value = cases[i].kind == WORD ? (uintptr_t)(cases[i].value + (uintptr_t)cases[i].text) : cases[i].value;
            double real;
            memcpy(&real, &value, 8);
            markpatch_print(format, format, &value, 0);
            printf("%s: ", format);
            if (cases[i].kind == REAL) printf(format, real);
            else if (cases[i].kind == WIDE) printf(format, value);
            else printf(format, (uintptr_t)value);
            puts("");
        }
    }""".replace("CASES", ",".join(cases))
    directory = markpatch.include_dir().parent / "dispatcher"
    sources = directory / "print.c", directory / "decimal.c"
    flags = f"-I{directory}", "-fsanitize=address,undefined" if isa == "x86_64" else "-O2"
    result = run(build_text(tmp_path, text, *sources, *flags, isa=isa), isa=isa)
    assert len(result.stdout.splitlines()) == len(cases)
    assert result.stderr.splitlines() == result.stdout.splitlines()


@pytest.mark.exhaustive
@each_isa
def test_the_added_c_has_no_warnings_under_gcc(isa, tmp_path):
    architecture = next(it for it in ARCHITECTURES if isa_name(isa) in [own.name for own in it.instruction_sets])
    blocks.compile_block(blocks.TRACING_AGENT, architecture, release_compiler(isa), tmp_path / "block")
    assert b"markpatch_enter" in (tmp_path / "block").read_bytes()


@pytest.mark.exhaustive
@each_isa
def test_the_added_c_has_no_warnings_under_clang(isa, tmp_path):
    sources = c_files("dispatcher", "recorder", "tracing_agent")
    flags = "-Wall", "-Wextra", "-Werror", "-O2", "-ffreestanding", "-c", *markpatch.cflags()
    check(*compiler(isa, "clang"), *flags, *sources, cwd=tmp_path)
    assert len(list(tmp_path.glob("*.o"))) == len(sources)


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        ("%d", "does not fit"),
        ("%c", "does not fit"),
        ("%1$f %1$lu", "two types"),
        ("%1$lu %lu", "numbers only some"),
        ("%2$lu", "takes value 2"),
        ("%s %s", "takes 2 values"),
        ("%n", "not supported"),
        ("%", "not supported"),
    ],
)
def test_a_format_that_does_not_fit(format, cause, tmp_path):
    status, _, err = cli("enable", forms(tmp_path, "x86_64"), "app:text", "--format", format, "-o", tmp_path / "out")
    assert (status, cause in err, (tmp_path / "out").exists()) == (2, True, False)


@pytest.mark.parametrize("isa", ["i386", "arm", "thumb"])
def test_a_markers_usdt_twin_in_a_32_bit_file(isa, tmp_path):
    (program,) = fixture_build(f"{isa}-gcc-bfd-O2-pie-nop-usdt", tmp_path)
    assert run(switched_on(program, "mark:boot"), isa=isa).stderr == "mark:boot: \n"


def test_a_file_for_older_arm_processors_is_refused(tmp_path):
    text = NOTE + 'void work(void) { __asm__ volatile(NOTE("m", "0", "") : :); }'
    library = build_text(tmp_path, text, "-march=armv6", "-mfpu=vfp", "-shared", "-nostdlib", isa="arm")
    status, _, err = cli("enable", library, "app:m", "--dry-run")
    assert (status, "before ARMv7" in err) == (2, True)


HEMMED = {
    "a call": "jmp 1f; call 2f; 1: NOTE 2: dec %%edi; jg 1b; call 1b",
    "a table of offsets": "lea 3f(%%rip), %%rdx; movslq (%%rdx,%%rdi,4), %%rax; add %%rdx, %%rax; jmp *%%rax;"
    "1: NOTE 2: .pushsection .rodata; .balign 4; 3: .long 1b - 3b, 2b - 3b; .popsection",
    "a table of wide offsets": "lea 3f(%%rip), %%rdx; add (%%rdx,%%rdi,8), %%rdx; jmp *%%rdx;"
    "1: NOTE 2: .pushsection .rodata; .balign 8; 3: .quad 1b - 3b, 2b - 3b; .popsection",
    "a pointer": "jmp *3f(%%rip); 1: NOTE 2: .pushsection .data; .balign 8; 3: .quad 2b, 1b; .popsection",
    "label arithmetic": "lea 1f(%%rip), %%rax; imul %%edi, %%edi; add %%rdi, %%rax; jmp *%%rax; 1: NOTE 2:",
    "another probe": "OTHER NOTE OTHER",
}


@pytest.mark.parametrize("entry", HEMMED)
def test_a_site_whose_neighbour_is_entered_is_refused_with_its_marker(entry, tmp_path):
    code = HEMMED[entry].replace("NOTE", '" NOTE("m", "0", "") "').replace("OTHER", '" NOTE("other", "0", "") "')
    text = f"""{NOTE}__attribute__((noinline)) void hemmed(long n) {{
        __asm__ volatile("{code};" FILLER : "+D"(n) : : "rax", "rdx");
    }}
    int main(int n, char **v) {{ __asm__ volatile(FILLER NOTE("m", "0", "") FILLER : :); hemmed(n); return !v; }}"""
    status, _, err = cli("enable", build_text(tmp_path, text, "-O2"), "app:m", "--dry-run")
    assert (status, "the patch site is too small" in err) == (2, True)


def test_a_landing_pad_is_not_moved(tmp_path):
    """The probe ends the code that throws nothing, and the handler comes straight after it."""
    source = tmp_path / "pad.s"
    source.write_text("""
    .globl main; .type main, @function
    main: .cfi_startproc; .cfi_personality 3, __gxx_personality_v0; .cfi_lsda 3, .Ltable
    .Lcall: call getpid
    .Lsite: nop
    .Lpad: mov $0x12345678, %eax; ret
    .cfi_endproc; .size main, . - main
    .section .gcc_except_table, "a"; .Ltable: .byte 255, 255, 1, 4, .Lcall - main, 5, .Lpad - main, 0
    .section .note.stapsdt, "", "note"; .long 8, 32, 3; .asciz "stapsdt"; .quad .Lsite, 0, 0; .asciz "app", "mm", ""
    .section .note.GNU-stack, "", @progbits
    """)
    program = build(tmp_path / "pad", source, "-no-pie", "-lstdc++")
    assert "something may branch to" in cli("enable", program, "app:mm", "--dry-run").err


def test_gdb_reads_the_patched_files_probes(tmp_path):
    need("gdb")
    program = switched_on(forms(tmp_path, "x86_64"), "app:text", "app:guarded")
    commands = "break -probe-stap app:text", "run", 'printf "got %s\\n", $_probe_arg0', "delete", "continue"
    out = check("gdb", "-nx", "-batch", *(f"-ex={command}" for command in commands), program)
    assert ("got fine" in out, RAISED in out) == (True, True)


GUARDED = f"""{NOTE}
__attribute__((section(".probes"), used, visibility("hidden"))) volatile unsigned short semaphore;
int work(long n) {{
    if (semaphore) __asm__ volatile(FILLER NOTE("hit", "semaphore", "-8@%0 -4@" MINUS_TWO) FILLER : : "r"(n));
    return semaphore;
}}"""
OPENER = """#include <dlfcn.h>
#include <stdio.h>
int main(int, char **v) {
    for (long n = 0; getchar() != EOF; n++) {
        static void *library;
        library = library ? library : dlopen(v[1], RTLD_NOW);
        printf("%d\\n", ((int (*)(long))dlsym(library, "work"))(n));
        fflush(stdout);
        if (n == 5) { dlclose(library); library = 0; }
    }
}"""


@pytest.fixture
def opened(tmp_path):
    """A program, and the patched library that it opens, with its probe off."""
    library = build_text(
        tmp_path, GUARDED, "-O2", "-shared", "-fPIC", "-s", '-DMINUS_TWO="$-2"', "-Wl,--no-as-needed", name="libwork.so"
    )
    markpatch.enable(library, "*", in_place=True)
    markpatch.disable(library, "*", in_place=True)
    return build_text(tmp_path, OPENER), library


def test_a_patched_probe_is_switched_by_pid(opened):
    with Target(*opened, user=None) as target:
        assert target.ask() == ("0", [])
        markpatch.enable_process(target.pid, "app:hit")
        assert target.ask() == ("1", ["app:hit: 2 -2"])
        found = [marker for listing in markpatch.list_process(target.pid) for marker in listing.markers]
        assert [marker.state for marker in found if marker.name.startswith("app:")] == ["call"]
        markpatch.disable_process(target.pid, "app:hit")
        assert target.ask() == ("0", [])


def test_run_and_mark_attach_reach_a_patched_library_opened_later(opened, tmp_path):
    runtime = markpatch.build_runtime(tmp_path / "runtime")
    counter = build(
        tmp_path / "libcounter.so",
        SOURCES / "counter.c",
        "-shared",
        "-fPIC",
        str(runtime),
        f"-Wl,-rpath={runtime.parent}",
    )
    environment = os.environ | {"COUNT": "app:hit"}
    markpatch.enable(opened[0], load=counter, output=tmp_path / "loading")
    result = run(tmp_path / "loading", opened[1], input="\n" * 8, env=environment)
    assert (result.stdout, result.stderr) == ("1\n" * 8 + "8 hits, last '7 -2'\n", "")
    result = run(sys.executable, "-m", "markpatch", "run", "-e", "app:*", "--", *opened, input="\n\n")
    assert (result.stdout, re.findall("^app:hit.*", result.stderr, re.MULTILINE)) == (
        "1\n1\n",
        ["app:hit: 0 -2", "app:hit: 1 -2"],
    )


@pytest.mark.parametrize("isa", ISAS[1:])
def test_mark_attach_on_other_machines(isa, tmp_path):
    runtime = build_runtime(tmp_path / "runtime", isa) / "libmarkpatch.so"
    flags = "-shared", "-fPIC", str(runtime), f"-Wl,-rpath={runtime.parent}"
    counter = build(tmp_path / "libcounter.so", SOURCES / "counter.c", *flags, isa=isa)
    program = switched_on(forms(tmp_path, isa), "app:floats", "app:registers", load=[counter])
    result = run(program, isa=isa, env=os.environ | {"COUNT": "app:floats"})
    assert (result.stdout, result.stderr.splitlines()) == (QUIET + "1 hits, last '1.5 1.5 0.100000001'\n", VALUES[:3:2])
    assert markers(program)["app:floats"].state == "call"
    markpatch.disable(program, "*", in_place=True)
    result = run(program, isa=isa, env=os.environ | {"COUNT": "app:registers"})
    assert (result.stdout, result.stderr) == (QUIET + f"1 hits, last '{VALUES[0].partition(': ')[2]}'\n", "")


@pytest.fixture
def nothing_prebuilt(monkeypatch):
    """Have markpatch compile the code that it adds, as it does where installing has not."""
    monkeypatch.setattr(blocks, "packaged_file", lambda *_: None)


@pytest.mark.usefixtures("nothing_prebuilt")
def test_an_unreadable_compiler_command_is_explained(tmp_path, monkeypatch):
    program = forms(tmp_path, "x86_64")
    monkeypatch.setenv("CC", "cc '")
    status, _, err = cli("enable", program, "app:text", "--dry-run")
    assert (status, "$CC" in err) == (2, True)


@pytest.mark.parametrize("flags", ["-march=haswell", "-fcf-protection=full -fno-inline", "-fno-omit-frame-pointer"])
@pytest.mark.usefixtures("nothing_prebuilt")
def test_the_flags_in_cc_do_not_reach_the_added_code(flags, tmp_path, monkeypatch):
    program, log = forms(tmp_path, "x86_64"), tmp_path / "log"
    assert cli("enable", program, "app:text", "-o", tmp_path / "plain")[0] == 0
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\necho "$1" >> {log}\nexec "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CC", f"{wrapper} cc {flags}")
    assert cli("enable", program, "app:text", "-o", tmp_path / "flagged")[0] == 0
    assert set(log.read_text().split()) == {"cc"}
    assert (tmp_path / "flagged").read_bytes() == (tmp_path / "plain").read_bytes()
