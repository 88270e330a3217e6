"""Correct code gets no finding, whatever the compiler has made of it, and `fence` leaves it alone."""

import pytest
from support.assembly import assembled_site
from support.auditing import complaints, findings, rules
from support.schemas import validated
from support.tools import ARM_ISAS, build_text, cli, run, switched_on

import markpatch
from markpatch.analysis import dataflow as analysis

# The path on which the register still holds the slot's address never comes to the load.
CONDITIONAL = {
    "aarch64": "adrp x19, __mark_m_call; add x19, x19, :lo12:__mark_m_call; cmp x0, 0; csel x19, x1, x19, ne;"
    "BRANCH 1f; ldr x20, [x19]; blr x20; 1:",
    "arm": "ldr r4, =__mark_m_call; cmp r0, #0; it ne; movne r4, r1; mov r2, r3; BRANCH 1f; ldr r5, [r4]; blx r5; 1:",
}


@pytest.mark.parametrize("isa", ARM_ISAS)
def test_a_conditional_write_is_followed_with_its_condition(isa, tmp_path):
    code, dot = CONDITIONAL.get(isa, CONDITIONAL["arm"]), "." * (isa == "aarch64")
    program = assembled_site(tmp_path, isa, after=code.replace("BRANCH", f"b{dot}eq"))
    assert (complaints(program), markpatch.fence(program, dry_run=True).edits) == ([], ())
    program = assembled_site(tmp_path, isa, after=code.replace("BRANCH", f"b{dot}ne"))
    assert rules(program) == ["reader-unordered"]


@pytest.mark.parametrize("isa", ["arm", "thumb"])
def test_a_load_that_only_may_be_of_the_slot_is_no_error_and_gets_no_barrier(isa, tmp_path):
    code = "ldr r4, =__mark_m_call; cmp r0, #0; beq 2f; mov r4, r1; 2: cmp r0, #0; beq 1f; ldr r5, [r4]; USE; 1:"
    assert complaints(assembled_site(tmp_path, isa, after=code.replace("USE", "str r5, [r2]"))) == []
    program = assembled_site(tmp_path, isa, after=code.replace("USE", "blx r5"))
    assert (rules(program), markpatch.fence(program, dry_run=True).edits) == (["undecided"], ())


@pytest.mark.parametrize("ending", ["abort", "fails"])
@pytest.mark.parametrize("isa", ARM_ISAS)
def test_what_follows_a_call_that_never_returns_is_not_reached_from_it(isa, ending, tmp_path):
    skip = "cbz x0, 1f" if isa == "aarch64" else "cmp r0, #0; beq 1f"
    fails = ".type fails, %function; fails: ; ENTER; CALL elsewhere; CALL abort; .size fails, . - fails"

    def site(callee):
        calling = "ORDER; GOTO .Lload"
        after = f"{skip}; CALL {callee}; .Lload: ; LOAD __mark_m_call; ORDER; INVOKE; 1:"
        return assembled_site(tmp_path, isa, calling=calling, after=after, more=fails)

    assert complaints(site(ending)) == []
    assert rules(site("elsewhere")) == ["undecided"]


@pytest.mark.parametrize("name", ["panic", "do_exit"])
def test_a_program_s_own_function_may_return_though_the_kernel_s_does_not(name, tmp_path):
    own = f".type {name}, %function; {name}: ; ret; .size {name}, . - {name}"
    after = f"cbz x0, 1f; CALL {name}; .Lload: ; LOAD __mark_m_call; ORDER; INVOKE; 1:"
    program = assembled_site(tmp_path, "aarch64", calling="ORDER; GOTO .Lload", after=after, more=own)
    assert rules(program) == ["undecided"]


COROUTINE = """#include <coroutine>
#include <markpatch.h>
struct Task {
    struct promise_type {
        Task get_return_object() { return {}; }
        std::suspend_never initial_suspend() { return {}; }
        std::suspend_never final_suspend() noexcept { return {}; }
        void return_void() {}
        void unhandled_exception() {}
    };
};
Task work(int n) { MARK(ev, "%d", n); co_await std::suspend_never{}; MARK(ev, "%d", n + 1); }
int main() { work(1); }"""


@pytest.mark.parametrize(
    "flags", ["-O0", "-O2 -DMARK_SLOTS", "-O1 -fsanitize=undefined", "-O0 -fsanitize=undefined -DMARK_SLOTS"]
)
@pytest.mark.parametrize("isa", ["x86_64", "i386", "aarch64", "thumb"])
def test_coroutines(isa, flags, tmp_path):
    program = build_text(tmp_path, COROUTINE, "-std=c++20", *flags.split(), suffix=".cpp", isa=isa)
    assert complaints(program) == []
    assert run(switched_on(program, "ev"), isa=isa).stderr == "ev: 1\nev: 2\n"


SANITIZED = """#include <markpatch.h>
struct state { struct state *next; void *(*allocate)(void *, long); void *data; long size; };
void *grow(struct state *state, long size) {
    MARK(grow, "%p", (void *)state);
    void *block = state->next->allocate(state->next->data, size);
    for (struct state *each = state; each; each = each->next) {
        MARK(visit, "%ld", each->size);
        each->size += size;
    }
    return block;
}"""


@pytest.mark.parametrize("layout", ["-DNOP", "-DMARK_SLOTS"])
@pytest.mark.parametrize(
    ("isa", "cc", "flags"),
    [
        *((isa, "gcc", "-O1 -fsanitize=address,undefined") for isa in ("x86_64", "i386", *ARM_ISAS)),
        *((isa, "gcc", "-O2 -fsanitize=thread") for isa in ("x86_64", "aarch64")),
        ("aarch64", "gcc", "-O0 -fsanitize=address"),
        ("aarch64", "gcc", "-O2 -fsanitize=undefined -fno-sanitize-recover=all"),
        *(("x86_64", "clang", f"-O1 -fsanitize={kind}") for kind in ("address,undefined", "thread", "memory")),
    ],
)
def test_sanitized_builds(isa, cc, flags, layout, tmp_path):
    library = build_text(tmp_path, SANITIZED, "-shared", "-fPIC", layout, *flags.split(), isa=isa, cc=cc)
    assert (complaints(library), markpatch.fence(library, dry_run=True).edits) == ([], ())


def test_equal_notes_are_given_once_with_a_count(tmp_path):
    calling = "CALL elsewhere; LOAD __mark_m_call; ORDER; INVOKE; GOTO .Lpast"
    program = assembled_site(
        tmp_path, "aarch64", calling=f"cbz x0, 1f; {calling}; 1: cbz x1, 1f; {calling}; 1: ; {calling}"
    )
    assert [(finding.rule, finding.count) for finding in findings(program)] == [("undecided", 3)]
    assert cli("audit", program).out.count("a call lies between the two loads, in 3 places") == 1
    assert [row["count"] for row in validated("audit", cli("audit", "--json", program).out)["findings"]] == [1, 3]


@pytest.mark.parametrize(("isa", "level"), [("x86_64", "-O0"), ("aarch64", "-O0"), ("thumb", "-O0"), ("x86_64", "-O2")])
def test_work_and_memory_grow_linearly_with_the_slots_of_a_function(isa, level, tmp_path, monkeypatch):
    def cost(count):
        markers = "".join(f'v += {n}; MARK(m{n}, "%d", v);\n' for n in range(count))
        text = f"#include <markpatch.h>\nvolatile int v; int main(void) {{ {markers} }}"
        program = build_text(tmp_path, text, level, "-DMARK_SLOTS", isa=isa)
        merged.clear()
        assert complaints(program) == []
        return sum(merged)

    # Each block keeps a state, and the time goes into merging them, so their sizes measure both.
    merged, enter = [], analysis._DataflowSolver._enter
    monkeypatch.setattr(
        analysis._DataflowSolver,
        "_enter",
        lambda self, node, state: (merged.append(len(state)), enter(self, node, state)),
    )
    assert cost(160) < 2.5 * cost(80)
