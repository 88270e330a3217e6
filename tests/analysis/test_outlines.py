"""An outline says just what the slow analysis of the same function does, and only an ordinary function has one."""

import pytest
from support.tools import build_text, need

from markpatch.analysis.outlines import Outlines
from markpatch.classes import replace
from markpatch.elf.opening import open_linked
from markpatch.native import code_index
from markpatch.patching.claims import PatchSite, PlainSite
from markpatch.patching.instructions import CodeMap
from markpatch.patching.site_finder import SiteFinder
from markpatch.patching.tactics.plain_sites import candidates
from markpatch.probes.boundaries import BoundaryFinder
from markpatch.probes.locations import Locator

POSTGRES = "/usr/lib/postgresql/15/bin/postgres"  # It is stripped, so its cold parts have no symbols.


class NoOutlines(Outlines):
    def of(self, function):
        return None


def check_runs(finder, outline, addresses):
    """Check that the runs of an outline are the sites that the full rules choose for some addresses."""
    sites = []
    for address in addresses:
        if not finder.claims.displaced_at(address):
            sites.append(next(site for site in candidates(finder, address) if isinstance(site, PatchSite)))
            finder.claims.add(sites[-1])
    plain = [PlainSite(outline.function.isa, *run, None, ()) for run in outline.runs()]
    assert [site.instructions() for site in plain] == [site.instructions for site in sites]
    assert [site.moves_freely for site in plain] == [
        all(instruction.moves_freely for instruction in site.instructions) for site in sites
    ]


def compare(path, step):
    """Compare both ways for one function in `step`. Returns how many were looked at, and how many had an outline."""
    elf, _ = open_linked(str(path))
    quick, slow = CodeMap(elf, []), CodeMap(elf, [])
    by_outline = BoundaryFinder(quick.analysis, quick.outlines, Locator(quick.analysis), set())
    by_listing = BoundaryFinder(slow.analysis, NoOutlines(slow.analysis), Locator(slow.analysis), set())
    finder, outlined = SiteFinder(slow, None), 0
    functions = dict.fromkeys(quick.program.function_containing(each.start) for each in elf.symbols.functions())
    for function in list(functions)[::step]:
        if (outline := quick.outlines.of(function)) is None:
            continue
        outlined += 1
        assert replace(by_outline.of(function), outline=None) == by_listing.of(function), function.name
        check_runs(finder, outline, [outline.entry, *outline.exits])
    return len(functions) // step, outlined


@pytest.mark.parametrize(("isa", "least_share"), [("x86_64", 0.5), ("i386", 0.1), ("aarch64", 0.4)])
def test_the_outlines_of_the_c_library_agree_with_its_listings(isa, least_share, tmp_path):
    program = build_text(tmp_path, "int main(void) { return 0; }", "-static", "-Wl,--eh-frame-hdr", isa=isa)
    count, outlined = compare(program, step=2)
    assert outlined > least_share * count


@pytest.mark.parametrize("isa", ["x86_64", "i386", "aarch64"])
def test_the_runs_around_chosen_instructions_are_their_first_candidates(isa, tmp_path):
    program = build_text(tmp_path, "int main(void) { return 0; }", "-static", "-Wl,--eh-frame-hdr", isa=isa)
    elf, _ = open_linked(str(program))
    quick, slow = CodeMap(elf, []), CodeMap(elf, [])
    chosen = {}
    for count, symbol in enumerate(list(elf.symbols.functions())[::2]):
        listing = slow.program.listing(elf.isa_at(symbol.start), symbol.start, symbol.end)
        chosen[symbol.start] = [instruction.address for instruction in listing[count % 7 :: 1 + count % 5][:3]]
    in_the_middle = [addresses[0] + 1 for addresses in chosen.values() if addresses and isa == "aarch64"][:1]
    found = quick.outlines.around({*in_the_middle, *(address for own in chosen.values() for address in own)})
    assert found.keys().isdisjoint(in_the_middle)
    finder, outlined = SiteFinder(slow, None), [own for own in chosen.values() if own and own[0] in found]
    for addresses in outlined:
        check_runs(finder, found[addresses[0]], addresses)
    assert len(outlined) > 20


def test_the_outlines_of_a_stripped_server_agree_with_its_listings():
    need(POSTGRES)
    count, outlined = compare(POSTGRES, step=5)
    assert outlined > 0.85 * count


@pytest.mark.parametrize("buffer_size", [512, 100])
def test_outlines_from_the_background_are_those_made_on_demand(buffer_size, monkeypatch):
    """With 100 bytes for each, the thread has space for only some, and the rest are made as they are asked for."""
    need(POSTGRES)
    monkeypatch.setattr(code_index, "_OUTLINE_SIZE", buffer_size)
    elf, _ = open_linked(POSTGRES)
    early, late = CodeMap(elf, []), CodeMap(elf, [])
    symbols = list(elf.symbols.functions())[:1500]
    functions = [late.program.function_containing(symbol.start) for symbol in symbols]
    expected = list(map(late.outlines.of, functions))
    on_demand, outline = [], code_index.CodeIndex.outline
    monkeypatch.setattr(code_index.CodeIndex, "outline", lambda *given: on_demand.append(given) or outline(*given))
    early.outlines.expect(symbols)
    assert list(map(early.outlines.of, functions)) == expected
    assert len(on_demand) in (range(1) if buffer_size == 512 else range(100, 1400))


def assembled(name, body):
    return f"""
    .globl {name}; .type {name}, @function; .p2align 4
    {name}: .cfi_startproc; {body}; .cfi_endproc; .size {name}, . - {name}
    """


FRAME = "sub $0x88, %rsp; .cfi_def_cfa_offset 0x90"
BODIES = {
    "plain": "mov $1, %eax; ret",
    "tail_call": "mov $1, %edi; jmp plain",
    "with_cold_part": f"{FRAME}; jz .Lcold; add $0x88, %rsp; .cfi_def_cfa_offset 8; ret",
    "with_switch": f"{FRAME}; jmp *%rdi; add $0x88, %rsp; .cfi_def_cfa_offset 8; ret",
    "with_epilogue_left_out": f"{FRAME}; jz 1f; add $0x88, %rsp; jmp *%rdi; 1: add $0x88, %rsp; ret",
    "loops_to_entry": "1: sub $1000, %edi; jnz 1b; mov $1, %eax; ret",
    "entered_at_second": "nop; 1: sub $1000, %edi; jnz 1b; mov $1, %eax; ret",
    "calls_its_middle": "mov $1, %eax; call 1f; ud2; 1: mov $1, %eax; ret",
    "jumps_by_register": "mov $1, %eax; jmp *%rdi",
    "jumps_out_on_condition": "cmp $1000, %edi; jz plain; mov $1, %eax; ret",
    "jumps_out_with_frame": f"{FRAME}; jmp plain",
    "jumps_to_retpoline": "mov $1, %edi; jmp __x86_indirect_thunk_rax",
    "runs_on": "mov $1, %eax",
    "__x86_indirect_thunk_rax": "jmp *%rax",
}


def test_only_an_ordinary_function_has_an_outline(tmp_path):
    cold = ".Lcold: .cfi_startproc; .cfi_def_cfa_offset 0x90; call abort@PLT; .cfi_endproc"
    source = "".join(assembled(name, body) for name, body in BODIES.items()) + cold
    source += '\n.section .note.GNU-stack, "", @progbits\n'
    elf, _ = open_linked(str(build_text(tmp_path, source, "-shared", "-Wl,-Bsymbolic", suffix=".s", isa="x86_64")))
    code_map = CodeMap(elf, [])
    starts = {name: elf.symbols.named(name)[0].value for name in BODIES}
    found = {name: code_map.outlines.of(code_map.program.function_containing(at)) for name, at in starts.items()}
    assert [name for name in found if found[name]] == ["plain", "tail_call", "with_cold_part", "with_switch"]
    assert found["plain"].exits == {starts["plain"] + 5: None}
    assert found["tail_call"].exits == {starts["tail_call"] + 5: starts["plain"]}
    assert list(found["with_cold_part"].exits.values()) == [None]
