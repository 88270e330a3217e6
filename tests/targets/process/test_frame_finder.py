"""Where a file has no .eh_frame, its code and its unwind index give the rules that the compiler gives a debugger."""

import pytest
from support.tools import ARM_ISAS, FIXTURES, build

from markpatch.analysis.program import Program
from markpatch.arch.neutral import Transfer
from markpatch.elf.frame_rules import FrameInterpreter, frame_instructions
from markpatch.elf.opening import open_all
from markpatch.elf.unwind import debug_frames
from markpatch.targets.process.live_patches.frame_finder import FrameFinder


def debuggers_rules(frame, address):
    interpreter = FrameInterpreter(frame.data_unit)
    for instruction in frame_instructions(frame.rules, frame.start, frame.code_unit):
        if instruction.address <= address:
            interpreter.run(instruction)
    return interpreter.state


@pytest.mark.parametrize("flags", ["-O2 -fno-unwind-tables", "-O0 -fno-unwind-tables", "-O2 -funwind-tables"])
@pytest.mark.parametrize("isa", ARM_ISAS)
def test_the_rules_at_each_call_are_the_compilers(tmp_path, isa, flags):
    flags = "-fno-asynchronous-unwind-tables", "-g", "-shared", "-fPIC", *flags.split()
    (elf,) = open_all(str(build(tmp_path / "service", FIXTURES / "live_patches/service.c", *flags, isa=isa)))
    finder, program, link = FrameFinder(elf), Program(elf), elf.architecture.columns.return_address
    frames = list(debug_frames(elf))
    compared = 0
    for frame in frames:
        for instruction in program.listing(elf.isa_at(frame.start), frame.start, frame.end):
            if instruction.address == frame.start:
                row = finder.row_at(instruction.address, is_in_body=False)
                assert (row.frame.offset, row.rules) == (0, {})
            if instruction.transfer is Transfer.CALL:
                ours, theirs = (
                    finder.row_at(instruction.end - 1, True).frame,
                    debuggers_rules(frame, instruction.address),
                )
                assert ours.saved[link] == theirs.saved[link]
                assert ours.register != theirs.register or ours.offset == theirs.offset
                compared += 1
    assert compared > 50 or (isa, flags[-1], frames) == ("aarch64", "-funwind-tables", [])
