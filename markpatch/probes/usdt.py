"""USDT notes as a source of probes. markpatch declares its own hooks in the same form."""

import functools
from collections.abc import Sequence

from markpatch.arch import ISAS
from markpatch.classes import NamedTuple
from markpatch.elf.headers import PF_W
from markpatch.model import IsaName, Marker, Memory, Operand, Site
from markpatch.printf import conversions
from markpatch.probes.fields import MOST_FIELDS, UNKNOWN, Field, FieldType, Location, argument_name
from markpatch.probes.formats import default_formats, fit_format
from markpatch.probes.locations import Locator
from markpatch.probes.probe import Probe, ProbeKind, ProbePoint, Report, UnpatchableError

_default_formats = functools.lru_cache(maxsize=1024)(default_formats)
_fit_format = functools.lru_cache(maxsize=1024)(fit_format)


class DeclaredSite(NamedTuple):
    """An instruction and its operands, as a USDT note gives them. The instruction need not be a nop."""

    address: int
    isa: IsaName
    operands: Sequence[Operand] = ()
    semaphore: int | None = None
    damage: str | None = None  # why the note is not to be trusted


class Declaration(NamedTuple):
    """What a file declares of a probe, and the format that the user wants for it. Nothing is checked yet."""

    name: str
    sites: Sequence[DeclaredSite]
    format: str | None = None  # None shows the operands as numbers
    kind: ProbeKind = ProbeKind.USDT


def declaration_of(marker: Marker, format: str | None) -> Declaration:
    """Return what a marker's USDT notes declare."""
    sites = [
        DeclaredSite(site.address, site.isa, site.usdt.operands, site.usdt.semaphore, site.damage)
        for site in marker.sites
        if site.usdt
    ]
    return Declaration(marker.name, sites, format)


class DeclaredProbes:
    """Describes the probes that one file declares."""

    def __init__(self, locator: Locator) -> None:
        self._locator = locator
        # For probes with one site whose operands mean the same anywhere. Equal operands are mostly one object, and
        # hashing them is slow, so they are known by their identity, and kept alive here.
        self._known: dict[tuple[int, IsaName, str | None], tuple[Sequence[Operand], Report]] = {}

    def probe(self, declaration: Declaration) -> Probe:
        """Return the probe with a field for each operand that its format takes. Raises UnpatchableError."""
        if len(declaration.sites) != 1:
            return self._new_probe(declaration)
        (site,) = declaration.sites
        form = id(site.operands), site.isa, declaration.format
        if known := self._known.get(form):
            self._check(site)
            point = ProbePoint(site.address, site.isa, known[1].fields, known[1].format, site.semaphore)
            return Probe(declaration.kind, declaration.name, (point,))
        probe = self._new_probe(declaration)
        if not probe.notices and not any(map(_names_symbol, site.operands)):
            self._known[form] = site.operands, Report(probe.points[0].fields, probe.points[0].format)
        return probe

    def _new_probe(self, declaration: Declaration) -> Probe:
        name, sites, pointer_size = declaration.name, declaration.sites, self._locator.elf.pointer_size
        if declaration.format is None:
            formats = _default_formats(tuple(tuple(site.operands) for site in sites), pointer_size)
        else:
            formats = [declaration.format] * len(sites)
        points, notices = [], []
        for site, format in zip(sites, formats, strict=True):
            self._check(site)
            locations, unknown = self._locator.locate_all(name, site.address, site.isa, site.operands)
            text, types = _fit_format(format, tuple(site.operands), pointer_size, frozenset(unknown))
            fields = _fields(tuple(types), tuple(map(locations.get, range(len(types)))))
            points.append(ProbePoint(site.address, site.isa, fields, text, site.semaphore))
            if unknown:
                wanted = {argument.number for conversion in conversions(format) for argument in conversion.arguments}
                notices += [notice for index, notice in unknown.items() if index in wanted]
        return Probe(declaration.kind, name, tuple(points), tuple(dict.fromkeys(notices)))

    def _check(self, site: DeclaredSite) -> None:
        if why := _obstacle(self._locator, site):
            raise UnpatchableError(f"at {site.address:#x}, {why}")


def _names_symbol(operand: Operand) -> bool:
    """Return whether an operand has a symbol. Only then may its location depend on the address of its site."""
    return isinstance(operand.place, Memory) and operand.place.symbol is not None


@functools.lru_cache(maxsize=1024)
def _fields(types: tuple[FieldType, ...], locations: tuple[Location | None, ...]) -> tuple[Field, ...]:
    """Return a field for each operand. Sites whose operands are alike share the result."""
    return tuple(
        Field(argument_name(index), field_type, None if field_type == UNKNOWN else locations[index])
        for index, field_type in enumerate(types)
    )


def _obstacle(locator: Locator, site: DeclaredSite) -> str | None:
    """Return why a site cannot be a probe point, or None if it can."""
    if site.damage:
        return site.damage
    if len(site.operands) > MOST_FIELDS:
        return f"it has more than {MOST_FIELDS} operands"
    if site.semaphore and not locator.elf.holds(site.semaphore, 2, PF_W):
        return "its semaphore is not in the file's writable data"
    return locator.obstacle(site.address, site.isa)


def was_patched_with(site: Site, text: str) -> bool:
    """Return whether a patched site has this format, but for what `fit_format` did about its unknown operands."""
    if site.format == text or site.format is None or site.usdt is None:
        return site.format == text
    hidden = {
        conversion.value.number
        for conversion in conversions(site.format)
        if (conversion.precision, conversion.letter) == (0, "s")
    }
    try:
        return fit_format(text, site.usdt.operands, ISAS[site.isa].pointer_size, hidden).text == site.format
    except UnpatchableError:
        return False
