"""The interface through which markpatch writes a probe's stub: the code that calls the probe dispatcher.

The dispatcher's own entry, which saves the registers, is in the assembly files of c_src/dispatcher/arch.
"""

import abc
import io
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, Literal

from markpatch import enums
from markpatch.arch.calling_convention import CallingConvention
from markpatch.arch.cfi import FrameSeries, FrameTemplate, StandIn
from markpatch.arch.encoder import Encoder
from markpatch.arch.interface import SavedAt
from markpatch.arch.neutral import Instruction
from markpatch.classes import NamedTuple

NO_REGISTER, STACK_POINTER, FIRST_VECTOR = -0x8000, -0x7FFF, 0x4000

SectionReader = Callable[[str], bytes]  # the contents of a file's section, by name; empty if it has none


class SavedRegister(NamedTuple):
    """The place where the probe dispatcher finds a register's saved value."""

    # an offset among the saved registers, NO_REGISTER, STACK_POINTER, or FIRST_VECTOR plus an offset among the vectors
    offset: int
    size: int  # how many bytes can be read there


class Modifier(NamedTuple):
    """The meaning of a symbol's modifier in an operand, such as @tpoff: what the value counts from."""

    origin: Literal["file", "got", "thread", "block"]  # "block" is the module's own block of thread-local variables
    mask: int | None = None  # of the bits that are kept


class Referent(enums.Enum):
    """Something whose address a stub holds."""

    SITE = enums.auto()
    DESCRIPTOR = enums.auto()  # its struct site
    ENTER = enums.auto()  # the dispatcher's markpatch_enter, or a recording stub
    RESUME = enums.auto()  # where the program continues


Reference = Callable[[int, int], bytes]  # gives the code, for a first address, that refers to a second one


class _Hole(NamedTuple):
    """The instructions of a stub that hold one address."""

    start: int
    end: int
    encode: Reference
    referent: Referent


class StubTemplate:
    """The code and the unwind rules that all the stubs of one kind share. `ProbeStubs.write` puts one together.

    At a stub's first instruction, the operands are as they were at the site. Offsets count from there.
    """

    def __init__(self, encoder: Encoder, load_bias: int | None) -> None:
        self._encoder, self._load_bias = encoder, load_bias
        self._code = b""
        self._holes: list[_Hole] = []
        self._frames: dict[int, FrameTemplate] = {}  # by the offset of their code
        self._frame_start = 0
        self._rows: list[StandIn] = []  # those of the frame that is being written
        self.mode_bit = encoder.isa.mode_bit
        self.switch = 0  # the offset of the instruction that switches the stub, which is written as on
        self.call_path = 0

    @property
    def size(self) -> int:
        """The size of the code so far, which is the offset of the next instruction."""
        return len(self._code)

    def code(self, starts: range, addresses: Mapping[Referent, list[int]]) -> bytes:
        """Return the code of a stub for each of `starts`, given the addresses for each. Raises CannotEncodeError."""
        padded, position = self._code.ljust(starts.step, b"\0"), 0
        columns: list[Iterable[bytes]] = []  # each has one part of every stub
        for hole in self._holes:
            places = range(starts.start + hole.start, starts.stop + hole.start, starts.step)
            columns += [
                itertools.repeat(padded[position : hole.start]),
                map(hole.encode, places, addresses[hole.referent]),
            ]
            position = hole.end
        columns.append(itertools.repeat(padded[position:]))
        code = io.BytesIO()  # `join` would have all the stubs in memory twice.
        code.writelines(map(b"".join, zip(*columns, strict=False)))
        return code.getvalue()

    def frames(self, starts: range, sites: list[int]) -> list[FrameSeries]:
        """Return the unwind rules of the stubs at `starts`, which lead to their sites."""
        frames = self._frames.items()
        return [FrameSeries(frame, [start + offset for start in starts], sites) for offset, frame in frames]

    def put(self, code: bytes | str) -> None:
        """Append some bytes, or the fixed instruction with this text."""
        self._code += self._encoder.fixed(code) if isinstance(code, str) else code

    def refer(self, encode: Reference, referent: Referent) -> None:
        """Append instructions that hold an address. Their size must not depend on it."""
        start = self.size
        self.put(encode(0, 0))
        self._holes.append(_Hole(start, self.size, encode, referent))

    def jump(self, offset: int) -> None:
        """Append a jump to another place in the stub."""
        self.put(self._encoder.jump(self.size, offset))

    def jump_back(self) -> None:
        """Append the jump to where the program continues."""
        self.refer(self._encoder.jump, Referent.RESUME)

    def pushed(self, size: int, *saved: SavedAt, call_size: int = 0, return_address_at: int | None = None) -> None:
        """Record that, from here on, the stack pointer is `size` bytes below the site's, and what is saved there."""
        self._rows.append(StandIn(self.size - self._frame_start, 0, size, saved, call_size, return_address_at))

    def end_frame(self) -> None:
        """Finish an unwind entry. Any code that follows gets one of its own, which starts from no rules."""
        size = self.size - self._frame_start
        self._frames[self._frame_start] = FrameTemplate(self._encoder.isa, self._rows, size, self._load_bias)
        self._frame_start, self._rows = self.size, []


class ProbeStubs(abc.ABC):
    """Writes the stubs of one instruction set."""

    stack_pointer: int  # how far above the saved registers the site's stack pointer was
    switch_width: int  # the size of the instruction that switches a stub
    convention: CallingConvention
    dwarf_registers: ClassVar[dict[int, str]]  # the names that `saved` takes, by DWARF's numbers
    dwarf_preserved: ClassVar[frozenset[int]]  # the general ones that a function restores, and the stack pointer
    modifiers: ClassVar[dict[str, Modifier]]  # by their names in lower case; "" is a bare symbol
    pc_register: str | None = None  # a base that only says that the address is a symbol's
    thread_segment: str | None = None  # the segment register of thread-local variables
    can_record = False  # whether the instruction set has recording stubs
    pops_argument_registers = False  # markpatch_enter takes the integer registers from the start of a call's stack
    link_register: str | None = None  # the register that a call writes, if a call may be displaced along with a site
    relaxed_block_lookups: tuple[bytes, ...] = ()  # what linkers put in place of a call for a module's block

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.isa = encoder.isa

    @abc.abstractmethod
    def saved(self, register: str) -> SavedRegister | None:
        """Return where the dispatcher finds a register, or None if the register is not saved."""

    @abc.abstractmethod
    def register_sizes(self) -> dict[str, int]:
        """Return the size of every register that a user may name. `saved` takes each."""

    def template(self, has_switch: bool, load_bias: int | None) -> StubTemplate:
        """Return the template of the stubs for one image. In a process they have no switch, as they are removed."""
        template = StubTemplate(self.encoder, load_bias)
        self.write(template, has_switch)
        template.end_frame()
        return template

    @abc.abstractmethod
    def write(self, stub: StubTemplate, has_switch: bool) -> None:
        """Append a stub's instructions and unwind rows to an empty template."""

    def recording_template(self, load_bias: int | None) -> StubTemplate:
        """Return the template for the sites that call a recording stub in place of markpatch_enter."""
        return self.template(False, load_bias)

    @abc.abstractmethod
    def thread_offset(self, offset: int, size: int, align: int) -> int:
        """Convert the offset of an executable's thread-local variable in its block to one from the thread pointer.

        `size` and `align` are those of the block.
        """

    def knows_pairs(self, section: SectionReader) -> bool:
        """Return whether a two-word value that starts in a register is sure to continue in the next saved one."""
        return True

    def file_refusal(self, section: SectionReader) -> str | None:
        """Return the reason why the dispatcher cannot run on every processor that a file can, if there is one."""
        return None

    def function_refusal(self, function: Iterable[Instruction]) -> str | None:
        """Return the reason why the dispatcher would harm a function, if there is one.

        The function's instructions are decoded only if they are iterated over.
        """
        return None
