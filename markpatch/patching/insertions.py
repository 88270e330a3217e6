"""What the planner is asked for: a payload (what to put there) and a patch point (where to put it).

A new kind of patch is a new subclass of `Payload`. The planner and the trampolines need no change for it.
"""

import abc
from collections.abc import Hashable

from markpatch import enums
from markpatch.analysis.outlines import Outline
from markpatch.classes import NamedTuple, dataclass
from markpatch.model import IsaName
from markpatch.patching.relocations import Code


class Timing(enums.Enum):
    """When a payload runs, relative to an instruction."""

    BEFORE = enums.auto()  # jumps to the instruction can be made to skip the payload
    JUST_BEFORE = enums.auto()  # after the payloads that come BEFORE, and on every way to the instruction
    INSTEAD = enums.auto()  # the payload replaces the instruction
    IF_TAKEN = enums.auto()  # the instruction is a conditional jump, and the payload runs on the way to its target
    AFTER = enums.auto()  # once the instruction has fallen through


class Leeway(enums.Enum):
    """Which other instruction may carry a payload in running code. In a file, the point's own always does."""

    NONE = enums.auto()
    USDT_NOP = enums.auto()  # a neighbour of the nop, which other tracers may be using
    SYSTEM_CALL = enums.auto()  # the instruction before the system call, which cannot be displaced itself
    FUNCTION_START = enums.auto()  # any of the function's first few instructions


class PatchPoint(NamedTuple):
    """Where a payload is to run."""

    address: int
    timing: Timing = Timing.BEFORE
    isa: IsaName | None = None  # given only if an instruction is sure to start at the address
    leeway: Leeway = Leeway.NONE
    skipped_by: tuple[int, ...] = ()  # jumps to the address that must not run the payload


@dataclass(slots=True)
class CodeContext:
    """What a payload has to know in order to write its code into a trampoline."""

    isa: IsaName
    address: int  # where the code goes


class Payload:
    """What to run at a patch point. The attributes tell the planner what the code needs of its surroundings.

    Plans tell payloads apart by identity, so each insertion needs an object of its own.
    """

    reads_stack = False  # the stack pointer must be as it was in the function
    reads_link = False  # the link register must be as it was in the function
    may_call = False  # it may make calls, which overwrite the link register
    fits_in_it_block = True  # it may be put at an instruction that has its condition from an IT block
    branch_targets: frozenset[int] = frozenset()  # addresses in the program to which it branches
    leaves = False  # its code starts with a jump that does not come back, so its site may not become a call
    moves_call = False  # a call among the bytes of its jump is to be made from the trampoline, and to return there
    destination: int | None = None  # where that jump leads; a site that starts with the payload jumps straight there

    def code(self, context: CodeContext) -> Code:
        """Return the code that goes into the trampoline. Raises CannotEncodeError.

        A payload that has a body outside the trampoline needs none, since `apply_plan` writes the jump to that.
        """
        return Code(b"")

    def in_place(self) -> Code | None:
        """Return code of just the size of the instruction that it replaces, or None if it needs a trampoline."""
        return None


class Turn(enums.IntEnum):
    """When a group gets its sites. Each turn has only the bytes that the earlier ones have left."""

    SINGLE_POINTS = 0
    FUNCTIONS = 1
    OPTIONAL_FUNCTIONS = 2


class Group(NamedTuple):
    """Identifies insertions that are accepted or refused together, such as all the points of one probe."""

    name: Hashable
    is_function: bool = False  # they are one function's entry and exits, which compete for the same few bytes
    is_optional: bool = False  # a function that only gets the bytes which the other functions have left

    @property
    def turn(self) -> Turn:
        """When it gets its sites."""
        if not self.is_function:
            return Turn.SINGLE_POINTS
        return Turn.OPTIONAL_FUNCTIONS if self.is_optional else Turn.FUNCTIONS


@dataclass(slots=True, eq=False)
class Insertion:
    """One payload at one patch point. Those at the same instruction and timing run by rank, and then as given."""

    point: PatchPoint
    payload: Payload
    group: Group
    subject: str  # what the user is shown for the edits that it causes
    rank: int = 0


class PlacedPayload(Payload, abc.ABC):
    """A payload that has a body and knows its own place. It needs no `Insertion` as long as its site is a plain one."""

    address: int
    rank: int  # It decides the order at one instruction, so it must agree with the timing.

    @property
    @abc.abstractmethod
    def subject(self) -> str:
        """What the user is shown for the edits that it causes."""

    @abc.abstractmethod
    def insertion(self) -> Insertion:
        """Return all that the planner has to know in order to search for its site."""


@dataclass(slots=True)
class OutlinedPayloads:
    """Some payloads that each run before an instruction in a run of one outline. They get those runs all or none."""

    outline: Outline
    payloads: list[PlacedPayload]
    turn: Turn  # the earliest of their groups'. Those that come with the single points are at the nops of USDT probes.
