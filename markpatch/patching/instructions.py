"""What patching knows of one image's code: where its instructions are, what leads to them, and which must stay."""

import functools
from collections.abc import Callable, Sequence

from markpatch.analysis.branch_targets import BranchTargetFinder, UnknownBranchTargetsError
from markpatch.analysis.listing import CodeListing
from markpatch.analysis.outlines import Outlines
from markpatch.analysis.program import Function, Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.code import DECODERS, ENCODERS
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.classes import NamedTuple
from markpatch.elf.file import TRAMPOLINE_PREFIX, ElfFile
from markpatch.markers.usdt import nop_addresses
from markpatch.model import Branch, IsaName, Marker, Site
from markpatch.patching.relocations import Pins

_LONGEST_SITE = 64  # bytes; a damaged record could claim more
_UNCERTAIN = (
    "without symbols, it is not certain that an instruction starts there, or in which mode; use an unstripped file, "
    "or give `patch` the address with its mode bit set, and --expect"
)


class CannotPatchError(Exception):
    """Code cannot safely be put at an instruction. The message says why, and the caller adds where."""


class LocatedInstruction(NamedTuple):
    """An instruction together with its neighbours."""

    function: Function
    code: Sequence[Instruction]  # its part of the function, or in a stripped file as much of that as is certain
    position: int  # the instruction's index in `code`


class _ListedPart(NamedTuple):
    """A part of a function, without and with the padding behind it."""

    function: Function
    listing: CodeListing
    padded: CodeListing


def _code_of_site(elf: ElfFile, site: Site) -> range:
    """Return the addresses from a site's start to where the program goes on while it is off."""
    switch, end = site.switch, None
    if isinstance(switch, Branch):
        end = switch.off_target
    elif switch and isinstance(switch.off_value, int):
        end = elf.code_address(switch.off_value)
    return range(site.address, min(end or 0, site.address + _LONGEST_SITE))


class CodeMap:
    """The analysis of one file for the planner. What it has learnt is kept for any number of plans."""

    def __init__(self, elf: ElfFile, markers: Sequence[Marker], program: Program | None = None) -> None:
        """`markers` must be all that the file has, since no patch may move their sites."""
        self.elf, self.program = elf, program or Program(elf)
        self.analysis = ProgramAnalysis(self.program, markers)
        self.branch_finder = BranchTargetFinder(self.analysis)
        self.outlines = Outlines(self.analysis)
        self.pins = Pins(elf)
        sites = (site for marker in markers for site in marker.sites)
        self.marker_sites = {site.address for site in sites if site.usdt or isinstance(site.switch, Branch)}
        # A patch may move the jumps that belong to a flag's site, but without them the flag would have no effect there.
        flag_sites = (site for marker in markers if marker.is_flag for site in marker.sites)
        self.flag_code = {address for site in flag_sites for address in _code_of_site(elf, site)}
        self.usdt_nops = nop_addresses(markers)
        # If its code includes trampolines: what an address stands for, and how many more bytes are pushed there.
        self.stand_in: Callable[[int], tuple[int, int]] | None = None
        self._padded: dict[CodeListing, CodeListing] = {}
        self._latest: _ListedPart | None = None  # The next instruction to be located is most likely in this too.

    def forget(self) -> None:
        """Drop the decoded instructions and the branch targets that have been cached, to free memory."""
        self.branch_finder.forget()
        self.outlines.forget()
        self.program.forget(0)
        self._padded.clear()
        self._latest = None

    def branch_targets_of(self, function: Function) -> frozenset[int]:
        """Return every address in a function that may be branched to. Raises CannotPatchError if that is unknown."""
        try:
            return self.branch_finder.of(function).all
        except UnknownBranchTargetsError as why:
            raise CannotPatchError(f"it cannot be shown that nothing branches into its neighbours: {why}") from None

    def locate(self, address: int, isa: IsaName | None = None) -> LocatedInstruction:
        """Find the instruction at an address. Give `isa` only if one is sure to start there.

        Raises CannotPatchError.
        """
        if (latest := self._latest) and (position := latest.listing.position_of(address)) is not None:
            return LocatedInstruction(latest.function, latest.padded, position)
        elf, program = self.elf, self.program
        if program.is_added(address):
            raise CannotPatchError("it is in code that markpatch has added")
        is_code, mapped = elf.is_code(address), elf.isa_at(address)
        if is_code and not program.can_sweep(mapped):
            return self._locate_without_symbols(address, isa)
        function = program.function_containing(address) if is_code else None
        if function is None:
            call = program.instruction(isa, address) if is_code and isa else None
            if call and call.transfer is Transfer.CALL:  # It can be displaced alone, if it is as long as a jump.
                return LocatedInstruction(Function(None, address, call.isa, ()), [call], 0)
            raise CannotPatchError("it is in no function that symbols or unwind tables describe")
        start, end = function.part_at(address)
        listing = program.listing(function.isa, start, end)
        if (position := listing.position_of(address)) is None:
            if listing.undecodable is not None and listing.undecodable <= address and not program.is_data(address):
                raise CannotPatchError(f"the instruction at {listing.undecodable:#x} cannot be decoded")
            raise CannotPatchError("no instruction starts there")
        if mapped != function.isa:
            raise CannotPatchError("its function has code in two modes")
        if self._has_marks and self._follows_stack_mark(function.isa, address):
            raise CannotPatchError("an earlier patch of the return before it runs through here; make both at once")
        if (code := self._padded.get(listing)) is None:
            code = self._padded[listing] = listing.extended(self._usable_padding(listing))
        if self._is_uniform(start, end):
            self._latest = _ListedPart(function, listing, code)
        return LocatedInstruction(function, code, position)

    def _is_uniform(self, start: int, end: int) -> bool:
        """Return whether `locate` finds nothing but the position to differ between a function's instructions."""
        elf = self.elf
        if self._has_marks or elf.architecture.mode_mask or not elf.is_code(start, end - start):
            return False
        symbol = elf.symbols.function_at(end - 1)
        return symbol is not None and symbol.start == start

    @functools.cached_property
    def _has_marks(self) -> bool:
        """Whether markpatch has added code to the file, which may then have stack marks (`tactics.lone_returns`)."""
        return bool(self.elf.added_ranges or self.elf.symbols.starting_with(TRAMPOLINE_PREFIX.encode()))

    def _follows_stack_mark(self, isa: IsaName, address: int) -> bool:
        """Return whether an instruction is a jump or a stack mark that another stack mark runs on into."""
        mark, instruction = ENCODERS[isa].stack_mark, self.program.instruction(isa, address)
        if not instruction or not mark or (instruction.transfer is not Transfer.JUMP and instruction.code != mark):
            return False
        pads = self.elf.architecture.landing_pads
        for code in (mark, *(mark + pad for pad in (pads.for_calls if pads else ()))):
            start = address - len(code)
            function = self.program.function_containing(start) if self.elf.is_code(start) else None
            if function and self.elf.read_up_to(start, len(code)) == code:
                return self.program.listing(isa, *function.part_at(start)).position_of(start) is not None
        return False

    def _usable_padding(self, listing: CodeListing) -> int:
        """Return how many instructions of padding follow the end of a function. A patch site can use those too."""
        padding, last = listing.padding, listing.last
        if not padding or not last or (last.falls_through and not last.traits & Trait.PADDING):
            return 0
        for count, address in enumerate(padding):
            if not self.elf.is_code(address) or self.program.function_containing(address):
                return count
        return len(padding)

    def _locate_without_symbols(self, address: int, isa: IsaName | None) -> LocatedInstruction:
        """Find an instruction in a file whose code cannot be told from its data by a linear sweep."""
        from markpatch.analysis.stripped_code import instructions_around, reached_instruction

        elf, program = self.elf, self.program
        if isa is None:
            reached = reached_instruction(program, address)
            if reached is None:
                raise CannotPatchError(_UNCERTAIN)
            isa = reached.isa
        code = instructions_around(program, self.branch_finder, isa, address)
        addresses = [instruction.address for instruction in code]
        if address not in addresses:
            raise CannotPatchError(f"the instruction at {address:#x} cannot be decoded")
        symbol = elf.symbols.function_at(address)
        if symbol and symbol.end == code[-1].end and not code[-1].falls_through and elf.is_code(symbol.end):
            filler = program.instruction(isa, symbol.end)
            if filler and filler.traits & Trait.PADDING and filler.end % elf.pointer_size == 0:
                code.append(filler)
        # What lies before the last branch target may be data. It stays in `code`, where it can only cause a refusal.
        start = code[0].address
        if DECODERS[isa].nearby:
            start = max([start, *self.branch_finder.guessed(isa, range(start, address + 1))])
        return LocatedInstruction(
            Function(None, address, isa, ((start, code[-1].end),)), code, addresses.index(address)
        )

    def first_insertable(self, located: LocatedInstruction) -> Instruction:
        """Return the instruction before which to insert code that is meant to run before a given one.

        An indirect branch must land on its landing pad, and the kernel must find its tracer's entry hook. Neither
        touches the program's data, so the place after them is as good.
        """
        for position in range(located.position, len(located.code)):
            instruction = located.code[position]
            if not instruction.traits & Trait.LANDING_PAD and not self.pins.is_entry_hook(instruction.address):
                return instruction
        return located.code[-1]
