"""Python's view of every record that it shares with C, held against the compiled headers."""

import re
import struct

import pytest
from support.tools import ISAS, ROOT, build_text, isa_name

from markpatch.arch import ISAS as ISA_REGISTRY
from markpatch.arch import stubs
from markpatch.arch.code import CALL_SITES, STUBS
from markpatch.markers import records
from markpatch.targets.process import scratch_regions as rooms

each_abi = pytest.mark.parametrize("isa", ISAS[:4])


def fields_of(layout, record, names):
    """Where a struct.Struct puts each of the named fields, and how wide it is."""
    places, offset = [], 0
    for count, code in re.findall(r"(\d*)([a-zA-Z])", layout.format):
        for item in [count + code] if code in "sx" else [code] * int(count or 1):
            size = struct.calcsize(f"<{item}")
            if code != "x":
                places.append((offset, size))
            offset += size
    facts = {}
    for name, (offset, size) in zip(names.split(), places, strict=True):
        facts[f"offsetof(struct {record}, {name})"] = offset
        facts[f"sizeof ((struct {record} *)0)->{name}"] = size
    return facts


def whole(layout, record, names):
    return {f"sizeof(struct {record})": layout.size, **fields_of(layout, record, names)}


def offsets(record, **fields):
    return {f"offsetof(struct {record}, {name})": offset for name, offset in fields.items()}


def assert_compiled(facts, header, isa, directory):
    text = f"#include <{header}>\n#include <link.h>\n#include <stddef.h>\n"
    text += "".join(f'_Static_assert({left} == {right}, "{left}");\n' for left, right in facts.items())
    assert build_text(directory, text, "-c", "-D_GNU_SOURCE=", f"-I{ROOT}/c_src", isa=isa).exists()


@each_abi
def test_the_headers_own_copies_of_the_loaders_records(isa, tmp_path):
    facts = {
        "sizeof(struct markpatch_segment)": "sizeof(ElfW(Phdr))",
        **offsets("markpatch_segment", size="offsetof(ElfW(Phdr), p_memsz)", address="offsetof(ElfW(Phdr), p_vaddr)"),
        **offsets("markpatch_loaded", segment_count="offsetof(struct dl_phdr_info, dlpi_phnum)"),
    }
    assert_compiled(facts, "markpatch.h", isa, tmp_path)


@each_abi
def test_a_patched_probe(isa, tmp_path):
    facts = {
        **{name: getattr(stubs, name) for name in ("NO_REGISTER", "STACK_POINTER", "FIRST_VECTOR")},
    }
    assert_compiled(facts, "dispatcher/dispatcher.h", isa, tmp_path)


FRAME_POINTERS = {"x86_64": "rbp", "i386": "ebp", "aarch64": "x29", "arm": "fp", "thumb": "fp"}


@each_abi
def test_the_tracing_agent(isa, tmp_path):
    facts = {
        **offsets("trace_session", shared=0),
        "MACHINE_SAVED_FP": STUBS[isa_name(isa)].saved(FRAME_POINTERS[isa]).offset,
        "AGENT_CODE_OFFSET": rooms.CODE_OFFSET,
    }
    assert_compiled(facts, "tracing_agent/tracing_agent.h", isa, tmp_path)


@each_abi
def test_the_numbers_of_system_calls(isa, tmp_path):
    """Against the kernel's own headers: those that Python has, and those of the C."""
    threads = ISA_REGISTRY[isa_name(isa)].architecture.threads
    spellings = {"mmap": "mmap" if "64" in isa else "mmap2", "sigprocmask": "rt_sigprocmask", "prlimit": "prlimit64"}
    facts = {f"__NR_{spellings.get(name, name)}": number for name, number in threads.calls._asdict().items()}
    header = (ROOT / f"c_src/include/markpatch/arch/{isa_name(isa)}.h").read_text()
    for name in re.findall(r"MACHINE_(\w+) \d+$", header.partition("MACHINE_CONTROL_BLOCK")[0], re.MULTILINE):
        facts[f"MACHINE_{name}"] = f"__NR_{spellings.get(name.lower(), name.lower())}"
    assert len(facts) >= len(threads.calls) + 29
    sites = CALL_SITES[isa_name(isa)]
    named = {**sites.watched, **sites.timed_waits, "munlock": sites.munlock, "mremap": sites.mremap}
    facts |= {f"__NR_{name}": number for name, number in named.items()}
    widths = ["", "32"] if "64" not in isa else [""]
    for macro, calls in (
        ("USER", "setuid setreuid setresuid"),
        ("OTHER", "setfsuid setgid setregid setresgid setfsgid"),
    ):
        numbers = re.search(rf"MACHINE_{macro}_ID_CALLS (.*)", header)[1].split(", ")
        names = [f"__NR_{call}{width}" for call in calls.split() for width in widths]
        assert len(set(numbers)) == len(names)
        facts |= {f"({' || '.join(f'{name} == {number}' for number in numbers)})": 1 for name in names}
    assert_compiled(facts, "shared/machine.h>\n#include <asm/unistd.h", isa, tmp_path)


def test_a_field_in_the_wrong_place_is_found(tmp_path):
    swapped = whole(records.MODULE, "markpatch_module", "format records_end records phase")
    with pytest.raises(AssertionError, match=r"assertion failed: .offsetof\(struct markpatch_module, records_end"):
        assert_compiled(swapped, "markpatch.h", "x86_64", tmp_path)


@each_abi
def test_the_drain_compiles(isa, tmp_path):
    sources = ">\n#include <".join(f"drain/{path.name}" for path in sorted((ROOT / "c_src/drain").glob("*.c")))
    assert_compiled({}, sources, isa, tmp_path)
