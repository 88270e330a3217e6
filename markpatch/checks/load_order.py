"""reader-unordered"""

from collections.abc import Iterator

from markpatch.analysis.graph import Node
from markpatch.analysis.values import Read, contents
from markpatch.arch import ISAS
from markpatch.checks.findings import Finding, Repair
from markpatch.checks.memory_order import Verdict, look_back
from markpatch.checks.sites import SiteInCode

_STALE_DATA = "The probe can run before the data that its loader prepared is visible to it"


def reader_unordered(it: SiteInCode) -> Iterator[Finding]:
    """Judges all of the marker's sites in this function at once."""
    if not it.site.switch or ISAS[it.site.isa].keeps_order:
        return
    graph = it.graph
    for slot in it.probe_slots:
        calls = graph.transfers.get(slot, [])
        called = {read.at for call in calls for read in contents(graph.facts[call].target) if read.slot == slot}
        certain = {load for load in graph.loads[slot] if any(access.is_certain for access in graph.facts[load].loads)}
        loads = [load for load in graph.loads[slot] if load.address in called or load in certain]
        findings = [(load, finding) for load in loads for finding in _after_the_switch(it, load)]
        findings += [pair for call in calls for pair in _before_the_probe(it, call, set(loads))]
        for load, finding in findings:
            # Beside a load that surely is the marker's, one that only may be is most often on no real path.
            if finding.severity == "error" and certain and load not in certain:
                why = "a load may be of _call, on a path that may not exist"
                yield it.report.undecided("reader-unordered", it.name, load.address, why)
            else:
                yield finding


def _is_switch(it: SiteInCode, node: Node) -> bool:
    """Whether this is where a site of the marker learns that it is on."""
    if it.over is None:
        return it.analysis.switch_owners.get(node.address) == it.name
    return any((load.slot.marker, load.slot.role) == (it.name, "jump_over") for load in it.graph.facts[node].loads)


def _reads(it: SiteInCode, reads: frozenset[Read], role: str) -> bool:
    return any((read.slot.marker, read.slot.role) == (it.name, role) for read in reads)


def _after_the_switch(it: SiteInCode, load: Node) -> Iterator[Finding]:
    graph = it.graph
    if any(_reads(it, access.after, "jump_over") for access in graph.facts[load].loads):
        return  # an address dependency
    earlier = look_back(
        graph,
        load,
        "loads",
        lambda node: _is_switch(it, node),
        depends=lambda node: _reads(it, graph.facts[node].decided_by, "jump_over"),
    )
    for first, verdict in earlier.verdicts.items():
        if verdict is Verdict.UNSURE:
            yield it.report.undecided("reader-unordered", it.name, load.address, "a call lies between the two loads")
        elif verdict is Verdict.UNORDERED:
            message = f"the load of _call of '{it.name}' is not ordered after that of _jump_over, so a hit can be lost"
            repair = Repair("loads", first.address, load.address, it.site.isa, after_first=False)
            yield it.report("reader-unordered", it.name, load.address, message, it.code([first, load]), repair=repair)


def _before_the_probe(it: SiteInCode, call: Node, loads: set[Node]) -> Iterator[tuple[Node, Finding]]:
    """Each finding with the load that it is about."""
    graph = it.graph
    earlier = look_back(
        graph,
        call,
        "loads",
        lambda node: node in loads or _is_switch(it, node),
        depends=lambda node: _reads(it, graph.facts[node].decided_by, "call"),
    )
    sources = {read.at for read in contents(graph.facts[call].target)}
    for first, verdict in earlier.verdicts.items():
        code = it.code([first, call])
        if first not in loads and verdict is Verdict.UNSURE and loads & earlier.verdicts.keys():
            continue  # a path through a call that never returns
        if first not in loads or _is_switch(it, first):
            message = f"the _call slot of '{it.name}' is loaded before _jump_over, or with it, so a hit can be lost"
            fix = "declare both slots volatile, and load _call on the call path; a barrier cannot mend this"
            load = min((load for load in loads if load.address in sources), default=first)
            yield load, it.report("reader-unordered", it.name, call.address, message, code, fix=fix)
        elif verdict is Verdict.UNSURE:
            why = "a call lies between the load and the probe"
            yield first, it.report.undecided("reader-unordered", it.name, first.address, why)
        elif verdict is Verdict.UNORDERED:
            message = f"the load of _call of '{it.name}' is not ordered before the probe's loads, which can be stale"
            repair = Repair("loads", first.address, call.address, it.site.isa, after_first=True)
            finding = it.report(
                "reader-unordered", it.name, first.address, message, code, consequence=_STALE_DATA, repair=repair
            )
            yield first, finding
