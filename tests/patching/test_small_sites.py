"""Sites of any length, and sites that branches hem in."""

import random

import pytest
from support.auditing import rules
from support.tools import build_text, markers, run, switched_on, with_sdt

import markpatch

NOTE = '#include "usdt/note.h"\n#include <stdio.h>\n'
FAR = ".fill 200, 1, 0xf8"  # clc, so that branches across it are long

# Each adds to %eax by the way that it takes, for %edi from 0 to 3. Then come the values of %edi at its hits.
HEMMED = {
    "a loop": ("test %%edi, %%edi; jne 2f; 1: NOTE 2: inc %%eax; dec %%edi; jg 1b", [0, 1, 2, 1]),
    "short branches": ("cmp $1, %%edi; je 1f; jg 2f; add $10, %%eax; 1: NOTE 2: add $100, %%eax", [0, 1]),
    "long branches": (f"cmp $1, %%edi; je 1f; jg 2f; {FAR}; add $10, %%eax; 1: NOTE 2: add $100, %%eax", [0, 1]),
    "a call before": ("cmp $1, %%edi; jg 2f; call nothing; NOTE 2: add $3, %%eax", [0, 1]),
    "a jump before": ("cmp $1, %%edi; jg 1f; jmp 2f; 1: NOTE 2: call nothing", [2, 3]),
    **{
        f"calls on both sides, the second {name}": (
            f"cmp $1, %%edi; jg 2f; je 1f; call count; 1: NOTE 2: {call}",
            [0, 1],
        )
        for name, call in [("direct", "call count"), ("through memory", "call *pointer(%%rip)")]
    },
    "targets on both sides": (
        "cmp $1, %%edi; jl 3f; je 1f; cmp $2, %%edi; je 2f; jmp 4f; 3: inc %%eax; 1: NOTE 2: inc %%eax; 4: inc %%eax",
        [0, 1],
    ),
    "two hemmed sites": (
        "cmp $1, %%edi; je 1f; jg 2f; inc %%eax; 1: NOTE 2: NOTE 3: dec %%edi; jg 3b",
        [0, 0, 1, 1, 2, 3],
    ),
}


@pytest.mark.parametrize("flags", ["-pie", "-no-pie -s"])
@pytest.mark.parametrize("case", HEMMED)
def test_branches_are_pointed_at_the_moved_copy(case, flags, tmp_path):
    code, hits = HEMMED[case]
    code = code.replace("NOTE", '" NOTE("m", "0", "-4@%%edi") "')
    text = f"""{NOTE}__asm__(".data; pointer: .quad count; .text; count: inc %eax; nothing: ret");
    __attribute__((noinline)) int hemmed(int n) {{
        int way = 0;
        __asm__ volatile("{code};" FILLER : "+D"(n), "+a"(way));
        return way;
    }}
    int main(void) {{ for (int n = 0; n < 4; n++) printf("%d ", hemmed(n)); }}"""
    program = build_text(tmp_path, text, "-O2", "-mno-red-zone", *flags.split())
    patched, expected = switched_on(program), run(program).stdout
    result = run(patched)
    assert (result.stdout, result.stderr.splitlines()) == (expected, [f"app:m: {n}" for n in hits])
    markpatch.disable(patched, "*", in_place=True)
    result = run(patched)
    assert (result.stdout, result.stderr, rules(patched)) == (expected, "", [])


def test_a_branch_in_code_that_moved_earlier_is_redirected_too(tmp_path):
    code = (
        'cmp $1, %%edi; " NOTE("early", "0", "") " jg 2f; {FAR}; cmp $1, %%edi; je 1f; add $10, %%eax;'
        '1: " NOTE("m", "0", "-4@%%edi") " 2: add $100, %%eax'
    ).replace("{FAR}", FAR)
    text = f"""{NOTE}int main(void) {{
        for (int n = 0, way = 0; n < 3; n++, printf("%d ", way))
            __asm__ volatile("{code};" FILLER : "+D"(n), "+a"(way));
    }}"""
    program = build_text(tmp_path, text, "-O2")
    expected = run(program).stdout
    markpatch.enable(program, "app:early", in_place=True)
    markpatch.disable(program, "app:early", in_place=True)
    result = run(switched_on(program, "app:m"))
    assert (result.stdout, result.stderr) == (expected, "app:m: 0\napp:m: 1\n")


def with_nop(directory, nop, isa="x86_64"):
    text = f"""#include <sys/sdt.h>
    #undef _SDT_NOP
    #define _SDT_NOP {nop}
    int main(int n, char **) {{ STAP_PROBE1(app, ev, n); }}"""
    return build_text(directory, text, "-O2", *with_sdt(directory), isa=isa)


@pytest.mark.parametrize("nop", [*(f".nops {size}" for size in (2, 3, 4, 5, 6, 8, 10, 11)), "nop; .nops 5"])
def test_a_nop_of_any_length(nop, tmp_path):
    program = with_nop(tmp_path, nop)
    assert (rules(program), run(switched_on(program)).stderr) == ([], "app:ev: 1\n")


@pytest.mark.parametrize(("isa", "nop"), [*(("i386", f".nops {size}") for size in range(2, 8)), ("thumb", "nop.w")])
def test_longer_nops_are_listed_in_32_bit_files(isa, nop, tmp_path):
    program = with_nop(tmp_path, nop, isa)
    assert (markers(program)["app:ev"].state, rules(program)) == ("off", [])


@pytest.mark.parametrize("alignment", [1, 16])
def test_functions_too_short_for_a_jump_jump_through_their_neighbours(alignment, tmp_path):
    tiny = "__attribute__((noipa)) void tiny#(int n) { STAP_PROBE1(app, ev, n); }"
    other = "__attribute__((noipa)) long other#(long n) { return n * 0x123456789# + 0x987654321; }"
    # Packed, they have no padding. Aligned, the last has none, and the others need theirs.
    functions = "".join((tiny + other if alignment == 1 else tiny).replace("#", str(n)) for n in range(3))
    others = "other0(1) + other1(1) + other2(1)" if alignment == 1 else "0L"
    text = f"""#include <stdio.h>
    #include <sys/sdt.h>
    {functions}
    int main(void) {{ tiny0(0), tiny1(1), tiny2(2); printf("%ld", {others}); }}"""
    program = build_text(tmp_path, text, "-O2", f"-falign-functions={alignment}", *with_sdt(tmp_path))
    result = run(switched_on(program))
    assert (result.stdout, result.stderr) == (run(program).stdout, "app:ev: 0\napp:ev: 1\napp:ev: 2\n")


def random_function(chance, number):
    """Assembly that is dense with probes and with jumps to them. It mixes its way into %eax, by the bits of %edi."""
    count, lines = chance.randint(4, 14), []
    for label in range(count):
        target = f"{chance.randint(label + 1, count) + 100}f"
        lines += [
            f"{label + 100}:",
            chance.choice(
                [
                    *[f'" SITE("p{number}_{label}") "'] * 4,
                    *[f"test ${1 << chance.randrange(4)}, %%dil; jnz {target}"] * 4,
                    *["call count", "call *pointer(%%rip)", "inc %%eax", f"imul ${label + 3}, %%eax"],
                    *[f"jmp {target}", f"add ${label * 1000}, %%eax", FAR if chance.random() < 0.3 else "cltd"],
                ]
            ),
        ]
    code = ";".join([*lines, f"{count + 100}:"])
    return f"""__attribute__((noipa)) int f{number}(int n) {{
        int way = 1;
        __asm__ volatile("{code}" : "+D"(n), "+a"(way) : : "rdx", "memory");
        return way;
    }}"""


@pytest.mark.parametrize("seed", range(8))
def test_random_functions_patched_in_two_rounds(seed, tmp_path):
    chance, count = random.Random(seed), 60
    text = f"""{NOTE}__asm__(".data; pointer: .quad count; .text; count: inc %eax; ret");
    #ifdef ORACLE
    #define SITE(name) "pushf; push %%rax; push %%rdi; push %%rsi; push %%rdx; push %%rcx; push %%r11;" \\
        ".pushsection .rodata; 8: .ascii \\"app:" name ": \\\\n\\"; 9: .popsection;" \\
        "mov $1, %%eax; mov $2, %%edi; lea 8b(%%rip), %%rsi; mov $9b - 8b, %%edx; syscall;" \\
        "pop %%r11; pop %%rcx; pop %%rdx; pop %%rsi; pop %%rdi; pop %%rax; popf"
    #else
    #define SITE(name) NOTE(name, "0", "")
    #endif
    {"".join(random_function(chance, number) for number in range(count))}
    int (*functions[])(int) = {{{", ".join(f"f{number}" for number in range(count))}}};
    int main(void) {{ for (int at = 0; at < {count} * 16; at++) printf("%d ", functions[at / 16](at % 16)); }}"""
    flags = "-O2", "-mno-red-zone", f"-falign-functions={16 if seed else 1}"
    expected = run(build_text(tmp_path, text, *flags, "-DORACLE", name="oracle"))
    program = build_text(tmp_path, text, *flags)
    for pattern in ("*[02468]", "*"):
        markpatch.enable(program, pattern, in_place=True)
    patched = {name for name, marker in markers(program).items() if marker.is_patched_probe}
    result = run(program)
    assert result.stdout == expected.stdout
    assert result.stderr.splitlines() == [line for line in expected.stderr.splitlines() if line[:-2] in patched]
    assert len(patched) > 0.7 * len(markers(program)) > 70
