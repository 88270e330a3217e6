"""Reads the Linux kernel's static keys as markers, from the __jump_table of a module or another object file."""

import bisect
import functools
from collections import defaultdict

from markpatch.arch import ISAS
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile, ObjectRelocation
from markpatch.elf.symbols import STT_OBJECT, STT_SECTION, Symbol
from markpatch.model import Branch, Marker, Site
from markpatch.names import base_symbol
from markpatch.regexes import regex

_SECTION = "__jump_table"
_FLAGS = 3  # the low bits of a key's address
_TRACEPOINT = "__tracepoint_"
_SERIAL_NUMBER = regex(r"^(__UNIQUE_ID_\w*?)_?\d+$")  # which changes from build to build


def read_static_keys(image: Image) -> list[Marker]:
    """Return a marker for each static key, with a site for each of the key's entries in the table."""
    if not isinstance(image, ObjectFile):
        return []
    names, found = _KeyNames(image), defaultdict(list)
    for index, section in enumerate(image.sections):
        if section.name != _SECTION:
            continue
        relocations = image.relocations_of(index)  # of each entry's site, target and key
        if len(relocations) * (8 + image.pointer_size) != 3 * section.size:
            raise image.corrupt(f"the entries of its {_SECTION} do not have three relocations each")
        for site, target, key in zip(relocations[::3], relocations[1::3], relocations[2::3], strict=True):
            addresses = (image.code_address(image.target_of(relocation)) for relocation in (site, target))
            found[names.of(key)].append(_site(image, *addresses))
    return [
        Marker(name, "static-key", tuple(sorted(sites, key=lambda site: site.address))) for name, sites in found.items()
    ]


def _site(elf: ObjectFile, address: int, target: int) -> Site:
    """Build the site for one entry of the table, and read its state from its bytes."""
    isa = ISAS[elf.isa_at(address)]
    forms = isa.key_forms(address, target) if elf.is_code(address) else []
    form = next((form for form in forms if elf.read_instruction(address, len(form.nop)) in form), None)
    function = elf.symbols.function_at(address)
    damage = None
    if form is None:
        damage = f"its bytes ({elf.read_up_to(address, 5).hex(' ')}) are neither a nop nor a jump to its target"
    elif not elf.is_code(target):
        damage = f"its target, {target:#x}, is not code"
    is_off = form is not None and elf.read_instruction(address, len(form.nop)) == form.nop
    return Site(
        address=address,
        isa=isa.name,
        state=None if damage else "off" if is_off else "inline",
        symbol=function.name if function else None,
        switch=Branch(address, form.nop, form.jump, None, target) if form else None,
        call_path=target,
        damage=damage,
        image_address=address,
    )


class _KeyNames:
    """Names static keys after the variables that hold them."""

    def __init__(self, elf: ObjectFile) -> None:
        self._elf = elf

    @functools.cached_property
    def _variables(self) -> list[Symbol]:
        symbols = (
            symbol for symbol in self._elf.symbols.starting_with(b"") if symbol.type == STT_OBJECT and symbol.is_defined
        )
        return sorted(symbols, key=lambda symbol: symbol.value)

    def of(self, key: ObjectRelocation) -> str:
        """Return the name of the variable that a key is or is part of, or else SECTION+OFFSET."""
        symbol, address = self._elf.symbols[key.symbol], self._elf.target_of(key) & ~_FLAGS
        if symbol.type == STT_SECTION:
            position = bisect.bisect(self._variables, address, key=lambda variable: variable.value) - 1
            if position < 0 or address >= self._variables[position].value + self._variables[position].size:
                return f"{self._elf.sections[self._elf.section_at(symbol.value) or 0].name}+{address - symbol.value:#x}"
            symbol = self._variables[position]
        return _SERIAL_NUMBER.sub(r"\1", base_symbol(symbol.name)).removeprefix(_TRACEPOINT)
