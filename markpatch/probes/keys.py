"""What a probe is known by in a process."""

from typing import NamedTuple

from markpatch.patching.probes.planner import refusal_of
from markpatch.probes.functions import FRAME_MARK


class ProbeKey(NamedTuple):
    """Two traces may give one probe different formats."""

    name: str
    format: str | None

    @property
    def function(self) -> str | None:
        """The one whose entry or return it is, if it is that."""
        return self.name.rpartition(":")[0] if FRAME_MARK in (self.format or "") else None

    def refusal(self, path: str, why: str) -> tuple[str, str]:
        """The name under which it is refused, and the message. A function's two probes have one."""
        if self.function:
            return self.function, f"{path}: cannot trace the function '{self.function}': {why}"
        return self.name, refusal_of(path, self.name, why)
