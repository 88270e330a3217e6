"""Describes the added code of a named patch once that has been written, for its record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from markpatch.elf.file import TRAMPOLINE_PREFIX
from markpatch.elf.patch_layout import AddedFunction, MovedSite, PatchLayout, WrapperRoute
from markpatch.patching.claims import PatchSite
from markpatch.patching.planner import Plan
from markpatch.patching.target import CodeSpace
from markpatch.patching.trampolines import AppliedPlan

if TYPE_CHECKING:
    from markpatch.patching.wrappers.wrapper_set import PlacedWrapper


def layout_of(
    plan: Plan,
    applied: AppliedPlan,
    space: CodeSpace,
    wrappers: Sequence[PlacedWrapper],
    mappings: Sequence[tuple[int, str]],
) -> PatchLayout:
    """Return the layout of a patch, all of whose code is in `space`. `mappings` are those of its fixes."""
    functions = (AddedFunction(*symbol) for symbol in space.added_symbols())
    return PatchLayout(
        [_moved_site(site, applied) for site in sorted(plan.claims.sites, key=lambda site: site.start)],
        [function for function in functions if function.size and not function.name.startswith(TRAMPOLINE_PREFIX)],
        [
            WrapperRoute(it.name, it.function.entry if it.function else None, it.wrapper, it.destinations, it.original)
            for it in wrappers
        ],
        mappings,
    )


def _moved_site(site: PatchSite, applied: AppliedPlan) -> MovedSite:
    trampoline = applied.trampolines[site.start]
    code = range(trampoline.start, trampoline.start + trampoline.size)
    return MovedSite(
        range(site.start, site.end),
        site.relay,
        code,
        {code.start + at: (site.start + original, pushed) for at, original, pushed, _ in trampoline.rows},
        {instruction.address: applied.copy_of(instruction.address) for instruction in site.instructions},
        [span for span in applied.user_code if span.start in code],
    )
