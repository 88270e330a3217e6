"""A user's assembly as payloads, which `patch` inserts before instructions or puts in their place."""

import itertools
import re
from collections import ChainMap
from collections.abc import Sequence

from markpatch.analysis.liveness import PlannedChange
from markpatch.analysis.program import Function
from markpatch.arch import ISAS
from markpatch.arch.assembler import Assembler
from markpatch.arch.code import lift
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import Instruction, Trait
from markpatch.arch.sequences import LINK
from markpatch.classes import replace
from markpatch.elf.image import Image, overlap
from markpatch.elf.objects import ObjectFile
from markpatch.errors import RefusedError
from markpatch.model import Bytes, Call, Insert, IsaName, Replace
from markpatch.patching.insertions import CodeContext, Group, Insertion, PatchPoint, Payload, Timing
from markpatch.patching.instructions import CannotPatchError, CodeMap, LocatedInstruction
from markpatch.patching.payloads.assembly import Assembly, padded
from markpatch.patching.payloads.overwrites import Overwrite, parse_bytes, plan_overwrite
from markpatch.patching.payloads.preservation import Preservation
from markpatch.patching.places import Spot, check_direct, near_names, place_text, stated_isa
from markpatch.patching.relocations import Code
from markpatch.patching.steps import SetBytes, Step


class UserCode(Payload):
    """The assembly of one patch, written for the place of one instruction."""

    reads_stack = may_call = True

    def __init__(self, assembly: Assembly, instruction: Instruction) -> None:
        self._assembly, self._instruction = assembly, instruction
        self.branch_targets = frozenset(assembly.branch_targets)

    def code(self, context: CodeContext) -> Code:
        return self._assembly.at(context.address)

    def in_place(self) -> Code | None:
        """Return the code if it fits. In an IT block it never does, as it would take on the block's condition."""
        instruction = self._instruction
        code = self._assembly.at(instruction.address)
        if len(code.data) > len(instruction.code) or instruction.block:
            return None
        return replace(code, data=padded(instruction.isa, code.data, len(instruction.code)))


class Rewrites:
    """Checks, assembles and gathers a user's patches for one file."""

    def __init__(self, code_map: CodeMap, assembler: Assembler, image: Image) -> None:
        """`image` is what will be changed: the file itself, or the file as a process has loaded it."""
        self._elf, self._assembler, self._code_map = code_map.elf, assembler, code_map
        self._image = image
        self._overwrites: list[Overwrite] = []
        self._instructions: dict[Insertion, Instruction] = {}  # the one that each patch of assembly is at
        self._preservations: dict[Insertion, Preservation] = {}
        self._new_names: dict[str, None] = {}  # those that the assembly adds to an object file's imports, in order
        self._inserted: list[Insertion] = []
        self._replaced: dict[int, Insertion] = {}  # by the address of the instruction

    def add(self, address: int, patch: Replace | Insert | Bytes) -> None:
        """Check a patch for an address, and assemble it if it is assembly. Raises RefusedError."""
        label = place_text(patch.place)
        try:
            self.check_place(address, patch)
            if isinstance(patch, Bytes):
                self._add_bytes(address, patch, label)
                return
            self._assembler.start()
            function, instruction = self.instruction_for(address, patch)
            isa, address = instruction.isa, instruction.address
            assembly = Assembly(self._code_map.analysis, self._assembler, isa, address, patch.asm)
            assembly.at(address)  # so that an operand which cannot be encoded is blamed on this patch
            for written in assembly.instructions:
                if written.outer_target is not None:
                    self._check_branch_target(isa, written.outer_target)
        except (CannotPatchError, CannotEncodeError) as why:
            raise RefusedError(self._refusal(label, str(why))) from None
        point = PatchPoint(address, Timing.INSTEAD if isinstance(patch, Replace) else Timing.BEFORE, isa)
        insertion = Insertion(point, UserCode(assembly, instruction), Group(address), label)
        self._instructions[insertion] = instruction
        self._new_names |= dict.fromkeys(assembly.new_names)
        replaces = isinstance(patch, Replace)
        self._preservations[insertion] = Preservation(self._code_map, function, instruction, assembly, replaces)
        if replaces:
            self._replaced[address] = insertion
        else:
            self._inserted.append(insertion)

    def check_place(self, address: int, patch: Replace | Insert | Call | Bytes) -> None:
        """Raise CannotPatchError or RefusedError unless an address has the code that a patch is meant for."""
        check_direct(Spot(self._elf, address), patch.place)
        self._check_expected(address, patch.expect)

    def insert(self, insertion: Insertion, instruction: Instruction) -> None:
        """Add a payload that changes no register, to run in its turn before an instruction from `instruction_for`."""
        self._instructions[insertion] = instruction
        self._inserted.append(insertion)

    def _add_bytes(self, address: int, patch: Bytes, label: str) -> None:
        """Check a patch of raw bytes, and keep all other patches away from them. Raises CannotPatchError."""
        data = parse_bytes(patch.data, "new bytes")
        if isinstance(patch.data, str) and re.search(r"0[xX][0-9a-fA-F]{3}", patch.data):
            raise CannotPatchError(f"{patch.data!r} looks like a number; give each byte, in the order of memory")
        isa = self._vouched_isa(address, patch) if self._elf.is_code(address) else None
        overwrite = plan_overwrite(self._code_map, self._image, label, address, data, isa)
        span = _span_of(overwrite.step)
        taken = [(other.step.subject, _span_of(other.step)) for other in self._overwrites]
        taken += [(other.subject, range(at.address, at.end)) for other, at in self._instructions.items()]
        for subject, other_span in taken:
            if overlap(span, other_span):
                raise CannotPatchError(f"it overlaps the patch at {subject}")
        self._overwrites.append(overwrite)
        self._code_map.pins.keep(span, f"it overlaps the patch at {label}")

    def insertions(self) -> list[Insertion]:
        """Return what the planner is to place, once all the patches have been added. Raises RefusedError.

        Only now can each be made to keep what the function needs, since another patch may be what needs it.
        """
        insertions = [*self._inserted, *self._replaced.values()]
        changes: dict[int, PlannedChange] = {}
        following: dict[Insertion, PlannedChange] = {}  # what the later patches do at the same instruction
        for insertion in reversed(insertions):
            address = insertion.point.address
            following[insertion] = changes.get(address, PlannedChange())
            if preservation := self._preservations.get(insertion):
                changes[address] = preservation.followed_by(following[insertion])
            elif insertion.payload.reads_link:
                changes[address] = following[insertion]._replace(reads=following[insertion].reads | {LINK})
        refusals = []
        for insertion in filter(self._preservations.__contains__, insertions):
            try:
                self._preservations[insertion].apply(ChainMap({insertion.point.address: following[insertion]}, changes))
            except (CannotPatchError, CannotEncodeError) as why:
                refusals.append(self._refusal(insertion.subject, str(why)))
        if refusals:
            raise RefusedError(*refusals)
        return insertions

    @property
    def notices(self) -> list[str]:
        """A message for each name that an object file lacks, since only the link can tell it from a typing error."""
        elf = self._elf
        supplier = "the kernel" if isinstance(elf, ObjectFile) and elf.is_kernel_module else "the link"
        return [
            f"{elf.path}: '{name}' is not in the file, so {supplier} must supply it{near_names([elf], name)}"
            for name in self._new_names
        ]

    @property
    def branch_targets_of_bytes(self) -> frozenset[int]:
        """The addresses to which the raw bytes branch, which no patch site may cover."""
        return frozenset[int]().union(*(overwrite.branch_targets for overwrite in self._overwrites))

    def overwriting_steps(self, planned: Sequence[Step]) -> list[SetBytes]:
        """Return the steps for the raw bytes. Raises RefusedError if a plan's steps change any of the same."""
        steps = [overwrite.step for overwrite in self._overwrites]
        for step, other in itertools.product(steps, planned):
            if isinstance(other, SetBytes) and overlap(_span_of(step), _span_of(other)):
                raise RefusedError(self._refusal(step.subject, f"another patch must change {other.address:#x} too"))
        return steps

    def _refusal(self, label: str, why: str) -> str:
        return f"{self._elf.path}: cannot patch {label}: {why}"

    def _check_expected(self, address: int, expect: bytes | str | None) -> None:
        """Raise CannotPatchError unless the file has the bytes that `--expect` names."""
        if expect is None:
            return
        wanted = parse_bytes(expect, "expected bytes")
        if (found := self._elf.read_stored(address, len(wanted))) != wanted:
            raise CannotPatchError(
                f"it has the bytes {found.hex(' ') or '(none)'}, and {wanted.hex(' ')} were expected"
            )

    def instruction_for(self, address: int, patch: Replace | Insert | Call) -> tuple[Function, Instruction]:
        """Return the instruction that a patch is at, and its function. Raises CannotPatchError if it must stay."""
        code_map = self._code_map
        vouched = self._vouched_isa(address, patch)
        located = code_map.locate(address, vouched)
        if vouched and self._may_be_in_unseen_block(located):
            raise CannotPatchError("without symbols, it cannot be told whether it is in an IT block")
        is_replaced = isinstance(patch, Replace)
        instruction = located.code[located.position] if is_replaced else code_map.first_insertable(located)
        if instruction.address in code_map.marker_sites:
            raise CannotPatchError("it is a marker's site, which must stay as it is")
        if why := code_map.pins.reason(instruction.address, instruction.end):
            raise CannotPatchError(f"`{instruction.text}` must stay as it is: {why}")
        if is_replaced:
            if address in code_map.flag_code:
                raise CannotPatchError("it is part of a flag's site, which must stay as it is")
            if address in self._replaced:
                raise CannotPatchError(f"the patch at {self._replaced[address].subject} replaces the same instruction")
            if instruction.traits & Trait.LANDING_PAD and self._elf.needs_landing_pads:
                raise CannotPatchError("it is a landing pad, which indirect branches need; patch the next instruction")
            if instruction.block and instruction.block[0] == address:
                raise CannotPatchError("it gives the next instructions their conditions; replace those")
        return located.function, instruction

    def _vouched_isa(self, address: int, patch: Replace | Insert | Call | Bytes) -> IsaName | None:
        """Return the mode of an instruction that only the user can vouch for, by its mode bit and its bytes."""
        program = self._code_map.program
        if patch.expect is None or program.can_sweep(self._elf.isa_at(address)) or isinstance(self._elf, ObjectFile):
            return None
        isa = stated_isa(self._elf, patch.place)
        if isa and self._elf.symbols.function_at(address) and self._elf.isa_at(address) != isa:
            raise CannotPatchError("the address is odd, but its function's symbol says that it is in the other mode")
        return isa

    def _may_be_in_unseen_block(self, located: LocatedInstruction) -> bool:
        """Return whether the bytes before an instruction's known neighbours may open an IT block that it is in."""
        isa, address = located.function.isa, located.code[located.position].address
        for start in range(address - LOOKAHEAD, located.code[0].address, ISAS[isa].alignment):
            block = lift(isa, self._elf.read_up_to(start, LOOKAHEAD), start) if self._elf.is_code(start) else []
            if any(inner.block and inner.address == address for inner in block):
                return True
        return False

    def _check_branch_target(self, isa: IsaName, address: int) -> None:
        """Refuse a branch into data, or into the middle of an instruction, which is nearly always a slip."""
        elf, program = self._elf, self._code_map.program
        if not elf.is_code(address):
            if (elf.segment_at(address) or elf.is_position_independent) and not program.is_added(address):
                raise CannotPatchError(f"it would branch to {address:#x}, which is not code")
            return
        function = program.function_containing(address, isa)
        if function is None or not program.can_sweep(function.isa) or program.is_added(address):
            return
        for span in function.ranges:
            for instruction in filter(None, program.sweep(function.isa, *span).values()):
                start, end = instruction.block or (instruction.address, instruction.end)
                if start < address < end:
                    raise CannotPatchError(f"it would branch to {address:#x}, which is inside `{instruction.text}`")


def _span_of(step: SetBytes) -> range:
    return range(step.address, step.address + len(step.new))
