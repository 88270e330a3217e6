"""The layout of a named patch: what each piece of its added code is for. A trace needs that to follow a call.

It is stored in the patch's record, in a file and in a process alike (docs/formats.md), so it survives `strip`.
"""

from collections.abc import Sequence
from typing import Any

from markpatch.classes import NamedTuple


class AddedFunction(NamedTuple):
    """A function of a fix, or one that markpatch has made to go with it."""

    name: str
    pointer: int  # with its mode bit
    size: int


class MovedSite(NamedTuple):
    """A patch site, and the trampoline that runs in its place."""

    site: range  # the bytes of the displaced instructions
    relay: int | None  # the long jump that the site's short one leads to
    code: range  # the trampoline
    stand_ins: dict[int, tuple[int, int]]  # for each of its instructions: the one it stands for, and the bytes pushed
    copies: dict[int, int]  # for each displaced instruction, where its copy or its replacement starts
    user_code: Sequence[range]  # the user's own assembly


class WrapperRoute(NamedTuple):
    """The way from a wrapped function to its wrapper, and back to the original. Pointers have their mode bits."""

    name: str
    entry: int | None  # None if the file only imports the function
    wrapper: int
    destinations: Sequence[int]  # a call goes on to one of these: the wrapper, or a thunk that calls it
    original: int  # where `__real_F` leads


class PatchLayout(NamedTuple):
    """The added code of one patch in one file."""

    moved_sites: Sequence[MovedSite] = ()
    functions: Sequence[AddedFunction] = ()  # other than the trampolines
    routes: Sequence[WrapperRoute] = ()
    mappings: Sequence[tuple[int, str]] = ()  # the address and the letter of each mapping symbol of the fixes

    def stored(self) -> dict[str, Any]:
        """Return the layout as JSON data."""
        sites = [
            {
                "site": _bounds(site),
                "relay": relay,
                "code": _bounds(code),
                "stand_ins": [[at - code.start, to - site.start, pushed] for at, (to, pushed) in stand_ins.items()],
                "copies": [[original - site.start, at - code.start] for original, at in copies.items()],
                "user_code": list(map(_bounds, user_code)),
            }
            for site, relay, code, stand_ins, copies, user_code in self.moved_sites
        ]
        return {"sites": sites, "functions": self.functions, "routes": self.routes, "mappings": self.mappings}


def read_layout(stored: Any, pointer_size: int) -> PatchLayout:
    """Read what `PatchLayout.stored` gave. Raises LookupError, TypeError or ValueError if it is damaged.

    A process can have added code below its module's address 0. Such addresses wrap around, as a processor's do.
    """

    def address(number: Any) -> int:
        return range(number, number + 1).start % (1 << 8 * pointer_size)

    def span(bounds: Any) -> range:
        return range(address(bounds[0]), address(bounds[0]) + len(range(*bounds)))

    def moved_site(fields: Any) -> MovedSite:
        site, code = span(fields["site"]), span(fields["code"])
        return MovedSite(
            site,
            None if fields["relay"] is None else address(fields["relay"]),
            code,
            {code[at]: (address(site.start + to), int(pushed)) for at, to, pushed in fields["stand_ins"]},
            {site[original]: address(code.start + at) for original, at in fields["copies"]},
            list(map(span, fields["user_code"])),
        )

    routes = [
        WrapperRoute(str(name), entry and address(entry), address(wrapper), [*map(address, onward)], address(original))
        for name, entry, wrapper, onward, original in stored["routes"]
    ]
    return PatchLayout(
        list(map(moved_site, stored["sites"])),
        [AddedFunction(str(name), address(pointer), address(size)) for name, pointer, size in stored["functions"]],
        routes,
        [(address(at), str(letter)) for at, letter in stored["mappings"]],
    )


def _bounds(span: range) -> list[int]:
    return [span.start, span.stop]
