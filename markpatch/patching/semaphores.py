"""Raises and lowers USDT semaphores, which count those who listen to a probe.

Beside each count that we may have raised is a byte of ours: 0 if we have not, and 1 if we have. In a process we
can be killed between writing one and the other. So the byte first says what is about to happen, and whether
the count was odd, from which the next markpatch can tell whether it did happen.
"""

from collections.abc import Callable

from markpatch.model import Semaphore
from markpatch.patching.steps import SetBytes, Step

_RAISING, _LOWERING = 2, 4  # values of our byte, to which the count's lowest bit is added
_MEANINGS = {0: "no", 1: "yes"}


class Semaphores:
    """Makes the steps for one image's semaphores. Each call assumes that the earlier steps have been carried out."""

    def __init__(self, read: Callable[[int, int], bytes], is_running: bool) -> None:
        self._read, self._is_running = read, is_running
        self._values: dict[int, int] = {}

    def switch(self, name: str, semaphore: Semaphore, on: bool) -> list[Step]:
        """Return the steps that raise or lower a semaphore, unless we have done that already."""
        count, flag = self._value(semaphore.address, 2), self._value(semaphore.flag, 1)
        is_raised = bool(flag)
        if flag & (_RAISING | _LOWERING):
            is_raised = bool(flag & _RAISING) == (count & 1 != flag & 1)
        if is_raised == on:
            return self.note(name, semaphore, int(on))
        steps = self.note(name, semaphore, (_RAISING if on else _LOWERING) | count & 1) if self._is_running else []
        after = self._values[semaphore.address] = min(max(count + (1 if on else -1), 0), 0xFFFF)
        old, new = (value.to_bytes(2, "little") for value in (count, after))
        steps.append(SetBytes(f"{name}: semaphore", semaphore.address, old, new, str(count), str(after)))
        return steps + self.note(name, semaphore, int(on))

    def note(self, name: str, semaphore: Semaphore, flag: int) -> list[Step]:
        """Return the step that sets our own byte for a semaphore, and leaves the count as it is."""
        old, self._values[semaphore.flag] = self._value(semaphore.flag, 1), flag
        if old == flag:
            return []
        before, after = (_MEANINGS.get(value, "changing") for value in (old, flag))
        return [SetBytes(f"{name}: semaphore raised", semaphore.flag, bytes([old]), bytes([flag]), before, after)]

    def _value(self, address: int, size: int) -> int:
        """Return a count or a byte of ours as it will be after the steps so far."""
        return self._values[address] if address in self._values else int.from_bytes(self._read(address, size), "little")
