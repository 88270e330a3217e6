"""`NamedTuple` and `dataclass`, as in the standard library, but several times quicker to define a class with.

The standard ones compile Python source for every class, and `dataclasses` imports `inspect`. A trace has over 200 such
classes, which would take a third of its imports. Here a named tuple compiles nothing of its own, and a dataclass
compiles a method when that is needed. The type checker sees the standard library's, and the functions of
`dataclasses` accept these classes. An option that markpatch does not use is a TypeError.
"""

import collections
import functools
import types
from typing import TYPE_CHECKING

__all__ = ["KW_ONLY", "NamedTuple", "dataclass", "field", "replace"]

if TYPE_CHECKING:
    from dataclasses import KW_ONLY, dataclass, field, replace
    from typing import NamedTuple
else:
    _MOST_TUPLE_FIELDS = 48
    # Its attributes read an item of any tuple, as fast as C can.
    _ITEMS = collections.namedtuple("_ITEMS", [f"item{index}" for index in range(_MOST_TUPLE_FIELDS)])
    _ITEM_GETTERS = [getattr(_ITEMS, name) for name in _ITEMS._fields]
    _CONSTRUCTOR_GLOBALS = {"new": tuple.__new__}

    class _TupleMethods(tuple):
        """The methods that every named tuple has."""

        __slots__ = ()

        @classmethod
        def _make(cls, iterable):
            made = tuple.__new__(cls, iterable)
            if len(made) != len(cls._fields):
                raise TypeError(f"Expected {len(cls._fields)} arguments, got {len(made)}")
            return made

        def _replace(self, /, **changes):
            made = tuple.__new__(type(self), map(changes.pop, self._fields, self))
            if changes:
                raise ValueError(f"Got unexpected field names: {list(changes)!r}")
            return made

        __replace__ = _replace

        def _asdict(self):
            return dict(zip(self._fields, self, strict=True))

        def __repr__(self):
            return _text(type(self).__name__, self._asdict())

        def __getnewargs__(self):
            return tuple(self)

    @functools.cache
    def _constructor_code(count):
        """Return the code of `__new__` for any tuple of so many fields. Only the names of its arguments differ."""
        items = "".join(f"item{index}, " for index in range(count))
        return eval(f"lambda _cls, {items}: new(_cls, ({items}))").__code__

    class _NamedTupleMaker(type):
        """Turns the body of a class that derives from NamedTuple into a tuple's class."""

        def __new__(cls, name, bases, namespace):
            # From Python 3.14 on, only a class that has been made can tell its annotations.
            names = tuple(namespace.get("__annotations__") or type(name, (), namespace).__annotations__)
            defaults = {name: namespace[name] for name in names if name in namespace}
            if tuple(defaults) != names[len(names) - len(defaults) :]:
                raise TypeError(f"{name}: a field without a default follows one that has a default")
            if len(names) > _MOST_TUPLE_FIELDS:
                raise TypeError(f"{name}: it has more than {_MOST_TUPLE_FIELDS} fields")
            code = _constructor_code(len(names)).replace(co_varnames=("_cls", *names), co_qualname=f"{name}.__new__")
            new = types.FunctionType(code, _CONSTRUCTOR_GLOBALS, "__new__", tuple(defaults.values()))
            namespace.update(zip(names, _ITEM_GETTERS, strict=False))
            namespace.update(__new__=new, __slots__=(), __match_args__=names, _fields=names, _field_defaults=defaults)
            others = [base for base in bases if base is not NamedTuple]  # This can only be Generic.
            return type(name, (*others, _TupleMethods), namespace)

    NamedTuple = type.__new__(_NamedTupleMaker, "NamedTuple", (), {})

    def _text(name, values):
        return f"{name}({', '.join(f'{key}={value!r}' for key, value in values.items())})"

    KW_ONLY, _MISSING = object(), object()
    _FEW_INSTANCES = 30  # Making so many without a compiled `__init__` takes about as long as compiling it.

    class _Field(NamedTuple):
        """A field of a dataclass."""

        default: object = _MISSING
        default_factory: object = None
        kw_only: bool = False
        type: object = None

    def field(*, default_factory):
        """Declare a field whose default is made anew for each instance."""
        return _Field(default_factory=default_factory)

    def replace(instance, /, **changes):
        """Return a copy of an instance of a dataclass, with other values in some fields."""
        for name in instance._declared_fields:
            if name not in changes:
                changes[name] = getattr(instance, name)
        return type(instance)(**changes)

    def dataclass(cls=None, /, *, init=True, eq=True, frozen=False, slots=False, unsafe_hash=False):
        """Give a class the methods that follow from its annotated fields, where it does not define them itself."""
        if cls is None:
            return functools.partial(dataclass, init=init, eq=eq, frozen=frozen, slots=slots, unsafe_hash=unsafe_hash)
        fields = _fields_of(cls)
        if slots:
            cls = _with_slots(cls, fields)
        added = {"__repr__": _repr, "__replace__": replace, "_declared_fields": fields}
        added["__match_args__"] = tuple(name for name, each in fields.items() if not each.kw_only)
        makers = {
            "__dataclass_fields__": lambda: _standard_twin(cls, eq, frozen).__dataclass_fields__,
            "__dataclass_params__": lambda: _standard_twin(cls, eq, frozen).__dataclass_params__,
        }
        if init:
            added["__init__"] = _InitMadeOnUse(cls, "__init__", functools.partial(_make_init, cls, frozen))
        if eq:
            makers["__eq__"] = functools.partial(_make_eq, cls)
            added["__hash__"] = None
        if unsafe_hash or (eq and frozen):
            makers["__hash__"] = functools.partial(_make_hash, cls)
        if frozen:
            added |= {"__setattr__": _set_frozen, "__delattr__": _delete_frozen, "__setstate__": _restore_frozen}
        added |= {name: _MadeOnUse(cls, name, make) for name, make in makers.items()}
        for name, value in added.items():
            if vars(cls).get(name) is None:
                setattr(cls, name, value)
        return cls

    def _fields_of(cls):
        """Return the fields that a class inherits and declares, by name."""
        fields, kw_only = {}, False
        for base in reversed(cls.__mro__[1:]):
            fields |= vars(base).get("_declared_fields", {})
        for name, annotation in cls.__annotations__.items():
            default = getattr(cls, name, _MISSING)
            if annotation is KW_ONLY or annotation == "KW_ONLY":
                kw_only = True
            elif isinstance(default, _Field):
                fields[name] = _Field(_MISSING, default.default_factory, kw_only, annotation)
                delattr(cls, name)
            else:
                is_inherited_slot = isinstance(default, types.MemberDescriptorType)
                fields[name] = _Field(_MISSING if is_inherited_slot else default, None, kw_only, annotation)
        return fields

    def _with_slots(cls, fields):
        """Return a copy of a class that keeps its fields in slots, which cannot be added to the class itself."""
        dropped = {*fields, "__dict__", "__weakref__"}
        namespace = {name: value for name, value in vars(cls).items() if name not in dropped}
        inherited = {name for base in cls.__mro__[1:] for name in vars(base).get("__slots__", ())}
        namespace["__slots__"] = tuple(name for name in fields if name not in inherited)
        return type(cls)(cls.__name__, cls.__bases__, namespace | {"__qualname__": cls.__qualname__})

    class _MadeOnUse:
        """An attribute of a class that is made when it is first looked up, and then takes this object's place."""

        def __init__(self, owner, name, make):
            self._owner, self._name, self._make = owner, name, make

        def __get__(self, instance, owner=None):
            made = self._make()
            setattr(self._owner, self._name, made)
            return made.__get__(instance, owner) if isinstance(made, types.FunctionType) else made

    class _InitMadeOnUse(_MadeOnUse):
        """An `__init__` that is compiled only once its class has had enough instances to repay that."""

        _count = 0

        def __get__(self, instance, owner=None):
            self._count += 1
            if instance is None or self._count > _FEW_INSTANCES:
                return super().__get__(instance, owner)
            return functools.partial(self._interpret, instance)

        def _interpret(self, instance, /, *arguments, **keywords):
            """Do what the compiled method would. That is left to report arguments that do not fit."""
            values = _field_values(self._owner, arguments, keywords)
            if values is None:
                return super().__get__(instance)(*arguments, **keywords)
            for name, value in values.items():
                object.__setattr__(instance, name, value)
            return None

    def _field_values(cls, arguments, keywords):
        """Return the value of each field for the arguments of a constructor, or None if they do not fit."""
        given = dict(zip(cls.__match_args__, arguments, strict=False), **keywords)
        if len(given) != len(arguments) + len(keywords):
            return None
        values = {}
        for name, each in cls._declared_fields.items():
            if name in given:
                values[name] = given.pop(name)
            elif each.default_factory:
                values[name] = each.default_factory()
            elif each.default is not _MISSING:
                values[name] = each.default
            else:
                return None
        return None if given else values

    def _compiled(cls, name, parameters, lines, constants):
        """Return a method from its source. `constants` are the globals that it uses."""
        exec("\n    ".join([f"def {name}({', '.join(parameters)}):", *lines]), constants)
        constants[name].__qualname__ = f"{cls.__qualname__}.{name}"
        return constants[name]

    def _make_init(cls, frozen):
        positional, by_keyword, lines = ["self"], [], []
        constants = {"_set": object.__setattr__, "_MISSING": _MISSING}
        for name, each in cls._declared_fields.items():
            parameter = value = name
            if each.default_factory:
                constants[f"_new_{name}"] = each.default_factory
                parameter, value = f"{name}=_MISSING", f"_new_{name}() if {name} is _MISSING else {name}"
            elif each.default is not _MISSING:
                constants[f"_default_{name}"] = each.default
                parameter = f"{name}=_default_{name}"
            (by_keyword if each.kw_only else positional).append(parameter)
            lines.append(f"_set(self, {name!r}, {value})" if frozen else f"self.{name} = {value}")
        parameters = [*positional, "*", *by_keyword] if by_keyword else positional
        return _compiled(cls, "__init__", parameters, lines or ["pass"], constants)

    def _values_source(cls, variable):
        """Return the source of a tuple of all the fields of a variable."""
        return f"({''.join(f'{variable}.{name}, ' for name in cls._declared_fields)})"

    def _make_eq(cls):
        lines = [
            "if other.__class__ is not self.__class__: return NotImplemented",
            f"return {_values_source(cls, 'self')} == {_values_source(cls, 'other')}",
        ]
        return _compiled(cls, "__eq__", ["self", "other"], lines, {})

    def _make_hash(cls):
        return _compiled(cls, "__hash__", ["self"], [f"return hash({_values_source(cls, 'self')})"], {})

    def _repr(self):
        return _text(type(self).__qualname__, {name: getattr(self, name) for name in self._declared_fields})

    def _set_frozen(self, name, value):
        _check_is_writable(self, name, "assign to")
        object.__setattr__(self, name, value)

    def _delete_frozen(self, name):
        _check_is_writable(self, name, "delete")
        object.__delattr__(self, name)

    def _check_is_writable(instance, name, action):
        """Only a plain subclass of a frozen dataclass may change attributes, and only those that are not fields."""
        if name in instance._declared_fields or "_declared_fields" in vars(type(instance)):
            from dataclasses import FrozenInstanceError

            raise FrozenInstanceError(f"cannot {action} field {name!r}")

    def _restore_frozen(self, state):
        """Fill a frozen instance for `copy` and `pickle`. The state is its dict, or a pair of that and its slots."""
        for values in state if isinstance(state, tuple) else [state]:
            for name, value in (values or {}).items():
                object.__setattr__(self, name, value)

    @functools.cache
    def _standard_twin(cls, eq, frozen):
        """Return a class with the same fields from `dataclasses` itself, whose functions ask for its descriptions."""
        import dataclasses

        fields = []
        for name, each in cls._declared_fields.items():
            default = dataclasses.MISSING if each.default is _MISSING else each.default
            factory = each.default_factory or dataclasses.MISSING
            fields.append(
                (name, each.type, dataclasses.field(default=default, default_factory=factory, kw_only=each.kw_only))
            )
        return dataclasses.make_dataclass(cls.__name__, fields, eq=eq, frozen=frozen)
