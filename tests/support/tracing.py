"""Programs with probes, and what a trace must leave of a process."""

import json
import re
import time

import markpatch
from markpatch.targets.process.modules import Process
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import HEADER, EventType, EventTypes, parse
from markpatch.tracing.events.stacks import StackNames
from markpatch.tracing.events.text import _word
from markpatch.tracing.output.json_lines import JsonWriter
from markpatch.tracing.output.lines import TextWriter
from markpatch.tracing.output.timeline import TimelineWriter
from support.module_code import with_shared_module_code
from support.processes import native
from support.tools import FIXTURES, build_text, need, run_compiler, with_sdt

HEADERS = """errno fcntl dlfcn pthread sched setjmp signal spawn stdio stdlib string time unistd sys/mman
    sys/prctl sys/resource sys/sdt sys/stat sys/syscall sys/wait"""
HEAD = "#define _GNU_SOURCE\n" + "".join(f"#include <{name}.h>\n" for name in HEADERS.split())
HEAD += """
__attribute__((noinline, unused)) static int hit(int n) { STAP_PROBE1(app, ev, n); return n * n + 7; }
#define ANSWER(...) for (int n = 0; getchar() != EOF; n++) { (void)n; __VA_ARGS__; puts("ok"); fflush(stdout); }
"""
MARKERS = "#include <markpatch.h>\n"  # only where it is used, since it takes most of a small program's time to compile
KINDS = {
    "dynamic": [],
    "static": ["-static"],
    "stripped-static": ["-static", "-s"],
    "static-pie": ["-static-pie"],
    "musl": [],
    "static-musl": ["-static"],
    "i386": native("i386"),
    "asan": ["-fsanitize=address"],
    "tsan": ["-fsanitize=thread"],
}


def program(directory, text, *flags, kind="dynamic", name="program"):
    """Build C text for a key of KINDS. HEAD goes first unless the text starts with a comment."""
    flags = [
        "-O2",
        "-pthread",
        "-Wno-unused-result",
        "-Wno-unused-parameter",
        *with_sdt(directory),
        *KINDS[kind],
        *flags,
    ]
    if not text.startswith("/*"):
        text = HEAD + MARKERS * bool(re.search(r"\bMARK", text)) + text
    if "musl" not in kind:
        return build_text(directory, text, *flags, name=name, isa="i386" if kind == "i386" else "x86_64")
    need("musl-gcc")
    (directory / f"{name}.c").write_text(text)
    command = with_shared_module_code(["musl-gcc", *markpatch.cflags(), directory / f"{name}.c", *flags])
    run_compiler(*command, "-o", directory / name)
    return directory / name


def spinner(directory, kind):
    """Build fixtures/tracing/spinner.c, whose threads hit probes without pause."""
    text = (FIXTURES / "tracing/spinner.c").read_text()
    return program(directory, text, f"-I{FIXTURES}/tracing", kind=kind)


def run_traced(patterns, *command, **options):
    """Trace a command to its end. Returns the events and the trace."""
    with markpatch.trace(*patterns.split(), command=command, **options) as trace:
        events = list(trace)
    return events, trace


def finish(trace):
    """Stop a trace, and return its remaining events."""
    trace.stop()
    return list(trace)


def texts(events):
    """Return each event's text."""
    return [event.text for event in events]


def parsed(output):
    """Return the JSON records among some lines of output."""
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"schema"')]


def code_of(pid):
    """Return every page that a process can execute, by address, apart from anonymous memory."""
    with Process(pid) as process:
        code = [it for it in process.mappings if "x" in it.permissions and (it.inode or it.path == "[vdso]")]
        return {at: process.read(at, 4096) for it in code for at in range(it.start, it.end, 4096)}


def address_space(pid):
    """Return the total size of a process's mappings."""
    with Process(pid) as process:
        return sum(it.end - it.start for it in process.mappings)


def has_buffers(pid):
    """Return whether a process has trace buffers mapped."""
    with open(f"/proc/{pid}/maps") as file:
        return "markpatch-trace" in file.read()


def eventually(condition, seconds=30):
    """Wait until `condition` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


WRITERS = {"text": TextWriter, "json": JsonWriter, "perfetto": TimelineWriter}


class GivenEventTypes(EventTypes):
    """Event types that a test gives by catalog index, with no traced process behind them."""

    def __init__(self, given_types):
        super().__init__()
        self.given = given_types

    def look_up(self, entry):
        return self.given.get(entry)

    def stack(self, frames):
        return StackNames().stack(frames)

    def batch(self, data, starts_before=1 << 20):
        """Return the batch of events in the bytes of a ring."""
        parsed = parse(data, starts_before, self, 1, 1)
        return Batch(self, parsed.events, parsed.event_count)

    def batch_of(self, events):
        """Return a batch that holds these events in the order given."""
        packed = []
        for time_ns, pid, tid, marker, format, args in events:
            known = (
                entry
                for entry, event_type in self.given.items()
                if (event_type.name, event_type.format) == (marker, format)
            )
            entry = next(known, len(self.given))
            self.given.setdefault(entry, EventType.of_marker(marker, format))
            values = b"".join(map(_word, args)) + b"".join(it for it in args if isinstance(it, bytes))
            values += bytes(-len(values) % 8)
            record = HEADER.pack(HEADER.size + len(values), entry, time_ns) + values
            packed.append(parse(record, 1, self, pid, tid).events)
        return Batch(self, b"".join(packed), len(packed))


def slices(records):
    """Return a timeline's slices as (name, start, end), paired by position as a viewer pairs them."""
    stacks, found = {}, []
    for record in records:
        stack = stacks.setdefault((record["pid"], record["tid"]), [])
        if record["ph"] == "B":
            stack.append(record)
        elif record["ph"] == "E":
            begin = stack.pop()
            assert begin["name"] == record["name"]
            found.append((begin["name"], begin["ts"], record["ts"]))
    assert not any(stacks.values())
    return sorted(found)


def rows_of(statistics):
    """Return the rows of some statistics by name, or by name and key if there is a key."""
    return {(row.name, *row.key) if row.key else row.name: row for row in statistics.rows}
