"""With no names, run every comparison and rewrite docs/benchmarks.md. With names, run those and only print."""

import argparse
import compileall
import importlib
import sys
import time

from benchmarks import report
from benchmarks.tools import ROOT, WORK, CannotRun

NAMES = (
    *("off_site", "off_flag", "real_code", "hit", "usdt", "recording", "draining", "reading"),
    *("listing", "functions", "enabling", "scaling", "readiness", "stopping", "attaching", "patching", "release"),
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    chosen = parser.parse_args().names
    if unknown := [name for name in chosen if name not in NAMES]:
        parser.error(f"no comparison is named '{unknown[0]}'; there are {', '.join(NAMES)}")
    WORK.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(ROOT / "markpatch", quiet=1)  # as installing does

    sections = []
    failed = False
    for name in chosen or NAMES:
        module = importlib.import_module(f"benchmarks.{name}")
        started = time.monotonic()
        rows: list[report.Row] = []
        try:
            for row in module.rows():
                rows.append(row)
        except CannotRun as reason:
            rows.append(report.Row(module.TITLE, reason, ""))
            failed = True
        sections.append(report.Section(name, module.TITLE, module.METHOD, rows))
        print(f"{name}: {time.monotonic() - started:.1f} s", file=sys.stderr)

    print(report.table(sections))
    if not chosen:
        report.rewrite(ROOT / "docs/benchmarks.md", sections)
    return int(failed)


sys.exit(main())
