"""The trampolines that are written in bulk are those that the general writer makes, at other addresses."""

import contextlib

import pytest
from support.tools import build_text

from markpatch.arch.code import lift
from markpatch.arch.x86.decoder import relative_operand
from markpatch.elf.opening import open_linked
from markpatch.patching.instructions import CodeMap
from markpatch.patching.payloads.probes import plan_probes
from markpatch.patching.site_finder import FRESHLY_LOADED
from markpatch.patching.target import CodeSpace
from markpatch.patching.trampolines import apply_plan
from markpatch.probes.probe import UnpatchableError
from markpatch.probes.sources import ProbeSources
from markpatch.probes.tail_calls import target_keys

BODIES, START = 0x1000000, 0x2000000


class Space(CodeSpace):
    """Keeps what is added, and the unwind rules of each trampoline by the address of its site."""

    def __init__(self):
        self.code, self.frames, self.names = bytearray(), {}, {}

    def next_address(self, align=16):
        return START + len(self.code) + -len(self.code) % align

    def add_code(self, data, align=16):
        address = self.next_address(align)
        self.code = self.code.ljust(address - START, b"\0") + data
        return address

    def code_at(self, address, size):
        return bytes(self.code[address - START : address - START + size])

    def rewrite_code(self, address, data):
        self.code[address - START : address - START + len(data)] = data

    def add_frame(self, frame):
        self.frames[frame.origin] = frame

    def add_relay(self, frame, code):
        pass

    def add_symbol(self, name, pointer, size):
        self.names[pointer] = name, size


def meaning(space, diversion):
    """Return all that there is to a site's trampoline, in terms that do not depend on where that is."""
    frame = space.frames[diversion.address]
    jump, *_ = lift(diversion.isa, diversion.new, diversion.address)
    assert jump.target == frame.start
    code = []
    for row in frame.rows:
        at = frame.start + row.address
        instruction, *_ = lift(diversion.isa, space.code_at(at, frame.end - at), at)
        place = relative_operand(instruction) if "rip" in instruction.operands else None
        code.append((instruction.mnemonic, place or instruction.operands, row))
    moves = {old: new - frame.start for old, new in diversion.moves_in.items()}
    return diversion.subject, diversion.old, diversion.new[len(jump.code) :], moves, code, space.names[frame.start]


@pytest.mark.parametrize("isa", ["x86_64", "i386", "aarch64"])
def test_plain_trampolines_agree_with_the_general_ones(isa, tmp_path):
    program = build_text(tmp_path, "int main(void) { return 0; }", "-static", "-Wl,--eh-frame-hdr", isa=isa)
    elf, _ = open_linked(str(program))
    code_map, probes = CodeMap(elf, []), {}
    sources = ProbeSources(code_map.analysis, [], outlines=code_map.outlines)
    for symbol in list(elf.symbols.functions())[::2]:
        function = code_map.program.function_containing(symbol.start)
        with contextlib.suppress(UnpatchableError):
            if code_map.outlines.of(function):
                probes |= {key: sources.function(key) for key in target_keys(symbol.start)}
    planned = plan_probes(code_map, probes, FRESHLY_LOADED)
    bodies = {jump: BODIES + 16 * index for index, jump in enumerate(planned.jumps)}
    plain = set(planned.plan.claims.plain)

    def written():
        space = Space()
        applied = apply_plan(planned.plan, lambda _: space, bodies)
        found = {each.address: meaning(space, each) for each in applied.diversions if each.address in plain}
        return found, applied.resumes.keys()

    in_bulk = written()
    resume_points = planned.plan.resume_points

    def adopt(site):
        insertions = [payload.insertion() for payload in site.payloads]
        planned.plan.anchors.update({insertion: insertion.point for insertion in insertions})

    planned.plan.claims.on_unfolding = adopt
    assert all(map(planned.plan.claims.site_starting_at, plain)) and not planned.plan.claims.plain
    assert planned.plan.resume_points == resume_points
    assert len(plain) > 50
    assert in_bulk == written()
