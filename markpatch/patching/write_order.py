"""Orders the writes of a plan so that running code is correct after each, even if markpatch is killed there.

A site is written after the site that holds its relay, after the site that it falls into, and after each jump that leads
between its instructions has been redirected. The writes are undone in the opposite order.
"""

from collections.abc import Iterator

from markpatch.patching.claims import Claims, PatchSite
from markpatch.patching.instructions import CannotPatchError

PAGE = 4096  # the kernel may finish a write to a process up to the end of a page, and no further


def sites_in_write_order(claims: Claims) -> list[PatchSite]:
    """Return the sites but the plain ones, each after those that it depends on.

    Only in a file can some depend on each other.
    """
    sites = list(claims.sites)
    if not claims.relays and not claims.redirected:  # A site that falls into another was claimed after that.
        return sites
    ordered: list[PatchSite] = []
    seen: set[int] = set()
    entered = {site.start for address in claims.jumps_to if (site := claims.site_over(address))}
    for site in sites:
        if site.start in entered or site.relay is not None or site.falls_into is not None:
            _append_after_prerequisites(claims, site, ordered, seen)
        elif site.start not in seen:  # Most sites depend on none.
            seen.add(site.start)
            ordered.append(site)
    return ordered


def _append_after_prerequisites(claims: Claims, site: PatchSite, ordered: list[PatchSite], seen: set[int]) -> None:
    """Append the sites that one depends on, and then itself, leaving out those whose starts have been seen."""
    if site.start not in seen:
        seen.add(site.start)
        for earlier in _prerequisites(claims, site):
            _append_after_prerequisites(claims, earlier, ordered, seen)
        ordered.append(site)


def check_write_order(claims: Claims, site: PatchSite) -> None:
    """Raise CannotPatchError if a site would have to be written before itself."""
    waiting, seen = list(_prerequisites(claims, site)), set[int]()
    while waiting:
        earlier = waiting.pop()
        if earlier.start == site.start:
            raise CannotPatchError(f"no order of the writes keeps the code at {site.start:#x} running")
        if earlier.start not in seen:
            seen.add(earlier.start)
            waiting += _prerequisites(claims, earlier)


def _prerequisites(claims: Claims, site: PatchSite) -> Iterator[PatchSite]:
    """Yield the other sites that must be written before one."""
    addresses = [address for address in (site.relay, site.falls_into) if address is not None]
    for instruction in site.instructions[1:]:
        if instruction.address in claims.jumps_to:
            addresses += [jump.address for jump in claims.jumps_to[instruction.address]]
    for address in addresses:
        holder = claims.site_over(address)
        if holder and holder.start != site.start:
            yield holder
