"""Compiled functions that are too short for a jump, or that start with a call, take patches and probes."""

import re

import pytest
from support.auditing import rules
from support.processes import Target
from support.tools import binutil, build, build_text, check, cli, exhaustive, run, switched_on
from support.tracing import code_of, program, run_traced, texts

import markpatch
from markpatch import Insert, Replace
from markpatch.targets.process import modules

APART = "__attribute__((noipa))"
RETURN_ONE = {"x86_64": "mov eax, 1; ret", "i386": "mov eax, 1; ret", "thumb": "movw r0, #1; bx lr"}


@pytest.mark.parametrize("body", ["return 0;", '__asm__ volatile("" : "=r"(n)); return n;'], ids=["zero", "empty"])
@pytest.mark.parametrize("isa", RETURN_ONE)
def test_the_last_function_of_the_code_is_replaced_and_survives_strip(isa, body, tmp_path):
    text = f"int last(void); int main() {{ return last() + 2; }} {APART} int last(void) {{ int n; (void)n; {body} }}"
    path = build_text(tmp_path, text, "-O2", isa=isa)
    markpatch.patch(path, [Replace("last", RETURN_ONE[isa])], in_place=True)
    check(binutil("strip", isa), path)
    assert run(path, isa=isa).returncode == 3


def test_a_probe_in_a_function_of_two_bytes(tmp_path):
    text = f"""long count = 5; {APART} void report(void) {{ STAP_PROBE1(app, count, count); }}
    {APART} int after(int n) {{ return n; }}
    int main(int n, char **words) {{ count += n; report(); return after(0); }}"""
    path = program(tmp_path, text, "-Os")
    assert run(switched_on(path, "app:count")).stderr == "app:count: 6\n"
    assert texts(run_traced("app:count", path)[0]) == ["6"]


@pytest.mark.parametrize("register", ["bx", exhaustive("si"), exhaustive("ax")])
def test_code_goes_before_a_call_of_the_thunk_that_finds_the_program_counter(register, tmp_path):
    text = f"""int value = 40, get(int);
    __asm__(".text; thunk: mov (%esp), %e{register}; ret; .globl get; .type get, @function; get: push %ebx; push %esi;"
            "call thunk; add $_GLOBAL_OFFSET_TABLE_, %e{register}; mov value@GOTOFF(%e{register}), %eax;"
            "add 12(%esp), %eax; pop %esi; pop %ebx; ret; .size get, . - get");
    int main(void) {{ return get(1); }}"""
    path = build_text(tmp_path, text, isa="i386")
    markpatch.patch(path, [Insert("get+1", "inc dword ptr [esp + 8]")], in_place=True)
    assert run(path, isa="i386").returncode == 42


CALLER = f"""#include <markpatch.h>
static void *seen;
{APART} int callee(void) {{ seen = __builtin_return_address(0); return 4; }}
{APART} int caller(int (*function)(void)) {{ int n = function(); MARK(after, "%d", n); return n + 1; }}
int main(void) {{ return caller(callee) + 16 * (((char *)seen - (char *)caller) & 15); }}"""


def call_in_caller(path, isa):
    listing = check(binutil("objdump", isa), "--disassemble=caller", "--no-show-raw-insn", path)
    addresses = re.search(r"(\w+) <caller>:.*?(\w+):\t(?:call +\*|blx\tr)", listing, re.DOTALL).groups()
    return f"caller+{int(addresses[1], 16) - int(addresses[0], 16)}"


@pytest.mark.parametrize("kind", ["-pie", exhaustive("-c")])
@pytest.mark.parametrize("isa", ["x86_64", "thumb", exhaustive("i386")])
def test_a_short_indirect_call_keeps_its_return_address(isa, kind, tmp_path):
    path = build_text(tmp_path, CALLER, "-Os", kind, isa=isa)

    def status():
        return run(build(tmp_path / "linked", path, isa=isa) if kind == "-c" else path, isa=isa).returncode

    expected = status()
    markpatch.fence(path, before=[call_in_caller(path, isa)], in_place=True)
    assert (status(), rules(path)) == (expected, [])


def test_no_call_is_emulated_in_a_file_that_may_get_a_shadow_stack(tmp_path):
    path = build_text(tmp_path, CALLER, "-Os", "-Wl,-z,shstk")
    status, _, err = cli("fence", path, "--before", call_in_caller(path, "x86_64"), "--dry-run")
    assert (status, "cannot put a barrier" in err) == (2, True)


# One byte lies before the call, so even a short jump at the entry displaces it.
EARLY_CALL = """void outer(void (*)(void)); static void inner(void) {}
__asm__(".text; .type outer, @function; outer: push %rax; call *%rdi; .rept 4; movabs $1, %rax; .endr;"
        "pop %rax; ret; .size outer, . - outer");
int main(void) { ANSWER(outer(inner)) }"""


@pytest.mark.parametrize("sign", [None, "tunable", "status"])
def test_no_call_is_emulated_in_a_process_that_has_a_shadow_stack_forced_on_it(sign, tmp_path, monkeypatch):
    """Few machines have a shadow stack, so the process only shows the signs of one."""
    status_of = modules.status_of
    features = {"x86_Thread_features": "shstk wrss" if sign == "status" else ""}
    monkeypatch.setattr(modules, "status_of", lambda pid: status_of(pid) | features)
    environment = {"GLIBC_TUNABLES": "glibc.cpu.x86_shstk=on"} if sign == "tunable" else {}
    with Target(program(tmp_path, EARLY_CALL, "-fcf-protection=none"), user=None, env=environment) as target:
        code = code_of(target.pid)
        status, _, err = cli("trace", "-f", "outer", "--duration", "1ms", "--pid", target.pid)
        assert (status, "too small" in err) == ((2, True) if sign else (0, False)), err
        assert (code_of(target.pid) == code, target.ask()[0]) == (True, "ok")


def test_a_later_patch_keeps_off_the_code_that_an_empty_function_runs_into(tmp_path):
    text = f"""int count; {APART} void empty(void) {{}} {APART} int next(int n) {{ return n + count; }}
    int main(void) {{ empty(); return next(1); }}"""
    path = build_text(tmp_path, text, "-Os", "-fno-toplevel-reorder")
    markpatch.patch(path, [Insert("empty", "inc dword ptr [rip + count]")], in_place=True)
    status, _, err = cli("patch", path, "--at", "next", "--insert", "inc edi", "--in-place")
    assert (status, "the patch 'empty' has taken it" in err) == (2, True)
    status, _, err = cli("fence", path, "--before", "next", "--in-place")
    assert (status, "runs through here" in err, run(path).returncode) == (2, True, 2)


@pytest.mark.parametrize("level", ["-O0", "-Os", exhaustive("-O2")])
def test_short_functions_of_a_library_are_all_traced(level, tmp_path):
    text = """int getppid(void);
    void idle(void) {} int same(int n) { return n; } void wait(void) { getppid(); }
    void twice(void) { wait(); wait(); } int kept(int n) { wait(); return n; } void rest(void) {} void last(void) {}"""
    text = text.replace("wait", "pause_once")
    library = build_text(tmp_path, text, level, "-shared", "-fPIC", name="libshort.so")
    main = "void idle(void), twice(void), rest(void), last(void); int same(int), kept(int);"
    main += "int main(void) { idle(), twice(), rest(), last(); return same(2) + kept(3); }"
    path = build_text(tmp_path, main, "-Wl,--no-as-needed", str(library))
    calls = ["idle", "twice", "pause_once", "pause_once", "rest", "last", "same", "kept", "pause_once"]
    events, trace = run_traced("", path, functions=[f"{name}@libshort" for name in set(calls)])
    assert trace.status == 5
    for ending in (":entry", ":return"):
        assert sorted(e.marker for e in events if e.marker.endswith(ending)) == sorted(f"{c}{ending}" for c in calls)


@pytest.mark.parametrize("level", ["-O0", exhaustive("-Os")])
def test_a_function_is_traced_at_any_offset_from_the_end_of_a_page(level, tmp_path):
    offsets = range(1, 13)
    text = f"{APART} int callee(int n) {{ return n + 1; }}"
    for offset in offsets:
        text += f'__asm__(".text; ud2; .balign 4096, 0xcc; .fill 4096 - {offset}, 1, 0xcc");'
        text += f"{APART} int across{offset}(int n) {{ return callee(n) + n * {1000 + offset}; }}"
    text += "int main(void) { return " + " + ".join(f"across{offset}(0)" for offset in offsets) + "; }"
    path = program(tmp_path, text, level, "-fno-toplevel-reorder", "-fno-reorder-functions", "-falign-functions=1")
    events, trace = run_traced("", path, functions=[f"across{offset}" for offset in offsets])
    assert (trace.status, len(events)) == (len(offsets), 2 * len(offsets))


def test_a_function_that_starts_with_a_short_call_is_traced_despite_a_shadow_stack(tmp_path):
    text = f"""{APART} int one(void) {{ return 1; }} {APART} int outer(int (*inner)(void)) {{ return inner() + 1; }}
    int main(void) {{ return outer(one); }}"""
    path = program(tmp_path, text, "-fcf-protection", "-Wl,-z,shstk")
    events, trace = run_traced("", path, functions=["outer"])
    assert (trace.status, [event.marker for event in events]) == (2, ["outer:entry", "outer:return"])
