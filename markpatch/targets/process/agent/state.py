"""Reads and writes the tracing agent's variables in a process. c_src/tracing_agent/tracing_agent.h declares them."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import TypeVar

from markpatch.classes import NamedTuple
from markpatch.layouts.buffers import TRACE_MAX_SESSIONS
from markpatch.layouts.recorder import TraceModulesStruct, TraceModuleStruct
from markpatch.layouts.tracing_agent import (
    AGENT_MAPPINGS_SIZE,
    AGENT_MODULES_SIZE,
    AGENT_STATE_SIZE,
    MOST_REGIONS,
    REMOTE_CALL_STRUCTS,
    RESTRICTIONS_STRUCTS,
    TRACING_AGENT_STRUCTS,
    RaisedLimitStruct,
    RemoteCallStruct32,
    RemoteCallStruct64,
)
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import MemoryMapping
from markpatch.targets.process.scratch_regions import ProcessRegion

RemoteCall = RemoteCallStruct32 | RemoteCallStruct64
Struct = TypeVar("Struct", bound=ctypes.Structure)

_NOT_RAISED = bytes(RaisedLimitStruct())


class AgentSession(NamedTuple):
    """A process's part in one trace."""

    slot: int
    address: int  # This is where its struct trace_session is.
    shared: int  # This is where the process has mapped the trace's shared file.


class Restrictions(NamedTuple):
    """What a process has imposed on itself, and keeps over an exec. It mirrors struct restrictions."""

    forbidden: int = 0  # This has a bit for each system call that its seccomp filters may forbid.
    filter_count: int = 0  # Those bits cover this many filters.
    address_space_limit: bytes = _NOT_RAISED  # Each limit is a struct raised_limit, which is only handed on.
    data_limit: bytes = _NOT_RAISED


class AgentState:
    """The struct tracing_agent of one process, and its tables. All addresses are run-time addresses."""

    def __init__(self, process: Process, region: ProcessRegion) -> None:
        self._process = process
        self._region = region
        self._pointer_size = process.architecture.pointer_size
        self._layout = TRACING_AGENT_STRUCTS[self._pointer_size]
        self.address = region.start - AGENT_STATE_SIZE  # The stack for remote calls ends here.
        self.call_address = self.address + self._layout.call.offset
        self.state_cache_address = self.address + self._layout.state_cache.offset

    def sessions(self) -> list[AgentSession]:
        """Return the sessions in the agent's slots, including those whose traces are over."""
        addresses = self._pointers(self._layout.sessions.offset, TRACE_MAX_SESSIONS)
        # The first field of a struct trace_session is its `shared`.
        return [
            AgentSession(slot, address, int.from_bytes(self._process.read(address, self._pointer_size), "little"))
            for slot, address in enumerate(addresses)
            if address
        ]

    def has_retired_sessions(self) -> bool:
        """Return whether any session that has left its slot is still mapped."""
        return any(self._pointers(self._layout.ended.offset, TRACE_MAX_SESSIONS))

    def retire(self, session: AgentSession) -> None:
        """Move a session from its slot to the list that markpatch_leave unmaps. The process must be stopped."""
        ended = self._pointers(self._layout.ended.offset, TRACE_MAX_SESSIONS)
        if session.address not in ended:
            # If the list is full, a session that some thread never left is given up, and stays mapped.
            place = ended.index(0) if 0 in ended else session.slot
            self._set_pointers(self._layout.ended.offset + place * self._pointer_size, [session.address])
        self._set_pointers(self._layout.sessions.offset + session.slot * self._pointer_size, [0])

    def restrictions(self) -> Restrictions | None:
        """Return what the agent knows of the process's restrictions, or None if it has never joined a trace."""
        if not any(self._pointers(self._layout.regions.offset, 1)):  # Joining a trace lists the regions.
            return None
        stored = self._read(RESTRICTIONS_STRUCTS[self._pointer_size], self.address + self._layout.restrictions.offset)
        return Restrictions(stored.forbidden, stored.filter_count, bytes(stored.address_space), bytes(stored.data))

    def set_restrictions(self, restrictions: Restrictions) -> None:
        """Tell the agent of restrictions that it could not see for itself."""
        stored = RESTRICTIONS_STRUCTS[self._pointer_size](
            forbidden=restrictions.forbidden,
            filter_count=restrictions.filter_count,
            address_space=RaisedLimitStruct.from_buffer_copy(restrictions.address_space_limit),
            data=RaisedLimitStruct.from_buffer_copy(restrictions.data_limit),
        )
        self._write(self.address + self._layout.restrictions.offset, bytes(stored))

    def set_privileged(self, is_privileged: bool) -> None:
        """Tell the agent whether the process has privileges that it could drop."""
        self._set_pointers(self._layout.is_privileged.offset, [is_privileged])

    def set_regions(self, regions: Iterable[ProcessRegion]) -> None:
        """Tell the agent which memory is ours, so that the program's mlockall and memory limits leave it out."""
        spans = [region.span for region in regions if region.is_mapped][:MOST_REGIONS]
        self._set_pointers(self._layout.regions.offset, [value for span in spans for value in (span.start, len(span))])

    def set_mappings(self, mappings: Iterable[MemoryMapping]) -> None:
        """List the process's mappings for the agent, which needs them for an mlockall where it cannot read /proc."""
        text = "".join(f"{mapping.start:x}-{mapping.end:x} \n" for mapping in mappings).encode()
        if len(text) < AGENT_MAPPINGS_SIZE and (tables := self._tables()):
            self._write(tables + AGENT_MODULES_SIZE, text + b"\0")

    def set_load_stack(self, top: int) -> None:
        """Tell the agent on which stack it calls dlopen, so that its hooks let that call through."""
        self._set_pointers(self._layout.load_stack.offset, [top])

    def _tables(self) -> int:
        """Return the address of the table of modules and the list of mappings, or 0 outside a trace."""
        return self._pointers(self._layout.tables.offset, 1)[0]

    def errno_function(self) -> int:
        """Return the address of the C library's __errno_location, or 0 if the agent has not been told."""
        return self._pointers(self._layout.errno_function.offset, 1)[0]

    def set_errno_function(self, pointer: int) -> None:
        """Tell the agent where the C library's __errno_location is."""
        if self.errno_function() != pointer:
            self._set_pointers(self._layout.errno_function.offset, [pointer])

    def add_modules(self, modules: Iterable[TraceModuleStruct]) -> None:
        """Add to the table of modules for unwinding. A hit may be reading it, so the count is written last."""
        table = self._tables()
        first, size = table + TraceModulesStruct.each.offset, ctypes.sizeof(TraceModuleStruct)
        capacity = (table + AGENT_MODULES_SIZE - first) // size
        count = min(self._read(TraceModulesStruct, table).count, capacity)
        known = list((TraceModuleStruct * count).from_buffer_copy(self._process.read(first, count * size)))
        new = [module for module in modules if not _is_current(module, known)][: capacity - count]
        self._write(first + count * size, b"".join(map(bytes, new)))
        self._write(table, bytes(TraceModulesStruct(count=count + len(new))))

    def new_call(self) -> RemoteCall:
        """Return empty arguments for a remote call."""
        return REMOTE_CALL_STRUCTS[self._pointer_size](socket=-1)

    def call(self) -> RemoteCall:
        """Return the arguments and results of the latest remote call, as they are now."""
        return self._read(REMOTE_CALL_STRUCTS[self._pointer_size], self.call_address)

    def set_call(self, call: RemoteCall) -> None:
        """Write the arguments for the next remote call."""
        self._write(self.call_address, bytes(call))

    def _pointers(self, offset: int, count: int) -> list[int]:
        """Read pointer-sized fields. They are 0 until the region is mapped, as something else may be there."""
        if not self._region.is_mapped:
            return [0] * count
        size = self._pointer_size
        data = self._process.read(self.address + offset, count * size)
        return [int.from_bytes(data[index * size : (index + 1) * size], "little") for index in range(count)]

    def _set_pointers(self, offset: int, values: Sequence[int]) -> None:
        self._write(self.address + offset, b"".join(value.to_bytes(self._pointer_size, "little") for value in values))

    def _read(self, layout: type[Struct], address: int) -> Struct:
        """Read a structure. It reads as zeros if the process has just ended."""
        size = ctypes.sizeof(layout)
        return layout.from_buffer_copy(self._process.read(address, size).ljust(size, b"\0"))

    def _write(self, address: int, data: bytes) -> None:
        with self._process.writing("markpatch's own data"):
            self._process.write(address, data)


def _is_current(module: TraceModuleStruct, known: Sequence[TraceModuleStruct]) -> bool:
    """Return whether the table describes a module already. Of entries that overlap, the last one counts."""
    for entry in reversed(known):
        if entry.start < module.end and module.start < entry.end:
            return bytes(entry) == bytes(module)
    return False
