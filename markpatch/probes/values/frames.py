"""Says where a function's variables are at one instruction, as far as its debug information can be trusted there.

A location list holds for just the instructions that it covers. But a single location is given for the whole function,
and holds only once the prologue has set up the frame and stored the parameters.
"""

import functools
from collections.abc import Callable

from markpatch.arch.stubs import ProbeStubs
from markpatch.dwarf.constants import At, Operator
from markpatch.dwarf.entries import Entry, Expression
from markpatch.dwarf.functions import is_by_gcc
from markpatch.dwarf.lines import LineTable
from markpatch.dwarf.prologues import prologue_end
from markpatch.layouts.dispatcher import NO_REGISTER, OPERAND_RELATIVE, OPERAND_THREAD
from markpatch.probes.fields import Location
from markpatch.probes.values.expressions import Machine, register_in
from markpatch.probes.values.storage import (
    OPTIMIZED_OUT,
    Computed,
    Constant,
    InMemory,
    Lost,
    Pieces,
    Storage,
    UnknownValueError,
    plus,
)

NOT_STORED_YET = Lost("the function has not stored it yet, and the debug information does not say where it comes in")
UNTRACKED = Lost("the debug information does not follow the register that points to it")
_NO_FRAME = "the unwind tables do not say where the frame is"


class FrameInBody(Machine):
    """The frame at an instruction after the prologue."""

    def __init__(
        self, stubs: ProbeStubs, thread_offset: Callable[[int], int], lines: LineTable, function: Entry, address: int
    ) -> None:
        super().__init__(stubs, thread_offset)
        self._lines, self._function, self._address = lines, function, address
        self.view: int | None = None  # which of the statements at the address is meant; None is the instruction's own

    def frame_address(self) -> Location:
        if (rule := self._lines.info.frame_address_at(self._address)) is None:
            raise UnknownValueError(_NO_FRAME)
        return Machine(self._stubs, self._thread_offset).sum(rule)

    def frame_base(self) -> Location:
        expression = self._function.location_at(self._address, At.FRAME_BASE) or ()
        if any(operation.code == Operator.FBREG for operation in expression):
            raise UnknownValueError(_NO_FRAME)
        number = register_in(expression[0]) if len(expression) == 1 else None
        return self.sum(expression) if number is None else self.base_register(number)

    def storage_of(self, variable: Entry) -> Storage:
        """Return where a parameter or a local is."""
        if (expression := self._location_of(variable)) is None:
            return constant_of(variable) or OPTIMIZED_OUT
        return UNTRACKED if self._is_untracked(variable, expression) else self.storage(expression)

    def _is_untracked(self, variable: Entry, expression: Expression) -> bool:
        """Return whether gcc says that a scratch register points to a variable throughout, which holds only at times.

        It does so for a large record that the convention passes by reference.
        """
        number = expression[0].code - Operator.BREG0 if len(expression) == 1 else None
        is_scratch = number in range(32) and number not in self._stubs.dwarf_preserved
        return is_scratch and not variable.has_location_list() and is_by_gcc(self._function)

    def _location_of(self, variable: Entry) -> Expression | None:
        if self.view is None:
            return variable.location_at(self._address)
        return self._lines.info.location_in_view(variable, self._address, self.view)


class FrameAtEntry(FrameInBody):
    """The frame at a function's entry, after at most a few pushes."""

    def __init__(
        self,
        stubs: ProbeStubs,
        thread_offset: Callable[[int], int],
        lines: LineTable,
        function: Entry,
        address: int,
        frame_address: Location,
    ) -> None:
        super().__init__(stubs, thread_offset, lines, function, address)
        self._frame_address = frame_address
        self._start = function.ranges()[0].start

    def frame_address(self) -> Location:
        return self._frame_address

    def register_at_entry(self, number: int) -> Location:
        convention = self._stubs.convention
        is_argument = self._stubs.dwarf_registers.get(number) in (*convention.integers, *convention.floats)
        if self._address != self._start and not is_argument:
            return super().register_at_entry(number)
        return self.register(number).value

    def base_register(self, number: int) -> Location:
        """Give the stack pointer and the frame pointer as they are going to be, since clang's locations mean that."""
        if number not in self._stubs.dwarf_preserved:
            return super().base_register(number)
        return plus(self._frame_address, -self._depth_in_body(number))

    def _depth_in_body(self, register: int) -> int:
        """Return how far below the CFA a register points once the prologue has run. Raises UnknownValueError."""
        depths = {offset for base, offset in self._frame_rules.values() if base == register}
        is_stack_pointer = register == self._stubs.isa.architecture.columns.stack
        if not depths or (is_stack_pointer and any(base != register for base, _ in self._frame_rules.values())):
            raise UnknownValueError(_NO_FRAME)
        if len(depths) == 1 or (is_stack_pointer and not self._stubs.isa.pushes_return_address):
            return max(depths)
        # Such code pushes the arguments of its calls too. And it may set up its frame late, on only some paths.
        base, depth = self._frame_rules.get(prologue_end(self._lines, self._function) or 0, (None, 0))
        if base != register or depth == min(depths):
            raise UnknownValueError(_NO_FRAME)
        return depth

    @functools.cached_property
    def _frame_rules(self) -> dict[int, tuple[int | None, int]]:
        """The register and the offset that give the CFA, at the address of each of the function's source lines."""
        addresses = {row.address for row in self._lines.rows_in(self._function.ranges()[0])}
        rules = {address: self._lines.info.frame_address_at(address) or () for address in addresses}
        return {
            address: (rule[0].first, rule[0].second) if len(rule) == 1 and rule[0].code == Operator.BREGX else (None, 0)
            for address, rule in rules.items()
        }

    def storage_of(self, variable: Entry) -> Storage:
        expression = self._location_of(variable)
        if expression is None and variable.has_location_list():
            return self._incoming_slot(variable)
        if expression is None:
            return constant_of(variable) or OPTIMIZED_OUT
        if self._is_untracked(variable, expression):
            return UNTRACKED
        if not variable.has_location_list() and self._names_preserved_register(expression):
            return NOT_STORED_YET
        return _without_places(self.storage(expression), self._is_in_own_frame, NOT_STORED_YET)

    def _location_of(self, variable: Entry) -> Expression | None:
        """Give the location from before any statement, since one that changes a parameter may need no instruction."""
        if self.view is None:
            for listed in variable.locations_touching(self._start):
                is_intact = self._address == self._start or not self._names_preserved_register(listed.expression)
                if listed.start == self._start and is_intact:
                    return listed.expression
        return super()._location_of(variable)

    def _incoming_slot(self, parameter: Entry) -> Storage:
        """Return a parameter's place among the caller's arguments, if its list gives that as the prologue ends."""
        expression = parameter.location_at(prologue_end(self._lines, self._function) or 0)
        found = self.storage(expression) if expression else OPTIMIZED_OUT
        return _without_places(found, lambda place: not self._is_among_arguments(place), NOT_STORED_YET)

    def _names_preserved_register(self, expression: Expression) -> bool:
        return any(register_in(operation) in self._stubs.dwarf_preserved for operation in expression)

    def _is_in_own_frame(self, place: InMemory | Computed) -> bool:
        sum = place[0]
        return sum.base == self._frame_address.base and sum.displacement < self._frame_address.displacement

    def _is_among_arguments(self, place: InMemory | Computed) -> bool:
        return place[0].base == self._frame_address.base and not self._is_in_own_frame(place)


class FrameAtReturn(FrameInBody):
    """The frame at a return, when nothing is left of it but the registers that were not restored."""

    def storage_of(self, variable: Entry) -> Storage:
        gone = Lost("the function's frame is gone by the time it returns")
        found = super().storage_of(variable)
        if variable.has_location_list():
            return _without_places(found, self._may_be_gone, gone)
        return _without_places(found, lambda place: not is_static(place), gone)

    def _may_be_gone(self, place: InMemory | Computed) -> bool:
        restored = {self.register(number).value.base for number in self._stubs.dwarf_preserved}
        return place[0].base in restored or place[0].scaled in restored


def is_static(storage: Storage) -> bool:
    """Return whether an object is at a fixed place of the file or of the thread, and so needs no frame."""
    if not isinstance(storage, InMemory | Computed):
        return False
    return storage[0].base == NO_REGISTER and bool(storage[0].flags & (OPERAND_RELATIVE | OPERAND_THREAD))


def constant_of(variable: Entry) -> Constant | None:
    """Return the value of a variable that the compiler has replaced with a constant."""
    if (data := variable.block(At.CONST_VALUE)) is not None:
        return Constant(int.from_bytes(data, "little"))
    number = variable.number(At.CONST_VALUE)
    return None if number is None else Constant(number)


def _without_places(storage: Storage, is_unusable: Callable[[InMemory | Computed], bool], lost: Lost) -> Storage:
    """Return some storage in which the parts that fail a test are lost."""
    if isinstance(storage, Pieces):
        return Pieces(tuple((size, _without_places(part, is_unusable, lost)) for size, part in storage.parts))
    return lost if isinstance(storage, InMemory | Computed) and is_unusable(storage) else storage
