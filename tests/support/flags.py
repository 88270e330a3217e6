"""The programs of fixtures/flags."""

import markpatch
from support.processes import native
from support.service import Service
from support.tools import FIXTURES, build

SOURCES = FIXTURES / "flags"
ALL_SITES = 4  # what the service answers to an empty line while its flag is on


def build_library(output, *flags, **options):
    return build(output, SOURCES / "library.c", "-shared", "-fPIC", "-Wl,-Bsymbolic", *flags, **options)


def build_service(directory, *flags, isa="x86_64", **options):
    """Build service.c and its library, and return the program."""
    flags = "-O2", "-g", *flags
    library = build_library(directory / "libflagged.so", *flags, isa=isa, **options)
    arguments = SOURCES / "service.c", library, "-pthread", *native(isa), *flags
    return build(directory / "service", *arguments, isa=isa, **options)


def under_run(program, *patterns):
    """Start the service as `markpatch run -e PATTERN` would."""
    return Service(program, env=markpatch.prepare_run([program], enable=patterns).environment)


def flag_states(pid):
    """Return the state of the flag `fast` in each module of a process that has it."""
    listings = markpatch.list_process(pid)
    return [marker.state for listing in listings for marker in listing.markers if marker.name == "fast"]
