"""Gathers the sources of the probes that have to be patched into a file."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from markpatch.analysis.outlines import Outlines
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.markers.usdt import nop_addresses
from markpatch.model import Marker
from markpatch.probes.boundaries import BoundaryFinder
from markpatch.probes.function_names import FunctionNames
from markpatch.probes.functions import FunctionProbes
from markpatch.probes.keys import ProbeKey
from markpatch.probes.locations import Locator
from markpatch.probes.print_guard import print_guard
from markpatch.probes.probe import Probe
from markpatch.probes.usdt import Declaration, DeclaredProbes


class ProbeSources:
    """Describes the probes of one file. Each method raises UnpatchableError for a probe that cannot be had."""

    boundary_finder = BoundaryFinder

    def __init__(
        self,
        analysis: ProgramAnalysis,
        markers: Sequence[Marker],
        names: FunctionNames | None = None,
        outlines: Outlines | None = None,
    ) -> None:
        """`markers` are all that the file has. A caller that has `names` or `outlines` already passes those."""
        self._analysis, self._markers = analysis, markers
        self._locator = Locator(analysis)
        self._declared = DeclaredProbes(self._locator)
        self._names, self._outlines = names or FunctionNames(analysis.elf), outlines or Outlines(analysis)

    @functools.cached_property
    def _functions(self) -> FunctionProbes:
        finder = self.boundary_finder(self._analysis, self._outlines, self._locator, nop_addresses(self._markers))
        return FunctionProbes(self._analysis, self._names, self._locator, finder)

    def in_order_of_readiness(self, keys: Iterable[ProbeKey]) -> Iterator[ProbeKey]:
        """Yield some keys. While a thread outlines functions, those that would have to wait for its end come last."""
        later, place, would_wait = [], None, False
        for key in keys:
            if key.place != place and key.kind.is_function and isinstance(key.place, str):
                place, symbols = key.place, self._names.named(key.place)
                would_wait = len(symbols) != 1 or self._outlines.would_wait(symbols[0].start)
            if would_wait:
                later.append(key)
            else:
                yield key
        yield from later

    def declared(self, declaration: Declaration) -> Probe:
        """Return a USDT probe, or a hook that is declared like one."""
        return self._declared.probe(declaration)

    def function(self, key: ProbeKey) -> Probe:
        """Return the entry or the return probe of a function or of a tail target."""
        return self._functions.probe(key)

    def line(self, key: ProbeKey) -> Probe:
        """Return the probe of a source line."""
        from markpatch.probes.source_lines import line_probe

        return line_probe(self._analysis, self._locator, key)

    def import_at(self, address: int) -> str | None:
        """Return the name of the function that a PLT entry or a GOT slot leads to, or None for another address."""
        elf = self._analysis.elf
        if not elf.is_code(address):
            return elf.import_in_slot(address)
        if not elf.is_in_plt(address):
            return None
        from markpatch.analysis.plt import import_behind

        return import_behind(self._analysis, elf.architecture.instruction_sets[0].name, address)

    def forget(self) -> None:
        """Drop the code that has been cached, to free memory."""
        if "_functions" in vars(self):
            self._functions.forget()

    def hook_at_entry(self, key: ProbeKey, pointer: int) -> Probe:
        """Return a hook that gets the arguments of the function at a pointer."""
        return self._functions.hook_at_entry(key, pointer)

    def print_guard(self) -> Probe:
        """Return the hook that takes each line from an earlier release's built-in probe."""
        return print_guard(self._locator, self._markers)
