"""Writes a function's declaration as C or C++ has it. Anything here raises DebugInfoError if that is damaged."""

import bisect

from markpatch.dwarf.constants import RECORD_TAGS, At, Tag
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.functions import C_LANGUAGES, has_types, is_variadic, original_of, parameters_of
from markpatch.dwarf.inlines import declaration_of
from markpatch.dwarf.libdw import DebugInfoError
from markpatch.dwarf.types import element_count

_CXX = 0x04, 0x19, 0x1A, 0x21, 0x2A, 0x2B, 0x3A
_POINTER_TO_MEMBER, _CONTAINING_TYPE, _GNU_VECTOR = 0x1F, 0x1D, 0x2107  # a tag and two attributes
_REFERENCE_QUALIFIERS = {0x77: " &", 0x78: " &&"}  # by DW_AT_reference and DW_AT_rvalue_reference
_SIGNS = {Tag.POINTER_TYPE: "*", Tag.REFERENCE_TYPE: "&", Tag.RVALUE_REFERENCE_TYPE: "&&"}
_QUALIFIERS = {
    Tag.CONST_TYPE: "const",
    Tag.VOLATILE_TYPE: "volatile",
    Tag.RESTRICT_TYPE: "restrict",
    Tag.ATOMIC_TYPE: "_Atomic",
}
_KEYWORDS = {
    Tag.STRUCTURE_TYPE: "struct",
    Tag.CLASS_TYPE: "class",
    Tag.UNION_TYPE: "union",
    Tag.ENUMERATION_TYPE: "enum",
}
# gcc's names for the integer types are not the ones that people write.
_USUAL_NAMES = {
    "short int": "short",
    "long int": "long",
    "long long int": "long long",
    "short unsigned int": "unsigned short",
    "long unsigned int": "unsigned long",
    "long long unsigned int": "unsigned long long",
    "__int128 unsigned": "unsigned __int128",
}
_NAMED_SCOPES = *RECORD_TAGS, Tag.NAMESPACE, Tag.SUBPROGRAM
_MOST_TYPES = 250  # in one declaration, unless it is damaged or beyond reading


class Signatures:
    """Writes the declarations of the functions of one file."""

    def __init__(self) -> None:
        self._children: dict[Entry, list[Entry]] = {}  # of the units and scopes that have been searched
        self._is_cxx, self._types_left = False, 0  # These are of the declaration that is being written.

    def of(self, function: Entry) -> str | None:
        """Return a function's declaration, or None if its types are not recorded or it is in another language."""
        # After link-time optimization only the original's unit has the true language, and after dwz only the copy's.
        language = original_of(function).unit.number(At.LANGUAGE) or function.unit.number(At.LANGUAGE)
        if language not in (*C_LANGUAGES, *_CXX) or not function.name or not has_types(function):
            return None
        self._is_cxx, self._types_left = language in _CXX, _MOST_TYPES
        name = self._scoped_name(declaration_of(function)) if self._is_cxx else function.name
        try:
            declarator = name + self._parameter_list(function)
            if self._is_cxx and self._is_written_without_result(function):
                return declarator
            return self._declaration(function.reference(At.TYPE), declarator)
        except _TooManyTypesError:
            return None

    def of_variable(self, variable: Entry) -> str | None:
        """Return a variable's declaration, or None if it is too long to write."""
        self._is_cxx, self._types_left = original_of(variable).unit.number(At.LANGUAGE) in _CXX, _MOST_TYPES
        try:
            return self._declaration(variable.reference(At.TYPE), variable.name or "")
        except _TooManyTypesError:
            return None

    def _parameter_list(self, function: Entry) -> str:
        """Return the parameters of a function or of a function's type in parentheses, and a method's qualifiers."""
        parameters = [parameter.declared for parameter in parameters_of(function)]
        written = [parameter for parameter in parameters if not parameter.flag(At.ARTIFICIAL)]
        texts = [self._declaration(each.reference(At.TYPE), (each.name or "").partition("#")[0]) for each in written]
        is_prototyped = self._is_cxx or function.flag(At.PROTOTYPED)
        if is_variadic(function) and is_prototyped:
            texts.append("...")
        if not texts and is_prototyped and not self._is_cxx:
            texts.append("void")
        text = f"({', '.join(texts)})"
        if parameters and parameters[0].flag(At.ARTIFICIAL):  # That is `this`.
            _, pointer = _split_qualifiers(parameters[0].reference(At.TYPE))
            text += "".join(f" {word}" for word in _split_qualifiers(pointer and pointer.reference(At.TYPE))[0])
        return text + "".join(sign for flag, sign in _REFERENCE_QUALIFIERS.items() if function.flag(flag))

    def _declaration(self, type: Entry | None, declarator: str, inherited: tuple[str, ...] = ()) -> str:
        """Return the text that declares a name, or a longer declarator, to have a type.

        `inherited` are the qualifiers of an array, which C writes on its elements.
        """
        self._types_left -= 1
        if self._types_left < 0:
            raise _TooManyTypesError
        own, type = _split_qualifiers(type)
        qualifiers = tuple(dict.fromkeys((*inherited, *own)))
        if type is None:
            return _joined(*qualifiers, "void", declarator)
        target = type.reference(At.TYPE)
        if type.tag in _SIGNS or type.tag == _POINTER_TO_MEMBER:
            sign = _SIGNS.get(type.tag) or f"{self._declaration(type.reference(_CONTAINING_TYPE), '')}::*"
            declarator = sign + _joined(*qualifiers, declarator)
            _, pointed_at = _split_qualifiers(target)
            binds_tighter = pointed_at is not None and pointed_at.tag in (Tag.ARRAY_TYPE, Tag.SUBROUTINE_TYPE)
            return self._declaration(target, f"({declarator})" if binds_tighter else declarator)
        if type.tag == Tag.ARRAY_TYPE and type.flag(_GNU_VECTOR):
            return self._declaration(target, _joined(f"__attribute__((vector_size({type.size()})))", declarator))
        if type.tag == Tag.ARRAY_TYPE:
            counts = (element_count(child) for child in type.children() if child.tag == Tag.SUBRANGE_TYPE)
            return self._declaration(target, declarator + "".join(f"[{count or ''}]" for count in counts), qualifiers)
        if type.tag == Tag.SUBROUTINE_TYPE:
            return self._declaration(target, declarator + self._parameter_list(type))
        return _joined(*qualifiers, self._type_name(type), declarator)

    def _type_name(self, type: Entry) -> str:
        type = type.reference(At.SIGNATURE, is_own=True) or type
        name, keyword = type.name, _KEYWORDS.get(type.tag)
        if name is None:
            return f"{keyword} {{...}}" if keyword else "?"
        if type.tag == Tag.BASE_TYPE:
            return _USUAL_NAMES.get(name, name)
        return self._scoped_name(declaration_of(type)) if self._is_cxx else _joined(keyword or "", name)

    def _scoped_name(self, entry: Entry) -> str:
        """Return a C++ name with the namespaces, classes and functions that it is declared in."""
        scopes = (scope for scope in self._scopes_of(entry) if scope.tag in _NAMED_SCOPES)
        return "::".join(map(_scope_name, [*scopes, entry]))

    def _scopes_of(self, entry: Entry) -> list[Entry]:
        """Return the entries around one, outermost first. `Entry.parents` would search all of the unit each time."""
        scopes = [entry.unit]
        while len(scopes) < _MOST_TYPES:
            if (scope := scopes[-1]) not in self._children:
                self._children[scope] = list(scope.children())
            # An entry's descendants are stored between it and its next sibling.
            position = bisect.bisect(self._children[scope], entry.die.place, key=lambda child: child.die.place) - 1
            if position < 0 or self._children[scope][position] == entry:
                break
            scopes.append(self._children[scope][position])
        return scopes

    def _is_written_without_result(self, function: Entry) -> bool:
        """Return whether a C++ function is a constructor, a destructor or a conversion operator."""
        name = function.name or ""
        if name.startswith("operator "):
            return name.removeprefix("operator ").partition("[")[0].strip() not in ("new", "delete", "co_await")
        if function.has(At.TYPE):
            return False
        scope = self._scopes_of(declaration_of(function))[-1]
        is_named_as_class = scope.tag in RECORD_TAGS and name.partition("<")[0] == _scope_name(scope).partition("<")[0]
        return is_named_as_class or name.startswith("~")


class _TooManyTypesError(Exception):
    """A declaration is too long to write, or a damaged type contains itself."""


def _scope_name(scope: Entry) -> str:
    scope = scope.reference(At.SIGNATURE, is_own=True) or scope
    return scope.name or ("(anonymous namespace)" if scope.tag == Tag.NAMESPACE else "{...}")


def _split_qualifiers(type: Entry | None) -> tuple[list[str], Entry | None]:
    """Return the words, such as `const`, that qualify a type, and the type without them."""
    words = []
    while type is not None and type.tag in _QUALIFIERS:
        words.append(_QUALIFIERS[type.tag])
        type = type.reference(At.TYPE)
        if len(words) > _MOST_TYPES:
            raise DebugInfoError("it is damaged: a type contains itself")
    return [word for word in _QUALIFIERS.values() if word in words], type


def _joined(*words: str) -> str:
    return " ".join(filter(None, words))
