"""Assembling with keystone, trusting nothing that capstone does not read back the same.

keystone reports no error when it wraps a far target or mis-encodes a Thumb `beq.w` or an
AArch64 `adr`. So whatever holds an address is encoded by each set's Mover instead.
"""

import functools
from typing import Any

from markpatch.arch.disassembly import disassemble
from markpatch.errors import MarkpatchError
from markpatch.model import IsaName


class CannotEncodeError(Exception):
    """An instruction cannot be written, or moved, with its meaning kept. The message says why."""


@functools.cache
def _engine(isa: IsaName) -> Any:
    try:
        import keystone
    except ImportError as error:
        raise MarkpatchError(
            "adding code needs the keystone assembler; run `pip install keystone-engine` (it builds with cmake)"
        ) from error
    modes = {
        "x86-64": (keystone.KS_ARCH_X86, keystone.KS_MODE_64),
        "i386": (keystone.KS_ARCH_X86, keystone.KS_MODE_32),
        "aarch64": (keystone.KS_ARCH_ARM64, keystone.KS_MODE_LITTLE_ENDIAN),
        "arm": (keystone.KS_ARCH_ARM, keystone.KS_MODE_ARM),
        "thumb": (keystone.KS_ARCH_ARM, keystone.KS_MODE_THUMB),
    }
    return keystone.Ks(*modes[isa])


@functools.lru_cache(maxsize=4096)
def assemble(isa: IsaName, text: str) -> bytes:
    """One instruction that does not depend on its address, spelled as capstone spells it."""
    engine = _engine(isa)
    from keystone import KsError

    try:
        code = bytes(engine.asm(text)[0] or b"")
    except KsError as error:
        raise CannotEncodeError(f"`{text}` cannot be assembled") from error
    decoded = [str(line) for line in disassemble(isa, code, 0)]
    if [_plain(line) for line in decoded] != [_plain(text)]:
        raise CannotEncodeError(f"`{text}` was assembled as `{'; '.join(decoded)}`")
    return code


def _plain(text: str) -> list[str]:
    """Without the differences of spelling: instruction width, number base, a zero offset."""
    for mark in "[]{},#*+":
        text = text.replace(mark, " " + mark * (mark in "[]") + " ")
    words = text.replace(".w ", " ").replace("- ", "-").split()
    words = [
        str(int(word, 0)) if (word.lstrip("-")[:1].isdigit() and word[-1] not in "sd") or "0x" in word else word
        for word in words
    ]
    return [word for word, following in zip(words, [*words[1:], ""], strict=True) if (word, following) != ("0", "]")]
