"""Follows the members, elements, pointers and casts of a VALUE, from its variable to the object it means."""

from collections.abc import Callable

from markpatch.classes import NamedTuple
from markpatch.dwarf.types import Category, Type
from markpatch.names import printable
from markpatch.probes.fields import FieldType, TypeKind
from markpatch.probes.values.storage import Computed, InMemory, Lost, Storage, UnknownValueError, address_of, pointer_in
from markpatch.probes.values.syntax import ElementOf, IntegerCast, MemberOf, TextCast, Value, Variable

_MOST_LISTED = 60  # members in a message


class NoSuchValueError(Exception):
    """A VALUE makes no sense in some function. The message says why."""


class TypedObject(NamedTuple):
    """Something that debug information gives a type for."""

    type: Type
    storage: Storage
    bit_offset: int = 0  # within the storage
    bit_size: int | None = None  # only a bit field has one


class PlainObject(NamedTuple):
    """A number or a string that has no entry in debug information: a cast, a register, or a symbol."""

    type: FieldType
    storage: Storage
    bit_offset: int = 0
    bit_size: int | None = None  # how many bits are stored, if that is fewer than the type has
    is_signed: bool = False  # whether those are widened with their sign


Object = TypedObject | PlainObject


class Navigator:
    """Evaluates VALUEs in one scope. Every method raises NoSuchValueError, or DebugInfoError."""

    def __init__(self, variable: Callable[[str], Object], complete: Callable[[Type], Type], pointer_size: int) -> None:
        """`variable` finds a variable by name, and `complete` the definition of a record that is only declared."""
        self._variable, self._complete, self._pointer_size = variable, complete, pointer_size

    def object_of(self, value: Value) -> Object:
        """Return what a VALUE means."""
        match value:
            case Variable(name):
                return through_references(self._variable(name))
            case MemberOf(whole, name):
                return through_references(self.member(self.object_of(whole), name))
            case ElementOf(whole, position):
                return self._element(self.object_of(whole), position)
            case IntegerCast(whole, size, is_signed):
                kind = TypeKind.SIGNED if is_signed else TypeKind.UNSIGNED
                return _cast(self.object_of(whole), FieldType(kind, size or self._pointer_size))
            case TextCast(whole):
                return _cast(self.object_of(whole), FieldType(TypeKind.STRING, self._pointer_size))

    def member(self, whole: Object, name: str) -> TypedObject:
        """Return a member of a record, or of the record that a pointer leads to."""
        if isinstance(whole, TypedObject) and whole.type.category in (Category.POINTER, Category.ARRAY):
            whole = self._element(whole, 0)
        if not isinstance(whole, TypedObject) or whole.type.category is not Category.RECORD:
            raise NoSuchValueError(f"what comes before '{name}' is not known to be a structure")
        record = self._complete(whole.type)
        found = [member for member in record.members if member.name == name]
        if not found:
            raise NoSuchValueError(_no_member(record, name))
        member = found[-1]  # A class's own hides that of its base.
        if member.bit_offset is None:
            return TypedObject(member.type, Lost("it is in a virtual base class"))
        return TypedObject(member.type, whole.storage, whole.bit_offset + member.bit_offset, member.bit_size)

    def _element(self, whole: Object, position: int) -> Object:
        """Return an element of an array, or of the array that a pointer leads into."""
        if isinstance(whole, PlainObject) and whole.type.kind is TypeKind.STRING:
            character = FieldType(TypeKind.SIGNED, 1)
            return PlainObject(character, pointed_to(whole, self._pointer_size), 8 * position, None, True)
        if not isinstance(whole, TypedObject) or whole.type.category not in (Category.POINTER, Category.ARRAY):
            raise NoSuchValueError("what it takes an element of is not known to be an array or a pointer")
        element = whole.type.target
        if element.category is Category.VOID:
            raise NoSuchValueError("it follows a `void *`, which leads to no type")
        if position and element.category is Category.RECORD:
            element = self._complete(element)
        if position and element.size is None:
            raise NoSuchValueError("the size of its elements is not known")
        offset = 8 * position * (element.size or 0)
        if whole.type.category is Category.POINTER:
            return TypedObject(element, pointed_to(whole, self._pointer_size), offset)
        count = whole.type.count
        if position < 0 or (count is not None and 1 < count <= position):  # A last member of one may stand for many.
            raise NoSuchValueError(f"the array has no element {position}")
        return TypedObject(element, whole.storage, whole.bit_offset + offset)


def pointed_to(pointer: Object, pointer_size: int) -> Storage:
    """Return the storage that a pointer or a reference leads to."""
    try:
        return InMemory(pointer_in(pointer.storage, pointer.bit_offset, pointer_size))
    except UnknownValueError as why:
        return Lost(str(why))


def through_references(found: Object) -> Object:
    """Return what a C++ reference refers to, and any other object as it is."""
    if isinstance(found, TypedObject) and found.type.category is Category.REFERENCE:
        return TypedObject(found.type.target, pointed_to(found, found.type.pointer_size))
    return found


def _cast(original: Object, new_type: FieldType) -> PlainObject:
    """Return an integer or a pointer as another integer, or as a string. An array stands for its address."""
    if isinstance(original, PlainObject):
        if original.type.kind is TypeKind.ERRNO:
            raise NoSuchValueError("errno cannot be cast")
        stored_bits = original.bit_size or 8 * original.type.size
        is_signed = original.is_signed if original.bit_size else original.type.kind is TypeKind.SIGNED
    elif original.type.category is Category.ARRAY:
        return PlainObject(new_type, _address_as_value(original))
    elif original.type.is_integer or original.type.category is Category.POINTER:
        stored_bits = original.bit_size or 8 * (original.type.size or 0)
        is_signed = original.type.category is Category.SIGNED
    else:
        raise NoSuchValueError("only an integer, a pointer or an array can be cast")
    if stored_bits >= 8 * new_type.size:
        return PlainObject(new_type, original.storage, original.bit_offset)
    return PlainObject(new_type, original.storage, original.bit_offset, stored_bits, is_signed)


def _address_as_value(array: TypedObject) -> Storage:
    try:
        return Computed(address_of(array.storage, array.bit_offset), 8 * array.type.pointer_size)
    except UnknownValueError as why:
        return Lost(str(why))


def _no_member(record: Type, name: str) -> str:
    """Return the message for a member that a record does not have, with those that it has."""
    entry = record.entry
    title = printable((entry and entry.name) or (record.declared and record.declared.name) or "the structure")
    if not record.is_complete:
        return f"the debug information has no single definition of {title}"
    names = [printable(member.name) for member in record.members]
    listed = ", ".join(names[:_MOST_LISTED]) + (" and more" if len(names) > _MOST_LISTED else "")
    return f"{title} has no member '{name}'; its members are {listed or 'none'}"
