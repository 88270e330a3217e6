"""The memory model: decides whether one access is ordered before another on every path between them."""

from collections.abc import Callable
from typing import Literal

from markpatch import enums
from markpatch.analysis.graph import Graph, Node
from markpatch.arch import ISAS
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.classes import dataclass, field

Accesses = Literal["loads", "stores"]


class Verdict(enums.IntEnum):
    """Whether every path between two accesses orders them. A larger value is worse."""

    ORDERED = 0
    UNSURE = 1  # the only paths with no barrier go through code that was not seen
    UNORDERED = 2


class _Passed(enums.Enum):
    """How much of a barrier a backward walk from the second access has passed."""

    NOTHING = enums.auto()
    HALF = enums.auto()  # an isb that needs a dependent branch before it, or an acquire that needs a release
    BARRIER = enums.auto()


@dataclass
class Earlier:
    """The result of a backward walk from an access."""

    verdicts: dict[Node, Verdict] = field(default_factory=dict)  # for each first access that can come before
    from_entry: Verdict | None = None  # for the paths with no first access, if there are any


def look_back(
    graph: Graph,
    second: Node,
    accesses: Accesses,
    is_first: Callable[[Node], bool],
    is_end: Callable[[Node], bool] = lambda _: False,
    depends: Callable[[Node], bool] = lambda _: False,
) -> Earlier:
    """Walk back along every path to the access `second`, and judge whether the path orders the two accesses.

    A path stops at a node for which `is_first` or `is_end` holds. `depends` says whether a branch depends on the value
    that the first access loaded.
    """
    earlier, later = Earlier(), graph.instructions[second]
    start = (
        _Passed.BARRIER
        if accesses == "stores" and later.traits & (Trait.RELEASE | Trait.ORDERS_STORES)
        else _Passed.NOTHING
    )
    queue, visited = [(second, start, False)], set()
    entries = set(graph.entries)
    for node, seen, unsure in queue:
        if node in entries:
            earlier.from_entry = max(earlier.from_entry or Verdict.ORDERED, _verdict(seen is _Passed.BARRIER, unsure))
        for before in graph.predecessors.get(node, ()):
            instruction = graph.instructions[before]
            if is_first(before):
                ordered = seen is _Passed.BARRIER or _is_ordered_without_barrier(instruction, later, accesses)
                earlier.verdicts[before] = max(earlier.verdicts.get(before, Verdict.ORDERED), _verdict(ordered, unsure))
            elif not is_end(before):
                hidden = graph.effects[before].opaque or bool(instruction.traits & Trait.SYSTEM_CALL)
                step = before, _after_passing(instruction, seen, accesses, depends(before)), unsure or hidden
                if step not in visited:
                    visited.add(step)
                    queue.append(step)
    return earlier


def _verdict(ordered: bool, unsure: bool) -> Verdict:
    return Verdict.ORDERED if ordered else Verdict.UNSURE if unsure else Verdict.UNORDERED


def _is_ordered_without_barrier(first: Instruction, second: Instruction, accesses: Accesses) -> bool:
    """Return whether the architecture, or the first access itself, orders two accesses."""
    if accesses == "loads":
        return ISAS[first.isa].keeps_order or bool(first.traits & (Trait.ACQUIRE | Trait.WEAK_ACQUIRE))
    if ISAS[first.isa].keeps_order and not (first.traits | second.traits) & Trait.NON_TEMPORAL:
        return True
    return bool(first.traits & Trait.ORDERS_STORES)


def _after_passing(instruction: Instruction, seen: _Passed, accesses: Accesses, is_dependent: bool) -> _Passed:
    """Return how much of a barrier a backward walk has passed once it has stepped over an instruction."""
    if seen is _Passed.HALF and accesses == "loads" and is_dependent and instruction.transfer is not Transfer.NEXT:
        return _Passed.BARRIER
    traits = instruction.traits if instruction.condition is None else Trait.NONE
    if seen is _Passed.BARRIER or traits & (Trait.ORDERS_LOADS if accesses == "loads" else Trait.ORDERS_STORES):
        return _Passed.BARRIER
    if accesses == "loads":
        return _Passed.HALF if traits & Trait.SYNCHRONISES else seen
    if seen is _Passed.HALF and traits & Trait.RELEASE:
        return _Passed.BARRIER
    return _Passed.HALF if traits & Trait.ACQUIRE else seen
