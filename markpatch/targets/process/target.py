"""The target for a running process, whose memory is changed and whose files are not."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from markpatch.elf.image import Image
from markpatch.errors import BadFileError, RefusedError
from markpatch.layouts.dispatcher import DISPATCHER_STATE_SIZE
from markpatch.markers import EMULATOR, NO_MARKERS, is_emulator
from markpatch.model import Edit, ExternalPointer, Import, Marker, Pointer
from markpatch.native.blocks import DISPATCHER
from markpatch.patching.named_probes import find_probe
from markpatch.patching.steps import MemoryEdit
from markpatch.patching.target import Committed, Patch, ProbePatch, Target
from markpatch.probes.keys import ProbeKey
from markpatch.probes.usdt import Declaration
from markpatch.targets.process.blocked_calls.resumer import CallResumer
from markpatch.targets.process.blocked_calls.sleepers import SleeperWatch
from markpatch.targets.process.blocked_calls.stub_regions import holds_stubs, needs_unwinder_hooks
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import NO_EXECUTABLE, Module, Process, left_out
from markpatch.targets.process.patch_sets import Listeners, regions_of
from markpatch.targets.process.probes import ModuleProbes
from markpatch.targets.process.procfs.maps import check_seccomp
from markpatch.targets.process.ptrace.helper import in_helper
from markpatch.targets.process.ptrace.parked_frames import has_parked_frame
from markpatch.targets.process.ptrace.remote_call_stub import RemoteCallStub
from markpatch.targets.process.ptrace.remote_calls import RemoteThread, ThreadChoice, call_remotely
from markpatch.targets.process.ptrace.stop_policy import must_stop
from markpatch.targets.process.ptrace.tracee import PATIENCE, OutOfDateError, Tracee, while_stopped
from markpatch.targets.process.scratch_regions import (
    GRAIN,
    OVERHEAD,
    ProcessRegion,
    free_address,
    map_region,
    read_regions,
)
from markpatch.targets.process.transaction import (
    Expectation,
    Transaction,
    all_memory_edits,
    expectations,
    runtime_hooks,
)
from markpatch.targets.process.unwinding.unwinders import Unwinders

_TRIES_WHILE_RUNNING = 3
_CODE_FOR_A_DISPATCHER = 64 << 10  # more than its code takes

T = TypeVar("T")


def change_process(
    pid: int,
    job: Callable[["ProcessTarget"], T],
    module_cache: ModuleCache,
    dry_run: bool = False,
    patience: float = PATIENCE,
    keeps_state: bool = False,
) -> T:
    """Run a job that plans and commits a change to a process, and run it again if the process changes meanwhile.

    Planning takes far longer than writing, so it is done while the process runs, and checked before the
    writes. Only a process that keeps changing is stopped for all of it. The job then runs in a helper process, unless
    `keeps_state` says that it changes objects of the caller's.
    """
    for tries_left in reversed(range(_TRIES_WHILE_RUNNING)):
        with Process(pid, not dry_run, module_cache.files) as process, contextlib.suppress(OutOfDateError):
            try:
                result = job(target := ProcessTarget(process, module_cache, dry_run=dry_run, patience=patience))
                target.introduce_stubs()
                return result
            except BadFileError:  # a library looks damaged while the dynamic linker is still mapping it
                if not tries_left:
                    raise
    with Process(pid, writable=True, files=module_cache.files) as process:
        running = ProcessTarget(process, module_cache, dry_run=dry_run, patience=patience)

        def stopped_job(tracees: Sequence[Tracee]) -> T:
            process.read_mappings()
            return job(ProcessTarget(process, module_cache, dry_run=dry_run, stopped=tracees))

        def last_resort() -> T:
            result = running.while_all_stopped(stopped_job)
            running.introduce_stubs()
            return result

        try:
            return last_resort() if keeps_state else in_helper([process.pid], last_resort)
        except OutOfDateError:
            raise RefusedError(
                f"process {process.pid}: its markers change while it is stopped; does it share its memory?"
            ) from None


class ProcessTarget(Target):
    """A process as it was at one moment. `change_process` makes one for each try."""

    is_running = True

    def __init__(
        self,
        process: Process,
        module_cache: ModuleCache,
        *,
        dry_run: bool = False,
        stopped: Sequence[Tracee] = (),
        patience: float = PATIENCE,
    ) -> None:
        """`stopped` are all of the process's threads, if the caller has stopped them already."""
        self.name = f"process {process.pid}"
        self.process, self.module_cache = process, module_cache
        self._dry_run, self._stopped, self._patience = dry_run, stopped, patience
        self._stack_pointers: list[int] = []  # those that the threads had when they were last stopped
        self._unwinders: Unwinders | None = None  # it knows the probes that were planned since the last commit
        # Raises DeniedError if the process must not make calls for us. A trace, which knows more, replaces it.
        self.check_remote_calls: Callable[[], None] = self._check_seccomp

    @property
    def is_dry_run(self) -> bool:
        """Whether nothing is to be changed."""
        return self._dry_run

    @property
    def is_stopped(self) -> bool:
        """Whether the caller has stopped all of the process's threads already."""
        return bool(self._stopped)

    def _check_seccomp(self) -> None:
        if not self.module_cache.despite_seccomp:
            check_seccomp(self.process.pid)

    @functools.cached_property
    def modules(self) -> list[Module]:
        """The executable and the libraries that the process has loaded."""
        return self.process.modules()

    @functools.cached_property
    def regions(self) -> list[ProcessRegion]:
        """The scratch regions that the process has or will get, but for those that finish blocked calls."""
        return [region for region in read_regions(self.process) if not holds_stubs(region)]

    def _notices(self) -> list[str]:
        """Return a notice if the executable could not be read, provided that the job has looked at the modules."""
        return left_out(self.process, self.modules) if "modules" in vars(self) else []

    def images(self) -> Sequence[Image]:
        return self.modules

    def why_no_markers(self) -> str:
        if left_out(self.process, self.modules):
            return NO_EXECUTABLE
        return EMULATOR if is_emulator(self.modules[0].path) else NO_MARKERS

    def find_probe(self, image: Image, name: str) -> Pointer:
        """Return the image's own function, or the executable's. Any other library could be closed while in use."""
        with contextlib.suppress(RefusedError):
            if isinstance(own := find_probe(image, name), int):
                return own
        executable = self.modules[0]
        if executable.is_executable and isinstance(theirs := find_probe(executable, name), int):
            return ExternalPointer.at(executable.bias + theirs)
        raise RefusedError(f"{image.path}: neither it nor the executable defines '{name}'")

    def code_space(self, image: Image, near: int) -> ProcessRegion:
        """Return a scratch region that is within a jump's reach of the whole module."""
        assert isinstance(image, Module)
        return self._region_near(image, 0, _CODE_FOR_A_DISPATCHER)

    def _region_near(self, module: Module, data_size: int, code_size: int) -> ProcessRegion:
        """Return one of a module's regions that has so much free, or else a new one."""
        region = next(
            (region for region in regions_of(module, self.regions) if region.has_free(data_size, code_size)), None
        )
        region = region or self.new_region(
            data_size + DISPATCHER_STATE_SIZE, code_size + _CODE_FOR_A_DISPATCHER, module
        )
        region.bias = module.bias
        return region

    def new_region(self, data_size: int, code_size: int, near: Module | None = None) -> ProcessRegion:
        """Choose the addresses for a new scratch region. It is not mapped until `fill_regions`."""
        data_size += -data_size % GRAIN
        span = self.free_span(data_size + OVERHEAD + code_size, near)
        self.regions.append(
            ProcessRegion(self.process.architecture, span.start + data_size, data_size, len(span) - data_size)
        )
        return self.regions[-1]

    def free_span(self, size: int, near: Module | None) -> range:
        """Return whole pages that are free for a scratch region. The caller must add that to `regions`."""
        process, planned = self.process, [region.span for region in self.regions if not region.is_mapped]
        span, reach = (near.span, process.architecture.threads.reach) if near else (None, 0)
        size += -size % GRAIN
        start = free_address(process, size, span, reach, planned)
        if start is None:
            where = f"within a jump's reach of {near.path}" if near else "left"
            raise RefusedError(f"{self.name}: it has no free addresses {where}; patch its file instead")
        return range(start, start + size)

    def probes_of(self, module: Module) -> ModuleProbes:
        """Return the probes in a module's memory, in order to switch some of them with the next commit."""
        self._unwinders = self._unwinders or Unwinders(self.process, self.regions, self._start_plan)
        return self._unwinders.probes_of(module)

    def _start_plan(self, module: Module) -> ModuleProbes:
        return ModuleProbes(module, self.regions, self.module_cache, functools.partial(self._region_near, module))

    def switch_probes(
        self, image: Image, markers: Sequence[Marker], probes: Sequence[Declaration], on: bool, function: Pointer | None
    ) -> ProbePatch:
        """Enable or disable USDT probes, and keep what traces have on. With no new format, a probe keeps its own."""
        assert isinstance(image, Module)
        if isinstance(function, Import):
            function = image.run_time_value(function)
            function = None if function is None else function - image.bias
        patched = self.probes_of(image)
        enabled = {key.name: key for key, listeners in patched.listeners.items() if listeners.is_enabled}
        wanted = dict(patched.listeners)
        for probe in probes:
            key = ProbeKey(probe.kind, probe.name, probe.format)
            if old := enabled.get(probe.name):
                wanted[old] = Listeners(wanted[old].traces)
                if probe.format is None:
                    key = old
            if on:
                wanted[key] = Listeners(wanted.get(key, Listeners()).traces, is_enabled=True, function=function)
        patch, refusals, notices = patched.plan(wanted)
        names = [probe.name for probe in probes if probe.name not in refusals]
        changed = [key.name for key in wanted if wanted[key] != patched.listeners.get(key, Listeners())]
        return ProbePatch(patch._replace(names=names, changed=sorted(set(changed) & set(names))), refusals, notices)

    def in_helper(self, action: Callable[[], T]) -> T:
        """Run an action that stops threads in a helper process, which finishes it even if markpatch is killed.

        The action can change the process and return a value, but whatever it changes in Python's memory is lost.
        """
        return action() if self._stopped else in_helper([self.process.pid], action)

    def call_remotely(self, action: Callable[[RemoteThread], T], choice: ThreadChoice | None = None) -> T:
        """Run `action` in a helper, with one of the process's threads, which makes calls for it."""

        def checked_action(thread: RemoteThread) -> T:
            self.check_remote_calls()  # the thread may have installed a filter just before it stopped
            return action(thread)

        self.check_remote_calls()
        dispatcher = self.module_cache.block(DISPATCHER, self.process.architecture, self.name)
        resumer = self.call_resumer()
        return self.in_helper(
            lambda: call_remotely(self.process, dispatcher, checked_action, self._stopped, choice, resumer)
        )

    def while_stopped(self, action: Callable[[Sequence[Tracee]], T]) -> T:
        """Run `action` in a helper, while none of the process's threads runs.

        `action` must write no code. It is not given the threads that are left asleep in a system call, and runs again
        if one of them wakes.
        """
        if self._stopped:
            return action(self._stopped)
        watch = SleeperWatch(self.process, self.check_remote_calls, self._call_with)

        def until_none_wakes(tracees: list[Tracee]) -> tuple[T, list[int]]:
            result = action(tracees)
            while woken := watch.stop_woken():
                tracees += woken
                result = action(tracees)
            return result, [tracee.registers(self.process.architecture)["sp"] for tracee in tracees]

        result, self._stack_pointers = self._stop_in_helper(until_none_wakes, watch)
        return result

    def _stop_in_helper(self, action: Callable[[list[Tracee]], T], resumer: CallResumer) -> T:
        return self.in_helper(lambda: while_stopped(self.process.pid, action, self._patience, resumer))

    def has_parked_frame(self, code: Sequence[range]) -> bool:
        """After `while_stopped`: return whether a signal frame on none of the threads' stacks leads into some code."""
        return has_parked_frame(self.process, code, self._stack_pointers)

    def while_all_stopped(self, action: Callable[[Sequence[Tracee]], T]) -> T:
        """Stop every thread, even those that are asleep, and run `action` with them for as long as it takes."""
        return while_stopped(self.process.pid, action, self._patience, self.call_resumer())

    def _commit_stopped(self, transaction: Transaction) -> bool:
        """Commit a transaction while no thread runs. Returns False if the memory is no longer as it expects."""
        if self._stopped:
            return transaction.commit(self._stopped)
        return self._stop_in_helper(transaction.commit, self.call_resumer())

    def _commit_to_known_modules(self, transaction: Transaction) -> bool:
        """Commit as `_commit_stopped` does, unless a library has been opened or closed since the plan was made."""
        if self._stopped:
            return transaction.commit(self._stopped)
        planned_for = self.process.loaded_files()

        def commit(tracees: Sequence[Tracee]) -> bool:
            self.process.read_mappings()
            return self.process.loaded_files() == planned_for and transaction.commit(tracees)

        return self._stop_in_helper(commit, self.call_resumer())

    def call_resumer(self) -> CallResumer:
        """Return an observer for one stop, which hides that from the system calls that it interrupts."""
        return CallResumer(self.process, self.check_remote_calls, self._call_with)

    def _call_with(self, tracee: Tracee, action: Callable[[RemoteThread], object]) -> None:
        """Run `action` with one particular stopped thread, which makes calls for it while the others may run."""
        dispatcher = self.module_cache.block(DISPATCHER, self.process.architecture, self.name)
        if RemoteCallStub(self.process, dispatcher).left_behind():  # a thread that is running may still be in it
            raise RefusedError(f"{self.name}: it has the code of a markpatch that was killed")
        call_remotely(self.process, dispatcher, action, [tracee])

    def fill_regions(
        self, then: Callable[[RemoteThread], None] | None = None, choice: ThreadChoice | None = None
    ) -> None:
        """Map the new regions and write all that was added. `then` gets the same thread, which spares a stop."""
        pending = [region for region in self.regions if region.has_additions]
        for region in pending:
            region.trim()

        def fill(thread: RemoteThread | None) -> None:
            for region in pending:
                if thread and not region.is_mapped:
                    map_region(self.process, region, thread.system_call)
                with self.process.writing("markpatch's own code"):
                    region.fill(self.process)
            if thread and then:
                then(thread)

        if then or not all(region.is_mapped for region in pending):
            self.call_remotely(fill, choice)
            for region in pending:
                region.mark_filled()
        else:
            fill(None)

    def commit(self, patches: Sequence[Patch]) -> Committed:
        """Carry out the patches. Raises OutOfDateError if the process has changed since they were planned.

        Unwinders know of added code from before the first jump leads there until the last thread has left it.
        """
        unwinders, self._unwinders = self._unwinders, None
        if unwinders is None:  # no probe has been planned
            return self._commit(patches)
        committed = self._commit([*unwinders.introductions(), *patches])
        self.release_unwinders(unwinders)
        return committed

    def commit_by(self, patches: Sequence[Patch], commit_stopped: Callable[[Transaction], bool]) -> Committed:
        """Carry out the patches at a moment of the caller's choice. `commit_stopped` stops the threads and commits."""
        return self._commit(patches, commit_stopped)

    def hook_unwinders(self) -> list[Patch]:
        """Return the patches that make all the added code known to unwinders and gdb. Raises RefusedError."""
        return Unwinders(self.process, self.regions, self._start_plan).hooking()

    def release_unwinders(self, unwinders: Unwinders | None = None) -> None:
        """Take out the hooks for unwinders, if nothing leads to added code any more and no thread is left there."""
        unwinders = unwinders or Unwinders(self.process, self.regions, self._start_plan)
        removals = [] if self._dry_run else unwinders.removals()
        if not removals or needs_unwinder_hooks(self.process) or not self._are_patches_vacant():
            return
        if unwinders.await_leaving(self.while_stopped):
            self._commit(removals)

    def _are_patches_vacant(self) -> bool:
        """Return whether no thread is in the code of a named patch, and none can get there."""
        if not any(region.holds_patch for region in self.regions):
            return True
        from markpatch.targets.process.live_patches.vacancy import vacate_reverted

        return not self._stopped and self.in_helper(lambda: vacate_reverted(self.process, self.call_resumer))

    def introduce_stubs(self) -> None:
        """After a job: if its stops have left a thread waiting in a stub, make that stub known to the unwinders.

        Their hooks then stay until a later job finds the stub empty. The job has been done, so this raises nothing.
        """
        for _ in range(_TRIES_WHILE_RUNNING):  # the stops for this may move the thread to yet another stub
            with contextlib.suppress(RefusedError, BadFileError, OSError):
                if self._dry_run or not needs_unwinder_hooks(self.process):
                    return
                fresh = ProcessTarget(self.process, self.module_cache, patience=self._patience)
                if not fresh._commit(fresh.hook_unwinders()).edits:
                    return

    def _commit(
        self, patches: Sequence[Patch], commit_stopped: Callable[[Transaction], bool] | None = None
    ) -> Committed:
        """Write some patches as one transaction, and stop the process for it only if that is needed."""
        placed: list[tuple[Module, list[MemoryEdit]]] = []
        expected: list[Expectation] = []
        hook_pointers: list[Expectation] = []
        changed: set[str] = set()
        moves: dict[int, int] | None = None
        for patch in patches:
            module = patch.image
            assert isinstance(module, Module)
            if own := all_memory_edits(module, patch.steps):
                placed.append((module, own))
                changed.update(patch.names if patch.changed is None else patch.changed)
            if own and patch.moves is not None:
                moves, loaded = moves or {}, module.bias.__add__
                moves.update(zip(map(loaded, patch.moves), map(loaded, patch.moves.values()), strict=True))
            if patch.planned_from:
                expected += expectations(module, patch.planned_from)
                hook_pointers += runtime_hooks(module, patch.planned_from)
        edits = [edit for _, own in placed for edit in own]
        if placed and not self._dry_run:
            self.fill_regions()
            modules = {patch.image for patch in patches if isinstance(patch.image, Module)}
            transaction = Transaction(self.process, modules, edits, expected, moves or {})
            if any(patch.is_indivisible for patch in patches):
                is_written = self._commit_to_known_modules(transaction)
            elif self._stopped or moves is not None or must_stop(self.process, self.modules, placed):
                is_written = (commit_stopped or self._commit_stopped)(transaction)
            else:  # a runtime that was loaded just now has hooked nothing yet, or else our writes may have undone that
                is_written = transaction.commit() and all(
                    self.process.read(address, len(data)) == data for address, data in hook_pointers
                )
            if not is_written:
                raise OutOfDateError
        return Committed([edit for edit in edits if isinstance(edit, Edit)], changed, self._notices())
