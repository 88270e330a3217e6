"""Figures, their targets, and the page that shows them."""

import operator
import os
import platform
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from benchmarks.tools import CannotRun, attempt, run

Figure = float | CannotRun

_BEGIN, _END = "<!-- results: written by make bench -->", "<!-- end of results -->"
_RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
_PACKAGES = "clang-19", "binutils", "gdb", "valgrind", "systemtap-sdt-dev", "bpftrace", "lttng-tools", "uftrace"


@dataclass(frozen=True)
class Target:
    relation: str
    bound: float
    of_ratio: bool = True


def faster(times: float) -> Target:
    return Target("at least", times)


def grows(times: float) -> Target:
    return Target("at most", times)


@dataclass(frozen=True)
class Row:
    measure: str
    ours: Figure
    unit: str
    peer: str = ""
    theirs: Figure | None = None
    target: Target | None = None
    inverted: bool = False  # the ratio is markpatch's figure over the other

    @property
    def ratio(self) -> float | None:
        if isinstance(self.ours, CannotRun) or self.theirs is None or isinstance(self.theirs, CannotRun):
            return None
        above, below = (self.ours, self.theirs) if self.inverted else (self.theirs, self.ours)
        return above / below if below > 0 else None

    @property
    def verdict(self) -> str:
        if isinstance(self.ours, CannotRun):
            return f"not run: {self.ours}"
        words = []
        if self.target and (value := self.ratio if self.target.of_ratio else self.ours) is not None:
            words.append("holds" if _RELATIONS[self.target.relation](value, self.target.bound) else "**missed**")
        if isinstance(self.theirs, CannotRun):
            words.append(f"{'peer ' if words else ''}not run: {self.theirs}")
        return "; ".join(words)

    def cells(self) -> list[str]:
        target = ""
        if self.target:
            unit = "x" if self.target.of_ratio else f" {self.unit}"
            target = f"{self.target.relation} {self.target.bound:g}{unit}".strip()
        peer = ": ".join(filter(None, [self.peer, self._shown(self.theirs)]))
        ratio = "" if self.ratio is None else f"{_number(self.ratio)}x"
        return [self.measure, self._shown(self.ours), peer, ratio, target, self.verdict]

    def _shown(self, figure: Figure | None) -> str:
        return "" if figure is None or isinstance(figure, CannotRun) else f"{_number(figure)} {self.unit}".strip()


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    method: str
    rows: list[Row]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(sections: list[Section]) -> str:
    lines = ["| measure | markpatch | beside | ratio | target | result |", "|---|---|---|---|---|---|"]
    for section in sections:
        lines += ["| " + " | ".join(cell.replace("|", r"\|") for cell in row.cells()) + " |" for row in section.rows]
    return "\n".join(lines)


def hardware() -> str:
    processors = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", processors, re.MULTILINE)
    cores = len(set(re.findall(r"^physical id\s*: (\d+).*?^core id\s*: (\d+)", processors, re.MULTILINE | re.DOTALL)))
    shared = f" on {cores} core{'s' * (cores > 1)}" if cores else ""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = [f"Python {platform.python_version()}", f"gcc {run('gcc', '-dumpfullversion').stdout.strip()}"]
    for package in _PACKAGES:
        found = attempt(run, "dpkg-query", "-W", "-f", "${source:Upstream-Version}", package)
        versions += [] if isinstance(found, CannotRun) or not found.stdout else [f"{package} {found.stdout}"]
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} CPUs{shared}"
        f"{', in a virtual machine' if 'hypervisor' in processors else ''}, {memory:.0f} GiB, "
        f"Linux {platform.release().partition('-')[0]}. {', '.join(versions)}."
    )


def _filled(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 118, break_on_hyphens=False, break_long_words=False)


def rewrite(page: Path, sections: list[Section]) -> None:
    before, rest = page.read_text().split(_BEGIN)
    _, after = rest.split(_END)
    methods = [_filled(f"**{s.title}** (`{s.name}`). {s.method}") for s in sections]
    parts = [_BEGIN, table(sections), "## Hardware", _filled(hardware()), "## Method", *methods, _END]
    page.write_text(before + "\n\n".join(parts) + after)
