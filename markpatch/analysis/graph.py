"""A function's control-flow graph, one node for each instruction."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from markpatch.analysis.evaluation import Effects
from markpatch.analysis.program import Function
from markpatch.analysis.values import JumpTable, Slot, contents
from markpatch.arch.neutral import Instruction
from markpatch.classes import NamedTuple


class Edge(NamedTuple):
    """A step from one instruction to another, by their addresses."""

    source: int
    target: int


NO_EDGE = Edge(0, 0)


class Node(NamedTuple):
    """An instruction in a context.

    Code that runs straight into an indirect jump gets a node for each way in, so that markers
    which share one jump do not seem to reach each other's paths.
    """

    address: int
    frame: int  # 0, or which followed call it is in
    via: Edge = NO_EDGE  # the edge that led into such code


class Graph:
    """The control-flow graph of one function, with the effects of each instruction. `dataflow.analyse` builds it."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.entries: list[Node] = []
        self.instructions: dict[Node, Instruction] = {}
        self.effects: dict[Node, Effects] = {}
        self.successors: dict[Node, set[Node]] = defaultdict(set)
        self.undecoded: set[int] = set()  # reached, but unknown to the disassembler
        self.unresolved: set[Node] = set()  # indirect jumps whose targets are unknown
        self.tables: set[JumpTable] = set()
        self.gave_up = False

    @functools.cached_property
    def predecessors(self) -> dict[Node, list[Node]]:
        """The nodes from which control can come to each node."""
        found: dict[Node, list[Node]] = defaultdict(list)
        for node, successors in self.successors.items():
            for successor in successors:
                found[successor].append(node)
        return found

    @functools.cached_property
    def nodes_at(self) -> dict[int, list[Node]]:
        """The nodes of the instruction at each address."""
        found: dict[int, list[Node]] = defaultdict(list)
        for node in sorted(self.instructions):
            found[node.address].append(node)
        return found

    @functools.cached_property
    def loads(self) -> dict[Slot, list[Node]]:
        """The instructions that load each slot."""
        return self._by_slot(lambda effects: (access.slot for access in effects.loads))

    @functools.cached_property
    def formed(self) -> dict[Slot, list[Node]]:
        """The instructions that put each slot's address in a register."""
        return self._by_slot(lambda effects: effects.forms)

    @functools.cached_property
    def transfers(self) -> dict[Slot, list[Node]]:
        """The jumps and calls that take their target from each slot."""
        return self._by_slot(lambda effects: (read.slot for read in contents(effects.target)))

    @functools.cached_property
    def decisions(self) -> dict[Slot, list[Node]]:
        """The instructions whose condition or target depends on each slot in any way."""
        return self._by_slot(lambda effects: (read.slot for read in effects.decided_by))

    def _by_slot(self, slots_of: Callable[[Effects], Iterable[Slot]]) -> dict[Slot, list[Node]]:
        found: dict[Slot, list[Node]] = defaultdict(list)
        for node in sorted(self.effects):
            for slot in set(slots_of(self.effects[node])):
                found[slot].append(node)
        return found

    def reach(self, start: Node, stop: Callable[[Node], bool], backward: bool = False) -> Iterator[Node]:
        """Yield the nodes that can be reached from `start`, nearest first.

        The walk ends at nodes for which `stop` holds.
        """
        edges = self.predecessors if backward else self.successors
        seen: set[Node] = set()
        queue = [start]
        for node in queue:
            for neighbour in sorted(edges.get(node, ())):
                if neighbour not in seen and neighbour in self.instructions:
                    seen.add(neighbour)
                    yield neighbour
                    if not stop(neighbour):
                        queue.append(neighbour)

    @property
    def why_incomplete(self) -> str | None:
        """The reason why the graph may lack some of the function's code, or None if it is complete."""
        if self.undecoded:
            return f"the instruction at {min(self.undecoded):#x} cannot be decoded"
        return "the function is too large to analyse" if self.gave_up else None
