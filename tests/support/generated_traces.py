"""Traces every function of a generated program, and compares the trace with what the program itself has counted.

The guests run this too, so it imports nothing of the tests' own.
"""

import re
import subprocess
from collections import Counter, defaultdict
from typing import NamedTuple

import markpatch


class Account(NamedTuple):
    """What a program has counted of one function."""

    is_static: int
    calls: int
    self_tail_calls: int  # These are not among `calls`, since a compiler may make a loop of them.
    abandoned: int  # This many calls were left by longjmp.
    results: int  # A caller has seen the results of this many calls, which had this sum.
    result_sum: int


def compare_with_own_counts(path, is_stripped=False):
    """Require the same output as without a trace, and the program's own counts. Return the trace's notices."""
    plain, traced, recording = (path.with_name(f"{path.name}.{suffix}") for suffix in ("plain", "traced", "recording"))
    subprocess.run([path, plain], check=True)
    recorded = markpatch.record(functions=["*"], command=[path, traced], output=recording)
    assert (recorded.status, recorded.dropped, traced.read_text()) == (0, 0, plain.read_text())

    with markpatch.trace(input=recording) as trace:
        events = [event for event in trace if re.match(r"f\d", event.marker)]
    counts, results = Counter(event.marker for event in events), _results_by_function(events)
    rows = {row.name: row for row in markpatch.stat(input=recording).rows}
    refused = re.findall(r"cannot trace the function '(\w+)'", "\n".join(recorded.notices))
    for name, *numbers in map(str.split, plain.read_text().splitlines()[1:]):
        account, entries, returned = Account(*map(int, numbers)), counts[f"{name}:entry"], results[name]
        seen = f"{name}: {entries} entries and {len(returned)} returns, for {account}"
        if name in refused or not account.calls or (is_stripped and account.is_static):
            assert (entries, returned) == (0, []), seen
            continue
        assert entries in (account.calls, account.calls + account.self_tail_calls), seen
        assert len(returned) == entries - account.abandoned, seen
        assert (rows[name].count, rows[name].unfinished) == (len(returned), account.abandoned), f"{seen}: {rows[name]}"
        # A static function may return nothing, where the compiler has told its callers the result.
        if account.results == len(returned) and None not in returned and not account.is_static:
            assert sum(returned) % (1 << 32) == account.result_sum, seen
    return recorded.notices


def _results_by_function(events):
    """Return the result of each return, by function. Calls must nest, but for those that longjmp abandons."""
    stack, results = [], defaultdict(list)
    for event in events:
        name, _, boundary = event.marker.partition(":")
        if boundary == "entry":
            stack.append(name)
            continue
        while stack and stack[-1] != name and stack[-1].endswith(("_bail", "_risky")):
            stack.pop()
        assert stack[-1:] == [name], f"{name} returns inside {stack[-3:]}"
        results[stack.pop()].append(event.args[0])
    return results
