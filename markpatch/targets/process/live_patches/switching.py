"""Puts the parts of a named patch in, or takes them out, all at one moment.

A call that is in progress must finish wholly as old code or wholly as new. So no thread may be inside a function that
changes. A patch of one place that no call passes twice cannot be half seen, and can go in under such a thread. Even
then a thread that never leaves the function is a reason to refuse, since the patch would never reach it.
"""

import functools
import time
from collections.abc import Callable, Iterator, Sequence

from markpatch.analysis.loops import may_repeat
from markpatch.analysis.program import Program
from markpatch.arch.code import lift
from markpatch.arch.neutral import Trait
from markpatch.elf.image import overlap
from markpatch.errors import RefusedError
from markpatch.model import Edit
from markpatch.patching.steps import Disassembly, SetBytes
from markpatch.patching.target import Patch
from markpatch.targets.process.live_patches.collisions import check_untraced
from markpatch.targets.process.live_patches.records import (
    LivePart,
    PartState,
    PartWrite,
    WriteKind,
    has_write,
    read_parts,
)
from markpatch.targets.process.live_patches.stacks import StackJudge
from markpatch.targets.process.live_patches.unwinder import StackUnwinder
from markpatch.targets.process.live_patches.waiting import ThreadsInsideError, ThreadWatch
from markpatch.targets.process.modules import Module
from markpatch.targets.process.patch_sets import PatchSets, regions_of
from markpatch.targets.process.ptrace.parked_frames import has_parked_frame, switches_contexts
from markpatch.targets.process.ptrace.tracee import Tracee
from markpatch.targets.process.target import ProcessTarget
from markpatch.targets.process.transaction import Transaction, memory_edits

WAIT = 3.0  # seconds for the threads to leave the code that changes


class PatchSwitch:
    """One change of one named patch in one process."""

    def __init__(self, target: ProcessTarget, parts: Sequence[LivePart], is_going_in: bool, waits: bool) -> None:
        """Each part must have its module. Without `waits`, calls that are in progress may see both old and new code."""
        self._target, self._process = target, target.process
        self._parts = [(part, part.module) for part in parts if part.module]
        self._is_going_in, self._waits = is_going_in, waits
        self._others = read_parts(target.process, target.modules, target.regions)
        self._unwinder = StackUnwinder(target.process, target.modules)
        self._programs = functools.cache(Program)
        self._deadline = 0.0

    def _writes(self, part: LivePart, module: Module) -> list[PartWrite]:
        """Return a part's writes in the order and in the direction in which they are to be made."""
        if self._is_going_in:
            return part.record.writes
        present = (write for write in reversed(part.record.writes) if has_write(module, write))
        return [write._replace(old=write.new, new=write.old, moves_in=write.moves_out) for write in present]

    def edits(self) -> list[Edit]:
        """Return the changes to the program's own memory."""
        return [edit for part, module in self._parts for edit in memory_edits(module, self._steps(part, module))]

    def _steps(self, part: LivePart, module: Module) -> Iterator[SetBytes]:
        for subject, address, old, new, kind, _, _ in self._writes(part, module):
            if kind in (WriteKind.JUMP, WriteKind.CODE):
                isa = (module.file or module).isa_at(address)
                yield SetBytes(
                    subject, address, old, new, Disassembly(isa, old, address), Disassembly(isa, new, address)
                )
            else:
                yield SetBytes(subject, address, old, new, "", "")

    def commit(self, hooks: Sequence[Patch] = (), prepare: Callable[[], None] = lambda: None) -> None:
        """Wait for the threads, and make the change. Raises RefusedError, or OutOfDateError to be planned again.

        `hooks` are made first, in the same stop. `prepare` runs before that, once the wait has ended well.
        """

        def work() -> None:
            self._await_returns()
            prepare()
            self._target.commit_by([*hooks, *self._patches()], self._commit_while_outside)

        self._in_helper(work)

    def check_threads(self) -> None:
        """Raise RefusedError if a thread does not leave the code that would change."""
        self._in_helper(self._await_returns)

    def _in_helper(self, work: Callable[[], None]) -> None:
        try:
            self._target.in_helper(work)
        except ThreadsInsideError as error:
            name, verb = self._parts[0][0].record.name, "applied" if self._is_going_in else "reverted"
            way_out = "; --no-wait lets calls in progress see both old and new code" if self._waits else ""
            raise RefusedError(
                *error.lines(),
                f"{self._target.name}: '{name}' is not {verb}, as no moment came when every thread was "
                f"outside the code that changes{way_out}",
            ) from None

    def _patches(self) -> list[Patch]:
        """Return the writes. A part is marked as applied before its first, and as reverted after its last."""
        stale = (part for part in self._others if part.state is PartState.APPLIED and not part.is_in_place)
        own_regions = [part.region for part, _ in self._parts]
        first = self._parts[0][1]
        patches = [self._set_state(it, first, PartState.REVERTED) for it in stale if it.region not in own_regions]
        for part, module in self._parts:
            moves = {at: to for write in self._writes(part, module) for at, to in write.moves_in.items()}
            change = Patch(module, list(self._steps(part, module)), moves=moves)
            if self._is_going_in:
                patches += [self._set_state(part, module, PartState.APPLIED), change]
            else:
                state = PartState.REVERTED if part.record.has_code else PartState.VACANT
                patches += [change, self._set_state(part, module, state)]
        return patches

    def _set_state(self, part: LivePart, module: Module, state: PartState) -> Patch:
        """Return the patch that sets a part's state. Its address counts from the bias of any module."""
        address = part.region.span.start
        old = self._process.read(address, 1) if part.region.is_mapped else bytes(1)
        step = SetBytes(f"the state of '{part.record.name}'", address - module.bias, old, bytes([state]), "", "")
        return Patch(module, [step], moves={})

    def _changing_code(self) -> Iterator[range]:
        """Yield the run-time addresses at which a thread is in a call whose course the change may alter."""
        for part, module in self._parts:
            functions = part.record.functions
            yield from (range(module.bias + span.start, module.bias + span.stop) for span in functions)
            if not self._is_going_in and (functions or not part.record.is_passed_once):
                yield part.added_code
            for other in self._others:  # A thread in the code of another patch has come there from such a function.
                is_beside = other.module is module and other.region is not part.region and other.may_be_in_use
                if is_beside and any(overlap(ours, theirs) for ours in functions for theirs in other.record.functions):
                    yield other.added_code

    def _vanishing_code(self) -> Iterator[range]:
        """Yield the run-time addresses at which no thread could go on after the change, or be moved away from."""
        for part, module in self._parts:
            for write in self._writes(part, module):
                if write.kind is WriteKind.CODE:
                    start, end = module.bias + write.address, module.bias + write.address + len(write.old)
                    first = lift((module.file or module).isa_at(write.address), write.old, start)[:1]
                    if first and first[0].traits & Trait.SYSTEM_CALL:
                        yield range(start, end)
                    elif not first or first[0].end != end:
                        yield range(start + 1, end)
            if not self._is_going_in:  # An ended trace's trampolines may lead into the middle of what comes back.
                points = PatchSets(module, self._target.regions).points_in_patches
                if any(point in write.span for point in points for write in part.record.writes):
                    yield from (range(it.start, it.span.stop) for it in regions_of(module, self._target.regions))

    def _watch(self, watched: list[range]) -> ThreadWatch:
        return ThreadWatch(self._process, StackJudge(self._process, self._unwinder, watched), self._target.call_resumer)

    def _await_returns(self) -> None:
        """Wait until no thread seems to stay in the changing code for good. This holds up no other thread."""
        self._deadline = time.monotonic() + WAIT
        if self._waits and (changing := list(filter(None, self._changing_code()))):
            self._watch(changing).await_returns(self._deadline, self._may_repeat)

    def _may_repeat(self, address: int) -> bool:
        """Return whether a run-time address may be in a loop of one of the modules that change."""
        if not any(address in module.span for _, module in self._parts):
            return False
        owner = self._unwinder.owner_of(address)
        return owner is None or may_repeat(self._programs(owner.file), address - owner.bias)

    def _commit_while_outside(self, transaction: Transaction) -> bool:
        vanishing = list(self._vanishing_code())
        may_be_parked = bool(vanishing) and switches_contexts(self._process)
        can_be_half_seen = not all(part.record.is_passed_once for part, _ in self._parts)
        watched = [*vanishing, *self._changing_code()] if self._waits and can_be_half_seen else vanishing
        if any(watched):  # Then every stack is searched anyway, and need not be again for threads to move.
            displaced = (at for at in transaction.displaced if not any(at in span for span in watched))
            watched = [*watched, *(range(at, at + 1) for at in displaced)]
        transaction.look_ahead()

        def commit(tracees: Sequence[Tracee]) -> bool:
            if may_be_parked:
                self._check_none_parked(vanishing, tracees)
            return transaction.commit(tracees, are_threads_clear=any(watched))

        return self._watch(watched).while_all_outside(commit, max(self._deadline, time.monotonic() + WAIT / 2))

    def _check_none_parked(self, code: list[range], tracees: Sequence[Tracee]) -> None:
        stack_pointers = [tracee.registers(self._process.architecture)["sp"] for tracee in tracees]
        if code and has_parked_frame(self._process, code, stack_pointers):
            raise RefusedError(f"{self._target.name}: a coroutine was interrupted in the code that changes; try again")


def plan_revert(target: ProcessTarget, parts: Sequence[LivePart], waits: bool) -> tuple[PatchSwitch, list[str]]:
    """Return the switch that takes out the parts of a patch, and notices for the user. Raises RefusedError."""
    notices = []
    for part in parts:
        module = part.module
        assert module is not None
        check_untraced(module, part.record, PatchSets(module, target.regions), part.added_code)
        for write in part.record.writes:
            now = module.read(write.address, len(write.new))
            if write.kind is WriteKind.VARIABLE and now not in (write.old, write.new):
                notices.append(f"{target.name}: the program has changed {write.subject} since, so that keeps its value")
            elif now not in (write.old, write.new):
                raise RefusedError(
                    f"{module.path}: something else has changed {write.subject} at {write.address:#x} since "
                    f"'{part.record.name}' went in; is another tracer using it?"
                )
    return PatchSwitch(target, parts, is_going_in=False, waits=waits), notices
