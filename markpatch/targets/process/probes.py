"""Plans the patching of probes in one module's memory: from who is to listen, to the steps that bring that about."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.markers import records
from markpatch.model import Semaphore
from markpatch.native.blocks import DISPATCHER
from markpatch.patching.live_detours import Obstacles
from markpatch.patching.probes.dispatcher import FileFacts, block_functions, copy_block, find_errno, pack_facts
from markpatch.patching.probes.live_planner import Placement
from markpatch.patching.probes.marker_table import CONTROL, write_control
from markpatch.patching.probes.stubs import Visit, write_stubs
from markpatch.patching.semaphores import Semaphores
from markpatch.patching.steps import SetBytes, Step, code_text
from markpatch.patching.target import Patch, ProbePatch
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import Probe, UnpatchableError
from markpatch.probes.tail_calls import followed
from markpatch.progress import tracked
from markpatch.targets.process.module_cache import ModuleCache, WrittenPatchSet
from markpatch.targets.process.modules import Module
from markpatch.targets.process.patch_sets import (
    Control,
    Listeners,
    PatchSet,
    PatchSets,
    Write,
    record_of,
    rooms_of,
)
from markpatch.targets.process.scratch_regions import ProcessRegion
from markpatch.targets.process.unwinding import lookups
from markpatch.targets.unwind.frames import FrameSection
from markpatch.targets.unwind.relays import overriding_commons

SEMAPHORE_COUNT, SEMAPHORE_ITEM = struct.Struct("<I"), struct.Struct("<iI")  # a struct semaphore_list

_BYTES_FOR_A_POINT = 2048  # more than its stub, trampoline, operands, unwind entries and record take
_NOT_UNWOUND = "a backtrace that a signal handler takes during a hit may end there"


class ModuleProbes:
    """One module at one moment. Plan with it once."""

    def __init__(
        self,
        module: Module,
        rooms: Sequence[ProcessRegion],
        module_cache: ModuleCache,
        reserve: Callable[[int, int], ProcessRegion],
    ) -> None:
        """`reserve` gives a room near the module with that much data and code free."""
        self.module, self._rooms, self._module_cache, self._reserve = module, rooms, module_cache, reserve
        self._patch_sets = PatchSets(module, rooms)
        self._refusals: dict[str, str] = {}
        self._room: ProcessRegion | None = None
        self._notices: list[str] = []
        self.listeners = self._patch_sets.listeners()
        # What comes of the plan, with addresses in the module:
        self.leads_to_probes = False  # some are left on, besides the lookups
        self.hooked_lookups: list[int] = []  # their markers
        self.debugger_hook = 0

    @property
    def lookups(self) -> list[ProbeKey]:
        """The probes at the functions through which unwinders find code, if the module has those."""
        file = self._module_cache.file_of(self.module, self._patch_sets)
        return list(self._module_cache.lookups(file)) if file else []

    @property
    def callers_of_functions(self) -> list[range]:
        """The run-time addresses of the agents, if any probe had them call a function of the program's."""
        if all(listeners.function is None for listeners in self.listeners.values()):
            return []
        size = len(
            self._module_cache.block(DISPATCHER, self.module.architecture, self.module.path).contents_named(".text")
        )
        return [range(start := self.module.bias + patch_set.agent, start + size) for patch_set in self._patch_sets.all]

    def plan(self, wanted: Mapping[ProbeKey, Listeners], hook_for: Callable[[str], int] | None = None) -> ProbePatch:
        """`hook_for` gives the run-time address of the hook for a probe's name. Without it, hooks stay as they are."""
        wanted = {key: listeners for key, listeners in wanted.items() if listeners}
        if wanted.keys() - lookups.HOOKS.keys():
            wanted |= dict.fromkeys(self.lookups, Listeners(is_lookup=True))
        described = self._describe(key for key in wanted if key not in self.listeners)
        wanted = {key: listeners for key, listeners in wanted.items() if key in described or key in self.listeners}
        patch_set = self._patch_set_for(wanted.keys())
        if lost := [key for key in wanted if key in self.listeners and not (patch_set and key in patch_set.controls)]:
            raise RefusedError(
                f"{self.module.path}: this would take '{lost[0].name}' from whoever has it on; end that first"
            )
        wanted = {key: listeners for key, listeners in wanted.items() if patch_set and key in patch_set.controls}
        controls = self._patch_sets.controls | (patch_set.controls if patch_set else {})
        self.leads_to_probes = bool(wanted.keys() - lookups.HOOKS.keys())
        self.hooked_lookups = [controls[key].address for key in lookups.HOOKS if key in wanted]
        writes = patch_set.writes if patch_set else []
        by_address = {write.address: write for write in writes}
        undo = (
            self._patch_sets.to_undo if any(by_address.get(it.address) != it for it in self._patch_sets.to_undo) else []
        )
        make = [write for write in writes if undo or not self._patch_sets.has(write)]

        # A semaphore is raised only while its code is patched. So with no code patched, none is ours to lower.
        semaphores = Semaphores(self._read, is_running=True)
        steps: list[Step] = []
        for key, control in controls.items():
            for semaphore in control.semaphores if undo or key not in wanted or not self._patch_sets.to_undo else ():
                if self._patch_sets.to_undo:
                    steps += semaphores.switch(key.name, semaphore, on=False)
                else:
                    steps += semaphores.note(key.name, semaphore, 0)
            if key not in wanted:
                steps += self._fields(key, control, Listeners(), 0)
        steps += [self._step(write, write.new, write.old) for write in undo]
        steps += [self._step(write, write.old, write.new) for write in make]
        if patch_set and any(listeners.function is not None for listeners in wanted.values()):
            steps += self._errno_facts(patch_set.agent)
        for key, listeners in wanted.items():
            hook = 0 if not listeners.traces else hook_for(key.name) if hook_for else None
            if patch_set and listeners.is_lookup:
                hook = self.module.bias + patch_set.hooks[lookups.HOOKS[key]]
                self.debugger_hook = patch_set.hooks[lookups.DEBUGGER_HOOK]
            steps += self._fields(key, controls[key], listeners, hook)
            steps += [step for it in controls[key].semaphores for step in semaphores.switch(key.name, it, on=True)]
        moves = {source: to for write in make for source, to in write.moves_in.items()}
        moves |= {source: to for write in undo for source, to in write.moves_out.items()}
        notices = list(dict.fromkeys(it for key, probe in described.items() if key in wanted for it in probe.notices))
        return ProbePatch(Patch(self.module, steps, moves=moves), self._refusals, notices + self._notices)

    @property
    def _file(self) -> ElfFile:
        file = self._module_cache.file_of(self.module, self._patch_sets)
        assert file is not None  # or it would have no probes
        return file

    def _describe(self, keys: Iterable[ProbeKey]) -> dict[ProbeKey, Probe]:
        described, refused = {}, set()
        for key in tracked(list(keys), "reading functions"):
            try:
                described[key] = self._module_cache.describe(self._file, key)
            except UnpatchableError as why:
                self._refuse(key, str(why))
                refused.add(key.function)
        return {key: probe for key, probe in described.items() if not key.function or key.function not in refused}

    def _refuse(self, key: ProbeKey, why: str) -> None:
        if key in lookups.HOOKS:
            self._notices.append(f"{key.refusal(self.module.path, why)[1]}; {_NOT_UNWOUND}")
            self._module_cache.give_up_on(self._file, key, why)
        elif not key.kind.is_tail_target:
            self._refusals.update([key.refusal(self.module.path, why)])

    def _patch_set_for(self, keys: Iterable[ProbeKey]) -> PatchSet | None:
        """One that has those of the probes for which there is room."""
        wanted = set(keys)
        if not wanted:
            return None
        exact = [patch_set for patch_set in self._patch_sets.all if patch_set.controls.keys() == wanted]
        larger = [patch_set for patch_set in self._patch_sets.all if patch_set.controls.keys() > wanted]
        if wanted <= lookups.HOOKS.keys():  # they stay until every thread has left the rest, so the rest must go
            larger = []
        for patch_set in exact + larger:
            is_in_place = all(map(self._patch_sets.has, patch_set.writes))
            if is_in_place or (patch_set in exact and patch_set.hooks and self._can_return_to(patch_set)):
                return patch_set
        described = self._describe(sorted(wanted, key=lambda key: (key.name, key.format or "")))
        planner = self._module_cache.planner(self._file)
        obstacles = Obstacles(self._exits(), self._is_intact)
        placement = planner.place((point for probe in described.values() for point in probe.points), obstacles)
        crowded = {point.boundary.function: why for point, why in placement.refusals.items() if point.boundary}
        for key, probe in described.items():
            reasons = (placement.refusals.get(point) for point in probe.points)
            if why := crowded.get(key.function or "") or next(filter(None, reasons), None):
                self._refuse(key, why)
                wanted.discard(key)
                if key.function:
                    self._module_cache.give_up_on(self._file, key, why)
        kept = {key: probe for key, probe in described.items() if key in wanted}
        # A function that is refused has left no window behind. A probe may have, at its other points.
        if not kept or not all(key.function for key in described.keys() - kept.keys()):
            return self._patch_set_for(kept)
        return self._write_patch_set(kept, placement)

    def _exits(self) -> frozenset[int]:
        return frozenset().union(*(patch_set.exits for patch_set in self._patch_sets.all))

    def _can_return_to(self, patch_set: PatchSet) -> bool:
        exits = self._exits()
        return all(
            exits.isdisjoint(write.moves_in) and self._is_intact(write.address, write.address + len(write.old))
            for write in patch_set.writes
        )

    def _is_intact(self, start: int, end: int) -> bool:
        code = self.module.read(start, end - start)
        if original := self._patch_sets.overwritten:
            code = bytes(original.get(address, byte) for address, byte in enumerate(code, start))
        return code == self._file.read(start, end - start)

    def _write_patch_set(self, described: dict[ProbeKey, Probe], placement: Placement) -> PatchSet:
        agent = self._module_cache.block(DISPATCHER, self.module.architecture, self.module.path)
        new = [key for key in described if key not in self._patch_sets.controls]
        sizes = {key: _control_size(self.module.pointer_size, key, len(described[key].semaphores)) for key in new}
        texts = sum(4 * (len(key.name) + len(key.format or "")) for key in described)
        code_size = (
            texts
            + _BYTES_FOR_A_POINT * sum(len(probe.points) for probe in described.values())
            + len(agent.contents_named(".text"))
        )
        room = self._room = self._reserve(16 + sum(size + -size % 16 for size in sizes.values()), code_size)
        question = self._file, room.bias, frozenset(described), _spans(placement), *self._patch_sets.controls.values()
        known = self._module_cache.patch_sets.get((*question, room.free))
        if known is None:
            before = room.free
            patch_set = self._fill(room, agent, described, placement)
            room.add_unwind_tables(self._file)
            known = self._module_cache.patch_sets[(*question, before)] = WrittenPatchSet(
                patch_set, room.added_since(before)
            )
        else:  # a sibling has had the same, in the same place
            room.add_again(known.additions)
        room.add_record(record_of(self.module, known.patch_set))
        return known.patch_set

    def _fill(
        self, room: ProcessRegion, agent: ElfFile, described: dict[ProbeKey, Probe], placement: Placement
    ) -> PatchSet:
        if room.records:
            earlier = next(it for it in self._patch_sets.all if it.agent + self.module.bias in room.span)
            base, enter, hooks = earlier.agent, earlier.enter, earlier.hooks
        else:
            room.allot_data(4)
            base = copy_block(agent, room, FileFacts(None, room.data_address))
            functions = block_functions(agent, base)
            enter = functions["enter"].start
            hooks = {name: functions[name].start for name in (*lookups.HOOKS.values(), lookups.DEBUGGER_HOOK)}
        controls = {
            key: self._patch_sets.controls.get(key) or self._new_control(room, key, described) for key in described
        }
        visits = [
            Visit(probe, followed(key, point, described), controls[key].address, placement.anchors[point])
            for key, probe in described.items()
            for point in probe.points
        ]
        detours = self._module_cache.planner(self._file).detours
        detoured, _ = write_stubs(detours, placement.windows, room, enter, visits, has_gates=False)
        writes = list(self._relay_rules(room))
        for step in detoured.steps:
            if isinstance(step, SetBytes):
                span = range(step.address, step.address + len(step.new))
                moves_in = {at: detoured.copies[at] for at in span if at in detoured.copies}
                moves_out = {at: detoured.shortcuts[at] for at in span if at in detoured.shortcuts}
                writes.append(Write(step.subject, step.address, step.old, step.new, moves_in, moves_out))
        windows = [*placement.windows, *(window.donor for window in placement.windows if window.donor)]
        exits = frozenset(address for window in windows for address in (window.start, window.end))
        return PatchSet(controls, writes, exits, base, enter, hooks)

    def _relay_rules(self, room: ProcessRegion) -> Iterator[Write]:
        for entry, common in overriding_commons(self._file, room.relays):
            section, field = FrameSection(room.next_address(4)), entry + 4
            section.add([common])
            distance = field - room.add_code(section.contents(), 4)
            new = distance.to_bytes(4, "little", signed=True)
            yield Write("unwind entry", field, self._file.read(field, 4), new, {}, {})

    def _new_control(self, room: ProcessRegion, key: ProbeKey, described: Mapping[ProbeKey, Probe]) -> Control:
        addresses, pointer_size = described[key].semaphores, self.module.pointer_size
        room.allot_data(_control_size(pointer_size, key, len(addresses)))
        if key in lookups.HOOKS:
            room.write_data(room.data_address + lookups.STATE_OFFSET, lookups.DESCRIPTOR_START)
        at = write_control(room, pointer_size, room.data_address, key.name, 0, records.WISH_OFF)
        room.write_data(at, SEMAPHORE_COUNT.pack(len(addresses)))
        items = [at + SEMAPHORE_COUNT.size + index * SEMAPHORE_ITEM.size for index in range(len(addresses))]
        for item, address in zip(items, addresses, strict=True):
            room.write_data(item, SEMAPHORE_ITEM.pack(address - item, 0))
        flags = (item + SEMAPHORE_ITEM.size // 2 for item in items)
        return Control(room.data_address, tuple(map(Semaphore, addresses, flags)))

    def _errno_facts(self, agent: int) -> list[Step]:
        """Tell the agent where errno is, which it keeps around a function of the program's. That takes long to find."""
        room = next(it for it in rooms_of(self.module, self._rooms) if agent + self.module.bias in it.span)
        new = pack_facts(FileFacts(None, room.span.start - self.module.bias, *find_errno(self._file)), agent)
        old = self._read(agent, len(new))
        return [] if old == new else [SetBytes("the place of errno", agent, old, new, "unknown", "known")]

    def _read(self, address: int, size: int) -> bytes:
        return (self._room and self._room.unwritten(address, size)) or self.module.read(address, size)

    def _fields(self, key: ProbeKey, control: Control, listeners: Listeners, hook: int | None) -> list[Step]:
        pointer_size = self.module.pointer_size
        distance = 0 if listeners.function is None else listeners.function - control.address
        values = {
            "call": (distance % (1 << 8 * pointer_size)).to_bytes(pointer_size, "little"),
            "wish": bytes([records.WISH_ON if listeners.is_enabled else records.WISH_OFF]),
            "traces": bytes([listeners.traces]),
            "hook": b"" if hook is None else hook.to_bytes(pointer_size, "little"),
        }
        steps: list[Step] = []
        for name, new in values.items():
            address = control.address + records.marker_field(name, pointer_size)
            if new and (old := self._read(address, len(new))) != new:
                before, after = (hex(int.from_bytes(value, "little")) for value in (old, new))
                steps.append(SetBytes(f"{key.name}: {name}", address, old, new, before, after))
        return steps

    def _step(self, write: Write, old: bytes, new: bytes) -> SetBytes:
        isa = self.module.isa_at(write.address)
        return SetBytes(
            write.subject, write.address, old, new, *(code_text(isa, it, write.address) for it in (old, new))
        )


def _control_size(pointer_size: int, key: ProbeKey, semaphore_count: int) -> int:
    if key in lookups.HOOKS:
        return lookups.CONTROL_SIZE
    return CONTROL[pointer_size].size + SEMAPHORE_COUNT.size + semaphore_count * SEMAPHORE_ITEM.size


def _spans(placement: Placement) -> tuple[tuple[int, int, int | None], ...]:
    return tuple((window.start, window.end, window.hop) for window in placement.windows)
