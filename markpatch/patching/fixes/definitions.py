"""The records that the steps of the linker share: pieces of a fix, and what a name can stand for."""

from markpatch.arch.linking import RelocationKind
from markpatch.arch.static_linking import ThreadWord
from markpatch.classes import NamedTuple, dataclass
from markpatch.patching.fixes.space import ImportedSymbol


class CannotLinkError(Exception):
    """A name or a reference cannot be linked. The message says why, and the way out."""


@dataclass(eq=False)
class LinkPiece:
    """Some bytes that the linker places as a whole: a section of a fix, a GOT entry or a stub."""

    name: str
    contents: bytes  # any bytes between their end and `size` are zeros
    size: int
    align: int
    is_writable: bool = False
    is_code: bool = False
    address: int = 0  # once it is placed


@dataclass(frozen=True)
class InPiece:
    """A place in the fix."""

    piece: LinkPiece
    offset: int = 0  # with any mode bit
    is_function: bool = False


@dataclass(frozen=True)
class InTarget:
    """A place in the file that is patched."""

    pointer: int  # with any mode bit
    is_function: bool = False


@dataclass(frozen=True)
class OpenName:
    """A function of the file or of its added code whose address is given last, such as `__real_F`."""

    name: str


@dataclass(frozen=True)
class FixedNumber:
    """A value that does not move with the file, such as the 0 of a weak name that nothing defines."""

    value: int


@dataclass(frozen=True)
class GotOrigin:
    """The address from which code counts to the fix's GOT entries: its _GLOBAL_OFFSET_TABLE_."""


@dataclass(frozen=True)
class Imported:
    """A place that only the dynamic linker knows."""

    symbol: ImportedSymbol
    offset: int = 0


@dataclass(frozen=True)
class IndirectFunction:
    """A function of the target that is chosen at start-up (an IFUNC)."""

    resolver: int
    slot: int | None  # the target's own word with the chosen function, if it has one


@dataclass(frozen=True)
class ThreadVariable:
    """One of the target's own thread-local variables."""

    offset: int  # in its block


FinalPlace = InPiece | InTarget | OpenName | FixedNumber | GotOrigin  # what a fixup can lead to
Definition = FinalPlace | Imported | IndirectFunction | ThreadVariable


class Fixup(NamedTuple):
    """A field that is filled in once every address is known."""

    piece: LinkPiece
    offset: int
    type: int  # of the relocation
    kind: RelocationKind
    target: FinalPlace
    addend: int
    subject: str  # the file and the name, for messages
    veneer: InPiece | None = None  # where a branch leads if it cannot reach the target itself


class LoadedWord(NamedTuple):
    """A word of writable data that holds an address, or describes a thread-local variable."""

    piece: LinkPiece
    offset: int
    value: Definition
    addend: int = 0
    is_for_calls: bool = False  # whether only a stub reads it
    thread_word: ThreadWord | None = None
