"""What becomes of the fixture matrix when LIEF adds a segment: the figures in docs/segments.md."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.tools import ROOT, WORK, run
from markpatch.elf.opening import open_linked

_FIXTURES = ROOT / "fixtures"
_TRIPLES = {"x86_64": "x86_64-linux-gnu", "i386": "i686-linux-gnu", "aarch64": "aarch64-linux-gnu"}
_ADD_SEGMENT = """import sys, lief
binary, segment = lief.parse(sys.argv[1]), lief.ELF.Segment()
segment.type, segment.flags = segment.TYPE.LOAD, segment.FLAGS.R | segment.FLAGS.X
segment.content = [0] * 64
if binary.add(segment) is None:
    sys.exit(1)
binary.write(sys.argv[2])"""


def _output_of(program: Path, isa: str, libraries: Path) -> bytes | None:
    root = f"/usr/{_TRIPLES.get(isa, 'arm-linux-gnueabihf')}"
    qemu = f"qemu-{isa.replace('thumb', 'arm')}", "-L", root, "-E", f"LD_LIBRARY_PATH={root}/lib:{libraries}"
    command = ("env", f"LD_LIBRARY_PATH={libraries}") if isa == "x86_64" else qemu
    result = subprocess.run([*command, program], capture_output=True, timeout=60)
    return None if result.returncode else result.stdout


def _fate(name: str) -> str:
    run("make", "-s", "-C", _FIXTURES, f"build/{name}/server")
    original, copy, isa = _FIXTURES / "build" / name / "server", WORK / "lief.out", name.partition("-")[0]
    if subprocess.run([sys.executable, "-c", _ADD_SEGMENT, original, copy], capture_output=True).returncode:
        return "no segment is added"
    copy.chmod(0o755)
    if _output_of(copy, isa, original.parent) != _output_of(original, isa, original.parent):
        return "it no longer runs"
    before, after = (open_linked(str(path))[0].header.entry for path in (original, copy))
    return "it runs, with its code where it was" if before == after else "it runs, with its code moved"


def main() -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    names = run("make", "-s", "--no-print-directory", "-C", _FIXTURES, "matrix").stdout.split()
    for fate, count in Counter(_fate(name) for name in names if name.endswith("-nop")).most_common():
        print(f"{count:4} {fate}")


if __name__ == "__main__":
    main()
