"""Large generated programs, which are kept between runs."""

import random
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path

from benchmarks.tools import PROGRAMS, WORK, build, cached

POSTGRES = Path("/usr/lib/postgresql/15/bin")
SYMBOLS = 200_000
LARGE_BYTES = 130_000_000

_PER_FILE = 500
_FUNCTION = """int work_{n}(int id, const char *path)
{{
    MARK(step_{n}, "id=%d path=%s", id + {n}, path);
    return id * 3 + path[0];
}}
"""
_PROBED_FUNCTION = """int work_{n}(int id, const char *path)
{{
    STAP_PROBE2(bench, step_{n}, id + {n}, path);
    return id * 3 + path[0];
}}
"""
_KINDS = {"markers": ("markpatch.h", _FUNCTION), "probes": ("sys/sdt.h", _PROBED_FUNCTION)}
_FILLER = """.globl filler_function_{n}
.type filler_function_{n}, %function
filler_function_{n}:
.cfi_startproc
ret
.cfi_endproc
.size filler_function_{n}, . - filler_function_{n}
"""
_STACK = '.section .note.GNU-stack, "", %progbits\n'


def _object(name: str, suffix: str, text: str) -> Path:
    def make(path: Path) -> None:
        path.with_suffix(suffix).write_text(text)
        build(path.name, "-c", path.with_suffix(suffix))

    return cached(f"{name}.o", text, make)


def _markers(count: int, kind: str = "markers") -> list[Path]:
    header, function = _KINDS[kind]

    def part(first: int) -> Path:
        last = min(first + _PER_FILE, count)
        text = f"#include <{header}>\n" + "".join(function.format(n=n) for n in range(first, last))
        return _object(f"{kind}_{first}_{last}", ".c", text)

    with ThreadPoolExecutor(cpu_count()) as pool:
        return list(pool.map(part, range(0, count, _PER_FILE)))


def _fillers() -> Path:
    return _object("fillers", ".s", "".join(_FILLER.format(n=n) for n in range(SYMBOLS)) + _STACK)


def _linked(name: str, *objects: Path) -> Path:
    main = PROGRAMS / "gaps.c"
    recipe = main.read_text() + "".join(Path(f"{path}.key").read_text() for path in objects)
    return cached(name, recipe, lambda path: build(path.name, main, *objects))


def many_markers(count: int) -> Path:
    """A program that reports its own pauses, with a function and one site for each marker, none of them ever hit."""
    return _linked(f"markers_{count}", *_markers(count))


def many_probes(count: int) -> Path:
    """A program like that of `many_markers`, with USDT probes for markers."""
    return _linked(f"probes_{count}", *_markers(count, "probes"))


def many_symbols() -> Path:
    return _linked("symbols", *_markers(100), _fillers())


def large_file() -> Path:
    size = LARGE_BYTES - many_symbols().stat().st_size

    def make(path: Path) -> None:
        data, source = WORK / "padding.bin", path.with_suffix(".s")
        data.write_bytes(random.Random(0).randbytes(size))
        source.write_text(f'.section .rodata\n.incbin "{data}"\n{_STACK}')
        build(path.name, "-c", source)
        data.unlink()

    return _linked("large", *_markers(100), _fillers(), cached("padding.o", str(size), make))
