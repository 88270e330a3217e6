"""Switches the probes in one module's memory: given who is to listen to each probe, it returns the steps.

It finds a patch set that has the wanted probes, or has a new one planned and written. The steps then swap that for
the patch set that is in place, and set each probe's marker and semaphores.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.layouts.abi import MARKPATCH_MARKER_STRUCTS, MARKPATCH_WISH_OFF, MARKPATCH_WISH_ON
from markpatch.native.blocks import DISPATCHER
from markpatch.patching.probes.dispatcher import FileFacts, find_errno, pack_facts
from markpatch.patching.semaphores import Semaphores
from markpatch.patching.site_finder import RunningCode
from markpatch.patching.steps import Disassembly, SetBytes, Step
from markpatch.patching.target import Patch, ProbePatch
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import Probe, UnpatchableError
from markpatch.progress import tracked
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Module
from markpatch.targets.process.patch_set_writer import PatchSetWriter, RegionReserver
from markpatch.targets.process.patch_sets import Control, Listeners, PatchSet, PatchSets, Write, regions_of
from markpatch.targets.process.scratch_regions import ProcessRegion
from markpatch.targets.process.unwinding import lookups

HookFinder = Callable[[str], int]  # gives the run-time address of the hook for a probe's name

_NOT_UNWOUND = "a backtrace that a signal handler takes during a hit may end there"


class ModuleProbes:
    """The probes of one module as they are at one moment. `plan` may be called only once."""

    def __init__(
        self, module: Module, regions: Sequence[ProcessRegion], module_cache: ModuleCache, reserve: RegionReserver
    ) -> None:
        self.module, self._regions, self._module_cache, self._reserve = module, regions, module_cache, reserve
        self._patch_sets = PatchSets(module, regions)
        self._new_region: ProcessRegion | None = None  # where a new patch set has been added
        self._refusals: dict[str, str] = {}
        self._notices: list[str] = []
        self.listeners = self._patch_sets.listeners()
        # `plan` sets these. Their addresses are the module's.
        self.leads_to_probes = False  # whether any probe stays on, other than the hooks for unwinders
        self.hooked_lookups: list[int] = []  # the markers of the hooks for unwinders
        self.debugger_hook = 0  # the function of gdb's JIT interface

    @property
    def lookups(self) -> list[ProbeKey]:
        """The probes at the functions through which unwinders find code, if the module has those."""
        file = self._module_cache.file_of(self.module, self._patch_sets)
        return list(self._module_cache.lookups(file)) if file else []

    @property
    def callers_of_functions(self) -> list[range]:
        """The run-time addresses of the module's dispatchers, if any probe has them call a function of the program."""
        if all(listeners.function is None for listeners in self.listeners.values()):
            return []
        module = self.module
        size = len(self._module_cache.block(DISPATCHER, module.architecture, module.path).contents_named(".text"))
        starts = (module.bias + patch_set.dispatcher.start for patch_set in self._patch_sets.all)
        return [range(start, start + size) for start in starts]

    @property
    def _file(self) -> ElfFile:
        file = self._module_cache.file_of(self.module, self._patch_sets)
        assert file is not None  # or it would have no probes
        return file

    def plan(self, wanted: Mapping[ProbeKey, Listeners], hook_for: HookFinder | None = None) -> ProbePatch:
        """Return the patch after which just the wanted probes are on, less any new ones that have to be refused.

        Without `hook_for`, the hooks of traced probes stay as they are.
        """
        wanted = {key: listeners for key, listeners in wanted.items() if listeners}
        if wanted.keys() - lookups.HOOKS.keys():
            wanted |= dict.fromkeys(self.lookups, Listeners(is_lookup=True))
        new = self._describe(key for key in wanted if key not in self.listeners)
        keys = {key for key in wanted if key in new or key in self.listeners}
        is_for_a_trace = hook_for is not None  # a trace does not attach while an older markpatch's is running
        if not is_for_a_trace and self._serves_an_older_trace(wanted) and not self._reusable_patch_set(keys, False):
            raise RefusedError(f"{self.module.path}: an older markpatch is tracing it; end that trace first")
        patch_set = self._patch_set_for(keys, is_for_a_trace)
        available = patch_set.controls if patch_set else {}
        if lost := [key for key in wanted if key in self.listeners and key not in available]:
            raise RefusedError(
                f"{self.module.path}: this would take '{lost[0].name}' from whoever has it on; end that first"
            )
        wanted = {key: wanted[key] for key in wanted if key in available and (key in new or key in self.listeners)}
        self.leads_to_probes = bool(wanted.keys() - lookups.HOOKS.keys())
        self.hooked_lookups = [available[key].address for key in lookups.HOOKS if key in wanted]
        if patch_set and self.hooked_lookups:
            self.debugger_hook = patch_set.dispatcher.hooks[lookups.DEBUGGER_HOOK]
        notices = dict.fromkeys(notice for key, probe in new.items() if key in wanted for notice in probe.notices)
        return ProbePatch(self._patch(patch_set, wanted, hook_for), self._refusals, [*notices, *self._notices])

    def _serves_an_older_trace(self, wanted: Mapping[ProbeKey, Listeners]) -> bool:
        """Return whether a trace is to stay on whose tracing agent could not read the sites of a new patch set."""
        outdated = (patch_set for patch_set in self._patch_sets.all if patch_set.is_outdated)
        is_traced = any(listeners.traces for listeners in wanted.values())
        return is_traced and any(map(self._patch_sets.is_in_place, outdated))

    def _describe(self, keys: Iterable[ProbeKey]) -> dict[ProbeKey, Probe]:
        """Return the probes for some keys, and refuse the rest. A function's probes are refused together."""
        probes, refused_functions = {}, set()
        for key in tracked(list(keys), "reading functions"):
            try:
                probes[key] = self._module_cache.describe(self._file, key)
            except UnpatchableError as why:
                self._refuse(key, str(why))
                refused_functions.add(key.function)
        return {key: probe for key, probe in probes.items() if not (key.function and key.function in refused_functions)}

    def _refuse(self, key: ProbeKey, why: str) -> None:
        """Leave a probe out. Only one that the user has asked for counts as a refusal."""
        name, message = key.refusal(self.module.path, why)
        if key in lookups.HOOKS:
            self._notices.append(f"{message}; {_NOT_UNWOUND}")
            self._module_cache.give_up_on(self._file, key, why)
        elif not key.kind.is_tail_target:
            self._refusals[name] = message

    def _patch_set_for(self, keys: set[ProbeKey], is_for_a_trace: bool) -> PatchSet | None:
        """Return a patch set with as many of some probes as can be patched, or None if that is none of them."""
        if not keys:
            return None
        if patch_set := self._reusable_patch_set(keys, is_for_a_trace):
            return patch_set
        probes = self._describe(sorted(keys, key=lambda key: (key.name, key.format or "")))
        running = RunningCode(self._patch_sets.resume_points, self._is_intact)
        planned = self._module_cache.plan(self._file, probes, running)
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
        return next(filter(patch_sets.is_in_place, larger), None)

    def _can_restore(self, patch_set: PatchSet) -> bool:
        """Return whether a patch set that has been taken out can go in again."""
        resume_points = self._patch_sets.resume_points
        return not patch_set.is_outdated and all(
            resume_points.isdisjoint(write.moves_in) and self._is_intact(write.address, write.address + len(write.old))
            for write in patch_set.writes
        )

    def _is_intact(self, start: int, end: int) -> bool:
        """Return whether some code would be as in the file, once our own writes were undone."""
        code = self.module.read(start, end - start)
        if original := self._patch_sets.overwritten:
            code = bytes(original.get(address, byte) for address, byte in enumerate(code, start))
        return code == self._file.read(start, end - start)

    def _patch(
        self, patch_set: PatchSet | None, wanted: dict[ProbeKey, Listeners], hook_for: HookFinder | None
    ) -> Patch:
        """Return the steps, in a safe order: switch probes off, undo old writes, make new ones, switch probes on."""
        present, writes = self._patch_sets.to_undo, patch_set.writes if patch_set else []
        by_address = {write.address: write for write in writes}
        undo = present if any(by_address.get(write.address) != write for write in present) else []
        make = [write for write in writes if undo or not self._patch_sets.has(write)]
        semaphores = Semaphores(self._read, is_running=True)
        steps: list[Step] = []
        for key, control in (self._patch_sets.controls | (patch_set.controls if patch_set else {})).items():
            for semaphore in control.semaphores:
                if not present:  # we raise a semaphore only while code is patched, so this is not ours to lower
                    steps += semaphores.note(key.name, semaphore, 0)
                elif undo or key not in wanted:
                    steps += semaphores.switch(key.name, semaphore, on=False)
            if key not in wanted:
                steps += self._set_marker(key, control, Listeners(), hook=0)
        steps += [self._set_code(write, write.new, write.old) for write in undo]
        steps += [self._set_code(write, write.old, write.new) for write in make]
        if patch_set:
            steps += self._switch_on(patch_set, wanted, hook_for, semaphores)
        moves = {source: target for write in make for source, target in write.moves_in.items()}
        moves |= {source: target for write in undo for source, target in write.moves_out.items()}
        return Patch(self.module, steps, moves=moves)

    def _switch_on(
        self,
        patch_set: PatchSet,
        wanted: dict[ProbeKey, Listeners],
        hook_for: HookFinder | None,
        semaphores: Semaphores,
    ) -> Iterator[Step]:
        """Yield the steps that set the wanted probes' markers and raise their semaphores."""
        if any(listeners.function is not None for listeners in wanted.values()):
            yield from self._set_errno_place(patch_set.dispatcher.start)
        for key, listeners in wanted.items():
            hook: int | None = 0
            if listeners.is_lookup:
                hook = self.module.bias + patch_set.dispatcher.hooks[lookups.HOOKS[key]]
            elif listeners.traces:
                hook = hook_for(key.name) if hook_for else None
            yield from self._set_marker(key, patch_set.controls[key], listeners, hook)
            for semaphore in patch_set.controls[key].semaphores:
                yield from semaphores.switch(key.name, semaphore, on=True)

    def _set_errno_place(self, dispatcher: int) -> Iterator[Step]:
        """Tell a dispatcher where errno is, which it saves and restores around a user's probe function.

        That takes long to find, so it is left until a probe has such a function.
        """
        regions, bias = regions_of(self.module, self._regions), self.module.bias
        region = next(region for region in regions if bias + dispatcher in region.span)
        new = pack_facts(FileFacts(None, region.span.start - bias, *find_errno(self._file)), dispatcher)
        if (old := self._read(dispatcher, len(new))) != new:
            yield SetBytes("the place of errno", dispatcher, old, new, "unknown", "known")

    def _set_marker(self, key: ProbeKey, control: Control, listeners: Listeners, hook: int | None) -> Iterator[Step]:
        """Yield the steps that make a probe's marker serve some listeners. A `hook` of None is left as it is."""
        values = {
            "call": 0 if listeners.function is None else listeners.function - control.address,
            "wish": MARKPATCH_WISH_ON if listeners.is_enabled else MARKPATCH_WISH_OFF,
            "traces": listeners.traces,
        }
        if hook is not None:
            values["hook"] = hook
        for name, value in values.items():
            field = getattr(MARKPATCH_MARKER_STRUCTS[self.module.pointer_size], name)
            address, new = (
                control.address + field.offset,
                (value % (1 << 8 * field.size)).to_bytes(field.size, "little"),
            )
            if (old := self._read(address, field.size)) != new:
                before, after = (hex(int.from_bytes(data, "little")) for data in (old, new))
                yield SetBytes(f"{key.name}: {name}", address, old, new, before, after)

    def _set_code(self, write: Write, old: bytes, new: bytes) -> SetBytes:
        """Return the step that makes a write, or undoes it."""
        isa = self.module.isa_at(write.address)
        before, after = Disassembly(isa, old, write.address), Disassembly(isa, new, write.address)
        return SetBytes(write.subject, write.address, old, new, before, after)

    def _read(self, address: int, size: int) -> bytes:
        """Read the module's memory as it will be once the new patch set is in its region."""
        return (self._new_region and self._new_region.unwritten(address, size)) or self.module.read(address, size)
