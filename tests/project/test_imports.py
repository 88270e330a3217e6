"""A verb loads only what it needs, since importing takes most of the time of a short command."""

import ast
import sys

import pytest
from support.processes import Target
from support.tools import ROOT, build, check

from markpatch import resources
from markpatch.arch import ARCHITECTURES, architecture_of_host

PACKAGE = ROOT / "markpatch"

# Modules that are slow to import and that a plain trace, or else `--pid` or `list`, does without. Outside `cli`
# and `api`, these are the only ones that a function may import.
ON_DEMAND = (
    *("capstone", "elftools", "keystone", "lief", "pycxxfilt", "zstandard"),
    *("concurrent", "dataclasses", "decimal", "difflib", "gzip", "hashlib", "logging", "tempfile", "traceback"),
    *("markpatch.analysis.constant_scan", "markpatch.analysis.dataflow", "markpatch.analysis.unwinder_code"),
    *("markpatch.checks", "markpatch.compare", "markpatch.targets.objects", "markpatch.patching.switch"),
    *("markpatch.tracing.filter", "markpatch.tracing.control.channel_backend"),
    *("markpatch.analysis.earlier_probe", "markpatch.analysis.stripped_code", "markpatch.arch.arm.linking"),
    *("markpatch.targets.process.plain_libraries", "markpatch.targets.process.rebuilt_files"),
    "markpatch.targets.process.live_patches",
    *("markpatch.elf.patched_view", "markpatch.patching.patched_code_map", "markpatch.probes.patched_functions"),
    "markpatch.tracing.control.patch_stacks",
    *("markpatch.patching.linked_fixes", "markpatch.patching.object_fixes", "markpatch.patching.wrappers"),
    *("markpatch.patching.calls", "markpatch.patching.copies", "markpatch.patching.signatures"),
    "markpatch.analysis.function_uses",
    "markpatch.analysis.seccomp_use",
    *("markpatch.patching.payloads.rewrites", "markpatch.patching.fixes", "markpatch.targets.file.imports"),
    "markpatch.patching.probes.marker_table",
    *("markpatch.targets.unwind.index", "markpatch.demangling", "markpatch.probes.namesakes"),
    *(
        "markpatch.probes.source_lines",
        "markpatch.probes.spellings",
        "markpatch.probes.thunks",
        "markpatch.tracing.control.inlining_notices",
    ),
)
NOT_FOR_ATTACHING = "markpatch.targets.process.launch", "markpatch.targets.process.ptrace.exec_hold", "shlex"
NOT_FOR_ATTACHING += ("markpatch.elf.link_map",)
NOT_FOR_PRINTING = "markpatch.tracing.recording"
FOR_A_FLOOD = "markpatch.tracing.output.background"
FOR_SOME_PROBES = (
    "queue",
    "markpatch.analysis.plt",
    *("markpatch.analysis.evaluation", "markpatch.probes.print_guard", "markpatch.probes.probe"),
    "markpatch.elf.compression",
    *("markpatch.dwarf", "markpatch.probes.values", "markpatch.tracing.control.marker_hooks"),
    *(
        f"markpatch.patching.tactics.{name}"
        for name in ("lone_returns", "page_ends", "relays", "search", "whole_paths")
    ),
)
FOR_COMPILING = "markpatch.native.cache", "pathlib", "shutil", "subprocess"
NOT_FOR_LIST = "json", "lzma", "pathlib", "shutil", "subprocess", "threading"
# From Python 3.14 on, argparse imports the first two, and ctypes the third.
UNAVOIDABLE = ("dataclasses", "inspect", "threading") if sys.version_info >= (3, 14) else ()
FOREIGN_CODE = [
    f"{type(architecture).__module__}.{module}"
    for architecture in ARCHITECTURES
    if type(architecture).__module__ != type(architecture_of_host()).__module__
    for module in ("decoder", "encoder", "lift", "linking", "stubs", "threads")
]
PATCHING = "markpatch.analysis", "markpatch.arch.decoder", "markpatch.patching.planner", "markpatch.tracing.session"


def among(modules, packages):
    return sorted(name for name in modules if any(f"{name}.".startswith(f"{package}.") for package in packages))


def late_imports(path):
    functions = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef))
    for node in (node for function in functions for node in ast.walk(function)):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_below_the_verbs_a_function_imports_only_what_is_listed():
    paths = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in ("api", "cli")]
    late = {name for path in paths for name in late_imports(path)}
    late.remove("markpatch.targets.process.modules")  # The screening's child imports this, after the fork.
    listed = [*ON_DEMAND, *NOT_FOR_ATTACHING, NOT_FOR_PRINTING, *FOR_SOME_PROBES, *FOR_COMPILING, *NOT_FOR_LIST]
    assert sorted(late) == among(late, [*listed, FOR_A_FLOOD])


def loaded_by(*arguments):
    """Run the command line in a new Python, and return the names of the modules that it has imported."""
    script = f"""
import sys
from markpatch.cli import main
try:
    sys.exit(main({list(map(str, arguments))}))
finally:
    print(*sys.modules)
"""
    loaded = check(sys.executable, "-c", script, input="").splitlines()[-1].split()
    return [name for name in loaded if name not in UNAVOIDABLE]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    source = tmp_path_factory.mktemp("imports") / "plain.c"
    source.write_text(
        """#include <stdio.h>
        int work(int n) { return n * 3; }
        int main(void) { while (getchar() != EOF) puts("ok"), fflush(stdout); return work(0); }"""
    )
    return build(source.with_suffix(""), source, "-O0", "-g0")


def test_the_version_loads_no_verb():
    ours = among(loaded_by("--version"), ["markpatch", "dataclasses", "json"])
    always = "markpatch.cli", "markpatch.errors", "markpatch.names", "markpatch.progress", "markpatch.regexes"
    assert ["markpatch", *among(ours, always)] == ours


def test_list_loads_nothing_that_patches(program):
    assert among(loaded_by("list", program), [*ON_DEMAND, *PATCHING, "markpatch.tracing", *NOT_FOR_LIST]) == []


def test_a_trace_and_its_replay_load_only_their_own_parts(program, tmp_path):
    command = "record", "-f", "work", "-o", tmp_path / "out", "--", program
    loaded_by(*command)  # This may compile our C.
    (tmp_path / "out").unlink()
    assert among(loaded_by(*command), [*ON_DEMAND, *FOREIGN_CODE, "markpatch.tracing.recording.replay"]) == []
    for verb in ("trace", "stat"):
        assert among(loaded_by(verb, "-i", tmp_path / "out"), [*ON_DEMAND, *PATCHING]) == []


def test_attaching_loads_nothing_that_starts_a_command(program):
    with Target(program, user=None) as target:
        loaded = loaded_by("trace", "-f", "work", "--duration", "1ms", "--pid", target.pid)
    assert among(loaded, [*NOT_FOR_ATTACHING, NOT_FOR_PRINTING, "inspect", "socket"]) == []
    if resources._is_built_from_these_sources():  # Otherwise a compiler is looked for.
        assert among(loaded, FOR_COMPILING) == []


def test_a_wrapper_in_a_file_loads_nothing_that_traces(program, tmp_path):
    (source := tmp_path / "fix.c").write_text("int __wrap_work(int n) { return n; }")
    fix = build(tmp_path / "fix.o", source, "-O2", "-g0", "-c", "-fPIC")
    loaded = loaded_by("patch", program, "--with", fix, "-o", tmp_path / "out")
    assert (tmp_path / "out").exists()
    unused = "markpatch.tracing", "markpatch.targets.process", "markpatch.targets.objects", "markpatch.arch.threads"
    assert among(loaded, [*unused, *FOREIGN_CODE, "markpatch.probes.probe", "lief", "keystone", "capstone"]) == []
