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


SOURCE = 0x4000_0000
# The bits and the unit of the distance in a long and in a short jump, and where it counts from.
JUMPS = {
    "x86-64": {"jump": (32, 1, 5), "call": (32, 1, 5), "short_jump": (8, 1, 2)},
    "i386": {"jump": (32, 1, 5), "call": (32, 1, 5), "short_jump": (8, 1, 2)},
    "aarch64": {"jump": (26, 4, 0), "call": (26, 4, 0)},
    "arm": {"jump": (24, 4, 8), "call": (24, 4, 8)},
    "thumb": {"jump": (24, 2, 4), "call": (24, 2, 4), "short_jump": (11, 2, 4)},
}


def with_each_bit(bits):
    """Return signed numbers in which each bit is once the only one set, and once the only one clear."""
    alone = [0, *(1 << bit for bit in range(bits - 1)), -(1 << bits - 1)]
    return [*alone, *(~number for number in alone)]


@pytest.mark.parametrize(("isa", "form"), [(isa, form) for isa in JUMPS for form in JUMPS[isa]])
def test_a_branch_template_takes_every_distance_in_its_range(isa, form):
    bits, unit, origin = JUMPS[isa][form]
    encoder = ENCODERS[isa]

    def encode(units):
        return getattr(encoder, form)(SOURCE, SOURCE + origin + unit * units, *[isa] * (form == "call"))

    for units in with_each_bit(bits):
        (branch,) = lift(isa, encode(units), SOURCE)
        assert (branch.code, branch.condition) == (encode(units), None)
        assert branch.mnemonic in (("call", "bl") if form == "call" else ("jmp", "b"))
        assert (int(branch.operands.lstrip("#"), 0) - SOURCE - origin - unit * units) % (1 << 32) == 0
        assert encoder.is_long_jump(branch.code) == (form == "jump")
    if bits == 8 * encoder.isa.pointer_size:  # Addresses wrap around, so it reaches all of them.
        return
    for units in (1 << bits - 1, -(1 << bits - 1) - 1):
        with pytest.raises(CannotEncodeError, match="out of branch range"):
            encode(units)


@pytest.mark.parametrize(("isa", "mode", "source"), [("arm", "thumb", 0), ("thumb", "arm", 0), ("thumb", "arm", 2)])
def test_a_call_into_the_other_mode(isa, mode, source):
    for units in with_each_bit(22):
        target = SOURCE + 4 * units
        (call,) = lift(isa, ENCODERS[isa].call(SOURCE + source, target, mode), SOURCE + source)
        assert (call.mnemonic, call.target) == ("blx", target)


@pytest.mark.parametrize("isa", ["x86-64", "i386"])
def test_a_conditional_jump_keeps_its_condition(isa):
    for condition in range(16):
        (short,) = lift(isa, bytes([0x70 | condition, 0x10]), 0x1000)
        (moved,) = lift(isa, ENCODERS[isa].relocate(short, SOURCE), SOURCE)
        assert moved.text == short.text


@pytest.mark.parametrize(
    "code",
    [
        "488d05 11223344",
        "803d 11223344 00",
        "66813d 11223344 3344",
        "c705 05050505 05050505",
        "48c705 00000000 00000000",
    ],
)
def test_an_operand_that_counts_from_rip_keeps_its_address(code):
    """In the last two, the immediate looks like the displacement."""
    (old,) = lift("x86-64", bytes.fromhex(code), SOURCE)
    (new,) = lift("x86-64", ENCODERS["x86-64"].relocate(old, SOURCE + 0x1234), SOURCE + 0x1234)
    assert (new.mnemonic, new.sets, new.stores) == (old.mnemonic, old.sets, old.stores)


def test_an_address_is_formed_from_any_page_and_offset():
    for number, distance in enumerate(with_each_bit(33)):
        register, target = number % 31, (1 << 40) + distance
        page, add = disassemble("aarch64", ENCODERS["aarch64"].address_into(register, 1 << 40, target), 1 << 40)
        assert (page.mnemonic, page.operands) == ("adrp", f"x{register}, #{target & -0x1000:#x}")
        assert add.operands.startswith(f"x{register}, x{register}, #")
        assert int(add.operands.rpartition("#")[2], 0) == target & 0xFFF


def test_a_return_address_is_formed_at_any_distance():
    for distance in with_each_bit(21):
        (call,) = lift("aarch64", bytes.fromhex("00000094"), SOURCE + distance - 4)
        (line,) = disassemble("aarch64", ENCODERS["aarch64"].restore_return_address(call, SOURCE), SOURCE)
        assert str(line) == f"adr x30, #{call.end:#x}"


@pytest.mark.parametrize("isa", ["arm", "thumb"])
def test_an_address_is_formed_from_two_halves(isa):
    for number, distance in enumerate(with_each_bit(32)):
        register, name = [(0, "r0"), (1, "r1"), (6, "r6"), (12, "ip"), (14, "lr")][number % 5]
        low, high, add = disassemble(isa, ENCODERS[isa].address_into(register, SOURCE, SOURCE + distance), SOURCE)
        assert [line.mnemonic for line in (low, high, add)] == ["movw", "movt", "add"]
        assert {line.operands.partition(",")[0] for line in (low, high, add)} == {name}
        assert set(add.operands.split(", ")) == {name, "pc"}
        formed = int(high.operands.partition("#")[2], 0) << 16 | int(low.operands.partition("#")[2], 0)
        assert (add.address + 2 * add.size + formed - SOURCE - distance) % (1 << 32) == 0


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
