"""The rules on the order of a loader's stores: install-unordered, remove-unordered and restore-saved.

To install a probe, a loader must store to _call and then to _jump_over. To remove one, it must do the reverse.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Literal

from markpatch.analysis.evaluation import Access
from markpatch.analysis.graph import Graph, Node
from markpatch.analysis.loaders import find_loaders, slot_names
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.values import Kind, PossibleValue, dependencies
from markpatch.arch import ISAS
from markpatch.checks.findings import Finding, Repair, Reporter
from markpatch.checks.memory_order import Earlier, Verdict, look_back
from markpatch.classes import NamedTuple
from markpatch.markers.convention import is_empty_function
from markpatch.model import Import

Intent = Literal["install", "remove", "inline"]

_ORDER = {"install": ("_call", "_jump_over"), "remove": ("_jump_over", "_call")}
_HARM = {
    "install": "so a hit can go to the old probe and be lost",
    "remove": "so a hit can be lost while the marker still looks on",
}
_SOURCE_FIX = "store through volatile pointers, {} first, then {} with a release store; a barrier cannot mend this"


class _SlotWrite(NamedTuple):
    """A store to one of a marker's two slots, and what it is for."""

    is_switch: bool  # whether it is to _jump_over, as opposed to _call
    intent: Intent | None


def writer_findings(analysis: ProgramAnalysis, innocent: Collection[Function]) -> Iterator[Finding]:
    """Yield the findings for all code that stores to slots. `innocent` functions are known to have no such store."""
    report = Reporter(analysis.elf)
    loaders = find_loaders(analysis, innocent)
    checkers: dict[str, list[_StoreChecker]] = defaultdict(list)
    for graph in loaders.graphs.values():
        for marker, nodes in _stores_by_marker(analysis, graph).items():
            checkers[marker].append(_StoreChecker(graph, report, marker, nodes))
            yield from checkers[marker][-1].findings()
        yield from _undecided_stores(report, graph)
    for marker, group in checkers.items():
        yield from _stores_in_different_functions(report, marker, group)
    for name in sorted(set(slot_names(analysis.elf).values())):
        marker = name.removeprefix("__mark_").removesuffix("_jump_over")
        if not any(store.is_switch for checker in checkers.get(marker, ()) for store in checker.each_store()):
            why = f"the file has the string '{name}', but no store through a pointer looked up by it was found"
            why += "; an unstripped file has the function bounds that this needs" if loaders.outside_functions else ""
            yield report.undecided("the order of a loader's stores", None if "%" in marker else marker, None, why)


def _undecided_stores(report: Reporter, graph: Graph) -> Iterator[Finding]:
    """Yield a note for each thing in a function that could hide a store to a slot."""
    check = "the order of a loader's stores"
    if graph.why_incomplete:
        yield report.undecided(check, None, graph.function.entry, graph.why_incomplete)
    for node, effects in graph.effects.items():
        if effects.is_blind:
            yield report.undecided(check, None, node.address, "a pointer may be to any of many slots")
        for slot in effects.escapes:
            yield report.undecided(check, slot.marker, node.address, "the slot's address is stored out of sight")


def _stores_in_different_functions(report: Reporter, marker: str, checkers: list["_StoreChecker"]) -> Iterator[Finding]:
    """Yield a note if both slots have stores that no single function was seen to make as a pair."""
    paired = {address for checker in checkers for address in checker.paired}
    lone = [(checker, node) for checker in checkers for node in checker.stores if node.address not in paired]
    if len({store.is_switch for checker, node in lone for store in checker.stores[node]}) == 2:
        for checker, node in lone:
            if checker.is_exposed(node):
                why = "the stores to _call and _jump_over are in different functions"
                yield report.undecided("the order of a loader's stores", marker, node.address, why)
                return


def _stores_by_marker(analysis: ProgramAnalysis, graph: Graph) -> dict[str, dict[Node, set[_SlotWrite]]]:
    """Return a function's stores to _jump_over and _call slots, by marker and by node."""
    found: dict[str, dict[Node, set[_SlotWrite]]] = defaultdict(lambda: defaultdict(set))
    for node, effects in graph.effects.items():
        for access in effects.stores:
            if access.slot.role in ("jump_over", "call"):
                found[access.slot.marker][node].add(
                    _SlotWrite(access.slot.role == "jump_over", _intent(analysis, access))
                )
    return found


def _intent(analysis: ProgramAnalysis, access: Access) -> Intent | None:
    """Return what a store is for, if all the values that it may store agree on that."""
    roles = {read.slot.role for read in dependencies(access.value)}
    intents: set[Intent | None]
    if access.slot.role == "jump_over":
        meanings: dict[str, Intent] = {"jump_call": "install", "jump_inline": "inline", "jump_over": "remove"}
        intents = {meanings[role] for role in roles if role in meanings}
        intents |= {
            _target_intent(analysis, access, candidate) for candidate in access.value if candidate.kind is Kind.NUMBER
        }
    else:
        intents = {"remove"} if "call" in roles else set()
        for candidate in access.value:
            if candidate.kind in (Kind.NUMBER, Kind.IMPORT) and isinstance(candidate.value, int | str):
                pointer = Import(candidate.value) if isinstance(candidate.value, str) else candidate.value
                intents.add("remove" if not pointer or is_empty_function(analysis.elf, pointer) else "install")
    return intents.pop() if len(intents) == 1 else None


def _target_intent(analysis: ProgramAnalysis, access: Access, candidate: PossibleValue) -> Intent | None:
    """Return what it means to store a constant address in a _jump_over slot."""
    if access.slot.address is None or not isinstance(candidate.value, int):
        return None
    state = analysis.target_states.get((access.slot.address, analysis.elf.code_address(candidate.value)))
    intents: dict[str | None, Intent] = {"call": "install", "inline": "inline", "off": "remove"}
    return intents.get(state)


def _joint_intent(first: _SlotWrite, second: _SlotWrite) -> Intent | None:
    """Return what a store to each slot, in this order, does together; None if they are not one operation."""
    switch, probe = (first, second) if first.is_switch else (second, first)
    if switch.intent == "remove" and first.is_switch:
        return "remove"  # whatever replaces the probe
    if switch.intent == "inline" or (switch.intent and probe.intent and switch.intent != probe.intent):
        return None
    if switch.intent == "remove" and probe.intent is None:
        return None  # an unknown probe may be the end of an earlier installation
    return switch.intent or probe.intent or ("remove" if first.is_switch else "install")


class _StoreChecker:
    """Checks the order of one function's stores to the slots of one marker."""

    def __init__(self, graph: Graph, report: Reporter, marker: str, stores: dict[Node, set[_SlotWrite]]) -> None:
        self._graph, self._report, self._marker = graph, report, marker
        self.stores = stores
        self.paired: set[int] = set()  # the addresses of the stores that were found to be part of a pair

    def each_store(self) -> Iterator[_SlotWrite]:
        """Yield every store, whatever node makes it."""
        return (store for stores in self.stores.values() for store in stores)

    def is_exposed(self, node: Node) -> bool:
        """Return whether a store can be reached from the function's entry with no barrier, on a weakly ordered CPU."""
        instruction = self._graph.instructions[node]
        return not ISAS[instruction.isa].keeps_order and bool(
            look_back(self._graph, node, "stores", lambda _: False).from_entry
        )

    def findings(self) -> Iterator[Finding]:
        """Yield the findings for every store."""
        for node, stores in sorted(self.stores.items()):
            yield from self._restore_saved(node)
            if len({store.is_switch for store in stores}) == 2:
                yield self._both_at_once(node)
                continue
            for store in stores:
                for first, verdict in self._earlier(node, store).verdicts.items():
                    yield from self._judge_pair(first, node, store, verdict)

    def _earlier(self, node: Node, store: _SlotWrite) -> Earlier:
        """Find the stores to the other slot that come just before a store. Those for other sites are passed over."""

        def is_first(other: Node) -> bool:
            return any(earlier.is_switch != store.is_switch for earlier in self.stores.get(other, ()))

        def is_end(other: Node) -> bool:
            return any(earlier.intent != store.intent for earlier in self.stores.get(other, ()))

        return look_back(self._graph, node, "stores", is_first, is_end)

    def _judge_pair(self, first: Node, second: Node, store: _SlotWrite, verdict: Verdict) -> Iterator[Finding]:
        """Report two stores of one operation that are swapped, or that have no barrier between them."""
        if len({earlier.is_switch for earlier in self.stores[first]}) == 2:
            return
        for earlier in self.stores[first]:
            if (intent := _joint_intent(earlier, store)) is None:
                continue
            self.paired |= {first.address, second.address}
            right_way = store.is_switch == (intent == "install")
            guessed = not earlier.intent and not store.intent
            if (guessed or not right_way) and self._ends_an_operation(first, earlier):
                continue
            one, two = _ORDER[intent]
            what = f"the {two} store of '{self._marker}'"
            code = [self._graph.instructions[node] for node in (first, second)]
            if not right_way:
                message = f"the stores are swapped: {what} comes before the {one} store, {_HARM[intent]}"
                yield self._report(
                    f"{intent}-unordered", self._marker, first.address, message, code, fix=_SOURCE_FIX.format(one, two)
                )
            elif verdict is Verdict.UNSURE:
                why = "a call lies between the stores, and whether it has a barrier is unknown"
                yield self._report.undecided(f"{intent}-unordered", self._marker, second.address, why)
            elif verdict is Verdict.UNORDERED:
                message = f"another CPU can see {what} before the {one} store, {_HARM[intent]}"
                repair = Repair("stores", first.address, second.address, code[1].isa, after_first=False)
                yield self._report(f"{intent}-unordered", self._marker, second.address, message, code, repair=repair)

    def _ends_an_operation(self, node: Node, store: _SlotWrite) -> bool:
        """Return whether a store completes an earlier pair, so that the next store begins a new operation."""
        earlier = self._earlier(node, store)
        partners = [
            other for first in earlier.verdicts for other in self.stores[first] if other.is_switch != store.is_switch
        ]
        in_order = all(
            _joint_intent(other, store) == ("install" if store.is_switch else "remove") for other in partners
        )
        return bool(partners) and in_order and earlier.from_entry is None

    def _both_at_once(self, node: Node) -> Finding:
        """Report one instruction that stores to both slots."""
        instruction, effects = self._graph.instructions[node], self._graph.effects[node]
        self.paired.add(node.address)
        pointer_size = ISAS[instruction.isa].pointer_size
        if sum(store.size for store in instruction.stores) <= pointer_size:
            why = "one instruction stores to either slot, depending on its pointer"
            return self._report.undecided("the order of a loader's stores", self._marker, node.address, why)
        intent = next((store.intent for store in self.stores[node] if store.is_switch), None)
        if intent is None:
            sources = {read.slot.role for access in effects.stores for read in dependencies(access.value)}
            intent = "remove" if "jump_over" in sources and "jump_call" not in sources else "install"
        intent = "remove" if intent == "remove" else "install"
        one, two = _ORDER[intent]
        message = (
            f"the stores to _call and _jump_over of '{self._marker}' are merged into one instruction, "
            f"whose halves another CPU can see in either order, {_HARM[intent]}"
        )
        roles = [f"_{access.slot.role}" for access in effects.stores]
        repair = None
        if len(instruction.stores) == 2 and sorted(roles) == sorted((one, two)):  # a pair of registers
            repair = Repair("stores", node.address, node.address, instruction.isa, False, roles.index(one))
        fix = None if repair else _SOURCE_FIX.format(one, two)
        return self._report(
            f"{intent}-unordered", self._marker, node.address, message, [instruction], fix=fix, repair=repair
        )

    def _restore_saved(self, node: Node) -> Iterator[Finding]:
        """Report a store that puts back a _jump_over value that the loader had saved."""
        for access in self._graph.effects[node].stores:
            saved = [read for read in dependencies(access.value) if read.slot[:2] == access.slot[:2]]
            if access.slot[:2] == (self._marker, "jump_over") and saved:
                message = f"the loader puts back the _jump_over of '{self._marker}' that it saved at {saved[0].at:#x}"
                yield self._report(
                    "restore-saved", self._marker, node.address, message, [self._graph.instructions[node]]
                )
