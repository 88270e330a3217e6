"""`Enum` and `IntEnum`, as in the standard library, but quicker to define, to look up and to hash.

The standard ones take 0.13 ms for each class, which is 2 ms of a command. The type checker sees the standard library's.
For a set of flags, use `enum.IntFlag`.
"""

from typing import TYPE_CHECKING

__all__ = ["Enum", "IntEnum", "auto"]

if TYPE_CHECKING:
    from enum import Enum, IntEnum, auto
else:
    _AUTO = object()

    def auto():
        """Stand for one more than the value of the member before, or else 1."""
        return _AUTO

    class _EnumMaker(type):
        """Turns each public constant in the body of a class into an instance of that class."""

        def __init__(cls, class_name, bases, namespace):
            cls._by_name, cls._by_value, previous = {}, {}, 0
            for name, given in namespace.items():
                if name.startswith("_") or hasattr(given, "__get__"):  # a method or a property
                    continue
                value = previous = previous + 1 if given is _AUTO else given
                if value not in cls._by_value:  # Otherwise the name is an alias.
                    member = int.__new__(cls, value) if issubclass(cls, int) else object.__new__(cls)
                    member.name, member.value = name, value
                    member.__init__(value)
                    cls._by_value[value] = member
                cls._by_name[name] = cls._by_value[value]
                setattr(cls, name, cls._by_value[value])

        def __call__(cls, value):
            if isinstance(value, cls):
                return value
            if value not in cls._by_value:
                raise ValueError(f"{value!r} is not a valid {cls.__qualname__}")
            return cls._by_value[value]

        def __getitem__(cls, name):
            return cls._by_name[name]

        def __iter__(cls):
            return iter(cls._by_value.values())

        def __reversed__(cls):
            return reversed(cls._by_value.values())

        def __len__(cls):
            return len(cls._by_value)

    class Enum(metaclass=_EnumMaker):
        """The base of a class whose instances are a fixed set of members, each with a `name` and a `value`."""

        def __init__(self, value):
            """A class may override this, to give its members more attributes."""

        def __repr__(self):
            return f"<{type(self).__name__}.{self.name}: {self.value!r}>"

        def __str__(self):
            return f"{type(self).__name__}.{self.name}"

        def __reduce_ex__(self, _protocol):
            return getattr, (type(self), self.name)

    class IntEnum(Enum, int):
        """The base of such a class whose members are also integers."""

        __str__ = int.__repr__
