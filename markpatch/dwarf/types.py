"""Reads the types of debug information. Anything here raises DebugInfoError if that is damaged."""

import functools
from collections.abc import Iterator

from markpatch import enums
from markpatch.classes import NamedTuple
from markpatch.dwarf.constants import RECORD_TAGS, At, Operator, Tag
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.libdw import DebugInfoError

_TRANSPARENT_TAGS = Tag.TYPEDEF, Tag.CONST_TYPE, Tag.VOLATILE_TYPE, Tag.RESTRICT_TYPE, Tag.ATOMIC_TYPE
_DEEPEST = 64  # types inside each other; only damage makes more
_TOO_DEEP = "it is damaged: a type contains itself"


class Category(enums.Enum):
    """What sort of thing a type describes."""

    VOID = enums.auto()
    SIGNED = enums.auto()  # an integer, a character or an enumeration
    UNSIGNED = enums.auto()  # the same, or a boolean
    FLOAT = enums.auto()
    POINTER = enums.auto()
    REFERENCE = enums.auto()
    ARRAY = enums.auto()
    RECORD = enums.auto()  # a structure, a class or a union
    OTHER = enums.auto()  # such as a function or a complex number


_BY_TAG = {
    Tag.POINTER_TYPE: Category.POINTER,
    Tag.REFERENCE_TYPE: Category.REFERENCE,
    Tag.RVALUE_REFERENCE_TYPE: Category.REFERENCE,
    Tag.ARRAY_TYPE: Category.ARRAY,
    **dict.fromkeys(RECORD_TAGS, Category.RECORD),
}
# By DW_ATE_boolean, _float, _signed, _signed_char, _unsigned, _unsigned_char and _UTF:
_BY_ENCODING = {
    2: Category.UNSIGNED,
    4: Category.FLOAT,
    5: Category.SIGNED,
    6: Category.SIGNED,
    7: Category.UNSIGNED,
    8: Category.UNSIGNED,
    16: Category.UNSIGNED,
}


class DataMember(NamedTuple):
    """A data member of a record, which may come from a base class or from a member that has no name."""

    name: str
    type: "Type"
    bit_offset: int | None  # from the record's start; None if only running code can find it, as in a virtual base
    bit_size: int | None  # only a bit field has one


class Type:
    """A type, seen through any typedefs and qualifiers."""

    def __init__(self, declared: Entry | None, pointer_size: int, dimension: int = 0) -> None:
        """`declared` is None for void. An array of arrays is one entry, of which `dimension` have been indexed."""
        self.declared, self.pointer_size, self._dimension = declared, pointer_size, dimension
        self.entry = _without_qualifiers(declared)

    def _of(self, entry: Entry) -> "Type":
        """Return the type that an entry has, or refers to."""
        return Type(entry.reference(At.TYPE), self.pointer_size)

    @functools.cached_property
    def category(self) -> Category:
        """What sort of type it is."""
        entry = self.entry
        if entry is None:
            return Category.VOID
        if entry.tag == Tag.ENUMERATION_TYPE and not entry.has(At.ENCODING):
            if (underlying := _without_qualifiers(entry.reference(At.TYPE))) is None:
                is_signed = any((child.number(At.CONST_VALUE) or 0) < 0 for child in entry.children())
                return Category.SIGNED if is_signed else Category.UNSIGNED
            entry = underlying
        if entry.tag in (Tag.BASE_TYPE, Tag.ENUMERATION_TYPE):
            return _BY_ENCODING.get(entry.number(At.ENCODING) or 0, Category.OTHER)
        return _BY_TAG.get(entry.tag, Category.OTHER)

    @functools.cached_property
    def size(self) -> int | None:
        """The size in bytes, or None if that is not fixed or not known."""
        if self.category in (Category.POINTER, Category.REFERENCE):
            return self.pointer_size
        if self._dimension:
            count, size = self.count, self.target.size
            return None if count is None or size is None else count * size
        return self.entry.size() if self.entry else None

    @property
    def is_integer(self) -> bool:
        """Whether it is an integer of any kind."""
        return self.category in (Category.SIGNED, Category.UNSIGNED)

    @property
    def is_character(self) -> bool:
        """Whether it is plain `char`, of which text is made. The signed and the unsigned one are taken for bytes."""
        return self.is_integer and self.entry is not None and self.entry.name in ("char", "char8_t")

    @property
    def is_complete(self) -> bool:
        """Whether its unit has its definition, and not just its name."""
        return self.entry is not None and not self.entry.flag(At.DECLARATION, is_own=True)

    @functools.cached_property
    def target(self) -> "Type":
        """What a pointer or a reference leads to, or the elements of an array."""
        assert self.entry is not None
        if self.category is Category.ARRAY and self._dimension + 1 < len(self._bounds):
            return Type(self.entry, self.pointer_size, self._dimension + 1)
        return self._of(self.entry)

    @property
    def count(self) -> int | None:
        """The number of an array's elements, or None if it is not fixed."""
        return element_count(self._bounds[self._dimension]) if self._bounds else None

    @functools.cached_property
    def _bounds(self) -> list[Entry]:
        return [child for child in self.entry.children() if child.tag == Tag.SUBRANGE_TYPE] if self.entry else []

    @functools.cached_property
    def enumerators(self) -> dict[int, str]:
        """The first name of each value of an enumeration. Any other type has none."""
        if self.entry is None or self.entry.tag != Tag.ENUMERATION_TYPE or not self.size or self.size > 8:
            return {}
        names: dict[int, str] = {}
        for child in self.entry.children():
            if (value := child.number(At.CONST_VALUE)) is not None and (name := child.name):
                stored = (value % (1 << 8 * self.size)).to_bytes(self.size, "little")
                names.setdefault(int.from_bytes(stored, "little", signed=self.category is Category.SIGNED), name)
        return names

    @functools.cached_property
    def members(self) -> list[DataMember]:
        """The data members of a record, those of its base classes first."""
        return list(self._members(0, _DEEPEST))

    def _members(self, start: int | None, depth: int) -> Iterator[DataMember]:
        """Yield the members of a record that lies `start` bits into another."""
        if not depth:
            raise DebugInfoError(_TOO_DEEP)
        for child in self.entry.children() if self.entry else ():
            if child.tag not in (Tag.MEMBER, Tag.INHERITANCE) or child.flag(At.DECLARATION):  # That one is static.
                continue
            own_type = self._of(child)
            offset = _bit_offset(child, own_type)
            offset = None if start is None or offset is None else start + offset
            if name := child.name:
                yield DataMember(name, own_type, offset, child.number(At.BIT_SIZE))
            elif own_type.category is Category.RECORD:
                yield from own_type._members(offset, depth - 1)


def element_count(bounds: Entry) -> int | None:
    """Return the number of elements in one dimension of an array, or None if it is not fixed."""
    count, last = bounds.number(At.COUNT), bounds.number(At.UPPER_BOUND)
    count = count if last is None else last + 1
    return count if count and 0 < count < 1 << 31 else None  # A flexible array may be given a length of 0 or -1.


def _without_qualifiers(entry: Entry | None) -> Entry | None:
    """Return the type behind typedefs and qualifiers, and behind a reference to a type unit."""
    for _ in range(_DEEPEST):
        if entry is not None and entry.tag in _TRANSPARENT_TAGS:
            entry = entry.reference(At.TYPE)
        elif entry is not None and entry.has(At.SIGNATURE, is_own=True):
            entry = entry.reference(At.SIGNATURE, is_own=True)
        else:
            return entry
    raise DebugInfoError(_TOO_DEEP)


def _bit_offset(member: Entry, own_type: Type) -> int | None:
    """Return how many bits into its record a member starts, or None if that is not fixed."""
    if (bits := member.number(At.DATA_BIT_OFFSET)) is not None:
        return bits
    offset = member.number(At.DATA_MEMBER_LOCATION) if member.has(At.DATA_MEMBER_LOCATION) else 0
    if offset is None:  # DWARF 2 gives even a constant as an expression.
        steps = member.location_at(0, At.DATA_MEMBER_LOCATION) or ()
        if len(steps) != 1 or steps[0].code != Operator.PLUS_UCONST:
            return None
        offset = steps[0].first
    if (from_top := member.number(At.BIT_OFFSET)) is None:
        return 8 * offset
    # Before DWARF 4, a bit field counts from the most significant bit of the word that holds it.
    from_top -= (from_top >> 63) << 64
    word_size = member.number(At.BYTE_SIZE) or own_type.size or 0
    return 8 * (offset + word_size) - from_top - (member.number(At.BIT_SIZE) or 0)
