"""The probes of a file that has named patches (docs/functions.md).

A wrapped function is a thunk that tail-calls its wrapper, so its calls are seen as its callers see them. Its original
code is a function without a name, at the address that `__real_F` has, and is only ever a tail target.
"""

import functools
from collections.abc import Sequence

from markpatch.analysis.exits import Body
from markpatch.analysis.outlines import Outlines
from markpatch.analysis.patched_code import PatchedProgram
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.code import STUBS
from markpatch.arch.neutral import Instruction
from markpatch.classes import replace
from markpatch.elf.patch_layout import MovedSite, WrapperRoute
from markpatch.elf.patch_records import REAL_PREFIX, WRAP_PREFIX
from markpatch.elf.patched_view import PatchedView
from markpatch.model import Marker
from markpatch.probes.boundaries import Boundaries, BoundaryFinder, BoundaryPoint
from markpatch.probes.function_names import FunctionNames
from markpatch.probes.keys import ProbeKey
from markpatch.probes.locations import Locator
from markpatch.probes.probe import FunctionBoundary, Probe, ProbeKind, ProbePoint, UnpatchableError
from markpatch.probes.sources import ProbeSources
from markpatch.probes.tail_calls import with_float_results

_LINKERS_STUB = "markpatch_link_"  # starts the name of each function that the linker of fixes has made
_IMPORTS_STUB = f"{_LINKERS_STUB}to_"  # is followed by the name of the function that it jumps to
_PADS_STUB = f"{_LINKERS_STUB}pad_"  # a landing pad, and a direct jump


class PatchedFunctionNames(FunctionNames):
    """The functions of a view, with those of its fixes."""

    def __init__(self, view: PatchedView) -> None:
        super().__init__(view)
        self._view = view

    def matching(self, text: str) -> list[str]:
        """Leave out the wrapper of a function that matches too, as the two would count the same calls."""
        names, view = super().matching(text), self._view
        starts = {name: {function.start for function in self.named(name)} for name in names}
        matched = set[int]().union(*starts.values())
        repeating = {WRAP_PREFIX + route.name for route in view.routes if route.entry in matched}
        wrappers = {view.code_address(function.pointer) for function in view.functions if function.name in repeating}
        return [name for name in names if not wrappers.issuperset(starts[name])]


class _PatchedBoundaries(BoundaryFinder):
    """Finds the boundaries of a view's functions."""

    def __init__(self, analysis: ProgramAnalysis, outlines: Outlines, locator: Locator, usdt_nops: set[int]) -> None:
        super().__init__(analysis, outlines, locator, usdt_nops)
        assert isinstance(analysis.program, PatchedProgram)
        self._patched, self._view = analysis.program, analysis.program.view

    def of(self, function: Function) -> Boundaries:
        view = self._view
        if view.is_in_patch(function.entry) and not self._is_whole_function(function):
            raise UnpatchableError("it is code that markpatch has added")
        if route := view.route_from(function.entry):
            return self._of_wrapped(function, route)
        found = super().of(function)
        entries = [self._in_trampoline_if_better(function, entry) for entry in found.entries]
        outline = found.outline if entries == found.entries else None
        return Boundaries(function, entries, list(map(self._past_wrapped_import, found.exits)), outline)

    def _in_trampoline_if_better(self, function: Function, entry: BoundaryPoint) -> BoundaryPoint:
        """Move an entry into the trampoline of a patch site that is too short for a jump, or that is fallen into.

        A site may skip its trampoline on the way to a wrapper, but not if it has to do with a stack mark.
        """
        sites = self._view.moved_sites
        moved = next((each for each in sites if each.site.start == entry.address), None)
        if moved is None or entry.boundary.loops:
            return entry
        has_mark = _is_mark(moved) or any(_is_mark(each) and each.site.stop == function.entry for each in sites)
        if not has_mark and (moved.relay is None or self._view.route_from(function.entry)):
            return entry
        listing = self._patched.listing(function.isa, moved.code.start, moved.code.stop)
        loops = tuple(jump.address for jump in listing.jumps_to(moved.code.start))
        return BoundaryPoint(moved.code.start, entry.boundary._replace(loops=loops), entry.pushed, entry.address)

    def _jumps_to(self, body: Body, address: int) -> list[Instruction]:
        """A displaced call ends in a jump too, but a function's call of itself is no loop."""
        return [jump for jump in body.jumps_to(address) if not self._patched.is_displaced_call(jump)]

    def _is_whole_function(self, function: Function) -> bool:
        """Return whether some added code is entered by calls, and has returns of its own."""
        added = self._view.added_function_at(function.entry)
        if added and added.name.startswith(_LINKERS_STUB):
            return added.name.startswith(_PADS_STUB)
        return bool(added or self._wrapped_behind(function))

    def _wrapped_behind(self, function: Function) -> Function | None:
        """If a function is where some `__real_F` leads, and no thunk, return F."""
        view = self._view
        for route in view.routes:
            if route.entry is not None and view.code_address(route.original) == function.entry:
                added = view.added_function_at(function.entry)
                if added is None or added.name == REAL_PREFIX + route.name:
                    return self._patched.function_containing(route.entry)
        return None

    def _of_wrapped(self, function: Function, route: WrapperRoute) -> Boundaries:
        """Return the boundaries of a wrapped function, which leaves at the instruction at which it is entered."""
        listings = self._patched.listings(function)
        points = self._entry_points(function, Body(listings, [], function.ranges))
        entries = [self._in_trampoline_if_better(function, point) for point in points]
        if obstacle := self._locator.obstacle_in(function.isa, listings):
            raise UnpatchableError(f"at {function.entry:#x}, {obstacle}")
        first, *others = map(self._view.code_address, route.destinations)
        jump = FunctionBoundary(jumps_from=function.entry, jumps_to=first, is_to_wrapper=True, or_to=tuple(others))
        return Boundaries(function, entries, [replace(entry, boundary=jump) for entry in entries])

    def _body_of(self, function: Function) -> Body:
        if wrapped := self._wrapped_behind(function):
            body = self._patched.body_of(wrapped)
            is_apart = not self._view.trampoline_at(function.entry)
            return body._replace(listings=[*body.listings, *self._patched.listings(function)]) if is_apart else body
        return self._patched.body_of(function) if self._patched.is_changed(function) else super()._body_of(function)

    def _exit_point(self, function: Function, body: Body, exit: Instruction) -> BoundaryPoint:
        point = super()._exit_point(self._wrapped_behind(function) or function, body, exit)
        moved = self._view.trampoline_at(exit.address)
        if moved and not any(exit.address in span for span in moved.user_code):
            point.original = moved.stand_ins[exit.address][0]
        return point

    def entries_after_prologue(self, function: Function, end: int) -> list[BoundaryPoint] | None:
        """A patch may change the arguments before the prologue has stored them, or not let it run."""
        if self._view.is_written(function.entry, end + 1):
            return None
        return super().entries_after_prologue(function, end)

    def _past_wrapped_import(self, point: BoundaryPoint) -> BoundaryPoint:
        """Return an exit, or if it is a tail call of an import that has a wrapper, one that leads to that."""
        target = point.boundary.jumps_to
        if target is None or not self._import_wrappers:
            return point
        wrapper = self._import_wrappers.get(self._original_sources.import_at(target) or "")
        return point if wrapper is None else replace(point, boundary=point.boundary._replace(jumps_to=wrapper))

    @functools.cached_property
    def _import_wrappers(self) -> dict[str, int]:
        return {it.name: self._view.code_address(it.wrapper) for it in self._view.routes if it.entry is None}

    @functools.cached_property
    def _original_sources(self) -> ProbeSources:
        return ProbeSources(self._patched.original, [])


class PatchedProbeSources(ProbeSources):
    """Describes the probes of a view."""

    boundary_finder = _PatchedBoundaries

    def __init__(
        self, analysis: ProgramAnalysis, markers: Sequence[Marker], names: FunctionNames, outlines: Outlines
    ) -> None:
        super().__init__(analysis, markers, names, outlines)
        assert isinstance(analysis.program, PatchedProgram)
        self._patched, self._view = analysis.program, analysis.program.view

    def function(self, key: ProbeKey) -> Probe:
        """A tail target in a patch stands for the function that was wrapped, so it reports any kind of result."""
        probe = super().function(key)
        if not isinstance(key.place, int) or not self._view.is_in_patch(key.place):
            return probe
        points = [with_float_results(point) if _has_result(key, point) else point for point in probe.points]
        return probe._replace(points=tuple(points), is_essential=True)

    def line(self, key: ProbeKey) -> Probe:
        """Return the probe of a line, at the copy of each instruction that a patch has displaced."""
        probe = ProbeSources(self._patched.original, self._markers).line(key)
        return probe._replace(points=tuple(map(self._at_copy, probe.points)))

    def _at_copy(self, point: ProbePoint) -> ProbePoint:
        for moved in self._view.moved_sites:
            if (copy := moved.copies.get(point.address)) is not None:
                if moved.stand_ins.get(copy, (0, 1))[1]:
                    raise UnpatchableError(f"a patch has moved the instruction at {point.address:#x}, and its stack")
                return point._replace(address=copy)
        return point

    def import_at(self, address: int) -> str | None:
        """A fix calls an import through a stub of its own, as the file does through its PLT."""
        added = self._view.added_function_at(address)
        if added is None:
            return super().import_at(address)
        return added.name.removeprefix(_IMPORTS_STUB) if added.name.startswith(_IMPORTS_STUB) else None


def _has_result(key: ProbeKey, point: ProbePoint) -> bool:
    """Return whether a point is a tail target's own return, on a machine that passes floats in registers."""
    is_return = key.kind is ProbeKind.TAIL_TARGET_RETURN and point.boundary and point.boundary.jumps_from is None
    return bool(is_return and STUBS[point.isa].convention.floats)


def _is_mark(moved: MovedSite) -> bool:
    """Return whether a site is a lone return that runs on into the next site (patching/tactics/lone_returns.py)."""
    return len(moved.site) == 1 and moved.relay is None
