"""The loops in C that move unwind tables agree with reading each entry, and the check of a copy sees damage."""

import struct

import pytest
from support.extension import load
from support.tools import build_text

from markpatch.elf.unwind import read_entries
from markpatch.targets.unwind.stored_frames import outline_frames, own_entries, read_search_table

SOURCE = """
static void done(int *n) { __builtin_printf("%d", *n); }
int first(int n) { return n + 1; }
int second(int (*f)(int)) { int n __attribute__((cleanup(done))) = 1; return f(n); }
int main(void) { return second(first); }
"""
ELSEWHERE = 0x123450


@pytest.fixture(scope="module")
def elf(tmp_path_factory):
    return load(build_text(tmp_path_factory.mktemp("frames"), SOURCE, "-fexceptions", "-O0"))


def described(entries):
    return [(entry.frame.start, entry.frame.end, entry.frame.handlers) for entry in entries if entry.frame]


def test_a_copy_describes_the_same_code(elf):
    outline = outline_frames(elf)
    assert len(outline.plain) >= 3
    assert any(entry.frame and entry.frame.handlers for entry in outline.others)
    copy = bytes(outline.copy_for(ELSEWHERE))
    assert described(read_entries(copy, ELSEWHERE, elf.pointer_size)) == described(own_entries(elf))
    assert outline.has_same_frames_as(copy, ELSEWHERE, elf.pointer_size)


def test_a_changed_start_or_size_is_seen(elf):
    outline = outline_frames(elf)
    for word in (place + offset for place in outline.plain for offset in (0, 1)):
        copy = outline.copy_for(ELSEWHERE)
        copy[4 * word] ^= 1
        assert not outline.has_same_frames_as(bytes(copy), ELSEWHERE, elf.pointer_size)
    assert not outline.has_same_frames_as(bytes(outline.copy_for(ELSEWHERE)[:-4]), ELSEWHERE, elf.pointer_size)


def test_a_copied_search_table_leads_to_the_moved_entries(elf):
    table, moved, at = read_search_table(elf), outline_frames(elf).addresses, 2 * ELSEWHERE
    added = table.rows[0][0] + 1, 3 * ELSEWHERE
    packed = table.pack_copy(at, moved, ELSEWHERE, [added])
    rows = [(at + code, at + entry) for code, entry in struct.iter_unpack("<ii", packed[12:])]
    assert rows == sorted([added, *((code, entry - moved.start + ELSEWHERE) for code, entry in table.rows)])


def test_a_lost_row_is_seen(elf):
    table = read_search_table(elf)
    assert table.has_functions_of(table)
    assert not table._replace(starts=table.starts[:-1], entries=table.entries[:-1]).has_functions_of(table)
    assert not table._replace(address=table.address + 1).has_functions_of(table)
