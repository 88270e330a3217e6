"""The rules for flags that the marker table alone decides. The code of their sites is checked as a marker's is."""

from collections.abc import Iterator, Sequence

from markpatch.checks.findings import Finding, Reporter
from markpatch.model import Branch, Marker


def flag_findings(report: Reporter, flag: Marker, markers: Sequence[Marker]) -> Iterator[Finding]:
    """Yield the findings for one flag. `markers` are all that its file has."""
    yield from _state_findings(report, flag)
    yield from _out_of_reach(report, flag)
    if namesake := next((marker for marker in markers if marker.name == flag.name and not marker.is_flag), None):
        site = namesake.sites[0]
        place = f"{site.file}:{site.line}" if site.file else f"{site.address:#x}"
        yield report(
            "name-conflict", flag.name, flag.sites[0], f"'{flag.name}' is a flag here, and a marker at {place}"
        )


def _state_findings(report: Reporter, flag: Marker) -> Iterator[Finding]:
    """Report a flag that is on in the file: at all of its sites (left-enabled), or only at some (flag-split)."""
    on, off = ([site for site in flag.sites if site.state == state] for state in ("on", "off"))
    if on and off:
        message = f"the flag '{flag.name}' is on at {len(on)} of its {len(flag.sites)} sites"
        yield report("flag-split", flag.name, on[0], message)
    elif on:
        message = f"the flag '{flag.name}' is switched on in the file"
        yield report("left-enabled", flag.name, on[0], message, consequence="Every run takes the flag's other branch")


def _out_of_reach(report: Reporter, flag: Marker) -> Iterator[Finding]:
    """Report the sites whose instruction cannot become a branch to the code for a flag that is on."""
    for site in flag.sites:
        if isinstance(site.switch, Branch) and site.switch.on is None:
            yield report(
                "bad-target",
                flag.name,
                site,
                f"the target of the flag '{flag.name}' is out of a branch's reach",
                consequence="The flag cannot be switched on",
                fix="build the file with MARK_SLOTS, or all of it for the instruction set of this function",
            )
