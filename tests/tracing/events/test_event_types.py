"""A probe's kind and typed fields reach the tool as data, and nothing in a name or a format stands in for them."""

import random

import pytest
from support.tools import cli
from support.tracing import program, run_traced

from markpatch.tracing.buffers.catalog_entries import DAMAGED, decode_entry
from markpatch.tracing.recording.file_format import BlockKind, check_header, notes_in, read_blocks

TYPED = r"""static volatile long sink;
__attribute__((noipa)) short leaf(unsigned char small, double real) { sink += small; sink += real > 1; return -small; }
__attribute__((noipa)) short jumps(unsigned char small, double real) { sink += 2; sink += 3; return leaf(small, real); }
__attribute__((noipa)) void quiet(void *pointer) { sink += 2; sink += !pointer; }
int main(void) {
    errno = 0;
    MARK(own, "%hd %ls %m %Lf", (short)1, L"wide", 2.0L);
    quiet(0);
    return hit(1) + jumps(8, 2.0);
}"""


@pytest.mark.parametrize(("kind", "pointer_size"), [("dynamic", 8), ("i386", 4)])
def test_a_recording_has_the_kind_and_the_fields_of_each_probe(kind, pointer_size, tmp_path):
    path, recording = program(tmp_path, TYPED, "-g", kind=kind), tmp_path / "run.rec"
    probes = "-e", "own", "-e", "app:ev", "-f", "jumps", "-f", "quiet=%2$d", "--where", "arg1 != 99 or pid > 0"
    assert cli("record", *probes, "-o", recording, "--", path).status == 0
    with open(recording, "rb") as file:
        assert check_header(recording, file) == 2
        notes = [notes_in(block) for block in read_blocks(file) if block.kind == BlockKind.NOTES]
    event_types = [each for it in notes for each in it.get("event_types", ())]
    noted = {name: (kind, [[it[2], *it[:2]] for it in fields]) for _, kind, name, _, fields in event_types}
    frame = ["frame", "pointer", pointer_size]
    own = [["arg0", "signed", 2], ["arg1", "wide_string", pointer_size], ["arg2", "errno", 4]]
    assert noted == {
        "own": ("marker", [*own, ["arg3", "long_double", 8]]),
        "app:ev": ("usdt", [["arg0", "signed", 4]]),
        "jumps:entry": ("function_entry", [["arg0", "unsigned", 1], ["arg1", "double", 8], frame]),
        "jumps:return": ("function_return", [["ret", "signed", 2], frame]),
        "quiet:entry": ("function_entry", [["arg0", "unknown", 0], ["arg1", "unknown", 0], frame]),
        "quiet:return": ("function_return", [["ret", "unknown", 0], frame]),
    }
    assert "jumps:return: -8\n" in cli("trace", "-i", recording).out


def test_no_character_of_a_format_changes_the_kind_of_its_probe(tmp_path):
    path = program(tmp_path, r'int main(void) { MARK(odd, "\037>%d\037%p", 5, (void *)16); }')
    events, _ = run_traced("odd", path)
    assert [(event.format, event.args) for event in events] == [("\x1f>%d\x1f%p", (5, 16))]


def test_a_catalog_entry_may_hold_any_bytes():
    good = b'\2f:return\0%d\0[["ret"],["frame"]]\0' + bytes([4, 2, 1, 4, 3, 8])
    assert [field.name for field in decode_entry(good).event_type.fields] == ["ret", "frame"]
    assert {decode_entry(good[:size]) for size in range(1, len(good))} == {None}
    for damaged in good[:-1] + b"\3", good[:-2] + b"\7\x08", good.replace(b",", b"-"), b"\x09" + good[1:]:
        assert decode_entry(damaged) is DAMAGED
    chance = random.Random(5)
    for _ in range(2000):
        data = bytearray(good)
        data[chance.randrange(len(data))] = chance.choice([0, 1, 2, 10, chance.randrange(256)])
        decode_entry(bytes(data))
