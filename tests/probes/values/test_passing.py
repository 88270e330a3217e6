"""The calling conventions' rules put each argument where the compilers' own debug information does."""

import pytest
from support.generated_values import generate_main, generate_unit
from support.tools import ISAS, build_text

from markpatch.elf.opening import open_linked
from markpatch.probes.keys import ProbeKey, ValueRequest
from markpatch.probes.probe import ProbeKind
from markpatch.probes.values import functions
from markpatch.targets.process.module_cache import ModuleCache

REQUEST = ValueRequest(has_all_parameters=True)


def start_of(location):
    """Two registers that hold one number may be given both, or by the first."""
    return location.size, location.base, location.displacement, location.offsets, location.bit_offset


def locations_in(path):
    file, cache = open_linked(str(path))[0], ModuleCache()
    keys = (
        ProbeKey(ProbeKind.FUNCTION_ENTRY, it, None, it, REQUEST) for it in cache.function_names(file).matching("p*")
    )
    fields = ((key.name, field) for key in keys for field in cache.describe(file, key).points[0].fields)
    return {(name, field.path): start_of(field.location) for name, field in fields if field.path and field.location}


@pytest.mark.parametrize("isa", ISAS)
def test_the_convention_agrees_with_gcc(isa, tmp_path, monkeypatch):
    text = generate_unit(7, "unit", count=60).replace("static __attribute__", "__attribute__") + generate_main(["unit"])
    path = build_text(tmp_path, text, "-g", "-w", "-O2", isa=isa)
    monkeypatch.setattr(functions, "completed", lambda described, _, passed: described.storage)
    described = locations_in(path)
    monkeypatch.setattr(functions, "completed", lambda described, _, passed: passed)
    monkeypatch.setattr(functions, "contradicts", lambda *_: False)
    monkeypatch.setattr(functions, "has_gaps", lambda _: True)
    passed = locations_in(path)
    assert len(described) > 250
    assert {key: (own, passed.get(key)) for key, own in described.items() if own != passed.get(key)} == {}
