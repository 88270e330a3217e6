"""A running process, whose memory is changed and whose files are not."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from markpatch.elf.image import Image
from markpatch.errors import RefusedError
from markpatch.markers import NO_MARKERS
from markpatch.model import Edit, Outside, Pointer
from markpatch.patching.functions import find_probe
from markpatch.patching.target import Committed, Patch, Room, Target
from markpatch.targets.process.memory import Expectation, Transaction, expectations, hooks, memory_edits
from markpatch.targets.process.modules import NO_EXECUTABLE, Module, Process, left_out
from markpatch.targets.process.ptrace import while_stopped
from markpatch.targets.process.stopping import must_stop

_HOPEFUL_TRIES = 3

T = TypeVar("T")


class _OutOfDateError(Exception):
    """The process has changed what a plan depends on."""


def change_process(pid: int, job: Callable[[Target], T], dry_run: bool) -> T:
    """Run a job that plans and commits, again if need be.

    Planning takes far longer than writing, so it is done while the process runs, and checked before the
    writes. Only a process that keeps changing is stopped for all of it.
    """
    for _ in range(_HOPEFUL_TRIES):
        with Process(pid, writable=not dry_run) as process, contextlib.suppress(_OutOfDateError):
            return job(ProcessTarget(process, dry_run=dry_run))
    with Process(pid, writable=True) as process:

        def stopped_job() -> T:
            process.read_mappings()
            return job(ProcessTarget(process, is_stopped=True))

        try:
            return while_stopped(process.pid, stopped_job)
        except _OutOfDateError:
            raise RefusedError(
                f"process {process.pid}: its markers change while it is stopped; does it share its memory?"
            ) from None


class ProcessTarget(Target):
    """A process as it was at one moment. `change_process` makes one for each try."""

    is_running = True

    def __init__(self, process: Process, dry_run: bool = False, is_stopped: bool = False) -> None:
        self.name = f"process {process.pid}"
        self._process, self._dry_run, self._is_stopped = process, dry_run, is_stopped
        self._modules = process.modules()
        self._notices = left_out(process, self._modules)

    def images(self) -> Sequence[Image]:
        return self._modules

    def why_no_markers(self) -> str:
        return NO_EXECUTABLE if self._notices else NO_MARKERS

    def find_probe(self, image: Image, name: str) -> Pointer:
        """The image's own function, or the executable's. Another library could be closed under the site."""
        with contextlib.suppress(RefusedError):
            if isinstance(own := find_probe(image, name), int):
                return own
        executable = self._modules[0]
        if executable.is_executable and isinstance(theirs := find_probe(executable, name), int):
            return Outside.at(executable.bias + theirs)
        raise RefusedError(f"{image.path}: neither it nor the executable defines '{name}'")

    def reserve(self, image: Image, near: int, data_size: int = 0) -> Room:
        """Nothing is mapped into a process, so it has no room to give."""
        raise RefusedError(
            f"{image.path}: a USDT probe can be switched in a process only after `enable` has patched its file"
        )

    def commit(self, patches: Sequence[Patch]) -> Committed:
        placed: list[tuple[Module, Edit]] = []
        expected: list[Expectation] = []
        hook_words: list[Expectation] = []
        changed: set[str] = set()
        for patch in patches:
            module = patch.image
            assert isinstance(module, Module)
            own = list(memory_edits(module, patch.steps))
            placed += [(module, edit) for edit in own]
            if own:
                changed.update(patch.names)
            if patch.planned_from:
                expected += expectations(module, patch.planned_from)
                hook_words += hooks(module, patch.planned_from)
        if placed and not self._dry_run and not self._write(placed, expected, hook_words):
            raise _OutOfDateError
        return Committed([edit for _, edit in placed], changed, self._notices)

    def _write(self, placed: list[tuple[Module, Edit]], expected: list[Expectation], hooks: list[Expectation]) -> bool:
        """False if the memory is not as expected."""
        process = self._process
        transaction = Transaction(process, [edit for _, edit in placed], expected)
        if self._is_stopped:
            return transaction.commit()
        if must_stop(process, self._modules, placed):
            return while_stopped(process.pid, transaction.commit)
        # A runtime that was loaded just now has hooked nothing yet, or else may have been undone by our writes.
        return transaction.commit() and all(process.read(at, len(word)) == word for at, word in hooks)
