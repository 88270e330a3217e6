"""Tracing functions that have named patches, in a patched file and in a running process."""

import contextlib

import pytest
from support.fixes import fix_object, fixed
from support.patched_calls import EARLY_RETURN, PLAIN, WRAPPED, WRAPPED_CALLS, WRAPPED_NAMES, calls_in
from support.processes import Target, native
from support.service import patches_in
from support.tools import FIXTURES, build, build_text, check, with_sdt
from support.tracing import code_of, finish

import markpatch
from markpatch import Bytes, Call, Insert, RefusedError, Replace

SOURCE, FIX = FIXTURES / "tracing/patched.c", FIXTURES / "tracing/patched_fix.c"
HOMES = "file", "process", "below"


def program_in(directory, *flags, isa="x86_64"):
    return build(directory / "patched", SOURCE, "-O2", "-g", *with_sdt(directory), *native(isa), *flags, isa=isa)


def fix_in(directory, isa="x86_64"):
    return build(directory / "fix.o", FIX, "-O2", "-g", "-fPIC", "-c", isa=isa)


@contextlib.contextmanager
def running_patched(home, program, patches=(), fixes=()):
    """Run a program that has a patch named "fix", which is either in its file or only in its process."""
    if home == "file":
        markpatch.patch(program, patches, fixes=fixes, name="fix", output=program.with_name("fixed"))
    # With no gap before the heap, the patch's code has to lie below the program's address 0.
    command = [*["setarch", "-R"] * (home == "below"), program.with_name("fixed") if home == "file" else program]
    with Target(*command, user=None) as target:
        if home != "file":
            markpatch.patch(None, patches, fixes=fixes, name="fix", pid=target.pid)
        yield target


def traced_round(target, *functions, patterns=(), **options):
    """Trace one round of the program. Returns its answer and the events."""
    with markpatch.trace(*patterns, functions=functions, pid=target.pid, **options) as trace:
        answer = target.ask()[0]
        return answer, finish(trace)


def line_with(comment):
    number = next(number for number, text in enumerate(SOURCE.read_text().splitlines(), 1) if comment in text)
    return f"patched.c:{number}"


def addresses_in(program, function, mnemonic=""):
    """Return the address of each instruction of a function, or of those with one mnemonic."""
    listing = check("objdump", f"--disassemble={function}", "--no-show-raw-insn", program)
    rows = (line.split(":\t") for line in listing.splitlines() if ":\t" in line)
    return [int(address, 16) for address, text in rows if text.startswith(mnemonic)]


@pytest.mark.parametrize("isa", ["x86_64", "i386"])
@pytest.mark.parametrize("home", HOMES)
def test_a_wrapped_function_is_traced_as_its_callers_see_it(tmp_path, home, isa):
    with running_patched(home, program_in(tmp_path, isa=isa), fixes=[fix_in(tmp_path, isa)]) as target:
        answer, events = traced_round(target, *WRAPPED_NAMES, args=True)
        assert answer == target.ask()[0] == WRAPPED
    unread = 14.75 if isa == "i386" else None  # It is in an x87 register there.
    assert calls_in(events) == [(*call[:2], None if call[2] == unread else call[2]) for call in WRAPPED_CALLS]


@pytest.mark.parametrize("home", ["below", "file"])
def test_every_function_is_traced_and_no_call_twice(tmp_path, home):
    with running_patched(home, program_in(tmp_path), fixes=[fix_in(tmp_path)]) as target:
        answer, events = traced_round(target, "*", args=True)
        calls = calls_in(events)
        assert answer == WRAPPED and [call for call in calls if call[0] in WRAPPED_NAMES] == WRAPPED_CALLS
        assert {call[0] for call in calls} - {*WRAPPED_NAMES} == {
            "leaf",
            "keeping",
            "nested",
            "guarded",
            "raised",
            "__wrap_fsync",
        }
        _, events = traced_round(target, "once", "__wrap_once")
        assert [call[0] for call in calls_in(events)] == ["__wrap_once", "once"]


def test_the_arguments_of_an_unoptimized_function_are_read_before_its_wrapper(tmp_path):
    with running_patched("process", program_in(tmp_path, "-O0"), fixes=[fix_in(tmp_path)]) as target:
        _, (entry, result) = traced_round(target, "once", args=True, show=["text[0]"])
    assert (entry.fields["n"], result.fields["ret"]) == (2, 1167) and 'text="A"' in entry.text


@pytest.mark.parametrize("home", ["below", "file"])
def test_lines_probes_and_stacks_inside_a_wrapped_function(tmp_path, home):
    with running_patched(home, program_in(tmp_path), fixes=[fix_in(tmp_path)]) as target:
        line = line_with("the line in once")
        answer, events = traced_round(target, line, patterns=["app:once"], show=["n"], stack=True)
        assert answer == WRAPPED and [event.marker for event in events] == [line, "app:once"]
        assert events[0].fields == {"n": 102}
        for event in events:
            assert [frame.function for frame in event.stack[:3]] == ["once", "__wrap_once", "main"]
        markpatch.enable_process(target.pid, "app:once=%d")
        assert target.ask() == (WRAPPED, ["app:once: 102"])


def test_a_wrapper_that_ends_in_a_call_of_its_own_function(tmp_path):
    text = "int chosen(int), __real_chosen(int); int __wrap_chosen(int n) { return n ? chosen(0) : __real_chosen(6); }"
    with running_patched("process", program_in(tmp_path), fixes=[fix_object(tmp_path, text)]) as target:
        _, events = traced_round(target, "chosen", args=True)
    assert calls_in(events) == [("chosen", 4, None), ("chosen", 0, 6)]


def test_a_stripped_file_keeps_the_names_of_its_fix(tmp_path):
    program = fixed(program_in(tmp_path, "-rdynamic"), fix_in(tmp_path))
    check("strip", program)
    with Target(program, user=None) as target:
        answer, events = traced_round(target, "once", "jumped", "raised", stack=True)
    results = [event.args[0] % 2**32 for event in events if event.marker.endswith(":return")]
    assert answer == WRAPPED and results == [102, 1167, 2**32 - 50, 28, 28, 105, 108]
    assert [frame.function for frame in events[1].stack[:3]] == ["raised", "__wrap_once", "main"]


def test_stat_and_record_of_a_patched_command(tmp_path):
    program = fixed(program_in(tmp_path), fix_in(tmp_path))
    command = ["sh", "-c", f"echo | {program} >/dev/null"]
    markpatch.record(functions=["twice", "jumped"], command=command, output=tmp_path / "calls")
    counts = {row.name: row.count for row in markpatch.stat(input=tmp_path / "calls").rows}
    assert counts == {"twice": 2, "jumped": 3}


@pytest.mark.parametrize("isa", ["x86_64", "i386"])
@pytest.mark.parametrize("home", HOMES)
def test_a_patch_that_returns_early_and_one_at_the_return(tmp_path, home, isa):
    program = program_in(tmp_path, isa=isa)
    patches = [Insert("guarded", EARLY_RETURN[isa]), Insert(*addresses_in(program, "guarded", "ret"), "add eax, 500")]
    with running_patched(home, program, patches) as target:
        line = line_with("the line in guarded")
        answer, events = traced_round(target, "guarded", line, args=True, stack=True)
        assert answer == target.ask()[0] == PLAIN.replace("1 11", "77 511")
    assert [event.marker for event in events].index(line) == 3
    assert calls_in(event for event in events if event.marker != line) == [("guarded", 0, 77), ("guarded", 5, 511)]
    assert {tuple(frame.function for frame in event.stack[:2]) for event in events} == {("guarded", "main")}


@pytest.mark.parametrize("home", ["below", "file"])
def test_a_patch_at_any_instruction(tmp_path, home):
    program = program_in(tmp_path)
    functions = "jumped", "counted_down", "nested", "guarded"
    for remainder in range(3):
        places = [address for name in functions for address in addresses_in(program, name)[remainder::3]]
        with running_patched(home, program, [Insert(address, "nop") for address in places]) as target:
            answer, events = traced_round(target, *functions, args=True)
        assert answer == PLAIN and [call[2] for call in calls_in(events)] == [-7, 21, 27, 4, 1, 2, 5, 1, 11]


@pytest.mark.parametrize(
    "patch", [Bytes("twice", "b8 05 00 00 00 c3"), Replace("twice", "mov eax, 5; ret"), Replace("twice", "jmp five")]
)
def test_code_that_is_written_over_a_function(tmp_path, patch):
    (tmp_path / "five.c").write_text("int five(void) { return 5; }")
    with running_patched("process", program_in(tmp_path, tmp_path / "five.c"), [patch]) as target:
        for _ in range(2):
            _, events = traced_round(target, "twice", "forwarded", args=True)
            assert calls_in(events) == [("twice", 3, 5), ("twice", 10, 5), ("forwarded", 9, 5)]
            markpatch.revert("fix", pid=target.pid)
            assert target.ask()[0] == PLAIN
            markpatch.patch(None, [patch], name="fix", pid=target.pid)


@pytest.mark.parametrize("fix", [None, "void __real_first(void); void __wrap_first(void) { __real_first(); }"])
def test_functions_of_one_byte_without_padding(tmp_path, fix):
    text = """
        __attribute__((noipa)) void first(void) {}
        __attribute__((noipa)) void second(void) {}
        __attribute__((noipa)) int third(int n) { return n * n + 12345; }
        int main(void) { first(); second(); return third(0) != 12345; }"""
    program = build_text(tmp_path, text, "-Os", "-g", "-fno-toplevel-reorder", "-fcf-protection=none")
    patches, fixes = [Insert("second", "nop")], [fix_object(tmp_path, fix)] if fix else []
    markpatch.patch(program, patches + [Insert("first", "nop")] * (not fix), fixes=fixes, output=tmp_path / "fixed")
    with markpatch.trace(functions=["first", "second", "third"], command=[tmp_path / "fixed"]) as trace:
        assert [call[0] for call in calls_in(trace)] == ["first", "second", "third"]


def test_traces_patches_and_reverts_follow_each_other(tmp_path):
    fix = fix_in(tmp_path)
    with Target(program_in(tmp_path), user=None) as target:
        original = code_of(target.pid)
        for _ in range(2):
            assert calls_in(traced_round(target, "twice", args=True)[1]) == [("twice", 3, 9), ("twice", 10, 30)]
            markpatch.patch(None, fixes=[fix], pid=target.pid)
            assert calls_in(traced_round(target, "twice", args=True)[1]) == [("twice", 3, 21), ("twice", 10, 63)]
            markpatch.revert("fix", pid=target.pid)
        assert target.ask()[0] == PLAIN and code_of(target.pid) == original


@pytest.mark.parametrize("traced", ["twice", "raised", "synced"])
def test_a_patch_stays_while_its_code_is_traced(tmp_path, traced):
    with running_patched("process", program_in(tmp_path), fixes=[fix_in(tmp_path)]) as target:
        with markpatch.trace(functions=[traced], pid=target.pid) as trace:
            assert list(patches_in(target.pid)) == ["fix"]
            with pytest.raises(RefusedError, match="end the trace"):
                markpatch.revert("fix", pid=target.pid)
            assert target.ask()[0] == WRAPPED and calls_in(finish(trace))
        markpatch.revert("fix", pid=target.pid)
        assert target.ask()[0] == PLAIN


@pytest.mark.parametrize("traced", ["twice", "synced"])
def test_no_patch_comes_between_a_traced_function_and_its_return(tmp_path, traced):
    with (
        Target(program_in(tmp_path), user=None) as target,
        markpatch.trace(functions=[traced], pid=target.pid) as trace,
    ):
        with pytest.raises(RefusedError, match="end the trace"):
            markpatch.patch(None, fixes=[fix_in(tmp_path)], pid=target.pid)
        assert target.ask()[0] == PLAIN and calls_in(finish(trace))


def test_another_function_is_patched_during_a_trace(tmp_path):
    with (
        running_patched("process", program_in(tmp_path), fixes=[fix_in(tmp_path)]) as target,
        markpatch.trace(functions=["never"], pid=target.pid, args=True) as trace,
    ):
        markpatch.patch(None, [Insert("guarded", EARLY_RETURN["x86_64"])], pid=target.pid)
        _, events = traced_round(target, "guarded", args=True)
        assert calls_in(events) == [("guarded", 0, 77), ("guarded", 5, 11)]
        target.ask()
        assert calls_in(finish(trace)) == [("never", 1, -1)] * 2


@pytest.mark.parametrize("home", ["below", "file"])
def test_calls_at_the_entry_and_at_the_return(tmp_path, home):
    program = program_in(tmp_path)
    fix = fix_object(tmp_path, "int leaf(int); volatile int noted; void note(int n) { noted = leaf(n); }")
    patches = [Call("guarded", "note(70)"), Call(*addresses_in(program, "guarded", "ret"), "note(80)")]
    with running_patched(home, program, patches, [fix]) as target:
        answer, events = traced_round(target, "guarded", "note", args=True, stack=True)
    stacks = [[frame.function for frame in event.stack] for event in events if event.marker == "note:entry"]
    assert [stack[stack.index("guarded") + 1] for stack in stacks] == ["main"] * 4
    once = [("note", None, 70), ("note", None, 80)]
    assert answer == PLAIN and calls_in(events) == [*once, ("guarded", 0, 1), *once, ("guarded", 5, 11)]


@pytest.mark.parametrize("isa", ["x86_64", "aarch64", "arm", "thumb"])
def test_list_refuses_no_function_of_a_patched_file(tmp_path, isa):
    program = build(tmp_path / "patched", SOURCE, "-O2", "-g", *with_sdt(tmp_path), isa=isa)
    before = {it.name: it.refusal for it in markpatch.list_functions("*", paths=program).functions}
    after = {
        it.name: it.refusal
        for it in markpatch.list_functions("*", paths=fixed(program, fix_in(tmp_path, isa))).functions
    }
    assert {"raised", "__wrap_fsync"} == after.keys() - before.keys()
    assert {name for name, refusal in after.items() if refusal} <= {name for name in before if before[name]}


@pytest.mark.parametrize("home", ["below", "file"])
def test_the_programs_own_unwinder_starts_from_a_probe_in_a_patch(tmp_path, home):
    source, flags = (
        FIXTURES / "unwinding/interrupted.cpp",
        ("-O2", "-pthread", "-fnon-call-exceptions", "-DSAMPLES=300"),
    )
    program = build(tmp_path / "interrupted", source, *flags, *with_sdt(tmp_path))
    text = "long __real_probed_leaf(long); long __wrap_probed_leaf(long n) { return __real_probed_leaf(n) + 1; }"
    patches = [Insert(address, "nop") for address in addresses_in(program, "probed_outer", "ret")]
    with (
        running_patched(home, program, patches, [fix_object(tmp_path, text)]) as target,
        markpatch.trace(functions=["probed_*"], pid=target.pid, where="duration > 10s"),
    ):
        print("walking", file=target.process.stdin, flush=True)
        assert target.process.stdout.readline() == "walked, 0 lost\n"
