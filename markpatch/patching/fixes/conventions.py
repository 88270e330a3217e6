"""Tells why a fix cannot call a static function as the ABI would have it."""

from markpatch.analysis.clobbers import Clobbers, CodeEntry
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.register_arguments import RegisterArguments
from markpatch.analysis.reliance import Reliance
from markpatch.elf.symbols import Symbol


def why_private(analysis: ProgramAnalysis, function: Symbol) -> str | None:
    """Say so if the compiler has moved a static function's arguments into registers, and how to call it anyway."""
    entry = CodeEntry(analysis.elf.isa_at(function.value), function.value)
    if not RegisterArguments(Reliance(analysis, Clobbers(analysis)), entry).may_take_any:
        return None
    return (
        "it is static, and the compiler has moved its arguments into registers; declare it "
        f"{analysis.elf.architecture.static_linking.private_convention}, and say so with "
        f"--define {function.name.partition('.')[0]}={function.name}"
    )
