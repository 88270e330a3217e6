"""A transaction writes a page at a time where that is safe, and undoes what it has written if a write fails."""

import mmap
import os
import subprocess

import pytest

from markpatch.model import Edit
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import DeniedError
from markpatch.targets.process.ptrace.tracee import while_stopped
from markpatch.targets.process.transaction import Transaction


@pytest.fixture
def process():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        os.write(child.stdin.fileno(), b"x")
        child.stdout.read(1)
        with Process(child.pid, writable=True) as opened:
            yield opened
        child.kill()


@pytest.fixture
def writes(monkeypatch):
    """The address and the size of each write from now on."""
    made, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: made.append((at, len(data))) or pwrite(file, data, at))
    return made


def start_of(process, permissions):
    """Return the start of a mapping of at least two pages."""
    large = (mapping for mapping in process.mappings if mapping.end - mapping.start >= 2 * mmap.PAGESIZE)
    return next(mapping.start for mapping in large if mapping.permissions == permissions)


def inverting(process, addresses):
    olds = [process.read(address, 2) for address in addresses]
    return [
        Edit("e", at, at, old, bytes(255 - b for b in old), "", "") for at, old in zip(addresses, olds, strict=True)
    ]


def commit_stopped(process, edits):
    return while_stopped(process.pid, Transaction(process, process.modules(), edits, [], {}).commit)


def test_consecutive_edits_of_one_read_only_page_are_one_write(process, writes):
    start, page = start_of(process, "r--p"), mmap.PAGESIZE
    expected = bytearray(process.read(start, 2 * page))
    edits = inverting(process, [start + offset for offset in (200, 100, 300, page - 1, page + 8, page + 20, 400)])
    assert commit_stopped(process, edits)
    assert [(at - start, size) for at, size in writes] == [(100, 202), (page - 1, 2), (page + 8, 14), (400, 2)]
    for edit in edits:
        expected[edit.offset - start : edit.offset - start + 2] = edit.new
    assert process.read(start, 2 * page) == expected


def test_the_programs_data_between_two_edits_is_not_written(process, writes):
    start = start_of(process, "rw-p")
    assert commit_stopped(process, inverting(process, [start + 100, start + 200]))
    assert writes == [(start + 100, 2), (start + 200, 2)]


@pytest.mark.parametrize("has_trap", [False, True])
def test_another_tracers_trap_between_two_edits_is_not_written(has_trap, process, writes):
    """The edits undo earlier ones, so their own bytes differ from the file too."""
    start = start_of(process, "r-xp")
    for edit in inverting(process, [start + 100, start + 200, *[start + 150] * has_trap]):
        process.write(edit.offset, edit.new)
    writes.clear()
    assert commit_stopped(process, inverting(process, [start + 100, start + 200]))
    assert writes == ([(start + 100, 2), (start + 200, 2)] if has_trap else [(start + 100, 102)])


def test_running_threads_get_one_write_for_each_edit(process, writes):
    start = start_of(process, "r--p")
    assert Transaction(process, process.modules(), inverting(process, [start + 100, start + 200]), [], {}).commit()
    assert writes == [(start + 100, 2), (start + 200, 2)]


def test_nothing_is_written_if_any_old_bytes_have_changed(process, writes):
    start = start_of(process, "r--p")
    edits = inverting(process, [start + 100, start + 200, start + 300])
    process.write(start + 200, edits[1].new)
    assert not commit_stopped(process, edits)
    assert writes == [(start + 200, 2)]


def test_a_failed_write_undoes_the_batches_before_it(process, monkeypatch):
    start, pwrite = start_of(process, "r--p"), os.pwrite
    before = process.read(start, 2 * mmap.PAGESIZE)
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data, at) if at < start + 1000 else 0)
    with pytest.raises(DeniedError, match="cannot be written"):
        commit_stopped(process, inverting(process, [start + 100, start + 200, start + mmap.PAGESIZE]))
    assert process.read(start, 2 * mmap.PAGESIZE) == before
