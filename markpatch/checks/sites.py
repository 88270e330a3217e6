"""Pairs each site with the control-flow graph of its function, as input for the rules that analyse code."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from markpatch.analysis.dataflow import analyse
from markpatch.analysis.graph import Graph, Node
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.values import Slot
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.checks.findings import Reporter
from markpatch.classes import dataclass
from markpatch.markers.slots import slot_targets
from markpatch.model import Branch, Marker, Pointer, Site, Slots, State
from markpatch.progress import tracked

_NEAR = 48  # instructions


@dataclass
class SiteInCode:
    """A marker's site, with the control-flow graph of its function."""

    analysis: ProgramAnalysis
    report: Reporter
    marker: Marker
    site: Site
    graph: Graph

    @property
    def name(self) -> str:
        """The marker's name."""
        return self.marker.name

    @functools.cached_property
    def over(self) -> Slot | None:
        """The _jump_over slot that the site jumps through, if it has one."""
        switch = self.site.switch
        return self.analysis.slots[switch.jump_over] if isinstance(switch, Slots) else None

    @functools.cached_property
    def targets(self) -> dict[State, Pointer]:
        """The address that the site leads to in each state."""
        if isinstance(self.site.switch, Slots):
            return slot_targets(self.analysis.elf, self.site.switch)
        return {} if self.site.call_path is None else {"call": self.site.call_path}

    @functools.cached_property
    def is_numbered(self) -> bool:
        """Whether the slots hold small numbers for a chain of comparisons, as under clang's -mretpoline."""
        elf, values = self.analysis.elf, self.targets.values()
        small = all(isinstance(value, int) and 0 < value < 0x10000 and not elf.is_code(value) for value in values)
        return self.over is not None and small and bool(self.graph.decisions.get(self.over))

    @functools.cached_property
    def dispatches(self) -> list[Node]:
        """The jumps at which the site's off and on paths part."""
        graph = self.graph
        if isinstance(self.site.switch, Branch):
            return graph.nodes_at.get(self.site.switch.address, [])
        if self.over is None:
            return []
        nodes = (graph.decisions if self.is_numbered else graph.transfers).get(self.over, [])
        return [node for node in nodes if graph.instructions[node].transfer is Transfer.JUMP]

    @functools.cached_property
    def probe_slots(self) -> list[Slot]:
        """The marker's probe pointers that this function loads."""
        slots = (self.analysis.slots[address] for address in self.marker.call_slots)
        return [slot for slot in slots if self.graph.loads.get(slot)]

    def code(self, nodes: Iterable[Node]) -> list[Instruction]:
        """Return the instructions of some nodes."""
        return [self.graph.instructions[node] for node in nodes]


def sites_in_code(analysis: ProgramAnalysis, markers: Iterable[Marker]) -> Iterator[SiteInCode]:
    """Yield each sound site of some markers with its graph. A function is analysed once for all of its sites."""
    program, report = analysis.program, Reporter(analysis.elf)
    by_function: dict[Function, list[tuple[Marker, Site]]] = defaultdict(list)
    for marker in markers:
        for site in marker.sites:
            if marker.layout != "usdt" and not site.damage and program.elf.is_code(site.address):
                function = program.function_containing(site.address, site.isa)
                if function is None or function.isa != site.isa:
                    function = Function(None, site.address, site.isa, ())
                by_function[function].append((marker, site))
    for function, members in tracked(by_function.items(), "reading functions"):
        starts = [site.address for _, site in members]
        graph = analyse(analysis, function, starts)
        found = [SiteInCode(analysis, report, marker, site, graph) for marker, site in members]
        if outlined := {callee for context in found for callee in _outlined(context)}:
            graph = analyse(analysis, function, starts, follow=outlined)
            found = [SiteInCode(analysis, report, marker, site, graph) for marker, site in members]
        yield from found


def _outlined(context: SiteInCode) -> Iterator[int]:
    """Yield the functions into which the compiler may have outlined a table marker's call path."""
    if not context.marker.controls:
        return
    graph = context.graph
    for start in graph.nodes_at.get(context.site.call_path or 0, []):
        near = [start, *itertools.islice(graph.reach(start, lambda node: graph.effects[node].opaque), _NEAR)]
        if not any(access.slot.marker == context.name for node in near for access in graph.effects[node].loads):
            targets = (graph.instructions[node].target for node in near if graph.effects[node].opaque)
            yield from (target for target in targets if isinstance(target, int))
