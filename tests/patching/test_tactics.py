"""Places that are too small for a jump are patched all the same, in files, objects and busy processes."""

import functools
import re
from collections import Counter

import pytest
from support.processes import Target, native
from support.tools import FIXTURES, build, check, exhaustive
from support.tracing import code_of, run_traced

import markpatch
from markpatch.analysis.exits import body_of
from markpatch.api.common.files import change_file
from markpatch.model import Outcome
from markpatch.patching.insertions import Group, Insertion, PatchPoint, Payload, Timing
from markpatch.patching.instructions import CodeMap
from markpatch.patching.places import find_place
from markpatch.patching.planner import plan_all
from markpatch.patching.relocations import Code
from markpatch.patching.site_finder import RunningCode
from markpatch.patching.target import Patch
from markpatch.patching.trampolines import apply_plan

SOURCE = FIXTURES / "patching/small_sites.c"
NAMES = re.findall(r"X\((\w+)\)", SOURCE.read_text())
X86 = ["x86_64", "i386"]


def small_sites(directory, isa, *flags):
    linking = [] if "-c" in flags else native(isa)
    red_zone = ["-mno-red-zone"] * (isa == "x86_64")
    return build(directory / "small_sites", SOURCE, "-O1", "-pthread", *red_zone, *linking, *flags, isa=isa)


def traced_counts(names, *command):
    """Trace some functions. Returns the count of each event."""
    events, trace = run_traced("", *command, functions=names)
    assert trace.status == 0
    return Counter(event.marker for event in events)


def each(names, count):
    return {f"{name}:{kind}": count for name in names for kind in ("entry", "return")}


@pytest.mark.parametrize("isa", X86)
def test_all_are_traced_at_once(isa, tmp_path, capfd):
    path = small_sites(tmp_path, isa)
    assert traced_counts(NAMES, path) == each(NAMES, 4)
    assert capfd.readouterr().out == check(path)


@pytest.mark.parametrize(
    ("isa", "name"),
    [("x86_64", "empty1"), exhaustive("i386", "empty4"), exhaustive("x86_64", "indirect_call")],
)
def test_one_is_traced_alone_and_unwinds_from_every_instruction(isa, name, tmp_path, capfd):
    path = small_sites(tmp_path, isa)
    assert traced_counts([name], path, "step") == each([name], 8)
    assert capfd.readouterr().out == check(path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("isa", X86)
def test_busy_threads_and_their_signal_frames_survive_patching_and_unpatching(isa, tmp_path):
    with Target(small_sites(tmp_path, isa), "busy", user=None) as target:
        before = code_of(target.pid)
        for names in (NAMES, NAMES[::2], NAMES[1::2], NAMES):
            with markpatch.trace(functions=names, pid=target.pid, count=200) as trace:
                assert target.ask() == ("ok", [])
                assert {event.marker for event in trace} <= each(names, 0).keys()
            assert target.ask() == ("ok", [])
        assert code_of(target.pid) == before


@pytest.mark.parametrize("isa", X86)
def test_threads_that_a_signal_has_stopped_at_each_instruction_go_on_correctly(isa, tmp_path):
    with Target(small_sites(tmp_path, isa), "park", user=None) as target:
        with markpatch.trace(functions=NAMES, pid=target.pid, buffer_size=1 << 16):
            assert [target.ask(), target.ask()] == [("finished", []), ("parked", [])]
        assert target.ask() == ("finished", [])


class Nop(Payload):
    def code(self, context):
        return Code(b"\x90")


def patch_boundaries(path, output, running=None, write_count=None):
    """Put a nop at every entry and exit in a file. With `write_count`, stop early. Returns all the changes."""
    diversions = []

    def job(target):
        code_map, insertions = CodeMap(target.images()[0], []), []
        for name in NAMES:
            located = code_map.locate(find_place(target.name, target.images(), name).address)
            points = [PatchPoint(code_map.first_insertable(located).address)]
            exits = body_of(code_map.analysis, located.function).exits
            points += [PatchPoint(exit.address, Timing.JUST_BEFORE) for exit in exits]
            insertions += [Insertion(point, Nop(), Group(name, is_function=True), name) for point in points]
        plan = plan_all(code_map, insertions, running)
        assert plan.refusals == {}
        applied = apply_plan(plan, functools.partial(target.code_space, code_map.elf))
        diversions.extend(applied.diversions)
        target.commit([Patch(code_map.elf, applied.steps[:write_count])])
        return Outcome((), (), ())

    change_file(str(path), str(output), job)
    return diversions


@pytest.mark.parametrize("kind", ["-pie", "-c", exhaustive("-static")])
@pytest.mark.parametrize("isa", X86)
def test_a_patched_file_runs_and_unwinds_from_every_instruction(isa, kind, tmp_path):
    path, patched = small_sites(tmp_path, isa, kind), tmp_path / "patched.o"
    patch_boundaries(path, patched)
    if kind == "-c":
        path, patched = (build(file.with_suffix(".linked"), file, *native(isa), isa=isa) for file in (path, patched))
    assert check(patched, "step") == check(path)


def test_running_code_is_correct_after_each_write_and_none_changes_two_pages(tmp_path):
    """So markpatch can be killed at any moment. The writes are made in a file, which is run after each."""
    path, patched = small_sites(tmp_path, "x86_64", "-no-pie"), tmp_path / "patched"
    writes = patch_boundaries(path, patched, RunningCode(frozenset(), lambda start, end: True), write_count=0)
    expected, data = check(path), bytearray(patched.read_bytes())
    for write in writes:
        offset = write.address - 0x400000
        changed = [at for at, byte in enumerate(write.new, offset) if data[at] != byte]
        assert changed[0] // 4096 == changed[-1] // 4096
        data[offset : offset + len(write.new)] = write.new
        patched.write_bytes(data)
        assert check(patched) == expected
