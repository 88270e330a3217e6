"""Hooks a compiled-in marker to the tracing agent, and unhooks it, without disturbing whoever else has it on.

The marker's `traces` byte has a bit for each trace. That is set first and cleared last, so whatever a killed markpatch
has left half done is found.
"""

from markpatch.classes import replace
from markpatch.markers import records
from markpatch.model import Marker
from markpatch.patching.marker_switcher import MarkerSwitcher
from markpatch.patching.steps import SetBytes, Step
from markpatch.patching.target import Patch
from markpatch.targets.process.modules import Module

_BYTES = ("wish", "traces", "attached")  # The marker's other fields are pointers.


class MarkerHooks:
    """Plans the hooking and unhooking of one module's markers. A `control` is the address of a marker's struct."""

    def __init__(self, module: Module) -> None:
        self._module, self._sites = module, MarkerSwitcher(module, running=True)

    def is_added(self, marker: Marker, slot: int) -> bool:
        """Return whether `add` has been carried out. The marker may have been read from the file, not from memory."""
        return all(self._get(control, "traces") >> slot & 1 for control in marker.controls)

    def add(self, marker: Marker, slot: int, hook: int) -> Patch:
        """Plan switching a marker on for the trace in a slot, or raise RefusedError. `hook` is markpatch_marker_hit."""
        self._sites.check(marker, "call")
        steps: list[Step] = []
        for control in marker.controls:
            steps += self._set(marker, control, "traces", self._get(control, "traces") | 1 << slot)
            if self._get(control, "wish") == records.WISH_AS_SITES:  # Keep the state that the sites have now.
                steps += self._set(
                    marker, control, "wish", records.WISH_OFF if marker.state == "off" else records.WISH_ON
                )
            steps += self._set(marker, control, "hook", hook)
        off = tuple(site for site in marker.sites if site.state == "off")
        steps += self._sites.sites(replace(marker, sites=off), "call")
        return Patch(self._module, steps, planned_from=marker, moves={})

    def remove(self, marker: Marker, slots: int) -> Patch:
        """Plan taking the traces with a bit in `slots` off a marker, and switching it off if nobody else wants it."""
        traced = {control: self._get(control, "traces") for control in marker.controls}
        steps: list[Step] = []
        if any(traced.values()) and not any(traces & ~slots for traces in traced.values()):
            if not any(map(self._is_wanted_by_others, marker.controls)):
                whole = tuple(site for site in marker.sites if not site.damage)
                steps += self._sites.sites(replace(marker, sites=whole), "off")
            for control in marker.controls:
                steps += self._set(marker, control, "hook", self._runtimes_hook(control))
        for control, traces in traced.items():
            steps += self._set(marker, control, "traces", traces & ~slots)
        return Patch(self._module, steps, planned_from=marker if steps else None, moves={})

    def _is_wanted_by_others(self, control: int) -> bool:
        """Return whether `enable`, or a probe that the program has attached, keeps the marker on."""
        is_enabled = self._get(control, "wish") == records.WISH_ON
        return (
            is_enabled
            or self._get(control, "call") != self._get(control, "idle")
            or bool(self._get(control, "attached"))
        )

    def _runtimes_hook(self, control: int) -> int:
        """Return the hook that the marker has without a trace: the runtime's if a probe is attached, or else 0."""
        if not self._get(control, "attached"):
            return 0
        module = self._module
        return int.from_bytes(module.read(self._get(control, "hook_data") - module.bias, module.pointer_size), "little")

    def _read(self, control: int, name: str) -> bytes:
        pointer_size = self._module.pointer_size
        return self._module.read(
            control + records.marker_field(name, pointer_size), 1 if name in _BYTES else pointer_size
        )

    def _get(self, control: int, name: str) -> int:
        return int.from_bytes(self._read(control, name), "little")

    def _set(self, marker: Marker, control: int, name: str, value: int) -> list[Step]:
        """Return the step that writes a field of a marker's struct, or no step if the field has that value."""
        old, address = self._read(control, name), control + records.marker_field(name, self._module.pointer_size)
        new = value.to_bytes(len(old), "little")
        return [] if old == new else [SetBytes(f"{marker.name}: {name}", address, old, new, old.hex(), new.hex())]
