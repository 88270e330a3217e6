"""Applies a plan: writes a trampoline for each patch site, and returns the steps that make the program use them."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from markpatch.arch import ISAS
from markpatch.arch.cfi import UnwindRuleWriter
from markpatch.arch.code import ENCODERS, lift
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import Instruction, Trait, Transfer, bytes_pushed
from markpatch.elf.file import TRAMPOLINE_PREFIX
from markpatch.model import IsaName
from markpatch.patching.claims import PatchSite
from markpatch.patching.insertions import CodeContext, Insertion, Payload, Timing
from markpatch.patching.planner import Plan
from markpatch.patching.relocations import call_as_jump, moved_code
from markpatch.patching.steps import AddedCode, SetBytes, Step, code_text, set_code
from markpatch.patching.target import CodeSpace

CodeSpaceFinder = Callable[[int], CodeSpace]  # gives space for the trampoline of the patch site at an address

_REDIRECTED = "branch to moved code"


class AppliedPlan(NamedTuple):
    """The steps of a plan, in an order that is safe in running code, and what a caller needs to know of them."""

    steps: list[Step]
    resumes: dict[Payload, int]  # where the trampoline goes on after each payload's code
    moves_in: dict[int, int]  # old to new program counters, for a thread inside a patch site as that is written
    moves_out: dict[int, int]  # old to new program counters, for a thread inside the new bytes as they are undone


def apply_plan(plan: Plan, find_space: CodeSpaceFinder, bodies: Mapping[Payload, int] | None = None) -> AppliedPlan:
    """Add a plan's trampolines to a target's code space, and return the steps for the target to commit.

    `bodies` has the address of each payload's part outside the trampolines, such as a probe's stub, which the caller
    has added already. No space is asked for if every payload fits in place. Raises CannotEncodeError.
    """
    steps: list[Step] = []
    for insertion, code in plan.in_place.items():
        address, isa = insertion.point.address, insertion.point.isa or plan.code_map.elf.isa_at(insertion.point.address)
        steps.append(set_code(plan.code_map.elf, insertion.subject, isa, address, code.data, code.relocations))
    trampolines = _Trampolines(plan, find_space, bodies or {})
    sites = [trampolines.without_replaced(site) for site in plan.claims.sites]
    for site in sites:
        trampolines.add(site, trampolines.subject_of(site))
    for site in sites:
        steps += trampolines.jumps_from(site)
    steps += trampolines.redirect_jumps()
    steps += trampolines.added_code()
    return AppliedPlan(steps, trampolines.resumes, trampolines.moves_in(), trampolines.moves_out)


class _Trampoline(NamedTuple):
    """A trampoline that is in its code space."""

    subject: str
    isa: IsaName
    start: int
    size: int


class _CodeBuffer:
    """The code and the unwind rules of a trampoline that is being written."""

    def __init__(self, isa: IsaName, space: CodeSpace, load_bias: int | None) -> None:
        self.isa, self.space, self.start = isa, space, space.next_address(4)
        self.code = b""
        self.unwind_rules = UnwindRuleWriter(ISAS[isa], self.start, load_bias)

    @property
    def end(self) -> int:
        """The address of the next instruction."""
        return self.start + len(self.code)

    def append(self, code: bytes, original: int, pushed: int) -> None:
        """Add instructions that stand for the one at `original`, with `pushed` more bytes on the stack than there."""
        offset = 0
        while offset < len(code):
            decoded = lift(self.isa, code[offset : offset + LOOKAHEAD], self.end + offset)
            if not decoded:
                raise CannotEncodeError(f"the code for {original:#x} does not decode as it was meant")
            for instruction in decoded:
                self.unwind_rules.row(instruction.address, original, pushed)
                if instruction.transfer is Transfer.CALL:
                    self.unwind_rules.inside_call(instruction.address, instruction.end, original)
                pushed += bytes_pushed(instruction)
                offset += len(instruction.code)
        self.code += code

    def rewrite(self, address: int, code: bytes) -> None:
        """Overwrite an instruction with one of the same size."""
        offset = address - self.start
        self.code = self.code[:offset] + code + self.code[offset + len(code) :]


class _Trampolines:
    """Writes the trampolines of one plan, and remembers where everything in them is."""

    def __init__(self, plan: Plan, find_space: CodeSpaceFinder, bodies: Mapping[Payload, int]) -> None:
        self._program, self._elf, self._claims = plan.code_map.program, plan.code_map.elf, plan.claims
        self._find_space, self._bodies = find_space, bodies
        self._insertions: dict[int, list[tuple[Timing, Insertion]]] = defaultdict(list)  # by instruction
        for insertion, anchor in plan.anchors.items():
            self._insertions[anchor.address].append((anchor.timing, insertion))
        self._redirected_to = {jump.target for jump in plan.claims.redirected}
        self._written: dict[int, _Trampoline] = {}  # by the start of the site
        self._relays: dict[int, bytes] = {}  # the code of each, by its address
        self._displaced_bytes: set[int] = set()
        # Three places in a trampoline, each by the address of the displaced instruction:
        self._ways_in: dict[int, int] = {}  # before all of its payloads
        self._bypasses: dict[int, int] = {}  # after the payloads that come BEFORE it
        self._copies: dict[int, int] = {}  # the copy of the instruction itself
        self.resumes: dict[Payload, int] = {}
        self.moves_out: dict[int, int] = {}

    def _payloads(self, address: int, timing: Timing | None = None) -> list[Payload]:
        """Return the payloads at an instruction: those with one timing, or all of them."""
        found = self._insertions.get(address, ())
        return [insertion.payload for own, insertion in found if timing in (None, own)]

    def moves_in(self) -> dict[int, int]:
        """Return where each displaced instruction but a site's first is entered in its trampoline."""
        return {address: way_in for address, way_in in self._ways_in.items() if address not in self._written}

    def without_replaced(self, site: PatchSite) -> PatchSite:
        """Blank out a site's replaced instructions. Whatever one did, its replacement may go on to the next."""
        instructions = (
            Instruction(old.isa, old.address, old.code, "", "") if self._payloads(old.address, Timing.INSTEAD) else old
            for old in site.instructions
        )
        return site._replace(instructions=tuple(instructions))

    def subject_of(self, site: PatchSite) -> str:
        """Name a site for the user, after the first payload that it runs."""
        for instruction in site.instructions:
            if insertions := self._insertions.get(instruction.address):
                return insertions[0][1].subject
        return _REDIRECTED

    def add(self, site: PatchSite, subject: str) -> None:
        """Add the trampolines of a site and of its donor to the code space."""
        if site.donor:
            self.add(site.donor, f"{subject} (donor)")
        space = self._find_space(site.start)
        buffer = _CodeBuffer(site.isa, space, space.load_bias(self._elf))
        self._write_site(buffer, site)
        space.add_code(buffer.code, 4)
        space.add_frame(buffer.unwind_rules.up_to(buffer.end))
        function = self._elf.symbols.function_at(site.start)
        name = f"{TRAMPOLINE_PREFIX}{function.name if function else hex(site.start)}"
        space.add_symbol(name, buffer.start | ISAS[site.isa].mode_bit, len(buffer.code))
        self._displaced_bytes.update(range(site.start, site.end))
        self._written[site.start] = _Trampoline(subject, site.isa, buffer.start, len(buffer.code))
        if site.relay is not None:
            code = self._relays[site.relay] = ENCODERS[site.isa].jump(site.relay, buffer.start)
            self.moves_out[site.relay] = buffer.start
            rules = UnwindRuleWriter(ISAS[site.isa], site.relay, space.load_bias(self._elf))
            rules.row(site.relay, site.start, 0)
            space.add_relay(rules.up_to(site.relay + len(code)), code)

    def _write_site(self, buffer: _CodeBuffer, site: PatchSite) -> None:
        """Write the displaced instructions with their payloads, and then the jump back."""
        if site.instructions[-1].transfer is Transfer.CALL:
            self._write_call_site(buffer, site)
            return
        for instruction in site.instructions:
            self._write_instruction(buffer, instruction, pushed=0)
        if self._is_left_at_its_end(site):
            buffer.append(ENCODERS[site.isa].jump(buffer.end, site.end), site.end, 0)

    def _write_call_site(self, buffer: _CodeBuffer, site: PatchSite) -> None:
        """Write a site that ends in a call, which must leave the return address that it always did.

        So the site becomes a call of the trampoline, and the trampoline ends in a jump to the callee.
        """
        encoder, isa, call = ENCODERS[site.isa], ISAS[site.isa], site.instructions[-1]
        payloads = [payload for instruction in site.instructions for payload in self._payloads(instruction.address)]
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
            buffer.append(encoder.jump(buffer.end, site.end - encoder.jump_size), call.address, 0)

    def _write_instruction(self, buffer: _CodeBuffer, instruction: Instruction, pushed: int) -> None:
        """Write the copy of a displaced instruction that is no call, with all of its payloads."""
        address = instruction.address
        self._write_payloads_before(buffer, address, pushed)
        if self._payloads(address, Timing.INSTEAD):
            buffer.append(self._payload_code(buffer, address, Timing.INSTEAD, buffer.end), address, pushed)
        elif self._payloads(address, Timing.IF_TAKEN):
            buffer.append(self._jump_through_payloads(buffer, instruction), address, pushed)
        elif not instruction.traits & Trait.PADDING:
            buffer.append(buffer.space.take(moved_code(self._elf, instruction, buffer.end)), address, pushed)
        buffer.append(self._payload_code(buffer, address, Timing.AFTER, buffer.end), instruction.end, pushed)

    def _write_payloads_before(self, buffer: _CodeBuffer, address: int, pushed: int) -> None:
        """Write the payloads that come before an instruction, and note the addresses before, between and after them."""
        self._ways_in[address] = buffer.end
        buffer.append(self._payload_code(buffer, address, Timing.BEFORE, buffer.end), address, pushed)
        self._bypasses[address] = buffer.end
        buffer.append(self._payload_code(buffer, address, Timing.JUST_BEFORE, buffer.end), address, pushed)
        self._copies[address] = buffer.end

    def _payload_code(self, buffer: _CodeBuffer, address: int, timing: Timing, at: int) -> bytes:
        """Return the code of the payloads with one timing at an instruction, as it is to be placed at `at`."""
        code = b""
        for payload in self._payloads(address, timing):
            context = CodeContext(buffer.isa, at + len(code), self._bodies.get(payload))
            code += buffer.space.take(payload.code(context))
            self.resumes[payload] = at + len(code)
        return code

    def _jump_through_payloads(self, buffer: _CodeBuffer, jump: Instruction) -> bytes:
        """Return the copy of a conditional jump that runs its IF_TAKEN payloads on the way to its target."""
        assert isinstance(jump.target, int)
        encoder, at = ENCODERS[jump.isa], buffer.end
        taken = at + len(encoder.relocate(dataclasses.replace(jump, target=at), at)) + encoder.jump_size
        if_taken = self._payload_code(buffer, jump.address, Timing.IF_TAKEN, taken)
        if_taken += encoder.jump(taken + len(if_taken), jump.target)
        if_not_taken = encoder.jump(taken - encoder.jump_size, taken + len(if_taken))
        return encoder.relocate(dataclasses.replace(jump, target=taken), at) + if_not_taken + if_taken

    def _is_call_entered(self, site: PatchSite) -> bool:
        """Return whether a site ends in a call that jumps lead to, past the nop before it."""
        last = site.instructions[-1]
        return last.transfer is Transfer.CALL and last.address != site.start and last.address in self._redirected_to

    def _is_left_at_its_end(self, site: PatchSite) -> bool:
        """Return whether control can run past a site's last instruction."""
        is_reached = True
        for instruction in site.instructions:
            is_reached = (is_reached or instruction.address in self._redirected_to) and instruction.falls_through
        return is_reached

    def jumps_from(self, site: PatchSite) -> Iterator[SetBytes]:
        """Yield the steps that lead from a site to its trampoline. The donor and the relay come first."""
        if site.donor:
            yield from self.jumps_from(site.donor)
        subject = self._written[site.start].subject
        code = self._jump_or_call(site)
        while relay := self._next_relay_in(site, site.start + len(code)):
            code += relay
        if site.relay is not None and site.relay not in self._displaced_bytes:
            end = self._padding_end(site.isa, site.relay)
            yield self._filled(f"{subject} (padding)", site.isa, site.relay, self._relays[site.relay], end)
        yield self._filled(subject, site.isa, site.start, code, site.end)

    def _jump_or_call(self, site: PatchSite) -> bytes:
        """Return the code with which a patched site starts."""
        encoder, trampoline = ENCODERS[site.isa], self._written[site.start].start
        if site.instructions[-1].transfer is Transfer.CALL:
            nop, call = ISAS[site.isa].nop, site.end - encoder.jump_size
            flag = (encoder.flag_for_nop or b"") if self._is_call_entered(site) else b""
            self.moves_out |= dict.fromkeys(range(site.start + 1, call + 1), site.start)
            return nop * ((call - site.start - len(flag)) // len(nop)) + flag + encoder.call(call, trampoline, site.isa)
        if site.relay is not None:
            return encoder.short_jump(site.start, site.relay)
        return encoder.jump(site.start, trampoline)

    def _next_relay_in(self, site: PatchSite, at: int) -> bytes:
        """Return the next relay that another site has in this one from `at` on, after any filler. It may be empty."""
        relay = next((address for address in range(at, site.end) if address in self._relays), None)
        filler = ENCODERS[site.isa].filler
        return b"" if relay is None else filler * ((relay - at) // len(filler)) + self._relays[relay]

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

    def _filled(self, subject: str, isa: IsaName, address: int, code: bytes, end: int) -> SetBytes:
        """Return the step that writes some code, followed by filler up to `end`."""
        filler = ENCODERS[isa].filler
        return set_code(self._elf, subject, isa, address, code + filler * ((end - address - len(code)) // len(filler)))

    def redirect_jumps(self) -> Iterator[SetBytes]:
        """Point the redirected jumps at the trampolines. Yields a step for each that is not in a trampoline itself."""
        for jump in self._claims.redirected:
            assert isinstance(jump.target, int)
            # A jump to the start of a site would work as it is. It is redirected only so that it skips the payloads.
            places = self._bypasses if jump.target in self._written else self._ways_in
            encoder, target = ENCODERS[jump.isa], places[jump.target]
            if (copy := self._copies.get(jump.address)) is not None:
                code = encoder.relocate(dataclasses.replace(jump, target=target), copy)
                self._find_space(jump.address).rewrite_code(copy, code)
            else:
                yield set_code(self._elf, _REDIRECTED, jump.isa, jump.address, encoder.retarget(jump, target))

    def added_code(self) -> Iterator[AddedCode]:
        """Yield a step that shows each finished trampoline."""
        for origin, (subject, isa, start, size) in self._written.items():
            code = self._find_space(origin).code_at(start, size)
            yield AddedCode(f"{subject} (added code)", start, code, code_text(isa, code, start), origin)
