"""Names the places to which a patch's instructions branch, for the disassembly of a dry run."""

from collections.abc import Iterator, Sequence

from markpatch.elf.file import ElfFile
from markpatch.model import LazyText
from markpatch.patching.steps import AddedCode, Disassembly, SetBytes, Step


def name_branch_targets(elf: ElfFile, steps: Sequence[Step]) -> None:
    """Have the disassembly of each step know the file's functions and the added code. None is looked up yet."""
    added = [step for step in steps if isinstance(step, AddedCode)]

    def name_at(address: int) -> str | None:
        for step in added:
            if 0 <= address - step.address < len(step.code):
                return _with_offset(step.subject, address - step.address)
        return function_name_at(elf, address)

    for text in _texts_of(steps):
        if isinstance(text, Disassembly):
            text.name_at = name_at


def function_name_at(elf: ElfFile, address: int) -> str | None:
    """Return an address as FUNCTION or FUNCTION+OFFSET, if a symbol covers it."""
    symbol = elf.symbols.function_at(address)
    return _with_offset(symbol.name, address - symbol.start) if symbol and symbol.name else None


def _with_offset(name: str, offset: int) -> str:
    return f"{name}+{offset:#x}" if offset else name


def _texts_of(steps: Sequence[Step]) -> Iterator[LazyText]:
    for step in steps:
        if isinstance(step, SetBytes):
            yield from (step.before, step.after)
        elif isinstance(step, AddedCode):
            yield step.text
