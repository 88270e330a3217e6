"""diff, on real builds and on their manifests."""

import json

import pytest
from support.schemas import validated
from support.tools import FIXTURES, build, build_text, cli

import markpatch
from markpatch.names import bare_name

MARKER = 'MARK(hit, "%d", n);'


def source(helper="", f="", g="", above="", once=False):
    return f"""#include <markpatch.h>
    {above}
    static inline int helper(int n) {{ {helper} return n + 1; }}
    __attribute__((noinline)) int f(int n) {{ {f} return helper(n) * 3; }}
    __attribute__((noinline)) int g(int n) {{ {g} return {"n" if once else "helper(n)"} * 5; }}
    int main(int n, char **words) {{ (void)words; return f(n) + g(n); }}
    """


def saved(program):
    path = program.with_suffix(".json")
    path.write_text(cli("list", "--json", program).out)
    validated("list", path.read_text())
    return path


def changes(old, new):
    status, out, _ = cli("diff", "--json", old, new)
    found = validated("diff", out)["changes"]
    assert status == any(change["breaking"] for change in found)
    return [(change["marker"], change["change"]) for change in found]


@pytest.fixture
def make(tmp_path):
    names = iter(range(100))
    return lambda text, *flags, **options: build_text(tmp_path, text, *flags, name=f"v{next(names)}", **options)


def unit(text):
    return '#line 1 "app.c"\n' + text


def test_each_kind_of_change(make):
    old = make(unit(source(f='MARK(gone, ""); MARK(typed, "%d", n); MARK(roams, "");')), "-O2")
    new = make(unit(source(f='MARK(typed, "%x", n); MARK(fresh, "");', g='MARK(roams, "");')), "-O2")
    expected = [("fresh", "added"), ("gone", "removed"), ("roams", "moved"), ("typed", "retyped")]
    assert changes(old, new) == changes(saved(old), new) == changes(saved(old), saved(new)) == expected
    assert cli("diff", old, new).out.splitlines()[2:] == ["moved    roams: f -> g", 'retyped  typed: "%d" -> "%x"']
    assert changes(make(source()), old) == [("gone", "added"), ("roams", "added"), ("typed", "added")]


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize("debug", [("-g0", "-g0"), ("-g", "-g"), ("-g", "-g0"), ("-g0", "-g")])
@pytest.mark.parametrize(("cc", "suffix"), [("gcc", ".c"), ("clang", ".c"), ("gcc", ".cpp"), ("clang", ".cpp")])
def test_inlining_is_no_move(cc, suffix, debug, once, make):
    old = make(unit(source(MARKER, once=once)), "-O0", debug[0], cc=cc, suffix=suffix)
    new = make(unit(source(MARKER, above="\n\n", once=once)), "-O2", debug[1], cc=cc, suffix=suffix)
    (marker,) = markpatch.list_markers(new)[0].markers
    assert not any("helper" in site.function for site in marker.sites)
    assert changes(old, new) == changes(new, old) == changes(saved(new), saved(old)) == []


@pytest.mark.parametrize("debug", ["-g0", "-g"])
def test_templates_lambdas_and_constructors(debug, tmp_path):
    sources = sorted((FIXTURES / "header").glob("copies*.cpp"))
    old, new = (build(tmp_path / f"app{level}", *sources, level, debug) for level in ("-O0", "-O2"))
    assert changes(old, new) == changes(new, old) == []


@pytest.mark.parametrize("flags", [["-O0"], ["-O2", "-g"]])
def test_a_move_from_a_helper_to_its_caller(flags, make):
    old, new = make(unit(source(MARKER)), *flags), make(unit(source(f=MARKER)), *flags)
    assert changes(old, new) == changes(saved(new), saved(old)) == [("hit", "moved")]


def test_a_renamed_function_is_shown_demangled(make):
    old = make(unit(source(f=MARKER)), suffix=".cpp")
    new = make(unit(source(f=MARKER).replace(" f(", " other(")), suffix=".cpp")
    assert cli("diff", old, new).out == "moved    hit: f(int) -> other(int)\n"


def test_a_stripped_build_has_not_moved(make):
    assert changes(make(source(f=MARKER)), make(source(f=MARKER), "-O2", "-s", "-DMARK_SLOTS")) == []


def test_usdt_sizes(make):
    old = make(unit(source(f=MARKER)), "-DMARK_USDT")
    new = make(unit(source(f='MARK(hit, "%ld", (long)n);')), "-DMARK_USDT")
    assert markpatch.diff(old, new)[1] == markpatch.Change("mark:hit", "retyped", ("(-4)",), ("(-8)",))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(("function", "expected"), [("f.isra.0", []), (None, []), ("h", [("hit", "moved")])])
def test_a_minimal_manifest(encoding, function, expected, make, tmp_path):
    site = {"address": 1, "isa": "arm", "function": function, "file": None, "line": None}
    marker = {"name": "hit", "layout": "nop", "state": "off", "format": "%d", "sites": [site]}
    text = json.dumps({"schema": 1, "files": [{"path": "app", "markers": [marker]}]}, indent=2)
    (tmp_path / "old.json").write_text(text, encoding=encoding, newline="\r\n")
    assert changes(tmp_path / "old.json", make(source(f=MARKER))) == expected


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b'{"schema": 1,', "line 1"),
        (b"\x80\x81\x82\x83", "not UTF-8"),
        (b"[" * 500_000, "too deep"),
        (b"[]", "the top level must be an object"),
        (b'{"schema": 2}', "upgrade markpatch"),
        (b'{"schema": 1, "changes": []}', "files must be a list"),
        (b'{"schema": 1, "files": [{"markers": [{"name": 3}]}]}', "files[0].markers[0].name must be a string"),
        (b"\x7fELF", "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_manifests(data, cause, tmp_path):
    (path := tmp_path / "bad.json").write_bytes(data)
    status, out, message = cli("diff", path, path)
    assert (status, out) == (2, "") and str(path) in message and cause in message


@pytest.mark.parametrize(
    ("function", "bare"),
    [
        ("void ns::Box<std::pair<int, int> >::put<char>(char) const", "ns::Box::put"),
        ("(anonymous namespace)::name[abi:cxx11]()", "name"),
        ("f(int)::{lambda(int)#1}::operator()(int) const", "f"),
        ("main::'lambda'(int)::operator()(int) const", "main"),
        ("main::$_0::operator()(int) const", "main"),
        ("Box::operator()(int)", "Box::operator()"),
        ("Box<int>::operator<<(int)", "Box::operator<<"),
    ],
)
def test_bare_names(function, bare):
    assert bare_name(function) == bare_name(bare) == bare
