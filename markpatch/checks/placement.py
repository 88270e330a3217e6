"""The placement rules that are decided from the code."""

from collections.abc import Iterator

from markpatch.analysis.graph import Node
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.neutral import Trait, Transfer
from markpatch.checks.findings import Finding, Reporter
from markpatch.checks.sites import SiteInCode
from markpatch.model import Marker, Slots

_LONGEST_WALK = 2000


def slot_memory(analysis: ProgramAnalysis, marker: Marker) -> Iterator[Finding]:
    """slot-misaligned and slot-readonly"""
    report, pointer_size = Reporter(analysis.elf), analysis.elf.pointer_size
    places = dict.fromkeys(marker.call_slots, marker.sites[0])
    for site in marker.sites:
        if isinstance(switch := site.switch, Slots):
            places |= dict.fromkeys(switch.by_role().values(), site)
    for address, site in places.items():
        role = analysis.slots[address].role
        what = f"the _{role} slot of '{marker.name}', at {address:#x},"
        if address % pointer_size:
            yield report("slot-misaligned", marker.name, site, f"{what} is not aligned to {pointer_size} bytes")
        if role in ("jump_over", "call") and analysis.is_read_only(address):
            yield report("slot-readonly", marker.name, site, f"{what} is read-only at run time")


def dispatch_folded(it: SiteInCode) -> Iterator[Finding]:
    """A finding if no jump of the function goes through the site's slot."""
    if it.over is None or it.dispatches:
        return
    graph = it.graph
    near = _walk(it, stop_at_calls=True)
    mysteries = [node for node in [*near[-1:], *graph.decisions.get(it.over, [])] if node in graph.unresolved]
    if graph.doubt or not graph.routine.ranges or (mysteries and not _is_tail_call_of_probe(it, mysteries[0])):
        why = graph.doubt or "the function's bounds are unknown"
        why = f"the target of the jump at {mysteries[0].address:#x} is unknown" if mysteries else why
        yield it.report.undecided("dispatch-folded", it.name, it.site, why)
        return
    loads = graph.loads.get(it.over, [])
    how = "is loaded, but no jump takes its target from it" if loads else "is never read by its function"
    yield it.report(
        "dispatch-folded", it.name, it.site, f"the _jump_over slot of '{it.name}' {how}", it.code(loads or near[:3])
    )


def _is_tail_call_of_probe(it: SiteInCode, node: Node) -> bool:
    return any(read.slot.role != "jump_over" for read in it.graph.facts[node].decided_by)


def call_folded(it: SiteInCode) -> Iterator[Finding]:
    """dispatch-folded, for the other slot that a loader writes."""
    if not it.dispatches or "call" not in it.targets or not it.marker.call_slots or it.probe_slots:
        return
    graph = it.graph
    # Our header takes its marker's address. A coroutine or a sanitizer may then load through it out of our sight.
    if any(it.analysis.slots[control] in graph.formed for control in it.marker.controls):
        return
    if graph.doubt:
        yield it.report.undecided("dispatch-folded", it.name, it.site, graph.doubt)
    elif it.marker.controls:
        yield it.report("bad-target", it.name, it.site, f"the call path of '{it.name}' does not lead to its probe")
    else:
        message = f"the _call slot of '{it.name}' is never read, so no probe that is put there runs"
        yield it.report("dispatch-folded", it.name, it.site, message, it.code(it.dispatches[:1]))


def dispatch_hoisted(it: SiteInCode) -> Iterator[Finding]:
    """A finding if the site's jump can run again without loading its slot again."""
    if it.over is None:
        return
    loads = set(it.graph.loads.get(it.over, ()))
    for jump in it.dispatches:
        if jump not in loads and jump in it.graph.reach(jump, loads.__contains__, backward=True):
            message = f"the loop that jumps through the _jump_over slot of '{it.name}' does not load it again"
            yield it.report("dispatch-hoisted", it.name, it.site, message, it.code([*sorted(loads), jump]))
            return


def label_adrift(it: SiteInCode, described: bool) -> Iterator[Finding]:
    """`described` says that the label's name is that of a marker with a table, whose sites have their own."""
    if it.site.switch is None and described:
        yield it.report("label-adrift", it.name, it.site, f"a label of '{it.name}' is at none of its sites")
    if it.over is None or not it.dispatches or it.site.address not in it.analysis.labels:
        return
    path = _walk(it, stop_at_calls=False)
    if not path:
        yield it.report.undecided("label-adrift", it.name, it.site, it.graph.doubt or "the label is not at code")
    elif path[-1] not in it.dispatches:
        if it.graph.undecoded and it.graph.instructions[path[-1]].end in it.graph.undecoded:
            yield it.report.undecided("label-adrift", it.name, it.site, it.graph.doubt or "")
        else:
            message = f"the label of '{it.name}' does not lead straight to its jump"
            yield it.report("label-adrift", it.name, it.site, message, it.code([path[-1], it.dispatches[0]]))
    elif work := _work(it, path[:-1]):
        message = f"other work lies between the label of '{it.name}' and its jump"
        yield it.report("label-adrift", it.name, it.site, message, it.code([*work[:6], path[-1]]))
    elif sums := [node for node in path[:-1] if it.graph.facts[node].computes]:
        message = f"arithmetic on registers lies between the label of '{it.name}' and its jump"
        consequence = "A debugger or uprobe at the label may see a value before it is updated"
        code = it.code([*sums[:6], path[-1]])
        yield it.report("label-adrift", it.name, it.site, message, code, severity="note", consequence=consequence)


def _walk(it: SiteInCode, stop_at_calls: bool) -> list[Node]:
    """From the site's address, as far as there is only one way to go, or to a dispatch."""
    graph = it.graph
    path = graph.nodes_at.get(it.site.address, [])[:1]
    while path and path[-1] not in it.dispatches and len(path) < _LONGEST_WALK:
        instruction, successors = graph.instructions[path[-1]], graph.successors[path[-1]]
        indirect = instruction.transfer is Transfer.JUMP and not isinstance(instruction.target, int)
        if len(successors) != 1 or indirect or (stop_at_calls and graph.facts[path[-1]].opaque):
            break
        (following,) = successors
        if following not in graph.instructions:
            break
        path.append(following)
    return path


def _work(it: SiteInCode, path: list[Node]) -> list[Node]:
    """What the rest of the program can observe: calls, stores, and updates of variables on the stack."""
    work, read, computed = [], set(), False
    for node in path:
        facts = it.graph.facts[node]
        read.update(facts.stack_reads)
        computed |= facts.computes
        is_system_call = it.graph.instructions[node].traits & Trait.SYSTEM_CALL
        if (
            facts.opaque
            or facts.writes_memory
            or is_system_call
            or (computed and read.intersection(facts.stack_writes))
        ):
            work.append(node)
    return work
