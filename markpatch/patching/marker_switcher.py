"""Makes the steps that switch markers, in an order that is safe in a running program too."""

from collections.abc import Iterator
from typing import Literal

from markpatch.arch.code import confirm_site
from markpatch.elf.image import Image
from markpatch.errors import RefusedError
from markpatch.markers import records
from markpatch.markers.pointer_text import describe_pointer
from markpatch.markers.saved_slots import first_pointer
from markpatch.model import Branch, Import, Marker, Pointer, Site, Slots
from markpatch.patching.semaphores import Semaphores
from markpatch.patching.steps import SetBytes, SetPointer, SetSite, Step

Wanted = Literal["off", "call", "inline"]


_MEANINGS = {
    "wish": {records.WISH_AS_SITES: "as the sites are", records.WISH_OFF: "off", records.WISH_ON: "on"},
    "run_inline": {0: "no", 1: "yes"},
}


class MarkerSwitcher:
    """Switches the markers of one image. They have their sites already, so no code has to be added."""

    def __init__(self, image: Image, *, running: bool = False) -> None:
        self._image = image
        self._running = running
        self._semaphores = Semaphores(image.read, running)

    def plan(self, marker: Marker, wanted: Wanted, probe: Pointer | None = None) -> list[Step]:
        """Return the steps that bring a marker into a state, in which it calls `probe` if that is given.

        The probe is put in place before the sites lead to it, and taken away after they have stopped.
        """
        if wanted == "off" and all(site.switch is None and site.state == "off" for site in marker.sites):
            return []
        if self._running:
            self._check_relocated(marker)
        self.check(marker, wanted)
        if probe is not None and not marker.call_slots:
            raise self._refuse(marker, f"it has no __mark_{marker.name}_call to hold a probe")
        requests = [step for control in marker.controls for step in self._record_request(marker, control, wanted)]
        probes = list(self._probes(marker, wanted, probe))
        state: Wanted = "call" if wanted == "off" and self.runtime_wants(marker) else wanted
        sites = self.sites(marker, state)
        return requests + sites + probes if wanted == "off" else probes + requests + sites

    def plan_flag(self, flag: Marker, wanted: Wanted) -> list[Step]:
        """Return the steps that switch a flag off, or for "call" on. No thread may run between any two of them."""
        self.check(flag, wanted)
        steps = self.sites(flag, wanted)
        if not self._running:
            return steps
        # A runtime reads the wish, to switch the flag alike in the libraries that are opened later.
        wish, meanings = records.WISH_OFF if wanted == "off" else records.WISH_ON, _MEANINGS["wish"]
        field = records.flag_field("wish", self._image.pointer_size)
        for struct in flag.flag_structs:
            address = struct + field.start
            if (old := self._image.read(address, 1))[0] != wish:
                before = meanings.get(old[0], str(old[0]))
                steps.append(SetBytes(f"{flag.name}: wish", address, old, bytes([wish]), before, meanings[wish]))
        return steps

    def sites(self, marker: Marker, state: Wanted) -> list[Step]:
        """Return the steps for a marker's sites and semaphores alone."""
        distinct = {site.switch: site for site in marker.sites if site.switch}  # labels can share slots
        steps = [step for site in distinct.values() for step in self._site(marker, site, state)]
        for semaphore in marker.semaphores:
            steps += self._semaphores.switch(marker.name, semaphore, state != "off")
        return steps

    def check(self, marker: Marker, wanted: Wanted) -> None:
        """Raise RefusedError unless all of a marker's sites can be brought into a state."""
        for site in marker.sites:
            self._check(marker, site, wanted)

    def _refuse(self, marker: Marker, why: str) -> RefusedError:
        return RefusedError(f"{self._image.path}: cannot switch '{marker.name}': {why}")

    def _check_relocated(self, marker: Marker) -> None:
        """Refuse a module whose pointers the dynamic linker has not yet filled in."""
        for control in marker.controls:
            idle = self._image.pointer(control + records.marker_field("idle", self._image.pointer_size))
            if marker.layout != "usdt" and not (idle and isinstance(idle, int)):
                raise RefusedError(f"{self._image.path}: is still being loaded; try again")

    def _check(self, marker: Marker, site: Site, wanted: Wanted) -> None:
        """Raise RefusedError unless one site can be brought into a state."""
        switch, where = site.switch, f"the site at {site.address:#x}"
        if site.damage:
            raise self._refuse(marker, f"{where} is damaged: {site.damage}")
        if wanted == "off":
            if isinstance(switch, Slots) and switch.off_value is None:
                raise self._refuse(marker, "it was built switched on, so the address it should jump to is unknown")
        elif switch is None and not site.usdt:
            raise self._refuse(
                marker,
                f"{where} is a label with no slots; if the compiler removed them, "
                "declare them `void *volatile` and `used`",
            )
        elif wanted == "inline" and not site.has_inline:
            raise self._refuse(marker, f"{where} has no inline probe; only MARK_INLINE sites do")
        elif isinstance(switch, Branch) and switch.on is None:
            raise self._refuse(marker, f"the call path of {where} is out of branch range; build with MARK_SLOTS")
        elif isinstance(switch, Slots) and wanted == "call" and switch.jump_call is None:
            raise self._refuse(marker, f"no __mark_{marker.name}_jump_call belongs for certain to {where}")

    def runtime_wants(self, marker: Marker) -> bool:
        """Return whether a runtime has probes attached to a marker, or a trace records it."""
        hook = records.marker_field("hook", self._image.pointer_size)
        return any(any(self._image.read(control + hook, self._image.pointer_size)) for control in marker.controls)

    def _record_request(self, marker: Marker, control: int, wanted: Wanted) -> Iterator[Step]:
        """Set the marker's `wish` field, from which a runtime learns what the user has asked for."""
        # In a file, a runtime can tell the state from the sites' instructions. One that is running has to be told.
        implied = marker.layout != "slot" and not self._running
        wish = records.WISH_OFF if wanted == "off" else records.WISH_ON
        current = self._image.read(control + records.marker_field("wish", self._image.pointer_size), 1)[0]
        if self._running and current == records.WISH_AS_SITES and marker.state == wanted:
            return  # the field defers to the sites, and they are as wanted already
        yield from self._field(marker, control, "wish", records.WISH_AS_SITES if implied else wish)

    def _probes(self, marker: Marker, wanted: Wanted, probe: Pointer | None) -> Iterator[Step]:
        """Point a marker's calls at a probe, or back at what they called at first."""
        subject = f"{marker.name}: probe"
        for control in marker.controls:
            if marker.layout == "usdt":
                yield from self._relative_probe(marker, control, probe)
                continue
            idle = self._image.pointer(control + records.marker_field("idle", self._image.pointer_size))
            yield SetPointer(subject, control, idle if probe is None else probe)
            yield from self._field(marker, control, "run_inline", wanted == "inline")
        if marker.controls:
            return
        for slot in marker.call_slots:
            value = first_pointer(self._image, slot) if wanted == "off" else probe
            if value is not None:
                yield SetPointer(subject, slot, value, remember=True, like=slot if wanted == "off" else None)

    def _relative_probe(self, marker: Marker, control: int, probe: Pointer | None) -> Iterator[Step]:
        """Set the probe of a patched USDT probe's marker, which holds a distance in place of a pointer."""
        if isinstance(probe, Import):
            raise self._refuse(marker, "a USDT probe can call only a function of its own file")
        old = self._image.read(control, self._image.pointer_size)
        new = (0 if probe is None else probe - control).to_bytes(self._image.pointer_size, "little", signed=True)
        if old != new:
            before, after = (self._describe_relative(control, data) for data in (old, new))
            yield SetBytes(f"{marker.name}: probe", control, old, new, before, after)

    def _describe_relative(self, control: int, data: bytes) -> str:
        distance = int.from_bytes(data, "little", signed=True)
        return describe_pointer(self._image, control + distance) if distance else "built-in"

    def _field(self, marker: Marker, control: int, name: str, value: int) -> Iterator[Step]:
        """Set a field of one byte in a struct markpatch_marker."""
        address = control + records.marker_field(name, self._image.pointer_size)
        old, meanings = self._image.read(address, 1), _MEANINGS[name]
        if old[0] != value:
            before = meanings.get(old[0], str(old[0]))
            yield SetBytes(f"{marker.name}: {name}", address, old, bytes([value]), before, meanings[value])

    def _site(self, marker: Marker, site: Site, wanted: Wanted) -> Iterator[Step]:
        """Switch one site, through its instruction or through its jump slot."""
        switch = site.switch
        if isinstance(switch, Branch):
            if (site.state == "off") != (wanted == "off"):
                yield self._instruction(marker, site, switch, wanted != "off")
        elif isinstance(switch, Slots):
            source = {"off": None, "call": switch.jump_call, "inline": switch.jump_inline}[wanted]
            value = switch.off_value if source is None else self._image.pointer(source)
            assert value is not None  # `_check` has refused the marker otherwise
            like = switch.jump_over if source is None else source
            yield SetPointer(f"{marker.name}: jump slot", switch.jump_over, value, not marker.is_in_table, like)

    def _instruction(self, marker: Marker, site: Site, branch: Branch, on: bool) -> SetSite:
        """Return the step that turns a site's instruction into its other form, once both decode as they should."""
        assert branch.on is not None  # it is on now, or else `_check` has refused a site with no such form
        forms = [(branch.off, branch.off_target), (branch.on, branch.on_target)]
        (old, old_target), (new, new_target) = forms if on else reversed(forms)
        before = confirm_site(site.isa, old, branch.address, old_target)
        after = confirm_site(site.isa, new, branch.address, new_target)
        if before is None or after is None:
            raise self._refuse(marker, f"the instruction for {site.address:#x} does not decode as it was meant")
        return SetSite(f"{marker.name}: site", branch.address, old, new, str(before), str(after), target=new_target)
