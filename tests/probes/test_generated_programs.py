"""A differential test: with every function traced, a generated program prints the same, and we count what it counts.

To try more programs, set MARKPATCH_SEEDS to a range such as 100-200. Each seed is then built in one way.
"""

import itertools
import os
import random
import re
from collections import Counter, defaultdict

import pytest
from support.generated_programs import generate, read_accounts
from support.processes import native
from support.tools import build_text, check, exhaustive_if
from support.tracing import rows_of

import markpatch

LEVELS = ["-O0", "-O1", "-O2", "-O3", "-Os"]
POSITIONS = ["-fPIE -pie", "-fno-pie -no-pie"]
EXTRAS = [
    *3 * [""],
    "-fcf-protection=full",
    "-fno-asynchronous-unwind-tables",
    "-fno-omit-frame-pointer -fstack-protector-all",
    "-mcmodel=large",
    "-fno-plt -ffunction-sections",
]


def cases():
    """Yield a seed with an instruction set, a compiler and its flags, for each program that is to be tried."""
    if seeds := os.environ.get("MARKPATCH_SEEDS"):
        first, last = map(int, seeds.split("-"))
        for seed in range(first, last + 1):
            choose = random.Random(seed).choice
            isa, extra = choose(["x86_64", "x86_64", "i386"]), choose(EXTRAS)
            flags = f"{choose(LEVELS)} {choose(POSITIONS)} {'' if isa == 'i386' and 'cmodel' in extra else extra}"
            yield seed, isa, choose(["gcc", "gcc", "clang", "clang14"]), flags
        return
    for seed, (cc, level, position) in enumerate(itertools.product(["gcc", "clang"], LEVELS, POSITIONS)):
        yield exhaustive_if(level != "-O2", seed, "x86_64", cc, f"{level} {position}")
    for seed, (cc, position) in enumerate(itertools.product(["gcc", "clang"], POSITIONS), 20):
        yield exhaustive_if(True, seed, "i386", cc, f"-O2 {position}")


def results_by_function(events):
    """Return the result of each return, by function. Calls must nest, but for those that longjmp abandons."""
    stack, results = [], defaultdict(list)
    for event in events:
        name, _, boundary = event.marker.partition(":")
        if boundary == "entry":
            stack.append(name)
            continue
        while name.endswith("_guard") and stack[-1].endswith(("_bail", "_risky")):
            stack.pop()
        assert stack.pop() == name
        results[name].append(event.args[0])
    return results


@pytest.mark.parametrize(("seed", "isa", "cc", "flags"), list(cases()))
def test_the_output_and_the_calls_are_the_programs_own(seed, isa, cc, flags, tmp_path, capfd):
    text = generate(seed)
    path = build_text(tmp_path, text, "-w", *flags.split(), *native(isa), isa=isa, cc=cc)
    printed, recording = check(path), tmp_path / "recording"
    recorded = markpatch.record(functions=["*"], command=[path], output=recording)
    assert (recorded.status, recorded.dropped, capfd.readouterr().out) == (0, 0, printed)

    with markpatch.trace(input=recording) as trace:
        events = [event for event in trace if re.match(r"f\d", event.marker)]
    counts, results = Counter(event.marker for event in events), results_by_function(events)
    rows = rows_of(markpatch.stat(input=recording))
    refused = re.findall(r"cannot trace the function '(\w+)'", "\n".join(recorded.notices))
    for name, account in read_accounts(printed).items():
        entries = counts[f"{name}:entry"]
        if name in refused or not account.calls:
            assert entries == 0, name
            continue
        assert entries in (account.calls, account.calls + account.self_tail_calls), name
        assert len(results[name]) == entries - account.abandoned, name
        assert (rows[name].count, rows[name].unfinished) == (len(results[name]), account.abandoned), name
        # A static function may return nothing, where the compiler has told its callers the result.
        if (
            account.results == len(results[name])
            and None not in results[name]
            and f"static unsigned {name}" not in text
        ):
            assert sum(results[name]) % (1 << 32) == account.result_sum, name
    print(*recorded.notices, sep="\n")
    assert [notice for notice in recorded.notices if "the patch site is too small" not in notice] == []
