"""Switches the probes in one module's memory: given who is to listen to each probe, it returns the steps.

It finds a patch set that has the wanted probes, or has a new one planned and written. The steps then swap that for
the patch set that is in place, and set each probe's marker and semaphores.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from markpatch.allocator import freeing_eagerly
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.layouts.abi import MARKPATCH_MARKER_STRUCTS
from markpatch.native.blocks import DISPATCHER
from markpatch.patching.probes.dispatcher import FileFacts, find_errno, pack_facts
from markpatch.patching.semaphores import Semaphores
from markpatch.patching.site_finder import RunningCode
from markpatch.patching.steps import Disassembly, SetBytes, Step, Write
from markpatch.patching.target import Patch, ProbePatch
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import Probe, ProbeKind
from markpatch.targets.process.lifecycle_hooks import function_named
from markpatch.targets.process.marker_steps import MarkerSetting, MarkerSteps
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Module
from markpatch.targets.process.patch_set_writer import PatchSetWriter, RegionReserver
from markpatch.targets.process.patch_sets import Listeners, PatchSet, PatchSets, regions_of
from markpatch.targets.process.scratch_regions import ProcessRegion
from markpatch.targets.process.transaction import Expectation
from markpatch.targets.process.unwinding import lookups

HookFinder = Callable[[ProbeKey], int]  # gives the run-time address of the hook for a probe

_MANY_POINTS = 5000  # Writing so many takes megabytes.
_NOBODY = Listeners()
_BLOCK = 4096  # the unit in which a module's code is compared with its file


class ModuleProbes:
    """The probes of one module as they are at one moment. `plan` may be called only once."""

    def __init__(
        self, module: Module, regions: Sequence[ProcessRegion], module_cache: ModuleCache, reserve: RegionReserver
    ) -> None:
        self.module, self._regions, self._module_cache, self._reserve = module, regions, module_cache, reserve
        self._new_region: ProcessRegion | None = None  # where a new patch set has been added
        self._refusals: dict[str, str] = {}
        self._compared_blocks: set[int] = set()
        self._intact_blocks: set[int] = set()  # those of them that are just as in the file
        self._in_place: PatchSet | None = None  # the one that will be, once the plan has been committed
        # `plan` sets these. Their addresses are the module's.
        self.leads_to_probes = False  # whether any probe stays on, other than the hooks for unwinders
        self.hooked_lookups: list[int] = []  # the markers of the hooks for unwinders
        self.lookup_refusals: list[str] = []  # the message for each of those that cannot be patched
        self.debugger_hook = 0  # the function of gdb's JIT interface

    @functools.cached_property
    def _patch_sets(self) -> PatchSets:
        return PatchSets(self.module, self._regions)

    @functools.cached_property
    def listeners(self) -> dict[ProbeKey, Listeners]:
        """Who listens to each probe that is on, before the plan."""
        return self._patch_sets.listeners()

    @property
    def lookups(self) -> list[ProbeKey]:
        """The probes at the functions through which unwinders find code, if the module has those."""
        file = self.module.file or self._module_cache.file_of(self.module, self._patch_sets)
        return list(self._module_cache.lookups(file)) if file else []

    @property
    def running_code(self) -> RunningCode:
        """What a plan for the module must allow for, beyond its file."""
        module, points = self.module, self._patch_sets.unseen_resume_points
        if self._patch_sets.live_parts:
            return RunningCode(frozenset(map(module.wrapped, points)), self._is_as_in_view, module.has_shadow_stack)
        return RunningCode(points, self._is_intact, module.has_shadow_stack)

    @property
    def callers_of_functions(self) -> list[range]:
        """The run-time addresses of the module's dispatchers, if any probe has them call a function of the program."""
        if all(listeners.function is None for listeners in self.listeners.values()):
            return []
        module = self.module
        size = len(self._module_cache.block(DISPATCHER, module.architecture, module.path).contents_named(".text"))
        starts = (module.bias + patch_set.dispatcher.start for patch_set in self._patch_sets.all)
        return [range(start, start + size) for start in starts]

    @functools.cached_property
    def _file(self) -> ElfFile:
        file = self._module_cache.file_of(self.module, self._patch_sets)
        assert file is not None  # or it would have no probes
        return self._module_cache.as_patched(self.module, file, self._patch_sets) if self.module.file else file

    def plan(self, wanted: Mapping[ProbeKey, Listeners], hook_for: HookFinder | None = None) -> ProbePatch:
        """Return the patch after which just the wanted probes are on, less any new ones that have to be refused.

        Without `hook_for`, the hooks of traced probes stay as they are.
        """
        # There can be tens of thousands of keys, and hashing one is slow. So tables are copied, and then corrected.
        wanted, listening = dict(wanted), self.listeners
        for key in [key for key, listeners in wanted.items() if not listeners]:
            del wanted[key]
        if _has_more_than_lookups(wanted):
            wanted |= dict.fromkeys(self.lookups, Listeners(is_lookup=True))
        new = self._describe([key for key in wanted if key not in listening] if listening else wanted)
        keys = set(new) | set(listening).intersection(wanted)
        is_for_a_trace = hook_for is not None  # a trace does not attach while an older markpatch's is running
        if not is_for_a_trace and self._serves_an_older_trace(wanted) and not self._reusable_patch_set(keys, False):
            raise RefusedError(f"{self.module.path}: an older markpatch is tracing it; end that trace first")
        patch_set = self._in_place = self._patch_set_for(keys, new, is_for_a_trace)
        available = patch_set.controls if patch_set else {}
        if lost := [key for key in listening if key in wanted and key not in available]:
            raise RefusedError(
                f"{self.module.path}: this would take '{lost[0].name}' from whoever has it on; end that first"
            )
        for key in set(wanted) - (keys & set(available)):
            del wanted[key]
        self.leads_to_probes = _has_more_than_lookups(wanted)
        self.hooked_lookups = [available[key].address for key in lookups.HOOKS if key in wanted]
        if patch_set and self.hooked_lookups:
            self.debugger_hook = patch_set.dispatcher.hooks[lookups.DEBUGGER_HOOK]
        notices = dict.fromkeys(
            notice for key, probe in new.items() if probe.notices and key in wanted for notice in probe.notices
        )
        return ProbePatch(self._patch(patch_set, wanted, hook_for), self._refusals, list(notices))

    def evidence_of(self, keys: Sequence[ProbeKey], wanted: Mapping[ProbeKey, Listeners]) -> list[Expectation]:
        """After `plan`: return some bytes that the process has only while some probes are on as they are wanted.

        A module loses all of its probes or none, so one write and one marker are enough. The list is empty if all the
        probes have been refused.
        """
        patch_set, module = self._in_place, self.module
        key = next((key for key in keys if key in patch_set.controls), None) if patch_set else None
        if patch_set is None or key is None or not patch_set.writes:
            return []
        write, traces = patch_set.writes[-1], MARKPATCH_MARKER_STRUCTS[module.pointer_size].traces
        return [
            Expectation(module.bias + write.address, write.new),
            Expectation(module.bias + patch_set.controls[key].address + traces.offset, bytes([wanted[key].traces])),
        ]

    def _serves_an_older_trace(self, wanted: Mapping[ProbeKey, Listeners]) -> bool:
        """Return whether a trace is to stay on whose tracing agent could not read the sites of a new patch set."""
        outdated = (patch_set for patch_set in self._patch_sets.all if patch_set.is_outdated)
        is_in_place = any(map(self._patch_sets.is_in_place, outdated))
        return is_in_place and any(listeners.traces for listeners in wanted.values())

    def _describe(self, keys: Collection[ProbeKey]) -> dict[ProbeKey, Probe]:
        """Return the probes for some keys, and refuse the rest. A function's probes are refused together."""
        described = self._module_cache.describe_all(self._file, keys) if keys else {}
        probes, refused_functions = {}, set()
        for key in keys:
            if isinstance(probe := described[key], str):
                self._refuse(key, probe)
                if key.function:
                    refused_functions.add(key.place)
            else:
                probes[key] = probe
        if refused_functions:
            return {key: probe for key, probe in probes.items() if key.place not in refused_functions}
        return probes

    def _refuse(self, key: ProbeKey, why: str) -> None:
        """Leave a probe out. Only one that the user has asked for counts as a refusal."""
        name, message = key.refusal(self.module.path, why)
        if key in lookups.HOOKS:
            self.lookup_refusals.append(message)
            self._module_cache.give_up_on(self._file, key, why)
        elif not key.kind.is_tail_target:
            self._refusals[name] = message

    def _patch_set_for(self, keys: set[ProbeKey], new: dict[ProbeKey, Probe], is_for_a_trace: bool) -> PatchSet | None:
        """Return a patch set with as many of some probes as can be patched, or None if that is none of them.

        `new` has those of the probes that have been described already.
        """
        if not keys:
            return None
        if patch_set := self._reusable_patch_set(keys, is_for_a_trace):
            return patch_set
        earlier = sorted(keys.difference(new), key=lambda key: (key.name, key.format or ""))
        probes = _with_hooks_last(self._describe(earlier) | new)
        planned = self._module_cache.plan(self._file, probes, self.running_code)
        for key, why in planned.refusals.items():
            self._refuse(key, why)
            if key.function:
                self._module_cache.give_up_on(self._file, key, why)
        if not planned.probes:
            return None
        if planned.refusals and (patch_set := self._reusable_patch_set(set(planned.probes), is_for_a_trace)):
            return patch_set
        writer = PatchSetWriter(self.module, self._patch_sets, self._module_cache, planned, self._reserve)
        self._new_region = writer.region
        with freeing_eagerly() if len(planned.jumps) > _MANY_POINTS else contextlib.nullcontext():
            return writer.write()

    def _reusable_patch_set(self, keys: set[ProbeKey], is_for_a_trace: bool) -> PatchSet | None:
        """Return an earlier patch set with just these probes, or else one with more of them that is in place."""
        patch_sets = self._patch_sets
        usable = [patch_set for patch_set in patch_sets.all if not (is_for_a_trace and patch_set.is_outdated)]
        for patch_set in usable:
            if patch_set.controls.keys() == keys and (
                patch_sets.is_in_place(patch_set) or self._can_restore(patch_set)
            ):
                return patch_set
        if keys <= lookups.HOOKS.keys():  # only the hooks for unwinders are to stay, so the other probes must go
            return None
        larger = (patch_set for patch_set in usable if patch_set.controls.keys() > keys)
        if is_for_a_trace:  # A jump that such a mark stands for would wait for a target that is not patched.
            larger = (it for it in larger if not any(key.is_import_mark and key not in keys for key in it.controls))
        return next(filter(patch_sets.is_in_place, larger), None)

    def _can_restore(self, patch_set: PatchSet) -> bool:
        """Return whether a patch set that has been taken out can go in again."""
        if patch_set.is_outdated or patch_set.live_patches != self._patch_sets.live_patches:
            return False
        resume_points, is_intact = self._patch_sets.unseen_resume_points, self.running_code.is_intact
        return all(
            resume_points.isdisjoint(write.moves_in) and is_intact(write.address, write.address + len(write.old))
            for write in patch_set.writes
        )

    def _is_as_in_view(self, start: int, end: int) -> bool:
        """Do as `_is_intact` for a module that has live patches. The addresses may be wrapped or not."""
        own, original = self.module.unwrapped(start), self._patch_sets.overwritten
        code = bytes(original.get(at, byte) for at, byte in enumerate(self.module.read(own, end - start), own))
        return code == self._file.read(self.module.wrapped(start), end - start)

    def _is_intact(self, start: int, end: int) -> bool:
        """Return whether some code would be as in the file, once our own writes were undone."""
        block = start // _BLOCK
        if block in self._intact_blocks and (end - 1) // _BLOCK == block:
            return True
        if block not in self._compared_blocks:
            self._compared_blocks.add(block)
            stored = self._file.read_up_to(block * _BLOCK, _BLOCK)
            if len(stored) == _BLOCK and self.module.read(block * _BLOCK, _BLOCK) == stored:
                self._intact_blocks.add(block)
        code = self.module.read(start, end - start)
        if original := self._patch_sets.overwritten:
            code = bytes(original.get(address, byte) for address, byte in enumerate(code, start))
        return code == self._file.read(start, end - start)

    def _patch(
        self, patch_set: PatchSet | None, wanted: dict[ProbeKey, Listeners], hook_for: HookFinder | None
    ) -> Patch:
        """Return the steps, in a safe order: switch probes off, undo old writes, make new ones, switch probes on."""
        present, writes = self._patch_sets.to_undo, patch_set.writes if patch_set else []
        by_address = {write.address: write.new for write in writes} if present else {}
        undo = present if any(by_address.get(write.address) != write.new for write in present) else []
        make = writes if undo or not present else [write for write in writes if not self._patch_sets.has(write)]
        semaphores, markers = Semaphores(self._read, is_running=True), MarkerSteps(self._read, self.module.pointer_size)
        controls = self._patch_sets.controls | (patch_set.controls if patch_set else {})
        steps: list[Step] = []
        for key, control in controls.items():
            for semaphore in control.semaphores:
                if not present:  # we raise a semaphore only while code is patched, so this is not ours to lower
                    steps += semaphores.note(key.name, semaphore, 0)
                elif undo or key not in wanted:
                    steps += semaphores.switch(key.name, semaphore, on=False)
        unwanted = sorted((controls[key].address, key.name) for key in set(controls).difference(wanted))
        steps += markers.for_each_field([MarkerSetting(name, at, _NOBODY, hook=0) for at, name in unwanted])
        steps += [self._set_code(write, write.new, write.old) for write in undo]
        if hook_for:  # A trace shows no steps.
            steps += make
        else:
            steps += [self._set_code(write, write.old, write.new) for write in make]
        if patch_set:
            steps += self._switch_on(patch_set, wanted, hook_for, markers)
            for key, control in patch_set.controls.items():
                if control.semaphores and key in wanted:
                    for semaphore in control.semaphores:
                        steps += semaphores.switch(key.name, semaphore, on=True)
        moves: dict[int, int] = {}
        for write in make:
            moves.update(write.moves_in)
        for write in undo:
            moves.update(write.moves_out)
        return Patch(self.module, steps, moves=moves)

    def _switch_on(
        self, patch_set: PatchSet, wanted: dict[ProbeKey, Listeners], hook_for: HookFinder | None, markers: MarkerSteps
    ) -> list[Step]:
        """Return the steps that set the wanted probes' markers."""
        steps: list[Step] = []
        if any(listeners.function is not None for listeners in wanted.values()):
            steps += self._set_errno_place(patch_set.dispatcher.start)
        earlier = {control.address for control in self._patch_sets.controls.values()}
        new: dict[tuple[Listeners, int | None], list[int]] = defaultdict(list)
        others: list[MarkerSetting] = []
        new_name, controls, hook_kind = "", patch_set.controls, ProbeKind.HOOK
        for key, listeners in wanted.items():
            hook: int | None = 0
            if listeners.is_lookup:
                hook = self.module.bias + patch_set.dispatcher.hooks[lookups.HOOKS[key]]
            elif listeners.traces:
                hook = hook_for(key) if hook_for else None
            address = controls[key].address
            if address in earlier or key.kind is hook_kind:
                others.append(MarkerSetting(key.name, address, listeners, hook))
            else:
                new[listeners, hook].append(address)
                new_name = new_name or key.name
        return [*steps, *markers.for_new_markers(new_name, new), *markers.for_each_field(others)]

    def _set_errno_place(self, dispatcher: int) -> Iterator[Step]:
        """Tell a dispatcher where errno is, which it saves and restores around a user's probe function.

        That takes long to find, so it is left until a probe has such a function.
        """
        regions, bias = regions_of(self.module, self._regions), self.module.bias
        region = next(region for region in regions if bias + dispatcher in region.span)
        errno = find_errno(self._file)
        pointer = 0 if any(errno) else self._errno_function_of_process()
        new = pack_facts(FileFacts(None, region.span.start - bias, *errno, errno_pointer=pointer), dispatcher)
        if (old := self._read(dispatcher, len(new))) != new:
            yield SetBytes("the place of errno", dispatcher, old, new, "unknown", "known")

    def _errno_function_of_process(self) -> int:
        """Return the run-time pointer to the C library's __errno_location, or 0 if the process has none."""
        for module in self.module.neighbours():
            file = self._module_cache.file_of(module, PatchSets(module, self._regions))
            if file and (function := function_named(file, "__errno_location")):
                return module.bias + function
        return 0

    def _set_code(self, write: Write, old: bytes, new: bytes) -> SetBytes:
        """Return the step that makes a write, or undoes it."""
        isa = self.module.isa_at(write.address)
        before, after = Disassembly(isa, old, write.address), Disassembly(isa, new, write.address)
        return SetBytes(write.subject, write.address, old, new, before, after)

    def _read(self, address: int, size: int) -> bytes:
        """Read the module's memory as it will be once the new patch set is in its region."""
        return (self._new_region and self._new_region.unwritten(address, size)) or self.module.read(address, size)


def _has_more_than_lookups(keys: Collection[ProbeKey]) -> bool:
    """Return whether some keys include a probe other than the hooks for unwinders."""
    return any(key not in lookups.HOOKS for key in keys)


def _with_hooks_last(probes: dict[ProbeKey, Probe]) -> dict[ProbeKey, Probe]:
    """Order the probes of a new patch set, and so their markers.

    Other steps write beside the markers of hooks, so those must not be among the markers that are set in one step.
    """
    hook = ProbeKind.HOOK
    for key in [key for key in probes if key.kind == hook]:
        probes[key] = probes.pop(key)
    return probes
