"""The registry of each instruction set's decoder, encoder, stubs and syntax.

This is separate from `markpatch.arch` because importing capstone takes a quarter as long as all of `list` on a large
file.
"""

import importlib
from typing import Any

from markpatch.arch import ARCHITECTURES
from markpatch.arch.call_sites import CallSites
from markpatch.arch.decoder import Decoder, Disassembled
from markpatch.arch.encoder import Encoder
from markpatch.arch.neutral import Instruction
from markpatch.arch.stubs import ProbeStubs
from markpatch.arch.syntax import Syntax
from markpatch.model import IsaName


def _from_folders(module: str, variable: str) -> dict[IsaName, Any]:
    """Collect, by instruction set, the objects that one module of each architecture's folder lists in a variable."""
    folders = dict.fromkeys(type(architecture).__module__ for architecture in ARCHITECTURES)
    lists = (getattr(importlib.import_module(f"{folder}.{module}"), variable) for folder in folders)
    return {item.isa.name: item for items in lists for item in items}


DECODERS: dict[IsaName, Decoder] = _from_folders("decoder", "DECODERS")
ENCODERS: dict[IsaName, Encoder] = _from_folders("encoder", "ENCODERS")
STUBS: dict[IsaName, ProbeStubs] = _from_folders("stubs", "STUBS")
CALL_SITES: dict[IsaName, CallSites] = _from_folders("call_sites", "CALL_SITES")


def syntax_of(isa: IsaName) -> Syntax:
    """Return the assembly syntax of an instruction set. It is imported on demand, since only `patch` needs it."""
    syntax: Syntax = _from_folders("syntax", "SYNTAXES")[isa]
    return syntax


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
