"""What markpatch needs to know of an instruction set to switch a site."""

import abc

from markpatch.model import IsaName


class Isa(abc.ABC):
    name: IsaName
    word: int
    alignment: int  # of an instruction
    nop: bytes
    idle_mnemonics: tuple[str, ...] = ("nop",)  # what an off site may decode as
    branch_mnemonics: tuple[str, ...] = ("b",)
    call_pads: tuple[bytes, ...] = ()  # what an indirect call may land on, under BTI or IBT
    jump_pads: tuple[bytes, ...] = ()
    # The calling convention, in the register names of the neutral form.
    argument_registers: tuple[str, ...]
    preserved_registers: frozenset[str]
    result_register: str
    frame_registers: tuple[str, ...]
    pushes_return_address = False
    keeps_order = False  # whether other cores see plain loads, and plain stores, in program order

    @abc.abstractmethod
    def branch(self, source: int, target: int) -> bytes | None:
        """The direct branch that may replace a site in running code; None if out of range."""

    def idle(self, source: int, target: int) -> bytes:
        """What a site that can branch to `target` holds while it is off."""
        return self.nop


def signed_field(distance: int, bits: int, scale: int) -> int | None:
    """A distance as a two's complement field that counts units of `scale`, if it fits."""
    units, remainder = divmod(distance, scale)
    if remainder or not -(1 << bits - 1) <= units < 1 << bits - 1:
        return None
    return units & (1 << bits) - 1
