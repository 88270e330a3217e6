"""Writes the code that tells threads apart by a mark on their stack (`tactics.lone_returns`), and its unwind rules.

Between a mark and that code, it is not known which function a thread is in. But under the marks lies the return address
of either, so the rules lead straight to the caller.
"""

import bisect
from collections.abc import Sequence

from markpatch.arch import ISAS
from markpatch.arch.cfi import FrameRules, rules_past_marks
from markpatch.arch.code import ENCODERS
from markpatch.elf.image import Image
from markpatch.model import IsaName
from markpatch.patching.diversions import Diversion
from markpatch.patching.target import CodeSpace

_COMPARED = 4  # the bytes by which a process knows that the code with such rules is still in place


def add_mark_test(space: CodeSpace, isa: IsaName, unmarked: int, marked: int) -> range:
    """Add code that takes one mark off the stack and jumps to `marked`, or else to `unmarked`. Returns its bounds."""
    start = space.next_address(4)
    code, depths = ENCODERS[isa].mark_test(start, unmarked, marked)
    space.add_code(code, 4)
    space.add_frame(_frame(isa, range(start, start + len(code)), depths))
    return range(start, start + len(code))


def add_rules_under_marks(space: CodeSpace, isa: IsaName, span: range, code: bytes) -> None:
    """Let unwinders pass through one instruction among the program's own, which may run with marks on the stack."""
    space.add_relay(_frame(isa, span, {0: 0}), code)


def _frame(isa: IsaName, span: range, depths: dict[int, int]) -> FrameRules:
    rules = rules_past_marks(ISAS[isa], depths)
    return FrameRules(span.start, span.stop, rules, ISAS[isa].architecture.columns.return_address)


class PatchedCode:
    """Reads an image's code as it will be once some changes are made."""

    def __init__(self, image: Image, diversions: Sequence[Diversion]) -> None:
        self._image = image
        self._diversions = {diversion.address: diversion for diversion in diversions}
        self._starts = sorted(self._diversions)

    def first_bytes(self, address: int) -> bytes:
        """Return the first few bytes at an address."""
        return bytes(
            self._byte_at(at, old) for at, old in enumerate(self._image.read_up_to(address, _COMPARED), address)
        )

    def _byte_at(self, address: int, old: int) -> int:
        start = self._starts[bisect.bisect(self._starts, address) - 1]
        code = self._diversions[start].new
        return code[address - start] if 0 <= address - start < len(code) else old
