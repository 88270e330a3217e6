"""Links fixes into programs with nothing but the linker, for its tests.

A program has a function pointer, `hook`, which the tests point at the fix's function `run`.
"""

from markpatch.api.common.files import change_file
from markpatch.model import Outcome
from markpatch.patching.fixes.linker import FixLinker
from markpatch.patching.fixes.reading import read_fixes
from markpatch.patching.instructions import CodeMap
from markpatch.patching.steps import SetPointer
from markpatch.patching.target import Patch
from markpatch.targets.file.named_patches import FilePatches


def link(path, *fixes, defines=None, hook="hook", function="run"):
    """Link some fixes into a file, in place, and point one of its variables at one of their functions."""

    def job(target):
        elf = target.elf
        linker = FixLinker(
            read_fixes([str(fix) for fix in fixes], elf), CodeMap(elf, []), defines or {}, FilePatches(target)
        )
        placed = linker.place()
        placed.finish({})
        address = hook if isinstance(hook, int) else elf.symbols.named(hook)[0].value
        target.commit([Patch(elf, [SetPointer("hook", address, placed.pointer_to(function))])])
        return Outcome((), (), ())

    change_file(str(path), str(path), job)
    return path
