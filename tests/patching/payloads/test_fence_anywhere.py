"""fence --before: moved instructions keep their meaning."""

import random

import pytest
from support.objects import instructions_by_address
from support.tools import FIXTURES, ISAS, build, build_text, cli, fixture_build, markers, run

import markpatch
from markpatch.patching.payloads.fences import Fences
from markpatch.targets.file.target import FileTarget

SAMPLE = 300


def accepts(target, addresses):
    try:
        plan = Fences(target.elf, [])
        for address in addresses:
            plan.full_barrier(address)
        plan.steps(target)
    except markpatch.RefusedError:
        return False
    return True


@pytest.mark.exhaustive
@pytest.mark.parametrize(("cc", "flags"), [("gcc", "-O2 -fPIE -pie"), ("clang", "-Os -fno-pie -no-pie")])
@pytest.mark.parametrize("isa", ISAS)
def test_random_instructions(isa, cc, flags, tmp_path):
    """Addresses far enough apart not to share moved instructions are patched, and run, together."""
    program = build(tmp_path / "workload", FIXTURES / "workload.c", *flags.split(), isa=isa, cc=cc)
    expected = run(program, isa=isa).stdout
    target = FileTarget(str(program), None)
    everything = sorted(instructions_by_address(program, ("work_", "main")))
    sample = sorted(random.Random(2006).sample(everything, min(SAMPLE, len(everything))))
    accepted = [address for address in sample if accepts(target, [address])]
    print(f"{isa} {cc}: {len(sample) - len(accepted)} of {len(sample)} refused")
    assert len(sample) >= 200
    assert len(accepted) > 0.8 * len(sample)
    batches = []
    for address in accepted:
        batch = next((batch for batch in batches if address - batch[-1] > (280 if "86" in isa else 32)), None)
        batches.append([address]) if batch is None else batch.append(address)
    for batch in batches:
        markpatch.fence(program, before=batch, output=tmp_path / "fenced")
        result = run(tmp_path / "fenced", isa=isa, timeout=20)
        assert (result.returncode, result.stdout) == (0, expected), [hex(address) for address in batch]


@pytest.mark.parametrize("isa", ISAS)
def test_an_exception_passes_a_fenced_call(isa, tmp_path):
    text = """#include <cstdio>
    struct Noisy { ~Noisy() { std::puts("unwound"); } };
    __attribute__((noinline)) void thrower(int n) { if (n) throw n; }
    extern "C" __attribute__((noinline)) void middle(int n) { Noisy noisy; thrower(n); }
    int main(int n, char **) { try { middle(n); } catch (int) { std::puts("caught"); } }"""
    program = build_text(tmp_path, text, "-O2", suffix=".cpp", isa=isa)
    calls = [a for a, i in instructions_by_address(program, "middle").items() if i.mnemonic in ("call", "bl", "blx")]
    markpatch.fence(program, before=calls, in_place=True)
    assert run(program, isa=isa).stdout == "unwound\ncaught\n"


def test_a_fault_in_a_moved_instruction_can_be_unwound(tmp_path):
    text = """#include <csignal>
    #include <cstdio>
    extern "C" __attribute__((noinline)) int reader(volatile int *p) {
        try { return *p * 12345; } catch (int) { return 7; }
    }
    int main(int, char **v) { std::signal(SIGSEGV, [](int) { throw 1; }); std::printf("%d", reader((int *)v[1])); }"""
    program = build_text(tmp_path, text, "-O2", "-fnon-call-exceptions", suffix=".cpp")
    load = next(a for a, i in instructions_by_address(program, "reader").items() if "[rdi]" in i.operands)
    markpatch.fence(program, before=load, in_place=True)
    assert run(program).stdout == "7"


@pytest.mark.parametrize("isa", ISAS)
def test_a_fenced_file_can_be_fenced_and_switched(isa, tmp_path):
    (program,) = fixture_build(f"{isa}-gcc-bfd-O2-pie-nop", tmp_path)
    site = markers(program)["boot"].sites[0].address
    assert "marker's site" in cli("fence", program, "--before", hex(site), "--dry-run").err
    for function in ("handle", "store_fetch"):
        code = instructions_by_address(program, function)
        entry = min(address for address, i in code.items() if i.mnemonic in ("call", "bl", "blx") and len(i.code) > 3)
        assert cli("fence", program, "--before", hex(entry), "--in-place").status == 0
    assert markpatch.fence(program, before=entry, dry_run=True).edits == ()
    markpatch.enable(program, "boot", in_place=True)
    assert run(program, isa=isa).stderr == "boot: ready\n"


@pytest.mark.parametrize(("offset", "cause"), [(1, "no instruction starts there"), (1 << 30, "no function")])
def test_an_address_that_is_no_instruction(server, offset, cause):
    address = markers(server)["boot"].sites[0].address + offset
    status, _, err = cli("fence", server, "--before", address, "--in-place")
    assert (status, cause in err) == (2, True)
