"""Instructions keep their meaning when they move in an object file, and when `patch` is given their own text."""

import random
import re

import pytest
from support.objects import instructions
from support.tools import FIXTURES, ISAS, build, run

import markpatch
from markpatch.arch.assembler import start_assembler
from markpatch.arch.code import SEQUENCES
from markpatch.arch.sequences import LINK
from markpatch.elf.opening import open_all
from markpatch.patching.instructions import CodeMap
from markpatch.patching.payloads.rewrites import Rewrites
from markpatch.patching.places import find_place

pytestmark = pytest.mark.exhaustive
SAMPLE = 120
WAYS = [("gcc", "bfd", "-O2 -fPIC"), ("clang", "lld", "-Os -fno-pie -ffunction-sections")]
DISTURBING = {
    "x86_64": "push -1; xor dword ptr [rsp], -1; lea rsp, [rsp + 8]",
    "i386": "push -1; xor dword ptr [esp], -1; lea esp, [esp + 4]",
    "aarch64": "str x0, [sp, #-16]!; subs x0, x0, x0; bl idle; ldr x0, [sp], #16",
    "arm": "push {r0, r1}; subs r0, r0, r0; vcmp.f32 s0, s0; bl idle; pop {r0, r1}",
}
DISTURBING["thumb"] = DISTURBING["arm"]


def apply_in_batches(path, patches, code, output, expected, finish):
    """Patches that are far enough apart are made together. Returns how many were refused."""
    batches, refused = [], 0
    for patch in sorted(patches, key=lambda patch: code[patch.place].address):
        at = code[patch.place].address
        batch = next((it for it in batches if at - code[it[-1].place].address > 64), None)
        batches.append([patch]) if batch is None else batch.append(patch)
    for batch in batches:
        try:
            markpatch.patch(path, batch, output=output, ignore_copies=True)
        except markpatch.RefusedError as error:
            assert all("the patch site is too small" in line for line in error.lines())
            rest = [it for it in batch if f"cannot patch {it.place}:" not in str(error)]
            refused += len(batch) - len(rest)
            batches += [rest] if rest else []
            continue
        assert finish(output) == expected, batch
    return refused


@pytest.mark.parametrize(("cc", "ld", "flags"), WAYS)
@pytest.mark.parametrize("isa", ISAS)
def test_moved_instructions_of_an_object(isa, cc, ld, flags, tmp_path):
    """Every instruction with a relocation, and a sample of the others."""
    path = build(tmp_path / "workload.o", FIXTURES / "workload.c", "-c", *flags.split(), isa=isa, cc=cc)

    def finish(file):
        program = build(tmp_path / "linked", file, *["-no-pie"] * ("no-pie" in flags), isa=isa, cc=cc, ld=ld)
        return run(program, isa=isa, timeout=20).stdout

    (elf,), code = open_all(str(path)), instructions(path, "work_", "main")
    relocated = {place for place, it in code.items() if elf.relocations_in(it.address, it.end)}
    places = relocated | set(random.Random(2006).sample(sorted(code), SAMPLE))
    patches = [markpatch.Insert(place, "nop") for place in sorted(places)]
    refused = apply_in_batches(path, patches, code, tmp_path / "patched.o", finish(path), finish)
    print(f"{isa} {cc}: {refused} of {len(places)} refused")
    assert (len(relocated) > 5, refused < 0.1 * len(places)) == (True, True)


@pytest.mark.parametrize("isa", ISAS)
def test_code_that_changes_the_flags_goes_anywhere(isa, tmp_path):
    """It goes before each instruction that tests them, and the one before that. It also pushes, and on Arm calls."""
    (tmp_path / "idle.c").write_text("void idle(void) {}")
    path = build(tmp_path / "workload", FIXTURES / "workload.c", tmp_path / "idle.c", "-O2", isa=isa)
    code = instructions(path, "work_", "main")
    tests = {it.address for it in code.values() if SEQUENCES[it.isa].state_use(it).reads - {LINK}}
    places = [place for place, it in code.items() if {it.address, it.end} & tests]
    patches = [markpatch.Insert(place, DISTURBING[isa]) for place in places]
    try:
        markpatch.patch(path, patches, output=tmp_path / "patched", ignore_copies=True)
    except markpatch.RefusedError as error:
        assert all("the patch site is too small" in line for line in error.lines())
        patches = [it for it in patches if f"cannot patch {it.place}:" not in str(error)]
        markpatch.patch(path, patches, output=tmp_path / "patched", ignore_copies=True)
    assert len(patches) > 20
    assert run(tmp_path / "patched", isa=isa, timeout=20).stdout == run(path, isa=isa, timeout=20).stdout


@pytest.mark.parametrize(("cc", "ld", "flags"), WAYS)
@pytest.mark.parametrize("isa", ISAS)
def test_what_show_prints_can_be_assembled(isa, cc, ld, flags, tmp_path):
    """With nops before it, so that it goes to a trampoline. There a call would leave another return address."""
    linking = ["-no-pie"] * ("no-pie" in flags)
    path = build(tmp_path / "workload", FIXTURES / "workload.c", *flags.split(), *linking, isa=isa, cc=cc, ld=ld)
    (elf,), code = open_all(str(path)), instructions(path, "work_", "main")
    plain = [place for place, it in code.items() if not re.search(r"^(it|tb[bh]|call)|pc|rip", it.text)]
    patches, unknown = [], []
    with start_assembler() as assembler:
        plan = Rewrites(CodeMap(elf, []), assembler, elf)
        for place in random.Random(2006).sample(sorted(plain), SAMPLE):
            patch = markpatch.Replace(place, f"nop; nop; {code[place].text}")
            try:
                plan.add(find_place(str(path), [elf], place).address, patch)
                patches.append(patch)
            except markpatch.RefusedError as error:
                unknown.append(str(error))
    assert unknown == []

    def finish(file):
        return run(file, isa=isa, timeout=20).stdout

    assert apply_in_batches(path, patches, code, tmp_path / "patched", finish(path), finish) < 0.1 * SAMPLE
