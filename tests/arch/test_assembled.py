"""The encoders' tables hold what keystone assembles, and what is made from them is right for every register."""

import itertools

import pytest

from markpatch.arch.assembler import start_assembler
from markpatch.arch.code import ENCODERS, disassemble, lift
from markpatch.arch.encoder import CannotEncodeError


@pytest.fixture(scope="module")
def assemble():
    with start_assembler() as assembler:
        yield assembler.fixed


@pytest.mark.parametrize("isa", ENCODERS)
def test_the_table_is_current(isa, assemble):
    """If it is not, run `python -m markpatch.arch.assembler`."""
    table = ENCODERS[isa].table
    assert table == {text: assemble(isa, text).hex() for text in table}
    assert set(ENCODERS[isa].barriers.values()) <= table.keys()


def test_bytes_that_mean_something_else_are_refused():
    with pytest.raises(CannotEncodeError, match="does not decode as it was meant"):
        ENCODERS["aarch64"].with_operand_bits("br x0", 1 << 5, "br x2")


def instruction(assemble, isa, text):
    return lift(isa, assemble(isa, text), 0x1000)[0]


@pytest.mark.parametrize(
    ("isa", "name", "pairs", "bases", "offsets"),
    [
        ("aarch64", "stp", ["x1, x30", "xzr, x7", "w3, w4", "d0, d31", "q5, q6"], ["x9", "sp"], [-32, -16, 0, 240]),
        ("arm", "strd", ["r0, r1", "sl, fp"], ["r2", "ip", "sp"], [-200, -4, 0, 248]),
        ("thumb", "strd", ["r0, r5", "ip, lr"], ["r2", "sb", "sp"], [-200, -4, 0, 1020]),
    ],
)
def test_the_halves_of_a_pair_store_what_it_did(isa, name, pairs, bases, offsets, assemble):
    for pair, base, offset in itertools.product(pairs, bases, offsets):
        whole = instruction(assemble, isa, f"{name} {pair}, [{base}, #{offset:#x}]")
        halves = [lift(isa, ENCODERS[isa].split_store(whole, index), 0)[0] for index in (0, 1)]
        assert [(half.stores[0].size, half.stores[0].value) for half in halves] == [
            (store.size, store.value) for store in whole.stores
        ]
        assert halves[0].stores[0].address == whole.stores[0].address


def test_every_register_can_be_loaded_with_acquire(assemble):
    for value, base in zip([f"x{n}" for n in range(31)], [*(f"x{n}" for n in range(30, 0, -1)), "sp"], strict=True):
        plain = instruction(assemble, "aarch64", f"ldr {value}, [{base}]")
        assert ENCODERS["aarch64"].with_ordering(plain) == assemble("aarch64", f"ldar {value}, [{base}]")


@pytest.mark.parametrize(
    ("isa", "code", "moved", "address"),
    [
        ("thumb", "0248", "ldr r0, [r1]", 0x100C),
        ("thumb", "5ff808c0", "ldr.w ip, [r0]", 0xFFC),
        ("thumb", "9ff90430", "ldrsb.w r3, [r0]", 0x1008),
        ("thumb", "dfe90201", "ldrd r0, r1, [r2, #8]", 0x1004),
        ("thumb", "1fed020b", "vldr d0, [r0, #-8]", 0x1004),
        ("thumb", "fc44", "add ip, r0", 0x1004),
        ("thumb", "02a3", "mov r3, r0", 0x100C),
        ("thumb", "aff20809", "mov sb, r0", 0xFFC),
        ("arm", "0f009fe5", "ldr r0, [r1, #0xf]", 0x1008),
        ("arm", "03309fe7", "ldr r3, [r0, r3]", 0x1008),
        ("arm", "0f2082e0", "add r2, r2, r0", 0x1008),
        ("arm", "0f00a0e1", "mov r0, r1", 0x1008),
    ],
)
def test_a_spare_register_stands_for_the_program_counter(isa, code, moved, address):
    at = 0x2000
    lines = disassemble(isa, ENCODERS[isa].relocate(lift(isa, bytes.fromhex(code), 0x1000)[0], at), at)
    _push, low, high, add, rebased, _pop = lines
    distance = int(high.operands.partition("#")[2], 0) << 16 | int(low.operands.partition("#")[2], 0)
    assert (str(rebased), add.address + 2 * add.size + distance & 0xFFFFFFFF) == (moved, address)
