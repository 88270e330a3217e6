"""The tactic for a one-byte return that other code follows at once, such as an empty function without padding.

No jump fits there. So the return becomes a one-byte push of the stack pointer, the *mark*, and runs on into a site at
the next instruction. That site's trampoline looks at the top of the stack, and sends a marked thread to the return's
own trampoline. The next instruction must have a return address on top of the stack, which never looks like a mark.
Any number of returns in a row can each leave a mark.
"""

from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.elf.objects import ObjectFile
from markpatch.patching.claims import PatchSite
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.site_finder import SiteFinder
from markpatch.patching.tactics.search import searched_site


def fall_into_next_site(finder: SiteFinder, address: int) -> None:
    """Claim a one-byte return and those that follow it, up to the first instruction that can have a jump."""
    elf, claims = finder.code_map.elf, finder.claims
    if isinstance(elf, ObjectFile) and elf.is_kernel_module:
        raise CannotPatchError("the kernel's unwind tables cannot describe a mark")
    sites: list[PatchSite] = []
    while True:
        site = _marking_site(finder, address)
        assert site.falls_into is not None
        sites.append(site)
        address = site.falls_into
        if _has_jump_or_mark(finder, address):
            break
    for site in reversed(sites):
        claims.add(site)


def _marking_site(finder: SiteFinder, address: int) -> PatchSite:
    """Return the site for a one-byte return, or raise CannotPatchError."""
    function, code, index = finder.locate_movable(address)
    lone_return, mark = code[index], ENCODERS[function.isa].stack_mark
    if mark is None or lone_return.transfer is not Transfer.RETURN or len(lone_return.code) != len(mark):
        raise CannotPatchError("it is not a one-byte return")
    if address in finder.claims.overwritten or not finder.code_map.elf.keeps_distance(address, lone_return.end):
        raise CannotPatchError("it cannot run on into the next instruction")
    if finder.need_at(address).reads_locals and any(instruction.stores for instruction in code):
        raise CannotPatchError("a mark could overwrite a variable in the red zone")
    following = _instruction_on_bare_stack(finder, lone_return.end)
    if following.traits & Trait.LANDING_PAD and following.address not in finder.needs:
        following = _instruction_on_bare_stack(finder, following.end)
    finder.check_intact(address, following.address)
    return PatchSite((lone_return,), falls_into=following.address)


def _instruction_on_bare_stack(finder: SiteFinder, address: int) -> Instruction:
    """Return an instruction at which the top of the stack is a return address. Raises CannotPatchError."""
    function, code, index = finder.locate(address)
    depth = finder.code_map.program.stack_depth(address)
    is_entry = code[index] == finder.code_map.first_insertable(finder.locate(function.entry))
    if depth == ISAS[function.isa].pointer_size or (depth is None and (is_entry or address == function.entry)):
        return code[index]
    raise CannotPatchError(f"the top of the stack is not known at {address:#x}")


def _has_jump_or_mark(finder: SiteFinder, address: int) -> bool:
    """Return whether an instruction starts a site that can be fallen into. If it does not, try to claim one."""
    if (site := finder.claims.site_starting_at(address)) and not site.calls_trampoline:
        return True
    try:
        searched_site(finder, address, must_start=True)
    except CannotPatchError:
        return False
    return True
