"""Formats an object file's code and addresses for users, with section offsets and the names of relocation targets."""

import json
from collections.abc import Iterator, Sequence

from markpatch.arch.code import disassemble, lift
from markpatch.arch.decoder import Disassembled
from markpatch.arch.linking import Formula
from markpatch.arch.neutral import number
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import SHF_STRINGS
from markpatch.elf.objects import ObjectFile, ObjectRelocation
from markpatch.elf.symbols import STT_FUNC, STT_NOTYPE, STT_OBJECT, STT_SECTION
from markpatch.model import EditedInstruction, IsaName
from markpatch.regexes import regex

_LARGE_NUMBER = regex(r"\b0x[0-9a-f]{8}\b")
_LAST_NUMBER = regex(r"#?-?\w+$")
_LONGEST_STRING = 40


def with_places(elf: ElfFile, message: str) -> str:
    """Rewrite each made-up address of an object file in a message as `SECTION+OFFSET`, or as an import's name."""
    if not isinstance(elf, ObjectFile):
        return message
    return _LARGE_NUMBER.sub(lambda match: _place(elf, int(match[0], 16)) or match[0], message)


def _place(elf: ObjectFile, address: int) -> str | None:
    index = elf.section_at(address)
    if index is None:
        return elf.import_at(address)
    return f"{elf.sections[index].name}+{elf.public_address(address):#x}"


class StoredCode(NamedTuple):
    """The disassembly of some unrelocated code, which names the targets of its relocations."""

    elf: ObjectFile
    isa: IsaName
    code: bytes
    start: int  # its made-up address
    offset: int  # in its section
    relocations: Sequence[ObjectRelocation]

    @classmethod
    def at(cls, elf: ObjectFile, isa: IsaName, address: int, size: int) -> "StoredCode":
        """Return the disassembly of `size` bytes of the file's own code."""
        relocations = elf.relocations_in(address, address + size)
        return cls(elf, isa, elf.read_stored(address, size), address, elf.public_address(address), relocations)

    def __str__(self) -> str:
        return "; ".join(line.text for line in self.instructions())

    def instructions(self) -> Iterator[EditedInstruction]:
        """Yield each instruction, with its offset in the section, up to the first bytes that are none."""
        for line in disassemble(self.isa, self.code, self.offset):
            address, code = (
                self.start + line.address - self.offset,
                self.code[line.address - self.offset :][: line.size],
            )
            own = [relocation for relocation in self.relocations if 0 <= relocation.address - address < line.size]
            names = [relocation_text(self.elf, relocation, address + line.size) for relocation in own]
            yield EditedInstruction(line.address, code, _with_names(self.isa, line, code, names))


def instruction_text(elf: ObjectFile, isa: IsaName, address: int, size: int) -> str:
    """Disassemble `size` bytes of the file's own code onto one line, naming the targets of its relocations."""
    return str(StoredCode.at(elf, isa, address, size))


def _with_names(isa: IsaName, line: Disassembled, code: bytes, names: list[str]) -> str:
    """Format an instruction with its relocation targets: as the operand of a branch, or else in <> after it."""
    # Until it is relocated, a call may lead to the next instruction, and then does not lift as one.
    is_call = line.mnemonic == "call" and number(line.operands) is not None
    if len(names) == 1 and (is_call or any(isinstance(lifted.target, int) for lifted in lift(isa, code, line.address))):
        return _LAST_NUMBER.sub(lambda _: names[0], str(line))
    return " ".join([str(line), *(f"<{name}>" for name in names)])


def relocation_text(elf: ObjectFile, relocation: ObjectRelocation, instruction_end: int | None) -> str:
    """Describe a relocation's target, such as `puts`, `table+0x8` or a quoted string.

    `instruction_end` is the end of the instruction that holds the relocation, or None if it is in data.
    """
    linking, symbol = elf.architecture.linking, elf.symbol_at(relocation.symbol)
    kind, offset = linking.kinds.get(relocation.type), relocation.addend
    is_relative = kind is None or kind.formula in (Formula.RELATIVE, Formula.BRANCH)
    if kind and is_relative and instruction_end is not None:
        offset += instruction_end - relocation.address if linking.counts_from_end else -kind.bias
    name = symbol.name or elf.sections[elf.section_at(symbol.value) or 0].name
    if kind is None or (is_relative and instruction_end is None):  # the addend may hold another distance too
        return name
    if kind.through_got:
        return f"{name}@GOT"
    if symbol.is_local:
        address = symbol.value + offset
        if (text := _string_at(elf, address)) is not None:
            return text
        if symbol.type in (STT_SECTION, STT_NOTYPE) and (holder := _symbol_holding(elf, symbol.section, address)):
            name, offset = holder
    return f"{name}{offset:+#x}" if offset else name


def _string_at(elf: ObjectFile, address: int) -> str | None:
    """Return the quoted text at an address, if that is in a section of string constants."""
    section = elf.sections[elf.section_at(address) or 0]
    if not section.flags & SHF_STRINGS or section.entry_size != 1:
        return None
    text = elf.read_up_to(address, _LONGEST_STRING + 1).partition(b"\0")[0]
    quoted = json.dumps(text[:_LONGEST_STRING].decode(errors="replace"), ensure_ascii=False)
    return quoted + "..." * (len(text) > _LONGEST_STRING)


def _symbol_holding(elf: ObjectFile, section: int, address: int) -> tuple[str, int] | None:
    """Return the name of the function or variable that holds an address, and the offset in it."""
    for symbol in sorted(elf.symbols.in_section(section), key=lambda symbol: -symbol.value):
        start = elf.code_address(symbol.value) if symbol.type == STT_FUNC else symbol.value
        is_named = symbol.type in (STT_FUNC, STT_OBJECT) or symbol.name.startswith("__mark_")
        if is_named and start <= address < start + max(symbol.size, 1):
            return symbol.name, address - start
    return None
