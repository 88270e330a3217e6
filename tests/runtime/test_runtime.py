"""mark_attach and mark_detach in real programs, and the verb that builds them."""

import functools
import os
import shlex

import pytest
from support.tools import (
    FIXTURES,
    ISAS,
    ROOT,
    build,
    build_runtime,
    build_text,
    capture,
    check,
    cli,
    compiler,
    launcher,
    need,
    run,
    switched_on,
)

SOURCES = FIXTURES / "runtime"
LAYOUTS = {"nop": [], "slot": ["-DMARK_SLOTS"]}
CASES = ["any_order", "errors", "formats", "nested", "threads", "waiting_and_fork", "libraries"]
FALLBACK = {**os.environ, "MARKPATCH_NO_MEMBARRIER": "1"}

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def toolchain(sanitizer):
    return ("clang19", [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]) if sanitizer else ("gcc", [])


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    @functools.cache
    def built(isa, sanitizer):
        cc, flags = toolchain(sanitizer)
        return build_runtime(tmp_path_factory.mktemp("runtime"), isa, cc, *flags)

    return lambda isa="x86_64", sanitizer=None: built(isa, sanitizer)


@pytest.fixture(scope="module")
def program(runtime, tmp_path_factory):
    @functools.cache
    def built(name, layout, isa, sanitizer):
        cc, flags = toolchain(sanitizer)
        if name == "plugin":
            flags += ["-shared", "-fPIC"]
        elif sanitizer:
            flags += ["-DKEPT=1", str(runtime(isa, sanitizer) / "libmarkpatch.a")]
        else:
            flags += shared(runtime(isa))
        output = tmp_path_factory.mktemp(name) / name
        return build(output, SOURCES / f"{name}.c", "-O1", "-pthread", *LAYOUTS[layout], *flags, isa=isa, cc=cc)

    return lambda name, layout, isa="x86_64", sanitizer=None: built(name, layout, isa, sanitizer)


def shared(directory):
    return [f"-L{directory}", f"-Wl,-rpath,{directory}", "-lmarkpatch"]


def passes(*arguments, **options):
    result = run(*arguments, timeout=60, **options)
    assert (result.returncode, result.stdout, result.stderr) == (0, "ok\n", "")


def survives_stress(path, rounds, **options):
    result = run(path, rounds, **options)
    assert (result.returncode, result.stderr) == (0, "")
    done, checked = map(int, result.stdout.split())
    assert done == rounds and checked >= 40


@each_layout
@pytest.mark.parametrize("isa", ISAS)
def test_no_late_call_and_no_lost_hit(program, isa, layout):
    # With its translated blocks chained, qemu 7.2 sometimes misses a rewritten site (docs/testing.md).
    unchained = {**os.environ, "QEMU_LOG": "nochain"}
    survives_stress(program("stress", layout, isa), 200 if launcher(isa) else 10_000, isa=isa, env=unchained)


def test_stress_without_membarrier(program):
    survives_stress(program("stress", "nop"), 1000, env=FALLBACK)


@pytest.mark.parametrize(("sanitizer", "environment"), [("thread", FALLBACK), ("address", None)], ids=["tsan", "asan"])
def test_sanitizers_are_clean(program, sanitizer, environment):
    for layout in LAYOUTS:
        survives_stress(program("stress", layout, sanitizer=sanitizer), 200, env=environment)
    for case in CASES:
        passes(program("cases", "nop", sanitizer=sanitizer), case, program("plugin", "nop"), env=environment)


@each_layout
@pytest.mark.parametrize("case", [*CASES, "unwritable", "unwritable_later"])
def test_behaviour(program, case, layout):
    passes(program("cases", layout), case, program("plugin", layout))


@pytest.mark.parametrize("isa", ISAS[1:])
def test_behaviour_on_other_instruction_sets(program, isa):
    for case in ("any_order", "formats", "nested", "libraries"):
        passes(program("cases", "nop", isa), case, program("plugin", "nop", isa), isa=isa)


@each_layout
@pytest.mark.parametrize("inline", [False, True])
def test_a_marker_that_the_tool_wants_stays_on(program, layout, inline):
    switched = switched_on(program("cases", layout), "wanted", inline=inline, despite_seccomp=True)
    result = run(switched, "shared_with_tool")
    assert result.stdout == ("inline %d\n" * 3 if inline else "") + "ok\n"
    assert result.stderr == ("" if inline else "wanted: 1\nwanted: 2\nwanted: 3\n")


def test_watching_and_detaching_by_match(runtime, program, tmp_path):
    flags = [f"-I{ROOT}/c_src/runtime", str(runtime() / "libmarkpatch.a")]
    passes(build(tmp_path / "watching", SOURCES / "watching.c", *flags), program("plugin", "nop"))


@pytest.mark.parametrize("ld", ["bfd", "lld"])
def test_a_static_runtime_is_found_after_gc_sections(runtime, program, tmp_path, ld):
    archive = str(runtime() / "libmarkpatch.a")
    path = build(tmp_path / "cases", SOURCES / "cases.c", archive, "-Wl,--gc-sections", "-s", ld=ld)
    passes(path, "libraries", program("plugin", "nop"))


def test_a_fully_static_program(runtime, tmp_path):
    archive = str(runtime() / "libmarkpatch.a")
    passes(build(tmp_path / "cases", SOURCES / "cases.c", archive, "-static", "-DSTATIC"), "any_order")


def test_a_preloaded_probe_counts_sites_and_sees_constructors(runtime, tmp_path):
    library = build(tmp_path / "probe.so", SOURCES / "preloaded.c", "-shared", "-fPIC", *shared(runtime()))
    path = build_text(tmp_path, "int main(void) { return 0; }", SOURCES / "plugin.c")
    output = check(path, env={**os.environ, "LD_PRELOAD": str(library)})
    assert output == "sites 1\nprobe plugin 100\nprobe plugin 1000\n"


def test_pkg_config_gives_all_that_a_program_needs(runtime, tmp_path):
    need("pkg-config")
    environment = {**os.environ, "PKG_CONFIG_PATH": str(runtime()), "LD_LIBRARY_PATH": str(runtime())}
    flags = shlex.split(check("pkg-config", "--cflags", "--libs", "markpatch", env=environment))
    check(*compiler(), SOURCES / "cases.c", *flags, "-o", tmp_path / "cases")
    passes(tmp_path / "cases", "any_order", env=environment)


def test_the_library_stays_loaded_and_hides_its_internals(runtime):
    need("readelf")
    listing = capture("readelf", "-W", "-d", "--dyn-syms", runtime() / "libmarkpatch.so").stdout
    assert "NODELETE" in listing and "mark_attach" in listing
    assert {word for word in listing.split() if "markpatch_" in word} == {"markpatch_early_listener"}  # See its file.


def test_the_verb_uses_cc_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", shlex.join([*compiler(), "-O0"]))
    assert cli("runtime", "-o", tmp_path) == (0, f"{tmp_path}/libmarkpatch.so\n", "")
    assert sorted(os.listdir(tmp_path)) == ["include", "libmarkpatch.a", "libmarkpatch.so", "markpatch.pc"]


@pytest.mark.parametrize(
    ("cc", "message"),
    [("no-such-cc", "cannot run no-such-cc"), ("gcc -fno-such", "-fno-such"), ("", "empty"), ("'gcc", "cannot read")],
)
def test_a_failed_build_writes_nothing(tmp_path, cc, message):
    result = cli("runtime", "-o", tmp_path / "out", "--cc", cc)
    assert result.status == 2 and message in result.err
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("isa", ["x86_64", "aarch64", "arm"])
def test_no_stale_code_runs_where_the_stress_test_does(isa, tmp_path):
    path = build(tmp_path / "rewriting", SOURCES / "rewriting.c", "-O1", "-pthread", isa=isa)
    assert run(path, 1000, isa=isa, env={**os.environ, "QEMU_LOG": "nochain"}).stdout == "0\n"
