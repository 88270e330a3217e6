"""The instruction sets. All use of capstone and keystone is in this package."""

from markpatch.arch.aarch64 import AArch64
from markpatch.arch.arm import Arm, Thumb
from markpatch.arch.isa import Isa
from markpatch.arch.x86 import X86
from markpatch.model import IsaName

ISAS: dict[IsaName, Isa] = {isa.name: isa for isa in (X86(8), X86(4), AArch64(), Arm(), Thumb())}
