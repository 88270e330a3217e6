"""A program's own unwinder passes through added code: for backtraces, exceptions and cancellation."""

import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.objects import instructions
from support.processes import Target, native
from support.tools import (
    FIXTURES,
    ISAS,
    binutil,
    build,
    build_text,
    capture,
    check,
    compiler,
    exhaustive,
    launcher,
    need,
    switched_on,
    with_sdt,
)
from support.tracing import code_of, program, run_traced

import markpatch
from markpatch.analysis.unwinder_code import UnwinderCode
from markpatch.arch.neutral import Transfer
from markpatch.elf.opening import open_linked
from markpatch.targets.process.modules import Module, Process
from markpatch.targets.process.unwinding import lookups

TRIALS = "walking\nthrowing\ncancelling\n"
OUTCOMES = ["walked, 0 lost", "caught 7 and 7, 1 cleaned", "20 cleaned"]
# 32-bit Arm's own tables do not hold at a function's first instruction, and libgcc loses the mode after a signal.
TRIALS_THAT_WORK_UNPATCHED = {"arm": 2, "thumb": 1}


def interrupted(directory, isa, *flags):
    flags = "-O2", "-pthread", "-fnon-call-exceptions", *with_sdt(directory), *flags
    loader = [] if any(flag.startswith("-static") and flag != "-static-libgcc" for flag in flags) else native(isa)
    return build(directory / "interrupted", FIXTURES / "unwinding/interrupted.cpp", *flags, *loader, isa=isa)


def outcomes(path, isa, trials=TRIALS):
    """qemu delivers a signal only between blocks of code, so each instruction is made one."""
    emulator = [] if isa in ("x86_64", "i386") else [*launcher(isa), "-singlestep"]
    result = capture(*emulator, path, input=trials)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


def answers(target, trials=TRIALS):
    print(trials, end="", file=target.process.stdin, flush=True)
    return [target.process.stdout.readline().strip() for _ in trials.splitlines()]


FILES = [
    *((isa, "-pie") for isa in ISAS),
    ("x86_64", "-static"),
    *(exhaustive(isa, mode) for isa in ISAS[1:] for mode in ("-static", "-no-pie")),
]


@pytest.mark.parametrize(("isa", "mode"), FILES)
def test_probes_in_a_file(isa, mode, tmp_path):
    """The second extension moves the tables that the first has written."""
    path = switched_on(interrupted(tmp_path, isa, mode), "app:leaf", "app:load", probe="ignorer")
    markpatch.enable(path, "app:outer", "app:catcher", probe="ignorer", in_place=True)
    trials = TRIALS.splitlines(keepends=True)[: TRIALS_THAT_WORK_UNPATCHED.get(isa)]
    assert outcomes(path, isa, "".join(trials)) == OUTCOMES[: len(trials)]


@pytest.mark.parametrize(("isa", "mode"), FILES)
def test_an_exception_from_a_probe_in_a_file(isa, mode, tmp_path):
    path = switched_on(interrupted(tmp_path, isa, mode), "app:leaf", probe="thrower")
    assert outcomes(path, isa, "probe\n") == ["caught 9, 1 cleaned"]


def fence_everywhere(path, isa, functions):
    listing = "".join(check(binutil("objdump", isa), f"--disassemble={name}", path) for name in functions)
    addresses = [int(digits, 16) for digits in re.findall(r"^ +([0-9a-f]+):\t(?!.*\.word)", listing, re.MULTILINE)]
    fenced = []
    for address in addresses:
        try:
            markpatch.fence(path, before=[*fenced, address], dry_run=True)
        except markpatch.RefusedError:
            continue
        fenced.append(address)
    assert len(fenced) > len(addresses) / 4
    markpatch.fence(path, before=fenced, in_place=True)


@pytest.mark.parametrize("isa", ISAS[:4])
def test_a_fault_in_a_moved_instruction_reaches_the_handlers_of_its_function(isa, tmp_path):
    path = interrupted(tmp_path, isa, "-pie")
    fence_everywhere(path, isa, ["probed_load", "probed_catcher"])
    assert outcomes(path, isa, "throwing\n") == OUTCOMES[1:2]


CALLS = {
    "x86_64": "push rdi; push rdi; call thrower; pop rdi; pop rdi",
    "i386": "sub esp, 16; call thrower; add esp, 16",
    "aarch64": "str x0, [sp, #-16]!; bl thrower; ldr x0, [sp], #16",
    **dict.fromkeys(["arm", "thumb"], "push {r0, r1}; bl thrower; pop {r0, r1}"),
}


@pytest.mark.parametrize("kind", ["linked", "object"])
@pytest.mark.parametrize("isa", ISAS)
def test_an_exception_from_a_call_in_a_patch_passes_one_function_and_is_caught_in_the_next(isa, kind, tmp_path):
    """The patch is in the one, and then in the other."""
    built = interrupted(tmp_path, isa, *(["-c", "-fPIE"] if kind == "object" else ["-pie"]))
    for function in "calling", "probed_outer":
        code = {place: it for place, it in instructions(built, function).items() if it and ".cold" not in place}
        calls = [place for place, it in code.items() if it.transfer is Transfer.CALL]
        place = calls[isa == "i386" and function == "calling"]  # there the first finds the GOT
        patched = tmp_path / f"{function}.o"
        # On 32-bit Arm nothing can pop a patch's own pushes on the way to a handler in the same function.
        code = "bl thrower" if isa in ("arm", "thumb") and function == "calling" else CALLS[isa]
        markpatch.patch(built, [markpatch.Insert(place, code)], output=patched)
        if kind == "object":
            check(*compiler(isa, cxx=True), patched, "-pthread", *native(isa), "-o", patched := tmp_path / function)
        assert outcomes(patched, isa, "probe\n") == ["caught 9, 1 cleaned"]


# The push and the pop are too short for a long jump, and no neighbour can move with them.
CRAMPED = r"""
__asm__(".text\n .globl cramped\n .type cramped, @function\n cramped: .cfi_startproc\n"
        "1: push %rbx\n .cfi_adjust_cfa_offset 8\n .cfi_offset %rbx, -16\n push %rbp\n .cfi_adjust_cfa_offset 8\n"
        "2: pop %rbp\n .cfi_adjust_cfa_offset -8\n pop %rbx\n .cfi_adjust_cfa_offset -8\n .cfi_restore %rbx\n"
        "ret\n .cfi_endproc\n .size cramped, . - cramped\n"
        ".globl lender\n .type lender, @function\n lender: .cfi_startproc\n sub $40, %rsp\n .cfi_adjust_cfa_offset 40\n"
        "movabs $1, %rax\n movabs $2, %rax\n add $40, %rsp\n .cfi_adjust_cfa_offset -40\n ret\n .cfi_endproc\n"
        ".size lender, . - lender\n" PADDING ".section .data.rel.ro, \"aw\"\n .quad 2b\n .text");
extern "C" void cramped();
#define probed_outer(round) (cramped(), probed_outer(round))
"""


@pytest.mark.parametrize(
    ("where", "place"), [*itertools.product(["file", "process"], ["neighbour", "padding"]), ("object", "padding")]
)
def test_a_signal_at_a_long_jump_that_a_short_one_leads_to(where, place, tmp_path):
    padding = r'".nops 16\n"' if place == "padding" else '""'
    text = (FIXTURES / "unwinding/interrupted.cpp").read_text()
    start, end = text.index("OPAQUE void work"), text.index("static uintptr_t pc_of")
    source = tmp_path / "cramped.cpp"
    source.write_text(text[:start] + CRAMPED + text[start:end] + "#undef probed_outer\n" + text[end:])
    flags = "-O2", "-pthread", "-fnon-call-exceptions", f"-DPADDING={padding}", *with_sdt(tmp_path)
    path = build(tmp_path / "cramped", source, *flags, *(["-c", "-DLINKED_IN=1"] if where == "object" else []))
    if where != "process":
        edits = markpatch.fence(path, before=["cramped"], in_place=True).edits
        assert any(edit.new.startswith(b"\xeb") for edit in edits)
        if where == "object":
            check(*compiler(cxx=True), path, "-pthread", "-o", path := tmp_path / "linked")
        assert outcomes(path, "x86_64", "walking\n") == OUTCOMES[:1]
        return
    with Target(path, user=None) as target, markpatch.trace(functions=["cramped"], pid=target.pid):
        assert answers(target, "walking\n") == OUTCOMES[:1]


PROCESSES = [
    ("x86_64", "-pie"),
    ("i386", "-pie"),
    ("x86_64", "-static"),
    exhaustive("i386", "-static"),
    exhaustive("x86_64", "-static-libgcc -static-libstdc++"),
]


@pytest.mark.parametrize(("isa", "flags"), PROCESSES)
def test_a_trace_of_functions_probes_and_markers(isa, flags, tmp_path):
    with Target(interrupted(tmp_path, isa, *flags.split()), user=None) as target:
        code = code_of(target.pid)
        with markpatch.trace("app:*", "own", functions=["probed_leaf", "probed_outer"], pid=target.pid) as trace:
            assert answers(target) == OUTCOMES
        assert (trace.notices, code_of(target.pid).items() >= code.items()) == ([], True)


@pytest.mark.parametrize(("isa", "mode"), [("x86_64", "-static"), exhaustive("i386", "-static-pie")])
def test_a_trace_of_a_stripped_static_process(isa, mode, tmp_path):
    with Target(interrupted(tmp_path, isa, mode, "-s"), user=None) as target:
        code = code_of(target.pid)
        with markpatch.trace("app:*", "own", pid=target.pid) as trace:
            assert answers(target) == OUTCOMES
        assert (trace.notices, code_of(target.pid).items() >= code.items()) == ([], True)


BACKTRACE = """#include <unwind.h>
static _Unwind_Reason_Code visit(struct _Unwind_Context *context, void *data) { return context == data; }
int main(void) { return _Unwind_Backtrace(visit, 0); }"""
# An unwinder for a C library that has no _dl_find_object finds the tables in this way.
ITERATING = """#define _GNU_SOURCE
#include <link.h>
static int visit(struct dl_phdr_info *info, size_t size, void *data) {
    return size && info->dlpi_phdr[*(int *)data].p_type == PT_GNU_EH_FRAME;
}
int main(int count, char **words) { return words && dl_iterate_phdr(visit, &count); }"""


@pytest.mark.parametrize(
    ("isa", "key"),
    [
        *((isa, lookups.FIND_OBJECT) for isa in ISAS[:3]),
        *((isa, lookups.ITERATE) for isa in ISAS[:3]),
        ("thumb", lookups.SEARCH_INDEX),
    ],
    ids=lambda value: getattr(value, "name", value).split()[-1],
)
def test_a_lookup_is_recognized_without_symbols(isa, key, tmp_path):
    path = build_text(tmp_path, ITERATING if key is lookups.ITERATE else BACKTRACE, "-O2", "-static", isa=isa)
    named = lookups.lookup_functions(open_linked(str(path))[0])
    check(binutil("strip", isa), path, "-o", tmp_path / "stripped")
    stripped = open_linked(str(tmp_path / "stripped"))[0]
    if key is lookups.ITERATE:
        assert UnwinderCode(stripped).iterate_phdr() == named[key]
    else:
        assert lookups.lookup_functions(stripped) == {key: named[key]}


@pytest.mark.parametrize("isa", ISAS[:2])
def test_probes_that_are_enabled_in_a_process(isa, tmp_path):
    with Target(interrupted(tmp_path, isa), user=None) as target:
        code = code_of(target.pid)
        markpatch.enable_process(target.pid, "app:*", probe="ignorer")
        assert answers(target) == OUTCOMES
        markpatch.enable_process(target.pid, "app:leaf", probe="thrower")
        markpatch.disable_process(target.pid, "app:outer", "app:load", "app:catcher")
        assert answers(target, "probe\n") == ["caught 9, 1 cleaned"]
        markpatch.disable_process(target.pid, "app:leaf")
        assert code_of(target.pid).items() >= code.items()


def test_a_process_whose_c_library_has_been_deleted(tmp_path, monkeypatch):
    """Only root can open such a file, which the tool is here kept from doing."""
    library = Path(shutil.copy(check("gcc", "-print-file-name=libc.so.6").strip(), tmp_path))
    paths = Module._paths
    monkeypatch.setattr(Module, "_paths", lambda module: (it for it in paths(module) if "map_files" not in it))
    with Target(interrupted(tmp_path, "x86_64"), user=None, env={"LD_LIBRARY_PATH": tmp_path}) as target:
        library.unlink()
        code = code_of(target.pid)
        with markpatch.trace(functions=["probed_leaf", "probed_load"], pid=target.pid) as trace:
            assert answers(target) == OUTCOMES
        assert any("libc.so.6" in notice and "cannot be opened" in notice for notice in trace.notices)
        assert code_of(target.pid).items() >= code.items()


def test_a_process_whose_lookup_cannot_be_hooked_is_refused(tmp_path):
    """The test plays another tracer, which has put a breakpoint on a function that the program never calls."""
    path = program(tmp_path, "int main(void) { ANSWER(hit(n)) }", kind="static")
    lookup = lookups.lookup_functions(open_linked(str(path))[0])[lookups.FIND_OBJECT]
    with Target(path, user=None) as target:
        with Process(target.pid, writable=True) as process, process.writing("breakpoints"):
            process.write(lookup, 32 * b"\xcc")
        code = code_of(target.pid)
        with pytest.raises(markpatch.RefusedError, match="could not pass through added code"):
            markpatch.trace("app:ev", pid=target.pid)
        assert (code_of(target.pid) == code, target.ask()) == (True, ("ok", []))


LISTING = """#include <link.h>
static int count(struct dl_phdr_info *info, size_t size, void *modules) { return ++*(int *)modules * 0; }
int main(void) { int modules = 0; hit(1); dl_iterate_phdr(count, &modules); return modules; }"""


@pytest.mark.parametrize("kind", ["dynamic", "musl"])
def test_a_program_that_lists_its_libraries_sees_no_more_than_before(kind, tmp_path):
    """With musl, `hit` is a nop and a `ret` right before `_fini`, whose symbol has the wrong size."""
    path = program(tmp_path, LISTING, kind=kind)
    events, trace = run_traced("app:ev", path)
    assert (len(events), trace.status) == (1, capture(path).returncode)


def test_the_lookups_themselves_can_be_traced(tmp_path):
    with Target(interrupted(tmp_path, "x86_64"), user=None) as target:
        with markpatch.trace(functions=["probed_load", "_dl_find_object@libc.so*"], pid=target.pid) as trace:
            assert answers(target, "throwing\n") == OUTCOMES[1:2]
            trace.stop()
            names = {event.marker for event in trace}
        assert names >= {"probed_load:entry", "_dl_find_object:entry"}


STEPPING = """
import gdb
gdb.execute("break *probed_leaf")
gdb.execute("continue")
gdb.execute("delete")
while (frame := gdb.newest_frame()).name() != "probed_outer":
    names = []
    while frame and len(names) < 20:
        names.append(frame.name() or "??")
        frame = frame.older()
    print("@", *names)
    gdb.execute("nexti" if names[0] == "markpatch_begin" else "stepi", to_string=True)
gdb.execute("detach")
"""


@pytest.mark.parametrize("isa", ISAS[:2])
def test_gdb_unwinds_from_each_instruction_of_code_that_is_added_to_a_process(isa, tmp_path):
    need("gdb")
    (tmp_path / "stepping.py").write_text(STEPPING)
    with Target(interrupted(tmp_path, isa), user=None) as target:
        markpatch.enable_process(target.pid, "app:leaf", probe="ignorer")
        send = f"{sys.executable} -c 'print(\"probe\")' >/proc/{target.pid}/fd/0"
        options = "-nx", "-batch", "-p", target.pid, f"-ex=shell {send}", "-ex=source stepping.py"
        printed = capture("gdb", *options, cwd=tmp_path, stdin=subprocess.DEVNULL).stdout
    stacks = [line.split()[1:] for line in printed.splitlines() if line.startswith("@")]
    assert {"markpatch_moved_probed_leaf", "markpatch_probe_app_leaf", "markpatch_enter"} <= {it[0] for it in stacks}
    assert [names for names in stacks if names[-3:] != ["probed_outer", "calling", "main"]] == []
