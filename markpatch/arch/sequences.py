"""The interface for the code that markpatch puts around a user's assembly, or in place of one of its statements.

A sequence is a list of lines. Each is a statement, a label that ends in a colon, or a fragment that is ready. In them,
the name POINTER stands for the one address that the sequence is about.
"""

import abc
from collections.abc import Mapping

from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import Instruction
from markpatch.arch.syntax import Fragment, Syntax
from markpatch.classes import NamedTuple

POINTER = ".Lpointer"
GOT = "_GLOBAL_OFFSET_TABLE_"  # Only a sequence for an object file names this.
LINK, RED_ZONE = "link register", "red zone"  # With each flag, they make up the state that `StateUse` is about.

Line = str | Fragment
State = frozenset[str]
NO_STATE: State = frozenset()


class StateUse(NamedTuple):
    """What an instruction does with the state that code changes without naming it: flags, link register, red zone."""

    reads: State = NO_STATE
    sets: State = NO_STATE  # what is sure to lose its value
    may_set: State = NO_STATE  # what else may
    restores: bool = False  # whether what it sets comes from a register or from memory, where it may have been saved
    only_compares: bool = False  # whether setting flags is all that it is for


class LazyBinding(NamedTuple):
    """What a PLT entry knows of a word of the GOT that is filled in at the first call. Addresses count from it."""

    unbound: int  # what the word holds until then
    got: int  # the table whose second and third words are for the dynamic linker
    relocation: int  # the offset of the word's relocation in its table


class Enclosure(NamedTuple):
    """The lines that save some state before a user's code, and those that restore it on every way out."""

    before: list[Line]
    after: list[Line]


class Sequences(abc.ABC):
    """Writes the sequences of one instruction set."""

    jump: str  # the mnemonic of an unconditional direct jump
    flags: State  # the names of all its flags
    slot_types: Mapping[int, int]  # for a relocation's type, the one that leads to the symbol's word in the GOT instead
    has_link_register = False
    red_zone_size = 0
    # For each instruction that signs the return address, the one that checks it and takes the signature off.
    authentication: Mapping[str, str] = {}

    def __init__(self, syntax: Syntax) -> None:
        self.syntax, self.isa = syntax, syntax.isa

    @abc.abstractmethod
    def state_use(self, instruction: Instruction) -> StateUse:
        """Return what an instruction itself does with the flags and the link register. A callee does not count."""

    def reads_red_zone(self, instruction: Instruction, has_leaf_frame: bool) -> bool:
        """Return whether an instruction names memory below the stack pointer.

        `has_leaf_frame` says whether its function has a frame pointer and makes no call.
        """
        return False

    def authenticates(self, instruction: Instruction) -> bool:
        """Return whether an instruction takes the signature off the return address."""
        return False

    @abc.abstractmethod
    def keeping(self, state: State) -> Enclosure:
        """Return code that keeps some state on the stack, which stays aligned as it was. It changes no register."""

    def split_condition(self, statement: str, instruction: Instruction) -> tuple[str, str]:
        """Split a conditional branch into a jump with that condition, without its target, and a plain branch."""
        match = self.syntax.direct_branch(statement)
        if match is None:
            raise CannotEncodeError("its condition cannot be tested apart from it")
        return match["head"], f"{self.jump} {match['target']}"

    @abc.abstractmethod
    def branch_through(self, is_call: bool, is_linked: bool, lazy: LazyBinding | None) -> list[Line]:
        """Return a jump or a call through the word at POINTER. It may change the registers that a PLT entry may."""

    @abc.abstractmethod
    def operand_through(self, statement: str, offset: int, is_linked: bool) -> list[Line]:
        """Rewrite a statement that names a symbol, so that it adds `offset` to the address in the word at POINTER."""

    def relative_operand(self, statement: str) -> list[Line] | None:
        """Rewrite a statement that has an absolute address, so that it finds POINTER wherever the file is loaded.

        Returns None if there is no such form of it.
        """
        return None
