"""Programs whose values are read by name."""

import markpatch
from support.generated_values import BUILDS, generate_main, generate_unit
from support.processes import native
from support.tools import build_text


def build_with_generated_values(directory, seed, isa):
    """Build `values`, which has a generated unit for each of the BUILDS."""
    objects, names = [], []
    for number, (cc, level) in enumerate(BUILDS):
        names.append(name := f"{cc}_{level[1:]}")
        text = generate_unit(seed * len(BUILDS) + number, name)
        objects.append(build_text(directory, text, "-c", "-g", "-w", "-fPIE", level, name=name, isa=isa, cc=cc))
    return build_text(directory, generate_main(names), *map(str, objects), *native(isa), name="values", isa=isa)


def fields_of(path, *functions, show=(), **options):
    """Trace a program to its end, and return the name and the fields of each event."""
    with markpatch.trace(functions=functions, show=show, command=[path], **options) as trace:
        found = [(event.marker, event.fields) for event in trace]
    assert (trace.status, trace.dropped) == (0, 0)
    return found
