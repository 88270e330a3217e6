"""A user's raw bytes, which `patch --bytes` writes over code or data. They need no trampoline, and so no plan."""

import re

from markpatch.arch import ISAS
from markpatch.arch.code import lift
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.arch.neutral import Instruction, Trait
from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.headers import Section
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile, ObjectRelocation
from markpatch.elf.symbols import STT_OBJECT, Symbol
from markpatch.model import IsaName
from markpatch.patching.instructions import CannotPatchError, CodeMap, LocatedInstruction
from markpatch.patching.steps import SetBytes, set_code

_LINKER_TABLES = (".got", ".interp", ".eh_frame")  # These have the type of the program's own data.
_OWN_TYPES = (headers.SHT_PROGBITS, headers.SHT_NOBITS, 14, 15, 16)  # The last are the arrays of constructors.
_MOST_SHOWN = 40  # bytes of data


class Overwrite(NamedTuple):
    """The step that writes some bytes, and what other patches of the same code must allow for."""

    step: SetBytes  # in code, it covers whole instructions
    branch_targets: frozenset[int] = frozenset()  # where the new code may go on


def parse_bytes(given: bytes | str, what: str) -> bytes:
    """Return bytes that a user gave, perhaps in hexadecimal. `what` names them if this raises CannotPatchError."""
    try:
        data = bytes.fromhex(re.sub(r"\b0[xX]|\\x|[,:\s]", "", given)) if isinstance(given, str) else given
    except ValueError:
        data = b""
    if not data or not isinstance(data, bytes | bytearray):
        raise CannotPatchError(f"the {what}, {given!r}, are not pairs of hexadecimal digits, such as '31 c0'")
    return bytes(data)


def plan_overwrite(
    code_map: CodeMap, image: Image, subject: str, address: int, data: bytes, isa: IsaName | None = None
) -> Overwrite:
    """Check that some bytes would take effect and break nothing around them. Raises CannotPatchError.

    `image` is what will be changed: the code map's file, or that file as a process has loaded it. Give `isa` only if
    an instruction is sure to start at the address.
    """
    span, elf = range(address, address + len(data)), code_map.elf
    if code_map.program.is_added(address) or (elf.added_header and elf.added_header.segment == elf.segment_at(address)):
        raise CannotPatchError("it is in what markpatch has added")
    _check_section(code_map, span)
    if image is elf:
        _check_stored(code_map, span)
    if image is elf or not _copied_variable(code_map, span):
        _check_unrelocated(code_map, span)
    variable = _variable_at(code_map, address)
    if elf.is_code(address) and variable is None and not code_map.program.is_data(address):
        return _over_code(code_map, subject, span, data, isa)
    if elf.is_code(address) and variable is None and not all(map(code_map.program.is_data, span)):
        raise CannotPatchError("the bytes start in data, and run on into code")
    if variable is not None:
        _check_variable(code_map, image, variable, span)
    old = image.read(address, len(data))
    return Overwrite(SetBytes(subject, address, old, data, _data_text(old), _data_text(data)))


def _data_text(data: bytes) -> str:
    """Describe data for a dry run: as text if it is that, and else as the number that it may be."""
    text = data.rstrip(b"\0")
    if len(text) > 1 and text.isascii() and text.decode().replace("\n", "").isprintable():
        return repr(text[:_MOST_SHOWN].decode()) + "..." * (len(text) > _MOST_SHOWN)
    return str(int.from_bytes(data, "little")) if len(data) in (1, 2, 4, 8) else ""


def _section_at(code_map: CodeMap, address: int) -> Section | None:
    """Return the loaded section that holds an address. A .tbss holds none, though it seems to."""
    for section in code_map.elf.sections:
        is_unplaced = section.type == headers.SHT_NOBITS and section.flags & headers.SHF_TLS
        if section.flags & headers.SHF_ALLOC and not is_unplaced and 0 <= address - section.address < section.size:
            return section
    return None


def _check_section(code_map: CodeMap, span: range) -> None:
    """Raise CannotPatchError unless some bytes are all in one of the program's own sections."""
    elf, section = code_map.elf, _section_at(code_map, span.start)
    segment = elf.segment_at(span.start)
    if segment is None or (section is None and elf.sections):
        raise CannotPatchError("no section of the file holds it")
    tables = _LINKER_TABLES + elf.architecture.linking.unwind_sections
    if section and (section.name.startswith(tables) or section.type not in _OWN_TYPES):
        raise CannotPatchError(f"it is in {section.name}, which is a table of the linker's")
    if span.stop > (section.address + section.size if section else segment.end):
        raise CannotPatchError(f"the bytes run past the end of {section.name if section else 'their segment'}")


def _check_stored(code_map: CodeMap, span: range) -> None:
    """Raise CannotPatchError unless a program starts with what its file has for some bytes."""
    if copied := _copied_variable(code_map, span):
        raise CannotPatchError(f"'{copied}' is copied here from a library as the program starts; patch that library")
    if not code_map.elf.holds(span.start, len(span)):
        raise CannotPatchError("it starts as zero (.bss), so the file has no bytes for it; set it with --insert")


def _copied_variable(code_map: CodeMap, span: range) -> str | None:
    """Return the name of a variable among some bytes that a copy relocation fills."""
    elf = code_map.elf
    for symbol in elf.dynamic_symbols.of_type(STT_OBJECT):
        if symbol.is_defined and symbol.value < span.stop and span.start < symbol.value + symbol.size:
            relocation = elf.relocations.at(symbol.value)
            if relocation and relocation.symbol and relocation.type not in elf.architecture.relocations:
                return symbol.name
    return None


def _check_unrelocated(code_map: CodeMap, span: range) -> None:
    """Raise CannotPatchError if a linker, static or dynamic, writes to any of some bytes."""
    elf = code_map.elf
    first = span.start - elf.pointer_size + 1
    if not isinstance(elf, ObjectFile):
        if any(map(elf.is_relocated, range(first, span.stop))):
            raise CannotPatchError("the dynamic linker writes an address there, over whatever the file has")
        return
    for relocation in elf.relocations_in(first, span.stop):
        kind = elf.architecture.linking.kinds.get(relocation.type)
        if relocation.address + (kind.field.size if kind else 4) > span.start:
            way_out = "use --replace" if elf.is_code(span.start) else "patch the linked file"
            raise CannotPatchError(f"the linker writes an address there, over whatever the file has; {way_out}")


def _variable_at(code_map: CodeMap, address: int) -> Symbol | None:
    """Return the largest variable that holds an address."""
    variables = code_map.elf.symbols.of_type(STT_OBJECT)
    holders = (symbol for symbol in variables if symbol.is_defined and 0 <= address - symbol.value < symbol.size)
    return max(holders, key=lambda symbol: symbol.value + symbol.size, default=None)


def _check_variable(code_map: CodeMap, image: Image, variable: Symbol, span: range) -> None:
    """Raise CannotPatchError unless some bytes stay within a variable, and that is the copy which the program uses."""
    if span.stop > variable.value + variable.size:
        raise CannotPatchError(f"the bytes run past the end of '{variable.name}', which has {variable.size}")
    elf = code_map.elf
    exports = {symbol.position for symbol in elf.dynamic_symbols.of_type(STT_OBJECT) if symbol.value == variable.value}
    for relocation in elf.relocations if exports and image is not elf else ():
        is_its_slot = relocation.symbol in exports and relocation.type == elf.architecture.relocations.got
        if is_its_slot and image.pointer(relocation.address) != variable.value:
            raise CannotPatchError(f"the process uses another module's '{variable.name}', and not this one")


def _over_code(code_map: CodeMap, subject: str, span: range, data: bytes, isa: IsaName | None) -> Overwrite:
    """Plan bytes that go over instructions. They may be part of one, such as its opcode or its constant."""
    elf = code_map.elf
    located = _locate_over(code_map, span.start, isa)
    old = [each for each in located.code if each.end > span.start and each.address < span.stop]
    start, end = old[0].address, old[-1].end
    if end < span.stop:
        raise CannotPatchError(f"the bytes run past the end of the function's code, at {end:#x}")
    if sum(len(each.code) for each in old) != end - start:
        raise CannotPatchError("the bytes start in code, and run on into data")
    for each in old:
        if each.address in code_map.marker_sites:
            raise CannotPatchError(f"{each.address:#x} is a marker's site, which must stay as it is")
        if each.address in code_map.flag_code:
            raise CannotPatchError(f"{each.address:#x} is part of a flag's site, which must stay as it is")
        if why := code_map.pins.reason(each.address, each.end):
            raise CannotPatchError(f"`{each.text}` must stay as it is: {why}")
    start, end = (old[0].block or (start,))[0], (old[-1].block or (start, end))[1]  # IT blocks are decoded whole.
    old = [each for each in located.code if start <= each.address < end]
    stored = elf.read_stored(start, end - start)
    code = stored[: span.start - start] + data + stored[span.stop - start :]
    new = _decoded(old[0].isa, code, start)
    _check_whole(old, new, span)
    _check_ways_in(code_map, located, old, new)
    step = set_code(elf, subject, old[0].isa, start, code, _kept_relocations(code_map, old, new))
    targets = {each.target for each in new if isinstance(each.target, int)}
    return Overwrite(step, frozenset(targets | {end} if new[-1].falls_through else targets))


def _locate_over(code_map: CodeMap, address: int, isa: IsaName | None) -> LocatedInstruction:
    """Find the instruction that the byte at an address is part of. Raises CannotPatchError."""
    program = code_map.program
    function = program.function_containing(address)
    if function and program.can_sweep(function.isa):
        holder = program.listing(function.isa, *function.part_at(address)).instruction_over(address)
        address = holder.address if holder else address
    return code_map.locate(address, isa)


def _decoded(isa: IsaName, code: bytes, address: int) -> list[Instruction]:
    """Decode some code. The last instruction may be completed by nops, and then ends after the code."""
    found: list[Instruction] = []
    padded, offset = code + ISAS[isa].nop * LOOKAHEAD, 0
    while offset < len(code):
        instructions = lift(isa, padded[offset : offset + LOOKAHEAD], address + offset)
        if not instructions:
            raise CannotPatchError(f"the new bytes at {address + offset:#x} are no instruction")
        found += instructions
        offset = found[-1].end - address
    return found


def _check_whole(old: list[Instruction], new: list[Instruction], span: range) -> None:
    """Raise CannotPatchError unless the instruction that a user's last byte is in ends where the old one did."""
    last_old, last_new = (next(each for each in code if each.end >= span.stop) for code in (old, new))
    if last_new.end < last_old.end:
        missing = last_old.end - span.stop
        raise CannotPatchError(f"the bytes end in the middle of `{last_old.text}`; cover its other {missing} with nops")
    if last_new.end > last_old.end or new[-1].end != old[-1].end:
        raise CannotPatchError(f"the bytes end in the middle of an instruction, which would swallow {last_old.end:#x}")


def _check_ways_in(
    code_map: CodeMap, located: LocatedInstruction, old: list[Instruction], new: list[Instruction]
) -> None:
    """Raise CannotPatchError if the new instructions take away a landing pad, or one to which other code branches."""
    starts = {each.address: each for each in new if not each.block or each.block[0] == each.address}
    own = range(old[0].address, old[-1].end)
    for each in old:
        kept = starts.get(each.address)
        is_pad_lost = each.traits & Trait.LANDING_PAD and not (kept and kept.traits & Trait.LANDING_PAD)
        if is_pad_lost and code_map.elf.needs_landing_pads:
            raise CannotPatchError(f"`{each.text}` is a landing pad, which indirect branches need; start after it")
        if kept is None and each.address in code_map.branch_targets_of(located.function):
            jumps = code_map.branch_finder.jumps_to(located.function, each.address)
            if jumps is None or any(jump.address not in own for jump in jumps):
                raise CannotPatchError(f"code branches to {each.address:#x}, which would be inside an instruction")


def _kept_relocations(
    code_map: CodeMap, old: list[Instruction], new: list[Instruction]
) -> tuple[ObjectRelocation, ...]:
    """Return the relocations in the parts of an object's instructions that stay. Raises CannotPatchError."""
    elf = code_map.elf
    relocations = elf.relocations_in(old[0].address, old[-1].end) if isinstance(elf, ObjectFile) else []
    if relocations and [each.address for each in old] != [each.address for each in new]:
        raise CannotPatchError("the linker writes an address into an instruction that would change its size")
    return tuple(relocation._replace(entry=None) for relocation in relocations)
