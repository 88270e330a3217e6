"""The interface through which markpatch writes a probe's stub: the code that calls the probe dispatcher.

The dispatcher's own entry, which saves the registers, is in the assembly files of c_src/dispatcher/arch.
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
    """The place where the probe dispatcher finds a register's saved value."""

    # an offset among the saved registers, NO_REGISTER, STACK_POINTER, or FIRST_VECTOR plus an offset among the vectors
    offset: int
    size: int  # how many bytes can be read there


class Modifier(NamedTuple):
    """The meaning of a symbol's modifier in an operand, such as @tpoff: what the value counts from."""

    origin: Literal["file", "got", "thread", "block"]  # "block" is the module's own block of thread-local variables
    mask: int | None = None  # of the bits that are kept


class StubAddresses(NamedTuple):
    """The addresses that a stub refers to."""

    site: int
    description: int  # the address of its struct site
    enter: int  # the dispatcher's markpatch_enter
    resume: int  # where the program continues
    needs_switch: bool = True  # False in a process, whose stubs are removed and never switched off


class Stub(NamedTuple):
    """The added code of one probe site. At its first instruction, the operands are as they were at the site."""

    code: bytes
    switch: int  # the address of the instruction that switches the stub, which is written as on
    call_path: int
    frames: list[FrameRules]  # unwind rules, which lead to the original site


class StubWriter:
    """Collects a stub's code and its unwind rules."""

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
        """The unwind rules of all the code so far."""
        return [*self._earlier_frames, self.frame.up_to(self.at)]

    def start_frame(self) -> None:
        """Give the code from here on an unwind entry of its own, which starts from no rules."""
        self._earlier_frames = self.frames
        self.frame = UnwindRuleWriter(self._encoder.isa, self.at, self._load_bias)

    def pushed(self, size: int, return_address_at: int | None = None) -> None:
        """Record that, from here on, the stack pointer is `size` bytes below the site's."""
        self.frame.row(self.at, self._site, size, return_address_at)

    def put(self, code: bytes | str) -> None:
        """Append some bytes, or the fixed instruction with this text."""
        self.code += self._encoder.fixed(code) if isinstance(code, str) else code

    def jump(self, target: int) -> None:
        """Append a jump to an address."""
        self.put(self._encoder.jump(self.at, target))


class ProbeStubs(abc.ABC):
    """Writes the stubs of one instruction set."""

    stack_pointer: int  # how far above the saved registers the site's stack pointer was
    switch_width: int  # the size of the instruction that switches a stub
    convention: CallingConvention
    modifiers: ClassVar[dict[str, Modifier]]  # by their names in lower case; "" is a bare symbol
    pc_register: str | None = None  # a base that only says that the address is a symbol's
    thread_segment: str | None = None  # the segment register of thread-local variables
    link_register: str | None = None  # the register that a call writes, if a call may be displaced along with a site
    relaxed_block_lookups: tuple[bytes, ...] = ()  # what linkers put in place of a call for a module's block

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.isa = encoder.isa

    @abc.abstractmethod
    def saved(self, register: str) -> SavedRegister | None:
        """Return where the dispatcher finds a register, or None if the register is not saved."""

    @abc.abstractmethod
    def write(self, writer: StubWriter, places: StubAddresses) -> Stub:
        """Write the stub for one site. Its size does not depend on the addresses."""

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
