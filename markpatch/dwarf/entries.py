"""Reads the entries (DIEs) of debug information, their attributes and their location expressions.

Anything here raises DebugInfoError if the information is damaged.
"""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_size_t, c_uint64

from markpatch.classes import NamedTuple
from markpatch.dwarf.constants import At, Operator
from markpatch.dwarf.libdw import (
    DwarfAttribute,
    DwarfBlock,
    DwarfDie,
    DwarfOp,
    FunctionVisitor,
    checked,
    damage,
    libdw,
    number_from,
    text_of,
)

_BLOCK_FORMS = 0x03, 0x04, 0x09, 0x0A, 0x18  # DW_FORM_block and its kin, and DW_FORM_exprloc
_CONSTANT_FORMS = 0x05, 0x06, 0x07, 0x0B, 0x0F  # DW_FORM_dataN and DW_FORM_udata
_SIGNED_FORMS = 0x0D, 0x21  # DW_FORM_sdata and DW_FORM_implicit_const
_INTEGER_ENCODINGS = 5, 7  # DW_ATE_signed and DW_ATE_unsigned
_INDEXED = {
    **dict.fromkeys([Operator.ADDRX, Operator.GNU_ADDR_INDEX], (Operator.ADDR, "dwarf_formaddr")),
    **dict.fromkeys([Operator.CONSTX, Operator.GNU_CONST_INDEX], (Operator.CONSTS, "dwarf_formudata")),
}


class Operation(NamedTuple):
    """One step of an expression. An address or a constant that DWARF gives by an index has been looked up."""

    code: int  # an Operator
    first: int = 0  # its operands, with their signs; of CONVERT, the size of the new type if that is an integer
    second: int = 0
    data: bytes = b""  # of IMPLICIT_VALUE
    inner: tuple["Operation", ...] = ()  # of ENTRY_VALUE


Expression = tuple[Operation, ...]


class ListedLocation(NamedTuple):
    """Where a variable is in one range of code. gcc also lists empty ranges, for statements that need no code."""

    position: int  # in the variable's list
    start: int
    end: int
    expression: Expression


class Entry:
    """One entry. Unless a method says otherwise, it inherits attributes from its origin and its declaration."""

    __slots__ = ("_owner", "die", "tag")

    def __init__(self, die: DwarfDie, owner: object) -> None:
        """`owner` keeps the file open for as long as the entry lives."""
        self.die, self._owner = die, owner
        self.tag: int = libdw().dwarf_tag(byref(die))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entry) and self.die.place == other.die.place

    def __hash__(self) -> int:
        return hash(self.die.place)

    @property
    def position(self) -> int:
        """The entry's offset in its section."""
        offset: int = libdw().dwarf_dieoffset(byref(self.die))
        return offset

    def _attribute(self, name: int, is_own: bool = False) -> DwarfAttribute | None:
        found, library = DwarfAttribute(), libdw()
        look_up = library.dwarf_attr if is_own else library.dwarf_attr_integrate
        return found if look_up(byref(self.die), name, byref(found)) else None

    def has(self, name: int, is_own: bool = False) -> bool:
        """Return whether the entry has an attribute. With `is_own`, an inherited one does not count."""
        return self._attribute(name, is_own) is not None

    def flag(self, name: int, is_own: bool = False) -> bool:
        """Return whether the entry has a flag, and that is set."""
        found = self._attribute(name, is_own)
        return found is not None and number_from(libdw().dwarf_formflag, byref(found)) != 0

    def text(self, name: int) -> str | None:
        """Return the value of an attribute that is a string."""
        if (found := self._attribute(name)) is None:
            return None
        if (stored := libdw().dwarf_formstring(byref(found))) is None:
            raise damage()
        return text_of(stored)

    @property
    def name(self) -> str | None:
        """The name in the source, without any scope."""
        return self.text(At.NAME)

    @property
    def linkage_name(self) -> str | None:
        """The mangled name, if it has one."""
        return self.text(At.LINKAGE_NAME) or self.text(At.MIPS_LINKAGE_NAME)

    def number(self, name: int) -> int | None:
        """Return the value of an attribute that is a constant. It is negative only if its form has a sign."""
        found = self._attribute(name)
        if found is None or found.form not in (*_CONSTANT_FORMS, *_SIGNED_FORMS):
            return None
        value = number_from(libdw().dwarf_formudata, byref(found))
        return _signed(value) if found.form in _SIGNED_FORMS else value

    def block(self, name: int) -> bytes | None:
        """Return the value of an attribute that is a block of bytes."""
        found = self._attribute(name)
        return _bytes_of(found) if found and found.form in _BLOCK_FORMS else None

    def reference(self, name: int, is_own: bool = False) -> "Entry | None":
        """Return the entry that an attribute refers to."""
        if (found := self._attribute(name, is_own)) is None:
            return None
        if not libdw().dwarf_formref_die(byref(found), byref(die := DwarfDie())):
            raise damage()
        return Entry(die, self._owner)

    @property
    def unit(self) -> "Entry":
        """The top entry of the unit that the entry is in."""
        if not libdw().dwarf_diecu(byref(self.die), byref(die := DwarfDie()), None, None):
            raise damage()
        return Entry(die, self._owner)

    def unit_of_attribute(self, name: int) -> "Entry | None":
        """Return the top entry of the unit that has an attribute, which is another if the attribute is inherited."""
        if (found := self._attribute(name)) is None:
            return None
        if not libdw().dwarf_cu_die(found.unit, byref(die := DwarfDie()), *(None,) * 6):
            raise damage()
        return Entry(die, self._owner)

    def children(self) -> Iterator["Entry"]:
        """Yield the entries that are directly inside this one."""
        library, die = libdw(), DwarfDie()
        is_over = checked(library.dwarf_child(byref(self.die), byref(die)))
        while not is_over:
            yield Entry(die, self._owner)
            earlier, die = die, DwarfDie()
            is_over = checked(library.dwarf_siblingof(byref(earlier), byref(die)))

    def parents(self) -> list["Entry"]:
        """Return the entries around this one, innermost first. That takes a search of its unit."""
        library, scopes = libdw(), POINTER(DwarfDie)()
        count = checked(library.dwarf_getscopes_die(byref(self.die), byref(scopes)))
        found = [Entry(DwarfDie.from_buffer_copy(scopes[index]), self._owner) for index in range(1, count)]
        library.free(scopes)
        return found

    def functions(self) -> list["Entry"]:
        """Return the functions that a unit defines, in any scope. Some have no code of their own."""
        dies: list[DwarfDie] = []

        def visit(die: "ctypes._Pointer[DwarfDie]", _: object) -> int:
            dies.append(DwarfDie.from_buffer_copy(die[0]))
            return 0

        checked(libdw().dwarf_getfuncs(byref(self.die), FunctionVisitor(visit), None, 0))
        return [Entry(die, self._owner) for die in dies]

    def ranges(self) -> list[range]:
        """Return the addresses of the entry's code, in the order in which they are stored."""
        found, at, base, start, end = list[range](), 0, c_uint64(), c_uint64(), c_uint64()
        while at := checked(libdw().dwarf_ranges(byref(self.die), at, byref(base), byref(start), byref(end))):
            if 0 < start.value < end.value:  # A linker gives the address 0 to what it has discarded.
                found.append(range(start.value, end.value))
        return found

    def entry_address(self) -> int | None:
        """Return where an inlined copy is entered. That may be outside its ranges."""
        address = c_uint64()
        return None if libdw().dwarf_entrypc(byref(self.die), byref(address)) else address.value

    def offset(self, name: int) -> int | None:
        """Return the value of an attribute of the entry's own that is an offset into another section.

        libdw decodes only those whose section it knows, and gcc's lists of views are not among them.
        """
        found = self._attribute(name, is_own=True)
        return None if found is None else int.from_bytes(ctypes.string_at(found.value, 4), "little")

    def covers(self, address: int) -> bool:
        """Return whether an address is in the entry's code."""
        return any(address in span for span in self.ranges())

    def size(self) -> int | None:
        """Return the size of a type in bytes, or None if that is not fixed or not known."""
        size = c_uint64()
        return None if libdw().dwarf_aggregate_size(byref(self.die), byref(size)) else size.value

    def has_location_list(self, name: int = At.LOCATION) -> bool:
        """Return whether an attribute of the entry's own gives a location for each range of code, and not just one."""
        found = self._attribute(name, is_own=True)
        return found is not None and found.form not in _BLOCK_FORMS

    def location_at(self, address: int, name: int = At.LOCATION) -> Expression | None:
        """Return the expression that an attribute of the entry's own gives for the instruction at an address."""
        return next((each.expression for each in self.locations_touching(address, name) if address < each.end), None)

    def locations_touching(self, address: int, name: int = At.LOCATION) -> Iterator[ListedLocation]:
        """Yield the locations whose ranges hold an address or end there, in the order of their list."""
        return self.locations(lambda start, end: start <= address <= end, name)

    def locations(self, is_wanted: Callable[[int, int], bool], name: int = At.LOCATION) -> Iterator[ListedLocation]:
        """Yield the locations whose ranges pass a test."""
        if (found := self._attribute(name, is_own=True)) is None:
            return
        base, start, end, operations, count = c_uint64(), c_uint64(), c_uint64(), POINTER(DwarfOp)(), c_size_t()
        results, at, position = tuple(map(byref, (base, start, end, operations, count))), 0, 0
        while at := checked(libdw().dwarf_getlocations(byref(found), at, *results)):
            if is_wanted(start.value, end.value):
                expression = tuple(_decoded(found, operations, index) for index in range(count.value))
                yield ListedLocation(position, start.value, end.value, expression)
            position += 1


def plain_expression(operations: "ctypes._Pointer[DwarfOp]", count: int) -> Expression:
    """Return an expression of libdw's that refers to nothing else, such as one from an unwind table."""
    return tuple(Operation(each.code, _signed(each.first), _signed(each.second)) for each in operations[:count])


def _decoded(attribute: DwarfAttribute, operations: "ctypes._Pointer[DwarfOp]", index: int) -> Operation:
    """Return an operation of an attribute's expression, with whatever it refers to."""
    library, operation = libdw(), operations[index]
    code = Operator.ENTRY_VALUE if operation.code == Operator.GNU_ENTRY_VALUE else operation.code
    if code == Operator.CONVERT and operation.first:
        checked(library.dwarf_getlocation_die(byref(attribute), byref(operation), byref(die := DwarfDie())))
        new_type = Entry(die, None)
        return Operation(code, (new_type.size() or 0) if new_type.number(At.ENCODING) in _INTEGER_ENCODINGS else 0)
    if code not in (*_INDEXED, Operator.IMPLICIT_VALUE, Operator.ENTRY_VALUE):
        return Operation(code, _signed(operation.first), _signed(operation.second))
    checked(library.dwarf_getlocation_attr(byref(attribute), byref(operation), byref(operand := DwarfAttribute())))
    if code == Operator.IMPLICIT_VALUE:
        return Operation(code, data=_bytes_of(operand))
    if code == Operator.ENTRY_VALUE:
        checked(
            library.dwarf_getlocation(byref(operand), byref(inner := POINTER(DwarfOp)()), byref(count := c_size_t()))
        )
        return Operation(code, inner=plain_expression(inner, count.value))
    code, reader = _INDEXED[code]
    return Operation(code, number_from(getattr(library, reader), byref(operand)))


def _bytes_of(attribute: DwarfAttribute) -> bytes:
    checked(libdw().dwarf_formblock(byref(attribute), byref(block := DwarfBlock())))
    return ctypes.string_at(block.bytes, block.size)


def _signed(number: int) -> int:
    return number - (1 << 64) if number >> 63 else number
