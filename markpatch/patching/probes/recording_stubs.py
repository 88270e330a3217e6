"""Writes recording stubs: code for the fields of a site that records a hit without the dispatcher or the recorder.

c_src/tracing_agent/recording_stubs.h explains how one works. It is a template from the tracing agent, followed by the
instructions that load the fields. Sites whose fields are in the same places share one, which each calls from a few
instructions of its own. With a copy for each, tracing all of PostgreSQL would add 12 MB of code to every process.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence

from markpatch.arch.cfi import FrameRules
from markpatch.arch.code import FIELD_CODE, STUBS
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.layouts import dispatcher
from markpatch.layouts.buffers import TRACE_NULL_STRING, TraceRecordStruct
from markpatch.layouts.recording_stubs import StubStateStruct
from markpatch.model import IsaName
from markpatch.patching.payloads.probes import ProbePlan, StubJump
from markpatch.patching.probes.dispatcher import block_frames
from markpatch.patching.probes.flag_liveness import FlagLiveness
from markpatch.patching.target import ScratchRegion
from markpatch.probes.fields import Field, Location, TypeKind
from markpatch.probes.probe import ProbeKind

_KINDS = ProbeKind.USDT, ProbeKind.FUNCTION_ENTRY, ProbeKind.FUNCTION_RETURN, ProbeKind.SOURCE_LINE
_STATE_SIZE = ctypes.sizeof(StubStateStruct)
_UNDERSTOOD = dispatcher.OPERAND_MEMORY | dispatcher.OPERAND_SIGNED
_CODE_FOR_A_STUB, _CODE_FOR_A_FIELD = 1024, 96  # more bytes than they take, with the unwind rules and the symbol
# To look at the code after a point takes some 100 microseconds, and saves a hit a nanosecond at most.
_MOST_POINTS_TO_LOOK_AT = 256


class _ValueSources(NamedTuple):
    """Where the values of a site's events come from."""

    isa: IsaName
    locations: tuple[Location | None, ...]  # None for a value that is unknown


class _StubStart(NamedTuple):
    """One of the templates in c_src/tracing_agent/arch. The numbers are offsets."""

    code: bytes
    frame: FrameRules
    finish: int
    abandon: int
    to_dispatcher: int


class RecordingStubs:
    """The recording stubs for one plan. `records` has the jumps that can have one."""

    def __init__(self, planned: ProbePlan, agent: Callable[[], ElfFile]) -> None:
        """`agent` gives the compiled tracing agent."""
        self._elf, self._agent = planned.plan.code_map.elf, agent
        self.records: dict[StubJump, _ValueSources] = {}
        by_identity: dict[int, _ValueSources | None] = {}  # Most points share their fields, and hashing those is slow.
        for jump in filter(_is_plain_point, planned.jumps):
            fields = jump.point.fields
            if id(fields) not in by_identity:
                by_identity[id(fields)] = _record_of(jump.point.isa, fields)
            if record := by_identity[id(fields)]:
                self.records[jump] = record
        self._distinct = set(filter(None, by_identity.values()))
        self.code = range(0)  # `write` sets this to the addresses of all the stubs.

    @property
    def data_size(self) -> int:
        """The writable bytes that the sites need."""
        return _STATE_SIZE * len(self.records)

    @property
    def code_size(self) -> int:
        """More bytes than `write` adds. A record may need a stub that keeps the flags, and one that does not."""
        return sum(2 * (_CODE_FOR_A_STUB + _CODE_FOR_A_FIELD * len(record.locations)) for record in self._distinct)

    def states(self, region: ScratchRegion) -> range:
        """Return the address of each site's struct stub_state. `data_size` bytes must just have been allotted."""
        return range(region.data_address, region.data_address + self.data_size, _STATE_SIZE)

    def write(self, region: ScratchRegion, enter: int, jumps: Sequence[StubJump], resumes: Sequence[int]) -> list[int]:
        """Add the stubs, and return the address of each jump's. Raises CannotEncodeError.

        `enter` is the dispatcher's markpatch_enter. `resumes` has the address at which each jump's trampoline goes on.
        """
        records = [self.records[jump] for jump in jumps]
        if len(jumps) > _MOST_POINTS_TO_LOOK_AT:
            keeping = [True] * len(jumps)
        else:
            keeping = list(map(FlagLiveness(self._elf, region, records[0].isa).may_be_live, resumes))
        start, add = region.next_address(), functools.cache(functools.partial(self._add, region, enter))
        addresses = list(map(add, records, keeping))
        self.code = range(start, region.next_address(1))
        return addresses

    def _add(self, region: ScratchRegion, enter: int, record: _ValueSources, keeps_flags: bool) -> int:
        """Add one stub, with its unwind rules and its symbol, and return its address."""
        template, encoder = _template(self._agent(), keeps_flags), STUBS[record.isa].encoder
        start, code = region.next_address(), bytearray(template.code)
        to_dispatcher = encoder.jump(start + template.to_dispatcher, enter)
        code[template.to_dispatcher : template.to_dispatcher + len(to_dispatcher)] = to_dispatcher
        for index, location in enumerate(record.locations):
            code += _loading(record.isa, location, len(code), template.abandon)
            code += FIELD_CODE[record.isa].store(TraceRecordStruct.values.offset + 8 * index)
        code += encoder.jump(len(code), template.finish)
        region.add_code(bytes(code))
        region.add_frame(template.frame._replace(start=start, end=start + len(code)))
        region.add_symbol("markpatch_record", start, len(code))
        return start


def _is_plain_point(jump: StubJump) -> bool:
    """Return whether each hit of a point is one event. That is not so at a tail jump, or for markpatch's own hooks."""
    boundary = jump.point.boundary
    return jump.key.kind in _KINDS and not (boundary and (boundary.jumps_from is not None or boundary.check))


def _record_of(isa: IsaName, fields: tuple[Field, ...]) -> _ValueSources | None:
    """Return the record of some fields, or None if a stub cannot load them all."""
    if not STUBS[isa].can_record or not all(_can_load(isa, field) for field in fields):
        return None
    return _ValueSources(
        isa, tuple(None if field.type.kind == TypeKind.UNKNOWN else field.location for field in fields)
    )


def _can_load(isa: IsaName, field: Field) -> bool:
    """Return whether a field is unknown, or a number that is in a register, is a constant, or may be on the stack.

    Other memory may be unmapped, and only a system call can tell.
    """
    location = field.location
    if field.type.kind == TypeKind.UNKNOWN:
        return True
    if location is None or location.has_path or location.flags & ~_UNDERSTOOD or location.size not in (1, 2, 4, 8):
        return False
    is_as_recorded = field.type.is_integer or (field.type.kind == TypeKind.DOUBLE and location.size == 8)
    if not is_as_recorded or location.scaled != dispatcher.NO_REGISTER:
        return False
    if location.flags & dispatcher.OPERAND_MEMORY:
        frame_pointer = STUBS[isa].saved(FIELD_CODE[isa].frame_pointer)
        return frame_pointer is not None and location.base in (dispatcher.STACK_POINTER, frame_pointer.offset)
    return location.base < 0 or location.base % 8 == 0  # It starts at the register's lowest bit.


def _loading(isa: IsaName, location: Location | None, at: int, abandon: int) -> bytes:
    """Return the code for an offset of a stub that loads a value, or jumps to `abandon` if that cannot be read."""
    field_code = FIELD_CODE[isa]
    if location is None:
        return field_code.load_number(TRACE_NULL_STRING)
    if location.base == dispatcher.NO_REGISTER:
        code = field_code.load_number(location.displacement)
    else:
        code = field_code.load_register(location.base)
        code += field_code.add_number(location.displacement) if location.displacement else b""
    if location.flags & dispatcher.OPERAND_MEMORY:
        code += field_code.skip_jump_if_in_own_page(location.size)
        code += field_code.encoder.jump(at + len(code), abandon)
        code += field_code.load_memory(location.size)
    if location.size < 8:
        code += field_code.widen(location.size, bool(location.flags & dispatcher.OPERAND_SIGNED))
    return code


@functools.lru_cache(maxsize=8)
def _template(agent: ElfFile, keeps_flags: bool) -> _StubStart:
    """Read a template from the compiled tracing agent."""
    name = "stub_template_keeping_flags" if keeps_flags else "stub_template"
    (function,) = agent.symbols.named(name)
    start = function.value
    frame = next(frame for frame in block_frames(agent) if frame.start == start)
    labels = (agent.symbols.named(f"{name}.{label}")[0] for label in ("finish", "abandon", "to_dispatcher"))
    return _StubStart(agent.contents_named(".text")[start : frame.end], frame, *(it.value - start for it in labels))
