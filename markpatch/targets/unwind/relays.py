"""Writes unwind rules for relays: long jumps that are placed among a file's own code, for a short jump to reach.

A relay lies in padding or in the place of displaced instructions. A signal can arrive at it, and the rules of the code
around it do not hold there, since it stands for code somewhere else.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from markpatch.arch.cfi import FrameRules, advance, same_value
from markpatch.elf.file import ElfFile
from markpatch.elf.frame_rules import REMEMBER_STATE, RESTORE_STATE, FrameInterpreter, frame_instructions
from markpatch.elf.headers import PT_GNU_EH_FRAME
from markpatch.elf.unwind import DamagedFramesError, Frame, FrameDescription, FrameSearch, UnwindEntry, describe_frame
from markpatch.targets.unwind.frames import with_rules

_PAST_ANY_FUNCTION = 1 << 30


def with_relays(
    elf: ElfFile, entries: list[UnwindEntry], relays: Sequence[FrameRules]
) -> tuple[list[UnwindEntry], list[FrameRules]]:
    """Return a file's entries with rows added for the relays that they cover, and the relays that none covers."""
    if not relays or elf.architecture.unwind_index:
        return entries, []
    changed = {own.entry.address: with_rules(own, rules) for own, rules in _functions_with_relays(elf, relays)}
    search = FrameSearch(elf)
    uncovered = [relay for relay in relays if not search.at(relay.start)]
    return [changed.get(entry.address, entry) for entry in entries], uncovered


def overriding_commons(elf: ElfFile, relays: Sequence[FrameRules]) -> Iterator[tuple[int, UnwindEntry]]:
    """Yield the address of each FDE that covers a jump, and a CIE with which it would have the right rules.

    This is for a running program that has registered its own .eh_frame, which its unwinder searches before it asks us.
    An FDE cannot grow there, but it can be pointed at a CIE that has all of its rules, and that ends past its code.
    """
    if not relays or elf.architecture.unwind_index or elf.segment_of_type(PT_GNU_EH_FRAME):
        return
    for own, rules in _functions_with_relays(elf, relays):
        body = own.common.data[4:] + rules + advance(_PAST_ANY_FUNCTION)
        body += bytes(-len(body) % 4)
        yield own.entry.address, own.common._replace(data=len(body).to_bytes(4, "little") + body)


def _functions_with_relays(elf: ElfFile, relays: Sequence[FrameRules]) -> Iterator[tuple[FrameDescription, bytes]]:
    """Yield each function whose FDE covers a relay, with the rules that it should have."""
    search, covered = FrameSearch(elf), defaultdict(list)
    for relay in sorted(relays):
        if function := search.at(relay.start):
            covered[function].append(relay)
    for function, own_relays in covered.items():
        with contextlib.suppress(DamagedFramesError):
            description = describe_frame(elf, function)
            yield description, rules_with_relays(elf, description, function, own_relays)


def rules_with_relays(elf: ElfFile, description: FrameDescription, function: Frame, relays: list[FrameRules]) -> bytes:
    """Return a function's rules with each relay's own rules in force for the length of that relay.

    `relays` must be in order of address. Raises DamagedFramesError.
    """
    if (description.code_unit, description.data_unit) != (1, -elf.pointer_size):
        raise DamagedFramesError
    pending = list(frame_instructions(description.entry.data[description.head_size :], function.start, 1))
    interpreter, rules, position = FrameInterpreter(description.data_unit), b"", function.start
    for relay in relays:
        while pending and pending[0].address < relay.end:
            instruction = pending.pop(0)
            interpreter.run(instruction)
            address = min(instruction.address, relay.start)
            rules += advance(address - position) + instruction.data
            position = address
        rules += advance(relay.start - position) + bytes([REMEMBER_STATE])
        rules += b"".join(map(same_value, interpreter.state.saved)) + relay.rules
        rules += advance(relay.end - relay.start) + bytes([RESTORE_STATE])
        position = relay.end
    for instruction in pending:
        rules += advance(instruction.address - position) + instruction.data
        position = instruction.address
    return rules
