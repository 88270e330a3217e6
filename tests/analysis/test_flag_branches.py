"""The code for a flag that is on, to which no instruction leads while it is off, is still part of its function."""

import pytest
from support.tools import build_text, markers, switched_on
from support.tracing import run_traced

import markpatch
from markpatch.analysis.clobbers import Clobbers, CodeEntry
from markpatch.analysis.loops import may_repeat
from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.reachable import reachable
from markpatch.analysis.stack_arguments import stack_argument_size
from markpatch.elf.opening import open_linked

LAYOUTS = ["-UMARK_SLOTS", "-DMARK_SLOTS"]
BRANCHES = """#include <markpatch.h>
volatile int sink;
__attribute__((noipa)) void looping(void) { while (MARK_IF(looping)) sink++; }
__attribute__((noipa)) int seventh(int a, int b, int c, int d, int e, int f, int g)
{
    return MARK_IF(seventh) ? g : a + b + c + d + e + f;
}
int main(void) { return 0; }
"""
LINES = """#include <markpatch.h>
volatile int sink;
__attribute__((noipa)) int parting(int value)
{
    sink = value;
    if (MARK_IF(fast))
        return sink * 3;
    return sink + 77;
}
__attribute__((noipa)) int rejoining(int value)
{
    sink = value;
    if (MARK_IF(fast))
        sink = 1000;
    return sink + 77;
}
int main(void) { return parting(1) + rejoining(2) == 0; }
"""
COLD = """#include <markpatch.h>
volatile int sink;
__attribute__((noipa, cold)) void complain(void) { sink = 0; }
__attribute__((noipa)) int split(int value)
{
    sink = value;
    if (MARK_IF(fast)) {
        complain();
        return 7;
    }
    sink = 1;
    return 3;
}
int main(void) { return split(1) == 0; }
"""


@pytest.mark.parametrize("layout", LAYOUTS)
def test_analyses_follow_both_branches(tmp_path, layout):
    path = build_text(tmp_path, BRANCHES, "-O2", layout)
    program, flags = Program(open_linked(str(path))[0]), markers(path)
    loop, choice = flags["looping"].sites[0], flags["seventh"].sites[0]
    assert may_repeat(program, loop.call_path)
    function = program.function_containing(choice.address)
    reached = reachable(program, "x86-64", function.entry, function.__contains__)
    assert choice.call_path in {instruction.address for instruction in reached}
    clobbers = Clobbers(ProgramAnalysis(program, flags.values()))
    assert stack_argument_size(clobbers, CodeEntry("x86-64", function.entry), may_hand_on=False) == 4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_line_that_begins_with_a_flag_gives_one_event_in_either_state(tmp_path, layout):
    program, lines = build_text(tmp_path, LINES, "-O2", "-g", layout), ["program.c:6", "program.c:13"]
    for path in (program, switched_on(program, "fast")):
        events, trace = run_traced("", path, functions=lines)
        assert ([event.marker for event in events], trace.notices) == (lines, [])


def test_a_return_from_a_cold_part_without_a_symbol_is_traced(tmp_path):
    program = build_text(tmp_path, COLD, "-O2", "-s", "-rdynamic")
    site = markers(program)["fast"].sites[0]
    function = Program(elf := open_linked(str(program))[0]).function_containing(site.address)
    assert (site.call_path in function, elf.has_symbol_table) == (False, False)
    launch = markpatch.prepare_run([program], enable=["fast"])
    for environment, result in ((None, 3), (launch.environment, 7)):
        events, _ = run_traced("", program, functions=["split"], env=environment)
        assert [(event.marker, event.args[:1]) for event in events][1:] == [("split:return", (result,))]
