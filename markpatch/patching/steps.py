"""The steps that patching asks a target to carry out. All addresses are link-time addresses."""

from collections.abc import Callable, Iterator

from markpatch.arch import ISAS
from markpatch.arch.code import disassemble, lift
from markpatch.classes import KW_ONLY, dataclass
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectRelocation
from markpatch.model import Edit, EditedInstruction, IsaName, LazyText, Pointer, Site


@dataclass(slots=True)
class Disassembly:
    """The text of some code, on one line. It is worked out only if it is shown."""

    isa: IsaName
    code: bytes
    address: int
    is_data: Callable[[int], bool] | None = None  # tells the constants among the code, by their addresses
    name_at: Callable[[int], str | None] | None = None  # names the target of a branch

    def __str__(self) -> str:
        return "; ".join(map(str, disassemble(self.isa, self.code, self.address)))

    def instructions(self) -> Iterator[EditedInstruction]:
        """Yield each instruction, and go on after any bytes that are none."""
        address, end = self.address, self.address + len(self.code)
        while address < end:
            for line in disassemble(self.isa, self._bytes(address, end), address):
                if self.is_data and self.is_data(address):
                    break
                code = self._bytes(address, address + line.size)
                yield EditedInstruction(address, code, str(line) + self._target_of(code, address))
                address += line.size
            if data := self._bytes(address, address + ISAS[self.isa].alignment):
                yield EditedInstruction(address, data, "(data)")
                address += len(data)

    def _bytes(self, start: int, end: int) -> bytes:
        return self.code[start - self.address : end - self.address]

    def _target_of(self, code: bytes, address: int) -> str:
        """Return ` <NAME>` for a branch to a place that has a name."""
        target = next((each.target for each in lift(self.isa, code, address)), None)
        name = self.name_at and isinstance(target, int) and self.name_at(target)
        return f" <{name}>" if name else ""


@dataclass(slots=True)
class SetBytes:
    """Replace some loaded bytes. `before` and `after` tell the user what the old and the new bytes mean."""

    subject: str
    address: int
    old: bytes
    new: bytes
    before: LazyText
    after: LazyText
    _: KW_ONLY
    # In an object file, the relocations of the new bytes, which replace those of the old bytes.
    relocations: tuple[ObjectRelocation, ...] = ()


@dataclass(slots=True)
class SetSite(SetBytes):
    """Replace a marker site's instruction by its other form. In an object file, the target finds its relocation."""

    target: int | None = None  # where the new form leads


@dataclass(slots=True)
class SetPointer:
    """Give a pointer a value once the program is loaded, which may take a change to a relocation."""

    subject: str
    address: int
    value: Pointer
    remember: bool = False  # nothing else records the slot's first value, so the target must
    like: int | None = None  # the slot that the value comes from; None for a function's address


@dataclass(slots=True)
class MoveNote:
    """Have other tracers find a USDT probe at another address, as its own nop is gone."""

    subject: str
    site: Site
    address: int


@dataclass(slots=True)
class AddedCode:
    """Shows the user some code that has been added to the target's code space. It changes nothing."""

    subject: str
    address: int
    code: bytes
    text: LazyText
    origin: int  # the address of the code that leads to it


@dataclass(slots=True)
class Write:
    """One change to a program's bytes, with the moves of threads that are stopped inside them.

    As a step, it is only for a process, and is not shown to the user. That suits the thousands of a trace.
    """

    subject: str
    address: int
    old: bytes
    new: bytes
    moves_in: dict[int, int]  # old to new program counters, for a thread inside the old bytes as this is written
    moves_out: dict[int, int]  # old to new program counters, for a thread inside the new bytes as this is undone


Step = SetBytes | SetPointer | MoveNote | AddedCode | Write


@dataclass(slots=True)
class UnshownEdit:
    """As much of an `Edit` as it takes to make it."""

    subject: str
    offset: int  # a run-time address
    old: bytes
    new: bytes


MemoryEdit = Edit | UnshownEdit


def set_code(
    image: Image,
    subject: str,
    isa: IsaName,
    address: int,
    new: bytes,
    relocations: tuple[ObjectRelocation, ...] = (),
    old: bytes | None = None,
) -> SetBytes:
    """Return the step that replaces the instructions at an address. A caller that has read those gives `old`."""
    old = image.read(address, len(new)) if old is None else old
    before, after = Disassembly(isa, old, address), Disassembly(isa, new, address)
    return SetBytes(subject, address, old, new, before, after, relocations=relocations)
