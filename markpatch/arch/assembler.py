"""Assembling with keystone, trusting nothing that capstone does not read back the same.

keystone cannot be installed on Arm or musl hosts, so the encoders take their fixed instructions
from each folder's assembled.json. To add one there, give it an empty value and run
`python -m markpatch.arch.assembler`.

keystone reports no error when it wraps a far target, and it mis-encodes some instructions that are
relative to the program counter. So whatever holds an address is encoded by hand.
"""

import json

import keystone

from markpatch.arch.code import ENCODERS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.model import IsaName


def assemble(isa: IsaName, text: str) -> bytes:
    """One instruction that does not depend on its address, spelled as capstone spells it."""
    encoder = ENCODERS[isa]
    engine = keystone.Ks(*(getattr(keystone, name) for name in encoder.keystone_settings))
    try:
        code = bytes(engine.asm(text)[0] or b"")
    except keystone.KsError as error:
        raise CannotEncodeError(f"`{text}` cannot be assembled") from error
    return encoder.reading_as(code, text)


def rewrite_tables() -> None:
    """Assemble every instruction in the tables again."""
    for path in {encoder.table_path for encoder in ENCODERS.values()}:
        tables = json.loads(path.read_text())
        current = {isa: {text: assemble(isa, text).hex() for text in table} for isa, table in tables.items()}
        path.write_text(json.dumps(current, indent=2) + "\n")


if __name__ == "__main__":
    rewrite_tables()
