"""patch: the flags, the link register, the red zone and a signed return address survive a user's assembly."""

import pytest
from support.objects import instructions
from support.tools import ISAS, build, build_text, cli, run

import markpatch
from markpatch import Insert, Replace

MAIN = """#include <stdio.h>
int less(int, int), visits;
void visit(void) { if (++visits > 100) puts(""); }
int main(void) { int yes = less(1, 2), no = less(2, 1), odd = less(9, 10);
                 printf("%d %d %d %d\\n", yes, no, odd, visits); }
"""
# `between` is the place at which the flags are set and not yet tested.
X86 = {
    "body": "cmp edi, esi; between: mov eax, 0; jmp 1f; 1: setl al; ret",
    "count": "inc dword ptr [visits]",
    "call": "push rdi; call visit; pop rdi",
    "guard": "cmp edi, 9; jne 1f; mov eax, 7; ret; 1:",
    "saving": "pushf; inc dword ptr [visits]; popf",
    "compare": "cmp esi, edi",
    "zero": "xor eax, eax",
    "plain zero": "mov eax, 0",
    "reaching": "cmp dword ptr [rsp + 8], 0; je 1f; 1:",
}
ARM = {
    "body": "cmp r0, r1; between: mov r2, #0; b 1f; 1: it lt; movlt r2, #1; mov r0, r2; bx lr",
    "count": "ldr r2, =visits; ldr r3, [r2]; adds r3, #1; str r3, [r2]",
    "call": "bl visit",
    "guard": "cmp r0, #9; moveq r0, #7; bxeq lr",
    "saving": "mrs ip, apsr; ldr r2, =visits; ldr r3, [r2]; adds r3, #1; str r3, [r2]; msr apsr_nzcvq, ip",
    "compare": "cmp r1, r0",
    "zero": "movs r2, #0",
    "plain zero": "mov r2, #0",
    "reaching": "ldr r3, [sp]; adds r3, #1",
}
COUNTING = "adr x2, visits; ldr w3, [x2]; adds w3, w3, #1; str w3, [x2]"
WORDS = {
    "x86_64": X86,
    "i386": X86
    | {
        "body": "mov ecx, [esp + 4]; mov edx, [esp + 8]; cmp ecx, edx; " + X86["body"].partition("; ")[2],
        "call": "call visit",
        "guard": "cmp ecx, 9; jne 1f; mov eax, 7; ret; 1:",
        "compare": "cmp edx, ecx",
        "reaching": "cmp dword ptr [esp + 8], 0; je 1f; 1:",
    },
    "aarch64": {
        "body": "cmp w0, w1; between: mov w2, #0; b 1f; 1: cinc w0, w2, lt; ret",
        "count": COUNTING,
        "call": "bl visit",
        "guard": "cmp w0, #9; b.ne 1f; mov w0, #7; ret; 1:",
        "saving": f"mrs x9, nzcv; {COUNTING}; msr nzcv, x9",
        "compare": "cmp w1, w0",
        "zero": "subs w2, w2, w2",
        "plain zero": "mov w2, #0",
        "reaching": "ldr x3, [sp]; adds x3, x3, #1",
    },
    "arm": ARM,
    "thumb": ARM,
}
HEADS = {"aarch64": "", "arm": ".syntax unified; .arm", "thumb": ".syntax unified; .thumb"}


def output(path, isa, *patches):
    markpatch.patch(path, patches, output=path.with_name("patched"))
    return run(path.with_name("patched"), isa=isa, timeout=20).stdout


@pytest.mark.parametrize("isa", ISAS)
def test_flags_and_the_link_register_are_kept_unless_they_are_set_on_purpose(isa, tmp_path):
    words, source = WORDS[isa], tmp_path / "less.s"
    function = f".globl less; .type less, %function; less: {words['body']}; .size less, . - less"
    stack = '.section .note.GNU-stack, "", %progbits'
    source.write_text(f"{HEADS.get(isa, '.intel_syntax noprefix')}\n{function}\n{stack}\n")
    path = build_text(tmp_path, MAIN, "-O2", source, isa=isa)
    for how in "count", "call", "saving":
        assert output(path, isa, Insert("between", words[how])) == "1 0 1 3\n", how
    assert output(path, isa, Insert("between", words["guard"])) == "1 0 7 0\n"
    assert output(path, isa, Replace("between", f"{words['plain zero']}; {words['compare']}")) == "0 1 0 0\n"
    for option, how in ("--insert", "compare"), ("--replace", "zero"), ("--insert", "reaching"):
        status, _, err = cli("patch", path, "--at", "between", option, words[how], "--dry-run")
        assert (status, "changes flags that the function is still going to test" in err) == (2, True), how
    (*_, added) = markpatch.patch(path, [Insert("less", words["count"])], dry_run=True).edits
    assert not any(saving in added.after for saving in ("pushf", "mrs"))  # There the flags are not needed.


def test_only_the_flags_that_are_tested_count(tmp_path):
    text = """.intel_syntax noprefix; .globl main; .type main, @function
    main: stc; between: mov eax, 5; adc eax, 0; last: nop; ret; .size main, . - main
    .section .note.GNU-stack, "", @progbits\n"""
    path = build_text(tmp_path, text, suffix=".s")
    for patches, status in [
        ([Insert("between", "inc dword ptr [rsp - 8]")], 6),  # inc leaves the carry alone
        ([Insert("last", "xor ecx, ecx"), Replace("last", "setz al")], 0),  # another patch tests a flag
    ]:
        markpatch.patch(path, patches, output=tmp_path / "patched")
        assert run(tmp_path / "patched").returncode == status


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_the_red_zone_is_kept(level, tmp_path):
    text = """#include <stdio.h>
    __attribute__((noipa)) int leaf(int n) { volatile int a[4] = {n, n, n, n}; asm volatile("between: nop");
                                             return a[0] + a[1] + a[2] + a[3]; }
    int main(void) { printf("%d\\n", leaf(5)); }"""
    path, pushing = build_text(tmp_path, text, level), "push 0; " * 6 + "add rsp, 48"
    assert output(path, "x86_64", Insert("between", pushing)) == "20\n"
    reaching = "push rax; mov rax, [rsp + 8]; pop rax"
    assert "red zone" in cli("patch", path, "--at", "between", "--insert", reaching, "--dry-run").err
    own = "lea rsp, [rsp - 128]; push rax; mov rax, [rsp + 136]; pop rax; lea rsp, [rsp + 128]"
    assert output(path, "x86_64", Insert("between", own), Insert("leaf", reaching)) == "20\n"


@pytest.mark.parametrize(("protection", "is_object"), [("standard", False), ("pac-ret+b-key", True)])
def test_code_can_leave_a_function_that_has_signed_its_return_address(protection, is_object, tmp_path):
    text = """#include <stdio.h>
    __attribute__((noipa)) int other(int n) { return n + 100; }
    __attribute__((noipa)) int signing(int n) { return other(n) * 2; }
    int main(void) { for (int n = 0; n < 5; n++) printf("%d ", signing(n)); }"""
    flags = "-O2", f"-mbranch-protection={protection}", "-c" if is_object else "-static"
    path, key = build_text(tmp_path, text, *flags, isa="aarch64"), "b" if is_object else "a"
    guard = "cmp w0, #1; b.eq other; cmp w0, #2; b.ne 1f; mov w0, #-1; ret; 1:"
    by_hand = f"cmp w0, #3; b.ne 1f; auti{key}sp; ret; 1:"
    call = next(place for place, it in instructions(path, "signing").items() if it.mnemonic == "bl")
    if not is_object:
        check = next(place for place, it in instructions(path, "signing").items() if it.mnemonic == "autiasp")
        assert "would fail" in cli("patch", path, "--at", check, "--replace", "nop", "--dry-run").err
    in_body = "cbnz w0, 1f; ldp x29, x30, [sp], #16; ret; 1:"
    markpatch.patch(path, [Insert("signing", guard), Insert("signing", by_hand), Insert(call, in_body)], in_place=True)
    program = build(tmp_path / "linked", path, "-static", isa="aarch64") if is_object else path
    assert run(program, isa="aarch64").stdout == "0 101 -1 3 208 "
