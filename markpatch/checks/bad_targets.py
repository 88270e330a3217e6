"""bad-target"""

from collections.abc import Iterator

from markpatch.analysis.values import Kind, Read
from markpatch.arch import ISAS
from markpatch.arch.neutral import Trait
from markpatch.checks.findings import Finding
from markpatch.checks.sites import SiteInCode
from markpatch.model import Pointer


class _UndecidedError(Exception):
    pass


def bad_targets(it: SiteInCode) -> Iterator[tuple[str, Finding]]:
    """Each finding with the state that its target belongs to."""
    for state, pointer in () if it.is_numbered else it.targets.items():
        try:
            fault = _fault(it, pointer)
        except _UndecidedError as why:
            yield state, it.report.undecided("bad-target", it.name, it.site, str(why))
            continue
        if fault:
            shown = f"{pointer:#x}" if isinstance(pointer, int) else pointer.name
            message = f"the {state} target of '{it.name}', {shown}, {fault}"
            yield state, it.report("bad-target", it.name, it.site, message, it.code(it.dispatches[:1]))


def _fault(it: SiteInCode, pointer: Pointer) -> str | None:
    elf = it.analysis.elf
    if not isinstance(pointer, int) or not elf.is_code(address := elf.code_address(pointer)):
        return "is not in this file's code"
    return (
        _outside(it, address)
        or _wrong_mode(it, pointer)
        or _no_landing_pad(it, address)
        or _mid_instruction(it, address)
    )


def _outside(it: SiteInCode, address: int) -> str | None:
    routine, elf = it.graph.routine, it.analysis.elf
    if address in routine:
        return None
    other = elf.symbols.function_at(address)
    if routine.name and (other or elf.has_symbol_table):
        return "is outside the function" + (f", in {other.name}" if other else "")
    # A cold part has no name in a stripped file. A table's call path proves itself by loading the marker's probe.
    if not it.marker.controls:
        raise _UndecidedError("the function's bounds are unknown")
    return None


def _wrong_mode(it: SiteInCode, pointer: int) -> str | None:
    elf, mode = it.analysis.elf, it.site.isa
    architecture = elf.architecture
    if not architecture.mode_mask:
        return None
    mode = architecture.mappings.get(elf.symbols.mapping_at(elf.code_address(pointer)) or "", mode)
    for node in it.dispatches:
        jump, arrives_in = it.graph.instructions[node], {it.site.isa}
        if jump.traits & Trait.CHANGES_MODE and it.over:
            ways = [a for a in it.graph.facts[node].target if isinstance(a.value, Read) and a.value.slot == it.over]
            pointers = {pointer | (way.kind is Kind.CONTENT_WITH_MODE_BIT) for way in ways}
            arrives_in = {architecture.isa_of_pointer(taken).name for taken in pointers}
        if arrives_in - {mode}:
            return f"is {mode.capitalize()} code, but the jump enters it in the other mode"
    return None


def _no_landing_pad(it: SiteInCode, address: int) -> str | None:
    elf, pads = it.analysis.elf, it.analysis.elf.architecture.landing_pads
    if pads is None or not elf.needs_landing_pads or not it.over:
        return None
    for jump in it.code(it.dispatches):
        allowed = pads.for_jumps + (pads.for_calls if jump.traits & Trait.TAKES_CALL_PAD else ())
        if not jump.traits & Trait.UNTRACKED and elf.read_up_to(address, 4) not in allowed:
            return f"has no landing pad, and the file is marked for {pads.name}"
    return None


def _mid_instruction(it: SiteInCode, address: int) -> str | None:
    program, isa = it.analysis.program, it.site.isa
    if program.is_data(address):
        return "is data among the code"
    if address % ISAS[isa].alignment:
        return "is inside an instruction"
    holder = it.graph.routine if address in it.graph.routine else program.function_containing(address, isa)
    spans = [span for span in (holder.ranges if holder else ()) if span[0] <= address < span[1]]
    if not spans or not program.can_sweep(isa) or program.elf.isa_at(address) != isa:
        return None  # only a table's sites get here; their call paths are followed to the probe
    instructions = program.sweep(isa, *spans[0])
    if address in instructions:
        return None
    last = next(reversed(instructions), address)
    if last < address and instructions[last] is None:
        raise _UndecidedError(f"the instruction at {last:#x} cannot be decoded")
    return "is inside an instruction"
