"""Every call of a wrapped function enters the wrapper once, and `__real_F` runs the original."""

import os
import re

import pytest
from support.fixes import fix_object, fixed, output_of
from support.tools import ISAS, binutil, build_text, check, run, switched_on, with_sdt

import markpatch
from markpatch.arch.code import disassemble
from markpatch.elf.opening import open_linked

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
KEEP int branches(const int *p, int x) { return !p ? -1 : x > 5 ? p[x] / x : *p; }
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
    static const int numbers[] = {10, [6] = 12};
    SHOW(branches(0, 0) + branches(numbers, 1) + branches(numbers, 6));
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
WRAP(branches, 100, (const int *p, int x), (p, x))
void __real_empty(void);
void (*volatile original)(void) = __real_empty;
void __wrap_empty(void) { entered++; original(); }
"""
COUNTED = "0/1 0/1 102/1 104/1 106/1 107/2 3/7 98/1 104/1 311/3 "


@pytest.mark.parametrize("level", ["-O2", "-Os", "-O0"])
@pytest.mark.parametrize("isa", ISAS)
def test_each_call_enters_the_wrapper_once(isa, level, tmp_path):
    program = build_text(tmp_path, CALLS, level, "-Wno-unused-parameter", isa=isa)
    assert output_of(fixed(program, fix_object(tmp_path, COUNTING, isa=isa)), isa=isa) == COUNTED


@pytest.mark.parametrize(("isa", "other"), [("arm", "thumb"), ("thumb", "arm")])
def test_a_wrapper_in_the_other_mode(isa, other, tmp_path):
    program = build_text(tmp_path, CALLS, "-O2", "-Wno-unused-parameter", isa=isa)
    assert output_of(fixed(program, fix_object(tmp_path, COUNTING, isa=other)), isa=isa) == COUNTED


@pytest.mark.parametrize("isa", ISAS)
def test_define_serves_a_stripped_program(isa, tmp_path):
    program = build_text(tmp_path, CALLS, "-O0" if isa == "thumb" else "-O2", "-Wno-unused-parameter", isa=isa)
    elf, _ = open_linked(str(program))
    names = "zero", "empty", "twice", "calls_first", "depth", "skip_spaces", "local", "branches", "entered"
    defines = {name: elf.symbols.named(name)[0].value for name in names}
    check(binutil("strip", isa), program)
    assert output_of(fixed(program, fix_object(tmp_path, COUNTING, isa=isa), defines=defines), isa=isa) == COUNTED


@pytest.mark.parametrize("level", ["-O2", "-Os"])
def test_a_function_keeps_its_landing_pad_and_its_calls_their_returns(level, tmp_path):
    """No processor here checks those, so the code is read: every way in starts with a pad, and no call is emulated."""
    flags = "-fcf-protection", "-Wl,-z,ibt,-z,shstk", "-Wno-unused-parameter"
    pushing = "__attribute__((noipa)) int pushes(int x) { return zero() + x; }\nint main(void)\n{\n    pushes(1);"
    program = build_text(tmp_path, CALLS.replace("int main(void)\n{", pushing), level, *flags)
    wrappers = COUNTING + "WRAP(pushes, 0, (int x), (x))\nvoid *volatile taken = __real_pushes;"
    output = fixed(program, fix_object(tmp_path, wrappers, "-fcf-protection"))
    assert output_of(output) == COUNTED
    elf, _ = open_linked(str(output))
    code = {symbol.name: elf.read(symbol.value, symbol.size) for symbol in elf.symbols.containing(b"pushes")}
    endbr = bytes.fromhex("f30f1efa")
    assert code["pushes"].startswith(endbr)
    moved = [line.mnemonic for line in disassemble("x86-64", code["markpatch_moved_pushes"], 0)]
    assert moved == ["jmp", "endbr64", "push", *moved[3:-2], "call", "jmp"] or "call" not in moved


PROTECTED_LIBRARY = r"""
__attribute__((noipa)) int leaf(int x) { return x + 1; }
__attribute__((noipa)) int signs(int x) { return 2 * leaf(x); }
"""
PROTECTED_MAIN = r"""
#include <stdio.h>
int leaf(int), signs(int);
int (*volatile pointers[])(int) = {leaf, signs};
int main(void) { return printf("%d %d\n", pointers[0](1), pointers[1](1)) < 0; }
"""
THROUGH_POINTERS = r"""
int __real_leaf(int), __real_signs(int);
static int (*volatile originals[])(int) = {__real_leaf, __real_signs};
int __wrap_leaf(int x) { return originals[0](x) + 10; }
int __wrap_signs(int x) { return originals[1](x) + 100; }
"""


@pytest.mark.parametrize("protection", ["standard", "bti+pac-ret+b-key"])
def test_branch_protection_keeps_working(protection, tmp_path):
    flags = f"-mbranch-protection={protection}", "-O2", "-fPIC"
    library = build_text(tmp_path, PROTECTED_LIBRARY, *flags, "-shared", "-nostdlib", name="libp.so", isa="aarch64")
    program = build_text(tmp_path, PROTECTED_MAIN, library, isa="aarch64")
    assert open_linked(str(library))[0].needs_landing_pads
    markpatch.patch(library, fixes=[fix_object(tmp_path, THROUGH_POINTERS, *flags, isa="aarch64")], in_place=True)
    assert output_of(program, isa="aarch64", env=os.environ | {"QEMU_CPU": "max,pauth-impdef=on"}) == "12 124\n"


MARKED = r"""
#include <markpatch.h>
#include <stdio.h>
#include <sys/sdt.h>
__attribute__((noipa)) int marked(int x, int only_marked) { MARK(start, "%d %d", x, only_marked); return 2 * x; }
__attribute__((noipa)) int probed(int x) { STAP_PROBE1(demo, start, x); return 3 * x; }
int main(void) { return printf("%d %d\n", marked(1, 50), probed(1)) < 0; }
"""
TWICE = r"""
int __real_marked(int, int), __real_probed(int);
int __wrap_marked(int x, int y) { return __real_marked(x + 1, 7) + __real_marked(x + 2, 8) + y; }
int __wrap_probed(int x) { return __real_probed(x + 1) + __real_probed(x); }
"""


@pytest.mark.parametrize("isa", ISAS)
def test_a_marker_at_the_start_belongs_to_the_original(isa, tmp_path):
    program = build_text(tmp_path, MARKED, "-O2", *with_sdt(tmp_path), isa=isa)
    output = fixed(program, fix_object(tmp_path, TWICE, isa=isa))
    assert output_of(output, isa=isa) == "60 9\n"
    result = run(switched_on(output, "start"), isa=isa)
    assert (result.stdout, re.findall(r"\d+ \d+$", result.stderr, re.MULTILINE)) == ("60 9\n", ["2 7", "3 8"])


LOOPS = r"""
#include <stdio.h>
int entered;
int counts(int), switches(const char *);
__asm__(".intel_syntax noprefix\n .text\n .globl counts, switches\n"
        ".type counts, @function\n counts: sub edi, 1\n jg counts.cold\n mov eax, 5\n ret\n .size counts, . - counts\n"
        ".type counts.cold, @function\n counts.cold: {disp32} jmp counts\n .size counts.cold, . - counts.cold\n"
        ".type switches, @function\n switches: 1: movzx eax, byte ptr [rdi]\n inc rdi\n cmp eax, 1\n ja 2f\n"
        "lea rdx, [rip + 3f]\n movsxd rax, dword ptr [rdx + 4 * rax]\n add rax, rdx\n jmp rax\n 2: ret\n"
        ".size switches, . - switches\n .section .rodata\n 3: .long 2b - 3b, 1b - 3b\n .text\n .att_syntax");
int main(void) { int result = counts(4); return printf("%d/%d\n", result, entered) < 0; }
"""
COUNTS = "extern int entered; int __real_counts(int); int __wrap_counts(int n) { entered++; return __real_counts(n); }"


def test_a_loop_from_a_cold_part_stays_in_the_original(tmp_path):
    assert output_of(fixed(build_text(tmp_path, LOOPS), fix_object(tmp_path, COUNTS))) == "5/1\n"


def test_a_loop_through_a_table_is_refused(tmp_path):
    fix = fix_object(tmp_path, "int __wrap_switches(const char *text) { return *text; }")
    with pytest.raises(markpatch.RefusedError, match="a switch in it jumps back to its first instruction"):
        fixed(build_text(tmp_path, LOOPS), fix)


def test_code_that_is_inserted_at_the_entry_runs_in_the_original_and_in_its_loop(tmp_path):
    patches = [markpatch.Insert("counts", "add dword ptr [rip + entered], 10")]
    output = fixed(build_text(tmp_path, LOOPS), fix_object(tmp_path, COUNTS), patches=patches)
    assert output_of(output) == "5/41\n"


def test_a_short_function_takes_one_jump_more_than_with_the_linkers_wrap(tmp_path):
    program = build_text(tmp_path, CALLS, "-O2", "-Wno-unused-parameter")
    elf, _ = open_linked(str(fixed(program, fix_object(tmp_path, COUNTING))))

    def code_of(name):
        (symbol,) = elf.symbols.named(name)
        return disassemble("x86-64", elf.read(symbol.value, max(symbol.size, 5)), symbol.value)

    for name in ("zero", "twice", "branches"):
        assert str(code_of(name)[0]) == f"jmp {elf.symbols.named(f'__wrap_{name}')[0].value:#x}"
        _, *original = code_of(f"markpatch_moved_{name}")
        assert any(line.operands == hex(original[0].address) for line in code_of(f"__wrap_{name}"))
        targets = {int(line.operands, 16) for line in original if line.mnemonic.startswith("j")}
        assert targets <= {line.address for line in original}
