"""Drives the tracing agent, which is the code that `trace` and `load` map into a process (c_src/tracing_agent)."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PT_GNU_EH_FRAME
from markpatch.errors import RefusedError
from markpatch.layouts.buffers import TRACE_MAX_SESSIONS
from markpatch.layouts.tracing_agent import (
    AGENT_LOAD_STACK_SIZE,
    AGENT_NO_FILE,
    AGENT_STACK_SIZE,
    AGENT_STATE_SIZE,
    RemoteCallStruct64,
)
from markpatch.native.blocks import TRACING_AGENT
from markpatch.patching.probes.dispatcher import FileFacts, copy_block
from markpatch.targets.process.agent.file_passer import FilePasser
from markpatch.targets.process.agent.state import AgentSession, AgentState, RemoteCall, Restrictions
from markpatch.targets.process.lifecycle_hooks import function_named
from markpatch.targets.process.procfs.clocks import clock_lead_ns
from markpatch.targets.process.procfs.family import pid_space_of
from markpatch.targets.process.procfs.maps import DeniedError
from markpatch.targets.process.ptrace.positions import Position, positions
from markpatch.targets.process.ptrace.remote_calls import RemoteThread
from markpatch.targets.process.ptrace.tracee import OutOfDateError, Tracee
from markpatch.targets.process.scratch_regions import ProcessRegion
from markpatch.targets.process.target import ProcessTarget

LONGEST_PATH = RemoteCallStruct64.path.size - 1

# The first record of the agent's scratch region lists its functions, under a key that stands for the layout of its
# state. Every layout begins with the same sessions, so the agent of an earlier release can still be told to leave.
_RECORD_KEY = "resident 3"
_EARLIER_RECORD_KEYS = ("resident", "resident 2")
_LOAD_STACK_KEY = "load_stack"

_AT_RANDOM, _AT_HWCAP2 = 25, 26
_MOST_WAITS_FOR_HITS = 40
_ERRNO_FUNCTION_SIZE = 64  # __errno_location has fewer bytes of code than this.
_VDSO_FRAME_SIZE = 512  # The vDSO's clock uses fewer bytes of stack than this.
_LONGEST_ERROR = 512


@functools.lru_cache(maxsize=8)
def _public_functions(block: ElfFile) -> dict[str, int]:
    """Return where each of the agent's own functions starts in its block, by its name without `markpatch_`."""
    return {
        function.name.removeprefix("markpatch_"): function.start
        for function in block.symbols.functions()
        if function.name and function.name.startswith("markpatch_")
    }


class TracingAgent:
    """The tracing agent of one process. `functions` has the run-time address of each, without its `markpatch_`."""

    def __init__(self, target: ProcessTarget, region: ProcessRegion, key: str = _RECORD_KEY) -> None:
        self._target = target
        self._process = target.process
        self._region = region
        self.state = AgentState(target.process, region)
        self.functions: Mapping[str, int] = region.records[0][key]

    @classmethod
    def find(cls, target: ProcessTarget) -> Self | None:
        """Return the agent that this release of markpatch has put into the process, if there is one."""
        return next(cls._with_key(target, _RECORD_KEY), None)

    @classmethod
    def of_earlier_releases(cls, target: ProcessTarget) -> list[Self]:
        """Return the agents of earlier releases. Only their sessions can be read, and only `leave` can be called."""
        return [agent for key in _EARLIER_RECORD_KEYS for agent in cls._with_key(target, key)]

    @classmethod
    def _with_key(cls, target: ProcessTarget, key: str) -> Iterator[Self]:
        return (cls(target, region, key) for region in target.regions if region.records and key in region.records[0])

    @classmethod
    def find_or_add(cls, target: ProcessTarget) -> Self:
        """Return the process's agent. A new one is only planned, until the target fills its scratch regions."""
        if found := cls.find(target):
            return found
        block = target.module_cache.block(TRACING_AGENT, target.process.architecture, target.name)
        data_size = AGENT_STACK_SIZE + AGENT_STATE_SIZE
        region = target.new_region(data_size, len(block.contents_named(".text")) + AGENT_STATE_SIZE)
        base = copy_block(block, region, FileFacts(None, AgentState(target.process, region).state_cache_address))
        region.add_record({_RECORD_KEY: {name: base + start for name, start in _public_functions(block).items()}})
        return cls(target, region)

    def free_slot(self) -> int:
        """Return a free index in the agent's table of sessions, for `join`. Refuses if the table is full."""
        free = set(range(TRACE_MAX_SESSIONS)) - {session.slot for session in self.state.sessions()}
        if not free:
            raise RefusedError(f"process {self._process.pid}: it has as many traces as it can take; end one of them")
        return min(free)

    def join(
        self, slot: int, files: Sequence[int], restrictions: Callable[[], Restrictions], is_privileged: bool
    ) -> None:
        """Have the process map its new scratch regions, the trace's shared file and a ring file.

        `files` are descriptors of the last two. `restrictions` is called once a thread has been stopped.
        """
        call = self._joining_call(slot)

        def join(thread: RemoteThread) -> None:
            # A markpatch that was killed may have left a remote call behind, which has taken the slot since.
            if any(session.slot == slot for session in self.state.sessions()):
                raise OutOfDateError
            self.state.set_restrictions(restrictions())
            self.state.set_privileged(is_privileged)
            self.state.set_regions(self._target.regions)
            result = self._call(thread, "join", call, files)
            if result == AGENT_NO_FILE:
                raise DeniedError(
                    f"{self._target.name}: it could not be given the trace buffers; it needs three free descriptors "
                    "and a Unix socket; in another network namespace, try markpatch under `nsenter --net`"
                )
            if result:
                raise RefusedError(
                    f"{self._target.name}: it has no room to map the trace buffers; give a smaller --buffer-size"
                )

        self._target.fill_regions(join)

    def _joining_call(self, slot: int) -> RemoteCall:
        """Return the arguments of markpatch_join, which include what a C library would tell the recorder."""
        process, vdso = self._process, self._process.vdso
        call = self.state.new_call()
        call.slot = slot
        if vdso and (clock := function_named(vdso, process.architecture.threads.clock_symbol)):
            call.host.clock = clock + next(mapping.start for mapping in process.mappings if mapping.path == "[vdso]")
        auxiliary = process.auxiliary_vector()
        call.host.capabilities = auxiliary.get(_AT_HWCAP2, 0)
        call.host.first_stack = auxiliary.get(_AT_RANDOM, 0)
        call.host.pid_space = pid_space_of(process.pid)
        call.host.clock_lead_ns[:] = [*reversed(divmod(clock_lead_ns(process.pid) % 2**64, 2**32))]
        call.host.is_clock_opaque = not (vdso and vdso.segment_of_type(PT_GNU_EH_FRAME))
        return call

    def change_ring_file(self, slot: int, file: int) -> bool:
        """Have the process move to the ring file behind a descriptor. Return False if it cannot do so just now."""
        call = self.state.new_call()
        call.slot = slot
        return not self._target.call_remotely(lambda thread: self._call(thread, "change_ring_file", call, [file]))

    def find_or_add_load_stack(self) -> ProcessRegion:
        """Return the scratch region whose data is the stack for dlopen. A new one is only planned."""
        for region in self._target.regions:
            if region.records and _LOAD_STACK_KEY in region.records[0]:
                return region
        region = self._target.new_region(AGENT_LOAD_STACK_SIZE, 0)
        region.add_record({_LOAD_STACK_KEY: True})
        return region

    def load_runtime(
        self, thread: RemoteThread, entry_points: Mapping[str, int], path: bytes = b"", files: Sequence[int] = ()
    ) -> str | None:
        """Have a thread load the runtime, from a path or a descriptor, and open the control channel.

        `entry_points` are addresses, by their names in a struct remote_call. Returns None, or else why it failed.
        The region of `find_or_add_load_stack` must have been mapped.
        """
        call = self.state.new_call()
        for name, address in entry_points.items():
            setattr(call, name, address)
        call.path[: len(path)] = list(path)
        stack = self.find_or_add_load_stack().start
        self.state.set_load_stack(stack)
        if not self._call(thread, "load_runtime", call, files, stack):
            return None
        error = self._process.read(self.state.call().error_text, _LONGEST_ERROR).partition(b"\0")[0]
        return os.fsdecode(error) or "the file could not be passed to it"

    def leave(self, ended: Sequence[AgentSession]) -> None:
        """Unmap these sessions, to which no marker leads any more, and any that were retired before.

        While a thread stays in a hit, or a seccomp filter is in the way, they are left for the next markpatch.
        """
        try:
            self._target.check_remote_calls()
        except DeniedError:
            return
        if self._retire(ended) and not self._target.has_parked_frame(self._recording_code):
            with contextlib.suppress(DeniedError):
                self._target.call_remotely(lambda thread: self._call(thread, "leave", self.state.new_call()))

    @functools.cached_property
    def _recording_code(self) -> list[range]:
        """The run-time addresses of all the code that uses a session: the agent's own, and the recording stubs."""
        return [self._region.span, *(code for region in self._target.regions for code in region.recording_stubs)]

    def _retire(self, sessions: Sequence[AgentSession]) -> bool:
        """Take sessions out of their slots. Return whether every thread has been seen outside a hit since then."""
        in_hits: set[int] | None = None

        def threads_in_hits(tracees: Sequence[Tracee]) -> set[int]:
            if in_hits is None:
                for session in sessions:
                    self.state.retire(session)
            doubtful = [tracee for tracee in tracees if in_hits is None or tracee.thread in in_hits]
            return {place.tracee.thread for place in positions(self._process, doubtful) if self._is_in_hit(place)}

        for _ in range(_MOST_WAITS_FOR_HITS):
            in_hits = self._target.while_stopped(threads_in_hits)
            if not in_hits:
                return True
            time.sleep(0.001)
        return False

    def _is_in_hit(self, position: Position) -> bool:
        """Return whether a thread is in the agent or a recording stub, or in a function that the agent has called."""
        region = self._region
        if any(position.pc in code for code in self._recording_code) or position.sp in region.span:
            return True
        mapping = self._process.mapping_at(position.pc)
        is_in_vdso = mapping is not None and mapping.path == "[vdso]"
        is_in_errno_function = 0 <= position.pc - (self.state.errno_function() & ~1) < _ERRNO_FUNCTION_SIZE
        if not is_in_vdso and not is_in_errno_function:
            return False
        # The agent called that function if a return address into it is near the top of the stack, or in a register.
        size = self._process.architecture.pointer_size
        stack = self._process.read(position.sp & -size, _VDSO_FRAME_SIZE)
        values = [int.from_bytes(stack[offset : offset + size], "little") for offset in range(0, len(stack), size)]
        values += position.tracee.registers(self._process.architecture).values()
        return any(region.start <= value < region.span.stop for value in values)

    def _call(
        self, thread: RemoteThread, function: str, call: RemoteCall, files: Sequence[int] = (), stack: int = 0
    ) -> int:
        """Have a thread call a function of remote_calls.c, and send it descriptors once it asks for them."""
        passer = FilePasser(self._process.pid, files)
        call.socket_name[:] = list(passer.name)
        call.secret[:] = list(passer.secret)
        self.state.set_call(call)

        def pass_files() -> None:
            if not passer.is_done and (socket := self.state.call().socket) != -1:
                passer.send(socket)

        return thread.call(self.functions[function], self.state.call_address, stack or self.state.address, pass_files)
