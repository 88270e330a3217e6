"""Adds the code of some calls to a scratch region: the call dispatcher, and a stub and a descriptor for each point."""

import ctypes
from collections.abc import Mapping, Sequence

from markpatch.arch.code import STUBS
from markpatch.arch.stubs import Referent
from markpatch.elf.file import ElfFile
from markpatch.layouts.call_plan import CallPlanStruct, ParameterStruct
from markpatch.layouts.dispatcher import NO_REGISTER, OPERAND_MEMORY, OPERAND_RELATIVE
from markpatch.model import IsaName
from markpatch.names import printable
from markpatch.native.blocks import CALL_DISPATCHER, block_for
from markpatch.patching.calls.arguments import PassedArgument
from markpatch.patching.calls.syntax import TextLiteral
from markpatch.patching.insertions import Payload
from markpatch.patching.probes.dispatcher import ErrnoPlace, FileFacts, block_functions, copy_block
from markpatch.patching.probes.site_descriptors import SiteWriter
from markpatch.patching.steps import AddedCode, Disassembly, Step
from markpatch.patching.target import ScratchRegion
from markpatch.probes.fields import Field, FieldType, TypeKind
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ProbeKind, ProbePoint
from markpatch.probes.values.storage import constant

_ALIGNMENT, _PAGE = 16, 4096
_FOR_A_POINT, _FOR_AN_ARGUMENT = 512, 64  # bytes; more than a stub and a descriptor take, and than an operand does


class CallJump(Payload):
    """The jump to the stub that makes one call. The stub is the payload's body, and jumps back to just after it."""

    reads_stack = True
    fits_in_it_block = False

    def __init__(
        self, address: int, isa: IsaName, function: str, arguments: Sequence[PassedArgument], text: str
    ) -> None:
        """`function` is the symbol of the fix's function, and `text` the call as the user wrote it."""
        self.text = text
        self.address, self.isa, self.function, self.arguments = address, isa, function, arguments
        fields = tuple(argument.source for argument in arguments if isinstance(argument.source, Field))
        self.reads_link = ProbePoint(address, isa, fields, "").reads_link_register


class CallWriter:
    """Writes the calls of one file."""

    def __init__(self, elf: ElfFile, jumps: Sequence[CallJump]) -> None:
        """Raises RefusedError if the call dispatcher is not installed and cannot be compiled."""
        self._elf, self._jumps = elf, jumps
        self._block = block_for(CALL_DISPATCHER, elf.architecture, elf.path)
        self.stubs: dict[Payload, int] = {}  # the address of each jump's stub, from `reserve` on

    @property
    def code_size(self) -> int:
        """How many bytes it adds at most, without the trampolines."""
        size = _PAGE + len(self._block.contents_named(".text")) + _FOR_A_POINT * len(self._jumps)
        for source in (argument.source for jump in self._jumps for argument in jump.arguments):
            if isinstance(source, TextLiteral):
                size += _FOR_AN_ARGUMENT + len(source.data)
            else:
                size += _FOR_AN_ARGUMENT + 8 * len(source.location.offsets if source.location else ())
        return size

    def reserve(self, region: ScratchRegion) -> None:
        """Give each stub its address, to which a trampoline can then jump."""
        for jump in self._jumps:
            size = STUBS[jump.isa].template(False, region.load_bias(self._elf)).size
            self.stubs[jump] = region.add_code(bytes(size), _ALIGNMENT)

    def write(
        self,
        region: ScratchRegion,
        state: int,
        errno: ErrnoPlace,
        functions: Mapping[str, int],
        resumes: Mapping[Payload, int],
    ) -> list[Step]:
        """Add all the code, and return a step that shows each stub. Raises CannotEncodeError.

        `state` is the address of the dispatcher's writable bytes, `functions` has a pointer to each function that is
        called, and `resumes` says where each trampoline goes on.
        """
        base = copy_block(self._block, region, FileFacts(None, state, *errno))
        enter = block_functions(self._block, base)["enter"].start
        shown: list[Step] = []
        for jump in self._jumps:
            template = STUBS[jump.isa].template(False, region.load_bias(self._elf))
            start = self.stubs[jump]
            starts = range(start, start + template.size, template.size)
            addresses = {
                Referent.SITE: [jump.address],
                Referent.DESCRIPTOR: [self._add_descriptor(region, jump, functions[jump.function])],
                Referent.ENTER: [enter],
                Referent.RESUME: [resumes[jump]],
            }
            region.rewrite_code(start, code := template.code(starts, addresses))
            region.add_frames(template.frames(starts, [jump.address]))
            region.add_symbol(f"markpatch_call_{jump.function}", start | template.mode_bit, template.size)
            subject = f"{printable(jump.text)} (added code)"
            shown.append(AddedCode(subject, start, code, Disassembly(jump.isa, code, start), jump.address))
        return shown

    def _add_descriptor(self, region: ScratchRegion, jump: CallJump, function: int) -> int:
        """Add a point's struct call_plan and its struct site. Returns the address of the latter."""
        fields = tuple(self._field_for(region, argument.source) for argument in jump.arguments)
        plan_at = region.next_address(ctypes.alignment(CallPlanStruct))
        plan = bytes(CallPlanStruct(function - plan_at - CallPlanStruct.function.offset))
        for field, (_, parameter, place) in zip(fields, jump.arguments, strict=True):
            width = parameter.size if parameter.is_float else max(parameter.size, self._elf.pointer_size)
            plan += bytes(ParameterStruct(parameter.kind, parameter.size, width, self._is_in_file(field), place))
        region.add_code(plan, ctypes.alignment(CallPlanStruct))
        key, point = ProbeKey(ProbeKind.HOOK, jump.function), ProbePoint(jump.address, jump.isa, fields, "")
        # The tracing agent's fast path is for the sites of a process, and a call never takes it.
        return SiteWriter(region, is_in_process=False).write([key], [point], {key: plan_at})[0]

    def _field_for(self, region: ScratchRegion, source: Field | TextLiteral) -> Field:
        """Return the field that the dispatcher reads, which needs no name. A text is added to the region."""
        if isinstance(source, Field):
            return source._replace(name="")
        address, size = region.add_code(source.data + b"\0", 1), self._elf.pointer_size
        return Field(
            "", FieldType(TypeKind.UNSIGNED, size), constant(address)._replace(size=size, flags=OPERAND_RELATIVE)
        )

    def first_to_check_memory(self) -> CallJump | None:
        """Return a call that has to ask the kernel whether the memory of an argument can be read, if there is one."""
        for jump in self._jumps:
            for field in (argument.source for argument in jump.arguments):
                if isinstance(field, Field) and field.location:
                    loads = len(field.location.offsets) + bool(field.location.flags & OPERAND_MEMORY)
                    if loads > self._is_in_file(field):
                        return jump
        return None

    def _is_in_file(self, field: Field) -> bool:
        """Return whether a field's first load is from a fixed place in the file's own memory."""
        location = field.location
        if (
            location is None
            or not location.flags & OPERAND_RELATIVE
            or {location.base, location.scaled} != {NO_REGISTER}
        ):
            return False
        is_loaded = bool(location.offsets or location.flags & OPERAND_MEMORY)
        return is_loaded and any(load.address <= location.displacement < load.end for load in self._elf.loads)
