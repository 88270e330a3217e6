"""Carries out `enable` and `disable` on any target."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from markpatch.allocator import freeing_eagerly
from markpatch.checks.preflight import check_switchable
from markpatch.classes import NamedTuple, dataclass, field
from markpatch.elf.file import ElfFile
from markpatch.elf.image import Image
from markpatch.errors import RefusedError
from markpatch.globs import matching
from markpatch.markers import find_markers
from markpatch.markers.convention import is_empty_function
from markpatch.markers.flag_selection import ONLY_FLAGS, left_alone, named_flags, refuse_if_meant_for_flags
from markpatch.markers.selection import matching_to_switch, without_c_library_probes, without_flags
from markpatch.markers.table import read_table
from markpatch.model import Marker, Outcome, Pointer
from markpatch.patching.builtin_probe import (
    StderrProblem,
    check_printing,
    needs_guard_in_memory,
    prints_unchecked,
    refusing_unguarded,
)
from markpatch.patching.format_check import check_formats
from markpatch.patching.marker_switcher import MarkerSwitcher, Wanted
from markpatch.patching.selectors import Choice, Selector, choose
from markpatch.patching.target import Patch, Target
from markpatch.probes.print_guard import GUARD_DECLARATION, PRINT_GUARD
from markpatch.probes.usdt import declaration_of

_MANY_MARKERS = 5000  # Switching so many takes megabytes.


class Request(NamedTuple):
    """What to switch, and to what."""

    selectors: Sequence[Selector] | None  # None chooses nothing, where an empty list is a mistake
    wanted: Wanted
    probe: str | None = None  # the name of a function to call
    format: str | None = None  # for the USDT probes whose selector has none
    must_match: bool = True  # whether a selector that matches nothing is an error
    stderr_problem: StderrProblem | None = None  # what is wrong with a running process's descriptor 2
    # Tells whether it has or installs a seccomp filter that the user has not vouched for, which takes a search.
    is_confined: Callable[[], bool] = lambda: False
    loads_libraries: bool = False  # whether the file is also made to load some

    @property
    def prints(self) -> bool:
        """Whether the markers are to call the built-in probe."""
        return self.wanted == "call" and self.probe is None


@dataclass
class _Work:
    """The patches and notices that have been gathered so far."""

    patches: list[Patch] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def switch(target: Target, request: Request) -> Outcome:
    """Switch the chosen markers and flags of all a target's images, or raise and change nothing."""
    found = {image: _markers_of(target, image) for image in target.images()}
    everything = [marker for markers in found.values() for marker in markers]
    patterns = [selector.pattern for selector in request.selectors or ()]
    flags = named_flags(target.name, everything, patterns)
    _check_flag_options(target.name, flags, request)
    selectors = _marker_selectors(target.name, everything, flags, request)
    choice = Choice([], {}, set())
    if selectors is not None:
        choice = choose(target.name, everything, selectors, request.format, _why_none(target, everything))
    work = _Work(notices=left_alone(target.name, everything, patterns))
    choice = _without_static_keys(target.name, choice, selectors or (), work)
    check_formats(target.name, choice)
    if request.prints and choice.markers:
        in_libraries = {marker.name for markers in list(found.values())[1:] for marker in markers}
        problem = request.stderr_problem
        work.notices += check_printing(target.name, choice.markers, problem, request.is_confined(), in_libraries)
        if not target.is_running and _add_print_guard(target, found, choice):
            return switch(target, request)
    with freeing_eagerly() if len(choice.markers) > _MANY_MARKERS else contextlib.nullcontext():
        for image, markers in found.items():
            _plan_image(target, image, markers, choice, request, work)
        for image, markers in found.items():
            _plan_flags(target, image, markers, flags, request.wanted, work)
        committed = target.commit(work.patches)
    return Outcome(
        markers=tuple(sorted({name for patch in work.patches for name in patch.names} - {PRINT_GUARD.name})),
        edits=tuple(committed.edits),
        notices=tuple(work.notices + committed.notices),
        changed=tuple(sorted(committed.changed - {PRINT_GUARD.name})),
        libraries=tuple(committed.libraries),
        flags=tuple(sorted(flags)),
    )


def _check_flag_options(where: str, flags: set[str], request: Request) -> None:
    """Refuse the options that choose what a marker calls or prints, if a flag has been named."""
    formatted = {selector.pattern for selector in request.selectors or () if selector.format is not None}
    for name in sorted(flags):
        given = {
            "--probe": request.probe is not None,
            "--inline": request.wanted == "inline",
            "--load": request.loads_libraries,
            "--format": request.format is not None,
            "a format": name in formatted,
        }
        if option := next((option for option, is_given in given.items() if is_given), None):
            raise RefusedError(
                f"{where}: '{name}' is a flag, which calls no probe and prints nothing, so {option} does not apply; "
                "switch it in a command of its own"
            )


def _marker_selectors(
    where: str, everything: Sequence[Marker], flags: set[str], request: Request
) -> Sequence[Selector] | None:
    """Return the selectors that have to match markers, or None if no marker is to be chosen."""
    if not request.selectors:
        return request.selectors
    selectors = [selector for selector in request.selectors if selector.pattern not in flags]
    if not request.must_match:
        return [selector for selector in selectors if matching_to_switch(everything, selector.pattern)] or None
    for selector in selectors:
        refuse_if_meant_for_flags(where, everything, selector.pattern)
    return selectors or None


def _why_none(target: Target, everything: Sequence[Marker]) -> str:
    """Explain why a target has no markers, or return "" if it has some."""
    if without_c_library_probes(without_flags(everything)):
        return ""
    return ONLY_FLAGS if any(marker.is_flag for marker in everything) else target.why_no_markers()


def _plan_flags(
    target: Target, image: Image, markers: Sequence[Marker], names: set[str], wanted: Wanted, work: _Work
) -> None:
    """Add the patches for those flags of one image that have been named."""
    flags = [marker for marker in markers if marker.name in names]
    switcher = MarkerSwitcher(image, running=target.is_running)
    for flag in flags:
        steps = switcher.plan_flag(flag, wanted)
        changed = [] if flag.state == ("off" if wanted == "off" else "on") else [flag.name]
        work.patches.append(Patch(image, steps, [flag.name], flag, changed, is_indivisible=True))
    if wanted != "off":
        work.notices += _check_placement(image, markers, flags, wanted)


def _markers_of(target: Target, image: Image) -> list[Marker]:
    """Return an image's markers. A damaged table is an error in a file, but must not hold up a whole process."""
    table = read_table(image)
    if table.unreadable and not target.is_running:
        raise image.corrupt(f"the record at {table.unreadable[0].address:#x} of its marker table is damaged")
    return find_markers(image, table)


def _add_print_guard(target: Target, found: dict[Image, list[Marker]], choice: Choice) -> bool:
    """Give a stored file the print guard wherever a chosen marker needs it. Returns whether its images have changed."""
    names = {marker.name for marker in choice.markers if prints_unchecked(marker)}
    for image, markers in found.items():
        if any(marker.name in names and prints_unchecked(marker) for marker in markers):
            with refusing_unguarded(image):
                if target.add_print_guard(image, markers):
                    return True
    return False


def _switches_guard(image: Image, markers: Sequence[Marker], names: set[str], request: Request) -> bool:
    """Return whether a running module's print guard goes on with the first of its markers, or off with the last."""
    earlier = [marker for marker in markers if prints_unchecked(marker)]
    if not any(marker.name in names for marker in earlier):
        return False
    if request.wanted == "off":
        return all(marker.name in names or marker.state == "off" for marker in earlier)
    return request.prints and needs_guard_in_memory(image)


def _without_static_keys(where: str, choice: Choice, selectors: Sequence[Selector], work: _Work) -> Choice:
    """Leave out the kernel's static keys with a notice, and refuse a pattern that matches nothing else."""
    keys = {marker.name for marker in choice.markers if marker.layout == "static-key"}
    if not keys:
        return choice
    others = [marker for marker in choice.markers if marker.layout != "static-key"]
    for selector in selectors:
        if not matching({marker.name for marker in others}, selector.pattern):
            raise RefusedError(
                f"{where}: '{selector.pattern}' matches only static keys, which are the kernel's to switch; "
                "a tracepoint is switched in /sys/kernel/tracing/events once the module is loaded"
            )
    work.notices.append(f"{where}: static keys are the kernel's to switch, so {len(keys)} that match are left alone")
    return choice._replace(markers=others)


def _plan_image(
    target: Target, image: Image, markers: Sequence[Marker], choice: Choice, request: Request, work: _Work
) -> None:
    """Add the patches for one image: first for markers that have sites, and then for USDT probes that need some."""
    names = {marker.name for marker in choice.markers}
    chosen = [marker for marker in markers if marker.name in names and marker.layout not in ("static-key", "flag")]
    if not chosen:
        return
    function = None if request.probe is None else target.find_probe(image, request.probe)
    unpatched = [marker for marker in chosen if marker.is_unpatched_probe and request.wanted != "inline"]
    ready = [marker for marker in chosen if not marker.is_unpatched_probe or request.wanted == "inline"]
    _switch_sites(image, ready, request.wanted, function, target.is_running, work)
    if request.wanted != "off":
        work.notices += _check_placement(image, markers, ready, request.wanted)
    probes = [declaration_of(marker, choice.formats.get(marker.name)) for marker in unpatched]
    if target.is_running and _switches_guard(image, markers, names, request):
        probes.append(GUARD_DECLARATION)
    if not probes:
        return
    patch, refusals, notices = target.switch_probes(image, markers, probes, request.wanted == "call", function)
    if refusals.keys() & {*choice.named, PRINT_GUARD.name} or refusals.keys() == names:
        raise RefusedError(*refusals.values())
    work.patches.append(patch)
    work.notices += [*refusals.values(), *notices]


def _switch_sites(
    image: Image, markers: Sequence[Marker], wanted: Wanted, function: Pointer | None, is_running: bool, work: _Work
) -> None:
    """Add a patch for each of some markers that have their sites already."""
    switcher = MarkerSwitcher(image, running=is_running)
    for marker in markers:
        work.patches.append(Patch(image, switcher.plan(marker, wanted, function), [marker.name], marker))
        if wanted == "off" and switcher.runtime_wants(marker):
            work.notices.append(
                f"{image.path}: '{marker.name}' stays on for the probes that the runtime has attached, or a trace"
            )
    if wanted == "call":
        work.notices += _idle_notices(image, markers, function)


def _idle_notices(image: Image, markers: Sequence[Marker], function: Pointer | None) -> Iterator[str]:
    """Yield a notice for each of the markers that are on but have no probe to call."""
    for marker in markers:
        if marker.controls:
            if function is None and not all(site.can_print for site in marker.sites):
                yield f"{image.path}: '{marker.name}' is freestanding and has no built-in probe; name one with --probe"
            continue
        pointers = {image.pointer(slot) for slot in marker.call_slots} if function is None else {function}
        if all(is_empty_function(image, pointer) for pointer in pointers):
            yield (
                f"{image.path}: '{marker.name}' is on but still calls the empty function, "
                "so nothing will be seen; name a probe with --probe"
            )


def _check_placement(image: Image, markers: Sequence[Marker], chosen: Sequence[Marker], wanted: Wanted) -> list[str]:
    """Audit the code around the chosen sites, and return notices. Raises RefusedError if switching is unsafe.

    In a process, this is worth the wait only for markers that are not from markpatch.h.
    """
    file = image.stored
    suspects = [marker for marker in chosen if marker.layout != "usdt" and (file is image or not marker.is_in_table)]
    if not suspects or not isinstance(file, ElfFile):
        return []
    if file is not image:
        names, markers = {marker.name for marker in suspects}, find_markers(file)
        suspects = [marker for marker in markers if marker.name in names]
    return check_switchable(file, markers, suspects, wanted)
