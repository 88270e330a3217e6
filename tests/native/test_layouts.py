"""The generated modules of markpatch/layouts are current, and ctypes lays them out as the C compiler does."""

import ctypes
import importlib
import re

import pytest
from support.tools import ISAS, ROOT, TRIPLES, build_text, need

from tools.generate_layouts import HEADERS, generate


def test_the_generated_modules_are_current():
    """If they are not, run `python -m tools.generate_layouts`."""
    need(*(f"{triple}-gcc" for triple in TRIPLES.values()))
    stale = [path.name for path, text in generate().items() if path.read_text() != text]
    assert stale == []


def assertions_for(module, headers, other_bits):
    """A static assertion for the size of each structure that the headers name, and for the place of each field."""
    declared = "".join((ROOT / "c_src" / header).read_text() for header in headers)
    for name, value in vars(module).items():
        if not isinstance(value, type) or not issubclass(value, ctypes.Structure) or name.endswith(other_bits):
            continue
        struct = value.__doc__.partition(",")[0]
        if re.search(rf"^{struct} {{", declared, re.MULTILINE):
            yield f'_Static_assert(sizeof({struct}) == {ctypes.sizeof(value)}, "{name}");\n'
            for field in value.__annotations__:
                offset = getattr(value, field).offset
                if not field.startswith("unnamed_"):
                    yield f'_Static_assert(__builtin_offsetof({struct}, {field.rstrip("_")}) == {offset}, "{name}");\n'


@pytest.mark.parametrize("isa", ISAS[:4])
def test_ctypes_agrees_with_the_compiler(isa, tmp_path):
    count = 0
    for name, headers in HEADERS.items():
        module = importlib.import_module(f"markpatch.layouts.{name}")
        assertions = list(assertions_for(module, headers, "32" if "64" in isa else "64"))
        text = "".join(f"#include <{header}>\n" for header in headers) + "".join(assertions)
        assert build_text(tmp_path, text, "-c", f"-I{ROOT}/c_src", isa=isa).exists()
        count += len(assertions)
    assert count > 200
