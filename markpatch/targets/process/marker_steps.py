"""Makes the steps that set the struct markpatch_marker of probes that are patched into a process."""

from collections.abc import Callable, Mapping, Sequence

from markpatch.classes import dataclass
from markpatch.layouts.abi import MARKPATCH_MARKER_STRUCTS, MARKPATCH_WISH_OFF, MARKPATCH_WISH_ON
from markpatch.patching.probes.marker_structs import marker_size
from markpatch.patching.steps import SetBytes
from markpatch.targets.process.patch_sets import Listeners


@dataclass(slots=True)
class MarkerSetting:
    """What the marker of one probe is to say."""

    name: str
    address: int
    listeners: Listeners
    hook: int | None  # None leaves the hook as it is


@dataclass(slots=True)
class _FieldValue:
    """The bytes that one field of a marker is to have."""

    name: str
    start: int
    end: int
    data: bytes


@dataclass(slots=True)
class _Number:
    """The text of a little-endian number. It is worked out only if it is shown."""

    data: bytes

    def __str__(self) -> str:
        return hex(int.from_bytes(self.data, "little"))


class MarkerSteps:
    """Makes the steps for the markers of one module."""

    def __init__(self, read: Callable[[int, int], bytes], pointer_size: int) -> None:
        self._read, self._layout, self._size = read, MARKPATCH_MARKER_STRUCTS[pointer_size], marker_size(pointer_size)
        self._known: dict[tuple[Listeners, int | None], list[_FieldValue]] = {}

    def for_each_field(self, settings: Sequence[MarkerSetting]) -> list[SetBytes]:
        """Return a step for each field that changes. The others are left alone, since hits write to some of them."""
        steps = []
        for setting in settings:
            marker = self._read(setting.address, self._size)
            for field in self._values(setting):
                if (old := marker[field.start : field.end]) != field.data:
                    subject, address = f"{setting.name}: {field.name}", setting.address + field.start
                    steps.append(SetBytes(subject, address, old, field.data, _Number(old), _Number(field.data)))
        return steps

    def for_new_markers(self, name: str, groups: Mapping[tuple[Listeners, int | None], list[int]]) -> list[SetBytes]:
        """Return one step for some markers that are side by side, and that no hit has reached yet.

        `groups` has their addresses, by their listeners and their hook. `name` is that of one of them.
        """
        if not groups:
            return []
        start, last = min(map(min, groups.values())), max(map(max, groups.values()))
        old = self._read(start, last + self._size - start)
        new = bytearray(old)
        for (listeners, hook), addresses in groups.items():
            # The distance to a function differs for each marker.
            for alike in [addresses] if listeners.function is None else [[address] for address in addresses]:
                for field in self._values(MarkerSetting(name, alike[0], listeners, hook)):
                    data, to_start, to_end = field.data, field.start - start, field.end - start
                    for address in alike:
                        new[address + to_start : address + to_end] = data
        count = sum(map(len, groups.values()))
        subject = f"{name}: marker" if count == 1 else f"the markers of {count} probes"
        return [SetBytes(subject, start, old, bytes(new), "off", "on")]

    def _values(self, setting: MarkerSetting) -> list[_FieldValue]:
        """Return the fields that a setting decides, in the order in which they are to be written."""
        listeners = setting.listeners
        if known := self._known.get((listeners, setting.hook)):
            return known
        numbers = {
            "call": 0 if listeners.function is None else listeners.function - setting.address,
            "wish": MARKPATCH_WISH_ON if listeners.is_enabled else MARKPATCH_WISH_OFF,
            "traces": listeners.traces,
        }
        if setting.hook is not None:
            numbers["hook"] = setting.hook
        values = []
        for name, number in numbers.items():
            field = getattr(self._layout, name)
            data = (number % (1 << 8 * field.size)).to_bytes(field.size, "little")
            values.append(_FieldValue(name, field.offset, field.offset + field.size, data))
        if listeners.function is None:  # or else they hold a distance from this marker
            self._known[listeners, setting.hook] = values
        return values
