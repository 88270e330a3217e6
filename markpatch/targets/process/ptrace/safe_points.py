"""Finds a thread at a safe point: surely in neither the allocator nor the dynamic linker, so it can call dlopen."""

from collections.abc import Sequence

from markpatch.arch.threads import Registers
from markpatch.elf.relocations import word_code
from markpatch.targets.process.blocked_calls.stop_effects import StopEffect, stop_effect
from markpatch.targets.process.lifecycle_hooks import function_named
from markpatch.targets.process.modules import Module, Process
from markpatch.targets.process.procfs.maps import BlockedCall, blocked_call, status_of, threads_of
from markpatch.targets.process.ptrace.positions import positions, stack_above
from markpatch.targets.process.ptrace.remote_calls import ThreadChoice
from markpatch.targets.process.ptrace.tracee import Tracee

_ALLOCATOR = ("malloc", "calloc", "realloc", "free", "memalign", "posix_memalign", "aligned_alloc")
_FUTEX_COMMAND, _WAIT_BITSET = 0x7F, 9  # conditions, joins and semaphores wait so, and locks do not
_LONGEST_CALL = 4  # bytes in a system call instruction; the kernel may have put a stopped thread back before it
_REFUSAL = (
    "to bring in the runtime, one must wait for work or run the program's own code, outside any signal handler; "
    "try again, or start the program with `markpatch run`"
)


def _defines(module: Module, function: str) -> bool:
    return bool(module.file and function_named(module.file, function))


class SafePoints:
    """Judges which threads of one process are at a safe point."""

    def __init__(self, process: Process, modules: Sequence[Module], libc: Module) -> None:
        self._process, self._modules, self._libc = process, modules, libc
        self._waits: dict[int, BlockedCall] = {}
        self._loaders = [module for module in modules if _defines(module, "_dl_debug_state")]
        self._allocators = [module for module in modules if module is not libc and _defines(module, "malloc")]

    def choice(self) -> ThreadChoice:
        """Return the rule by which `call_remotely` takes only a thread that is at a safe point."""
        return ThreadChoice(self._candidates, self._accepts, _REFUSAL)

    def _candidates(self) -> list[int]:
        """Return the threads that run or wait for work. Those whose wait a stop does not affect come first."""
        rules, running = self._process.architecture.threads, []
        self._waits = {}
        for thread in threads_of(self._process.pid):
            call = blocked_call(self._process.pid, thread)
            state = status_of(self._process.pid, thread).get("State", "X")
            if state[0] == "R":
                running.append(thread)
            elif call and state[0] == "S":
                is_event = call.number == rules.calls.futex and call.arguments[1] & _FUTEX_COMMAND == _WAIT_BITSET
                if is_event or call.number in rules.sleeps | rules.input_waits:
                    self._waits[thread] = call
        effects = {thread: stop_effect(self._process, thread, call) for thread, call in self._waits.items()}
        unseen = [thread for thread, effect in effects.items() if effect is StopEffect.NONE]
        return list(dict.fromkeys([*unseen, *running, *self._waits]))

    def _accepts(self, tracee: Tracee, registers: Registers) -> bool:
        """Return whether a candidate is at a safe point, now that it has stopped."""
        pc, sp = registers["pc"], registers["sp"]
        module = next((module for module in self._modules if pc in module.span), None)
        if call := self._waits.get(tracee.thread):
            is_at_safe_point = call.sp == sp and 0 <= call.pc - pc <= _LONGEST_CALL
            is_at_safe_point &= module is self._libc or module not in (*self._loaders, *self._allocators)
        else:
            is_at_safe_point = module is not None and module not in (self._libc, *self._loaders, *self._allocators)
        if not is_at_safe_point or not all(map(self._is_consistent, self._loaders)):
            return False
        is_in_handler = len(list(positions(self._process, [tracee]))) > 1
        return not is_in_handler and not self._may_be_in_allocator(sp)

    def _is_consistent(self, loader: Module) -> bool:
        """Return whether a dynamic linker is not changing its libraries: its r_debug.r_state is RT_CONSISTENT."""
        structs = [loader.bias + symbol.value for symbol in loader.symbols.named("_r_debug") if symbol.value]
        return not any(any(self._process.read(address + 3 * loader.pointer_size, 4)) for address in structs)

    def _may_be_in_allocator(self, sp: int) -> bool:
        """Return whether a stack has a return address, even a stale one, into an allocator other than the C library's.

        The C library's allocator never waits or calls out, but one that replaces it may.
        """
        spans = [
            range(module.bias + symbol.value + 2, module.bias + symbol.value + symbol.size)
            for module in self._allocators
            for name in _ALLOCATOR
            for symbol in module.symbols.named(name)
        ]
        if not spans:
            return False
        pointer_size = self._process.architecture.pointer_size
        stack = stack_above(self._process, sp - sp % pointer_size)
        words = memoryview(self._process.read(stack.start, len(stack))).cast(word_code(pointer_size))  # type: ignore[call-overload]
        return any(value in span for value in set(words) for span in spans)
