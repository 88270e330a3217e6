"""The registry of architectures. All that markpatch knows of each is in its own folder (docs/architecture.md).

This module gives what `list` needs, and imports no disassembler. `markpatch.arch.code` gives the decoders, encoders and
stubs of the same architectures.
"""

import os
import re

from markpatch.arch.aarch64 import AARCH64
from markpatch.arch.arm import ARM
from markpatch.arch.interface import Architecture, InstructionSet
from markpatch.arch.x86 import I386, X86_64
from markpatch.model import IsaName

ARCHITECTURES: tuple[Architecture, ...] = (X86_64, I386, AARCH64, ARM)

ISAS: dict[IsaName, InstructionSet] = {
    isa.name: isa for architecture in ARCHITECTURES for isa in architecture.instruction_sets
}


def architecture_of(machine: int, pointer_size: int) -> Architecture | None:
    """Return the architecture for an ELF machine number and a pointer size, if it is supported."""
    matches = (arch for arch in ARCHITECTURES if (arch.machine, arch.pointer_size) == (machine, pointer_size))
    return next(matches, None)


def architecture_of_host(machine: str | None = None) -> Architecture | None:
    """Return the architecture for a name from `uname -m`, if it is supported. The default is the running kernel's."""
    name = machine or os.uname().machine
    return next((arch for arch in ARCHITECTURES if re.fullmatch(arch.toolchain.host_names, name)), None)
