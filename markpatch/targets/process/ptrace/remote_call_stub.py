"""Places the few instructions through which a thread makes a remote call (c_src/dispatcher/arch/head.h).

Nothing can be mapped before there is a stub. So it lies in the unused bytes at the end of a page of code, for as
long as it is needed. A markpatch that was killed leaves it there, and the next one takes it away.
"""

import struct
from collections.abc import Iterator

from markpatch.arch.threads import Registers
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PF_X
from markpatch.elf.relocations import word_code
from markpatch.errors import RefusedError
from markpatch.targets.process.modules import Process

HEAD = struct.Struct("<8s4H")  # the magic, and the offsets of call, system_call, tail and mask
_MAGIC = b"mkp gate"


class SpareBytes(NamedTuple):
    """Bytes that can be executed, and that nothing uses."""

    start: int
    original: bytes


class RemoteCallStub:
    """The place of the stub in one process. Its public attributes are run-time addresses."""

    def __init__(self, process: Process, dispatcher: ElfFile) -> None:
        self._process, self._rules = process, process.architecture.threads
        self._code = dispatcher.contents_named(".gate")
        # Some architectures make the last jump back from a few more bytes, which must be within its reach.
        self._landing_size = self._rules.landing_size and len(_MAGIC) + self._rules.landing_size
        self._home = next(self._spares(len(self._code), behind=self._landing_size), None)
        if self._home is None:
            raise RefusedError(
                f"process {process.pid}: none of its code has {len(self._code)} spare bytes after it, and it has no "
                "vDSO; patch its file with `markpatch enable`"
            )
        self.start = self._home.start
        self.call, self.system_call, self.tail, mask = (self.start + at for at in HEAD.unpack_from(self._code)[1:])
        self.every_signal, self._mask_offset = mask + 8, mask - self.start
        self._landings = list(self._spares(self._landing_size, behind=0)) if self._landing_size else []

    def left_behind(self) -> list[range]:
        """Return where a markpatch that was killed has left its stub. A thread may still be there."""
        return [range(spare.start, spare.start + len(spare.original)) for spare in self._in_use()]

    def install(self, registers: Registers, signal_mask: int) -> bool:
        """Write the stub, with the state to which it returns a thread. Returns False if it cannot reach that place."""
        landing = 0
        for spare in self._landings:
            if code := self._rules.landing(spare.start + len(_MAGIC), registers):
                self._process.write(spare.start, _MAGIC + code)
                landing = spare.start + len(_MAGIC)
                break
        if self._landing_size and not landing:
            return False
        words = self._rules.to_restore(registers, landing)
        code = self._rules.place_remote_call_stub(self._code[: self._mask_offset], self.start)
        saved = struct.pack(
            f"<Qq{len(words)}{word_code(self._process.architecture.pointer_size)}", signal_mask, -1, *words
        )
        assert len(code) + len(saved) == len(self._code)
        self._process.write(self.start, code + saved)
        return True

    def remove(self) -> None:
        """Put back the bytes that the stub has replaced."""
        for spare in reversed(self._in_use()):
            self._process.write(spare.start, spare.original)

    def _in_use(self) -> list[SpareBytes]:
        spares = filter(None, [self._home, *self._landings])
        return [spare for spare in spares if self._process.read(spare.start, len(_MAGIC)) == _MAGIC]

    def _spares(self, size: int, behind: int) -> Iterator[SpareBytes]:
        """Yield `size` unused bytes that end `behind` bytes before a code mapping does, from the vDSO first."""
        process = self._process
        for mapping in process.mappings:
            start = mapping.end - behind - size
            if mapping.path == "[vdso]" and process.vdso and mapping.start + _used_size(process.vdso) <= start:
                yield SpareBytes(start, bytes(size))
        for module in process.modules():
            for segment in module.loads:
                end = module.bias + segment.address + segment.size
                last = process.mapping_at(end - 1)
                if not segment.flags & PF_X or last is None or "x" not in last.permissions:
                    continue
                start = last.end - behind - size
                is_shared = any(end <= module.bias + other.address < last.end for other in module.loads)
                if end <= start < end + module.architecture.largest_page and not is_shared:
                    offset = last.offset + start - last.start
                    stored = module.file.data[offset : offset + size] if module.file else b""
                    yield SpareBytes(start, bytes(stored).ljust(size, b"\0"))


def _used_size(vdso: ElfFile) -> int:
    """Return how much of the vDSO is its own, without any abandoned stub. Its last section header ends in zeros."""
    return len(bytes(vdso.data).partition(_MAGIC)[0].rstrip(b"\0")) + 32
