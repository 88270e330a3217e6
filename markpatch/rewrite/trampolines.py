"""Writing a window's trampoline, and the jumps that lead to it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from markpatch.arch import ISAS
from markpatch.arch.disassembly import disassemble
from markpatch.arch.moving import MOVERS
from markpatch.arch.neutral import Trait, Transfer
from markpatch.elf.file import ElfFile
from markpatch.model import Edit, IsaName
from markpatch.rewrite.cfi import resuming_frame
from markpatch.rewrite.detours import Detours, Window, falls_through
from markpatch.rewrite.extension import Extension

Code = Callable[[IsaName, int], bytes]  # for an instruction set and an address


@dataclass(frozen=True)
class Insertion:
    before: Code | None = None
    after: Code | None = None
    instead: Code | None = None


def code_edit(elf: ElfFile, subject: str, isa: IsaName, address: int, new: bytes) -> Edit:
    old = elf.read(address, len(new))
    before, after = ("; ".join(map(str, disassemble(isa, code, address))) for code in (old, new))
    return Edit(subject, address, elf.offset_of(address, len(new)), old, new, before, after)


class Trampolines:
    def __init__(self, detours: Detours, extension: Extension, insertions: Mapping[int, Insertion]) -> None:
        self._detours = detours
        self._extension = extension
        self._insertions = insertions
        self.shown: list[Edit] = []  # the trampolines, for showing: the extension has their bytes

    def emit(self, window: Window, subject: str, spare: bytes = b"") -> Iterator[Edit]:
        """Add the trampoline to the extension, and give the edits. `spare` goes after the window's own jump."""
        last = window.instructions[-1]
        mover, start = MOVERS[last.isa], self._add(window, subject)
        if last.transfer is Transfer.CALL:
            source = window.end - mover.jump_size
            entry = ISAS[last.isa].nop * (source - window.start) + mover.call(source, start, window.mode)
        elif window.hop is None:
            entry = mover.jump(window.start, start) + spare
        else:
            entry, onward = mover.hop(window.start, window.hop), mover.jump(window.hop, start)
            if window.donor:
                yield from self.emit(window.donor, f"{subject} (room)", onward)
            else:
                yield self._edit(
                    f"{subject} (padding)", last.isa, window.hop, onward, self._padding_end(last.isa, window.hop)
                )
        yield self._edit(subject, last.isa, window.start, entry, window.end)

    def _add(self, window: Window, subject: str) -> int:
        mover, start = MOVERS[window.mode], self._extension.next_address(4)
        is_call = window.instructions[-1].transfer is Transfer.CALL
        hide, reveal = mover.around_call(window.instructions) if is_call else (b"", b"")
        code, rows = hide, [(0, window.start, is_call)]
        pushed = is_call and not hide
        for instruction in window.instructions:
            insertion = self._insertions.get(instruction.address, Insertion())
            rows.append((len(code), instruction.address, pushed))
            code += insertion.before(window.mode, start + len(code)) if insertion.before else b""
            rows.append((len(code), instruction.address, pushed))
            if instruction.transfer is Transfer.CALL:
                code += reveal
                rows.append((len(code), instruction.address, True))
                code += mover.call_as_jump(instruction, start + len(code))
                break
            if insertion.instead:
                code += insertion.instead(window.mode, start + len(code))
            elif not instruction.traits & Trait.PADDING:
                code += mover.move(instruction, start + len(code))
            rows.append((len(code), instruction.end, pushed))
            code += insertion.after(window.mode, start + len(code)) if insertion.after else b""
        if not is_call and all(map(falls_through, window.instructions)):
            code += mover.jump(start + len(code), window.end)
        self._extension.add_code(code, 4)
        if self._extension.can_unwind and (frame := resuming_frame(window.mode, start, rows)):
            self._extension.add_frame(start, start + len(code), frame, signal_frame=True)
        text = "; ".join(map(str, disassemble(window.mode, code, start)))
        self.shown.append(Edit(f"{subject} (added code)", start, -1, b"", code, "", text))
        return start

    def _padding_end(self, isa: IsaName, at: int) -> int:
        """The end of the padding instruction that a jump at `at` ends in, unless another jump follows it."""
        end, jump_end = at, at + MOVERS[isa].jump_size
        while end < jump_end and (instruction := self._detours.program.instruction(isa, end)):
            end = instruction.end
        return jump_end if jump_end in self._detours.claimed else max(end, jump_end)

    def _edit(self, subject: str, isa: IsaName, address: int, code: bytes, end: int) -> Edit:
        filler = MOVERS[isa].filler
        filled = code + filler * ((end - address - len(code)) // len(filler))
        return code_edit(self._detours.program.elf, subject, isa, address, filled)
