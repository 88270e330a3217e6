"""Finds the signs in a function's code that its compiler took one call to leave some memory alone."""

import functools
from collections.abc import Callable

from markpatch.analysis.graph import Node
from markpatch.analysis.memory_accesses import FunctionAccesses, MemorySpan, parts_of
from markpatch.arch.neutral import BOUND, FLAGS, SP, Expr, Instruction, Load, Op, Transfer
from markpatch.arch.scratch import Registers

# Among the registers that hold a value: it is a constant or has decided a branch; it is on the stack; in other memory.
BUILT_IN, SPILLED, _COPIED = "built in", "spilled", "copied"

# Tells whether a call may store to the memory, or with False, whether it may load from it.
CallEffects = Callable[[Instruction, bool], bool]


class HeldValue:
    """Follows one location through one function."""

    def __init__(self, function: FunctionAccesses, location: MemorySpan, touches: CallEffects) -> None:
        self._function, self._graph, self._location, self._touches = function, function.graph, location, touches

    def _loads(self, node: Node) -> bool:
        return any(map(self._location.overlaps, self._function.at[node.address].loads))

    def _stores(self, node: Node) -> bool:
        return any(map(self._location.overlaps, self._function.at[node.address].stores))

    def _is_touching_call(self, node: Node, is_store: bool) -> bool:
        instruction = self._graph.instructions[node]
        return instruction.transfer is Transfer.CALL and self._touches(instruction, is_store)

    def holders_at(self, call: Node) -> Registers:
        """Return what holds the value, or something made from it, if every path to a call has loaded or stored it."""
        return self._holders.get(call) or Registers()

    @functools.cached_property
    def _holders(self) -> dict[Node, Registers | None]:
        """What holds the value before each instruction, or None where some path knows nothing of it."""
        if not any(self._loads(node) or self._stores(node) for node in self._graph.instructions):
            return {}
        before: dict[Node, Registers | None] = dict.fromkeys(self._graph.entries)
        waiting = list(before)
        while waiting:
            if (node := waiting.pop()) not in self._graph.instructions:
                continue
            after = self._after(node, before[node])
            for successor in self._graph.successors.get(node, ()):
                known = before.get(successor, after)
                merged = None if known is None or after is None else known | after
                if successor not in before or merged != known:
                    before[successor] = merged
                    waiting.append(successor)
        return before

    def _after(self, node: Node, holders: Registers | None) -> Registers | None:
        instruction, loads, stores = self._graph.instructions[node], self._loads(node), self._stores(node)
        if holders is None and not loads and not stores:
            return None
        if self._is_touching_call(node, is_store=True):
            return None
        held = holders or Registers()

        def is_derived(value: Expr | None) -> bool:
            # The lifter shows a use of the flags as an operation without arguments.
            return any(
                (isinstance(part, str) and part in held)
                or (isinstance(part, Load) and loads)
                or (isinstance(part, Op) and not part.arguments and FLAGS in held)
                for part in parts_of(value)
            )

        gained = {register for register, value in instruction.sets if is_derived(value)} - {SP, BOUND}
        if is_derived(instruction.condition):
            gained.add(BUILT_IN)
        for store in instruction.stores:
            if stores and not is_derived(store.value):
                gained |= {BUILT_IN, *(part for part in parts_of(store.value) if isinstance(part, str))}
            elif not stores and is_derived(store.value):
                gained.add(SPILLED if SP in parts_of(store.address) else _COPIED)
        lost = dict(instruction.sets) if instruction.condition is None else {}
        return held.difference(lost) | gained

    def is_only_updated(self, are_used: Callable[[Instruction, Registers], bool]) -> bool:
        """Return whether the loaded value serves for nothing but the next one, as in `count++`.

        `are_used` tells whether any of some registers is used from an instruction on.
        """
        for node in filter(self._loads, self._graph.instructions):
            holders = self._after(node, None) or Registers()
            while self._graph.instructions[node].transfer is Transfer.NEXT and self._graph.successors[node]:
                node = min(self._graph.successors[node])
                if node not in self._graph.instructions:
                    return False
                holders = self._after(node, holders) or Registers()
            if holders & {BUILT_IN, SPILLED, _COPIED} or are_used(self._graph.instructions[node], holders):
                return False
        return True

    def is_reloaded_after(self, call: Node) -> bool:
        """Return whether a load follows a call for which nothing but that call, or `volatile`, can be the reason."""

        def ends(node: Node) -> bool:
            return node == call or self._loads(node) or self._stores(node)

        def is_other_reason(node: Node) -> bool:
            instruction = self._graph.instructions[node]
            is_other = instruction.transfer is Transfer.CALL and instruction.target != callee
            return is_other or self._function.at[node.address].has_unknown_store

        callee = self._graph.instructions[call].target
        following = set(self._graph.reach(call, ends))
        for load in filter(self._loads, following):
            between = following.intersection(self._graph.reach(load, ends, backward=True))
            if not any(is_other_reason(node) for node in between if not ends(node)):
                return True
        return False

    def may_be_stored_late(self, call: Node) -> bool:
        """Return whether a store follows a call with no load between, so that it may stand for one before the call."""

        def ends(node: Node) -> bool:
            return self._loads(node) or self._stores(node) or self._is_touching_call(node, is_store=False)

        if self._is_stored_just_before(call):
            return False
        return any(self._stores(node) and not self._loads(node) for node in self._graph.reach(call, ends))

    def _is_stored_just_before(self, call: Node) -> bool:
        """Return whether a store runs straight into a call, with no other way there."""
        node = call
        for _ in self._graph.instructions:
            earlier = self._graph.predecessors.get(node, [])
            if len(earlier) != 1:
                break
            if self._stores(node := earlier[0]):
                return True
        return False

    def is_wanted_after(self, call: Node, is_handed_to: Callable[[Instruction], bool]) -> bool:
        """Return whether the value that a call leaves is loaded, or is there for a later call that is handed it."""
        following = list(self._graph.reach(call, self._stores))
        instructions = [self._graph.instructions[node] for node in following if node != call]
        return any(map(self._loads, following)) or any(map(is_handed_to, instructions))

    def is_always_stored(self) -> bool:
        """Return whether every path through the function stores all of the location."""

        def fills(node: Node) -> bool:
            instruction = self._graph.instructions[node]
            stores, wanted = self._function.at[node.address].stores, self._location
            if instruction.condition is not None or len(stores) != len(instruction.stores):
                return False
            return any(
                it.base == wanted.base and 0 <= wanted.start - it.start <= it.size - wanted.size for it in stores
            )

        def leaves(node: Node) -> bool:
            instruction = self._graph.instructions[node]
            is_inside = isinstance(instruction.target, int) and instruction.target in self._function.at
            return instruction.transfer in (Transfer.JUMP, Transfer.RETURN) and not is_inside

        return self._graph.why_incomplete is None and not any(map(leaves, self._function.reached_without(fills)))

    def is_unset_at(self, call: Node) -> bool:
        """Return whether nothing on any path to a call can have stored to the location."""
        return not any(
            self._stores(node)
            or self._function.at[node.address].has_unknown_store
            or self._is_touching_call(node, True)
            for node in self._graph.reach(call, lambda _: False, backward=True)
        )
