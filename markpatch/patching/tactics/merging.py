"""Lets a site take over sites that were chosen earlier, whose payloads then run in its trampoline."""

from collections.abc import Sequence

from markpatch.arch.code import ENCODERS
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.arch.neutral import Instruction
from markpatch.patching.claims import Claims, PatchSite
from markpatch.patching.instructions import CannotPatchError


def with_whole_sites(claims: Claims, code: Sequence[Instruction], run: range) -> range:
    """Widen a run of indexes into `code` until it neither starts nor ends inside a site."""
    first, last = run[0], run[-1]
    if site := claims.site_over(code[first].address):
        while first > 0 and code[first].address > site.start:
            first -= 1
    if site := claims.site_over(code[last].address):
        while last + 1 < len(code) and code[last].end < site.end:
            last += 1
    return range(first, last + 1)


def remove_sites_in(claims: Claims, span: range) -> None:
    """Give up the sites in some bytes, for one that is to displace them all. Raises CannotPatchError."""
    for start in span:
        site = claims.site_starting_at(start)
        if site is None:
            continue
        # A relay in padding stays, since the relays after it rely on it to keep the padding decodable.
        is_relay_in_padding = site.relay is not None and site.relay not in span and not claims.site_over(site.relay)
        if site.end > span.stop or is_relay_in_padding or site.falls_into is not None or _is_fallen_into(claims, site):
            raise CannotPatchError(f"the code at {start:#x} is already patched")
        claims.remove(site)


def _is_fallen_into(claims: Claims, site: PatchSite) -> bool:
    """Return whether a site that is too small for any jump runs on into this one."""
    earlier = (claims.by_start.get(start) for start in range(site.start - LOOKAHEAD, site.start))
    return any(other and other.falls_into == site.start for other in earlier)


def check_keeps_relays(claims: Claims, site: PatchSite) -> None:
    """Raise CannotPatchError if a site's jump or call would overwrite a relay of the sites that it has taken over."""
    end = site.end if site.calls_trampoline else min(site.start + ENCODERS[site.isa].jump_size, site.end)
    if not claims.relays.isdisjoint(range(site.start, end)):
        raise CannotPatchError(f"the code at {site.start:#x} holds a relay")
