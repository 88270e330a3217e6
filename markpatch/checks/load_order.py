"""The rule reader-unordered: a site must load _jump_over, then _call, and only then run the probe's loads."""

from collections.abc import Iterator

from markpatch.analysis.graph import Node
from markpatch.analysis.values import Read, contents
from markpatch.arch import ISAS
from markpatch.checks.findings import Finding, Repair
from markpatch.checks.memory_order import Verdict, look_back
from markpatch.checks.sites import SiteInCode

_STALE_DATA = "The probe can run before the data that its loader prepared is visible to it"


def reader_unordered(context: SiteInCode) -> Iterator[Finding]:
    """Report the unordered loads of all of a marker's sites in one function."""
    if not context.site.switch or ISAS[context.site.isa].keeps_order:
        return
    graph = context.graph
    for slot in context.probe_slots:
        calls = graph.transfers.get(slot, [])
        called = {read.at for call in calls for read in contents(graph.effects[call].target) if read.slot == slot}
        certain = {load for load in graph.loads[slot] if any(access.is_certain for access in graph.effects[load].loads)}
        loads = [load for load in graph.loads[slot] if load.address in called or load in certain]
        findings = [(load, finding) for load in loads for finding in _after_the_switch(context, load)]
        findings += [pair for call in calls for pair in _before_the_probe(context, call, set(loads))]
        for load, finding in findings:
            # Beside a load that surely is the marker's, one that only may be is most often on no real path.
            if finding.severity == "error" and certain and load not in certain:
                why = "a load may be of _call, on a path that may not exist"
                yield context.report.undecided("reader-unordered", context.name, load.address, why)
            else:
                yield finding


def _is_switch(context: SiteInCode, node: Node) -> bool:
    """Return whether a node is where a site of the marker learns that it is on."""
    if context.over is None:
        return context.analysis.switch_owners.get(node.address) == context.name
    return any(
        (load.slot.marker, load.slot.role) == (context.name, "jump_over") for load in context.graph.effects[node].loads
    )


def _reads(context: SiteInCode, reads: frozenset[Read], role: str) -> bool:
    """Return whether any of some loads is of the marker's slot with this role."""
    return any((read.slot.marker, read.slot.role) == (context.name, role) for read in reads)


def _after_the_switch(context: SiteInCode, load: Node) -> Iterator[Finding]:
    """Report a load of _call that is not ordered after the load of _jump_over."""
    graph = context.graph
    if any(_reads(context, access.after, "jump_over") for access in graph.effects[load].loads):
        return  # an address dependency
    earlier = look_back(
        graph,
        load,
        "loads",
        lambda node: _is_switch(context, node),
        depends=lambda node: _reads(context, graph.effects[node].decided_by, "jump_over"),
    )
    for first, verdict in earlier.verdicts.items():
        if verdict is Verdict.UNSURE:
            yield context.report.undecided(
                "reader-unordered", context.name, load.address, "a call lies between the two loads"
            )
        elif verdict is Verdict.UNORDERED:
            message = (
                f"the load of _call of '{context.name}' is not ordered after that of _jump_over, so a hit can be lost"
            )
            repair = Repair("loads", first.address, load.address, context.site.isa, after_first=False)
            yield context.report(
                "reader-unordered", context.name, load.address, message, context.code([first, load]), repair=repair
            )


def _before_the_probe(context: SiteInCode, call: Node, loads: set[Node]) -> Iterator[tuple[Node, Finding]]:
    """Yield (load, finding) for each load of _call that is not ordered before a call of the probe."""
    graph = context.graph
    earlier = look_back(
        graph,
        call,
        "loads",
        lambda node: node in loads or _is_switch(context, node),
        depends=lambda node: _reads(context, graph.effects[node].decided_by, "call"),
    )
    sources = {read.at for read in contents(graph.effects[call].target)}
    for first, verdict in earlier.verdicts.items():
        code = context.code([first, call])
        if first not in loads and verdict is Verdict.UNSURE and loads & earlier.verdicts.keys():
            continue  # a path through a call that never returns
        if first not in loads or _is_switch(context, first):
            message = (
                f"the _call slot of '{context.name}' is loaded before _jump_over, or with it, so a hit can be lost"
            )
            fix = "declare both slots volatile, and load _call on the call path; a barrier cannot mend this"
            load = min((load for load in loads if load.address in sources), default=first)
            yield load, context.report("reader-unordered", context.name, call.address, message, code, fix=fix)
        elif verdict is Verdict.UNSURE:
            why = "a call lies between the load and the probe"
            yield first, context.report.undecided("reader-unordered", context.name, first.address, why)
        elif verdict is Verdict.UNORDERED:
            message = (
                f"the load of _call of '{context.name}' is not ordered before the probe's loads, which can be stale"
            )
            repair = Repair("loads", first.address, call.address, context.site.isa, after_first=True)
            finding = context.report(
                "reader-unordered", context.name, first.address, message, code, consequence=_STALE_DATA, repair=repair
            )
            yield first, finding
