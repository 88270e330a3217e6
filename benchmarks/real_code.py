"""Counts the instructions that off sites add to two real interpreters, beside sys/sdt.h."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import Row, Target
from benchmarks.tools import PROGRAMS, WORK, CannotRun, build, run

TITLE = "Off sites in real programs"
METHOD = """Debian's sources of two interpreters, Lua 5.2 and Duktape, are built at `-O2` with each kind of site and
with none. A site stands first in each of their 24 and 16 busiest functions, leaf functions among them, and passes two
of the function's parameters, or its only one and a field of that. callgrind counts the instructions of a script that
recurses, fills tables, sorts and works on text, with the random seeds fixed. The figure is what the sites add to the
whole run."""

_LUA_SITES = {
    "luaV_execute": "L, L->ci",
    "luaD_precall": "func, nresults",
    "luaH_get": "t, key",
    "luaV_gettable": "t, key",
    "luaS_newlstr": "str, l",
    "luaD_poscall": "L, firstResult",
    "propagatemark": "g, g->gray",
    "luaV_settable": "t, key",
    "luaM_realloc_": "osize, nsize",
    "luaH_getn": "t, t->sizearray",
    "luaV_concat": "L, total",
    "lua_pushvalue": "L, idx",
    "luaH_newkey": "t, key",
    "luaV_lessthan": "l, r",
    "sweeplist": "p, count",
    "luaH_resize": "nasize, nhsize",
    "match": "s, p",
    "sort_comp": "a, b",
    "mainposition": "t, key",
    "lua_type": "L, idx",
    "lua_rawgeti": "idx, n",
    "match_class": "c, cl",
    "luaD_call": "func, nResults",
    "l_strcmp": "ls, rs",
}
_DUKTAPE_SITES = {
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


class _Interpreter(NamedTuple):
    name: str
    package: str
    sources: list[Path]
    sites: dict[str, str]  # the arguments of the site in each function
    seeds: tuple[str, ...]  # the ends of the statements that set one
    extra_inputs: tuple[Path, ...] = ()
    arguments: tuple[Path, ...] = ()


_INTERPRETERS = (
    _Interpreter(
        "Lua",
        "librust-lua52-sys-dev",
        [
            source
            for source in sorted(Path("/usr/share/cargo/registry").glob("lua52-sys-*/lua/src/*.c"))
            if source.stem != "luac"
        ],
        _LUA_SITES,
        ("makeseed(L);",),
        arguments=(PROGRAMS / "script.lua",),
    ),
    _Interpreter(
        "Duktape",
        "duktape-dev",
        list(Path("/usr/share/duktape").glob("duktape.c")),
        _DUKTAPE_SITES,
        ("(duk_uintptr_t) res;", "duk_time_get_ecmascript_time(res->heap_thread);"),
        extra_inputs=(PROGRAMS / "interpreter.c",),
    ),
)


class _Run(NamedTuple):
    instructions: int
    output: str


def _marked_sources(interpreter: _Interpreter) -> list[Path]:
    if not interpreter.sources:
        raise CannotRun(f"{interpreter.package} is not installed")
    missing, marked = set(interpreter.sites), []
    for source in interpreter.sources:
        text = source.read_text()
        for seed in interpreter.seeds:
            text = text.replace(seed, "1;")
        for function, arguments in interpreter.sites.items():
            definition = rf"^(?:\w[\w *]*)?\b{function} ?\([^;{{}}]*\) {{"
            text, count = re.subn(definition, rf"\g<0> SITE({arguments});", text, flags=re.MULTILINE)
            if count:
                missing.discard(function)
        marked.append(WORK / source.name)
        marked[-1].write_text(f'#include "site.h"\n{text}')
    if missing:
        raise CannotRun(f"{interpreter.name} has no function {min(missing)}")
    return marked


def _run(interpreter: _Interpreter, sources: list[Path], cc: str, site: str) -> _Run:
    inputs = f"-I{interpreter.sources[0].parent}", *sources, *interpreter.extra_inputs, "-lm"
    program = build(f"{interpreter.name}_{cc}_{site}".lower(), f"-DSITE_{site}", *inputs, cc=cc)
    callgrind = "valgrind", "--tool=callgrind", f"--callgrind-out-file={program}.callgrind"
    done = run(*callgrind, program, *interpreter.arguments)
    return _Run(int(re.findall(r"Collected : (\d+)", done.stderr)[0]), done.stdout)


def rows() -> Iterator[Row]:
    for interpreter in _INTERPRETERS:
        sources = _marked_sources(interpreter)
        for cc in "gcc", "clang-19":
            bare, ours, theirs = (_run(interpreter, sources, cc, site) for site in ("NONE", "MARK", "SDT"))
            if not bare.output == ours.output == theirs.output:
                raise CannotRun(f"the builds of {interpreter.name} by {cc} disagree")
            added = [100 * (marked.instructions / bare.instructions - 1) for marked in (ours, theirs)]
            measure = f"instructions added to {interpreter.name} by {len(interpreter.sites)} off sites, {cc}"
            yield Row(measure, added[0], "%", "sys/sdt.h", added[1], Target("at least", 1))
