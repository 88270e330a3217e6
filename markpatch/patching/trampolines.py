"""Applies a plan: writes a trampoline for each patch site, and returns the steps that make the program use them."""

import bisect
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.arch.encoder import Encoder
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.elf.file import TRAMPOLINE_PREFIX
from markpatch.elf.symbols import FunctionSymbol
from markpatch.model import IsaName
from markpatch.patching.claims import PatchSite
from markpatch.patching.code_buffer import CodeBuffer
from markpatch.patching.insertions import CodeContext, Payload, Timing
from markpatch.patching.planner import Plan
from markpatch.patching.relocations import call_as_jump, moved_code
from markpatch.patching.steps import AddedCode, Disassembly, Step, set_code
from markpatch.patching.target import CodeSpace
from markpatch.progress import tracked

CodeSpaceFinder = Callable[[int], CodeSpace]  # gives space for the trampoline of the patch site at an address

_REDIRECTED = "branch to moved code"


@dataclass(slots=True)
class Diversion:
    """A change to the program's own code that leads to a trampoline."""

    subject: str
    isa: IsaName
    address: int
    code: bytes
    moves_in: dict[int, int]  # old to new program counters, for a thread inside the old bytes as this is written
    moves_out: dict[int, int]  # old to new program counters, for a thread inside the new bytes as this is undone


@dataclass(slots=True)
class _Trampoline:
    """A trampoline that is in its code space."""

    subject: str
    isa: IsaName
    start: int
    size: int


class AppliedPlan:
    """A plan whose trampolines have been added to a target's code space. `apply_plan` makes one."""

    def __init__(self, plan: Plan, writer: "_TrampolineWriter", diversions: list[Diversion]) -> None:
        self._plan, self._writer = plan, writer
        self.diversions = diversions  # in an order that is safe in running code
        self.resumes = writer.resumes  # where the trampoline goes on after each payload's code

    @property
    def steps(self) -> list[Step]:
        """The steps for a file: the payloads that fit in place, the diversions, and the added code to show."""
        elf = self._plan.code_map.elf
        steps: list[Step] = []
        for insertion, code in self._plan.in_place.items():
            address = insertion.point.address
            isa = insertion.point.isa or elf.isa_at(address)
            steps.append(set_code(elf, insertion.subject, isa, address, code.data, code.relocations))
        steps += [set_code(elf, each.subject, each.isa, each.address, each.code) for each in self.diversions]
        return steps + self._writer.added_code()


def apply_plan(plan: Plan, find_space: CodeSpaceFinder, bodies: Mapping[Payload, int] | None = None) -> AppliedPlan:
    """Add a plan's trampolines to a target's code space, and return the changes for the target to commit.

    `bodies` has the address of each payload's part outside the trampolines, such as a probe's stub, which the caller
    has added already. No space is asked for if every payload fits in place. Raises CannotEncodeError.
    """
    writer = _TrampolineWriter(plan, find_space, bodies or {})
    sites = writer.sites()
    for site in tracked(sites, "writing trampolines"):
        writer.add(site, writer.subject_of(site))
    return AppliedPlan(plan, writer, writer.diversions(sites))


class _TrampolineWriter:
    """Writes the trampolines of one plan, and remembers where everything in them is."""

    def __init__(self, plan: Plan, find_space: CodeSpaceFinder, bodies: Mapping[Payload, int]) -> None:
        self._program, self._elf, self._claims = plan.code_map.program, plan.code_map.elf, plan.claims
        self._find_space, self._bodies = find_space, bodies
        # The payloads with each timing, by the address of their instruction:
        payloads: dict[Timing, dict[int, list[Payload]]] = {timing: defaultdict(list) for timing in Timing}
        self._before, self._just_before = payloads[Timing.BEFORE], payloads[Timing.JUST_BEFORE]
        self._instead, self._if_taken = payloads[Timing.INSTEAD], payloads[Timing.IF_TAKEN]
        self._after = payloads[Timing.AFTER]
        self._subjects: dict[int, str] = {}  # that of the first payload at each instruction that has any
        for insertion, anchor in plan.anchors.items():
            payloads[anchor.timing][anchor.address].append(insertion.payload)
            self._subjects.setdefault(anchor.address, insertion.subject)
        self._redirected_to = {jump.target for jump in plan.claims.redirected}
        self._written: dict[int, _Trampoline] = {}  # by the start of the site
        self._relays: dict[int, _Trampoline] = {}  # where each leads, by its address
        self._function: FunctionSymbol | None = None  # that of the latest site, which the next is likely to share
        # Three places in a trampoline, each by the address of the displaced instruction:
        self._ways_in: dict[int, int] = {}  # before all of its payloads
        self._bypasses: dict[int, int] = {}  # after the payloads that come BEFORE it
        self._copies: dict[int, int] = {}  # the copy of the instruction itself
        self.resumes: dict[Payload, int] = {}

    def sites(self) -> list[PatchSite]:
        """Return the plan's sites, as they are to be written."""
        return list(map(self._without_replaced, self._claims.sites)) if self._instead else self._claims.sites

    def _without_replaced(self, site: PatchSite) -> PatchSite:
        """Blank out a site's replaced instructions. Whatever one did, its replacement may go on to the next."""
        instructions = (
            Instruction(old.isa, old.address, old.code, "", "") if old.address in self._instead else old
            for old in site.instructions
        )
        return site._replace(instructions=tuple(instructions))

    def subject_of(self, site: PatchSite) -> str:
        """Name a site for the user, after the first payload that it runs."""
        for instruction in site.instructions:
            if instruction.address in self._subjects:
                return self._subjects[instruction.address]
        return _REDIRECTED

    def add(self, site: PatchSite, subject: str) -> None:
        """Add the trampolines of a site and of its donor to the code space."""
        if site.donor:
            self.add(site.donor, f"{subject} (donor)")
        start, isa = site.start, site.isa
        space, encoder = self._find_space(start), ENCODERS[isa]
        buffer = CodeBuffer(encoder, space, space.next_address(4), start)
        if site.instructions[-1].transfer is Transfer.CALL:
            self._write_call_site(buffer, site)
        else:
            self._write_site(buffer, site)
        space.add_code(buffer.code, 4)
        space.add_frame(buffer.frame(space.load_bias(self._elf)))
        space.add_symbol(self._symbol_name(start), buffer.start | encoder.isa.mode_bit, len(buffer.code))
        self._written[start] = _Trampoline(subject, isa, buffer.start, len(buffer.code))
        if site.relay is not None:
            self._relays[site.relay] = self._written[start]
            relay = CodeBuffer(encoder, space, site.relay, start)
            relay.append_jump(buffer.start, start)
            space.add_relay(relay.frame(space.load_bias(self._elf)), relay.code)

    def _symbol_name(self, address: int) -> str:
        """Return the name for the trampoline of the site at an address."""
        function = self._function
        if function is None or not function.start < address < function.end:
            function = self._function = self._elf.symbols.function_at(address)
        return f"{TRAMPOLINE_PREFIX}{function.name if function else hex(address)}"

    def _write_site(self, buffer: CodeBuffer, site: PatchSite) -> None:
        """Write the displaced instructions with their payloads, and then the jump back if control can get there."""
        is_reached = True
        for instruction in site.instructions:
            self._write_instruction(buffer, instruction, 0)
            is_reached = (is_reached or instruction.address in self._redirected_to) and instruction.falls_through
        if is_reached:
            end = site.end
            buffer.append_jump(end, end)

    def _write_call_site(self, buffer: CodeBuffer, site: PatchSite) -> None:
        """Write a site that ends in a call, which must leave the return address that it always did.

        So the site becomes a call of the trampoline, and the trampoline ends in a jump to the callee.
        """
        encoder, isa, call = ENCODERS[site.isa], ISAS[site.isa], site.instructions[-1]
        payloads = [payload for instruction in site.instructions for payload in self._payloads_at(instruction.address)]
        needs_stack = len(site.instructions) > 1 or any(payload.reads_stack for payload in payloads)
        hiding = encoder.hide_return_address() if needs_stack else b""
        return_address_size = isa.pointer_size if isa.pushes_return_address else 0
        pushed = 0 if hiding else return_address_size
        buffer.append(hiding, site.start, return_address_size)
        flag_test = buffer.end if self._is_call_entered(site) else None
        if flag_test is not None:
            buffer.append(encoder.jump_on_call_flag(flag_test, flag_test), site.start, pushed)
        for instruction in site.instructions[:-1]:
            self._write_instruction(buffer, instruction, pushed)
        self._write_payloads_before(buffer, call.address, pushed)
        if hiding or any(payload.may_call for payload in payloads):
            buffer.append(encoder.restore_return_address(call, buffer.end), call.address, pushed)
        buffer.append(buffer.space.take(call_as_jump(self._elf, call, buffer.end)), call.address, return_address_size)
        if flag_test is not None:
            # A jump to the call comes here, sets the flag, and enters the trampoline through the site's own call.
            buffer.rewrite(flag_test, encoder.jump_on_call_flag(flag_test, self._ways_in[call.address]))
            self._ways_in[call.address] = buffer.end
            buffer.append(encoder.flag_for_call, call.address, 0)
            buffer.append_jump(site.end - encoder.jump_size, call.address)

    def _payloads_at(self, address: int) -> list[Payload]:
        """Return the payloads at an instruction, whatever their timing."""
        tables = self._before, self._just_before, self._instead, self._if_taken, self._after
        return [payload for table in tables for payload in table.get(address, ())]

    def _write_instruction(self, buffer: CodeBuffer, instruction: Instruction, pushed: int) -> None:
        """Write the copy of a displaced instruction that is no call, with all of its payloads."""
        address = instruction.address
        self._write_payloads_before(buffer, address, pushed)
        if address in self._instead:
            buffer.append(self._payload_code(buffer, self._instead[address], buffer.end), address, pushed)
        elif address in self._if_taken:
            buffer.append(self._jump_through_payloads(buffer, instruction), address, pushed)
        elif not (instruction.traits and Trait.PADDING in instruction.traits):
            code = buffer.space.take(moved_code(self._elf, instruction, buffer.end))
            if len(code) == len(instruction.code):  # Code that takes more instructions is longer too.
                buffer.append_one(code, address, pushed)
            else:
                buffer.append(code, address, pushed)
        if address in self._after:
            buffer.append(self._payload_code(buffer, self._after[address], buffer.end), instruction.end, pushed)

    def _write_payloads_before(self, buffer: CodeBuffer, address: int, pushed: int) -> None:
        """Write the payloads that come before an instruction, and note the addresses before, between and after them."""
        self._ways_in[address] = buffer.end
        if address in self._before:
            buffer.append(self._payload_code(buffer, self._before[address], buffer.end), address, pushed)
        self._bypasses[address] = buffer.end
        if address in self._just_before:
            buffer.append(self._payload_code(buffer, self._just_before[address], buffer.end), address, pushed)
        self._copies[address] = buffer.end

    def _payload_code(self, buffer: CodeBuffer, payloads: list[Payload], at: int) -> bytes:
        """Return the code of some payloads, as it is to be placed at `at`."""
        code = b""
        for payload in payloads:
            context = CodeContext(buffer.encoder.isa.name, at + len(code), self._bodies.get(payload))
            code += buffer.space.take(payload.code(context))
            self.resumes[payload] = at + len(code)
        return code

    def _jump_through_payloads(self, buffer: CodeBuffer, jump: Instruction) -> bytes:
        """Return the copy of a conditional jump that runs its IF_TAKEN payloads on the way to its target."""
        assert isinstance(jump.target, int)
        encoder, at = ENCODERS[jump.isa], buffer.end
        taken = at + len(encoder.relocate(dataclasses.replace(jump, target=at), at)) + encoder.jump_size
        if_taken = self._payload_code(buffer, self._if_taken[jump.address], taken)
        if_taken += encoder.jump(taken + len(if_taken), jump.target)
        if_not_taken = encoder.jump(taken - encoder.jump_size, taken + len(if_taken))
        return encoder.relocate(dataclasses.replace(jump, target=taken), at) + if_not_taken + if_taken

    def _is_call_entered(self, site: PatchSite) -> bool:
        """Return whether a site ends in a call that jumps lead to, past the nop before it."""
        last = site.instructions[-1]
        return last.transfer is Transfer.CALL and last.address != site.start and last.address in self._redirected_to

    def diversions(self, sites: list[PatchSite]) -> list[Diversion]:
        """Return the changes that lead to the trampolines, once all of those have been added."""
        # A relay is written with the site in whose unused bytes it lies, and else by itself.
        hosts = {host.start: host for site in sites for host in (site, site.donor) if host} if self._relays else {}
        starts, hosted = sorted(hosts), defaultdict[int, list[int]](list)
        for relay in sorted(self._relays):
            host = hosts[starts[bisect.bisect(starts, relay) - 1]]
            if host.start <= relay < host.end:
                hosted[host.start].append(relay)
        in_sites = {relay for relays in hosted.values() for relay in relays}
        diversions = []
        for site in sites:
            for part in (site.donor, site) if site.donor else (site,):
                if part.relay is not None and part.relay not in in_sites:
                    diversions.append(self._relay_in_padding(part.relay))
                diversions.append(self._diversion_at(part, hosted.get(part.start, ())))
        return diversions + self._redirect_jumps()

    def _diversion_at(self, site: PatchSite, relays: Sequence[int]) -> Diversion:
        """Return the new code of a site. `relays` are those that other sites have in it."""
        start, end = site.start, site.end
        trampoline, moves_out = self._written[start], {}
        encoder = ENCODERS[trampoline.isa]
        if site.instructions[-1].transfer is Transfer.CALL:
            nop, call = encoder.isa.nop, end - encoder.jump_size
            flag = (encoder.flag_for_nop or b"") if self._is_call_entered(site) else b""
            moves_out = dict.fromkeys(range(start + 1, call + 1), start)
            code = (
                nop * ((call - start - len(flag)) // len(nop)) + flag + encoder.call(call, trampoline.start, site.isa)
            )
        elif site.relay is not None:
            code = encoder.short_jump(start, site.relay)
        else:
            code = encoder.jump(start, trampoline.start)
        for relay in relays:
            moves_out[relay] = self._relays[relay].start
            code = _filled(encoder, code, relay - start) + encoder.jump(relay, moves_out[relay])
        moves_in = {instruction.address: self._ways_in[instruction.address] for instruction in site.instructions[1:]}
        return Diversion(
            trampoline.subject, trampoline.isa, start, _filled(encoder, code, end - start), moves_in, moves_out
        )

    def _relay_in_padding(self, relay: int) -> Diversion:
        """Return the change that puts a relay in padding."""
        trampoline = self._relays[relay]
        encoder, size = ENCODERS[trampoline.isa], self._padding_end(trampoline.isa, relay) - relay
        code = _filled(encoder, encoder.jump(relay, trampoline.start), size)
        return Diversion(f"{trampoline.subject} (padding)", trampoline.isa, relay, code, {}, {relay: trampoline.start})

    def _padding_end(self, isa: IsaName, relay: int) -> int:
        """Return the end of the padding instruction that a relay ends in, unless another relay follows at once."""
        encoder = ENCODERS[isa]
        relay_end = relay + encoder.jump_size
        if relay_end in self._claims.overwritten:
            return relay_end
        # The relay can start inside an instruction, behind another relay. So decode from where the padding begins.
        runs = self._program.dead_padding(isa, relay - 2 * encoder.decoder.nearby, relay_end)
        end = next(begin for begin, stop in runs if begin <= relay < stop)
        while end < relay_end and (instruction := self._program.instruction(isa, end)):
            end = instruction.end
        return end

    def _redirect_jumps(self) -> list[Diversion]:
        """Point the redirected jumps at the trampolines. Returns the change of each that is not in a trampoline."""
        diversions = []
        for jump in self._claims.redirected:
            assert isinstance(jump.target, int)
            # A jump to the start of a site would work as it is. It is redirected only so that it skips the payloads.
            places = self._bypasses if jump.target in self._written else self._ways_in
            encoder, target = ENCODERS[jump.isa], places[jump.target]
            if (copy := self._copies.get(jump.address)) is not None:
                code = encoder.relocate(dataclasses.replace(jump, target=target), copy)
                self._find_space(jump.address).rewrite_code(copy, code)
            else:
                diversions.append(
                    Diversion(_REDIRECTED, jump.isa, jump.address, encoder.retarget(jump, target), {}, {})
                )
        return diversions

    def added_code(self) -> list[Step]:
        """Return a step that shows each finished trampoline."""
        steps: list[Step] = []
        for origin, trampoline in self._written.items():
            start = trampoline.start
            code = self._find_space(origin).code_at(start, trampoline.size)
            text = Disassembly(trampoline.isa, code, start)
            steps.append(AddedCode(f"{trampoline.subject} (added code)", start, code, text, origin))
        return steps


def _filled(encoder: Encoder, code: bytes, size: int) -> bytes:
    """Return some code, followed by filler up to a size."""
    return code + encoder.filler * ((size - len(code)) // len(encoder.filler))
