"""Finds what a name means at one instruction: a local, a parameter, a member of `this`, or a global."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from markpatch.dwarf.constants import At, Tag
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.functions import original_of, parameters_of
from markpatch.dwarf.types import Type
from markpatch.names import printable
from markpatch.probes.fields import FieldType, TypeKind
from markpatch.probes.values.expressions import Machine
from markpatch.probes.values.frames import FrameInBody, constant_of, is_static
from markpatch.probes.values.globals import Globals
from markpatch.probes.values.objects import Navigator, NoSuchValueError, Object, PlainObject, TypedObject
from markpatch.probes.values.storage import OPTIMIZED_OUT, Lost, Storage

ERRNO = "errno"
_HEADERS_PREFIX = "mark__"  # of the locals that MARK declares


class Scope:
    """The variables at one instruction. Methods raise DebugInfoError."""

    def __init__(self, globals: Globals, machine: Machine, blocks: Sequence[Entry], pointer_size: int) -> None:
        """`blocks` are the function or its inlined copy, and then the blocks in it that hold the instruction.

        They are empty where there is no debug information. Otherwise `machine` is a frame.
        """
        self._globals, self._machine, self._blocks, self._pointer_size = globals, machine, blocks, pointer_size
        self.navigator = Navigator(self.variable, globals.complete, pointer_size)
        self.given: dict[str, Object] = {}  # what the caller knows better, such as `ret` and `arg0`

    @functools.cached_property
    def parameters(self) -> dict[str, TypedObject]:
        """The parameters in order, by name. One that has none, or shares its name, is known as `argN`."""
        found: dict[str, TypedObject] = {}
        for index, (declared, located) in enumerate(parameters_of(self._blocks[0]) if self._blocks else ()):
            storage = self._storage_of(located) if located else constant_of(declared) or OPTIMIZED_OUT
            name = declared.name if declared.name and declared.name not in found else f"arg{index}"
            found[name] = TypedObject(self._type_of(declared), storage)
        return found

    def variable(self, name: str) -> Object:
        """Return what a name means. Raises NoSuchValueError."""
        if name in self.given:
            return self.given[name]
        if name == ERRNO:
            return PlainObject(FieldType(TypeKind.ERRNO, 4), OPTIMIZED_OUT)
        found = self.local(name) or self.parameter(name)
        found = found or self._globals.variable(name, self._blocks[0] if self._blocks else None, self._machine)
        if found is None and (elsewhere := self._local_out_of_scope(name)):
            return TypedObject(self._type_of(elsewhere), Lost("it is not in scope there"))
        if found is None:
            raise NoSuchValueError(self._no_variable(name))
        return found

    def parameter(self, name: str) -> Object | None:
        """Return a parameter by its name or as `argN`, or else a member of `this`."""
        parameters = self.parameters
        if found := parameters.get(name) or {f"arg{at}": each for at, each in enumerate(parameters.values())}.get(name):
            return found
        with contextlib.suppress(NoSuchValueError):
            return self.navigator.member(parameters["this"], name) if "this" in parameters else None
        return None

    def local(self, name: str) -> TypedObject | None:
        """Return the innermost local of some name that is in scope."""
        for block in reversed(self._blocks):
            for owner in dict.fromkeys([block, original_of(block)]):  # A copy leaves out the statics.
                for child in owner.children():
                    if child.tag == Tag.VARIABLE and child.name == name and not child.flag(At.DECLARATION):
                        return TypedObject(self._type_of(child), self._storage_of(child))
        return None

    def _storage_of(self, variable: Entry) -> Storage:
        assert isinstance(self._machine, FrameInBody)
        expression = None if variable.has_location_list() else variable.location_at(0)
        if expression and is_static(found := self._machine.storage(expression)):
            return found
        return self._machine.storage_of(variable)

    def _type_of(self, variable: Entry) -> Type:
        return Type(variable.reference(At.TYPE), self._pointer_size)

    def _local_out_of_scope(self, name: str) -> Entry | None:
        return next((local for local in self._all_locals() if local.name == name), None)

    def _all_locals(self) -> Iterator[Entry]:
        """Yield the function's locals, from every block."""
        blocks = [original_of(self._blocks[0])] if self._blocks else []
        for block in blocks:  # The list grows as it is walked.
            for child in block.children():
                if child.tag == Tag.LEXICAL_BLOCK:
                    blocks.append(child)
                elif child.tag == Tag.VARIABLE:
                    yield child

    def _no_variable(self, name: str) -> str:
        if not self._blocks:
            return f"without debug information, only argN, ret, errno and some globals are known, and not '{name}'"
        names = (local.name for local in self._all_locals())
        locals = dict.fromkeys(name for name in names if name and not name.startswith(_HEADERS_PREFIX))
        known = [
            f"its {kind} are {', '.join(names)}"
            for kind, names in (("parameters", self.parameters), ("locals", locals))
            if names
        ]
        return printable("; ".join([f"there is no variable '{name}'", *known]))
