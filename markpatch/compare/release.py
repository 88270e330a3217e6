"""Reads one side of a comparison from a manifest. A binary is listed first, so it compares like its manifest."""

import functools
import json
from typing import Any, TypeVar

from markpatch.classes import dataclass, field
from markpatch.errors import BadFileError
from markpatch.model import size_text
from markpatch.names import bare_name, base_symbol, function_name

_T = TypeVar("_T")
_FLAG = "flag"  # a flag's layout, and its type in a comparison
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "true or false"}


@dataclass(frozen=True, slots=True)
class SiteSummary:
    """The properties of a site that a comparison looks at. None means unknown."""

    function: str | None
    inlined_from: tuple[str, ...] | None
    file: str | None
    line: int | None
    type: str | None  # the quoted format, a USDT probe's argument sizes in parentheses, or "flag"

    @property
    def written_in(self) -> str | None:
        """The function whose source has the marker, before any inlining."""
        return self.inlined_from[0] if self.inlined_from else self.function


@dataclass
class Release:
    """The markers of all the files of a release, by name, and the functions that those files define."""

    markers: dict[str, list[SiteSummary]] = field(default_factory=dict)
    symbols: dict[str, bool] | None = field(default_factory=dict)  # whether each function is local; None if unknown

    @functools.cached_property
    def functions(self) -> dict[str, bool] | None:
        """Whether a compiler may drop each function once it has inlined every call, by bare name."""
        if self.symbols is None:
            return None
        return {
            bare_name(function_name(symbol) or symbol): is_local or symbol.startswith("_Z")
            for symbol, is_local in self.symbols.items()
        }


def read_release(path: str, document: object, schema: int) -> Release:
    """Read a parsed manifest. Keys that are not needed are not checked, since later releases may add some."""
    top = _JsonObject(path, "", document)
    if (found := top.required("schema", int)) != schema:
        advice = "; upgrade markpatch" if found > schema else ""
        raise BadFileError(f"{path}: the manifest has schema {found}, and this markpatch reads schema {schema}{advice}")
    release = Release()
    for file in top.objects("files"):
        markers = file.objects("markers")
        for marker in markers:
            sites = release.markers.setdefault(marker.required("name", str), [])
            sites += [_read_site(marker, site) for site in marker.objects("sites")]
            if not marker.required("sites", list):
                sites.append(SiteSummary(None, None, None, None, _format(marker)))
        if (functions := file.child("functions")) and release.symbols is not None:
            release.symbols |= dict.fromkeys(functions.strings("local") or (), True)
            release.symbols |= dict.fromkeys(functions.strings("global") or (), False)
        elif markers:
            release.symbols = None
    return release


def _read_site(marker: "_JsonObject", site: "_JsonObject") -> SiteSummary:
    function = site.optional("function", str)
    if function and (function.startswith("_Z") or "(" not in function):  # another tool may have left it raw
        function = function_name(base_symbol(function))
    type_ = _FLAG if marker.optional("layout", str) == _FLAG else _format(site) or _format(marker) or _sizes(site)
    return SiteSummary(
        function, site.strings("inlined_from"), site.optional("file", str), site.optional("line", int), type_
    )


def _format(holder: "_JsonObject") -> str | None:
    text = holder.optional("format", str)
    return None if text is None else json.dumps(text, ensure_ascii=False)


def _sizes(site: "_JsonObject") -> str | None:
    """Return a USDT site's argument sizes as text, such as "(-4, 8)"."""
    if site.optional("arguments", list) is None:
        return None
    sizes = (
        size_text(each.optional("size", int), each.optional("signed", bool), each.optional("float", bool))
        for each in site.objects("arguments")
    )
    return f"({', '.join(sizes)})"


class _JsonObject:
    """A JSON object with checked access to its keys. An error says where in the manifest the wrong value is."""

    def __init__(self, path: str, where: str, value: object) -> None:
        self._path = path
        self._where = where
        self._keys: dict[str, Any] = self._checked(where.rstrip(".") or "the top level", value, dict)

    def _checked(self, where: str, value: object, kind: type[_T]) -> _T:
        if not isinstance(value, kind) or type(value) is not kind:  # to Python, true is an integer
            raise BadFileError(f"{self._path}: not a manifest from `list --json`: {where} must be {_KINDS[kind]}")
        return value

    def required(self, key: str, kind: type[_T]) -> _T:
        """Return the value of a key, which must exist and have this type."""
        return self._checked(self._where + key, self._keys.get(key), kind)

    def optional(self, key: str, kind: type[_T]) -> _T | None:
        """Return the value of a key, which must have this type, or None if it is absent or null."""
        return None if self._keys.get(key) is None else self.required(key, kind)

    def child(self, key: str) -> "_JsonObject | None":
        """Return the object under a key, or None if it is absent or null."""
        return None if self._keys.get(key) is None else _JsonObject(self._path, f"{self._where}{key}.", self._keys[key])

    def objects(self, key: str) -> list["_JsonObject"]:
        """Return the objects in the list under a key."""
        items = enumerate(self.required(key, list))
        return [_JsonObject(self._path, f"{self._where}{key}[{index}].", item) for index, item in items]

    def strings(self, key: str) -> tuple[str, ...] | None:
        """Return the strings in the list under a key, or None if it is absent or null."""
        if (items := self.optional(key, list)) is None:
            return None
        return tuple(self._checked(f"{self._where}{key}[{index}]", item, str) for index, item in enumerate(items))
