"""Regular expressions that are compiled when they are first used. A command uses few of those that it imports."""

import re
from typing import Any, AnyStr, cast


def regex(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """Return what has the methods of `re.compile(pattern, flags)`, for a constant of a module."""
    return cast("re.Pattern[AnyStr]", _CompiledOnUse(pattern, flags))


class _CompiledOnUse:
    """Takes each attribute from the compiled pattern and keeps it, so that only the first use costs more."""

    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self._pattern, self._flags = pattern, flags

    def __getattr__(self, name: str) -> Any:
        value = getattr(re.compile(self._pattern, self._flags), name)
        setattr(self, name, value)
        return value
