"""patch: assembly reaches a name as the file's own code would, and an address wherever the file is loaded."""

import re
import sys

import pytest
from support.tools import ISAS, binutil, build, build_text, capture, check, cli, run

import markpatch
from markpatch import Insert

ARM = {
    "load": "ldr r0, ={}; ldr r0, [r0]; bx lr",
    "count": "ldr r2, ={}; ldr r3, [r2]; add r3, r3, #1; str r3, [r2]",
    "jump": "b {}",
    "jump if positive": "cmp r0, #0; bgt {}",
    "call": "push {{r4, lr}}; bl {}; add r0, r0, #1; pop {{r4, pc}}",
    "call by address": "ldr r1, ={}; bx r1",
}
# Each goes at the start of a function of one argument.
WORDS = {
    "x86_64": {
        "load": "mov eax, [{}]; ret",
        "count": "inc dword ptr [{}]",
        "jump": "jmp {}",
        "jump if positive": "test edi, edi; jg {}",
        "call": "push rax; call {}; pop rcx; inc eax; ret",
        "call by address": "lea rax, [rip + {}]; jmp rax",
    },
    "i386": {
        "load": "push dword ptr [{}]; pop eax; ret",
        "count": "inc dword ptr [{}]",
        "jump": "jmp {}",
        "jump if positive": "cmp dword ptr [esp + 4], 0; jg {}",
        "call": "sub esp, 8; push dword ptr [esp + 12]; call {}; add esp, 12; inc eax; ret",
        "call by address": "lea eax, [{}]; jmp eax",
    },
    "aarch64": {
        "load": "ldr w0, {}; ret",
        "count": "adrp x2, {0}; ldr w3, [x2, :lo12:{0}]; add w3, w3, #1; str w3, [x2, :lo12:{0}]",
        "jump": "b {}",
        "jump if positive": "cmp w0, #0; b.gt {}",
        "call": "str x30, [sp, #-16]!; bl {}; add w0, w0, #1; ldr x30, [sp], #16; ret",
        "call by address": "adr x16, {}; br x16",
    },
    "arm": ARM,
    "thumb": ARM,
}
HOLES = "".join(f"__attribute__((noipa)) int {name}(int n) {{ return n + 1000; }}\n" for name in "abcd")
DECLARED = "#include <stdio.h>\nint a(int), b(int), c(int), d(int);\n"
LIBRARY = """int limits[2] = {100, 200}, unused = 7;
__attribute__((visibility("hidden"))) int inner = 5;
int chosen(int n) { return n + 1; }
int use(void) { return limits[0] + inner + chosen(0); }
"""
USER = """extern int limits[2];
int chosen(int n) { return n + 2; }
int main(void) { limits[1] = 20; int first = a(0); printf("%d %d %d %d\\n", first, b(0), c(40), d(0)); }
"""


def address_of(path, name, isa):
    return int(re.search(rf"^(\w+) . {name}$", check(binutil("nm", isa), path), re.MULTILINE)[1], 16)


@pytest.mark.parametrize("is_object", [False, True], ids=["linked", "object"])
@pytest.mark.parametrize("isa", ISAS)
def test_a_library_uses_the_program_s_copy_and_interposer(isa, is_object, tmp_path):
    words, library = WORDS[isa], tmp_path / "libuse.so"
    path = build_text(tmp_path, LIBRARY + HOLES, "-O2", "-fPIC", "-c", name="use", isa=isa)
    if not is_object:
        path = build(library, path, "-shared", isa=isa)
    patches = [Insert("a", words["count"].format("limits+4")), Insert("b", words["load"].format("limits+4"))]
    patches += [Insert("c", words["jump"].format("chosen")), Insert("d", words["load"].format("inner"))]
    markpatch.patch(path, patches, in_place=True)
    if is_object:
        build(library, path, "-shared", "-Wl,-z,text", isa=isa)
    program = build_text(tmp_path, DECLARED + USER, "-no-pie", "-fno-pie", library, isa=isa)
    assert run(program, isa=isa).stdout == "1000 21 42 5\n"


def test_a_library_s_variable_without_a_word_in_the_got(tmp_path):
    def loading(name, *flags):
        path = build_text(tmp_path, LIBRARY + HOLES, "-O2", "-fPIC", "-shared", *flags)
        return cli("patch", path, "--at", "a", "--insert", f"mov eax, [{name}]", "--dry-run")

    assert "a program may use a copy" in loading("unused").err
    for flag in "-Wl,-Bsymbolic", "-fvisibility=protected":
        assert loading("unused", flag).status == 0


@pytest.mark.parametrize(
    ("isa", "ld", "flags"),
    [
        *((isa, "bfd", "-Wl,-z,lazy") for isa in ISAS),
        *((isa, "lld", "-fno-plt -Wl,-z,now") for isa in ISAS[:3]),
        ("x86_64", "bfd", "-fcf-protection -Wl,-z,ibtplt"),
        ("i386", "mold", "-Wl,-z,lazy"),
        ("i386", "bfd", "-fno-pie -no-pie -fno-plt"),
        ("thumb", "gold", "-Wl,-z,now"),
    ],
)
def test_imports_are_reached_however_they_are_bound(isa, ld, flags, tmp_path):
    """Each import is first called by a patch, from a callback that libc calls with its own registers."""
    text = """int toupper(int), tolower(int), abs(int), atexit(void (*)(void));
    int never(int n) { return toupper(n) + tolower(n) + abs(n); }
    static void report(void) { printf("%d %d %d %d\\n", a('a'), b('A'), b(0), c(-5)); }
    int main(void) { return atexit(report); }\n"""
    path = build_text(tmp_path, DECLARED + text + HOLES, "-O2", "-fno-builtin", *flags.split(), isa=isa, ld=ld)
    uses = {"a": ("jump", "toupper"), "b": ("jump if positive", "tolower"), "c": ("call", "abs")}
    markpatch.patch(path, [Insert(at, WORDS[isa][how].format(name)) for at, (how, name) in uses.items()], in_place=True)
    assert run(path, isa=isa).stdout == "65 97 1000 6\n"


@pytest.mark.parametrize(("isa", "flag"), [*((isa, "-pie") for isa in ISAS), ("x86_64", "-static"), ("arm", "-static")])
def test_an_indirect_function_is_its_implementation(isa, flag, tmp_path):
    text = """static int twice(int n) { return 2 * n; }
    static int (*choose(void))(int) { return twice; }
    int picked(int) __attribute__((ifunc("choose")));
    int main(void) { printf("%d %d %d %d\\n", picked(1), a(2), b(3), c(4)); }\n"""
    path = build_text(tmp_path, DECLARED + text + HOLES, "-O2", flag, isa=isa)
    for patch in ("--insert", "nop"), ("--bytes", "00"):
        assert "is an indirect function" in cli("patch", path, "--at", "picked", *patch, "--dry-run").err
    uses = {"a": "jump", "b": "call", "c": "call by address"}
    patches = [Insert(at, WORDS[isa][how].format("picked")) for at, how in uses.items()]
    markpatch.patch(path, [*patches, Insert("choose", "nop")], in_place=True)
    assert run(path, isa=isa).stdout == "2 4 7 8\n"


@pytest.mark.parametrize("isa", ISAS)
def test_an_object_leaves_new_names_to_the_link(isa, tmp_path):
    text = 'int main(void) { int first = d(0); printf("%d %d %d %d\\n", a(1), b(0), c(-3), first); }\n'
    path = build_text(tmp_path, DECLARED + text + HOLES, "-O2", "-c", isa=isa)
    fix = build_text(tmp_path, "int hits; int fixed(int n) { return n + hits; }", "-c", name="fix", isa=isa)
    archive, words = tmp_path / "lib.a", WORDS[isa]
    check(binutil("ar", isa), "rcs", archive, path)
    uses = {"a": ("jump if positive", "fixed"), "b": ("jump", "fixed"), "c": ("call", "abs"), "d": ("count", "hits")}
    patches = [Insert(at, words[how].format(name)) for at, (how, name) in uses.items()]
    notices = markpatch.patch(archive, patches, in_place=True).notices
    assert [notice.split("'")[1] for notice in notices] == ["fixed", "abs", "hits"]
    assert run(build(tmp_path / "linked", archive, fix, "-Wl,-z,text", isa=isa), isa=isa).stdout == "2 1 4 1000\n"
    mistyped = cli("patch", path, "--at", "a", "--insert", words["jump"].format("mian"), "--dry-run")
    assert "'mian' is not in the file, so the link must supply it (did you mean 'main'?)" in mistyped.err
    assert "no label '1'" in cli("patch", path, "--at", "a", "--insert", words["jump"].format("1f"), "--dry-run").err


def test_the_command_says_no_more_of_an_object_that_grows(tmp_path):
    path = build_text(tmp_path, HOLES, "-O2", "-c")
    result = capture(sys.executable, "-m", "markpatch", "patch", path, "--at", "a", "--insert", "nop", "--in-place")
    assert (result.returncode, len(result.stderr.splitlines())) == (0, 1)


@pytest.mark.parametrize("flags", ["-pie", "-fno-pie -no-pie"])
@pytest.mark.parametrize("isa", ISAS)
def test_a_number_is_an_address_of_the_file(isa, flags, tmp_path):
    text = 'int table[2] = {11, 22}; int main(void) { printf("%d %d %d\\n", a(0), b(1), c(0)); }\n'
    path = build_text(tmp_path, DECLARED + text + HOLES, "-O2", *flags.split(), isa=isa)
    table, words = address_of(path, "table", isa), WORDS[isa]
    load = "ldr r0, {}; bx lr" if words is ARM else words["load"]
    indexed = {"x86_64": "mov eax, [rdi*4 + {}]; ret", "i386": "mov ecx, [esp + 4]; mov eax, [ecx*4 + {}]; ret"}
    second = indexed[isa].format(table) if isa in indexed else load.format(table + 4)
    jump = words["jump"].format(hex(address_of(path, "d", isa)))
    markpatch.patch(path, [Insert("a", load.format(hex(table))), Insert("b", second), Insert("c", jump)], in_place=True)
    assert run(path, isa=isa).stdout == "11 22 1000\n"
    assert "is not code" in cli("patch", path, "--at", "d", "--insert", words["jump"].format(table), "--dry-run").err
