"""A verb loads only what it needs, since importing takes most of the time of a short command."""

import ast

from support.tools import ROOT

PACKAGE = ROOT / "markpatch"

# Modules that are slow to import and that a plain trace does without. Outside `cli` and `api`, these are the only ones
# that a function may import.
ON_DEMAND = (
    *("capstone", "elftools", "keystone", "lief", "zstandard"),
    "markpatch.native.cache",
)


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
    assert sorted(late) == among(late, ON_DEMAND)
