"""Named patches go into a running process and come out again, when no thread is inside the code that changes."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.service import Service, build_plugin, build_service, mappings_of, patches_in
from support.tools import cli, exhaustive, go_build
from support.tracing import code_of, eventually, finish

import markpatch
from markpatch import Bytes, Insert, Replace
from markpatch.targets.process.live_patches import switching
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import blocked_call
from markpatch.targets.process.target import ProcessTarget

NEW_LIMIT = Replace("limit", "mov eax, 40; add eax, 2")
BOTH_STEPS = Insert("first_step", "add eax, 3000"), Insert("second_step", "sub eax, 2000")
OLD, NEW, WRONG = range(3)


@pytest.fixture(scope="module", params=["x86_64", "i386"])
def any_program(request, tmp_path_factory):
    return build_service(tmp_path_factory.mktemp("service"), isa=request.param)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_service(tmp_path_factory.mktemp("service"))


@pytest.fixture
def service(program):
    with Service(program) as running:
        yield running


@pytest.fixture
def short_wait(monkeypatch):
    """Shorten the wait, for a test in which the moment never comes."""
    monkeypatch.setattr(switching, "WAIT", 0.1)


@pytest.fixture
def long_wait(monkeypatch):
    """Lengthen the wait, for threads that have the lowest priority on a machine that may be busy."""
    monkeypatch.setattr(switching, "WAIT", 120)


def test_a_patch_is_listed_and_reverted(service):
    before, pid = code_of(service.pid), service.pid
    result = cli("patch", "--pid", pid, "--at", "limit", "--replace", NEW_LIMIT.asm)
    assert (result.status, f"process {pid}: patched" in result.err, service("limit")) == (0, True, 42)
    listed = json.loads(cli("list", "--json", "--pid", pid).out)
    assert [file["patches"] for file in listed["files"]] == [[{"name": "limit", "places": ["limit"]}]]
    assert not [line for line in mappings_of(pid) if line.split()[1].startswith("rwx")]
    assert cli("revert", "limit", "--pid", pid).status == 0
    assert (service("limit"), patches_in(pid), code_of(pid)) == (10, {}, before)


def test_patches_stand_side_by_side_and_leave_in_any_order(any_program):
    with Service(any_program) as service:
        before = code_of(service.pid)
        service.patch(NEW_LIMIT, name="limit")
        service.patch(Insert("first_step", "add eax, 100"), name="first")
        service.patch(Replace("second_step", "sub eax, 0xfff0"), Bytes("motto", b"n"), name="second")
        assert [service("limit"), service("outer"), service("motto")] == [42, 121, ord("n")]
        with pytest.raises(markpatch.RefusedError, match="has a patch named 'limit' already"):
            service.patch(NEW_LIMIT, name="limit")
        with pytest.raises(markpatch.RefusedError, match="the patch 'first' has changed the same code"):
            service.patch(Insert("first_step", "inc eax"), name="again")
        service.revert("first")
        assert patches_in(service.pid) == {"limit": ["limit"], "second": ["second_step", "motto"]}
        with pytest.raises(markpatch.RefusedError, match="no patch named 'first'; it has 'limit', 'second'"):
            service.revert("first")
        service.revert("limit")
        assert [service("limit"), service("outer")] == [10, 21]
        service.revert("second")
        assert [service("outer"), service("motto"), code_of(service.pid)] == [5, ord("o"), before]


def test_a_dry_run_shows_the_plan_and_changes_nothing(service):
    before = mappings_of(service.pid), code_of(service.pid)
    result = cli("patch", "--pid", service.pid, "--at", "limit", "--replace", NEW_LIMIT.asm, "--dry-run")
    assert "mov eax, 0xa" in result.out
    assert "add eax, 2" in result.out
    assert (mappings_of(service.pid), code_of(service.pid)) == before


def test_a_variable_that_the_program_has_changed_keeps_its_value(service):
    service.patch(Bytes("quota", "09 00 00 00"), name="more")
    assert service("quota") == 9
    service.revert("more")
    assert service("quota") == 7
    service.patch(Bytes("quota", "09 00 00 00"), name="more")
    service("quota", 8)
    assert list(patches_in(service.pid)) == ["more"]
    assert "has changed quota since" in service.revert("more").notices[0]
    assert (service("quota"), patches_in(service.pid)) == (8, {})


@pytest.mark.parametrize(
    ("command", "function"), [("block", "await_request"), ("loop", "event_loop"), ("handler", "interrupted")]
)
@pytest.mark.parametrize("others", [(), ("--at", "limit", "--insert", "nop")])
def test_a_thread_that_stays_inside_is_named(any_program, short_wait, command, function, others):
    with Service(any_program) as service:
        thread, before = service.start(command), code_of(service.pid)
        arguments = "patch", "--pid", service.pid, "--at", function, "--insert", "nop", *others
        result = cli(*arguments)
        assert result.status == 2
        assert f"thread {thread} is in {function}" in result.err
        assert (code_of(service.pid), patches_in(service.pid)) == (before, {})
        assert cli(*arguments, "--no-wait").status == 0
        assert f"thread {thread} is in {function}" in cli("revert", function, "--pid", service.pid).err
        assert service("wake") > 0
        service.revert(function)
        assert code_of(service.pid) == before


def test_a_return_address_that_is_only_left_over_is_no_obstacle(any_program):
    with Service(any_program) as service:
        service.start("stale")
        service.patch(Insert("long_gone", "nop"), NEW_LIMIT)
        assert (service("limit"), service("wake")) == (42, 1)


def test_one_place_goes_in_under_threads_that_nearly_always_sleep_there(service, long_wait):
    service("naps")
    service.patch(Insert("nap", "nop"))
    assert list(patches_in(service.pid)) == ["nap"]


def test_bytes_never_go_under_a_return_address(service, short_wait):
    """Even --no-wait cannot have a call return into the middle of an instruction."""
    thread = service.start("loop")
    with Process(service.pid) as process:
        file = process.modules()[0].file
    (symbol,) = file.symbols.named("event_loop")
    with pytest.raises(markpatch.RefusedError, match=f"thread {thread} is in event_loop"):
        service.patch(Bytes("event_loop", b"\x90" * (symbol.size - 1) + b"\xc3"), wait=False)
    assert service("wake") == 1


@pytest.mark.parametrize("rounds", [3, exhaustive(10)])
def test_two_places_switch_together_under_busy_threads(service, long_wait, rounds):
    service("busy")
    sizes = set()
    for _ in range(rounds):
        service.patch(*BOTH_STEPS, name="both")
        assert service("outer") == 1005
        service.revert("both")
        sizes.add(sum(" r-xp " in line for line in mappings_of(service.pid)))
    service.patch(*BOTH_STEPS, name="both")
    eventually(lambda: service("count", NEW))
    assert (service("count", WRONG), len(sizes)) == (0, 1)


def test_children_inherit_a_patch_and_earlier_ones_get_it(service):
    earlier, other = service("fork"), service.start("fork", "sleep")
    eventually(lambda: os.readlink(f"/proc/{other}/exe").endswith("sleep") and blocked_call(other, other))
    outcome = service.patch(NEW_LIMIT, children=True)
    assert outcome.processes == (service.pid, earlier)
    assert f"process {other}" in outcome.notices[0]
    later = service("fork")
    assert [service("child", earlier), service("child", later), list(patches_in(later))] == [342, 342, ["limit"]]
    markpatch.revert("limit", pid=later)
    assert [service("child", later), service("limit")] == [310, 42]
    service.revert("limit", children=True)
    assert [service("child", earlier), service("limit")] == [310, 10]


def test_several_processes_are_all_patched_or_none(program, service, short_wait, monkeypatch):
    patches, fill = [NEW_LIMIT, Insert("await_request", "nop")], ProcessTarget.fill_regions
    with Service(program) as other:
        other.start("block")
        with pytest.raises(markpatch.RefusedError, match="no process was changed"):
            markpatch.patch(None, patches, pid=[service.pid, other.pid])
        other("wake")

        def fail_in_other(target):
            if target.process.pid == other.pid:
                raise markpatch.RefusedError("no memory")
            fill(target)

        monkeypatch.setattr(switching, "WAIT", 30)
        with monkeypatch.context() as failing:
            failing.setattr(ProcessTarget, "fill_regions", fail_in_other)
            with pytest.raises(markpatch.RefusedError, match=rf"(?s)no memory.*{service.pid}: .* taken out again"):
                markpatch.patch(None, patches, pid=[service.pid, other.pid])
        assert [service("limit"), other("limit")] == [10, 10]
        markpatch.patch(None, patches, pid=[service.pid, other.pid])
        assert [service("limit"), other("limit")] == [42, 42]


def test_a_name_in_two_libraries_needs_a_module_and_a_reopened_one_has_no_patch(service, tmp_path):
    second, triple = build_plugin(tmp_path / "libsecond.so"), Insert("plugin_scale", "lea edi, [rdi + 2 * rdi]")
    service("open", second)
    with pytest.raises(
        markpatch.RefusedError, match=r"is in 2 modules, lib\w+.so, lib\w+.so; choose one with --module"
    ):
        service.patch(triple)
    with pytest.raises(markpatch.RefusedError, match=r"none of its modules matches 'libthird\*'"):
        service.patch(triple, module="libthird*")
    for _ in range(2):
        service.patch(triple, module="libsec*")
        assert [service("opened"), service("twice")] == [36, 4]
        service("close")
        service("open", second)
        assert (service("opened"), patches_in(service.pid)) == (4, {})


def test_a_run_time_address_is_a_place(service):
    with Process(service.pid) as process:
        module = process.modules()[0]
        address = module.bias + module.file.symbols.named("limit")[0].value
    service.patch(Replace(address, "mov eax, 11"))
    assert service("limit") == 11


@pytest.mark.parametrize("is_traced_first", [False, True])
@pytest.mark.parametrize("is_reverted_first", [False, True])
def test_a_trace_of_another_function_and_a_patch_leave_each_other_alone(service, is_traced_first, is_reverted_first):
    before = code_of(service.pid)
    if not is_traced_first:
        service.patch(NEW_LIMIT)
    with markpatch.trace(functions=["price"], pid=service.pid) as trace:
        if is_traced_first:
            service.patch(NEW_LIMIT)
        with pytest.raises(markpatch.RefusedError, match="end the trace"):
            service.patch(Insert("price", "nop"))
        assert [service("limit"), service("price", 1)] == [42, 100]
        if is_reverted_first:
            service.revert("limit")
        service("price", 2)
        assert len(finish(trace)) >= 2
    if not is_reverted_first:
        assert service("limit") == 42
        assert sum(page != before[at] for at, page in code_of(service.pid).items()) > 1  # The hooks have stayed.
        service.revert("limit")
    assert code_of(service.pid) == before


@pytest.mark.parametrize("rounds", [2, exhaustive(5)])
def test_the_tool_may_be_killed_at_any_moment(service, long_wait, rounds):
    before, chance = code_of(service.pid), random.Random(rounds)
    service("busy")
    script = f"""
import markpatch
from markpatch import Insert
while True:
    markpatch.patch(None, {BOTH_STEPS}, name="both", pid={service.pid})
    print(flush=True)
    markpatch.revert("both", pid={service.pid})
"""
    for _ in range(rounds):
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as tool:
            tool.stdout.readline()
            time.sleep(chance.uniform(0, 0.3))
            tool.kill()
        with Process(service.pid, writable=True):  # This waits for the helper, which has the same lock.
            result = service("outer")
        assert (result, list(patches_in(service.pid))) in ((5, []), (1005, ["both"]))
        assert cli("revert", "both", "--pid", service.pid).status == (0 if result == 1005 else 2)
    service.patch(*BOTH_STEPS, name="both")
    service.revert("both")
    assert service("count", WRONG) == 0
    # The hooks for unwinders stay while a thread is in the patch's code, and any later revert removes them.
    eventually(lambda: cli("revert", "both", "--pid", service.pid) and code_of(service.pid) == before, 120)


def test_a_patch_that_is_half_in_is_shown_and_can_be_reverted(service):
    """That is left only if markpatch and its helper are both killed between two writes."""
    edits = service.patch(*BOTH_STEPS, name="both").edits
    last = [edit for edit in edits if edit.old][-1]
    with Process(service.pid, writable=True) as process:
        process.write(last.offset, last.old)
    assert "only a part of the patch 'both'" in cli("list", "--pid", service.pid).err
    service.revert("both")
    assert service("outer") == 5


@pytest.mark.exhaustive
def test_go_code_is_refused(tmp_path):
    text = 'package main\nimport "os"\nfunc main() { for { os.Stdin.Read([]byte{0}); os.Stdout.WriteString("1\\n") } }'
    (tmp_path / "main.go").write_text(text)
    go_build("-o", "main", "main.go", cwd=tmp_path)
    with Service(tmp_path / "main") as service, pytest.raises(markpatch.RefusedError, match="Go code"):
        service.patch(Insert("main.main", "nop"), wait=False, ignore_copies=True)


def test_a_stopped_process_stays_stopped(service):
    os.kill(service.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, service.pid, os.WSTOPPED)
    service.patch(NEW_LIMIT, *BOTH_STEPS)
    eventually(lambda: "T (stopped)" in Path(f"/proc/{service.pid}/status").read_text())
    os.kill(service.pid, signal.SIGCONT)
    assert service("limit") == 42


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["file", "--pid", "99999999"], "either a FILE or --pid"),
        ([], "give a FILE, or --pid"),
        (["--pid", "99999999", "-o", "out"], "takes neither -o nor --in-place"),
        (["file", "--dry-run", "--no-wait"], "--no-wait is for the process that --pid names"),
        (["--pid", "99999999"], "there is no such process"),
    ],
)
def test_options_that_do_not_fit(arguments, message):
    for result in (cli("patch", *arguments, "--at", "f", "--insert", "nop"), cli("revert", "name", *arguments)):
        assert (result.status, message in result.err) == (2, True)
