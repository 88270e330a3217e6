"""Named patches in stored files: `list` shows them, they stand side by side, and `revert` gives the original back."""

import itertools
import lzma
import random

import pytest
from support.fixes import fix_object, output_of
from support.release import unpack_release
from support.schemas import validated
from support.tools import ISAS, binutil, build, build_text, check, cli, markers, overwrite, run

import markpatch
from markpatch import Bytes, Insert, NamedPatch, Replace
from markpatch.elf.opening import open_all
from markpatch.elf.patch_records import stored_records

TEXT = """#include <markpatch.h>
#include <stdio.h>
#define APART __attribute__((noipa))
int level = 1;
APART int one(void) { return 1; }
APART int other(void) { return 7; }
APART int two(int n) { return n + level; }
APART void marked(int n) { MARK(step, "n=%d", n); }
APART int three(int n) { return 3 * one() + n; }
int main(void) { marked(1); printf("%d %d %d\\n", one(), two(1), three(0)); }
"""
CODE = {
    "x86_64": ("add edi, 4", "jmp other"),
    "i386": ("add dword ptr [esp + 4], 4", "jmp other"),
    "aarch64": ("add w0, w0, #4", "b other"),
    "arm": ("add r0, r0, #4", "b other"),
    "thumb": ("add r0, r0, #4", "b other"),
}
KINDS = ["linked", "object", "archive"]


class Program:
    """TEXT as a linked file, an object file or an archive, with three patches that it can be given."""

    def __init__(self, directory, kind="linked", isa="x86_64", flags=(), **options):
        self.kind, self.isa = kind, isa
        self.path = build_text(
            directory, TEXT, "-O2", "-g", *flags, *["-c"] * (kind != "linked"), isa=isa, name="p.o", **options
        )
        if kind == "archive":
            extra = build_text(directory, "int unused(void) { return 0; }", "-c", isa=isa, name="last.o")
            check(binutil("ar", isa), "rcs", directory / "p.a", self.path, extra)
            self.path = directory / "p.a"
        self.original = self.path.read_bytes()
        self._patches = {
            "add": [Insert("two", CODE[isa][0])],
            "jump": [Replace("one", CODE[isa][1])],
            "data": [Bytes("level", "03")],
        }

    def patch(self, *names):
        for name in names:
            markpatch.patch(self.path, self._patches[name], name=name, in_place=True)
        return self.path.read_bytes()

    def revert(self, name):
        return markpatch.revert(name, self.path, in_place=True).notices

    def names(self):
        return [patch.name for listing in markpatch.list_markers(self.path) for patch in listing.patches]

    def check_runs_with(self, *names, events=""):
        assert self.names() == list(names)
        path = self.path
        if self.kind != "linked":
            path = build(path.with_name("linked"), path, isa=self.isa)
        one = 7 if "jump" in names else 1
        result = run(path, isa=self.isa)
        assert result.stdout == f"{one} {2 + 4 * ('add' in names) + 2 * ('data' in names)} {3 * one}\n"
        assert result.stderr == events


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("isa", ISAS)
def test_patches_leave_in_any_order(isa, kind, tmp_path):
    program = Program(tmp_path, kind, isa)
    program.path.chmod(0o751)
    first, second, third = (program.patch(name) for name in ("add", "jump", "data"))
    program.check_runs_with("add", "jump", "data")
    for name, earlier in ("data", second), ("jump", first), ("add", program.original):
        assert (program.revert(name), program.path.read_bytes() == earlier) == ((), True)
    for order in itertools.permutations(["add", "jump", "data"]):
        program.path.write_bytes(third)
        left = ["add", "jump", "data"]
        for name in order:
            assert program.revert(name) == ()
            left.remove(name)
            if order == ("jump", "add", "data") or left == ["jump", "data"]:
                program.check_runs_with(*left)
        assert program.path.read_bytes() == program.original
    assert program.path.stat().st_mode & 0o777 == 0o751


@pytest.mark.parametrize("kind", ["linked", "object"])
def test_a_patch_goes_in_again_while_another_stays(kind, tmp_path):
    program = Program(tmp_path, kind)
    program.patch("add", "jump")
    program.revert("add")
    program.patch("add")
    program.check_runs_with("jump", "add")
    assert program.revert("jump") + program.revert("add") == ()
    assert program.path.read_bytes() == program.original


@pytest.mark.parametrize("kind", ["linked", "object"])
def test_what_a_patch_has_taken_is_refused_with_its_name(kind, tmp_path):
    program = Program(tmp_path, kind)
    markpatch.patch(program.path, [Replace("one", "mov eax, 2; add eax, 5")], name="first", in_place=True)
    patched = program.path.read_bytes()
    for words, why in [
        (["--name", "first", "--at", "two", "--insert", "nop"], "has a patch named 'first' already"),
        (["--at", "one", "--replace", "mov eax, 2; add eax, 5"], "the patch 'first' has taken it"),
        (["--at", "one", "--insert", "nop"], "the patch 'first' has taken it"),
        (["--at", "one+1", "--bytes", "09"], "the patch 'first' has taken it"),
    ]:
        status, _, err = cli("patch", program.path, *words, "--in-place")
        assert (status, why in err, program.path.read_bytes() == patched) == (2, True, True), err
    status, _, err = cli("revert", "second", program.path, "--in-place")
    assert (status, "has no patch named 'second'; it has 'first'" in err) == (2, True)


# Without its branch, nothing leads to the label 1, and a jump at `before` could cover that.
BRANCHING = r"""#include <stdio.h>
__asm__(".text; .globl pick; .type pick, @function; pick: mov %edi, %eax; test %edi, %edi; branch: jnz 1f;"
        "jmp before; before: inc %eax; 1: inc %eax; inc %eax; inc %eax; ret; .size pick, .-pick; .skip 16, 0x90");
int pick(int);
int main(void) { printf("%d %d\n", pick(0), pick(10)); }
"""


@pytest.mark.parametrize("kind", ["linked", "object"])
def test_a_later_patch_leaves_the_target_of_a_replaced_branch(kind, tmp_path):
    path = build_text(tmp_path, BRANCHING, "-O2", *["-c"] * (kind == "object"), name="p.o")
    markpatch.patch(path, [Replace("branch", "nop")], in_place=True)
    markpatch.patch(path, [Insert("before", "add eax, 100")], in_place=True)
    markpatch.revert("branch", path, in_place=True)
    assert run(path if kind == "linked" else build(tmp_path / "linked", path)).stdout == "104 13\n"


def test_a_fence_does_not_cover_the_target_of_a_replaced_branch(tmp_path):
    path = build_text(tmp_path, BRANCHING, "-O2")
    markpatch.patch(path, [Replace("branch", "nop")], in_place=True)
    status, _, err = cli("fence", path, "--before", "before", "--in-place")
    assert (status, "which the patch 'branch' needs" in err) == (2, True)


@pytest.mark.parametrize("kind", ["linked", "object"])
@pytest.mark.parametrize("isa", ISAS)
def test_a_stripped_file_still_lists_and_reverts(isa, kind, tmp_path):
    program = Program(tmp_path, kind, isa)
    program.patch("jump", "add", "data")
    check(binutil("strip", isa), *["-g"] * (kind == "object"), program.path)
    program.check_runs_with("jump", "add", "data")
    assert "stays in the file" in program.revert("jump")[0]
    program.check_runs_with("add", "data")
    program.revert("data")
    program.revert("add")
    program.check_runs_with()


@pytest.mark.parametrize("kind", ["linked", "object"])
def test_a_marker_that_was_switched_since_stays_switched(kind, tmp_path):
    program = Program(tmp_path, kind)
    markpatch.enable(program.path, "step", output=tmp_path / "on")
    program.patch("jump", "data")
    markpatch.enable(program.path, "step", in_place=True)
    assert program.revert("jump") == ()
    program.check_runs_with("data", events="step: n=1\n")
    assert program.revert("data") == ()
    assert program.path.read_bytes() == (tmp_path / "on").read_bytes()


@pytest.mark.parametrize("kind", ["linked", "object"])
def test_a_later_fence_stays_or_the_revert_is_refused(kind, tmp_path):
    program = Program(tmp_path, kind)
    program.patch("jump", "add")
    markpatch.fence(program.path, before=["three", "one"], in_place=True)
    program.revert("add")
    program.check_runs_with("jump")
    assert "to added code" in cli("show", program.path, "--at", "three").out
    status, _, err = cli("revert", "jump", program.path, "--in-place")
    assert (status, "something has changed the bytes of the patch 'jump'" in err) == (2, True)


def test_a_probe_that_was_switched_on_before_or_after_stays_on(tmp_path):
    program = Program(tmp_path, flags=["-DMARK_USDT"])
    markpatch.enable(program.path, "mark:step", in_place=True)
    probed = program.path.read_bytes()
    program.patch("jump", "data")
    assert program.revert("jump") + program.revert("data") == ()
    assert program.path.read_bytes() == probed
    program.path.write_bytes(program.original)
    program.patch("jump")
    markpatch.enable(program.path, "mark:step", in_place=True)
    program.revert("jump")
    assert markers(program.path)["mark:step"].state == "call"
    program.check_runs_with(events="mark:step: 1\n")


def test_appended_data_stays_at_the_end(tmp_path):
    program = Program(tmp_path)
    program.path.write_bytes(original := program.original + b"an archive that the program reads")
    patched = program.patch("data", "jump")
    assert (len(patched), patched[-40:]) == (len(original), original[-40:])
    program.check_runs_with("data", "jump")
    assert program.revert("data") + program.revert("jump") == ()
    assert program.path.read_bytes() == original


def test_a_file_without_section_headers(tmp_path):
    program = Program(tmp_path)
    (elf,) = open_all(str(program.path))
    one, two = (elf.symbols.named(name)[0].value for name in ("one", "two"))
    data = bytearray(elf.data[: max(load.offset + load.file_size for load in elf.loads)])
    data[0x28:0x30], data[0x3C:0x40] = bytes(8), bytes(4)
    del elf
    (path := tmp_path / "bare").write_bytes(data)
    path.chmod(0o755)
    program.path = path
    markpatch.patch(path, [Replace(one, "mov eax, 7")], name="jump", in_place=True)
    markpatch.patch(path, [Insert(two, "add edi, 4")], name="add", in_place=True)
    program.check_runs_with("jump", "add")
    assert program.revert("jump") + program.revert("add") == ()
    assert path.read_bytes() == data


def test_a_signed_and_compressed_module_gets_its_signature_back(tmp_path):
    program = Program(tmp_path, "object")
    signed = program.original + b"signature" + bytes(8) + (9).to_bytes(4, "big") + b"~Module signature appended~\n"
    program.path = tmp_path / "p.ko.xz"
    program.path.write_bytes(original := lzma.compress(signed))
    assert not lzma.decompress(program.patch("add", "jump")).endswith(b"appended~\n")
    assert program.revert("add") + program.revert("jump") == ()
    assert program.path.read_bytes() == original
    program.patch("add")
    markpatch.enable(program.path, "step", in_place=True)
    program.revert("add")
    assert (markers(program.path)["step"].state, lzma.decompress(program.path.read_bytes())[-2:] == b"~\n") == (
        "call",
        False,
    )


def test_a_program_that_is_linked_from_a_patched_object_has_no_record(tmp_path):
    program = Program(tmp_path, "object")
    program.patch("jump")
    for ld in "bfd", "gold", "lld", "mold":
        assert b"branch_targets" not in build(tmp_path / ld, program.path, ld=ld).read_bytes()


def test_list_shows_names_as_text(tmp_path):
    path = build_text(tmp_path, "int level = 1; int main(void) { return level; }", "-O2")
    name = "a\x1b[2J\nb \udcff'\""
    markpatch.patch(path, [Bytes("level", "03"), Insert("main", "nop")], name=name, in_place=True)
    assert markpatch.list_markers(path)[0].patches == (NamedPatch(name, ("level", "main")),)
    status, out, err = cli("list", path)
    assert (status, err, out.count("\n"), "\x1b" in out, out.endswith("  level, main\n")) == (0, "", 2, False, True)
    document = validated("list", manifest := cli("list", path, "--json").out)
    assert document["files"][0]["patches"] == [{"name": name, "places": ["level", "main"]}]
    (tmp_path / "manifest.json").write_text(manifest)
    assert markpatch.diff(tmp_path / "manifest.json", path) == []
    assert "\x1b" not in cli("show", path, "--at", "main").out + cli("revert", name, path, "--in-place").err
    assert run(path).returncode == 1


def test_show_names_each_patch(tmp_path):
    program = Program(tmp_path)
    rules = [finding.rule for finding in markpatch.audit(program.path)]
    program.patch("jump", "add")
    assert "patch 'jump'" in cli("show", program.path, "--at", "one").out
    assert "patch 'add'; " in cli("show", program.path, "--at", "two").out
    assert [finding.rule for finding in markpatch.audit(program.path)] == rules


@pytest.mark.parametrize("kind", ["linked", "object"])
def test_a_damaged_record_is_an_error(kind, tmp_path):
    program = Program(tmp_path, kind)
    patched = program.patch("jump")
    (note,) = stored_records(*open_all(str(program.path)))
    for offset, data, why in (note.size - 9, b"?", "is damaged"), (24, b"\x07", "format 7, and this markpatch reads"):
        program.path.write_bytes(patched)
        overwrite(program.path, note.offset + offset, data)
        assert why in cli("list", program.path).err
        for words in ["revert", "jump", program.path], ["patch", program.path, "--at", "two", "--insert", "nop"]:
            status, _, err = cli(*words, "--dry-run")
            assert (status, why in err) == (2, True)


@pytest.mark.parametrize("kind", ["linked", "object"])
def test_a_damaged_undo_record_is_never_believed(kind, tmp_path):
    program, chance = Program(tmp_path, kind), random.Random(1)
    patched = program.patch("add")
    size = int.from_bytes(patched[-24:-16], "little")
    for offset in [*chance.sample(range(len(patched) - size + 2, len(patched) - 28), 8), len(patched) - 24, -1]:
        data = bytearray(patched)
        data[offset] ^= 0x55
        program.path.write_bytes(data)
        assert "stays in the file" in program.revert("add")[0]
    program.check_runs_with()


def test_a_jump_of_markpatchs_own_is_not_replaced(tmp_path):
    """A file from a release that kept no records looks like this."""
    program = Program(tmp_path)
    markpatch.fence(program.path, before=["three"], in_place=True)
    status, _, err = cli("patch", program.path, "--at", "three", "--replace", "nop", "--in-place")
    assert (status, "markpatch has put it there" in err) == (2, True)


CALLER = """#include <stdio.h>
#include <unistd.h>
int (*volatile through)(void) = getpagesize;
__attribute__((noipa)) int own(void) { return 1; }
int main(void) { printf("%d %d %d\\n", own(), getpagesize() == 5, through() == 5); }
"""
STARTING = """int puts(const char *);
__attribute__((constructor)) static void start(void) { puts("start NAME"); }
__attribute__((destructor)) static void end(void) { puts("end NAME"); }
"""
FIXES = {
    "a": "int __wrap_getpagesize(void) { return 5; }",
    "b": 'int atoi(const char *), __real_own(void); int __wrap_own(void) { return __real_own() + atoi("1"); }',
}


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("isa", ISAS)
def test_nothing_of_a_reverted_fix_runs(isa, order, tmp_path):
    """The second fix copies the table of relocations that the first has changed, and chains to its constructor."""
    program = build_text(tmp_path, CALLER, "-O2", isa=isa)
    original = program.read_bytes()
    for name in order:
        fix = fix_object(tmp_path, STARTING.replace("NAME", name) + FIXES[name], "-fno-builtin", name=name, isa=isa)
        markpatch.patch(program, fixes=[fix], in_place=True)
    assert "2 1 1" in output_of(program, isa=isa).splitlines()
    assert markpatch.revert(order[0], program, in_place=True).notices == ()
    left = order[1]
    assert output_of(program, isa=isa) == f"start {left}\n{'1 1 1' if left == 'a' else '2 0 0'}\nend {left}\n"
    check(binutil("strip", isa), program, "-o", tmp_path / "stripped")
    markpatch.revert(left, tmp_path / "stripped", in_place=True)
    assert output_of(tmp_path / "stripped", isa=isa) == "1 0 0\n"
    markpatch.revert(left, program, in_place=True)
    assert program.read_bytes() == original


@pytest.mark.parametrize("kind", ["linked", "object"])
def test_the_print_guard_comes_and_goes_around_a_patch(kind, tmp_path):
    release = unpack_release("25f354f")
    program = Program(tmp_path, kind, include=release.include)
    for steps in "enable patch disable revert", "patch enable disable revert", "enable patch revert disable":
        for step in steps.split():
            if step in ("enable", "disable"):
                getattr(markpatch, step)(program.path, "step", in_place=True)
            elif step == "patch":
                program.patch("add")
            else:
                assert program.revert("add") == ()
            is_on = markers(program.path)["step"].state == "call"
            program.check_runs_with(*program.names(), events="step: n=1\n" * is_on)
        assert program.path.read_bytes() == program.original, steps
