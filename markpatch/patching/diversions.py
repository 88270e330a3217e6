"""Makes the changes to a program's own code that lead to a plan's trampolines: jumps, calls, relays and marks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from markpatch.arch.code import ENCODERS
from markpatch.arch.encoder import Encoder
from markpatch.classes import dataclass, replace
from markpatch.model import IsaName
from markpatch.patching.claims import PatchSite
from markpatch.patching.code_buffer import Row
from markpatch.patching.padding import dead_padding
from markpatch.patching.planner import Plan
from markpatch.patching.steps import Write
from markpatch.patching.write_order import PAGE

_USUAL_PADDING = 16  # bytes


@dataclass(slots=True)
class Diversion(Write):
    """A change to the program's own code that leads to a trampoline."""

    isa: IsaName


@dataclass(slots=True)
class Trampoline:
    """A trampoline that is in its code space."""

    subject: str
    isa: IsaName
    start: int
    size: int
    entry: int  # where its site leads: its start, a test for a stack mark, or where its first payload jumps to
    rows: Sequence[Row] = ()  # one for each of its instructions


class SiteDiverter:
    """Makes the new code of a plan's sites, once all of their trampolines have been added."""

    def __init__(self, plan: Plan, trampolines: Mapping[int, Trampoline], ways_in: Mapping[int, int]) -> None:
        """`trampolines` are by the start of their site. `ways_in` says where each displaced instruction is entered."""
        self._program, self._claims = plan.code_map.program, plan.claims
        self._trampolines, self._ways_in = trampolines, ways_in
        self._relays = {site.relay: trampolines[site.start] for site in plan.claims.sites if site.relay is not None}
        self._fallen_into = {site.falls_into for site in plan.claims.sites}

    def diversions(self, sites: Sequence[PatchSite]) -> list[Diversion]:
        """Return the changes in the order of the sites. A relay is written with the site that it lies in, if any."""
        hosted, in_padding = defaultdict[int, list[int]](list), set()
        for relay in sorted(self._relays):
            if host := self._claims.site_over(relay):
                hosted[host.start].append(relay)
            else:
                in_padding.add(relay)
        diversions = []
        for site in sites:
            if site.relay is not None and site.relay in in_padding:
                diversions.append(self._relay_in_padding(site.relay))
            if site.falls_into is None:
                diversions.append(self._diversion_at(site, hosted.get(site.start, ())))
            else:
                diversions.append(self._mark_at(site.start, site.falls_into))
        return diversions

    def _diversion_at(self, site: PatchSite, relays: Sequence[int]) -> Diversion:
        """Return the new code of a site. `relays` are those that other sites have in it."""
        start, end = site.start, site.end
        trampoline, moves_out = self._trampolines[start], {}
        encoder = ENCODERS[trampoline.isa]
        if site.calls_trampoline:
            nop, call = encoder.isa.nop, end - encoder.jump_size
            flag = (encoder.flag_for_nop or b"") if self._claims.has_jumps_to_call(site) else b""
            moves_out = dict.fromkeys(range(start + 1, call + 1), start)
            code = nop * ((call - start - len(flag)) // len(nop)) + flag
            code += encoder.call(call, trampoline.entry, site.isa)
        elif site.relay is not None:
            code = encoder.short_jump(start, site.relay)
        else:
            code = encoder.jump(start, trampoline.entry)
        if start in self._fallen_into:
            moves_out[start] = trampoline.entry
        for relay in relays:
            moves_out[relay] = self._relays[relay].entry
            code = _filled(encoder, code, relay - start) + encoder.jump(relay, moves_out[relay])
        moves_in = {instruction.address: self._ways_in[instruction.address] for instruction in site.instructions[1:]}
        return self._change(trampoline, start, _filled(encoder, code, end - start), moves_in, moves_out)

    def _change(
        self, trampoline: Trampoline, address: int, new: bytes, moves_in: dict[int, int], moves_out: dict[int, int]
    ) -> Diversion:
        old = self._program.elf.read(address, len(new))
        return Diversion(trampoline.subject, address, old, new, moves_in, moves_out, trampoline.isa)

    def _mark_at(self, start: int, next_site: int) -> Diversion:
        """Return the new code of a site that runs on into the next. Any landing pad between the two stays as it is."""
        trampoline = self._trampolines[start]
        mark = ENCODERS[trampoline.isa].stack_mark
        assert mark is not None
        after = start + len(mark)
        moves_out = {start: trampoline.entry, after: self._trampolines[next_site].entry}
        code = mark + self._program.elf.read(after, next_site - after)
        return self._change(trampoline, start, code, {}, moves_out)

    def _relay_in_padding(self, relay: int) -> Diversion:
        """Return the change that puts a relay in padding."""
        trampoline = self._relays[relay]
        encoder, size = ENCODERS[trampoline.isa], self._padding_end(trampoline.isa, relay) - relay
        code = _filled(encoder, encoder.jump(relay, trampoline.entry), size)
        change = self._change(trampoline, relay, code, {}, {relay: trampoline.entry})
        return replace(change, subject=f"{trampoline.subject} (padding)")

    def _padding_end(self, isa: IsaName, relay: int) -> int:
        """Return the end of the padding instruction that a relay ends in, or the start of the next relay in that."""
        encoder = ENCODERS[isa]
        relay_end = relay + encoder.jump_size
        if relay_end in self._claims.overwritten:
            return relay_end
        # The relay can start inside an instruction, behind another relay. So decode from where the padding begins.
        reaches = _USUAL_PADDING, 2 * encoder.decoder.nearby
        runs = (run for reach in reaches for run in dead_padding(self._program, isa, relay - reach, relay_end))
        end = next(begin for begin, stop in runs if begin <= relay < stop)
        while end < relay_end and (instruction := self._program.instruction(isa, end)):
            end = instruction.end
        return next((at for at in range(relay_end, end) if at in self._claims.overwritten), end)


def _filled(encoder: Encoder, code: bytes, size: int) -> bytes:
    """Return some code, followed by filler up to a size."""
    return code + encoder.filler * ((size - len(code)) // len(encoder.filler))


def cut_at_pages(diversions: list[Diversion]) -> list[Diversion]:
    """Cut each change to running code that alters bytes of two pages, so that no write can be left half made.

    The planner has seen to it that the first part has all of a site's jump. The second does not run until a later
    write leads there.
    """
    parts = []
    for whole in diversions:
        old, new, cut = whole.old, whole.new, -whole.address % PAGE
        if not 0 < cut < len(new) or old[:cut] == new[:cut] or old[cut:] == new[cut:]:
            parts.append(whole)
        else:
            # The first part is written first and undone last, so the moves go with that.
            parts.append(replace(whole, old=old[:cut], new=new[:cut]))
            parts.append(Diversion(whole.subject, whole.address + cut, old[cut:], new[cut:], {}, {}, whole.isa))
    return parts
