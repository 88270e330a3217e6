"""The short cut for ordinary patch sites chooses just what the full rules choose."""

import pytest
from support.tools import ISAS, build_text

from markpatch.elf.opening import open_linked
from markpatch.patching.claims import PatchSite
from markpatch.patching.instructions import CannotPatchError, CodeMap
from markpatch.patching.site_finder import RunningCode, SiteFinder
from markpatch.patching.tactics.plain_sites import candidates

PROGRAM = "int main(void) { return 0; }"
FUNCTION_COUNT = 60


def first_candidate(finder, address):
    try:
        return next((site for site in candidates(finder, address) if isinstance(site, PatchSite)), None)
    except CannotPatchError:
        return None


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("isa", ISAS)
def test_an_evident_site_is_the_first_candidate(isa, is_running, tmp_path):
    elf, _ = open_linked(str(build_text(tmp_path, PROGRAM, "-static", isa=isa)))
    code_map = CodeMap(elf, [])
    symbols = list(elf.symbols.functions())
    functions = [
        code_map.program.function_containing(each.start) for each in symbols[:: len(symbols) // FUNCTION_COUNT]
    ]
    listings = [listing for function in functions for listing in code_map.program.listings(function)]
    addresses = sorted({instruction.address for listing in listings for instruction in listing[:60]})
    changed = set(addresses[::43])
    running = RunningCode(frozenset(addresses[::37]), lambda start, end: changed.isdisjoint(range(start, end)))
    finder = SiteFinder(code_map, running if is_running else None)
    finder.fixed.update(addresses[::41])
    finder.new_branch_targets.update(addresses[::47])
    evident = 0
    for count, address in enumerate(addresses):
        if site := finder.evident_site(address):
            evident += 1
            assert not is_running or finder.relied_on[-1] == range(site.start, site.end)
            assert vars(site) == vars(first_candidate(finder, address)), hex(address)
            if count % 7 == 0:
                finder.claims.add(site)
    assert evident > len(addresses) // 4
