"""A scan that runs in the background gives the same answers, also to a child that is forked meanwhile."""

import os

from support.tools import need

from markpatch.analysis.module_scan import scanned_index, start_scanning
from markpatch.elf.opening import open_linked
from markpatch.patching.instructions import CodeMap

POSTGRES = "/usr/lib/postgresql/15/bin/postgres"


def test_the_answers_are_those_of_a_scan_in_the_foreground():
    need(POSTGRES)
    elf, _ = open_linked(POSTGRES)

    def guesses(analysis):
        return scanned_index(analysis).guesses(elf.isa_at(elf.header.entry), range(elf.code_ranges[-1][1]))

    expected = guesses(CodeMap(elf, []).analysis)
    assert len(expected) > 10_000
    start_scanning(asked_at_once := CodeMap(elf, []).analysis)
    assert guesses(asked_at_once) == expected
    start_scanning(forked := CodeMap(elf, []).analysis)
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if guesses(forked) == expected else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
