"""Gathers the `--call` patches of one file, and takes them through the link of its fixes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from markpatch.arch.code import STUBS
from markpatch.dwarf.libdw import DebugInfoError
from markpatch.dwarf.line_names import source_line
from markpatch.elf.symbols import STT_FUNC
from markpatch.errors import RefusedError
from markpatch.layouts.dispatcher import DISPATCHER_STATE_SIZE
from markpatch.model import Call
from markpatch.names import bare_name, function_name, printable
from markpatch.patching.calls.arguments import FixPrototype, arguments_at, assumed_types, check_count, prototype_of
from markpatch.patching.calls.points import CallPoint, PointFinder
from markpatch.patching.calls.syntax import WrittenCall, parse_call
from markpatch.patching.calls.writer import CallJump, CallWriter
from markpatch.patching.fixes.linker import FixLinker
from markpatch.patching.fixes.placed import PlacedFixes
from markpatch.patching.fixes.reading import Fixes, FixFunction
from markpatch.patching.insertions import Group, Insertion, PatchPoint, Payload
from markpatch.patching.instructions import CannotPatchError, CodeMap
from markpatch.patching.payloads.rewrites import Rewrites
from markpatch.patching.places import name_in, place_text
from markpatch.patching.probes.dispatcher import ErrnoPlace, find_errno
from markpatch.patching.signatures.checker import described_function
from markpatch.patching.steps import Step
from markpatch.probes.fields import Field, FieldType, TypeKind
from markpatch.probes.probe import UnpatchableError

_ERRNO_FUNCTION = "__errno_location"
_MOST_SHOWN = 8


class Calls:
    """The calls that one patch puts in one file. Their order is `add`, `prepare`, `reserve` and `write`."""

    data_size = DISPATCHER_STATE_SIZE  # the writable bytes that they need

    def __init__(self, code_map: CodeMap, fixes: Fixes, rewrites: Rewrites) -> None:
        """The calls are planned with the other patches at places, which `rewrites` has."""
        self._code_map, self._elf, self._fixes, self._rewrites = code_map, code_map.elf, fixes, rewrites
        self._finder = PointFinder(code_map)
        self._jumps: list[CallJump] = []
        self._errno: ErrnoPlace | None = None  # None if the linker provides its function
        self.notices: list[str] = []

    def add(self, addresses: Sequence[int], patch: Call) -> None:
        """Check and add a call for some addresses, which are several only for a line. Raises RefusedError."""
        label = place_text(patch.place)
        try:
            call = parse_call(patch.call)
            function = self._function_for(call)
            entry = described_function(*function)
            prototype = prototype_of(entry, call.function, self._elf.pointer_size) if entry else None
            check_count(call, prototype)
            for address in addresses:
                self._rewrites.check_place(address, patch)
            points = self._points_for(addresses[0], patch, call, assumed_types(call, prototype, self._elf.pointer_size))
            for point in points:
                with self._naming_copy(point, len(points) > 1):
                    self._add_point(point, patch, function.symbol.name, call, prototype)
        except (CannotPatchError, UnpatchableError) as why:
            raise RefusedError(f"{self._elf.path}: cannot patch {label}: {why}") from None
        except DebugInfoError as why:
            raise RefusedError(
                f"{self._elf.path}: cannot patch {label}: debug information cannot be read: {why}"
            ) from None

    @contextlib.contextmanager
    def _naming_copy(self, point: CallPoint, has_others: bool) -> Iterator[None]:
        """Have a refusal say which of several points it is for."""
        try:
            yield
        except CannotPatchError as why:
            if not has_others:
                raise
            holder = self._code_map.program.function_containing(point.address)
            name = f" in {printable(function_name(holder.name) or '')}" if holder and holder.name else ""
            raise CannotPatchError(f"at its copy{name}, at {point.address:#x}: {why}") from None

    def _function_for(self, call: WrittenCall) -> FixFunction:
        """Return the function of the fixes that a call names, by its symbol or by its name in C++."""
        if found := self._fixes.function(call.function):
            return found
        symbols = (symbol for fix in self._fixes.objects for symbol in fix.own_symbols.of_type(STT_FUNC))
        names = {each.name: bare_name(function_name(each.name) or "") for each in symbols if each.is_defined}
        matching = [symbol for symbol, bare in names.items() if bare == call.function and "." not in symbol]
        if len(matching) == 1 and (found := self._fixes.function(matching[0])):
            return found
        if matching:
            raise CannotPatchError(f"'{call.function}' is several functions; give the symbol: {_listed(matching)}")
        own = [bare for symbol, bare in names.items() if "." not in symbol]
        raise CannotPatchError(
            f"no fix defines a function '{call.function}', and a compiler drops a static one that nothing uses"
            + (f"; the fixes have {_listed(own)}" if own else "")
        )

    def _points_for(
        self, address: int, patch: Call, call: WrittenCall, types: Mapping[str, FieldType]
    ) -> list[CallPoint]:
        name = name_in(patch.place)
        is_whole_name = isinstance(patch.place, str) and name == patch.place.strip()
        if name and is_whole_name and source_line(name):
            points, is_unsure = self._finder.at_line(name)
            if is_unsure:
                why = "the optimizer has mixed its code with that of other lines, so calls may be too many or too few"
                self.notices.append(f"{self._elf.path}: {name}: {why}")
            return points
        function = self._code_map.program.function_containing(address)
        if is_whole_name and function and function.name and function.entry == address:
            return self._finder.at_function(function, call.values, types)
        return [self._finder.at_instruction(self._rewrites.instruction_for(address, patch)[1], types)]

    def _add_point(
        self, point: CallPoint, patch: Call, symbol: str, call: WrittenCall, prototype: FixPrototype | None
    ) -> None:
        _, instruction = self._rewrites.instruction_for(point.address, patch)
        address, isa = instruction.address, instruction.isa
        if why := self._finder.locator.obstacle(address, isa):
            raise CannotPatchError(why)
        jump = CallJump(address, isa, symbol, arguments_at(point, STUBS[isa], call, prototype), patch.call.strip())
        patch_point = PatchPoint(address, isa=isa, skipped_by=point.loops)
        self._rewrites.insert(Insertion(patch_point, jump, Group(address), place_text(patch.place)), instruction)
        self._jumps.append(jump)

    def prepare(self, linker: FixLinker) -> int:
        """Ask the linker for what the calls need. Returns the most bytes of code that they add. Raises RefusedError."""
        self._errno = self._find_errno(linker)
        if self._errno == ErrnoPlace():
            sources = (argument.source for jump in self._jumps for argument in jump.arguments)
            why = "neither the file nor a library that is found for it has a symbol for errno"
            if any(isinstance(source, Field) and source.type.kind is TypeKind.ERRNO for source in sources):
                raise RefusedError(f"{self._elf.path}: cannot pass errno: {why}")
            self.notices.append(f"{self._elf.path}: --call does not keep errno: {why}")
        self._writer = CallWriter(self._elf, self._jumps)
        return self._writer.code_size

    def check_seccomp(self, installs_filter: Callable[[], bool]) -> None:
        """After `prepare`: raise RefusedError if the program's filter may kill it for reading an argument."""
        if (jump := self._writer.first_to_check_memory()) and installs_filter():
            raise RefusedError(
                f"{self._elf.path}: the program installs a seccomp filter, which may kill it for the rt_sigprocmask "
                f"that checks the memory of an argument of '{printable(jump.function)}'; pass only registers and the "
                "file's own variables, or give --despite-seccomp if the filter allows that call"
            )

    def _find_errno(self, linker: FixLinker) -> ErrnoPlace | None:
        """Return the file's own way to errno, which may be none, or None if the linker provides one."""
        own = find_errno(self._elf)
        if own.function or own.offset or (self._elf.is_main_program and not self._elf.needed):
            return own
        with contextlib.suppress(RefusedError):
            linker.need_import(_ERRNO_FUNCTION)
            return None
        return own

    def reserve(self, placed: PlacedFixes) -> Mapping[Payload, int]:
        """Return the address of the stub that each payload is to jump to."""
        self._writer.reserve(placed.space)
        return self._writer.stubs

    def write(self, placed: PlacedFixes, state: int, resumes: Mapping[Payload, int]) -> list[Step]:
        """Add the calls' code once the trampolines are written, and return the steps that show it.

        `state` is the address of their writable bytes.
        """
        errno = ErrnoPlace(slot=placed.import_slot(_ERRNO_FUNCTION)) if self._errno is None else self._errno
        functions = {jump.function: placed.pointer_to(jump.function) for jump in self._jumps}
        return self._writer.write(placed.space, state, errno, functions, resumes)


def _listed(names: Sequence[str]) -> str:
    return printable(", ".join(names[:_MOST_SHOWN])) + (" and more" if len(names) > _MOST_SHOWN else "")
