"""Finds what a name that a fix uses stands for in an object file. fixes/target_names.py does so in a linked file."""

from collections.abc import Mapping

from markpatch.arch import ISAS
from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.objects import ObjectFile
from markpatch.elf.symbols import STT_FUNC, STT_OBJECT, STT_TLS, Symbol
from markpatch.errors import RefusedError
from markpatch.names import printable
from markpatch.patching.instructions import CodeMap
from markpatch.patching.places import definitions, find_place


class OwnPlace(NamedTuple):
    """A place in the file that is patched, to which no global symbol leads."""

    section: int
    offset: int  # with any mode bit
    type: int  # of a symbol for it


def is_in_group(elf: ObjectFile, index: int) -> bool:
    """Return whether a section is in a COMDAT group, so that the linker may keep another file's copy instead."""
    return bool(elf.sections[index].flags & headers.SHF_GROUP)


class ObjectNames:
    """The names of one object file or kernel module, together with those that --define gives."""

    def __init__(self, code_map: CodeMap, defines: Mapping[str, str | int]) -> None:
        assert isinstance(code_map.elf, ObjectFile)
        self._elf, self._code_map, self._defines = code_map.elf, code_map, defines

    def meaning_of(self, name: str) -> OwnPlace | str:
        """Return a global name for the linker, or else a place in the file. Raises RefusedError."""
        elf, place = self._elf, self._defines.get(name, name)
        symbols = elf.symbols.named(place) if isinstance(place, str) else []
        if isinstance(place, str) and any(not symbol.is_local for symbol in symbols):
            return place
        own = [each for each in definitions(elf, place) if not elf.is_from_fix(each)] if isinstance(place, str) else []
        if len(own) == 1:
            if name not in self._defines:
                self._check_convention(own[0])
            return self._own_place(own[0].section, own[0].value, own[0].type)
        if name not in self._defines:
            if own:
                raise RefusedError(f"{elf.path} has {len(own)} statics of that name; choose with --define {name}=PLACE")
            if copies := elf.symbols.starting_with(name.encode(errors="replace") + b"."):
                raise RefusedError(
                    f"{elf.path} has only {printable(copies[0].name)}; say so with --define {name}=PLACE"
                )
            return name
        address = find_place(elf.path, [elf], place, may_be_data=True).address
        if elf.is_code(address) and elf.symbols.mapping_at(address) != "d":
            return self._own_place(elf.section_at(address) or 0, address | ISAS[elf.isa_at(address)].mode_bit, STT_FUNC)
        return self._own_place(elf.section_at(address) or 0, address, STT_OBJECT)

    def _own_place(self, index: int, pointer: int, type: int) -> OwnPlace:
        if not 0 < index < self._elf.section_count or is_in_group(self._elf, index):
            raise RefusedError(f"it is in no section of {self._elf.path} that the linker is sure to keep")
        section = self._elf.sections[index]
        return OwnPlace(index, pointer - section.address, STT_TLS if section.flags & headers.SHF_TLS else type)

    def _check_convention(self, symbol: Symbol) -> None:
        """Raise RefusedError if a static function does not take its arguments where the ABI puts them."""
        # In a kernel module, every function takes them in registers.
        may_be_private = self._elf.architecture.static_linking.private_convention and not self._elf.is_kernel_module
        if symbol.type == STT_FUNC and may_be_private:
            from markpatch.patching.fixes.conventions import why_private

            if why := why_private(self._code_map.analysis, symbol):
                raise RefusedError(why)
