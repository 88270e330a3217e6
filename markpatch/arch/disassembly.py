"""Instructions as text."""

import functools
from typing import Any, NamedTuple

import capstone

from markpatch.arch import ISAS
from markpatch.model import IsaName

# Without V8, capstone does not know the 32-bit `dmb ishld`, `lda` or `stl`.
_MODES = {
    "x86-64": (capstone.CS_ARCH_X86, capstone.CS_MODE_64),
    "i386": (capstone.CS_ARCH_X86, capstone.CS_MODE_32),
    "aarch64": (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
    "arm": (capstone.CS_ARCH_ARM, capstone.CS_MODE_ARM | capstone.CS_MODE_V8),
    "thumb": (capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_V8),
}


class Line(NamedTuple):
    address: int
    size: int
    mnemonic: str
    operands: str

    def __str__(self) -> str:
        return f"{self.mnemonic} {self.operands}".rstrip()


def new_engine(isa: IsaName) -> Any:
    return capstone.Cs(*_MODES[isa])


_engine = functools.cache(new_engine)


def disassemble(isa: IsaName, code: bytes, address: int) -> list[Line]:
    """The instructions up to the first that capstone does not know."""
    engine = new_engine(isa) if isa == "thumb" else _engine(isa)  # an engine remembers an open IT block
    return [Line(*row) for row in engine.disasm_lite(code, address)] if code else []


def disassemble_one(isa: IsaName, code: bytes, address: int) -> Line | None:
    """The first instruction, which must not be a Thumb IT."""
    for row in _engine(isa).disasm_lite(code, address, 1) if code else ():
        return Line(*row)
    return None


def confirm_site(isa: IsaName, code: bytes, address: int, target: int | None) -> Line | None:
    """Decode a site's bytes; None unless they are one branch to `target`, or with no target, idle."""
    lines = disassemble(isa, code, address)
    if len(lines) != 1 or lines[0].size != len(code):
        return None
    line = lines[0]
    if target is None:
        return line if line.mnemonic in ISAS[isa].idle_mnemonics else None
    is_branch = line.mnemonic in ISAS[isa].branch_mnemonics
    return line if is_branch and line.operands.lstrip("#") in (hex(target), str(target)) else None
