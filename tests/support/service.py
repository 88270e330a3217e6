"""fixtures/live_patches/service.c, a program to be patched while it runs."""

from pathlib import Path

import markpatch
from markpatch.targets.process.procfs.maps import blocked_call
from support.processes import Target, native
from support.tools import FIXTURES, build
from support.tracing import eventually

SOURCES = FIXTURES / "live_patches"


def build_plugin(output, *flags, isa="x86_64"):
    return build(output, SOURCES / "plugin.c", "-O2", "-g", "-shared", "-fPIC", *flags, isa=isa)


def build_service(directory, *flags, isa="x86_64"):
    """Build the service and its library, and return the program."""
    library = build_plugin(directory / "libplugin.so", isa=isa)
    flags = "-O2", "-g", "-pthread", *native(isa), *flags
    return build(directory / "service", SOURCES / "service.c", library, *flags, isa=isa)


class Service(Target):
    """The running service. Calling it with a command returns its answer."""

    def __init__(self, program, user=None, **options):
        super().__init__(program, user=user, **options)

    def __call__(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def start(self, *words):
        """Have the service start a thread or a child, and return its id once that is asleep."""
        started = self(*words)
        eventually(lambda: blocked_call(started, started))
        return started

    def patch(self, *patches, **options):
        return markpatch.patch(None, patches, pid=self.pid, **options)

    def revert(self, name, **options):
        return markpatch.revert(name, pid=self.pid, **options)


def patches_in(pid):
    """Return the places of each patch that `list` shows in a process, by the patch's name."""
    return {patch.name: list(patch.places) for listing in markpatch.list_process(pid) for patch in listing.patches}


def mappings_of(pid):
    return Path(f"/proc/{pid}/maps").read_text().splitlines()
