"""patch: a user's assembly runs, in a linked file and in an object file, on each instruction set."""

import subprocess
import sys

import pytest
from support.objects import instructions
from support.tools import (
    FIXTURES,
    ISAS,
    binutil,
    build,
    build_text,
    check,
    cli,
    exhaustive_if,
    markers,
    run,
)

import markpatch
from markpatch import Insert, Replace
from markpatch.arch.assembler import start_assembler
from markpatch.arch.encoder import CannotEncodeError

PLAIN = "total 290, visits 0\nbye\n"

X86 = {
    "result": "mov eax, {}",
    "sum": "xor eax, eax; mov ecx, 5; again: add eax, 7; dec ecx; jnz again",
    "choice": "mov eax, 1; cmp eax, 1; je 1f; mov eax, 2; 1: add eax, 40",
    "tail": "jmp {}",
}
ARM = {
    "result": "movs r0, #{}",
    "sum": "mov r0, #0; mov r1, #5; again: add r0, r0, #7; subs r1, r1, #1; bne again",
    "choice": "mov r0, #1; cmp r0, #1; ite eq; addeq r0, r0, #40; movne r0, #2",
    "tail": "b {}",
    "call": "push {{r0, r1, r2, r3, ip, lr}}; bl {}; pop {{r0, r1, r2, r3, ip, lr}}",
    "store": "push {r0, r1}; adr r0, visits; ldr r1, =70000; str r1, [r0]; pop {r0, r1}",
    "print": "push {r0, r1, r2, r3, ip, lr}; ldr r0, =greeting + 3; bl puts; pop {r0, r1, r2, r3, ip, lr}",
}
WORDS = {
    "x86_64": X86
    | {
        "call": "push rdi; call {}; pop rdi",
        "store": "mov dword ptr [rip + visits], 70000",
        "print": "push rdi; lea rdi, [rip + greeting + 3]; call puts; pop rdi",
    },
    "i386": X86
    | {
        "call": "call {}",
        "store": "mov dword ptr [visits], 70000",
        "print": "sub esp, 8; push offset greeting + 3; call puts; add esp, 12",
    },
    "aarch64": {
        "result": "mov w0, #{}",
        "sum": "mov w0, #0; mov w1, #5; again: add w0, w0, #7; subs w1, w1, #1; b.ne again",
        "choice": "mov w0, #1; cbnz w0, 1f; mov w0, #2; 1: add w0, w0, #40",
        "tail": "b {}",
        "call": "stp x0, x30, [sp, #-16]!; bl {}; ldp x0, x30, [sp], #16",
        "store": "adrp x9, visits; mov w10, #4464; movk w10, #1, lsl #16; str w10, [x9, :lo12:visits]",
        "print": "stp x0, x30, [sp, #-16]!; ldr x0, =greeting + 3; bl puts; ldp x0, x30, [sp], #16",
    },
    "arm": ARM,
    "thumb": ARM,
}


class Shop:
    """fixtures/shop.c, to be patched before the link or after it."""

    def __init__(self, directory, isa, is_object, cc="gcc", ld=None, flags=()):
        self.isa, self._is_object, self._options = isa, is_object, {"isa": isa, "cc": cc, "ld": ld}
        self._linking = ["-no-pie"] * (isa == "i386")
        flags = "-O2", *flags, *["-fno-pie"] * (isa == "i386")
        self.path = build(directory / "shop.o", FIXTURES / "shop.c", "-c", *flags, isa=isa, cc=cc)
        if not is_object:
            self.path = build(directory / "shop", self.path, *self._linking, **self._options)

    def output(self, *patches):
        patched = self.path.with_name("patched" + self.path.suffix)
        markpatch.patch(self.path, patches, output=patched)
        if self._is_object:
            patched = build(patched.with_suffix(""), patched, *self._linking, **self._options)
        result = run(patched, isa=self.isa, timeout=20)
        assert result.returncode == 0
        return result.stdout

    def call_in(self, function):
        return next(at for at, it in instructions(self.path, function).items() if it.mnemonic in ("call", "bl", "blx"))


def totals(total, visits=0):
    return f"total {total}, visits {visits}\nbye\n"


WAYS = [("gcc", "bfd", ()), ("clang", "lld", ("-ffunction-sections",)), ("gcc", "gold", ()), ("clang", "mold", ())]


@pytest.mark.parametrize(("cc", "ld", "flags"), [exhaustive_if(index > 1, *way) for index, way in enumerate(WAYS)])
@pytest.mark.parametrize("is_object", [False, True], ids=["linked", "object"])
@pytest.mark.parametrize("isa", ISAS)
def test_patched_programs_run(isa, is_object, cc, ld, flags, tmp_path):
    shop, words = Shop(tmp_path, isa, is_object, cc, ld, flags), WORDS[isa]
    call = shop.call_in("price")
    assert shop.output(Replace("discount", words["result"].format(25))) == totals(275)
    assert shop.output(Replace("discount", words["sum"])) == totals(265)
    assert shop.output(Replace("discount", words["choice"])) == totals(259)
    assert shop.output(Replace(call, words["result"].format(1))) == totals(299)
    assert shop.output(Replace(call, words["sum"])) == totals(265)
    assert shop.output(Insert("price", words["store"])) == totals(290, 70000)
    assert shop.output(Insert("price", words["print"])) == "come\n" + PLAIN
    assert shop.output(Replace("price", words["tail"].format("discount"))) == totals(10)
    counting = words["call"].format("count_visit")
    assert shop.output(Insert(call, counting)) == totals(290, 1)
    together = (
        Insert("discount", counting),
        Replace("discount", words["result"].format(5)),
        Insert("discount", counting),
    )
    assert shop.output(*together, Insert("price", counting)) == totals(295, 3)


def test_shorter_code_is_padded_and_nothing_else_changes(tmp_path):
    shop = Shop(tmp_path, "x86_64", is_object=False)
    before = shop.path.read_bytes()
    (edit,) = markpatch.patch(shop.path, [Replace("discount", "xor eax, eax", "b8 0a")], in_place=True).edits
    assert (edit.before, edit.after) == ("mov eax, 0xa", "xor eax, eax; nop; nop; nop")
    expected = before[: edit.offset] + edit.new + before[edit.offset + 5 :]
    assert shop.path.read_bytes()[64 : len(before)] == expected[64:]  # The ELF header leads to the patch's record.
    assert run(shop.path).stdout == totals(300)


@pytest.mark.parametrize("isa", ISAS)
def test_a_section_with_no_relocations_gets_some(isa, tmp_path):
    """Its one function is also too short for a jump, without the padding that a link would give it."""
    text = "int discount(void); inline __attribute__((noinline, used)) void empty(void) {}\n"
    text += 'extern "C" { int visits; void count_visit(void) { visits++; } }\n'
    text += "void (*volatile call)(void) = empty; int main() { call(); return visits; }"
    flags = ["-fno-pie", "-no-pie"] * (isa == "i386")
    path = build_text(tmp_path, text, "-O2", "-c", *flags, suffix=".cpp", isa=isa)
    markpatch.patch(path, [Insert("_Z5emptyv", WORDS[isa]["call"].format("count_visit"))], in_place=True)
    for ld in ("bfd", "lld"):  # the second copy's group is dropped, with all its sections
        twin = tmp_path / "twin.o"
        check(binutil("objcopy", isa), "-W", "main", "-W", "count_visit", "-W", "visits", "-W", "call", path, twin)
        assert run(build(tmp_path / "linked", path, twin, *flags, isa=isa, ld=ld), isa=isa).returncode == 1


@pytest.mark.parametrize("is_object", [False, True])
def test_a_call_enters_the_other_mode(is_object, tmp_path):
    text = """__attribute__((weak, target("arm"))) int in_arm(void) { return 1; }
    static __attribute__((used, target("thumb"))) int in_thumb(void) { return 2; }
    __attribute__((weak, target("arm"))) int first(void) { return 0; }
    __attribute__((weak, target("thumb"))) int second(void) { return 0; }
    int main(void) { return first() * 10 + second(); }"""
    path = build_text(tmp_path, text, "-O2", *["-c"] * is_object, isa="thumb")
    calling = "push {{r4, lr}}; bl {}; pop {{r4, lr}}".format
    markpatch.patch(path, [Replace("first", calling("in_thumb")), Replace("second", calling("in_arm"))], in_place=True)
    program = build(tmp_path / "linked", path, isa="thumb") if is_object else path
    assert run(program, isa="thumb").returncode == 21
    if not is_object:
        assert "in the other mode" in cli("patch", path, "--at", "main", "--replace", "b in_arm", "--dry-run").err


def test_an_instruction_in_a_conditional_block(tmp_path):
    text = """.syntax unified; .thumb; .globl main; .type main, %function
    main: cmp r0, #1; ite eq; moveq r0, #5; movne r0, #6; bx lr; .size main, . - main
    .section .note.GNU-stack, "", %progbits\n"""
    path = build_text(tmp_path, text, suffix=".s", isa="thumb")
    assert "their conditions" in cli("patch", path, "--at", "main+2", "--replace", "nop", "--dry-run").err
    markpatch.patch(path, [Replace("main+4", "moveq r0, #7")], in_place=True)
    assert [run(path, *arguments, isa="thumb").returncode for arguments in ([], ["one"])] == [7, 6]


@pytest.mark.parametrize(("isa", "flag"), [("x86_64", "-fcf-protection"), ("aarch64", "-mbranch-protection=bti")])
def test_inserted_code_goes_after_a_landing_pad(isa, flag, tmp_path):
    shop = Shop(tmp_path, isa, is_object=True, flags=[flag])
    assert "landing pad" in cli("patch", shop.path, "--at", "price", "--replace", "nop", "--dry-run").err
    assert shop.output(Insert("price", WORDS[isa]["store"])) == totals(290, 70000)
    assert instructions(tmp_path / "patched.o", "price")["price+0x0"].mnemonic in ("endbr64", "bti")


@pytest.mark.parametrize("is_object", [False, True])
def test_an_exception_passes_through_inserted_code(is_object, tmp_path):
    text = """#include <cstdio>
    struct Noisy { ~Noisy() { std::puts("unwound"); } };
    extern "C" __attribute__((weak)) void thrower() { throw 1; }
    extern "C" __attribute__((weak)) void quiet() {}
    extern "C" __attribute__((weak)) void middle() { Noisy noisy; quiet(); }
    int main() { try { middle(); } catch (int) { std::puts("caught"); } }"""
    path = build_text(tmp_path, text, "-O2", *["-c"] * is_object, suffix=".cpp")
    call = next(at for at, it in instructions(path, "middle").items() if it.mnemonic == "call" and "cold" not in at)
    markpatch.patch(path, [Insert(call, "sub rsp, 32; call thrower; add rsp, 32")], in_place=True)
    assert run(build(tmp_path / "linked", path, "-lstdc++") if is_object else path).stdout == "unwound\ncaught\n"


def test_a_dry_run_shows_before_and_after(tmp_path):
    shop = Shop(tmp_path, "x86_64", is_object=True)
    before, call = shop.path.read_bytes(), shop.call_in("price")
    status, out, _ = cli("patch", shop.path, "--at", call, "--replace", "call count_visit", "--dry-run")
    assert (status, shop.path.read_bytes()) == (0, before)
    assert [[line.split()[0], *line.split()[2:]] for line in out.splitlines()[1:]] == [
        ["-", "e8", "00", "00", "00", "00", "call", "discount"],
        ["+", "e8", "00", "00", "00", "00", "call", "count_visit"],
    ]


MISTAKES = {
    "x86_64": [
        ("discount", "mov eax,", "`mov eax,`: unknown token"),
        ("discount", "frob eax", "invalid mnemonic"),
        ("discount", "movl $1, %eax", "Intel's syntax"),
        ("discount", "mov ah, sil", "high byte register"),
        ("discount", "mov al, 0x1234", "0x1234 is too large"),
        ("discount", "mov eax, dword ptr [rax + 0x100000000]", "too large"),
        ("discount", "mov eax, (1", "a bracket too many"),
        ("discount", "mov eax, \u22121", "U+2212"),
        ("discount", "nop; , 1", "does not start with a mnemonic"),
        ("discount", "lock", "not one instruction"),
        ("discount", " ; ", "no instruction"),
        ("discount", ".fill 1000000000", "the only directive is .byte"),
        ("discount", ".byte 0xb8, 1", "not whole instructions"),
        ("discount", "a: nop; a: nop", "comes twice"),
        ("discount", "call count_vist", "did you mean 'count_visit'"),
        ("discount", "jmp 0x7000000000", "out of branch range"),
        ("discount", "call 0x100001000", "out of branch range"),
        ("discount", "jmp discount+1", "which is inside"),
        ("discount", "mov eax, visits", "`[visits]` for what is there"),
        ("discount", "mov eax, offset visits", "can be loaded anywhere"),
        ("discount", "lea rax, [rip + puts]", "can only be called"),
        ("discount+1", "nop", "no instruction starts there"),
        ("discount+0x100", "nop", "is outside it"),
        ("discont", "nop", "did you mean 'discount'"),
        ("visits", "nop", "is not code"),
        ("11a0", "nop", "starts with 0x"),
    ],
    "aarch64": [
        ("discount", "b 0x10000000", "out of branch range"),
        ("discount", "b.eq 0x10000000", "out of branch range"),
        ("discount", "adr x0, 0x400000", "out of its range"),
        ("discount", "ldr x0, [x0, :lo12:greeting + 1]", "not aligned"),
        ("discount", "mov w0, #0x100000000", "too large"),
        ("discount", "ldr x0, =0x12345", "mov and movk"),
        ("discount+2", "nop", "no instruction starts there"),
    ],
    "arm": [("discount", "bl 0x4000000", "out of branch range"), ("discount", "movw r0, #:lower16:visits", "anywhere")],
    "thumb": [("discount", "b.w 0x2000000", "out of branch range"), ("discount", "mov r0, #0x100000001", "too large")],
}


@pytest.mark.parametrize("isa", MISTAKES)
def test_a_mistake_is_named_and_no_patch_is_made(isa, tmp_path):
    shop = Shop(tmp_path, isa, is_object=False)
    before = shop.path.read_bytes()
    for place, asm, cause in MISTAKES[isa]:
        good = "--at", "price", "--insert", "nop"
        status, _, err = cli("patch", shop.path, *good, "--at", place, "--replace", asm, "--in-place")
        assert (status, cause in err, shop.path.read_bytes() == before) == (2, True, True), (asm, err)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--at discount --expect b80b --replace nop", "has the bytes b8 0a, and b8 0b were expected"),
        ("--at discount --expect b8a --replace nop", "not pairs of hexadecimal digits"),
        ("--at discount --replace nop --at discount+0 --replace nop", "replaces the same instruction"),
        ("--replace nop --at discount", "no --at of its own"),
        ("--at discount --replace nop --insert nop", "just one of"),
        ("--at discount", "just one of"),
        ("", "no patch was given"),
    ],
)
def test_wrong_arguments(arguments, cause, tmp_path):
    status, _, err = cli("patch", Shop(tmp_path, "x86_64", is_object=False).path, *arguments.split(), "--dry-run")
    assert (status, cause in err) == (2, True)


@pytest.mark.parametrize("expect", ["b80a", "B8 0A 00 00 00 c3", "0xb8, 0x0a", r"\xb8\x0a", b"\xb8\x0a"])
def test_text_as_users_type_it(expect, tmp_path):
    asm = "\ufeff\tMOV\u00a0EAX,  0x14 ;\r\n endbr64\r\nnop dword ptr [rax];\n"
    shop = Shop(tmp_path, "x86_64", is_object=False)
    assert shop.output(Replace(" discount + 0 ", asm, expect)) == totals(280)
    assert bytes.fromhex("f30f1efa 0f1f00") in (tmp_path / "patched").read_bytes()


@pytest.mark.parametrize("isa", ISAS)
def test_comments(isa, tmp_path):
    sign = {"x86_64": "#", "i386": "#", "aarch64": "//"}.get(isa, "@")
    first, second = (WORDS[isa]["result"].format(number) for number in (20, 30))
    asm = f"// a caf\u00e9's (own\n/* {second};\n */ {first} {sign} not; {second}\r\n"
    assert Shop(tmp_path, isa, is_object=False).output(Replace("discount", asm)) == totals(280)


def test_a_place_in_an_archive(tmp_path):
    for name in "one.o", "two.o":
        build(tmp_path / name, FIXTURES / "shop.c", "-O2", "-c")
    archive, twins = tmp_path / "shops.a", tmp_path / "twins.a"
    check("ar", "qc", archive, "one.o", "two.o", cwd=tmp_path)
    check("ar", "qc", twins, "one.o", "one.o", cwd=tmp_path)
    with pytest.raises(markpatch.RefusedError, match=r"any of 2 places; name one, such as one\.o:.*, two\.o:"):
        markpatch.patch(archive, [Replace("discount", "nop")], in_place=True)
    with pytest.raises(markpatch.RefusedError, match="several members of one name"):
        markpatch.patch(twins, [Replace("one.o:discount", "nop")], in_place=True)
    markpatch.patch(archive, [Replace("two.o:discount", "mov eax, 20")], in_place=True)
    check("ar", "x", archive, cwd=tmp_path)
    printed = [run(build(tmp_path / "shop", tmp_path / name)).stdout for name in ("one.o", "two.o")]
    assert printed == [PLAIN, totals(280)]


def test_a_marker_s_site_stays(server):
    address = markers(server)["boot"].sites[0].address
    assert "marker's site" in cli("patch", server, "--at", address, "--replace", "nop", "--in-place").err


def test_keystone_is_stopped_if_it_loops():
    with start_assembler() as assembler, pytest.raises(CannotEncodeError, match="cannot parse it"):
        assembler.assemble("x86-64", ",")


def test_a_host_without_keystone(server):
    script = "import sys; sys.modules['keystone'] = None; from markpatch.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "patch", server, "--at", "main", "--insert", "nop", "--in-place"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "pip install keystone-engine" in result.stderr) == (2, True)
