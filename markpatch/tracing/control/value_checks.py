"""Tells the user, before a trace begins, of the values that its functions cannot report."""

from collections.abc import Callable, Sequence

from markpatch.classes import dataclass
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.names import printable
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import Probe
from markpatch.tracing.events.fields import near_field


@dataclass(slots=True)
class DescribedProbe:
    """The entry or the return of a function that a trace has chosen."""

    file: ElfFile
    key: ProbeKey
    probe: Probe


def check_values(
    described: Sequence[DescribedProbe], traced: Sequence[ProbeKey], is_named_in_full: Callable[[str], bool]
) -> list[str]:
    """Return why any value is unknown in a function that was named in full. Under a glob, the `?` has to do.

    `described` are those of the `traced` functions that have such values. Raises RefusedError for a value that makes
    sense in no function, as a misspelt one does not.
    """
    notices: list[str] = []
    complaints: dict[str, dict[str, list[str]]] = {}  # by value, and then by each function that lacks it
    for each in described:
        function = each.key.function or ""
        for value, why, is_missing in each.probe.gaps:
            message = printable(f"{each.file.path}: in '{function}', '{value}' cannot be read: {why}")
            if is_missing:
                complaints.setdefault(value, {})[function] = [*each.probe.notices, message + near_field(value)]
            if is_named_in_full(function):
                notices.append(message)
    for by_function in complaints.values():
        if all(key.function in by_function for key in traced):
            raise RefusedError(*next(iter(by_function.values())))
    return notices
