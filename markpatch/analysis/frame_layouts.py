"""Works out from a function's code where its frame is, and where it has saved its return address.

This stands in for unwind tables, which a compiler may leave out on an architecture that has a link register.
"""

from markpatch.analysis.program import Function, Program
from markpatch.arch import ISAS
from markpatch.arch.neutral import SP, Expr, Instruction, Load, Op, Transfer
from markpatch.classes import NamedTuple
from markpatch.elf.frame_rules import FrameState

_MOST_STEPS = 20_000


class _Known(NamedTuple):
    """What holds before an instruction. Offsets count from the stack pointer at the function's entry."""

    pointers: dict[str, int]  # the offset that each of these registers holds
    untouched: frozenset[str]  # the registers that still have their caller's values
    saved: dict[str, int]  # where the caller's value of each of these has been stored

    def meet(self, other: "_Known") -> "_Known":
        """Return what holds on both of two ways to an instruction."""
        return _Known(
            dict(self.pointers.items() & other.pointers.items()),
            self.untouched & other.untouched,
            dict(self.saved.items() & other.saved.items()),
        )


def frame_layouts(program: Program, function: Function) -> dict[int, FrameState]:
    """Return the unwind rules at each byte of the instructions for which they are certain."""
    architecture = ISAS[function.isa].architecture
    names = architecture.threads.dwarf_registers
    link = names[architecture.columns.return_address]
    kept = frozenset([link, *architecture.threads.callee_saved])
    layouts: dict[int, FrameState] = {}
    for address, known in _follow(program, function, _Known({SP: 0}, kept, {}), link).items():
        base = next((name for name in (SP, *ISAS[function.isa].frame_registers) if name in known.pointers), None)
        instruction = program.instruction(function.isa, address)
        if instruction is None or base is None or (link not in known.untouched and link not in known.saved):
            continue
        # A call overwrites the link register, so its return address must be found where that was saved.
        if instruction.transfer is Transfer.CALL and link in known.saved:
            known = known._replace(untouched=known.untouched - {link})
        saved = {names.index(name): known.saved.get(name) for name in kept - known.untouched}
        state = FrameState(names.index(base), -known.pointers[base], saved)
        layouts |= dict.fromkeys(range(address, instruction.end), state)
    return layouts


def _follow(program: Program, function: Function, at_entry: _Known, link: str) -> dict[int, _Known]:
    """Return what holds at each instruction to which direct jumps lead from the entry."""
    known, waiting = {function.entry: at_entry}, [function.entry]
    for _ in range(_MOST_STEPS):
        if not waiting:
            return known
        instruction = program.instruction(function.isa, waiting.pop())
        if instruction is None:
            continue
        before = known[instruction.address]
        after = _after(instruction, before, link)
        ways = []
        if instruction.transfer in (Transfer.NEXT, Transfer.CALL):
            ways.append((instruction.end, after))
        if instruction.condition is not None:
            ways.append((instruction.end, before))
        if instruction.transfer is Transfer.JUMP and isinstance(instruction.target, int):
            ways.append((instruction.target, after))
        for address, state in ways:
            merged = known[address].meet(state) if address in known else state
            if address in function and not program.is_data(address) and merged != known.get(address):
                known[address] = merged
                waiting.append(address)
    return {}


def _after(instruction: Instruction, before: _Known, link: str) -> _Known:
    """Return what holds once an instruction has had its effect."""
    pointers, untouched, saved = dict(before.pointers), set(before.untouched), dict(before.saved)
    for store in instruction.stores:
        offset = _offset(store.address, before)
        if isinstance(store.value, str) and store.value in untouched and offset is not None:
            saved.setdefault(store.value, offset)
    for name, value in instruction.sets:
        pointers.pop(name, None)
        untouched.discard(name)
        if (offset := _offset(value, before)) is not None:
            pointers[name] = offset
        elif isinstance(value, Load) and name in saved and saved[name] == _offset(value.address, before):
            untouched.add(name)
            del saved[name]
    if instruction.transfer is Transfer.CALL:
        preserved = ISAS[instruction.isa].preserved_registers
        pointers = {name: offset for name, offset in pointers.items() if name in preserved}
        untouched.discard(link)
    return _Known(pointers, frozenset(untouched), saved)


def _offset(value: Expr, known: _Known) -> int | None:
    """Return the offset in the stack that an expression gives, if that is known."""
    if isinstance(value, str):
        return known.pointers.get(value)
    if isinstance(value, Op) and value.name in ("add", "sub") and len(value.arguments) == 2:
        base, distance = _offset(value.arguments[0], known), value.arguments[1]
        if base is not None and isinstance(distance, int):
            return base + distance if value.name == "add" else base - distance
    return None
