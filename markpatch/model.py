"""The data that the API returns. Addresses are link-time virtual addresses with no mode bit."""

from typing import Literal, Protocol

from markpatch.classes import NamedTuple, dataclass
from markpatch.names import function_name

IsaName = Literal["x86-64", "i386", "aarch64", "arm", "thumb"]
Layout = Literal["nop", "slot", "usdt", "label", "static-key", "flag"]
State = Literal["off", "call", "inline", "on", "mixed"]  # only a flag is "on"


@dataclass(frozen=True, slots=True)
class Import:
    """The value of a pointer that the dynamic linker resolves to another module's symbol."""

    name: str


@dataclass(frozen=True, slots=True)
class ExternalPointer(Import):
    """The value of a pointer, in a running process, that points outside its own module."""

    run_time_address: int

    @classmethod
    def at(cls, run_time_address: int) -> "ExternalPointer":
        """Return a pointer that is named by its address in hexadecimal."""
        return cls(hex(run_time_address), run_time_address)


Pointer = int | Import


@dataclass(frozen=True, slots=True)
class Branch:
    """A site that is switched by rewriting one instruction."""

    address: int
    off: bytes  # the instruction's bytes while the marker is off
    on: bytes | None  # its bytes while the marker is on; None if a branch cannot reach the target
    off_target: int | None  # where each form branches to; None if it falls through
    on_target: int | None


@dataclass(frozen=True, slots=True)
class Slots:
    """A site that is switched by rewriting a pointer, or slot. The first three fields are the slots' addresses."""

    jump_over: int
    jump_call: int | None
    jump_inline: int | None
    off_value: Pointer | None  # what jump_over holds when off; None if that is lost

    def by_role(self) -> dict[str, int]:
        """Return the address of each slot that the site has, by the slot's role."""
        roles = {"jump_over": self.jump_over, "jump_call": self.jump_call, "jump_inline": self.jump_inline}
        return {role: address for role, address in roles.items() if address is not None}


@dataclass(frozen=True, slots=True)
class Register:
    """An operand that is in a register. On 32-bit machines an 8-byte value is in a pair, and this is the first."""

    name: str  # as the note writes it, without any %
    displacement: int = 0  # added to the register's value; always 0 in a USDT note


@dataclass(frozen=True, slots=True)
class Immediate:
    """An operand that is a constant."""

    value: int


@dataclass(frozen=True, slots=True)
class Memory:
    """An operand in memory, at base + index * scale + displacement + symbol, in a segment if one is named."""

    base: str | None = None  # with the program counter, the address is just symbol + displacement
    index: str | None = None
    scale: int = 1
    extension: str | None = None  # how a 32-bit index is widened: sxtw or uxtw
    displacement: int = 0
    symbol: str | None = None
    modifier: str | None = None  # as written, such as lo12 or GOTOFF; lo12 applies to symbol + displacement
    segment: str | None = None  # a segment register, such as the one in which thread-local variables are


Place = Register | Immediate | Memory


@dataclass(frozen=True, slots=True)
class Operand:
    """One argument of a USDT probe."""

    text: str  # what follows SIZE@
    size: int | None  # in bytes; old notes give neither this nor the sign
    signed: bool | None
    is_float: bool
    place: Place | None  # None if the form is not understood for certain


def size_text(size: int | None, signed: bool | None, is_float: bool | None) -> str:
    """Format an argument's size as a USDT note does: -4, 8 or 8f. A float's sign means nothing and is left out."""
    if size is None:
        return "?"
    return f"{size}f" if is_float else f"-{size}" if signed else str(size)


@dataclass(frozen=True, slots=True)
class Usdt:
    """What a sys/sdt.h note says of a site."""

    semaphore: int | None  # in an object file, a section offset
    operands: tuple[Operand, ...]  # the probe's arguments
    note_offset: int  # the file offset of the note's contents, which start with three addresses


@dataclass(frozen=True, slots=True)
class Site:
    """One copy of a marker in the code."""

    address: int
    isa: IsaName
    state: State | None  # None if the site is damaged
    symbol: str | None = None  # the function that holds the site, as the linker names it
    file: str | None = None
    line: int | None = None
    format: str | None = None
    switch: Branch | Slots | None = None
    call_path: int | None = None  # the address of the code that runs when the site is on
    has_inline: bool = False  # whether the site also has an inline path
    has_operands: bool = False  # whether a USDT note says where its arguments are
    damage: str | None = None  # what is wrong, if the site is damaged
    image_address: int | None = None  # the address of the code that is switched; in an object file, a made-up address
    usdt: Usdt | None = None
    inlined_from: tuple[str, ...] | None = None  # the inlined functions, innermost first; None without DWARF
    can_print: bool = True  # whether the site has the built-in probe, if a table describes it
    prints_unchecked: bool = False  # whether that probe is an earlier release's, which writes to any descriptor 2

    @property
    def function(self) -> str | None:
        """The name of the function that holds the site, demangled and without suffixes such as .isra.0."""
        return function_name(self.symbol)


class Semaphore(NamedTuple):
    """The semaphore of a patched USDT probe: a counter of listeners, which the program tests."""

    address: int
    flag: int  # the address of the byte that says whether markpatch has raised the counter


@dataclass(frozen=True, slots=True)
class Marker:
    """A name and its sites, which are switched together. A flag is one too, with the layout "flag" and no probe."""

    name: str
    layout: Layout
    sites: tuple[Site, ...]
    call_slots: tuple[int, ...] = ()  # the addresses of its probe pointers
    # the addresses of its struct markpatch_marker; empty if only symbols or notes describe the marker
    controls: tuple[int, ...] = ()
    semaphores: tuple[Semaphore, ...] = ()  # only a patched USDT probe has these
    flag_structs: tuple[int, ...] = ()  # the addresses of a flag's struct markpatch_flag

    @property
    def is_flag(self) -> bool:
        """Whether this is a condition of MARK_IF, which changes what the program does."""
        return self.layout == "flag"

    @property
    def is_in_table(self) -> bool:
        """Whether a marker table describes this, as opposed to symbols or notes alone."""
        return bool(self.controls or self.flag_structs)

    @property
    def is_patched_probe(self) -> bool:
        """Whether this is a USDT probe that `enable` has given a site and a table record, even if it is off now."""
        return self.layout == "usdt" and bool(self.controls)

    @property
    def is_unpatched_probe(self) -> bool:
        """Whether this is a USDT probe that only its note describes."""
        return self.layout == "usdt" and not self.controls

    @property
    def state(self) -> State | None:
        """The state that all of the marker's sites are in, or "mixed" if they differ."""
        states = {site.state for site in self.sites}
        return states.pop() if len(states) == 1 else "mixed"

    @property
    def format(self) -> str | None:
        """The printf format of the first site that has one."""
        return next((site.format for site in self.sites if site.format is not None), None)


@dataclass(frozen=True, slots=True)
class Functions:
    """The symbols of the functions that a file defines, without compiler suffixes."""

    local: tuple[str, ...]
    public: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class NamedPatch:
    """A patch that is in a file or in a loaded module, and that `revert` can take out."""

    name: str
    places: tuple[str, ...]  # as the user wrote them, and the name of each wrapped function


@dataclass(frozen=True, slots=True)
class Listing:
    """The markers and the named patches of one file, archive member or loaded module."""

    path: str
    markers: tuple[Marker, ...]
    notices: tuple[str, ...] = ()
    functions: Functions | None = None
    patches: tuple[NamedPatch, ...] = ()  # a file's, oldest first, and then those made in the process, by name


@dataclass(frozen=True, slots=True)
class Change:
    """A difference between two releases. `old` and `new` hold types if it is retyped, and else functions."""

    marker: str
    change: Literal["added", "removed", "retyped", "moved"]
    old: tuple[str, ...]
    new: tuple[str, ...]
    allowed: bool = False  # by the user, so it does not fail the comparison even if it is breaking

    @property
    def breaking(self) -> bool:
        """Whether the change may affect a user of the old release's markers."""
        return self.change != "added"


class LazyText(Protocol):
    """Text, or something that `str` turns into text when that is wanted."""

    def __str__(self) -> str: ...


class EditedInstruction(NamedTuple):
    """One instruction of an edit, or a few bytes among its code that are none."""

    address: int
    code: bytes
    text: str


class _TextField:
    """A field of a dataclass that is given a LazyText, and reads as a string."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._slot = f"_{name}"

    def __get__(self, instance: object, owner: type) -> str:
        if instance is None:
            raise AttributeError(self._slot)  # This tells `dataclass` that the field has no default.
        return str(getattr(instance, self._slot))

    def __set__(self, instance: object, text: LazyText) -> None:
        object.__setattr__(instance, self._slot, text)


@dataclass(frozen=True, init=False)
class Edit:
    """A change of bytes, with what they mean before and after."""

    __slots__ = ("_after", "_before", "address", "new", "offset", "old", "subject")  # A large patch has many edits.

    subject: str
    address: int | None  # None for bytes that are not loaded
    offset: int  # in the file, or in the process's memory; -1 for added code, whose place is chosen last
    old: bytes
    new: bytes
    before: _TextField = _TextField()  # a string; code is disassembled only when this is read
    after: _TextField = _TextField()

    def __init__(
        self, subject: str, address: int | None, offset: int, old: bytes, new: bytes, before: LazyText, after: LazyText
    ) -> None:
        put = object.__setattr__
        put(self, "subject", subject)
        put(self, "address", address)
        put(self, "offset", offset)
        put(self, "old", old)
        put(self, "new", new)
        put(self, "_before", before)
        put(self, "_after", after)

    @property
    def old_instructions(self) -> tuple[EditedInstruction, ...]:
        """The instructions in `old`. There are none if that is data."""
        return self._instructions_in("before")

    @property
    def new_instructions(self) -> tuple[EditedInstruction, ...]:
        """The instructions in `new`. There are none if that is data."""
        return self._instructions_in("after")

    def _instructions_in(self, field: str) -> tuple[EditedInstruction, ...]:
        text = self._lazy_text(field)
        return tuple(text.instructions()) if hasattr(text, "instructions") else ()

    def at_offset(self, offset: int) -> "Edit":
        """Return the same edit for another offset."""
        texts = self._lazy_text("before"), self._lazy_text("after")
        return Edit(self.subject, self.address, offset, self.old, self.new, *texts)

    def _lazy_text(self, field: str) -> LazyText:
        text: LazyText = getattr(self, f"_{field}")
        return text


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a switch did, or in a dry run would do."""

    markers: tuple[str, ...]  # the markers that are now in the requested state, even if they were before
    edits: tuple[Edit, ...]
    notices: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()  # those of `markers` whose state has changed
    libraries: tuple[str, ...] = ()  # the libraries that the file now loads at start, and did not before
    processes: tuple[int, ...] = ()  # the ids of those that `patch` or `revert` has changed
    patch: NamedPatch | None = None  # the one that `patch` has put in, or `revert` has taken out
    flags: tuple[str, ...] = ()  # those of `markers` that are flags


@dataclass(frozen=True, slots=True)
class Replace:
    """A patch that takes the place of one instruction."""

    place: int | str  # an address, or any PLACE of `patch --at`
    asm: str
    expect: bytes | str | None = None  # the bytes that must be there, or the same in hexadecimal


@dataclass(frozen=True, slots=True)
class Insert:
    """A patch that runs before an instruction."""

    place: int | str
    asm: str
    expect: bytes | str | None = None


@dataclass(frozen=True, slots=True)
class Call:
    """A patch that calls a function of a fix before an instruction, and keeps every register."""

    place: int | str
    call: str  # such as "check(req->size, 10)"
    expect: bytes | str | None = None


@dataclass(frozen=True, slots=True)
class Bytes:
    """A patch that overwrites code or data."""

    place: int | str
    data: bytes | str  # the new bytes, or the same in hexadecimal
    expect: bytes | str | None = None
