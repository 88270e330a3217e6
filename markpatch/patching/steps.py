"""What patching asks of a target. Addresses are link-time addresses."""

from dataclasses import KW_ONLY, dataclass

from markpatch.arch.code import disassemble
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectRelocation
from markpatch.model import IsaName, Pointer, Site


@dataclass(frozen=True, slots=True)
class SetBytes:
    """Replace loaded bytes. `before` and `after` say what they mean."""

    subject: str
    address: int
    old: bytes
    new: bytes
    before: str
    after: str
    _: KW_ONLY
    links: tuple[
        ObjectRelocation, ...
    ] = ()  # in an object file, the relocations of the new bytes, in place of the old ones'


@dataclass(frozen=True, slots=True)
class SetSite(SetBytes):
    """Replace a site's instruction by its other form. In an object file, finding its relocation is for the target."""

    target: int | None = None  # where the new form leads


@dataclass(frozen=True, slots=True)
class SetPointer:
    """Make a word point somewhere once the program is loaded, whatever that takes."""

    subject: str
    address: int
    value: Pointer
    remember: bool = False  # nothing else records the slot's first value, so the target must
    like: int | None = None  # the slot that the value comes from; None for a function's address


@dataclass(frozen=True, slots=True)
class MoveNote:
    """Have other tracers find a USDT probe at another address, as its own nop is gone."""

    subject: str
    site: Site
    address: int


@dataclass(frozen=True, slots=True)
class AddedCode:
    """Code that is in the target's room already. The step is there to be shown."""

    subject: str
    address: int
    code: bytes
    text: str
    origin: int  # the address of the code that leads to it


Step = SetBytes | SetPointer | MoveNote | AddedCode


def code_text(isa: IsaName, code: bytes, address: int) -> str:
    """Instructions on one line."""
    return "; ".join(map(str, disassemble(isa, code, address)))


def set_code(
    image: Image, subject: str, isa: IsaName, address: int, new: bytes, links: tuple[ObjectRelocation, ...] = ()
) -> SetBytes:
    """The step that replaces the instructions at an address."""
    old = image.read(address, len(new))
    return SetBytes(subject, address, old, new, code_text(isa, old, address), code_text(isa, new, address), links=links)
