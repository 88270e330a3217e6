"""What patching a probe needs of an instruction set: a site's own code, and where its operands then are.

The other half of each set's stubs is its assembly file in c_src/dispatcher/arch.
"""

import abc
from collections.abc import Callable, Iterable
from typing import ClassVar, Literal, NamedTuple

from markpatch.arch.calling_convention import CallingConvention
from markpatch.arch.cfi import FrameRules, UnwindRuleWriter
from markpatch.arch.encoder import Encoder
from markpatch.arch.neutral import Instruction

NO_REGISTER, STACK_POINTER, FIRST_VECTOR = -0x8000, -0x7FFF, 0x4000

SectionReader = Callable[[str], bytes]  # the contents of a file's section, by name; empty if it has none


class SavedRegister(NamedTuple):
    """Where the agent finds a register."""

    offset: int  # among the saved registers; or one of the constants above; or FIRST_VECTOR and one among the vectors
    size: int  # how many bytes can be read there


class Modifier(NamedTuple):
    """What the linker makes of a symbol in an operand."""

    origin: Literal["file", "got", "thread", "block"]  # the block is the module's own, of thread-local variables
    mask: int | None = None  # of the bits that are kept


class StubPlaces(NamedTuple):
    """The addresses that a stub refers to."""

    site: int
    description: int  # its struct site
    enter: int  # the agent's markpatch_enter
    resume: int
    needs_switch: bool = True  # a process's stubs are taken out, and never switched off


class Stub(NamedTuple):
    """A site's own code. It starts with a nop, at which the operands are as they were at the site."""

    code: bytes
    gate: int  # the address of the instruction that switches it, written as on
    call_path: int
    frames: list[FrameRules]  # for unwinding, which lead to the original site


class StubWriter:
    """A stub's code and its unwinding rules, as they grow."""

    def __init__(self, encoder: Encoder, start: int, site: int, load_bias: int | None) -> None:
        self._encoder, self._start, self._site, self._load_bias = encoder, start, site, load_bias
        self.code = b""
        self.frame = UnwindRuleWriter(encoder.isa, start, load_bias)
        self._earlier_frames: list[FrameRules] = []

    @property
    def at(self) -> int:
        """The address of the next instruction."""
        return self._start + len(self.code)

    @property
    def frames(self) -> list[FrameRules]:
        """The rules of all the code so far."""
        return [*self._earlier_frames, self.frame.up_to(self.at)]

    def start_frame(self) -> None:
        """Give the code from here on an unwind entry of its own, which starts from no rules."""
        self._earlier_frames = self.frames
        self.frame = UnwindRuleWriter(self._encoder.isa, self.at, self._load_bias)

    def pushed(self, size: int, return_address_at: int | None = None) -> None:
        """From here on, the stack pointer is this many bytes below the site's."""
        self.frame.row(self.at, self._site, size, return_address_at)

    def put(self, code: bytes | str) -> None:
        """Add bytes, or a fixed instruction."""
        self.code += self._encoder.fixed(code) if isinstance(code, str) else code

    def jump(self, target: int) -> None:
        """Add a jump."""
        self.put(self._encoder.jump(self.at, target))


class ProbeStubs(abc.ABC):
    """Writes the stubs of one instruction set."""

    stack_pointer: int  # how far above the saved registers the site's stack pointer was
    switch_width: int
    convention: CallingConvention
    modifiers: ClassVar[dict[str, Modifier]]  # by their names in lower case; "" is a bare symbol
    pc_register: str | None = None  # a base that only says that the address is a symbol's
    thread_segment: str | None = None
    link_register: str | None = None  # which a call writes, if a site's neighbour may be one
    relaxed_block_lookups: tuple[bytes, ...] = ()  # what linkers put in place of a call for a module's block

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.isa = encoder.isa

    @abc.abstractmethod
    def saved(self, register: str) -> SavedRegister | None:
        """None for a register that is not saved."""

    @abc.abstractmethod
    def write(self, writer: StubWriter, places: StubPlaces) -> Stub:
        """Its size does not depend on the addresses."""

    @abc.abstractmethod
    def thread_offset(self, offset: int, size: int, align: int) -> int:
        """From an executable's thread-local variable's offset in its block, to that from the thread pointer."""

    def knows_pairs(self, section: SectionReader) -> bool:
        """Whether a value of two words that starts in a register surely goes on where `saved` has the next."""
        return True

    def file_refusal(self, section: SectionReader) -> str | None:
        """Why the agent cannot run wherever a file can, if it cannot."""
        return None

    def function_refusal(self, function: Iterable[Instruction]) -> str | None:
        """Why the agent would harm a function, if it would. Its instructions are decoded only if they are read."""
        return None
