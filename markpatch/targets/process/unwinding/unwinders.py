"""Keeps a process's unwinders and debuggers able to pass through the code that has been added to it.

Each addition to a scratch region has an entry that describes it (code_image.py). Before any jump leads into added
code, the entries are linked in a list, the C library's lookups are hooked to read that, and gdb is shown its start.
Once no jump leads there and no thread is left there, the hooks are taken out again.
"""

import itertools
import time
from collections.abc import Callable, Sequence

from markpatch.arch.code import lift
from markpatch.arch.neutral import Transfer
from markpatch.classes import replace
from markpatch.elf.relocations import word_code
from markpatch.errors import RefusedError
from markpatch.patching.steps import SetBytes
from markpatch.patching.target import Patch
from markpatch.targets.process.blocked_calls.stub_regions import read_stub_regions
from markpatch.targets.process.modules import Module, Process
from markpatch.targets.process.patch_sets import Listeners, regions_of
from markpatch.targets.process.probes import ModuleProbes
from markpatch.targets.process.ptrace.positions import positions, stack_above
from markpatch.targets.process.ptrace.tracee import Tracee
from markpatch.targets.process.scratch_regions import ProcessRegion
from markpatch.targets.process.unwinding import lookups
from markpatch.targets.process.unwinding.debugger_symbols import JitInterface, symbol_steps

_NOT_UNWOUND = "without that hook, an exception or a cancellation could not pass through added code"
_MOST_LOOKS = 40  # how often the process is stopped to see whether its threads have left the added code
_DIRECT_CALL_SIZES = 4, 5  # the sizes in bytes that a direct call has in any of the instruction sets

StoppedAction = Callable[[Sequence[Tracee]], set[int]]


class Unwinders:
    """Plans the changes that unwinders and debuggers need around one commit to one process."""

    def __init__(
        self, process: Process, regions: Sequence[ProcessRegion], probes_of: Callable[[Module], ModuleProbes]
    ) -> None:
        """`probes_of` starts a plan for a module."""
        self._process, self._regions, self._start_plan = process, regions, probes_of
        self._plans: list[ModuleProbes] = []

    def probes_of(self, module: Module) -> ModuleProbes:
        """Start the one plan for a module, and take note of what comes of it."""
        self._plans.append(self._start_plan(module))
        return self._plans[-1]

    def introductions(self) -> list[Patch]:
        """Return the patches that make added code known to unwinders and gdb. They must precede the planned ones.

        Raises RefusedError if a lookup cannot be hooked.
        """
        return self.hooking() if any(plan.leads_to_probes for plan in self._plans) else []

    def hooking(self) -> list[Patch]:
        """Return the patches that hook the lookups and list all the added code, even if no probe is planned."""
        hooks = [] if any(plan.lookups for plan in self._plans) else self._hook_the_c_library()
        if refusals := [refusal for plan in self._plans for refusal in plan.lookup_refusals]:
            raise RefusedError(*(f"{refusal}; {_NOT_UNWOUND}" for refusal in refusals))
        hooked = [plan for plan in self._plans if plan.hooked_lookups]
        if not hooked:
            return hooks
        module = hooked[0].module
        heads = [
            plan.module.bias + lookups.first_entry_of(control, module.pointer_size)
            for plan in hooked
            for control in plan.hooked_lookups
        ]
        descriptor = module.bias + hooked[0].hooked_lookups[0] + lookups.STATE_OFFSET
        interface = JitInterface(module.bias + hooked[0].debugger_hook, descriptor)
        return [_patch_at(module, [*self._links(heads), *symbol_steps(self._process, interface)]), *hooks]

    def _hook_the_c_library(self) -> list[Patch]:
        """Return the patches that hook the C library's lookups. If it has a plan of its own, that has hooked them."""
        patches = []
        planned = {plan.module.span for plan in self._plans}
        for module in self._process.modules():
            if module.span not in planned and (plan := self._start_plan(module)).lookups:
                self._plans.append(plan)
                wanted = plan.listeners | dict.fromkeys(plan.lookups, Listeners(is_lookup=True))
                patches.append(plan.plan(wanted).patch)
        return patches

    def _links(self, heads: list[int]) -> list[SetBytes]:
        """Return the steps that link all the entries in a list, to which the words at `heads` lead.

        Entries are linked in order of address, from the last, so a thread that is walking the list loses none of them.
        """
        regions = [*self._regions, *read_stub_regions(self._process)]
        entries = sorted({entry for region in regions for entry in region.unwind_entries if entry}, reverse=True)
        links = [(entry, following) for following, entry in itertools.pairwise([0, *entries])]
        links += [(head, entries[-1]) for head in heads]
        pointer_size, steps = self._process.architecture.pointer_size, []
        for address, entry in links:
            unwritten = (region.unwritten(address - region.bias, pointer_size) for region in self._regions)
            old = next(filter(None, unwritten), None) or self._process.read(address, pointer_size)
            if old != (new := entry.to_bytes(pointer_size, "little")):
                steps.append(SetBytes("list of added code", address, old, new, old[::-1].hex(), new[::-1].hex()))
        return steps

    def removals(self) -> list[Patch]:
        """After the commit: return the patches that take the hooks out, if no probe is left in any module."""
        if any(plan.leads_to_probes for plan in self._plans):
            return []
        self._process.read_mappings()
        plans = [self._start_plan(module) for module in self._process.modules() if regions_of(module, self._regions)]
        if any(key not in lookups.HOOKS for plan in plans for key in plan.listeners):
            return []
        patches = [plan.plan({}).patch for plan in plans if plan.listeners]
        return [_patch_at(plans[0].module, symbol_steps(self._process, None)), *patches] if patches else []

    def await_leaving(self, while_stopped: Callable[[StoppedAction], set[int]]) -> bool:
        """Return whether each thread has been seen outside the added code. If not, the hooks are left for later."""
        inside: set[int] | None = None

        def look(tracees: Sequence[Tracee]) -> set[int]:
            doubtful = [tracee for tracee in tracees if inside is None or tracee.thread in inside]
            return {tracee.thread for tracee in doubtful if self._is_inside(tracee)}

        for _ in range(_MOST_LOOKS):
            if not (inside := while_stopped(look)):
                return True
            time.sleep(0.001)
        return False

    def _is_inside(self, tracee: Tracee) -> bool:
        """Return whether a stopped thread is in added code, or in a function of the program's called from there."""
        code = [range(region.start, region.span.stop) for region in self._regions]
        places = list(positions(self._process, [tracee]))
        if any(place.pc in span for place in places for span in code):
            return True
        callers = [span for plan in self._plans for span in plan.callers_of_functions]
        if not callers:
            return False
        pointer_size = self._process.architecture.pointer_size
        stack = stack_above(self._process, places[0].sp - places[0].sp % pointer_size)
        words = memoryview(self._process.read(stack.start, len(stack))).cast(word_code(pointer_size))  # type: ignore[call-overload]
        return any(word in span and not self._follows_inner_call(word, span) for word in set(words) for span in callers)

    def _follows_inner_call(self, pointer: int, dispatcher: range) -> bool:
        """Return whether a return address is that of a call from one function of a dispatcher to another.

        Such words stay on a stack long after a hit, and say nothing of whether a function of the program's is running.
        """
        architecture = self._process.architecture
        isa, end = architecture.isa_of_pointer(pointer), pointer & ~architecture.mode_mask
        for size in _DIRECT_CALL_SIZES:
            for call in lift(isa.name, self._process.read(end - size, size), end - size):
                if call.transfer is Transfer.CALL and call.end == end and isinstance(call.target, int):
                    return call.target in dispatcher
        return False


def _patch_at(module: Module, steps: list[SetBytes]) -> Patch:
    """Return steps that have run-time addresses as a patch of some module, for which every thread is stopped."""
    return Patch(module, [replace(step, address=step.address - module.bias) for step in steps], moves={})
