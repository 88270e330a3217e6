"""Links the fixes of one patch into one file: it resolves their names, and lays them out in the target's space."""

from collections.abc import Iterator, Mapping

from markpatch.elf.symbols import STT_FUNC, Symbol
from markpatch.errors import RefusedError
from markpatch.names import function_name, printable
from markpatch.patching.fixes.definitions import CannotLinkError, Definition, InPiece, InTarget, LinkPiece, OpenName
from markpatch.patching.fixes.placed import FIRST_DESTRUCTOR, LAST_CONSTRUCTOR, LinkPlan, NeededImport, PlacedFixes
from markpatch.patching.fixes.reading import Fixes
from markpatch.patching.fixes.references import References
from markpatch.patching.fixes.resolver import NameResolver
from markpatch.patching.fixes.sections import CONSTRUCTORS, DESTRUCTORS, MOST_BYTES, FixObject, lacks_landing_pads
from markpatch.patching.fixes.space import PERSONALITY_ROUTINES, LinkNeeds, LinkSpace, LinkTarget
from markpatch.patching.instructions import CodeMap

_SMALLEST_PAGE = 4096
_NO_PRIORITY = 1 << 16  # A constructor that has none runs after those that have.
_GAP = 4  # after each piece of code, so that no return address is the start of the next


class FixLinker:
    """One link. Making it resolves every name; `place` then gives everything an address."""

    def __init__(self, fixes: Fixes, code_map: CodeMap, defines: Mapping[str, str | int], target: LinkTarget) -> None:
        """Raises RefusedError, which names everything that cannot be linked."""
        self._fixes, self._elf, self._target = fixes, code_map.elf, target
        self._resolver = NameResolver(fixes, code_map, defines, target)
        self._references = References(self._elf)
        self._imports: dict[str, NeededImport] = {}
        self._pieces: list[LinkPiece] = []
        self._called_in_turn: dict[str, list[tuple[int, Definition]]] = {CONSTRUCTORS: [], DESTRUCTORS: []}
        refusals = [f"--define {name}: no fix has that name" for name in self._resolver.unused_defines()]
        refusals += [why for owner in self._resolver.objects for why in self._why_unfit(owner)]
        for owner in self._resolver.objects:  # This list grows by the members of archives that are needed.
            refusals += self._add_object(owner)
        if refusals:
            raise RefusedError(*dict.fromkeys(refusals))

    def need_import(self, name: str) -> None:
        """Provide a slot and a stub that lead to a function outside the fixes. Raises RefusedError if there is none.

        It is a library's, or else the file's own, as in a static program.
        """
        try:
            definition = self._resolver.outside_fixes(name)
        except CannotLinkError as why:
            raise RefusedError(f"{self._elf.path}: cannot link '{name}': {why}") from None
        references = self._references
        if isinstance(definition, InTarget):
            self._imports[name] = NeededImport(references.got_entry(definition, name), definition)
        else:
            self._imports[name] = NeededImport(references.call_slot(definition), references.call_stub(definition, name))

    def place(self, extra_code: int = 0, extra_data: int = 0) -> PlacedFixes:
        """Reserve the target's space, with so many more bytes for the rest of the patch, and lay the fixes out."""
        constructors, destructors = self._runner(CONSTRUCTORS), self._runner(DESTRUCTORS)
        self._add_entry_pads()
        references, extra = self._references, LinkPiece("extra data", b"", extra_data, 16, is_writable=True)
        own = [*self._pieces, *self._resolver.own_data]
        data = [*references.got, extra, *(piece for piece in own if piece.is_writable)]
        code = [*(piece for piece in own if piece.is_code), *(stub.piece for stub in references.stubs)]
        code += [piece for piece in own if not piece.is_code and not piece.is_writable]
        code_size = sum(piece.size + piece.align + _GAP for piece in code)
        data_size = sum(piece.size + piece.align - 1 for piece in data) if any(piece.size for piece in data) else 0
        if code_size + data_size > MOST_BYTES:
            raise RefusedError(f"{self._elf.path}: the fixes take more than the limit of {MOST_BYTES} bytes")
        space = self._target.link_space(self._elf, LinkNeeds(code_size + extra_code, data_size, self._run_by_loader()))
        self._lay_out(space, code, data)
        plan = LinkPlan(self._resolver.objects, [*code, *data], references, self._imports, constructors, destructors)
        return PlacedFixes(self._fixes, self._elf, space, plan, extra.address)

    def _why_unfit(self, owner: FixObject) -> Iterator[str]:
        """Yield each reason why an object file as a whole does not suit the target."""
        elf, pads = self._elf, self._elf.architecture.landing_pads
        if pads and elf.needs_landing_pads and not owner.elf.needs_landing_pads and owner.branches_inside:
            yield lacks_landing_pads(owner.elf, elf, pads)
        if owner.has_calls and not owner.has_unwind_rules and self._uses_exceptions():
            yield (
                f"{owner.path}: has no unwind tables, so an exception of {elf.path} that reached it would end the "
                "program; compile it with -funwind-tables"
            )
        for piece in owner.pieces.values():
            if piece.name.isidentifier() and elf.section_named(piece.name):
                yield f"{owner.path}: its section {piece.name} cannot join that of {elf.path}, which cannot grow"

    def _uses_exceptions(self) -> bool:
        tables = self._elf.dynamic_symbols, self._elf.symbols
        return any(table.named(name) for table in tables for name in (PERSONALITY_ROUTINES[0], "__cxa_throw"))

    def _add_object(self, owner: FixObject) -> Iterator[str]:
        """Add an object file's pieces and references. Yields a message for each name that cannot be linked."""
        refused: set[int] = set()
        for index, piece in owner.pieces.items():
            array = next((name for name in self._called_in_turn if piece.name.startswith(name)), None)
            if array is None:
                self._pieces.append(piece)
            for relocation in sorted(owner.relocations[index], key=lambda relocation: relocation.offset):
                symbol = relocation.symbol
                if symbol.position in refused:
                    continue
                try:
                    definition = self._definition_of(owner, symbol)
                    if array is None:
                        self._references.add(owner, piece, relocation, definition)
                    else:
                        self._add_to_array(array, piece, definition, relocation.addend)
                except CannotLinkError as why:
                    refused.add(symbol.position)
                    yield f"{owner.path}: cannot link {_shown(owner.name_of(symbol))}: {why}"

    def _definition_of(self, owner: FixObject, symbol: Symbol) -> Definition:
        if symbol.name == self._elf.architecture.static_linking.thread_address_function and self._elf.is_main_program:
            return self._references.thread_address_function()
        return self._resolver.definition_of(owner, symbol)

    def _add_to_array(self, array: str, piece: LinkPiece, function: Definition, addend: int) -> None:
        """Add a constructor or a destructor. Its section's name may end in its priority."""
        if isinstance(function, InPiece):
            function = InPiece(function.piece, function.offset + addend, is_function=True)
        priority = piece.name.removeprefix(f"{array}.")
        self._called_in_turn[array].append((int(priority) if priority.isdecimal() else _NO_PRIORITY, function))

    def _run_by_loader(self) -> tuple[str, ...]:
        """Return the names of the constructors and the destructors."""
        functions = [function for array in self._called_in_turn.values() for _, function in array]
        names = {
            (place.piece, place.offset): _shown(symbol.name)
            for owner in (self._resolver.objects if functions else ())
            for symbol in owner.defined
            if symbol.type == STT_FUNC and (place := owner.place_of(symbol))
        }
        own = (names.get((each.piece, each.offset)) if isinstance(each, InPiece) else None for each in functions)
        return tuple(name or "a function with no name" for name in own)

    def _add_entry_pads(self) -> None:
        """Give each function that the rest of the patch may call a way in through a pointer."""
        if not self._elf.needs_landing_pads:
            return
        for owner in self._resolver.objects[: len(self._fixes.objects)]:
            for symbol in owner.defined:
                if symbol.type == STT_FUNC and not owner.is_in_group(symbol) and (place := owner.place_of(symbol)):
                    self._references.entries[place] = self._references.for_pointer(place, owner.name_of(symbol))

    def _runner(self, array: str) -> InPiece | None:
        """Return a function that calls the constructors or the destructors, with the file's own that it replaces."""
        functions = [function for _, function in sorted(self._called_in_turn[array], key=lambda pair: pair[0])]
        if not functions:
            return None
        if array == CONSTRUCTORS:
            return self._references.call_in_turn("constructors", [OpenName(LAST_CONSTRUCTOR), *functions])
        return self._references.call_in_turn("destructors", [*reversed(functions), OpenName(FIRST_DESTRUCTOR)])

    def _lay_out(self, space: LinkSpace, code: list[LinkPiece], data: list[LinkPiece]) -> None:
        """Give each piece its address, at which it is aligned once the file is loaded."""
        bias = space.load_bias(self._elf)
        for piece in (*code, *data):
            if bias is None and piece.align > _SMALLEST_PAGE:
                raise RefusedError(
                    f"{self._elf.path}: may be loaded at any page, so a fix's {printable(piece.name)} cannot be "
                    f"aligned to {piece.align} bytes; the limit is {_SMALLEST_PAGE}"
                )
        end = space.data_address
        for piece in data:
            piece.address = end + -(end + (bias or 0)) % piece.align
            end = piece.address + piece.size
        end = start = space.next_address()
        for piece in code:
            piece.address = end + -(end + (bias or 0)) % piece.align
            end = piece.address + piece.size + _GAP * piece.is_code
        space.add_code(bytes(end - start))


def _shown(name: str) -> str:
    """Return a symbol in quotes, followed by its meaning if it is mangled."""
    meaning = function_name(name) if name.startswith("_Z") else name
    return f"'{name}'" if meaning == name else f"'{name}' ({printable(meaning or '')})"
