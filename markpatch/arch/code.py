"""The registry of each instruction set's decoder, encoder, stubs and syntax.

An architecture's modules are imported when one of its instruction sets is first looked up.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from markpatch.arch import ISAS
from markpatch.model import IsaName

if TYPE_CHECKING:
    from markpatch.arch.call_sites import CallSites
    from markpatch.arch.decoder import Decoder, Disassembled
    from markpatch.arch.encoder import Encoder
    from markpatch.arch.field_code import FieldCode
    from markpatch.arch.neutral import Instruction
    from markpatch.arch.scratch import ScratchRegisters
    from markpatch.arch.sequences import Sequences
    from markpatch.arch.stubs import ProbeStubs
    from markpatch.arch.syntax import Syntax
    from markpatch.arch.wrapping import WrapperCode

T = TypeVar("T")


class _Registry(dict[IsaName, T]):
    """Holds one object for each instruction set. A module in each architecture's folder lists them in a variable.

    It is a dict that fills itself, since planning looks objects up by the hundred thousand.
    """

    def __init__(self, module: str, variable: str) -> None:
        self._module, self._variable = module, variable

    def __missing__(self, isa: IsaName) -> T:
        folder = type(ISAS[isa].architecture).__module__
        items: list[T] = getattr(importlib.import_module(f"{folder}.{self._module}"), self._variable)
        loaded = {item.isa.name: item for item in items}  # type: ignore[attr-defined]
        self.update(loaded)
        return loaded[isa]

    if not TYPE_CHECKING:  # These load what is missing, as a dict's own would not.
        keys, values, items, get, __contains__ = (
            Mapping.keys,
            Mapping.values,
            Mapping.items,
            Mapping.get,
            Mapping.__contains__,
        )

    def __iter__(self) -> Iterator[IsaName]:
        return iter(ISAS)

    def __len__(self) -> int:
        return len(ISAS)


DECODERS: _Registry[Decoder] = _Registry("decoder", "DECODERS")
ENCODERS: _Registry[Encoder] = _Registry("encoder", "ENCODERS")
STUBS: _Registry[ProbeStubs] = _Registry("stubs", "STUBS")
FIELD_CODE: _Registry[FieldCode] = _Registry("field_code", "FIELD_CODE")  # only where stubs `can_record`
CALL_SITES: _Registry[CallSites] = _Registry("call_sites", "CALL_SITES")
WRAPPER_CODE: _Registry[WrapperCode] = _Registry("wrapping", "WRAPPER_CODE")
SCRATCH: _Registry[ScratchRegisters] = _Registry("scratch", "SCRATCH")
SEQUENCES: _Registry[Sequences] = _Registry("sequences", "SEQUENCES")
_SYNTAXES: _Registry[Syntax] = _Registry("syntax", "SYNTAXES")


def syntax_of(isa: IsaName) -> Syntax:
    """Return the assembly syntax of an instruction set."""
    return _SYNTAXES[isa]


def lift(isa: IsaName, code: bytes, address: int) -> list[Instruction]:
    """Decode the instruction at the start of `code`, with the rest of its IT block if it opens one.

    The list is empty if the instruction is unknown.
    """
    return DECODERS[isa].lift(code, address)


def disassemble(isa: IsaName, code: bytes, address: int) -> list[Disassembled]:
    """Disassemble some code, up to the first instruction that is unknown."""
    return DECODERS[isa].disassemble(code, address)


def confirm_site(isa: IsaName, code: bytes, address: int, target: int | None) -> Disassembled | None:
    """Decode a site's bytes, or return None unless they are one branch to `target`, or with no target one nop."""
    decoder = DECODERS[isa]
    lines = decoder.disassemble(code, address)
    if len(lines) != 1 or lines[0].size != len(code):
        return None
    line = lines[0]
    if target is None:
        return line if line.mnemonic in decoder.isa.idle_mnemonics else None
    is_branch = line.mnemonic in decoder.isa.branch_mnemonics
    return line if is_branch and line.operands.lstrip("#") in (hex(target), str(target)) else None
