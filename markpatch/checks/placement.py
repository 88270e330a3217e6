"""The rules on where a marker's slots, label and jump are, which are decided by analysing the code."""

from collections.abc import Iterator

from markpatch.analysis.graph import Node
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.neutral import Trait, Transfer
from markpatch.checks.findings import Finding, Reporter
from markpatch.checks.sites import SiteInCode
from markpatch.model import Marker, Slots

_LONGEST_WALK = 2000


def slot_memory(analysis: ProgramAnalysis, marker: Marker) -> Iterator[Finding]:
    """Report a marker's slots that are misaligned (slot-misaligned) or not writable (slot-readonly)."""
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


def dispatch_folded(context: SiteInCode) -> Iterator[Finding]:
    """Report a site if no jump in its function goes through its _jump_over slot."""
    if context.over is None or context.dispatches:
        return
    graph = context.graph
    near = _walk(context, stop_at_calls=True)
    if context.marker.is_flag and any(context.analysis.program.is_added(node.address) for node in near):
        return  # A patch has moved the jump, as that of a wrapped function's entry. None may remove it.
    unknown_jumps = [node for node in [*near[-1:], *graph.decisions.get(context.over, [])] if node in graph.unresolved]
    has_unknown_jump = unknown_jumps and not _is_tail_call_of_probe(context, unknown_jumps[0])
    if graph.why_incomplete or not graph.function.ranges or has_unknown_jump:
        if unknown_jumps:
            why = f"the target of the jump at {unknown_jumps[0].address:#x} is unknown"
        else:
            why = graph.why_incomplete or "the function's bounds are unknown"
        yield context.report.undecided("dispatch-folded", context.name, context.site, why)
        return
    loads = graph.loads.get(context.over, [])
    how = "is loaded, but no jump takes its target from it" if loads else "is never read by its function"
    message = f"the _jump_over slot of '{context.name}' {how}"
    yield context.report("dispatch-folded", context.name, context.site, message, context.code(loads or near[:3]))


def _is_tail_call_of_probe(context: SiteInCode, node: Node) -> bool:
    """Return whether an unresolved jump depends on a slot other than _jump_over, as a tail call of the probe does."""
    return any(read.slot.role != "jump_over" for read in context.graph.effects[node].decided_by)


def call_folded(context: SiteInCode) -> Iterator[Finding]:
    """Report a site whose call path never loads the marker's probe pointer."""
    if not context.dispatches or "call" not in context.targets or not context.marker.call_slots or context.probe_slots:
        return
    graph = context.graph
    # Our header takes its marker's address. A coroutine or a sanitizer may then load through it out of our sight.
    if any(context.analysis.slots[control] in graph.formed for control in context.marker.controls):
        return
    if graph.why_incomplete:
        yield context.report.undecided("dispatch-folded", context.name, context.site, graph.why_incomplete)
    elif context.marker.controls:
        yield context.report(
            "bad-target", context.name, context.site, f"the call path of '{context.name}' does not lead to its probe"
        )
    else:
        message = f"the _call slot of '{context.name}' is never read, so no probe that is put there runs"
        yield context.report(
            "dispatch-folded", context.name, context.site, message, context.code(context.dispatches[:1])
        )


def dispatch_hoisted(context: SiteInCode) -> Iterator[Finding]:
    """Report a site whose jump can run again without loading its slot again."""
    if context.over is None:
        return
    loads = set(context.graph.loads.get(context.over, ()))
    for jump in context.dispatches:
        if jump not in loads and jump in context.graph.reach(jump, loads.__contains__, backward=True):
            message = f"the loop that jumps through the _jump_over slot of '{context.name}' does not load it again"
            yield context.report(
                "dispatch-hoisted", context.name, context.site, message, context.code([*sorted(loads), jump])
            )
            return


def label_adrift(context: SiteInCode, described: bool) -> Iterator[Finding]:
    """Report a label that is not directly at its marker's jump.

    `described` says that the marker table has a marker of the same name, whose sites have labels of their own.
    """
    if context.site.switch is None and described:
        yield context.report(
            "label-adrift", context.name, context.site, f"a label of '{context.name}' is at none of its sites"
        )
    if context.over is None or not context.dispatches or context.site.address not in context.analysis.labels:
        return
    path = _walk(context, stop_at_calls=False)
    if not path:
        yield context.report.undecided(
            "label-adrift", context.name, context.site, context.graph.why_incomplete or "the label is not at code"
        )
    elif path[-1] not in context.dispatches:
        if context.graph.undecoded and context.graph.instructions[path[-1]].end in context.graph.undecoded:
            yield context.report.undecided(
                "label-adrift", context.name, context.site, context.graph.why_incomplete or ""
            )
        else:
            message = f"the label of '{context.name}' does not lead straight to its jump"
            yield context.report(
                "label-adrift", context.name, context.site, message, context.code([path[-1], context.dispatches[0]])
            )
    elif work := _side_effects(context, path[:-1]):
        message = f"other work lies between the label of '{context.name}' and its jump"
        yield context.report("label-adrift", context.name, context.site, message, context.code([*work[:6], path[-1]]))
    elif sums := [node for node in path[:-1] if context.graph.effects[node].computes]:
        message = f"arithmetic on registers lies between the label of '{context.name}' and its jump"
        consequence = "A debugger or uprobe at the label may see a value before it is updated"
        code = context.code([*sums[:6], path[-1]])
        yield context.report(
            "label-adrift", context.name, context.site, message, code, severity="note", consequence=consequence
        )


def _walk(context: SiteInCode, stop_at_calls: bool) -> list[Node]:
    """Return the path from a site's address, as far as there is only one way to go, or up to the marker's jump."""
    graph = context.graph
    path = graph.nodes_at.get(context.site.address, [])[:1]
    while path and path[-1] not in context.dispatches and len(path) < _LONGEST_WALK:
        instruction, successors = graph.instructions[path[-1]], graph.successors[path[-1]]
        indirect = instruction.transfer is Transfer.JUMP and not isinstance(instruction.target, int)
        if len(successors) != 1 or indirect or (stop_at_calls and graph.effects[path[-1]].opaque):
            break
        (following,) = successors
        if following not in graph.instructions:
            break
        path.append(following)
    return path


def _side_effects(context: SiteInCode, path: list[Node]) -> list[Node]:
    """Return the nodes of a path that the program can observe: calls, stores, and updates of stack variables."""
    work, read, computed = [], set(), False
    for node in path:
        effects = context.graph.effects[node]
        read.update(effects.stack_reads)
        computed |= effects.computes
        is_system_call = context.graph.instructions[node].traits & Trait.SYSTEM_CALL
        if (
            effects.opaque
            or effects.writes_memory
            or is_system_call
            or (computed and read.intersection(effects.stack_writes))
        ):
            work.append(node)
    return work
