"""Reads the structures and constants of C headers, by compiling them and reading the compiler's DWARF."""

import ast
import math
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from elftools.dwarf.compileunit import CompileUnit
from elftools.dwarf.die import DIE
from elftools.elf.elffile import ELFFile

_INCLUDE = Path(__file__).resolve().parent.parent / "c_src/include"
_NUMBER_MACRO = re.compile(r"^#define (\w+) +(?!\(\(void)(?:[-\d(']|U?INT\d)", re.MULTILINE)
_TEXT_MACRO = re.compile(r'^#define (\w+) +("[^"]*")\s*(?:/\*.*)?$', re.MULTILINE)
_MACRO_PREFIX = "macro_"
_TRANSPARENT_TAGS = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type", "DW_TAG_atomic_type")
_FLOAT_ENCODING, _SIGNED_ENCODINGS = 4, (5, 6)  # DW_ATE_float; DW_ATE_signed and DW_ATE_signed_char


@dataclass(frozen=True)
class Scalar:
    """An integer, a pointer or a floating-point number."""

    ctypes_name: str
    size: int


@dataclass(frozen=True)
class Array:
    """An array. One of several dimensions is flattened."""

    item: "Scalar | Struct"
    length: int

    @property
    def size(self) -> int:
        return self.item.size * self.length


@dataclass(frozen=True)
class Member:
    """A field of a structure."""

    name: str
    offset: int
    type: "Scalar | Array | Struct"


@dataclass(frozen=True)
class Struct:
    """A structure as one ABI lays it out. An unnamed one is named after the field that holds it."""

    name: str
    size: int
    members: tuple[Member, ...]


@dataclass(frozen=True)
class Declarations:
    """What some headers declare for one ABI, by name."""

    pointer_size: int
    structs: dict[str, Struct]
    constants: dict[str, int | bytes]


BYTE = Scalar("c_uint8", 1)


def read_declarations(compiler: str, headers: Sequence[Path]) -> Declarations:
    """Return what the headers themselves declare, leaving out the files that they include."""
    text = "".join(header.read_text() for header in headers)
    source = "".join(f'#include "{header}"\n' for header in headers)
    for name in dict.fromkeys(_NUMBER_MACRO.findall(text)):  # as enumerators, macros get their values into DWARF
        source += f"#ifdef {name}\nenum {{ {_MACRO_PREFIX}{name} = {name} }};\n#endif\n"
    constants: dict[str, int | bytes] = {
        name: ast.literal_eval(f"b{value}") for name, value in _TEXT_MACRO.findall(text)
    }
    structs = {}
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "headers.o")
        flags = ["-gdwarf-4", "-fno-eliminate-unused-debug-types", "-ffreestanding", "-c"]
        subprocess.run([compiler, *flags, f"-I{_INCLUDE}", "-xc", "-", "-o", output], input=source.encode(), check=True)
        with output.open("rb") as file:
            unit = next(ELFFile(file).get_dwarf_info().iter_CUs())
            for entry in _declared_in(unit, {"<stdin>", *(header.name for header in headers)}):
                if entry.tag == "DW_TAG_enumeration_type":
                    for enumerator in entry.iter_children():
                        constants[_name(enumerator).removeprefix(_MACRO_PREFIX)] = _number(enumerator, "const_value")
                elif entry.tag == "DW_TAG_structure_type" and _name(entry):
                    structs[_name(entry)] = _read_struct(entry, _name(entry))
            return Declarations(unit["address_size"], structs, constants)


def _declared_in(unit: CompileUnit, file_names: set[str]) -> Iterator[DIE]:
    program = unit.dwarfinfo.line_program_for_CU(unit)
    assert program is not None
    files = [file.name.decode() for file in program["file_entry"]]
    for entry in unit.get_top_DIE().iter_children():
        if "DW_AT_decl_file" in entry.attributes and files[_number(entry, "decl_file") - 1] in file_names:
            yield entry


def _read_struct(entry: DIE, name: str) -> Struct:
    members = []
    for member in entry.iter_children():
        if "DW_AT_bit_size" in member.attributes:
            raise ValueError(f"struct {name} has a bit field, which Python cannot share")
        offset = _number(member, "data_member_location")
        member_name = _name(member) or f"unnamed_{offset}"
        members.append(Member(member_name, offset, _read_type(member, f"{name}_{member_name}")))
    return Struct(name, _number(entry, "byte_size"), tuple(members))


def _read_type(owner: DIE, name_if_unnamed: str) -> Scalar | Array | Struct:
    """Return the type of a member or of an array's items. A union is read as its bytes."""
    entry = owner.get_DIE_from_attribute("DW_AT_type")
    if entry.tag in _TRANSPARENT_TAGS:
        return _read_type(entry, name_if_unnamed)
    if entry.tag == "DW_TAG_structure_type":
        return _read_struct(entry, _name(entry) or name_if_unnamed)
    if entry.tag == "DW_TAG_array_type":
        item = _read_type(entry, name_if_unnamed)
        length = math.prod(_number(bound, "upper_bound", -1) + 1 for bound in entry.iter_children())
        return Array(item.item, length * item.length) if isinstance(item, Array) else Array(item, length)
    size, encoding = _number(entry, "byte_size"), _number(entry, "encoding")
    if entry.tag == "DW_TAG_union_type" or size > 8:
        return Array(BYTE, size)
    if encoding == _FLOAT_ENCODING:
        return Scalar("c_double" if size == 8 else "c_float", size)
    is_signed = encoding in _SIGNED_ENCODINGS and _name(entry) != "char"  # the sign of a plain char depends on the ABI
    return Scalar(f"c_{'' if is_signed else 'u'}int{8 * size}", size)


def _name(entry: DIE) -> str:
    attribute = entry.attributes.get("DW_AT_name")
    return attribute.value.decode() if attribute else ""


def _number(entry: DIE, name: str, default: int = 0) -> int:
    attribute = entry.attributes.get(f"DW_AT_{name}")
    return int(attribute.value) if attribute else default
