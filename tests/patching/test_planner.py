"""The planner takes any payload, and one plan can be applied to a linked file or to an object file."""

import functools

import pytest
from support.tools import build, build_text, run

from markpatch.api.common.files import change_file
from markpatch.model import Outcome
from markpatch.patching.insertions import Group, Insertion, PatchPoint, Payload, Timing
from markpatch.patching.instructions import CodeMap
from markpatch.patching.places import find_place
from markpatch.patching.planner import plan_what_fits
from markpatch.patching.relocations import Code
from markpatch.patching.target import Patch
from markpatch.patching.trampolines import apply_plan

PROGRAM = r"""#include <stdio.h>
int same(int);
__asm__(".text; .globl same; .type same, @function; same: mov %edi, %eax; add $0, %eax; ret; .size same, . - same");
int main(void) { printf("%d", same(3)); }"""
INCREMENT, DOUBLE = b"\xff\xc7", b"\x01\xff"  # inc %edi; add %edi, %edi
DOUBLE_RESULT = b"\x01\xc0"  # add %eax, %eax


class RawCode(Payload):
    def __init__(self, data):
        self.data = data

    def code(self, context):
        return Code(self.data)


def patched_output(tmp_path, kind, requests):
    """Apply (group, offset in `same`, timing, code) requests. Returns the output and the refused groups."""
    original = build_text(tmp_path, PROGRAM, *(["-c"] if kind == "object" else []))
    output, refused = tmp_path / "patched.o", []

    def job(target):
        elf, start = find_place(target.name, target.images(), "same")
        insertions = [
            Insertion(PatchPoint(start + offset, timing), RawCode(code), Group(group), group)
            for group, offset, timing, code in requests
        ]
        plan = plan_what_fits(CodeMap(elf, []), insertions)
        refused.extend(group.name for group in plan.refusals)
        target.commit([Patch(elf, apply_plan(plan, functools.partial(target.code_space, elf)).steps)])
        return Outcome((), (), ())

    change_file(str(original), str(output), job)
    return run(build(tmp_path / "linked", output) if kind == "object" else output).stdout, refused


@pytest.mark.parametrize("kind", ["linked", "object"])
def test_payloads_run_by_timing_and_then_in_the_order_given(kind, tmp_path):
    requests = [
        ("last", 0, Timing.AFTER, DOUBLE_RESULT),
        ("first", 0, Timing.BEFORE, INCREMENT),
        ("second", 0, Timing.BEFORE, DOUBLE),
    ]
    assert patched_output(tmp_path, kind, requests) == ("16", [])


def test_a_group_with_one_impossible_point_is_left_out_as_a_whole(tmp_path):
    requests = [
        ("refused", 0, Timing.BEFORE, DOUBLE),
        ("refused", 1, Timing.BEFORE, DOUBLE),  # inside an instruction
        ("kept", 0, Timing.BEFORE, INCREMENT),
    ]
    assert patched_output(tmp_path, "linked", requests) == ("4", ["refused"])
