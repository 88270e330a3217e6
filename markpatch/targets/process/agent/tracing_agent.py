"""The tool's side of the resident: the code that `trace` and `load` map into a process (c_src/tracing_agent)."""

import contextlib
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from markpatch.elf.headers import PT_GNU_EH_FRAME
from markpatch.errors import RefusedError
from markpatch.native.blocks import TRACING_AGENT
from markpatch.patching.probes.dispatcher import FileFacts, copy_block
from markpatch.targets.process.agent.file_passer import NAME_SIZE, SECRET_SIZE, FilePasser
from markpatch.targets.process.agent.module_tables import MODULE
from markpatch.targets.process.lifecycle_hooks import function_named
from markpatch.targets.process.procfs.family import pid_space_of
from markpatch.targets.process.procfs.maps import DeniedError
from markpatch.targets.process.ptrace.positions import Position, positions
from markpatch.targets.process.ptrace.remote_calls import RemoteThread
from markpatch.targets.process.ptrace.tracee import OutOfDateError, Tracee
from markpatch.targets.process.scratch_regions import ProcessRegion
from markpatch.targets.process.target import ProcessTarget

SLOTS = 8
STATE_SIZE, STACK_SIZE, MODULES_SIZE = 8192, 248 << 10, 256 << 10
NO_FILE = 100  # what markpatch_join returns if it gets no descriptor
# The words of a struct resident, and then of its struct order. A socket's name, a secret and a path follow.
SESSIONS, ENDED, ERRNO_FUNCTION, STATE_CACHE, ORDER = 0, SLOTS, 2 * SLOTS, 2 * SLOTS + 1, 2 * SLOTS + 2
ORDER_WORDS = (
    *("socket", "host.clock", "host.capabilities", "host.pid_space", "host.is_clock_opaque", "slot"),
    *("dlopen", "dlsym", "dlerror", "open_channel", "complaint"),
)
LONGEST_PATH = 4095
MOST_ROOMS = 96
LIMITS_SIZE = 64  # of the two struct raised_limit

# A room's record has the resident's functions under a key that stands for the layout of its state. All of them begin
# with the same sessions, so those of an earlier release can still be told to leave.
_KEY, _EARLIER_KEYS = "resident 2", ("resident",)

_AT_HWCAP2 = 26
_MOST_LOOKS = 40  # at threads that are in a hit
_VDSO_FRAME = 512


class Session(NamedTuple):
    """A trace that a process has joined."""

    slot: int
    address: int
    shared: int  # where it has the buffers


class Restrictions(NamedTuple):
    """A struct restrictions: what a process has imposed on itself, and keeps over an exec."""

    forbidden: int = 0  # a bit for each system call that its seccomp filters may forbid
    filter_count: int = 0  # how many filters those bits cover
    raised_limits: bytes = bytes(LIMITS_SIZE)


def restrictions_index(pointer_size: int) -> int:
    """Return which word of a struct resident its restrictions start at."""
    end = (ORDER + len(ORDER_WORDS)) * pointer_size + NAME_SIZE + SECRET_SIZE + LONGEST_PATH + 1
    return (end + -end % 64) // pointer_size


def privileged_index(pointer_size: int) -> int:
    """Return which word is its `is_privileged`. The rooms follow that."""
    return restrictions_index(pointer_size) + 128 // pointer_size


class TracingAgent:
    """That of one process. Its addresses are run-time addresses."""

    def __init__(self, target: ProcessTarget, room: ProcessRegion, key: str = _KEY) -> None:
        self._target, self._process, self._room = target, target.process, room
        self._pointer_size = target.process.architecture.pointer_size
        self._state = room.start - STATE_SIZE
        self.functions: Mapping[str, int] = room.records[0][key]

    @classmethod
    def find(cls, target: ProcessTarget) -> Self | None:
        """The one that a markpatch has put there, if any has."""
        return next(cls._with_key(target, _KEY), None)

    @classmethod
    def of_earlier_releases(cls, target: ProcessTarget) -> list[Self]:
        """Return those that are good only for `sessions` and `leave`."""
        return [resident for key in _EARLIER_KEYS for resident in cls._with_key(target, key)]

    @classmethod
    def _with_key(cls, target: ProcessTarget, key: str) -> Iterator[Self]:
        return (cls(target, room, key) for room in target.rooms if room.records and key in room.records[0])

    @classmethod
    def find_or_add(cls, target: ProcessTarget) -> Self:
        """A new one is in the process once the target has filled its rooms."""
        if found := cls.find(target):
            return found
        block = target.module_cache.block(TRACING_AGENT, target.process.architecture, target.name)
        room = target.new_room(MODULES_SIZE + STACK_SIZE + STATE_SIZE, len(block.contents_named(".text")) + STATE_SIZE)
        state_cache = room.start - STATE_SIZE + STATE_CACHE * target.process.architecture.pointer_size
        base = copy_block(block, room, FileFacts(None, state_cache))
        named = ((it.name or "", base + it.start) for it in block.symbols.functions())
        functions = {name.removeprefix("markpatch_"): at for name, at in named if name.startswith("markpatch_")}
        room.add_record({_KEY: functions})
        return cls(target, room)

    def _get(self, index: int) -> int:
        if not self._room.is_mapped:  # something else may have come to be there
            return 0
        return int.from_bytes(
            self._process.read(self._state + index * self._pointer_size, self._pointer_size), "little"
        )

    def _set(self, index: int, value: int) -> None:
        self._write(index, value.to_bytes(self._pointer_size, "little"))

    def _write(self, index: int, data: bytes) -> None:
        with self._process.writing("markpatch's own data"):
            self._process.write(self._state + index * self._pointer_size, data)

    def sessions(self) -> list[Session]:
        """Those in its slots, be their traces over or not."""
        taken = [(slot, address) for slot in range(SLOTS) if (address := self._get(SESSIONS + slot))]
        return [
            Session(slot, at, int.from_bytes(self._process.read(at, self._pointer_size), "little"))
            for slot, at in taken
        ]

    def has_ended_sessions(self) -> bool:
        """Whether any that has left its slot is still mapped."""
        return any(self._get(ENDED + slot) for slot in range(SLOTS))

    def restrictions(self, if_new: Restrictions) -> Restrictions:
        """Return what it knows, or `if_new` while it has never joined a trace."""
        index = restrictions_index(self._pointer_size)
        if not self._get(privileged_index(self._pointer_size) + 1):  # `join` lists the rooms
            return if_new
        limits = self._process.read(self._state + (index + 2) * self._pointer_size, LIMITS_SIZE)
        return Restrictions(self._get(index), self._get(index + 1), limits)

    def set_restrictions(self, restrictions: Restrictions) -> None:
        """Tell it what it could not see for itself."""
        words = b"".join(value.to_bytes(self._pointer_size, "little") for value in restrictions[:2])
        self._write(restrictions_index(self._pointer_size), words + restrictions.raised_limits)

    def list_rooms(self) -> None:
        """Tell it which memory is ours, and so is not to be locked for the program or counted against its limits."""
        spans = [room.span for room in self._target.rooms if room.is_mapped][:MOST_ROOMS]
        words = (value.to_bytes(self._pointer_size, "little") for span in spans for value in (span.start, len(span)))
        self._write(privileged_index(self._pointer_size) + 1, b"".join(words))

    def list_mappings(self) -> None:
        """Give it the start of each line of the process's maps, for an mlockall where it cannot read those itself."""
        text = "".join(f"{mapping.start:x}-{mapping.end:x} \n" for mapping in self._process.mappings).encode()
        if len(text) < STACK_SIZE // 2:
            self._write(-STACK_SIZE // self._pointer_size, text + b"\0")

    def set_errno_function(self, pointer: int) -> None:
        """Tell it where the C library's __errno_location is."""
        if self._get(ERRNO_FUNCTION) != pointer:
            self._set(ERRNO_FUNCTION, pointer)

    def add_modules(self, modules: Iterable[bytes]) -> None:
        """Add to its struct trace_modules. A hit may be reading that, so nothing in it changes but the count, last."""
        table, size = self._state - STACK_SIZE - MODULES_SIZE, MODULE.size
        most = (MODULES_SIZE - 8) // size
        count = min(int.from_bytes(self._process.read(table, 4), "little"), most)
        known = list(MODULE.iter_unpack(self._process.read(table + 8, count * size)))

        def is_in_force(module: tuple[int, ...]) -> bool:
            overlapping = (it for it in reversed(known) if it[0] < module[1] and module[0] < it[1])
            return next(overlapping, None) == module

        new = [module for module in modules if not is_in_force(MODULE.unpack(module))][: most - count]
        with self._process.writing("markpatch's own data"):
            self._process.write(table + 8 + count * size, b"".join(new))
            self._process.write(table, (count + len(new)).to_bytes(4, "little"))

    def order(
        self,
        thread: RemoteThread,
        function: str,
        words: Mapping[str, int],
        *files: int,
        path: bytes = b"",
    ) -> int:
        """Have a thread call a function of orders.c, which may ask for descriptors of ours."""
        span, address = 1 << 8 * self._pointer_size, self._state + ORDER * self._pointer_size
        values = {**dict.fromkeys(ORDER_WORDS, 0), **words, "socket": span - 1}
        passer = FilePasser(self._process.pid, files)
        data = b"".join(values[name].to_bytes(self._pointer_size, "little") for name in ORDER_WORDS)
        data += struct.pack(f"{NAME_SIZE}s{SECRET_SIZE}s", passer.name, passer.secret) + path + b"\0"
        with self._process.writing("markpatch's own data"):
            self._process.write(address, data)

        def pass_file() -> None:
            if not passer.is_done and (socket := self.order_word("socket")) != span - 1:
                passer.send(socket)

        return thread.call(self.functions[function], address, self._state, pass_file)

    def order_word(self, name: str) -> int:
        """What a field of the order holds now."""
        return self._get(ORDER + ORDER_WORDS.index(name))

    def free_slot(self) -> int:
        """One for `join`."""
        free = set(range(SLOTS)) - {session.slot for session in self.sessions()}
        if not free:
            raise RefusedError(f"process {self._process.pid}: it has as many traces as it can take; end one of them")
        return min(free)

    def join(
        self, slot: int, files: Sequence[int], restrictions: Callable[[], Restrictions], is_privileged: bool
    ) -> None:
        """Have the process map its new rooms, the trace's shared file and a ring file.

        `files` are descriptors of those two. `restrictions` is called once a thread is held.
        """
        process, vdso = self._process, self._process.vdso
        clock = function_named(vdso, process.architecture.threads.clock_symbol) if vdso else None
        words = {
            "host.clock": clock + next(it.start for it in process.mappings if it.path == "[vdso]") if clock else 0,
            "host.capabilities": process.auxiliary_vector().get(_AT_HWCAP2, 0),
            "host.pid_space": pid_space_of(process.pid),
            "host.is_clock_opaque": not (vdso and vdso.segment_of_type(PT_GNU_EH_FRAME)),
            "slot": slot,
        }

        def join(thread: RemoteThread) -> None:
            if self._get(SESSIONS + slot):  # by the last call of a markpatch that was killed
                raise OutOfDateError
            self.set_restrictions(restrictions())
            self._set(privileged_index(self._pointer_size), is_privileged)
            self.list_rooms()
            result = self.order(thread, "join", words, *files)
            if result == NO_FILE:
                raise DeniedError(
                    f"process {process.pid}: it could not be given the trace buffers; it needs three free descriptors "
                    "and a Unix socket; in another network namespace, try markpatch under `nsenter --net`"
                )
            if result:
                raise RefusedError(
                    f"process {process.pid}: it has no room to map the trace buffers; give a smaller --buffer-size"
                )

        self._target.fill_rooms(join)

    def change_ring_file(self, slot: int, file: int) -> bool:
        """Have the process move to the ring file behind a descriptor. False if it cannot just now."""
        return not self._target.borrow(lambda thread: self.order(thread, "change_ring_file", {"slot": slot}, file))

    def leave(self, ended: Sequence[Session]) -> None:
        """Unmap these, to which no marker leads any more, and any that were left before.

        While a thread stays in a hit, or a seccomp filter is in the way, they are left for the next markpatch.
        """
        inside: set[int] | None = None
        try:
            self._target.check_remote_calls()
        except DeniedError:
            return

        def look(tracees: Sequence[Tracee]) -> set[int]:
            for session in ended if inside is None else ():
                places = [self._get(ENDED + place) for place in range(SLOTS)]
                if session.address not in places:  # with no free place, one that a thread never left is given up
                    self._set(ENDED + (places.index(0) if 0 in places else session.slot), session.address)
                self._set(SESSIONS + session.slot, 0)
            doubtful = [tracee for tracee in tracees if inside is None or tracee.thread in inside]
            return {it.tracee.thread for it in positions(self._process, doubtful) if self._is_inside(it)}

        for _ in range(_MOST_LOOKS):
            if not (inside := self._target.while_stopped(look)):
                if self._target.has_parked_frame(self._room.span):  # a coroutine has been put aside in a hit
                    return
                with contextlib.suppress(DeniedError):
                    self._target.borrow(lambda thread: self.order(thread, "leave", {}))
                return
            time.sleep(0.001)

    def _is_inside(self, position: Position) -> bool:
        """The only other code that a hit runs is the vDSO's clock, and the C library's __errno_location."""
        if position.pc in self._room.span or position.sp in self._room.span:
            return True
        mapping = self._process.mapping_at(position.pc)
        if not (mapping and mapping.path == "[vdso]") and not 0 <= position.pc - (self._get(ERRNO_FUNCTION) & ~1) < 64:
            return False
        stack = self._process.read(position.sp & -self._pointer_size, _VDSO_FRAME)
        words = [
            int.from_bytes(stack[at : at + self._pointer_size], "little")
            for at in range(0, len(stack), self._pointer_size)
        ]
        words += position.tracee.registers(self._process.architecture).values()
        return any(self._room.start <= word < self._room.span.stop for word in words)
