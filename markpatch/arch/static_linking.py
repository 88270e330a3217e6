"""What the linker of fixes needs to know of an architecture: its thread-local relocations, and its glue code."""

import abc
from collections.abc import Collection, Mapping

from markpatch import enums
from markpatch.arch.linking import RelocationKind
from markpatch.classes import NamedTuple


class ThreadWord(enums.Enum):
    """What a word of the GOT says of a thread-local variable."""

    MODULE = enums.auto()  # the number of the file that has it
    BLOCK_OFFSET = enums.auto()  # its offset among that file's thread-locals
    THREAD_OFFSET = enums.auto()  # its distance from the thread pointer
    DESCRIPTOR = enums.auto()  # two words: a function that returns that distance, and the function's argument


class ThreadModel(enums.Enum):
    """The ways in which compiled code finds a thread-local variable."""

    GENERAL_DYNAMIC = enums.auto()  # it calls a library's function with a MODULE and a BLOCK_OFFSET
    LOCAL_DYNAMIC = enums.auto()  # it calls that function for the start of its own file's block
    IN_BLOCK = enums.auto()  # and then adds this constant
    DESCRIPTOR = enums.auto()
    INITIAL_EXEC = enums.auto()  # it reads a THREAD_OFFSET
    LOCAL_EXEC = enums.auto()  # that distance is a constant


class ThreadRelocation(NamedTuple):
    """The meaning of a type of relocation whose symbol is thread-local."""

    model: ThreadModel
    kind: RelocationKind


class OperandField(NamedTuple):
    """A relocation of some glue code against the code's one operand."""

    offset: int
    type: int
    addend: int = 0


class Glue(NamedTuple):
    """A few instructions that the linker adds, in the architecture's first instruction set."""

    code: bytes
    fields: tuple[OperandField, ...] = ()
    depths: Mapping[int, int] | None = None  # how many bytes it has pushed, by the offsets at which that changes
    link_register_at: int | None = None  # how far below the caller's stack that is saved, while anything is pushed


class StaticLinking(abc.ABC):
    """The part of linking a fix that differs by architecture."""

    more_kinds: Mapping[int, RelocationKind] = {}  # those that `Linking.kinds` has no use for
    hints: Collection[int] = ()  # the types of relocation that change nothing
    thread_relocations: Mapping[int, ThreadRelocation]
    thread_words: Mapping[ThreadWord, int]  # the dynamic relocation that fills in each
    thread_address_function = "__tls_get_addr"

    slot_jump: Glue  # jumps to the address in a word
    fixed_slot_jump: Glue | None = None  # a quicker one, for a word whose run-time address is known
    jump: Glue  # is direct, so its target needs no landing pad
    far_jump: Glue | None = None  # reaches anywhere, in any mode; None if `jump` does
    mode_switch = b""  # leads from the other instruction set into the first
    call_keeping_arguments: Glue  # calls a constructor, and leaves its three arguments for the next
    leave: Glue  # returns
    # For a program, whose thread-locals are all at fixed distances from the thread pointer. Each of these functions
    # is given two words, of which the second is such a distance.
    thread_address: Glue  # stands in for `thread_address_function`
    thread_descriptor: Glue | None = None

    data_slack: int  # the addresses to leave free for the data of later fixes: a small part of a jump's reach
    landing_pad_flag = ""  # has a compiler write landing pads

    private_convention = ""  # how to declare a static function to which a compiler has given register arguments

    @abc.abstractmethod
    def compiler_flags(self, has_protection: bool, mode_bit: int, header_flags: int) -> list[str]:
        """Return the flags that suit code to a file.

        The file may be marked for landing pads or a shadow stack, is mostly in the instruction set with `mode_bit`,
        and has `header_flags` in its ELF header.
        """

    def branch_mode_bit(self, type: int) -> int:
        """Return the mode bit of the instruction set whose branches have a type of relocation."""
        return 0

    def can_change_mode(self, type: int) -> bool:
        """Return whether a branch with a type of relocation can be made to arrive in either instruction set."""
        return False

    def may_need_pads(self, code: bytes, relocated: Collection[int]) -> bool:
        """Return whether code that was compiled without landing pads may fail where they are checked.

        That is so if it may take its own address without a relocation, or jump in a way that a function's pad rejects.
        `relocated` has the offsets of its relocations.
        """
        return False

    def is_absolute_got_operand(self, type: int, before: bytes) -> bool:
        """Return whether a field holds the address of a GOT's entry, in spite of its type. `before` precedes it."""
        return False
