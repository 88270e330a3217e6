"""Finds where to probe a source line that begins with a flag's site, which must stay where it is."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from markpatch.analysis.exits import Body
from markpatch.arch.neutral import Trait, Transfer
from markpatch.probes.probe import UnpatchableError

Edges = Mapping[int, Sequence[int]]


def places_after(site: int, body: Body, switches: Edges) -> list[int]:
    """Return addresses of which each pass through a site comes to just one, off or on. Raises UnpatchableError.

    `switches` says where each site leads while it is off, and while it is on.
    """
    successors, predecessors = _successors(body, switches), defaultdict[int, set[int]](set)
    for address, following in successors.items():
        for successor in following:
            predecessors[successor].add(address)
    off, on = switches[site]
    if predecessors[off] == predecessors[on] == {site}:
        return list(dict.fromkeys([off, on]))
    branch = _branch_that_rejoins(on, off, successors)
    if branch is not None and site not in branch and all(predecessors[at] <= {site, *branch} for at in (off, *branch)):
        return [off]
    raise UnpatchableError(f"at {site:#x}, it begins with a flag's site, to whose branches other code leads as well")


def _successors(body: Body, switches: Edges) -> Edges:
    """Return what can run next after each instruction, by address. Padding that never runs is left out."""
    found: dict[int, Sequence[int]] = {}
    targets = {way for ways in switches.values() for way in ways}
    for listing in body.listings:
        is_entered = True
        for instruction in listing:
            address = instruction.address
            is_padding = instruction.traits & Trait.PADDING and address not in switches and address not in targets
            if is_padding and not is_entered and not body.jumps_to(address):
                continue
            following = [instruction.end] if instruction.falls_through else []
            if instruction.transfer is Transfer.JUMP and isinstance(instruction.target, int):
                following.append(instruction.target)
            found[address], is_entered = switches.get(address, following), instruction.falls_through
    return found


def _branch_that_rejoins(start: int, join: int, successors: Edges) -> set[int] | None:
    """Return the instructions between two addresses, or None if some path from the first does not reach the second."""
    branch, waiting = set[int](), [start]
    while waiting:
        if (address := waiting.pop()) == join or address in branch:
            continue
        if not successors.get(address):
            return None
        branch.add(address)
        waiting += successors[address]
    return branch
