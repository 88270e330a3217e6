"""Applies a plan for probes to a process: adds a new patch set to a scratch region."""

import ctypes
from collections.abc import Callable, Iterator, Sequence

from markpatch.elf.file import ElfFile
from markpatch.layouts.abi import MARKPATCH_WISH_OFF
from markpatch.layouts.dispatcher import DISPATCHER_STATE_SIZE
from markpatch.layouts.tracing_agent import SemaphoreListItemsStruct, SemaphoreListStruct
from markpatch.model import Semaphore
from markpatch.native.blocks import DISPATCHER, TRACING_AGENT
from markpatch.patching.payloads.probes import ProbePlan
from markpatch.patching.probes.dispatcher import FileFacts, block_functions, copy_block
from markpatch.patching.probes.marker_structs import marker_size, write_markers
from markpatch.patching.probes.recording_stubs import RecordingStubs
from markpatch.patching.probes.stubs import apply_probes
from markpatch.patching.steps import Write
from markpatch.probes.keys import ProbeKey
from markpatch.targets.process.module_cache import ModuleCache, WrittenPatchSet
from markpatch.targets.process.modules import Module
from markpatch.targets.process.patch_sets import UNWIND_ENTRY, Control, DispatcherCopy, PatchSet, PatchSets, record_of
from markpatch.targets.process.scratch_regions import ProcessRegion
from markpatch.targets.process.unwinding import lookups
from markpatch.targets.unwind.frames import FrameSection
from markpatch.targets.unwind.relays import overriding_commons

# This gives a region near a module with so much data and code free. A new one has space for a dispatcher too.
RegionReserver = Callable[[int, int], ProcessRegion]

_CODE_FOR_A_POINT = 2048  # more bytes than its stub, trampoline, descriptor, unwind entries and record take
_LIST_SIZE, _ITEM_SIZE = ctypes.sizeof(SemaphoreListStruct), ctypes.sizeof(SemaphoreListItemsStruct)


class PatchSetWriter:
    """Writes one patch set for one module. Nothing reaches the process until the region is filled."""

    def __init__(
        self, module: Module, earlier: PatchSets, cache: ModuleCache, planned: ProbePlan, reserve: RegionReserver
    ) -> None:
        self._module, self._earlier, self._cache, self._planned = module, earlier, cache, planned
        self._file = planned.plan.code_map.elf
        self._dispatcher = cache.block(DISPATCHER, module.architecture, module.path)
        self._new = dict(planned.probes)  # those that have no marker yet
        for key in earlier.controls:
            self._new.pop(key, None)
        self._semaphores = [probe.semaphores for probe in self._new.values()]
        self._sizes = self._control_sizes()
        self._recording = RecordingStubs(planned, lambda: cache.block(TRACING_AGENT, module.architecture, module.path))
        spare = self._code_for_leaving()
        self.region = reserve(sum(self._sizes) + self._recording.data_size, self._code_size() + spare)
        self.region.spare_code = spare

    def _code_size(self) -> int:
        texts = sum(4 * (len(key.name) + len(key.format or "")) for key in self._planned.probes)
        return texts + _CODE_FOR_A_POINT * len(self._planned.jumps) + self._recording.code_size

    def _code_for_leaving(self) -> int:
        """Return the space to keep for the patch set that follows this one, and has only the hooks for unwinders.

        By then the process may have a seccomp filter that lets it map nothing.
        """
        hooks = sum(key in self._planned.probes for key in lookups.HOOKS)
        return _CODE_FOR_A_POINT * (hooks + 1) if 0 < hooks < len(self._planned.probes) else 0

    def _control_sizes(self) -> list[int]:
        """Return the size of each new probe's marker, together with the semaphore list or the lookup state after it."""
        usual = marker_size(self._module.pointer_size) + _LIST_SIZE
        sizes = [
            lookups.CONTROL_SIZE if key.place is None and key in lookups.HOOKS else usual + len(semaphores) * _ITEM_SIZE
            for key, semaphores in zip(self._new, self._semaphores, strict=True)
        ]
        return [size + -size % 16 for size in sizes]

    def write(self) -> PatchSet:
        """Add the patch set and its record. The bytes are copied if another process got the same at the same place."""
        region, before = self.region, self.region.free
        claims, cached = self._planned.plan.claims, self._cache.patch_sets
        inputs = claims, region.bias, before, tuple(self._earlier.controls.values())
        if written := cached.get(inputs):
            region.add_again(written.additions)
        else:
            # Each run of a program loads it elsewhere, so only the latest bytes of a plan are worth their memory.
            for stale in [key for key in cached if isinstance(key, tuple) and key[0] is claims]:
                del cached[stale]
            patch_set = self._write_anew()
            region.add_unwind_tables(self._file)
            written = cached[inputs] = WrittenPatchSet(patch_set, region.added_since(before))
        region.add_record(record_of(self._module, written.patch_set))
        return written.patch_set

    def _write_anew(self) -> PatchSet:
        """Add the dispatcher if none is in reach, the new probes' markers, and the trampolines and stubs."""
        dispatcher = self._dispatcher_in_reach() or self._add_dispatcher(self._dispatcher)
        controls = self._add_controls()
        markers = {key: control.address for key, control in controls.items()}
        self.region.allot_data(self._recording.data_size)
        applied = apply_probes(
            self._planned, self.region, dispatcher.enter, markers, is_running=True, recording=self._recording
        ).plan
        writes = [*relay_unwind_rules(self._file, self.region), *applied.diversions]
        plan, patches = self._planned.plan, self._earlier.live_patches
        patch_set = PatchSet(
            controls, writes, plan.resume_points, dispatcher, live_patches=patches, recording_stubs=self._recording.code
        )
        if patches:
            from markpatch.targets.process.live_patches.views import as_in_module

            return as_in_module(patch_set, plan, self._module, self._earlier.live_parts)
        return patch_set

    def _dispatcher_in_reach(self) -> DispatcherCopy | None:
        """Return a dispatcher that an earlier patch set has added, and that the stubs in this region can jump to."""
        span, reach = self.region.span, self._module.architecture.threads.reach
        for patch_set in self._earlier.all:
            enter = self._module.bias + patch_set.dispatcher.enter
            is_in_reach = max(span.stop, enter) - min(span.start, enter) <= reach
            if is_in_reach and patch_set.dispatcher.hooks and not patch_set.is_outdated:
                return patch_set.dispatcher
        return None

    def _add_dispatcher(self, block: ElfFile) -> DispatcherCopy:
        """Copy the dispatcher into the region. Its state is the region's first data, as `ModuleProbes` relies on."""
        self.region.allot_data(DISPATCHER_STATE_SIZE)
        start = copy_block(block, self.region, FileFacts(None, self.region.data_address))
        functions = block_functions(block, start)
        hooks = {name: functions[name].start for name in (*lookups.HOOKS.values(), lookups.DEBUGGER_HOOK)}
        return DispatcherCopy(start, functions["enter"].start, hooks)

    def _add_controls(self) -> dict[ProbeKey, Control]:
        """Add the new probes' markers, switched off. Returns the control of each planned probe."""
        region, names = self.region, [key.name for key in self._new]
        region.allot_data(sum(self._sizes))
        markers = write_markers(
            region, self._module.pointer_size, region.data_address, names, self._sizes, wish=MARKPATCH_WISH_OFF
        )
        controls = {key: control for key, control in self._earlier.controls.items() if key in self._planned.probes}
        for key, marker, semaphores in zip(self._new, markers, self._semaphores, strict=True):
            controls[key] = Control(marker, self._add_semaphore_list(marker, semaphores) if semaphores else ())
        for key in lookups.HOOKS.keys() & self._new.keys():
            region.write_data(controls[key].address + lookups.STATE_OFFSET, lookups.DESCRIPTOR_START)
        return controls

    def _add_semaphore_list(self, marker: int, addresses: Sequence[int]) -> tuple[Semaphore, ...]:
        """Fill in the struct semaphore_list that follows a marker."""
        semaphore_list, semaphores = marker + marker_size(self._module.pointer_size), []
        self.region.write_data(semaphore_list, bytes(SemaphoreListStruct(count=len(addresses))))
        for index, address in enumerate(addresses):
            item = semaphore_list + _LIST_SIZE + index * _ITEM_SIZE
            self.region.write_data(item, bytes(SemaphoreListItemsStruct(semaphore=address - item)))
            semaphores.append(Semaphore(address, item + SemaphoreListItemsStruct.is_raised.offset))
        return tuple(semaphores)


def relay_unwind_rules(file: ElfFile, region: ProcessRegion) -> Iterator[Write]:
    """Yield the writes that give a module's unwind entries rules for the relays that lie in their code."""
    for entry, common in overriding_commons(file, region.relays):
        section, cie_pointer = FrameSection(region.next_address(4)), entry + 4
        section.add([common])
        distance = cie_pointer - region.add_code(section.contents(), 4)
        new = distance.to_bytes(4, "little", signed=True)
        yield Write(UNWIND_ENTRY, cie_pointer, file.read(cie_pointer, 4), new, {}, {})
