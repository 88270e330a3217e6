"""Follows every path through a user's assembly, to learn what it changes without naming it, and how it is left."""

from collections.abc import Iterator

from markpatch.arch.neutral import FLAGS, SP, Expr, Instruction, Load, Op, Transfer, bytes_pushed
from markpatch.arch.sequences import LINK, NO_STATE, RED_ZONE, Sequences, State
from markpatch.classes import NamedTuple
from markpatch.patching.payloads.assembly import WrittenInstruction

_MOST_STEPS = 10_000  # A loop that keeps pushing would have no end of states.


class PathState(NamedTuple):
    """What has happened on one path through the code."""

    changed: State = NO_STATE  # what no longer has the value that it came in with
    given: State = NO_STATE  # what has been sure to get a value, whichever that is
    is_comparison_unused: bool = False  # whether the flags are those of a comparison that nothing has tested
    depth: int = 0  # the bytes that have been pushed
    is_authenticated: bool = False  # whether the signature has been taken off the return address


class CodeExit(NamedTuple):
    """One way out of the code."""

    branch: WrittenInstruction | None  # None for the way on past its end
    state: PathState


class SideEffects:
    """The ways out of a user's code, and what it has done by then."""

    def __init__(self, sequences: Sequences, code: list[WrittenInstruction]) -> None:
        self._sequences = sequences
        self.exits: list[CodeExit] = []
        self.reads = NO_STATE  # what it may read as it came in
        # Whether it would do the same lower on the stack: it uses only what it has pushed itself, and pops all that.
        self.is_self_contained = True
        self._follow(code)

    def _follow(self, code: list[WrittenInstruction]) -> None:
        by_address = {each.instruction.address: each for each in code}
        pending, seen = [(next(iter(by_address), 0), PathState())], set[tuple[int, PathState]]()
        while pending and len(seen) < _MOST_STEPS:
            address, state = step = pending.pop()
            if step in seen:
                continue
            seen.add(step)
            if (written := by_address.get(address)) is None:
                self._leave(None, state)
                continue
            instruction, after = written.instruction, self._after(written, state)
            is_branch = instruction.transfer in (Transfer.JUMP, Transfer.RETURN)
            if written.inner_target is not None:
                pending.append((written.inner_target, after))
            elif is_branch:
                self._leave(written, after._replace(depth=state.depth))
            if instruction.falls_through:
                pending.append((instruction.end, after._replace(depth=state.depth) if is_branch else after))
        self.is_self_contained &= not pending

    def _leave(self, branch: WrittenInstruction | None, state: PathState) -> None:
        self.exits.append(CodeExit(branch, state))
        self.is_self_contained &= state.depth == 0

    def _after(self, written: WrittenInstruction, state: PathState) -> PathState:
        """Return the state after an instruction."""
        instruction, sequences = written.instruction, self._sequences
        use, pushed, flags = sequences.state_use(instruction), bytes_pushed(instruction), sequences.flags
        self.reads |= use.reads - state.given
        self.is_self_contained &= _keeps_to_own_stack(written, state.depth)
        changed, sets = set(state.changed), use.sets | use.may_set
        is_call = instruction.transfer is Transfer.CALL
        if is_call:
            sets |= {LINK} if sequences.has_link_register else NO_STATE
            sets |= flags if written.inner_target is None else NO_STATE
        restored = sets if use.restores else sets & {LINK} if not is_call else NO_STATE
        changed = (changed | sets) - restored
        if (is_call or (pushed > 0 and instruction.stores)) and state.depth < sequences.red_zone_size:
            changed.add(RED_ZONE)
        is_untouched = state.is_comparison_unused and not (use.reads | sets) - {LINK}
        return PathState(
            frozenset(changed),
            state.given | use.sets,
            use.only_compares or is_untouched,
            state.depth + pushed,
            state.is_authenticated or sequences.authenticates(instruction),
        )


def _keeps_to_own_stack(written: WrittenInstruction, depth: int) -> bool:
    """Return whether an instruction uses no more of the stack than the code itself has pushed."""
    instruction = written.instruction
    pushed, results = bytes_pushed(instruction), dict(instruction.sets)
    if instruction.transfer is Transfer.RETURN:
        return isinstance(instruction.target, str | None)  # Otherwise it pops more than its address.
    if instruction.transfer is Transfer.CALL and written.inner_target is not None:
        return False
    if SP in results and (not pushed or instruction.condition is not None or depth + pushed < 0):
        return False
    values = [value for name, value in instruction.sets if name != SP and not (pushed and name == FLAGS)]
    values += [part for store in instruction.stores for part in (store.address, store.value)]
    offsets = [offset for value in [*values, instruction.target or 0] for offset in _stack_offsets(value)]
    if not offsets:
        return bool(pushed) or not _names_stack(instruction)
    return all(offset is not None and -max(pushed, 0) <= offset < depth for offset in offsets)


def _names_stack(instruction: Instruction) -> bool:
    return SP in instruction.operands


def _stack_offsets(value: Expr) -> Iterator[int | None]:
    """Yield the distance from the stack pointer of each address in an expression that counts from it, or None."""
    if value == SP:
        yield 0
    elif isinstance(value, Load):
        yield from _stack_offsets(value.address)
    elif isinstance(value, Op):
        inner = [offset for argument in value.arguments for offset in _stack_offsets(argument)]
        first, last = value.arguments[:1], value.arguments[-1:]
        is_address = value.name in ("add", "sub") and inner and not any(isinstance(each, Load) for each in first + last)
        if not is_address:
            yield from inner
        elif isinstance(last[0], int) and inner[0] is not None:
            yield inner[0] + (last[0] if value.name == "add" else -last[0])
        else:
            yield None
