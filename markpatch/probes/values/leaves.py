"""Makes the fields that record an object: one for each number and each string in it."""

from collections.abc import Callable, Iterator

from markpatch.classes import NamedTuple
from markpatch.dwarf.types import Category, Type
from markpatch.layouts.buffers import TRACE_MAX_STRING
from markpatch.probes.fields import UNKNOWN, Field, FieldType, Labels, Path, TypeKind
from markpatch.probes.values.objects import Object, PlainObject, TypedObject
from markpatch.probes.values.storage import Computed, Lost, UnknownValueError, address_of, bits_in

_ENOUGH_TEXT = TRACE_MAX_STRING + 1  # The extra byte shows whether a string has been cut.
_MOST_LABELS = 2000
_DEEPEST = 16
_AGGREGATES = Category.RECORD, Category.ARRAY


class Leaf(NamedTuple):
    """A field, and the reason if its value is unknown at every hit."""

    field: Field
    why_unknown: str | None = None


def leaves_of(found: Object, name: str, path: Path, complete: Callable[[Type], Type]) -> Iterator[Leaf]:
    """Yield the fields for an object that is asked for by name. There may be any number."""
    if isinstance(found, TypedObject):
        found = _as_text(found) or found
    if isinstance(found, PlainObject) or len(path) > _DEEPEST or found.type.category not in _AGGREGATES:
        leaf = scalar_leaf(found, name)
        yield leaf._replace(field=leaf.field._replace(is_argument=False, path=path))
    elif isinstance(found.storage, Lost):
        yield Leaf(Field(name, UNKNOWN, None, False, path), found.storage.why)
    else:
        is_empty = True
        for step, part in _parts_of(found, complete):
            suffix = f"[{step}]" if isinstance(step, int) else f".{step}"
            yield from leaves_of(part, name + suffix, (*path, step), complete)
            is_empty = False
        if is_empty:
            yield Leaf(Field(name, UNKNOWN, None, False, path), "none of its parts is known")


def _parts_of(whole: TypedObject, complete: Callable[[Type], Type]) -> Iterator[tuple[str | int, TypedObject]]:
    """Yield each member of a record with its name, or each element of an array with its index."""
    if whole.type.category is Category.RECORD:
        for member in {member.name: member for member in complete(whole.type).members}.values():
            if member.bit_offset is not None and not member.name.startswith("_vptr"):
                offset = whole.bit_offset + member.bit_offset
                yield member.name, TypedObject(member.type, whole.storage, offset, member.bit_size)
    elif size := whole.type.target.size:
        for index in range(whole.type.count or 0):
            yield index, TypedObject(whole.type.target, whole.storage, whole.bit_offset + 8 * size * index)


def _as_text(found: TypedObject) -> PlainObject | None:
    """Return an object as a string if it is a `char *`, an array of `char`, or libstdc++'s std::string."""
    own_type, text = found.type, FieldType(TypeKind.STRING, found.type.pointer_size, _ENOUGH_TEXT)
    if (own_type.category is Category.POINTER and own_type.target.is_character) or _is_std_string(own_type):
        return PlainObject(text, found.storage, found.bit_offset)  # A std::string starts with its pointer.
    if own_type.category is not Category.ARRAY or not own_type.target.is_character:
        return None
    count = own_type.count
    text = text._replace(limit=min(count, _ENOUGH_TEXT)) if count and count > 1 else text
    try:
        return PlainObject(text, Computed(address_of(found.storage, found.bit_offset), 8 * text.size))
    except UnknownValueError as why:
        return PlainObject(text, Lost(str(why)))


def _is_std_string(record: Type) -> bool:
    name = record.entry.name if record.entry and record.category is Category.RECORD else None
    if record.entry is None or not (name or "").startswith("basic_string<char,"):
        return False
    if record.is_complete:
        return any(member.name == "_M_dataplus" and member.bit_offset == 0 for member in record.members)
    return [scope.name for scope in record.entry.parents()[:2]] == ["__cxx11", "std"]


def scalar_leaf(found: Object, name: str, shown_as: FieldType | None = None) -> Leaf:
    """Return the field for an object as one number, or as a format's type. A pointer is not followed."""
    try:
        own_type, labels = (found.type, ()) if isinstance(found, PlainObject) else _scalar_type(found.type)
        if own_type.kind is TypeKind.ERRNO:
            return Leaf(Field(name, own_type))
        if shown_as and (shown_as.kind is TypeKind.DOUBLE) != (own_type.kind is TypeKind.DOUBLE):
            raise UnknownValueError("only one of it and its conversion in the format is a floating-point number")
        is_signed = own_type.kind in (TypeKind.SIGNED, TypeKind.UNTYPED)
        is_signed = found.is_signed if isinstance(found, PlainObject) and found.bit_size else is_signed
        location = bits_in(found.storage, found.bit_offset, found.bit_size or 8 * own_type.size, is_signed)
    except UnknownValueError as why:
        return Leaf(Field(name, UNKNOWN), str(why))
    return Leaf(Field(name, shown_as or own_type, location, labels=labels))


def _scalar_type(declared: Type) -> tuple[FieldType, Labels]:
    """Return the field type for a number or a pointer, and an enumeration's names. Raises UnknownValueError."""
    category, size = declared.category, declared.size
    if category in (Category.POINTER, Category.REFERENCE):
        return FieldType(TypeKind.POINTER, declared.pointer_size), ()
    if category is Category.FLOAT and size in (4, 8):
        return FieldType(TypeKind.DOUBLE, size), ()
    if declared.is_integer and size in (1, 2, 4, 8):
        labels = tuple(declared.enumerators.items()) if len(declared.enumerators) <= _MOST_LABELS else ()
        return FieldType(TypeKind.SIGNED if category is Category.SIGNED else TypeKind.UNSIGNED, size), labels
    raise UnknownValueError("it is no integer, pointer, `float` or `double`")
