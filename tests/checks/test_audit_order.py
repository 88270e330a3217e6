"""The ordering rules."""

import csv
import re
from pathlib import Path

import pytest
from support.assembly import assembled_site, expand
from support.auditing import findings, rules
from support.loaders import loader_library
from support.tools import ARM_ISAS, ISAS, build, build_text, cli

LINES = (Path(__file__).parents[1] / "data/memory-order.tsv").read_text().splitlines()
ROWS = list(csv.DictReader((line for line in LINES if not line.startswith("#")), delimiter="\t"))

# In both fragments, the first register points at _call and the second at _jump_over.
AARCH64 = {
    "point": "adrp x1, __mark_{m}_call; add x1, x1, :lo12:__mark_{m}_call;"
    "adrp x2, __mark_{m}_jump_over; add x2, x2, :lo12:__mark_{m}_jump_over",
    "values": "adrp x5, __mark_{m}_jump_call; ldr x5, [x5, :lo12:__mark_{m}_jump_call]",
    "store": ("str x0, [x1]", "str x5, [x2]"),
    "load": ("ldr x4, [x2]", "ldr x5, [x1]"),
    "branch": "cbz x4, 1f; 1:",
    "dependent": "eor x6, x4, x4; ldr x5, [x1, x6]",
    "return": "ret",
}
ARM = {
    "point": "ldr r1, =__mark_{m}_call; ldr r2, =__mark_{m}_jump_over",
    "values": "ldr r3, =__mark_{m}_jump_call; ldr r3, [r3]",
    "store": ("str r0, [r1]", "str r3, [r2]"),
    "load": ("ldr r0, [r2]", "ldr r3, [r1]"),
    "branch": "cmp r0, #0; beq 1f; 1:",
    "dependent": "eor ip, r0, r0; ldr r3, [r1, ip]",
    "return": "bx lr; .ltorg",
}
X86 = {
    "point": "mov $__mark_{m}_call, %ecx; mov $__mark_{m}_jump_over, %edx",
    "values": "mov __mark_{m}_jump_call, %{r}si",
    "store": ("mov %{r}ax, (%{r}cx)", "mov %{r}si, (%{r}dx)"),
    "load": ("mov (%{r}dx), %{r}ax", "mov (%{r}cx), %{r}si"),
    "return": "ret",
}
FRAGMENTS = {"aarch64": AARCH64, "arm": ARM, "thumb": ARM, "x86_64": X86, "i386": X86}


def writer(words, kind):
    first, second = words["store"]
    if kind.startswith("stores swapped"):
        first, second, kind = second, first, kind.partition(", ")[2]
    second = second.replace("str", "stlr") if kind == "stlr second" else second
    between = kind.removesuffix(" between") if kind.endswith(" between") else ""
    after = kind.removesuffix(" after both") if kind.endswith(" after both") else ""
    return [words["point"], words["values"], first, between, second, after]


def reader(words, kind):
    first, second = words["load"]
    first = first.replace("ldr", kind.split()[0]) if kind.endswith(" first") else first
    second = second.replace("ldr", "ldar") if kind == "ldar second" else second
    second = words["dependent"] if kind == "address dependency" else second
    between = kind.removesuffix(" between") if kind.endswith(" between") else ""
    between = words["branch"] + "; isb" * kind.endswith("isb") if kind.startswith("branch") else between
    return [words["point"], "__mark_kprobe_{m}:", first, between, second]


def assemble_pairs(directory, isa, pairs):
    """A program with a marker m0, m1... for each (writer's lines, reader's lines)."""
    text = "HEAD\n"
    for index, (writing, reading) in enumerate(pairs):
        parts = [".text"]
        for name, lines in (("w{m}", writing), ("r{m}", reading)):
            parts += [
                f".type {name}, %function; {name}:",
                *lines,
                f".L{name}:",
                FRAGMENTS[isa]["return"],
                f".size {name}, . - {name}",
            ]
        parts += [".data; .balign 8", "__mark_{m}_call: ; WORD main", "__mark_{m}_jump_over: ; WORD .Lr{m}"]
        parts += ["__mark_{m}_jump_call: ; WORD r{m}"]
        text += "\n".join(parts).format(m=f"m{index}", r="r" if isa == "x86_64" else "e") + "\n"
    (directory / "pairs.s").write_text(expand(isa, text + '.section .note.GNU-stack, "", %progbits'))
    return build_text(directory, "int main(void) {}", directory / "pairs.s", "-no-pie", "-fno-pie", isa=isa)


def ordering(program):
    found = [f for f in findings(program) if "unordered" in f.rule or "order" in f.message]
    return {(f.marker, f.rule) for f in found}


@pytest.mark.parametrize("isa", ISAS)
def test_verdicts_equal_herd7s(isa, tmp_path):
    rows = [row for row in ROWS if row["isa"] == {"thumb": "arm", "x86_64": "x86", "i386": "x86"}.get(isa, isa)]
    pairs = [(writer(FRAGMENTS[isa], row["writer"]), reader(FRAGMENTS[isa], row["reader"])) for row in rows]
    found = ordering(assemble_pairs(tmp_path, isa, pairs))
    assert len(rows) >= 3
    assert {rule for _, rule in found} <= {"install-unordered", "reader-unordered"}
    flagged = {marker for marker, _ in found}
    assert [row | {"verdict": "reorderable" if f"m{i}" in flagged else "ordered"} for i, row in enumerate(rows)] == rows


@pytest.mark.parametrize(
    ("isa", "between", "second", "ordered"),
    [
        ("aarch64", "dmb nsh", None, False),
        ("aarch64", "dsb ishst", None, True),
        ("aarch64", "dmb oshst", None, True),
        ("aarch64", "cbz x7, 1f; dmb ish; 1:", None, False),
        ("aarch64", "cbz x7, 1f; dmb ish; b 2f; 1: dmb ishst; 2:", None, True),
        ("aarch64", "stlr x0, [x7]", None, False),
        ("aarch64", "stlr x0, [x7]; ldar x8, [x6]", None, True),
        ("aarch64", "stlr x0, [x7]; ldapr x8, [x6]", None, False),
        ("aarch64", "ldaddal x0, x8, [x7]", None, True),
        ("aarch64", "ldadd x0, x8, [x7]", None, False),
        ("aarch64", "", "swpl x5, x8, [x2]", True),
        ("aarch64", "", "swpa x5, x8, [x2]", False),
        ("aarch64", "", "1: ldxr x8, [x2]; stlxr w9, x5, [x2]; cbnz w9, 1b", True),
        ("arm", "cmp r7, #0; beq 1f; dmb ish; 1:", None, False),
        ("arm", "", "stl r3, [r2]", True),
        ("thumb", "dmb ishld", None, False),
        ("x86_64", "", "movnti %rsi, (%rdx)", False),
        ("x86_64", "sfence", "movnti %rsi, (%rdx)", True),
        ("i386", "lock; orl $0, (%esp)".replace(";", ""), "movnti %esi, (%edx)", True),
    ],
)
def test_more_writers(isa, between, second, ordered, tmp_path):
    words = FRAGMENTS[isa]
    lines = [words["point"], words["values"], words["store"][0], between, second or words["store"][1]]
    found = ordering(assemble_pairs(tmp_path, isa, [(lines, ["__mark_kprobe_{m}:"])]))
    assert found == (set() if ordered else {("m0", "install-unordered")})


@pytest.mark.parametrize(
    ("isa", "merged"),
    [
        ("aarch64", "stp x0, x5, [x1]"),
        ("aarch64", "fmov d0, x0; mov v0.d[1], x5; str q0, [x1]"),
        ("thumb", "strd r0, r3, [r1]"),
        ("arm", "stm r1, {{r0, r3}}"),
        ("x86_64", "movq %rax, %xmm0; movq %rsi, %xmm1; punpcklqdq %xmm1, %xmm0; movups %xmm0, (%rcx)"),
    ],
)
def test_merged_stores(isa, merged, tmp_path):
    words = FRAGMENTS[isa]
    program = assemble_pairs(tmp_path, isa, [([words["point"], words["values"], merged], ["__mark_kprobe_{m}:"])])
    assert [(f.rule, "merged" in f.message) for f in findings(program) if "order" in f.rule] == [
        ("install-unordered", True)
    ]


@pytest.mark.parametrize("isa", ARM_ISAS)
def test_the_probes_loads_need_a_barrier_too(isa, tmp_path):
    (finding,) = findings(assembled_site(tmp_path, isa, calling="ORDER; LOAD __mark_m_call; INVOKE"))
    assert (finding.rule, "the probe's loads" in finding.message) == ("reader-unordered", True)


WAYS = [("gcc", "-O0"), ("gcc", "-O2"), ("clang", "-O0"), ("clang", "-Os")]
FENCE = "__atomic_thread_fence(__ATOMIC_RELEASE)"
BOTH = ["install-unordered", "remove-unordered"]


@pytest.mark.parametrize(("cc", "level"), WAYS)
@pytest.mark.parametrize("isa", ISAS)
def test_a_loader_that_looks_slots_up(isa, cc, level, tmp_path):
    def audited(*flags):
        return rules(loader_library(tmp_path, level, *flags, isa=isa, cc=cc))

    weak = BOTH if isa in ARM_ISAS else []
    assert audited() == weak
    assert audited(f"-DBETWEEN={FENCE}") == []
    assert audited(f"-DBETWEEN=if (sometimes) {FENCE}") == weak
    assert audited("-DBETWEEN=getchar()") == (["undecided"] if weak else [])
    assert audited(f"-DBETWEEN={FENCE}", "-DRESTORE") == ["restore-saved"]
    assert audited(f"-DBETWEEN={FENCE}", "-DRESTORE", "-DSWAPPED") == [*BOTH, "restore-saved"]
    out = cli("audit", tmp_path / "libloader.so").out
    assert (out.count("swapped"), re.search("crash", out.replace(str(tmp_path), ""))) == (2, None)


OWN_LOADER = """#include "markers.h"
extern void *volatile over __asm__("__mark_m_jump_over") __attribute__((visibility("hidden")));
extern void *volatile to_call __asm__("__mark_m_jump_call") __attribute__((visibility("hidden")));
extern void *volatile call __asm__("__mark_m_call") __attribute__((visibility("hidden")));
void *volatile *call_pointer = &call, *volatile *over_pointer = &over;
__attribute__((noinline)) void put(void *volatile *slot, void *value) { *slot = value; }
__attribute__((noinline)) void barrier(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void install(void *probe) { STORES; }
int main(void) { MARK(m, "x"); }"""


@pytest.mark.parametrize(
    ("stores", "expected"),
    [
        ("call = probe; over = to_call", ["install-unordered"]),
        ("*call_pointer = probe; *over_pointer = to_call", ["install-unordered"]),
        ("put(&call, probe); put(&over, to_call)", ["install-unordered"]),
        ("put(&call, probe); barrier(); put(&over, to_call)", []),
        ("call = probe; __atomic_store_n(&over, to_call, __ATOMIC_RELEASE)", []),
        ("for (int i = 0; i < (long)probe; i++) { call = probe; barrier(); over = to_call; }", []),
        ("call = probe; } void start(void) { over = to_call", ["undecided"]),
    ],
)
@pytest.mark.parametrize("flags", ["-O0 -DCLASSIC=1 -fPIE -pie", "-O2 -DMARK_SLOTS -fno-pie -no-pie"])
@pytest.mark.parametrize("isa", ARM_ISAS)
def test_a_loader_beside_its_marker(isa, flags, stores, expected, tmp_path):
    assert rules(build_text(tmp_path, OWN_LOADER.replace("STORES", stores), *flags.split(), isa=isa)) == expected


def test_names_made_at_run_time_are_undecided(tmp_path):
    source = tmp_path / "loader.c"
    source.write_text('#include <stdio.h>\nvoid name(char *to, char *m) { sprintf(to, "__mark_%s_jump_over", m); }')
    assert rules(build(tmp_path / "loader.so", source, "-shared", "-fPIC", isa="aarch64")) == ["undecided"]
