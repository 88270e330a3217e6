"""The interface through which markpatch writes the code between a wrapped function's entry and its wrapper.

All of that code runs as a function begins, so the flags and a linker veneer's registers are free.
"""

import abc
from collections.abc import Sequence

from markpatch.arch.cfi import FrameRules, advance, uleb
from markpatch.arch.encoder import Encoder
from markpatch.arch.neutral import Instruction
from markpatch.classes import NamedTuple

MOST_STACK_BYTES = 1 << 15  # of arguments that a thunk can copy

_OFFSET, _RESTORE, _DEF_CFA = 0x80, 0xC0, 0x0C  # DW_CFA_offset, _restore and _def_cfa


class KeptRegister(NamedTuple):
    """A scratch register whose value a caller expects to find again after a call."""

    name: str  # as `ScratchRegisters` has it
    size: int


class Thunk(NamedTuple):
    """A function that calls another with an aligned stack and with its own arguments, and keeps some registers.

    A thunk that changes the calling convention moves arguments between registers and the stack.
    """

    kept: tuple[KeptRegister, ...]
    stack: Sequence[int | str]  # each word of the callee's stack arguments: one of the thunk's own, or a register
    loaded: tuple[tuple[str, int], ...] = ()  # registers for the callee, each with a word of the thunk's stack
    popped: int = 0  # the bytes of arguments that the thunk takes off the stack as it returns


class PrivateConvention(NamedTuple):
    """How a compiler passes arguments to a function of which it knows every caller."""

    compiler: str
    registers: tuple[str, ...]  # for the first words of integer arguments
    splits_arguments: bool  # whether an argument of two words may have one in a register and one on the stack


class ThunkWriter:
    """Collects the instructions of a thunk, and its unwind rules."""

    def __init__(self, encoder: Encoder, start: int) -> None:
        self._encoder, self._isa, self._start = encoder, encoder.isa, start
        self.code, self._rules, self._described = b"", b"", 0

    @property
    def address(self) -> int:
        """The address of the next instruction."""
        return self._start + len(self.code)

    def put(self, code: bytes | str) -> None:
        """Append some bytes, or the fixed instruction with this text."""
        self.code += self._encoder.fixed(code) if isinstance(code, str) else code

    def frame_at(self, register: int, offset: int) -> None:
        """Record that from here on the caller's stack pointer is a register plus an offset."""
        self._add_rule(bytes([_DEF_CFA, register]) + uleb(offset))

    def stored(self, register: int, words: int) -> None:
        """Record that from here on a register is stored this many words below the caller's stack pointer."""
        self._add_rule(bytes([_OFFSET | register, words]))

    def restored(self, register: int) -> None:
        """Record that from here on a register has its caller's value again."""
        self._add_rule(bytes([_RESTORE | register]))

    def _add_rule(self, rule: bytes) -> None:
        self._rules += advance(len(self.code) - self._described) + rule
        self._described = len(self.code)

    @property
    def frame(self) -> FrameRules:
        """The unwind rules of all the code."""
        return FrameRules(self._start, self.address, self._rules, self._isa.architecture.columns.return_address)


class WrapperCode(abc.ABC):
    """Writes the code of one instruction set that leads to a wrapper. Its size never depends on an address."""

    private_conventions: tuple[PrivateConvention, ...] = ()
    relaxed_alignment: int | None = None  # the stack's, if compilers give less to a callee that is known not to need it

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.isa = encoder, encoder.isa
        self.thunk_isa = encoder.isa.architecture.instruction_sets[0]

    def jump_to(self, at: int, pointer: int) -> bytes:
        """Return a jump to a function, which may be in another mode."""
        return self.encoder.jump(at, pointer)

    def unsigning(self, instruction: Instruction) -> bytes | None:
        """If an instruction signs the return address, return the one that takes the signature off."""
        return None

    def popped_by(self, instruction: Instruction) -> int:
        """Return how many bytes of arguments a return takes off the stack."""
        return 0

    @abc.abstractmethod
    def skip_unless_returning_to(self, at: int, pointer: int, size: int) -> bytes:
        """Return code that skips the next `size` bytes, unless the return address is `pointer`."""

    @abc.abstractmethod
    def skip_unless_byte_is(self, at: int, address: int, value: int, size: int) -> bytes:
        """Return code that skips the next `size` bytes, unless the byte at an address has some value."""

    @abc.abstractmethod
    def thunk(self, thunk: Thunk, at: int, callee: int) -> ThunkWriter:
        """Return the code and the unwind rules of a thunk for the address `at`, in `thunk_isa`."""
