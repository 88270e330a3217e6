"""The Mover of each instruction set."""

from markpatch.arch.aarch64.move import AArch64Mover
from markpatch.arch.arm.move import ArmMover, ThumbMover
from markpatch.arch.mover import Mover
from markpatch.arch.x86.move import X86Mover
from markpatch.model import IsaName

MOVERS: dict[IsaName, Mover] = {
    mover.isa: mover
    for mover in (X86Mover("x86-64"), X86Mover("i386"), AArch64Mover("aarch64"), ArmMover("arm"), ThumbMover("thumb"))
}
