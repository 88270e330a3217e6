"""Applies a plan: writes a trampoline for each patch site, and returns the steps that make the program use them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from markpatch.analysis.calls import pc_thunk_register
from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Trait
from markpatch.classes import replace
from markpatch.elf.file import TRAMPOLINE_PREFIX
from markpatch.elf.objects import ObjectFile
from markpatch.elf.symbols import FunctionSymbol
from markpatch.patching.claims import PatchSite
from markpatch.patching.code_buffer import CodeBuffer, relay_rules
from markpatch.patching.diversions import Diversion, SiteDiverter, Trampoline, cut_at_pages
from markpatch.patching.insertions import CodeContext, Payload, Timing
from markpatch.patching.plain_trampolines import PlainTrampolines
from markpatch.patching.planner import Plan
from markpatch.patching.relocations import call_as_jump, moved_code
from markpatch.patching.stack_marks import PatchedCode, add_mark_test, add_rules_under_marks
from markpatch.patching.steps import AddedCode, Disassembly, Step, set_code
from markpatch.patching.target import CodeSpace
from markpatch.patching.write_order import sites_in_write_order
from markpatch.progress import tracked

CodeSpaceFinder = Callable[[int], CodeSpace]  # gives space for the trampoline of the patch site at an address

_REDIRECTED = "branch to moved code"


class AppliedPlan:
    """A plan whose trampolines have been added to a target's code space. `apply_plan` makes one."""

    def __init__(
        self, plan: Plan, writer: "_TrampolineWriter", plain: PlainTrampolines, diversions: list[Diversion]
    ) -> None:
        self._plan, self._writer, self._plain = plan, writer, plain
        self.diversions = diversions  # in an order that is safe in running code
        self.resumes = plain.resumes  # where the trampoline goes on after each payload's code
        self.resumes |= writer.resumes

    @property
    def trampolines(self) -> Mapping[int, Trampoline]:
        """The trampolines other than those of plain sites, by the start of their site."""
        return self._writer.written

    @property
    def user_code(self) -> list[range]:
        """Where the code of each payload is that lies in a trampoline, other than a mere jump away."""
        return self._writer.payload_code

    def copy_of(self, address: int) -> int:
        """Return where the copy of a displaced instruction starts, or its replacement."""
        return self._writer.copy_of(address)

    @property
    def steps(self) -> list[Step]:
        """The steps for a file: the payloads that fit in place, the diversions, and the added code to show.

        The code of plain sites is left to `plain_code`.
        """
        elf = self._plan.code_map.elf
        steps: list[Step] = []
        for insertion, code in self._plan.in_place.items():
            address = insertion.point.address
            isa = insertion.point.isa or elf.isa_at(address)
            steps.append(set_code(elf, insertion.subject, isa, address, code.data, code.relocations))
        steps += [
            set_code(elf, each.subject, each.isa, each.address, each.new, old=each.old) for each in self.diversions
        ]
        return steps + self._writer.added_code()

    @property
    def plain_code(self) -> Iterable[AddedCode]:
        """The steps that show the trampolines of the plain sites. They keep nothing else of the plan alive."""
        return self._plain.shown


def apply_plan(
    plan: Plan, find_space: CodeSpaceFinder, bodies: Mapping[Payload, int] | None = None, leaves_room: bool = False
) -> AppliedPlan:
    """Add a plan's trampolines to a target's code space, and return the changes for the target to commit.

    `bodies` has the address of each payload's part outside the trampolines, such as a probe's stub, which the caller
    has added already. No space is asked for if every payload fits in place. `leaves_room` is for trampolines that may
    be traced themselves. Raises CannotEncodeError.
    """
    writer = _TrampolineWriter(plan, find_space, bodies or {}, leaves_room)
    sites = writer.sites()
    for site in tracked(sites, "writing trampolines"):
        writer.add(site)
    writer.flush()
    writer.add_mark_tests()
    diversions = writer.redirect_jumps() + SiteDiverter(plan, writer.written, writer.ways_in).diversions(sites)
    writer.add_rules_among_own_code(diversions)
    if plan.is_running:
        diversions = cut_at_pages(diversions)
    plain = PlainTrampolines(plan, find_space, bodies or {})
    return AppliedPlan(plan, writer, plain, plain.diversions + diversions)


class _TrampolineWriter:
    """Writes the trampolines of a plan's sites other than the plain ones, and remembers where everything in them is."""

    def __init__(
        self, plan: Plan, find_space: CodeSpaceFinder, bodies: Mapping[Payload, int], leaves_room: bool
    ) -> None:
        self._leaves_room, self._program = leaves_room, plan.code_map.program
        self._elf, self._claims = plan.code_map.elf, plan.claims
        self._find_space, self._bodies, self._has_shadow_stack = find_space, bodies, plan.has_shadow_stack
        # The payloads with each timing, by the address of their instruction:
        payloads: dict[Timing, dict[int, list[Payload]]] = {timing: defaultdict(list) for timing in Timing}
        self._before, self._just_before = payloads[Timing.BEFORE], payloads[Timing.JUST_BEFORE]
        self._instead, self._if_taken = payloads[Timing.INSTEAD], payloads[Timing.IF_TAKEN]
        self._after = payloads[Timing.AFTER]
        self._subjects: dict[int, str] = {}  # that of the first payload at each instruction that has any
        for insertion, anchor in plan.anchors.items():
            payloads[anchor.timing][anchor.address].append(insertion.payload)
            self._subjects.setdefault(anchor.address, insertion.subject)
        self._redirected_to = {jump.target for jump in plan.claims.redirected.values()}
        self._donor_subjects = self._name_donors()
        self.written: dict[int, Trampoline] = {}  # by the start of the site
        self._buffers: dict[CodeSpace, CodeBuffer] = {}
        self._has_relocations = isinstance(self._elf, ObjectFile)
        self._mark_tests: dict[int, Trampoline] = {}  # by the start of the site that is fallen into
        self._function: FunctionSymbol | None = None  # that of the latest site, which the next is likely to share
        # Three places in a trampoline, each by the address of the displaced instruction. Where the last two have no
        # entry, they are the same as the first.
        self.ways_in: dict[int, int] = {}  # before all of its payloads
        self._bypasses: dict[int, int] = {}  # after the payloads that come BEFORE it
        self._copies: dict[int, int] = {}  # the copy of the instruction itself
        self.resumes: dict[Payload, int] = {}
        self.payload_code: list[range] = []
        self._stand_in = plan.code_map.stand_in

    def copy_of(self, address: int) -> int:
        """Return where the copy of a displaced instruction starts, or its replacement."""
        return self._copies.get(address, self.ways_in[address])

    def sites(self) -> list[PatchSite]:
        """Return the plan's sites, in the order and the form in which they are to be written."""
        sites = sites_in_write_order(self._claims)
        return list(map(self._without_replaced, sites)) if self._instead else sites

    def _without_replaced(self, site: PatchSite) -> PatchSite:
        """Blank out a site's replaced instructions. Whatever one did, its replacement may go on to the next."""
        instructions = (
            Instruction(old.isa, old.address, old.code, "", "") if old.address in self._instead else old
            for old in site.instructions
        )
        emulates_call = site.emulates_call and site.instructions[-1].address not in self._instead
        return PatchSite(tuple(instructions), site.relay, None, emulates_call, site.falls_into)

    def _name_donors(self) -> dict[int, str]:
        """Return a name for each site that holds the relay of a site with a payload, by its start."""
        names = {}
        for site in self._claims.sites:
            donor = None if site.relay is None else self._claims.site_over(site.relay)
            if donor and (subject := self._own_subject(site)):
                names[donor.start] = f"{subject} (donor)"
        return names

    def _own_subject(self, site: PatchSite) -> str | None:
        """Name a site for the user, after the first payload that it runs."""
        for instruction in site.instructions:
            if instruction.address in self._subjects:
                return self._subjects[instruction.address]
        return None

    def add(self, site: PatchSite) -> None:
        """Write the trampoline of a site."""
        start, isa = site.start, site.isa
        space = self._find_space(start)
        if (buffer := self._buffers.get(space)) is None:
            buffer = self._buffers[space] = CodeBuffer(space, isa, space.load_bias(self._elf))
        buffer.begin(isa, start)
        first = self._before.get(start)
        leaving = first[0] if first and first[0].leaves else None
        if site.emulates_call and (self._has_shadow_stack or (leaving and leaving.moves_call)):
            self._write_moved_call(buffer, site)
        elif site.emulates_call and leaving and self._calls_own_pc_thunk(site):
            self._write_inlined_thunk(buffer, site)
        elif site.emulates_call:
            self._write_emulated_call(buffer, site)
        elif site.calls_trampoline:
            self._write_call_site(buffer, site)
        else:
            self._write_site(buffer, site)
        if self._stand_in:
            buffer.see_through(self._stand_in)
        buffer.finish()
        subject = self._own_subject(site) or self._donor_subjects.get(start, _REDIRECTED)
        # A trace has no room in a mark, so that always leads through its trampoline.
        destination = leaving.destination if leaving and site.falls_into is None else None
        entry = buffer.start if destination is None else destination
        self.written[start] = Trampoline(subject, isa, buffer.start, buffer.end - buffer.start, entry, buffer.rows)
        if self._leaves_room:
            buffer.leave_room()

    def flush(self) -> None:
        """Give the code spaces all the trampolines, with their unwind rules and their symbols."""
        origins: dict[CodeSpace, list[int]] = defaultdict(list)
        for origin in sorted(self.written):
            origins[self._find_space(origin)].append(origin)
        for space, buffer in self._buffers.items():
            buffer.flush()
            trampolines = [self.written[origin] for origin in origins[space]]
            pointers = [trampoline.start | ISAS[trampoline.isa].mode_bit for trampoline in trampolines]
            sizes = [trampoline.size for trampoline in trampolines]
            space.add_symbols(list(map(self._symbol_name, origins[space])), pointers, sizes)

    def add_mark_tests(self) -> None:
        """Have each site that another falls into lead to a test for that one's mark, and then to its trampoline."""
        falls = {site.start: site.falls_into for site in self._claims.sites if site.falls_into is not None}
        for start, next_site in sorted(falls.items()):
            marking, unmarked, space = self.written[start], self.written[next_site], self._find_space(next_site)
            test = add_mark_test(space, unmarked.isa, unmarked.start, marking.entry)
            space.add_symbol(self._symbol_name(next_site), test.start, len(test))
            self._mark_tests[next_site] = Trampoline(marking.subject, marking.isa, test.start, len(test), test.start)
            unmarked.entry = test.start
            if unmarked.subject == _REDIRECTED:
                unmarked.subject = marking.subject

    def add_rules_among_own_code(self, diversions: list[Diversion]) -> None:
        """Add unwind rules for the instructions outside the trampolines at which the program's own rules are wrong."""
        patched = PatchedCode(self._elf, diversions if self._mark_tests else [])
        for site in self._claims.sites:
            if site.relay is not None:
                self._add_relay_rules(site, site.relay)
            if site.falls_into is not None:
                for address in sorted({site.end, site.falls_into}):  # the first is a landing pad, if they differ
                    span = range(address, address + 1)
                    add_rules_under_marks(self._find_space(address), site.isa, span, patched.first_bytes(address))

    def _add_relay_rules(self, site: PatchSite, relay: int) -> None:
        """Add the unwind rules of a site's relay, which stands for the site's first instruction."""
        space = self._find_space(site.start)
        origin = self._stand_in(site.start)[0] if self._stand_in else site.start
        frame = relay_rules(site.isa, relay, origin, space.load_bias(self._elf))
        if not self._elf.architecture.unwind_index:  # the other bytes keep the rules of any displaced instructions
            frame = frame._replace(end=relay + 1)
        space.add_relay(frame, ENCODERS[site.isa].jump(relay, self.written[site.start].entry))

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
        if not self._has_relocations and any(payload.leaves for payload in self._before.get(site.start, ())):
            self._keep_conditions_near(buffer, site)

    def _keep_conditions_near(self, buffer: CodeBuffer, site: PatchSite) -> None:
        """Have each conditional jump of a wrapped function's trampoline go back to it through a plain jump.

        AMD's processors predict a conditional jump badly if its target is many megabytes away.
        """
        function = self._program.function_containing(site.start)
        for jump in site.instructions:
            target = jump.target
            is_plain_copy = jump.address not in self._claims.redirected and jump.address not in self._if_taken
            if jump.condition is None or not isinstance(target, int) or not is_plain_copy:
                continue
            copy = self.copy_of(jump.address)
            near = buffer.encoder.relocate(replace(jump, target=buffer.end), copy)
            if function and target in function and buffer.encoder.is_long_jump(near):
                buffer.rewrite(copy, near)
                buffer.append_jump(target, jump.address)

    def _write_emulated_call(self, buffer: CodeBuffer, site: PatchSite) -> None:
        """Write a site that ends in a call, as code that sets up the call's own return address and jumps to the callee.

        A call of that return address follows. It never runs, but shows later analyses that control comes back there.
        """
        encoder, call = buffer.encoder, site.instructions[-1]
        for instruction in site.instructions[:-1]:
            self._write_instruction(buffer, instruction, 0)
        self._write_payloads_before(buffer, call.address, 0)
        buffer.append_return_address(call, 0)
        pushed = encoder.isa.pointer_size if encoder.isa.pushes_return_address else 0
        buffer.append(buffer.space.take(call_as_jump(self._elf, call, buffer.end)), call.address, pushed)
        buffer.append_call(call.end, call.address)

    def _calls_own_pc_thunk(self, site: PatchSite) -> bool:
        """Return whether a site ends in a call of a thunk, as its compiler left it, that reads the program counter."""
        call = site.instructions[-1]
        is_original = isinstance(call.target, int) and not self._program.is_added(call.target)
        return is_original and not self._has_relocations and pc_thunk_register(self._program, call) is not None

    def _write_inlined_thunk(self, buffer: CodeBuffer, site: PatchSite) -> None:
        """Write a site that ends in a call for the program counter, as code that gets the same value with no call.

        Emulating the call would make the processor mispredict its return, and those of all its callers.
        """
        encoder, call = buffer.encoder, site.instructions[-1]
        assert isinstance(call.target, int)
        load = self._program.instruction(site.isa, call.target)
        assert load is not None
        for instruction in site.instructions[:-1]:
            self._write_instruction(buffer, instruction, 0)
        self._write_payloads_before(buffer, call.address, 0)
        buffer.append_return_address(call, 0)
        buffer.append(load.code + encoder.hide_return_address(), call.address, encoder.isa.pointer_size)
        buffer.append_jump(call.end, call.end)

    def _write_moved_call(self, buffer: CodeBuffer, site: PatchSite) -> None:
        """Write a site that ends in a call as code that makes a real call, which returns to the trampoline."""
        call = site.instructions[-1]
        for instruction in site.instructions[:-1]:
            self._write_instruction(buffer, instruction, 0)
        self._write_payloads_before(buffer, call.address, 0)
        if isinstance(call.target, int):
            buffer.append_call(call.target, call.address)
        else:
            buffer.append(buffer.encoder.moved_indirect_call(call, buffer.end), call.address, 0)
        buffer.append_jump(call.end, call.end)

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
        flag_test = buffer.end if self._claims.has_jumps_to_call(site) else None
        if flag_test is not None:
            buffer.append(encoder.jump_on_call_flag(flag_test, flag_test), site.start, pushed)
        for instruction in site.instructions[:-1]:
            self._write_instruction(buffer, instruction, pushed)
        self._write_payloads_before(buffer, call.address, pushed)
        if hiding or any(payload.may_call for payload in payloads):
            buffer.append_return_address(call, pushed)
        buffer.append(buffer.space.take(call_as_jump(self._elf, call, buffer.end)), call.address, return_address_size)
        if flag_test is not None:
            # A jump to the call comes here, sets the flag, and enters the trampoline through the site's own call.
            buffer.rewrite(flag_test, encoder.jump_on_call_flag(flag_test, self.ways_in[call.address]))
            self.ways_in[call.address] = buffer.end
            buffer.append(encoder.flag_for_call, call.address, 0)
            buffer.append_jump(site.end - encoder.jump_size, call.address)

    def _payloads_at(self, address: int) -> list[Payload]:
        """Return the payloads at an instruction, whatever their timing."""
        tables = self._before, self._just_before, self._instead, self._if_taken, self._after
        return [payload for table in tables for payload in table.get(address, ())]

    def _write_instruction(self, buffer: CodeBuffer, instruction: Instruction, pushed: int) -> None:
        """Write the copy of a displaced instruction that is no call, with all of its payloads."""
        address = instruction.address
        if address not in self._subjects:  # It has no payload.
            self.ways_in[address] = buffer.end
            self._write_copy(buffer, instruction, pushed)
            return
        self._write_payloads_before(buffer, address, pushed)
        if address in self._instead:
            self._write_payloads(buffer, self._instead[address], address, pushed)
        elif address in self._if_taken:
            self._write_jump_through_payloads(buffer, instruction, pushed)
        else:
            self._write_copy(buffer, instruction, pushed)
        if address in self._after:
            self._write_payloads(buffer, self._after[address], instruction.end, pushed)

    def _write_copy(self, buffer: CodeBuffer, instruction: Instruction, pushed: int) -> None:
        """Write code that does what an instruction did in its place."""
        if instruction.traits & Trait.PADDING:
            return
        if instruction.moves_freely and not self._has_relocations:
            code = instruction.code
        else:
            code = buffer.space.take(moved_code(self._elf, instruction, buffer.end))
        if len(code) == len(instruction.code):  # Code that takes more instructions is longer too.
            buffer.append_one(code, instruction.address, pushed)
        else:
            buffer.append(code, instruction.address, pushed)

    def _write_payloads_before(self, buffer: CodeBuffer, address: int, pushed: int) -> None:
        """Write the payloads that come before an instruction, and note the addresses before, between and after them."""
        self.ways_in[address] = buffer.end
        if address in self._before:
            self._write_payloads(buffer, self._before[address], address, pushed)
        self._bypasses[address] = buffer.end
        if address in self._just_before:
            self._write_payloads(buffer, self._just_before[address], address, pushed)
        self._copies[address] = buffer.end

    def _write_payloads(self, buffer: CodeBuffer, payloads: list[Payload], original: int, pushed: int) -> None:
        """Write the code of some payloads, or for one that has a body a jump to that."""
        for payload in payloads:
            if payload in self._bodies:
                buffer.append_one(buffer.encoder.jump(buffer.end, self._bodies[payload]), original, pushed)
            else:
                start = buffer.end
                code = payload.code(CodeContext(buffer.encoder.isa.name, start))
                buffer.append(buffer.space.take(code), original, pushed)
                if not payload.leaves:
                    self.payload_code.append(range(start, buffer.end))
            self.resumes[payload] = buffer.end

    def _write_jump_through_payloads(self, buffer: CodeBuffer, jump: Instruction, pushed: int) -> None:
        """Write the copy of a conditional jump that runs its IF_TAKEN payloads on the way to its target."""
        assert isinstance(jump.target, int)
        encoder, at = buffer.encoder, buffer.end
        if_not_taken = at + len(encoder.relocate(replace(jump, target=at), at))
        taken = if_not_taken + encoder.jump_size
        buffer.append(encoder.relocate(replace(jump, target=taken), at), jump.address, pushed)
        buffer.append_one(encoder.jump(if_not_taken, taken), jump.address, pushed)  # its target is still to come
        self._write_payloads(buffer, self._if_taken[jump.address], jump.address, pushed)
        buffer.append_one(encoder.jump(buffer.end, jump.target), jump.address, pushed)
        buffer.rewrite(if_not_taken, encoder.jump(if_not_taken, buffer.end))

    def redirect_jumps(self) -> list[Diversion]:
        """Point the redirected jumps at the trampolines. Returns the change of each that is not in a trampoline."""
        diversions = []
        for jump in self._claims.redirected.values():
            assert isinstance(jump.target, int)
            encoder, target = ENCODERS[jump.isa], self.ways_in[jump.target]
            if jump.address in self._claims.skipping:
                target = self._bypasses.get(jump.target, target)
            if jump.address in self.ways_in:
                copy = self.copy_of(jump.address)
                code = encoder.relocate(replace(jump, target=target), copy)
                self._find_space(jump.address).rewrite_code(copy, code)
            else:
                new = encoder.retarget(jump, target)
                diversions.append(Diversion(_REDIRECTED, jump.address, jump.code, new, {}, {}, jump.isa))
        return diversions

    def added_code(self) -> list[Step]:
        """Return a step that shows each finished trampoline."""
        steps: list[Step] = []
        for origin, trampoline in (*self.written.items(), *self._mark_tests.items()):
            start = trampoline.start
            code = self._find_space(origin).code_at(start, trampoline.size)
            text = Disassembly(trampoline.isa, code, start)
            steps.append(AddedCode(f"{trampoline.subject} (added code)", start, code, text, origin))
        return steps
