"""What patching knows of the code of a file that has named patches, so that a trace can put probes in their code."""

from collections.abc import Sequence

from markpatch.analysis.patched_code import PatchedBranchTargets, PatchedOutlines, PatchedProgram
from markpatch.elf.patched_view import PatchedView
from markpatch.model import Marker
from markpatch.patching.instructions import CodeMap


class PatchedCodeMap(CodeMap):
    """The analysis of a view for the planner."""

    program: PatchedProgram

    def __init__(self, view: PatchedView, markers: Sequence[Marker]) -> None:
        super().__init__(view, markers, PatchedProgram(view, markers))
        self.branch_finder = PatchedBranchTargets(self.analysis, self.program)
        self.outlines = PatchedOutlines(self.analysis, self.program)
        self.stand_in = self.program.stand_in
        for moved in view.moved_sites:
            for span in moved.user_code:
                running = (range(each.address, each.end) for each in self.program.reached_in(moved, span))
                for address in set(span).difference(*running):
                    self.pins.keep(range(address, address + 1), "it may be data of a patch")
