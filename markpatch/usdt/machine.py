"""What patching a probe needs to know of an instruction set."""

import abc
from typing import NamedTuple

from markpatch.model import IsaName
from markpatch.rewrite.cfi import Interruption

NO_REGISTER, STACK_POINTER, FIRST_VECTOR = -0x8000, -0x7FFF, 0x4000


class Saved(NamedTuple):
    """Where markpatch_enter saves a register, or one of the constants above."""

    offset: int
    size: int


class Stub(NamedTuple):
    """A site's own code. It starts with the nop that the note moves to."""

    code: bytes
    gate: int  # the address of the instruction that switches it, written as on
    call_path: int
    frame: Interruption  # unwinding rules that lead to the original site


class ProbeMachine(abc.ABC):
    isa: IsaName
    triple: str
    compiler_flags: tuple[str, ...]
    stack_pointer: int  # how far above the saved registers the site's stack pointer was
    gate_width: int

    @abc.abstractmethod
    def saved(self, register: str) -> Saved | None:
        """None for a register that is not saved."""

    @abc.abstractmethod
    def stub(self, at: int, site: int, description: int, enter: int, resume: int, is_pic: bool) -> Stub:
        """Its size does not depend on the addresses. `is_pic` says that the file is position-independent."""

    @abc.abstractmethod
    def thread_offset(self, offset: int, size: int, align: int) -> int:
        """From an executable's thread-local variable's offset in its block, to that from the thread pointer."""
