"""Links fixes into programs with nothing but the linker, for its tests.

A program has a function pointer, `hook`, which the tests point at the fix's function `run`.
"""

from markpatch.api.common.files import change_file
from markpatch.errors import RefusedError
from markpatch.model import Outcome
from markpatch.patching.fixes.linker import FixLinker
from markpatch.patching.fixes.reading import read_fixes
from markpatch.patching.instructions import CodeMap
from markpatch.patching.steps import SetPointer
from markpatch.patching.target import Patch
from markpatch.targets.file.named_patches import FilePatches
from support.extension import MODES
from support.tools import FIXTURES, build, build_text

SOURCES = FIXTURES / "linking"
# The program takes copies of the library's variables.
MAIN = """
extern int shared_count;
int work(const char *);
int main(int count, char **arguments) { return work(arguments[count - 1]) + (shared_count < 40); }
"""


def link(path, *fixes, defines=None, hook="hook", function="run", output=None):
    """Link some fixes into a file, by default in place, and point one of its variables at one of their functions."""

    def job(stored):
        elf = stored.elf
        read = read_fixes([str(fix) for fix in fixes], elf)
        linker = FixLinker(read, CodeMap(elf, []), defines or {}, FilePatches(stored))
        if read.function(function) is None:
            raise RefusedError(f"no fix defines {function}")
        placed = linker.place()
        placed.finish({})
        address = hook if isinstance(hook, int) else elf.symbols.named(hook)[0].value
        stored.commit([Patch(elf, [SetPointer("hook", address, placed.pointer_to(function))])])
        return Outcome((), (), ())

    change_file(str(path), str(output or path), job)
    return path


def target(folder, isa="x86_64", mode="pie", *flags, **options):
    """Build the target. Returns the file to patch, and the program to run."""
    source = SOURCES / "target.c"
    path = build(folder / "target", source, "-O1", "-Wl,--build-id", *MODES[mode], *flags, isa=isa, **options)
    if mode != "shared":
        return path, path
    return path, build_text(folder, MAIN, path, "-fno-pie", "-no-pie", name="main", isa=isa)


def written(folder, text, name="fix.c"):
    """Write the source of a fix, and return its path."""
    (folder / name).write_text(text)
    return folder / name
