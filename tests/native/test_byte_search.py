"""The search in C finds what Python's does."""

import random
import sys

from markpatch.elf.opening import open_linked
from markpatch.native.byte_search import find_all, find_in_code


def slowly(data, needle, start, end):
    return [at for at in range(start, end) if data.startswith(needle, at, end)]


def test_random_bytes():
    chance = random.Random(1)
    for _ in range(500):
        alphabet = bytes(range(chance.choice([1, 2, 12])))
        data = bytes(chance.choices(alphabet, k=chance.choice([0, 1, 63, 64, 65, 130, 700])))
        needle = bytes(chance.choices(alphabet, k=chance.randint(1, 4)))
        start, end = chance.randrange(4), max(len(data) + chance.randint(-3, 3), 0)
        assert list(find_all(data, needle, start, end)) == slowly(data, needle, start, end)


def test_the_code_of_a_file():
    elf, _ = open_linked(sys.executable)
    start, end = min(elf.code_ranges, key=lambda bounds: bounds[1] - bounds[0])
    for address in (start, end - 3):
        found = list(find_in_code(elf, needle := elf.read(address, 3)))
        assert address in found
        assert all(elf.is_code(each) and elf.read(each, 3) == needle for each in found)
