"""Sites that come straight from the code index give way to the general planner wherever that needs them."""

from support.tools import build_text, check

import markpatch
from markpatch.elf.opening import open_linked
from markpatch.markers import find_markers
from markpatch.patching.instructions import CodeMap
from markpatch.patching.payloads.probes import plan_probes
from markpatch.probes.keys import ProbeKey
from markpatch.probes.sources import ProbeSources
from markpatch.probes.usdt import declaration_of

MAIN = """
#include <sys/sdt.h>
    .text
    .macro begin name
    .globl \\name; .type \\name, @function; \\name: .cfi_startproc
    .endm
    .macro end name
    .cfi_endproc; .size \\name, . - \\name
    .endm
begin main
    push %rbx; .cfi_def_cfa_offset 16
    call first; call second
    xor %eax, %eax; pop %rbx; .cfi_def_cfa_offset 8; ret
end main
{}
    .section .note.GNU-stack, "", @progbits
"""

WITH_RELAY = """
begin first
    STAP_PROBE(test, roomy)
    movabs $0x1122334455667788, %rax; ret
end first
begin second
    STAP_PROBE(test, tight)
    ret
end second
begin next
    mov $1, %eax; ret
end next
"""

WITH_REFUSAL = """
begin first
    STAP_PROBE(test, twice)
    mov $1, %eax
    STAP_PROBE(test, once)
    mov $2, %eax; ret
end first
begin second
    ret
end second
    STAP_PROBE(test, twice)
    ret
"""


def planned_and_run(directory, functions):
    """Return the plan for all of a program's probes, and what the program prints with them on."""
    program = build_text(directory, MAIN.format(functions), suffix=".S", isa="x86_64")
    elf, _ = open_linked(str(program))
    markers = find_markers(elf)
    code_map = CodeMap(elf, markers)
    sources = ProbeSources(code_map.analysis, markers)
    probes = [sources.declared(declaration_of(marker, None)) for marker in markers]
    planned = plan_probes(code_map, {ProbeKey(probe.kind, probe.name): probe for probe in probes})
    markpatch.enable(program, "test:*", output=directory / "on")
    return planned, check("sh", "-c", f"{directory / 'on'} 2>&1").split()


def test_a_plain_site_takes_a_neighbours_relay_and_keeps_its_own_probe(tmp_path):
    planned, printed = planned_and_run(tmp_path, WITH_RELAY)
    claims = planned.plan.claims
    (relay,) = claims.relays
    assert not claims.plain and len(claims.sites) == 2 and claims.site_over(relay)
    assert [word.rstrip(":") for word in printed] == ["test:roomy", "test:tight"]


def test_a_probe_that_is_refused_at_one_site_loses_its_plain_site_too(tmp_path):
    planned, printed = planned_and_run(tmp_path, WITH_REFUSAL)
    assert [key.name for key in planned.refusals] == ["test:twice"]
    assert [payload.key.name for site in planned.plan.claims.plain.values() for payload in site.payloads] == [
        "test:once"
    ]
    assert [word.rstrip(":") for word in printed] == ["test:once"]
