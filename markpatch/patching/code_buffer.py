"""Collects the trampolines for one code space, together with the rows from which their unwind rules are made."""

import functools
from collections.abc import Callable

from markpatch.arch import ISAS
from markpatch.arch.cfi import FrameRules, FrameSeries, FrameTemplate, StandIn
from markpatch.arch.code import ENCODERS, lift
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import Instruction, Transfer, bytes_pushed
from markpatch.model import IsaName
from markpatch.patching.target import CodeSpace

# The address, the original, the bytes pushed and the call size of a StandIn. A plain tuple is several times quicker to
# make, and there is one for every instruction.
Row = tuple[int, int, int, int]
StandInFinder = Callable[[int], tuple[int, int]]  # gives what an address stands for, and how many more bytes are pushed

ALIGNMENT = 4  # of each trampoline
_ROOM = 16  # bytes, for three relays
_return_address_rows: dict[tuple[IsaName, int], list[StandIn] | None] = {}  # by the size of the code


class CodeBuffer:
    """The trampolines that are to go at the end of a code space. Nothing else may be added there until `flush`."""

    def __init__(self, space: CodeSpace, isa: IsaName, load_bias: int | None) -> None:
        self.space, self.encoder, self._load_bias = space, ENCODERS[isa], load_bias
        self.base = space.next_address(ALIGNMENT)
        self._code = bytearray()
        self._series: dict[tuple[IsaName, int, tuple[Row, ...]], FrameSeries] = {}  # by the form of the code
        # Of the trampoline that is being written:
        self.start = self.end = self.base  # `end` is the address of the next instruction
        self._origin = 0
        self.rows: list[Row] = []

    def begin(self, isa: IsaName, origin: int) -> None:
        """Start a trampoline, which stands for the code from `origin` on."""
        if isa != self.encoder.isa.name:
            self.encoder = ENCODERS[isa]
        padding = -self.end % ALIGNMENT
        self._code += bytes(padding)
        self.start = self.end = self.end + padding
        self._origin, self.rows = origin, []

    def see_through(self, stand_in: StandInFinder) -> None:
        """Have a trampoline for code of an earlier trampoline stand for what that stands for. Call `finish` next."""
        origin, self._origin = self._origin, stand_in(self._origin)[0]
        for index, (offset, original, pushed, call_size) in enumerate(self.rows):
            address, more = stand_in(origin + original)
            self.rows[index] = offset, address - self._origin, pushed + more, call_size

    def finish(self) -> None:
        """End a trampoline. Those of a large program have a few hundred forms, and each form's rules are made once."""
        form = self.encoder.isa.name, self.end - self.start, tuple(self.rows)
        if (series := self._series.get(form)) is None:
            rows = [StandIn(address, original, pushed, (), call) for address, original, pushed, call in self.rows]
            template = FrameTemplate(self.encoder.isa, rows, self.end - self.start, self._load_bias)
            series = self._series[form] = FrameSeries(template, [], [])
        series.starts.append(self.start)
        series.origins.append(self._origin)

    def leave_room(self) -> None:
        """After `finish`: add padding in which a trace can put relays, if the instruction set has short jumps."""
        if self.encoder.short_jump_size:
            padding = self.encoder.filler * (_ROOM // len(self.encoder.filler))
            self._code += padding
            self.end += len(padding)

    def flush(self) -> None:
        """Give the code space all the trampolines and their unwind rules."""
        self.space.add_code(bytes(self._code), ALIGNMENT)
        self.space.add_frames(self._series.values())

    def append_one(self, code: bytes, original: int, pushed: int) -> None:
        """Add one instruction that is no call. It stands for that at `original`, with `pushed` more bytes pushed."""
        self.rows.append((self.end - self.start, original - self._origin, pushed, 0))
        self._code += code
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
            self.rows.append((offset, original - self._origin, pushed + row.pushed, row.call_size))
        self._code += code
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
        offset = address - self.base
        self._code[offset : offset + len(code)] = code


def relay_rules(isa: IsaName, relay: int, origin: int, load_bias: int | None) -> FrameRules:
    """Return the unwind rules of a relay, which stands for the instruction at `origin`."""
    return _jump_template(isa, load_bias).filled(relay, origin)


@functools.lru_cache(maxsize=16)
def _jump_template(isa: IsaName, load_bias: int | None) -> FrameTemplate:
    return FrameTemplate(ISAS[isa], [StandIn(0, 0, 0)], ENCODERS[isa].jump_size, load_bias)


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
