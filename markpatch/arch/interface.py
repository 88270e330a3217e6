"""The interface to an architecture and its instruction sets, for all that needs no disassembler."""

import abc
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from markpatch.arch.linking import Linking
from markpatch.classes import NamedTuple
from markpatch.model import IsaName, Place

if TYPE_CHECKING:
    from markpatch.arch.static_linking import StaticLinking
    from markpatch.arch.threads import ThreadRules

Reader = Callable[[int, int], bytes]  # from an address and a size to as many of those bytes as there are


class RelocationTypes(NamedTuple):
    """The types of the dynamic relocations that store an address."""

    relative: int
    absolute: int
    got: int
    plt: int


class Columns(NamedTuple):
    """DWARF's numbers for the registers that unwinding starts from."""

    stack: int
    pc: int
    return_address: int
    pc_is_readable: bool  # whether every unwinder lets a DWARF expression read the program counter


class LandingPads(NamedTuple):
    """The instructions that an indirect branch must land on, in a file that asks for that check."""

    name: str  # of the processor's feature
    property: int  # the type of the GNU property whose first bit asks for it
    for_calls: tuple[bytes, ...]
    for_jumps: tuple[bytes, ...]


class ShadowStack(NamedTuple):
    """The signs that code may run with a shadow stack, which checks each return against its call."""

    property: int  # the type of the GNU property with which a file says that it is fit for one
    mask: int  # that bit of the property
    tunable: str  # in GLIBC_TUNABLES, this gives a program one whatever its files say
    status: tuple[str, str] | None = None  # the field of /proc/PID/status, and the word in it, that show one in use


class Toolchain(NamedTuple):
    """The compiler names and flags with which C is built for an architecture."""

    triple: str  # its cross compiler is TRIPLE-gcc
    host_names: str  # a regular expression for what `uname -m` calls it
    freestanding_flags: tuple[str, ...]  # above all, they keep the probe dispatcher's C out of the vector registers
    sibling: str | None = None  # the architecture whose compiler can also build for this one
    sibling_flag: str = ""  # the flag that makes that compiler do so


class KeyForm(NamedTuple):
    """The two instructions, of one size, between which the kernel switches a static key's site."""

    nop: bytes
    jump: bytes | None  # None if it cannot reach the target


class IndexRow(NamedTuple):
    """A row of an architecture's own unwind index. It holds up to the next row's start."""

    start: int
    address: int  # of the row
    can_unwind: bool
    handlers: int | None  # its language-specific data, in DWARF's format


class IndexRules(NamedTuple):
    """The rules by which a row of an unwind index unwinds its code."""

    instructions: bytes  # unwind instructions, which can be concatenated
    personality: int | None = None  # the address of the personality routine, which reads the language-specific data


class AddedRow(NamedTuple):
    """A new row for an unwind index."""

    start: int
    entry: int | None  # the address of what `UnwindIndex.entry` gave; None if the code cannot be unwound


class SavedAt(NamedTuple):
    """A register, by its DWARF number, that has been stored in a frame."""

    register: int
    offset: int


class PoppedFrame(NamedTuple):
    """A frame of `size` bytes above the register `base`, with the registers that are saved at offsets from that."""

    base: int
    size: int
    saved: list[SavedAt]


class UnwindIndex(abc.ABC):
    """The format of a table, such as .ARM.exidx, by which programs unwind in place of .eh_frame."""

    segment_type: int
    row_size: int
    lookup_lag: int  # an unwinder looks up the address this far before the program counter, even after a signal

    @abc.abstractmethod
    def rows(self, read: Reader, address: int, size: int) -> Iterator[IndexRow]:
        """Yield the rows of the table at an address."""

    @abc.abstractmethod
    def rules_of(self, read: Reader, row: IndexRow) -> IndexRules:
        """Read the rules of a row that can unwind."""

    @abc.abstractmethod
    def popping(self, base: int, size: int, saved: Sequence[SavedAt]) -> bytes:
        """Return unwind instructions that pop a frame of `size` bytes above the register `base`.

        `saved` gives the registers to restore, by their offsets from `base`.
        """

    @abc.abstractmethod
    def popped_by(self, instructions: bytes) -> PoppedFrame | None:
        """Return the frame that some unwind instructions pop, or None if it is not of a form that `popping` takes."""

    @abc.abstractmethod
    def before_return(self, mnemonic: str, operands: str) -> bytes | None:
        """Return unwind instructions for a thread that is about to run a machine instruction, if that is a return."""

    @abc.abstractmethod
    def past_the_stub(self, base: int) -> bytes | None:
        """Return unwind instructions from markpatch_enter past the stub's pushes, if `base` is its frame register."""

    @abc.abstractmethod
    def whole_row(self, rules: IndexRules | None) -> bytes | None:
        """Return a row that holds its rules inline, with its start left zero, or None if the rules do not fit.

        With no rules, the row says that its code cannot be unwound.
        """

    @abc.abstractmethod
    def entry(self, rules: IndexRules, address: int) -> bytes:
        """Return an entry to be stored at an address.

        If it has a personality routine, that routine's data must follow.
        """

    @abc.abstractmethod
    def compiled_rows(self, table: bytes, address: int) -> tuple[list[AddedRow], bytes]:
        """Return the rows of an object file's table that has been linked at an address, and bytes to put in its place.

        Those bytes have an entry for each row that held its rules inline.
        """

    @abc.abstractmethod
    def extended(self, table: bytes, old_address: int, new_address: int, added: Sequence[AddedRow]) -> bytes:
        """Return a copy of a table for another address, with more rows merged into it in order."""


class InstructionSet(abc.ABC):
    """One encoding of instructions. An architecture may have several, such as Arm and Thumb-2."""

    name: IsaName
    alignment: int  # of an instruction
    nop: bytes
    other_nops: bytes | None = None  # a regular expression for the starts of its other forms
    idle_mnemonics: tuple[str, ...] = ("nop",)  # what an off site may decode as
    branch_mnemonics: tuple[str, ...] = ("b",)

    mode_bit = 0  # what a pointer to one of its functions has added to it
    mapping_letter: str | None = None  # of the symbols, such as $x, that mark where its code starts
    has_data_in_code = False  # whether compilers put constants among its instructions

    # The calling convention, with registers named as in `Instruction`.
    argument_registers: tuple[str, ...]
    stack_arguments = 0  # how many words of the stack are taken for arguments, before those registers
    preserved_registers: frozenset[str]
    result_register: str
    frame_registers: tuple[str, ...]
    pushes_return_address = False

    got_register: str | None = None  # where code that has no pc-relative operands keeps the GOT's address
    has_branch_rows = False  # whether a switch may jump into a row of branches
    keeps_order = False  # whether other cores see plain loads, and plain stores, in program order

    def __init__(self, architecture: "Architecture") -> None:
        self.architecture = architecture
        self.pointer_size = architecture.pointer_size

    @property
    def other_mode(self) -> IsaName:
        """The instruction set that a mode-changing direct branch, such as blx, arrives in."""
        return next((isa.name for isa in self.architecture.instruction_sets if isa is not self), self.name)

    @abc.abstractmethod
    def branch(self, source: int, target: int) -> bytes | None:
        """Return the direct branch that may replace a site in running code, or None if the target is out of range."""

    def idle(self, source: int, target: int) -> bytes:
        """Return the bytes that a site which can branch to `target` holds while it is off."""
        return self.nop

    def key_forms(self, source: int, target: int) -> list[KeyForm]:
        """Return the pairs of instructions that the site of a kernel static key may hold."""
        return [KeyForm(self.nop, self.branch(source, target))]

    def thunk_register(self, function: str) -> str | None:
        """If a function's name is that of a retpoline thunk, return the register that it jumps through."""
        return None


def from_module(module: str, variable: str) -> Any:
    """Return an attribute for an `Architecture` that is a variable of a module in its folder, imported on first use.

    Every command has all the architectures, and few use more than the name and the machine number of a foreign one.
    """

    def load(architecture: object) -> object:
        return getattr(importlib.import_module(f"{type(architecture).__module__}.{module}"), variable)

    return functools.cached_property(load)


class Architecture(abc.ABC):
    """One ELF machine type, with all that markpatch knows of it."""

    name: str  # also the name of its header and its assembly file
    title: str  # its name in messages
    machine: int
    pointer_size: int
    largest_page: int  # the largest page size that any of its kernels uses
    modes: tuple[type[InstructionSet], ...]  # the first is the one that code is in if nothing says otherwise

    relocations: RelocationTypes
    indirect_relocation: int  # IRELATIVE: the type that stores what an indirect function's resolver returns
    linking: Linking
    static_linking: "StaticLinking"
    has_got_offsets = False  # whether its code counts addresses from the GOT

    columns: Columns
    unwind_index: UnwindIndex | None = None
    landing_pads: LandingPads | None = None
    shadow_stack: ShadowStack | None = None  # None if Linux gives its programs no shadow stack
    toolchain: Toolchain
    threads: "ThreadRules"
    rseq_signature: bytes  # RSEQ_SIG, which C libraries require just before the abort handler of a restartable sequence

    def __init__(self) -> None:
        self.instruction_sets = tuple(mode(self) for mode in self.modes)
        # the bits of a code pointer that choose the instruction set
        self.mode_mask = max(isa.mode_bit for isa in self.instruction_sets)
        self.mappings = {isa.mapping_letter: isa.name for isa in self.instruction_sets if isa.mapping_letter}

    def isa_of_pointer(self, pointer: int) -> InstructionSet:
        """Return the instruction set that a call through a pointer arrives in."""
        if not self.mode_mask:
            return self.instruction_sets[0]
        return next(isa for isa in self.instruction_sets if isa.mode_bit == pointer & self.mode_mask)

    def isa_of_width(self, width: int) -> InstructionSet:
        """Return the instruction set of a site whose table record gives this instruction width."""
        return next((isa for isa in self.instruction_sets if len(isa.nop) == width), self.instruction_sets[0])

    @abc.abstractmethod
    def parse_place(self, text: str) -> Place | None:
        """Parse the location of a USDT operand, or return None unless its form is understood for certain."""

    def is_written_whole(self, address: int, size: int) -> bool:
        """Return whether a write of several bytes through /proc/PID/mem is atomic for other threads."""
        return False


def signed_field(distance: int, bits: int, scale: int) -> int | None:
    """Encode a distance as a two's complement field of `bits` bits in units of `scale`, or None if it does not fit."""
    units, remainder = divmod(distance, scale)
    if remainder or not -(1 << bits - 1) <= units < 1 << bits - 1:
        return None
    return units & (1 << bits) - 1
