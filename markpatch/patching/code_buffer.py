"""Collects the code of one trampoline, together with the rows from which its unwind rules are made."""

import functools

from markpatch.arch import ISAS
from markpatch.arch.cfi import FrameTemplate, StandIn
from markpatch.arch.code import lift
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.arch.encoder import CannotEncodeError, Encoder
from markpatch.arch.neutral import Instruction, Transfer, bytes_pushed
from markpatch.model import IsaName
from markpatch.patching.target import CodeSpace

# The address, the original, the bytes pushed and the call size of a StandIn. A plain tuple is several times quicker to
# make, and there is one for every instruction.
_Row = tuple[int, int, int, int]

_return_address_rows: dict[tuple[IsaName, int], list[StandIn] | None] = {}  # by the size of the code


class CodeBuffer:
    """Code that is being written for the end of a code space, and that stands for the code from `origin` on."""

    __slots__ = ("_origin", "_rows", "code", "encoder", "end", "space", "start")

    def __init__(self, encoder: Encoder, space: CodeSpace, start: int, origin: int) -> None:
        self.encoder, self.space = encoder, space
        self.start = self.end = start  # `end` is the address of the next instruction
        self.code = b""
        self._origin = origin
        self._rows: list[_Row] = []

    def append_one(self, code: bytes, original: int, pushed: int) -> None:
        """Add one instruction that is no call. It stands for that at `original`, with `pushed` more bytes pushed."""
        self._rows.append((self.end - self.start, original - self._origin, pushed, 0))
        self.code += code
        self.end += len(code)

    def append(self, code: bytes, original: int, pushed: int) -> None:
        """Add any instructions that stand for the one at `original`, with `pushed` more bytes pushed than there."""
        if self.encoder.is_long_jump(code):
            self.append_one(code, original, pushed)
        else:
            self._append_rows(code, _rows_of(self.encoder.isa.name, code), original, pushed)

    def _append_rows(self, code: bytes, rows: list[StandIn] | None, original: int, pushed: int) -> None:
        if rows is None:
            raise CannotEncodeError(f"the code for {original:#x} does not decode as it was meant")
        for row in rows:
            offset = self.end - self.start + row.address
            self._rows.append((offset, original - self._origin, pushed + row.pushed, row.call_size))
        self.code += code
        self.end += len(code)

    def append_return_address(self, call: Instruction, pushed: int) -> None:
        """Add the code that sets up a displaced call's own return address."""
        code = self.encoder.restore_return_address(call, self.end)
        form = self.encoder.isa.name, len(code)  # Its instructions differ only in the address that they hold.
        if form not in _return_address_rows:
            _return_address_rows[form] = _rows_of(form[0], code)
        self._append_rows(code, _return_address_rows[form], call.address, pushed)

    def append_call(self, target: int, original: int) -> None:
        """Add a call that stands for the instruction at `original`, with the stack as it is there."""
        code = self.encoder.call(self.end, target, self.encoder.isa.name)
        self._append_rows(code, [StandIn(0, 0, 0, call_size=len(code))], original, 0)

    def append_jump(self, target: int, original: int) -> None:
        """Add a jump that stands for the instruction at `original`, with the stack as it is there."""
        self.append_one(self.encoder.jump(self.end, target), original, 0)

    def rewrite(self, address: int, code: bytes) -> None:
        """Overwrite an instruction with one of the same size."""
        offset = address - self.start
        self.code = self.code[:offset] + code + self.code[offset + len(code) :]

    def frame_template(self, load_bias: int | None) -> FrameTemplate:
        """Return the template for the unwind rules of the code so far."""
        return _frame_template(self.encoder.isa.name, tuple(self._rows), len(self.code), load_bias)


@functools.lru_cache(maxsize=256)
def _rows_of(isa: IsaName, code: bytes) -> list[StandIn] | None:
    """Return a row for each instruction of some code, as if that were at address 0, or None if one is unknown."""
    rows, offset, pushed = [], 0, 0
    while offset < len(code):
        decoded = lift(isa, code[offset : offset + LOOKAHEAD], offset)
        if not decoded:
            return None
        for instruction in decoded:
            size = len(instruction.code)
            rows.append(StandIn(offset, 0, pushed, call_size=size if instruction.transfer is Transfer.CALL else 0))
            pushed += bytes_pushed(instruction)
            offset += size
    return rows


@functools.lru_cache(maxsize=4096)
def _frame_template(isa: IsaName, rows: tuple[_Row, ...], size: int, load_bias: int | None) -> FrameTemplate:
    """Return the template for some rows. The trampolines of a large program have a few hundred forms among them."""
    stand_ins = [StandIn(address, original, pushed, (), call_size) for address, original, pushed, call_size in rows]
    return FrameTemplate(ISAS[isa], stand_ins, size, load_bias)
