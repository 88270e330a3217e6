"""The rule bad-target: every address that a site can lead to must be safe to jump to."""

from collections.abc import Iterator

from markpatch.analysis.values import Kind, Read
from markpatch.arch import ISAS
from markpatch.arch.neutral import Trait
from markpatch.checks.findings import Finding
from markpatch.checks.sites import SiteInCode
from markpatch.model import Pointer


class _UndecidedError(Exception):
    """A check of a target cannot be made. The message says why."""


def bad_targets(context: SiteInCode) -> Iterator[tuple[str, Finding]]:
    """Yield (state, finding) for each state in which a site would lead to a bad address."""
    if context.is_numbered:
        return
    for state, pointer in context.targets.items():
        try:
            fault = _fault(context, pointer)
        except _UndecidedError as why:
            yield state, context.report.undecided("bad-target", context.name, context.site, str(why))
            continue
        if fault:
            shown = f"{pointer:#x}" if isinstance(pointer, int) else pointer.name
            role = "on" if context.marker.is_flag and state == "call" else state
            message = f"the {role} target of '{context.name}', {shown}, {fault}"
            yield (
                state,
                context.report("bad-target", context.name, context.site, message, context.code(context.dispatches[:1])),
            )


def _fault(context: SiteInCode, pointer: Pointer) -> str | None:
    """Return what is wrong with a target, as the end of a sentence, or None."""
    elf = context.analysis.elf
    if not isinstance(pointer, int) or not elf.is_code(address := elf.code_address(pointer)):
        return "is not in this file's code"
    return (
        _outside(context, address)
        or _wrong_mode(context, pointer)
        or _no_landing_pad(context, address)
        or _mid_instruction(context, address)
    )


def _outside(context: SiteInCode, address: int) -> str | None:
    """Describe the fault if a target is outside the site's function."""
    function, elf = context.graph.function, context.analysis.elf
    if address in function:
        return None
    other = elf.symbols.function_at(address)
    if function.name and (other or elf.has_symbol_table):
        return "is outside the function" + (f", in {other.name}" if other else "")
    # A cold part has no name in a stripped file. A table's call path proves itself by loading the marker's probe.
    if not context.marker.is_in_table:
        raise _UndecidedError("the function's bounds are unknown")
    return None


def _wrong_mode(context: SiteInCode, pointer: int) -> str | None:
    """Describe the fault if the site's jump would enter code of one instruction set in the mode of another."""
    elf, mode = context.analysis.elf, context.site.isa
    architecture = elf.architecture
    if not architecture.mode_mask:
        return None
    mode = architecture.mappings.get(elf.symbols.mapping_at(elf.code_address(pointer)) or "", mode)
    for node in context.dispatches:
        jump, arrives_in = context.graph.instructions[node], {context.site.isa}
        if jump.traits & Trait.CHANGES_MODE and context.over:
            ways = [
                a
                for a in context.graph.effects[node].target
                if isinstance(a.value, Read) and a.value.slot == context.over
            ]
            pointers = {pointer | (way.kind is Kind.CONTENT_WITH_MODE_BIT) for way in ways}
            arrives_in = {architecture.isa_of_pointer(taken).name for taken in pointers}
        if arrives_in - {mode}:
            return f"is {mode.capitalize()} code, but the jump enters it in the other mode"
    return None


def _no_landing_pad(context: SiteInCode, address: int) -> str | None:
    """Describe the fault if a target lacks the landing pad that the file requires."""
    elf, pads = context.analysis.elf, context.analysis.elf.architecture.landing_pads
    if pads is None or not elf.needs_landing_pads or not context.over:
        return None
    for jump in context.code(context.dispatches):
        allowed = pads.for_jumps + (pads.for_calls if jump.traits & Trait.TAKES_CALL_PAD else ())
        if not jump.traits & Trait.UNTRACKED and elf.read_up_to(address, 4) not in allowed:
            return f"has no landing pad, and the file is marked for {pads.name}"
    return None


def _mid_instruction(context: SiteInCode, address: int) -> str | None:
    """Describe the fault if a target is not the start of an instruction."""
    program, isa = context.analysis.program, context.site.isa
    if program.is_data(address):
        return "is data among the code"
    if address % ISAS[isa].alignment:
        return "is inside an instruction"
    holder = context.graph.function if address in context.graph.function else program.function_containing(address, isa)
    ranges = holder.ranges if holder else ()
    spans = [(start, end) for start, end in ranges if start <= address < end]
    if not spans or not program.can_sweep(isa) or program.elf.isa_at(address) != isa:
        return None  # only a table's sites get here; their call paths are followed to the probe
    instructions = program.sweep(isa, *spans[0])
    if address in instructions:
        return None
    last = next(reversed(instructions), address)
    if last < address and instructions[last] is None:
        raise _UndecidedError(f"the instruction at {last:#x} cannot be decoded")
    return "is inside an instruction"
