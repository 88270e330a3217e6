import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import Row, Target
from benchmarks.tools import PROGRAMS, WORK, CannotRun, build, run

TITLE = "Off sites in a real program"
METHOD = """Debian's source of Duktape, a JavaScript interpreter, is built at `-O2` with each kind of site and with
none. A site stands first in each of 16 of its busiest functions, leaf functions among them, and passes two of the
function's parameters. callgrind counts the instructions of a script that recurses, fills objects, sorts and converts
JSON, with the interpreter's random seeds fixed. The figure is what the sites add to the whole run."""

_SOURCE = Path("/usr/share/duktape/duktape.c")
_MARKED = {
    "duk__get_own_propdesc_raw": "obj, key",
    "duk_hobject_getprop": "tv_obj, tv_key",
    "duk_hobject_find_entry": "obj, key",
    "duk__handle_call_raw": "idx_func, call_flags",
    "duk_remove": "thr, idx",
    "duk_set_top_unsafe": "thr, idx",
    "duk__get_identifier_reference": "env, name",
    "duk_push_tval": "thr, tv",
    "duk_hobject_realloc_props": "obj, new_e_size",
    "duk_heap_strtable_intern": "str, blen",
    "duk_hobject_putprop": "tv_obj, tv_key",
    "duk__mark_heaphdr": "heap, h",
    "duk__getvar_helper": "env, name",
    "duk_replace": "thr, to_idx",
    "duk__to_primitive_helper": "idx, hint",
    "duk__numconv_parse_raw": "radix, flags",
}
_SEEDS = "(duk_uintptr_t) res;", "duk_time_get_ecmascript_time(res->heap_thread);"


class _Run(NamedTuple):
    instructions: int
    output: str


def _marked_source() -> Path:
    if not _SOURCE.exists():
        raise CannotRun("duktape-dev is not installed")
    text = _SOURCE.read_text()
    for seed in _SEEDS:
        text = text.replace(seed, "1;")
    for function, arguments in _MARKED.items():
        definition = rf"^DUK_[^;{{}}()]*\b{function}\([^;{{}}]*\) {{"
        text, count = re.subn(definition, rf"\g<0> SITE({arguments});", text, flags=re.MULTILINE)
        if not count:
            raise CannotRun(f"{_SOURCE} has no function {function}")
    marked = WORK / "duktape.c"
    marked.write_text(f'#include "site.h"\n{text}')
    return marked


def _run(source: Path, cc: str, site: str) -> _Run:
    inputs = f"-I{_SOURCE.parent}", source, PROGRAMS / "interpreter.c", "-lm"
    program = build(f"interpreter_{cc}_{site.lower()}", f"-DSITE_{site}", *inputs, cc=cc)
    done = run("valgrind", "--tool=callgrind", f"--callgrind-out-file={WORK}/callgrind.out", program)
    return _Run(int(re.findall(r"Collected : (\d+)", done.stderr)[0]), done.stdout)


def rows() -> Iterator[Row]:
    source = _marked_source()
    for cc in "gcc", "clang-19":
        bare, ours, theirs = (_run(source, cc, site) for site in ("NONE", "MARK", "SDT"))
        if not bare.output == ours.output == theirs.output:
            raise CannotRun(f"the interpreters that {cc} built disagree")
        added = [100 * (marked.instructions / bare.instructions - 1) for marked in (ours, theirs)]
        measure = f"instructions added to an interpreter by 16 off sites, {cc}"
        yield Row(measure, added[0], "%", "sys/sdt.h", added[1], Target("at least", 1))
