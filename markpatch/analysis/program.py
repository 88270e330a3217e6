"""Decodes a file's code into functions and instructions."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from markpatch.analysis.listing import JUMPS, CodeListing, Role, filler_bytes
from markpatch.analysis.unsized_functions import UnsizedFunctions
from markpatch.arch import ISAS
from markpatch.arch.code import lift
from markpatch.arch.decoder import LOOKAHEAD, Block
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.classes import NamedTuple
from markpatch.elf.file import TRAMPOLINE_PREFIX, ElfFile
from markpatch.elf.symbols import STT_FUNC, STT_GNU_IFUNC, FunctionSymbol, Symbol, SymbolTable
from markpatch.elf.unwind import DamagedFramesError, Frame, FrameSearch, index_frames
from markpatch.layouts.index import MOST_PADDING
from markpatch.markers.slots import slot_targets
from markpatch.markers.table import read_flags
from markpatch.model import Branch, IsaName
from markpatch.names import whole_name
from markpatch.native.code_index import CodeIndex, stack_depth

_MOST_CACHED = 200_000
_MOST_NAME_SEARCHES = 32  # After this many searches of the string table, it is quicker to read every function once.


class Function(NamedTuple):
    """A function, including the parts, such as f.cold, that the compiler split from it."""

    name: str | None
    entry: int
    isa: IsaName
    ranges: tuple[tuple[int, int], ...]  # the (start, end) of each part; empty if the bounds are unknown

    def __contains__(self, address: object) -> bool:
        if isinstance(address, int):
            for start, end in self.ranges:
                if start <= address < end:
                    return True
        return False

    def with_part(self, part: tuple[int, int]) -> "Function":
        """Return the function with one more part."""
        return Function(self.name, self.entry, self.isa, (*self.ranges, part))

    def part_at(self, address: int) -> tuple[int, int]:
        """Return the (start, end) of the part that holds an address."""
        if len(self.ranges) == 1:
            return self.ranges[0]
        return next(span for span in self.ranges if span[0] <= address < span[1])


class Program:
    """The code of one file. The code index lists it on demand, and an instruction is lifted only if it is used."""

    def __init__(self, elf: ElfFile) -> None:
        self.elf = elf
        self._unsized = UnsizedFunctions(self)
        self._decoded: dict[tuple[IsaName, int], Instruction | None] = {}
        self._listings: dict[tuple[IsaName, int, int], CodeListing] = {}
        self._whole_functions: dict[FunctionSymbol, Function] = {}
        self._name_searches = 0
        self._fillers: set[int] = set()  # the bytes between instructions that a listing has shown to be no code
        self._index: CodeIndex | None = None
        self._mapped_symbols: SymbolTable | None = None  # the table whose mapping symbols the index has been given
        self._sweeps: dict[tuple[IsaName, int, int], dict[int, Instruction | None]] = {}
        self._cached_next_function = functools.lru_cache(maxsize=4096)(
            self._next_function
        )  # neighbours' searches overlap

    def instruction(self, isa: IsaName, address: int) -> Instruction | None:
        """Return the instruction at an address, or None if that is data or capstone cannot decode it."""
        key = isa, address
        if key not in self._decoded:
            self._decoded[key] = None
            if address % ISAS[isa].alignment == 0 and not self.is_data(address):
                for instruction in lift(isa, self.elf.read_up_to(address, LOOKAHEAD), address):
                    self._decoded[isa, instruction.address] = instruction
        return self._decoded[key]

    @functools.cached_property
    def flag_ways(self) -> dict[int, tuple[int, ...]]:
        """Where each flag's site leads while it is off, and while it is on. Its instruction shows one way at most."""
        ways: dict[int, tuple[int, ...]] = {}
        for site in (site for flag in read_flags(self.elf) for site in flag.sites):
            if isinstance(switch := site.switch, Branch):
                following = site.address + len(switch.off)
                ways[site.address] = switch.off_target or following, switch.on_target or following
            elif switch:
                targets = slot_targets(self.elf, switch).values()
                ways[site.address] = tuple(self.elf.code_address(each) for each in targets if isinstance(each, int))
        return ways

    def forget(self, most: int = _MOST_CACHED) -> None:
        """Drop the cached instructions if there are more than `most`, so that memory does not grow with the file."""
        if len(self._decoded) > most or not most:
            self._decoded.clear()
            self._listings.clear()
            self._sweeps.clear()

    def release_index(self) -> None:
        """Free the code index and the functions that have been looked up. Both are made anew if they are needed."""
        self._index = self._mapped_symbols = None
        self._whole_functions.clear()

    def is_data(self, address: int) -> bool:
        """Return whether mapping symbols, such as $d, say that an address holds data, or it is known to be filler."""
        return address in self._fillers or (self.elf.symbols.mapping_at(address) == "d" and not self.is_added(address))

    def is_added(self, address: int) -> bool:
        """Return whether markpatch added the code at an address. It counts as part of any function that jumps to it."""
        if not self._added:
            return False
        position = bisect.bisect(self._added, address, key=lambda span: span.start) - 1
        return position >= 0 and address in self._added[position]

    @property
    def has_added_code(self) -> bool:
        """Whether markpatch has added any code to the file."""
        return bool(self._added)

    @functools.cached_property
    def _added(self) -> list[range]:
        """The ranges of added code, in order. Code that was added to an object file is known only by its symbols."""
        segment = [range(start, end) for start, end in self.elf.added_ranges]
        symbols = self.elf.symbols.starting_with(TRAMPOLINE_PREFIX.encode())
        starts = ((self.elf.code_address(symbol.value), symbol.size) for symbol in symbols if symbol.is_local)
        others = [range(start, start + size) for start, size in starts if not any(start in span for span in segment)]
        return sorted(segment + others, key=lambda span: span.start)

    def can_sweep(self, isa: IsaName) -> bool:
        """Return whether code can be told from data without running it."""
        return not ISAS[isa].has_data_in_code or bool(self.elf.symbols.mappings)

    @property
    def index(self) -> CodeIndex:
        """The file's code index, which knows where its code changes mode or is data. Raises RefusedError."""
        if self._index is None:
            self._index = CodeIndex()
        if self._mapped_symbols is not self.elf.symbols:  # A debug file may bring them later.
            self._index.set_mappings(self._mappings())
            self._mapped_symbols = self.elf.symbols
            self._listings.clear()
            self._sweeps.clear()
        return self._index

    def _mappings(self) -> Iterator[tuple[int, IsaName | None]]:
        """Yield each address at which code of some instruction set begins, or with None data, in order."""
        elf = self.elf
        changes = {address for address, _ in elf.symbols.mappings}
        if changes:
            changes.update(bound for span in self._added for bound in (span.start, span.stop))
        changes |= self._fillers ^ {address + 1 for address in self._fillers}
        return ((address, None if self.is_data(address) else elf.isa_at(address)) for address in sorted(changes))

    def listing(self, isa: IsaName, start: int, end: int) -> CodeListing:
        """Decode a range linearly, leaving out its data, up to any bytes that cannot be decoded."""
        listing = self._listings.get((isa, start, end))
        while listing is None:
            code = self.elf.read_up_to(start, end - start + MOST_PADDING + LOOKAHEAD)
            listing = CodeListing(isa, start, code, self.index.rows(isa, code, start, end), self.instruction)
            if listing.has_stray_jump and (fillers := set(filler_bytes(listing)) - self._fillers):
                self._fillers |= fillers
                self._mapped_symbols = listing = None
            else:
                self._listings[isa, start, end] = listing
        return listing

    def listings(self, function: Function) -> list[CodeListing]:
        """Return the listing of each part of a function."""
        return [self.listing(function.isa, start, end) for start, end in function.ranges]

    def sweep(self, isa: IsaName, start: int, end: int) -> dict[int, Instruction | None]:
        """Return all the instructions of a range's listing by address, for an analysis that needs each of them.

        A last value of None marks undecodable bytes.
        """
        if (isa, start, end) not in self._sweeps:
            listing = self.listing(isa, start, end)
            found: dict[int, Instruction | None] = {instruction.address: instruction for instruction in listing}
            if listing.undecodable is not None:
                found[listing.undecodable] = None
            self._sweeps[isa, start, end] = found
        return self._sweeps[isa, start, end]

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """All the bytes that may be code, in order."""
        ranges = sorted({*self.elf.code_ranges, *self.elf.added_ranges})
        return [Block(start, self.elf.read_up_to(start, end - start)) for start, end in ranges]

    @functools.cached_property
    def dwarf_frames(self) -> FrameSearch:
        """The file's .eh_frame."""
        return FrameSearch(self.elf)

    @functools.cached_property
    def _index_frames(self) -> list[Frame]:
        return sorted(index_frames(self.elf), key=lambda frame: frame.start)

    def add_function_starts(self) -> None:
        """Tell the code index of each function that symbols or unwind tables describe."""
        self.index.add_starts(self.elf.symbols.function_starts())
        self.index.add_table_starts(self.dwarf_frames.table, self.dwarf_frames.origin)
        self.index.add_starts(self.dwarf_frames.starts_without_table())
        self.index.add_starts(frame.start for frame in self._index_frames)

    def frame_at(self, address: int) -> Frame | None:
        """Return the unwind entry, of any kind, that covers an address."""
        frames = self._index_frames
        if not frames:
            return self.dwarf_frames.at(address)
        position = bisect.bisect(frames, address, key=lambda frame: frame.start) - 1
        indexed = frames[position] if position >= 0 and address < frames[position].end else None
        found = [frame for frame in (indexed, self.dwarf_frames.at(address)) if frame]
        return max(found, key=lambda frame: frame.start, default=None)

    def stack_depth(self, address: int) -> int | None:
        """Return the distance from the stack pointer up to the caller's stack pointer, at an instruction.

        The result is -1 if the frame is found through another register, and None if .eh_frame does not say.
        """
        frame = self.dwarf_frames.at(address)
        try:
            rules = self.dwarf_frames.rules(frame) if frame else None
        except DamagedFramesError:
            return None
        return (
            stack_depth(rules, self.elf.architecture.columns.stack, address - frame.start) if frame and rules else None
        )

    def function_containing(self, address: int, isa: IsaName | None = None) -> Function | None:
        """Return the function that holds an address, from symbols or else from unwind tables.

        `isa` is the instruction set to assume for code that no symbol covers.
        """
        for span, name in self._init_and_fini:
            if address in span and (missized := self._missized(span, name)):
                return missized
        if symbol := self.elf.symbols.function_at(address):
            if (function := self._whole_functions.get(symbol)) is None:
                function = self._whole_functions[symbol] = self._with_parts(symbol)
            return function
        if unsized := self._unsized.containing(address):
            label, ranges = unsized
            return Function(label.name, ranges[0][0], self.elf.isa_at(ranges[0][0]), ranges)
        if frame := self.frame_at(address):
            return Function(None, frame.start, isa or self.elf.isa_at(address), ((frame.start, frame.end),))
        return None

    @functools.cached_property
    def _init_and_fini(self) -> list[tuple[range, str]]:
        """The addresses of the sections .init and .fini, each with the name of the function that fills it."""
        sections = ((self.elf.section_named(f".{name}"), f"_{name}") for name in ("init", "fini"))
        return [(range(each.address, each.address + each.size), name) for each, name in sections if each]

    def _missized(self, section: range, name: str) -> Function | None:
        """Return `_init` or `_fini`, if its symbol differs in size from the section that it fills.

        They have no size of their own, so the linker gives them that of musl's empty functions of the same names.
        """
        symbol = self.elf.symbols.function_at(section.start)
        if symbol is None or symbol.name != name or symbol.end == section.stop:
            return None
        return Function(name, symbol.start, self.elf.isa_at(symbol.start), ((symbol.start, section.stop),))

    def functions_between(self, start: int, end: int, isa: IsaName) -> list[Function]:
        """Return the functions that overlap a range, if their code can be swept."""
        found: list[Function] = []
        if not self.can_sweep(isa):
            return found
        while start < end:
            function, start = self._cached_next_function(start, isa)
            if function:
                found.append(function)
        return found

    def _next_function(self, address: int, isa: IsaName) -> tuple[Function | None, int]:
        """Return the function at an address, and the next address that may be in another."""
        function = self.function_containing(address, isa) if self.elf.is_code(address) else None
        spans = function.ranges if function else ()
        return function, next((stop for begin, stop in spans if begin <= address < stop), address + ISAS[isa].alignment)

    def dead_padding(self, isa: IsaName, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Yield the (start, end) of the padding after each unconditional jump or return that ends in a range.

        Execution cannot fall into that padding, which may be empty. A long run is cut short.
        """
        for function in self.functions_between(start, end, isa):
            for span in function.ranges:
                listing = self.listing(isa, *span)
                for instruction in listing.select(JUMPS | Role.RETURN, range(start - LOOKAHEAD, end)):
                    if instruction.condition is not None:
                        continue
                    if instruction.transfer in (Transfer.JUMP, Transfer.RETURN) and start <= instruction.end < end:
                        stop = instruction.end
                        while stop < end + MOST_PADDING and (filler := self._filler_at(function, listing, stop)):
                            stop = filler.end
                        yield instruction.end, stop

    def _filler_at(self, function: Function, listing: CodeListing, address: int) -> Instruction | None:
        """Return the padding instruction at an address in or after a function, if there is one.

        A nop that begins the next function is not padding, since it runs.
        """
        if not self.elf.is_code(address) or self.function_containing(address, function.isa) not in (None, function):
            return None
        instruction = listing.instruction_at(address) or self.instruction(function.isa, address)
        is_entry = address == function.entry
        return instruction if instruction and instruction.traits & Trait.PADDING and not is_entry else None

    def _with_parts(self, symbol: FunctionSymbol) -> Function:
        """Return the whole function that a symbol belongs to, with all of its parts."""
        name = whole_name(symbol.name or "")
        if name not in self._split_parts:
            return Function(symbol.name, symbol.start, self.elf.isa_at(symbol.start), ((symbol.start, symbol.end),))
        parts = sorted([*self._split_parts[name], *self._named(name)], key=lambda part: part.start)
        wholes = [part for part in parts if part.name == name]
        if len(wholes) > 1:  # static functions of one name: a part belongs to the one that jumps to it
            wholes = [whole for whole in wholes if whole == symbol or self._jumps(whole, symbol)][:1]
            parts = wholes + [part for part in parts if part.name != name and wholes and self._jumps(wholes[0], part)]
        if not wholes or symbol not in parts:
            wholes = parts = [symbol]
        ranges = tuple((part.start, part.end) for part in parts)
        return Function(wholes[0].name, wholes[0].start, self.elf.isa_at(wholes[0].start), ranges)

    def _jumps(self, whole: FunctionSymbol, part: FunctionSymbol) -> bool:
        """Return whether a function branches into a part, or the part into the function."""
        return part.name != whole.name and any(
            isinstance(target, int) and into.start <= target < into.end
            for source, into in ((whole, part), (part, whole))
            for target in self._targets(source)
        )

    def _targets(self, function: FunctionSymbol) -> Iterator[object]:
        listing = self.listing(self.elf.isa_at(function.start), function.start, function.end)
        return (branch.target for branch in listing.select(Role.JUMP_OUT | Role.CALL))

    @functools.cached_property
    def _split_parts(self) -> dict[str, list[FunctionSymbol]]:
        """The parts that the compiler has split from functions, by the name of their function."""
        groups: dict[str, list[FunctionSymbol]] = defaultdict(list)
        symbols = {part for text in (b".cold", b".__part") for part in self.elf.symbols.containing(text)}
        for part in self._functions_among(symbols):
            if (name := whole_name(part.name or "")) != part.name:
                groups[name].append(part)
        return groups

    def _named(self, name: str) -> list[FunctionSymbol]:
        """Return the functions that have a name from which parts were split."""
        self._name_searches += 1
        if self._name_searches <= _MOST_NAME_SEARCHES:
            return self._functions_among(self.elf.symbols.named(name))
        return self._split_functions.get(name, [])

    @functools.cached_property
    def _split_functions(self) -> dict[str | None, list[FunctionSymbol]]:
        """All the functions from which parts were split, by name."""
        groups: dict[str | None, list[FunctionSymbol]] = defaultdict(list)
        for function in self.elf.symbols.functions():
            if function.name in self._split_parts:
                groups[function.name].append(function)
        return groups

    def _functions_among(self, symbols: Iterable[Symbol]) -> list[FunctionSymbol]:
        """Return the functions of those symbols that are a function's and have a size, in the table's own order."""
        found = []
        for symbol in sorted(symbols, key=lambda symbol: (self.elf.code_address(symbol.value), -symbol.position)):
            if symbol.type in (STT_FUNC, STT_GNU_IFUNC) and symbol.size and symbol.is_defined:
                start = self.elf.code_address(symbol.value)
                found.append(FunctionSymbol(symbol.name, start, start + symbol.size, symbol.value - start))
        return found
