"""The memory model: whether one access is ordered before another on every path between them."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from markpatch.analysis.graph import Graph, Node
from markpatch.arch import ISAS
from markpatch.arch.neutral import Instruction, Trait, Transfer

Accesses = Literal["loads", "stores"]


class Verdict(enum.IntEnum):
    """Whether every path between two accesses orders them. A larger one is worse."""

    ORDERED = 0
    UNSURE = 1  # the only paths with no barrier go through code that was not seen
    UNORDERED = 2


class _Seen(enum.Enum):
    """What a walk back from the second access has passed."""

    NOTHING = enum.auto()
    HALF = enum.auto()  # an isb that needs a dependent branch before it, or an acquire that needs a release
    BARRIER = enum.auto()


@dataclass
class Earlier:
    """What a walk back from an access has found."""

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
    """Judge every path that leads to `second`, back to a first access or an end.

    `depends` says whether a branch depends on what the first access loaded.
    """
    earlier, later = Earlier(), graph.instructions[second]
    start = (
        _Seen.BARRIER
        if accesses == "stores" and later.traits & (Trait.RELEASE | Trait.ORDERS_STORES)
        else _Seen.NOTHING
    )
    queue, visited = [(second, start, False)], set()
    entries = set(graph.entries)
    for node, seen, unsure in queue:
        if node in entries:
            earlier.from_entry = max(earlier.from_entry or Verdict.ORDERED, _verdict(seen is _Seen.BARRIER, unsure))
        for before in graph.predecessors.get(node, ()):
            instruction = graph.instructions[before]
            if is_first(before):
                ordered = seen is _Seen.BARRIER or _needs_nothing(instruction, later, accesses)
                earlier.verdicts[before] = max(earlier.verdicts.get(before, Verdict.ORDERED), _verdict(ordered, unsure))
            elif not is_end(before):
                hidden = graph.facts[before].opaque or bool(instruction.traits & Trait.SYSTEM_CALL)
                step = before, _passing(instruction, seen, accesses, depends(before)), unsure or hidden
                if step not in visited:
                    visited.add(step)
                    queue.append(step)
    return earlier


def _verdict(ordered: bool, unsure: bool) -> Verdict:
    return Verdict.ORDERED if ordered else Verdict.UNSURE if unsure else Verdict.UNORDERED


def _needs_nothing(first: Instruction, second: Instruction, accesses: Accesses) -> bool:
    if accesses == "loads":
        return ISAS[first.isa].keeps_order or bool(first.traits & (Trait.ACQUIRE | Trait.WEAK_ACQUIRE))
    if ISAS[first.isa].keeps_order and not (first.traits | second.traits) & Trait.NON_TEMPORAL:
        return True
    return bool(first.traits & Trait.ORDERS_STORES)


def _passing(instruction: Instruction, seen: _Seen, accesses: Accesses, is_dependent: bool) -> _Seen:
    if seen is _Seen.HALF and accesses == "loads" and is_dependent and instruction.transfer is not Transfer.NEXT:
        return _Seen.BARRIER
    traits = instruction.traits if instruction.condition is None else Trait.NONE
    if seen is _Seen.BARRIER or traits & (Trait.ORDERS_LOADS if accesses == "loads" else Trait.ORDERS_STORES):
        return _Seen.BARRIER
    if accesses == "loads":
        return _Seen.HALF if traits & Trait.SYNCHRONISES else seen
    if seen is _Seen.HALF and traits & Trait.RELEASE:
        return _Seen.BARRIER
    return _Seen.HALF if traits & Trait.ACQUIRE else seen
