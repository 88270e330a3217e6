"""Data-flow analysis of one function, by abstract interpretation with a worklist.

The control-flow graph and the values are built together, since the targets of indirect jumps depend on the values.
"""

import heapq
import itertools
from collections.abc import Collection, Iterable, Iterator

from markpatch.analysis import calls, conditions
from markpatch.analysis.evaluation import Effects, Evaluator
from markpatch.analysis.graph import NO_EDGE, Edge, Graph, Node
from markpatch.analysis.jump_tables import table_targets
from markpatch.analysis.no_return import NoReturnAnalysis
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.values import UNKNOWN, JumpTable, Kind, PossibleValue, Read, Values, contents, numbers
from markpatch.arch import ISAS
from markpatch.arch.neutral import BOUND, SP, Instruction, Trait, Transfer
from markpatch.classes import NamedTuple, replace

_LONGEST_TAIL = 48  # instructions that are copied for each way into an indirect jump
_DEEPEST_CALL = 4
_MOST_PLACES = 48  # registers and stack slots, past which those that only some paths set are forgotten
_SMALL_CALLEE = 160  # bytes
_LEAST_STEPS, _STEPS_PER_BYTE = 20_000, 6  # the budget, which keeps the time linear in the code's size
_COMPUTED = (Kind.INDEXED, Kind.ENTRY)
_ENTRY_STACK = frozenset([PossibleValue(Kind.STACK, 0)])


class _Activation(NamedTuple):
    """A function on the modelled call stack: the one that is analysed, or a callee that is followed."""

    function: Function
    resume: int | None  # the return address in the caller
    caller: int  # the caller's index among the activations
    depth: int


def analyse(
    analysis: ProgramAnalysis,
    function: Function,
    starts: Iterable[int] = (),
    *,
    follow: Collection[int] = (),
    follow_helpers: bool = False,
    evaluator: Evaluator | None = None,
) -> Graph:
    """Analyse a function, and return its control-flow graph with the effects of each instruction.

    `starts` are instructions that must be covered even if no path to them is found. The callees whose addresses are in
    `follow` become part of the graph. With `follow_helpers`, so do callees that are small or are passed a slot's
    address. An `evaluator` of the caller's can take note of more than the effects.
    """
    analysis.program.forget()
    return _DataflowSolver(analysis, function, follow, follow_helpers, evaluator or Evaluator(analysis)).run(starts)


class _DataflowSolver:
    """Propagates values through the basic blocks of one function until nothing changes."""

    def __init__(
        self,
        analysis: ProgramAnalysis,
        function: Function,
        follow: Collection[int],
        helpers: bool,
        evaluator: Evaluator,
    ) -> None:
        self._analysis = analysis
        self._program = analysis.program
        self._evaluator = evaluator
        self._no_return = NoReturnAnalysis(analysis)
        self._follow, self._follows_helpers = follow, helpers
        self._graph = Graph(function)
        self._frames = [_Activation(function, None, 0, 0)]
        targets = (target for targets in analysis.slot_targets.values() for target in targets)
        self._has_sites = any(target in function for target in targets) if helpers else bool(analysis.slot_targets)
        self._frame_numbers: dict[_Activation, int] = {}
        self._states: dict[Node, Values] = {}  # the values on entry to each block
        self._block_of: dict[Node, Node] = {}
        self._queue: list[Node] = []
        self._queued: set[Node] = set()
        self._at_open_jumps: dict[Node, Values] = {}  # the values at indirect jumps that may have unknown targets
        self._after_calls: Values | None = None  # the union of the values after every call, for exception handlers
        self._tails: dict[int, bool] = {}
        self._covered: set[int] = set()
        self._literals: set[int] = set()
        self._budget = _LEAST_STEPS + _STEPS_PER_BYTE * sum(end - start for start, end in function.ranges)

    def run(self, starts: Iterable[int]) -> Graph:
        """Analyse from the entry, then from any code that was not reached, and return the graph."""
        function = self._graph.function
        state: Values = {SP: _ENTRY_STACK}
        if not function.ranges:  # it starts mid-function, so a frame pointer may be in use
            for index, register in enumerate(ISAS[function.isa].frame_registers, 1):
                state[register] = frozenset([PossibleValue(Kind.STACK, index << 24)])
        self._begin(function.entry, state)
        for address in self._unreached_code():
            self._add_unreached(address)
        for address in starts:
            if address not in self._covered:
                self._add_unreached(address)
        return self._graph

    def _begin(self, address: int, state: Values) -> None:
        """Add an entry point to the graph, and analyse from it."""
        self._graph.entries.append(Node(address, 0))
        self._enter(self._graph.entries[-1], state)
        self._run_to_fixed_point()

    def _unreached_code(self) -> Iterator[int]:
        """Yield the code that no known path reaches: exception handlers, and cases of an unknown table."""
        function, program = self._graph.function, self._program
        if not program.can_sweep(function.isa):
            return
        for start, end in function.ranges:
            for address, instruction in program.sweep(function.isa, start, end).items():
                if instruction is None:
                    self._graph.undecoded.add(address)
                elif address not in self._covered and not instruction.traits & Trait.PADDING:
                    yield address

    def _add_unreached(self, address: int) -> None:
        """Analyse unreached code as a target of the unresolved jumps, or if there are none, as an exception handler."""
        if not self._at_open_jumps:  # an unwinder restores the registers that calls preserve
            state = dict(self._after_calls or {})
            if len(state.get(SP, ())) != 1 or not numbers(state[SP], Kind.STACK):
                state[SP] = frozenset()  # nothing, so that it adds no doubt where this code rejoins the rest
            self._begin(address, state)
            return
        for jump, state in list(self._at_open_jumps.items()):
            self._graph.successors[jump].add(Node(address, 0))
            self._enter(Node(address, 0), state)
        self._run_to_fixed_point()

    def _enter(self, node: Node, state: Values) -> None:
        """Let a state flow into a block, and queue the block if that changes its values."""
        known = self._states.get(node)
        if known is None:
            self._states[node] = dict(state)
            if node in self._block_of:  # it splits a block, whose first half must now flow into it
                self._schedule(self._block_of[node])
        elif not self._merge(known, state):
            return
        self._schedule(node)

    def _merge(self, known: Values, state: Values) -> bool:
        """Join `state` into `known`, and return whether that changed anything."""
        changed = False
        for guarded in conditions.guarded_places(state):
            known.setdefault(guarded, conditions.value_in(known, guarded))
        for place in known.keys() | state.keys():
            old, given = known.get(place, UNKNOWN), state.get(place) or conditions.value_in(state, place)
            if old is given:
                continue
            # A stack slot that only some paths have written is usually dead. There can be one for every marker.
            is_partial = isinstance(place, int) and (place not in known or place not in state)
            is_under_limit = len(known) - (place in known) < _MOST_PLACES
            new = self._evaluator.join(old, given) if is_under_limit or not is_partial else UNKNOWN
            if new != old:
                known[place], changed = new, True
                if new == UNKNOWN and not conditions.is_guarded(place):
                    del known[place]
        return changed

    def _schedule(self, node: Node) -> None:
        if node not in self._queued:
            self._queued.add(node)
            heapq.heappush(self._queue, node)

    def _run_to_fixed_point(self) -> None:
        """Run the queued blocks until none is left, or the budget is used up."""
        while self._queue and self._budget > 0:
            node = heapq.heappop(self._queue)
            self._queued.remove(node)
            self._run_block(node)
        self._graph.gave_up = bool(self._queue)

    def _run_block(self, first: Node) -> None:
        """Evaluate the instructions of one block, and pass the resulting state to its successors."""
        graph, node, state = self._graph, first, dict(self._states[first])
        while instruction := self._instruction(node):
            self._budget -= 1
            self._block_of[node] = first
            graph.instructions[node] = instruction
            if not node.frame:
                self._covered.add(node.address)
            effects = graph.effects[node] = self._evaluator.step(instruction, state)
            if effects.constants_read and ISAS[instruction.isa].has_data_in_code:
                for address, size in effects.constants_read:
                    self._literals.update(range(address, address + size, 2))
            edges = self._successors(node, instruction, effects, state)
            graph.successors[node].update(successor for successor, _ in edges)
            if len(edges) == 1 and edges[0][0].address == instruction.end:
                following, state = edges[0]
                if following not in self._states and self._block_of.get(following, first) == first:
                    node = following
                    continue
            for successor, passed in edges:
                self._enter(successor, passed)
            return

    def _instruction(self, node: Node) -> Instruction | None:
        instruction = self._peek(node.frame, node.address)
        if instruction is None and not self._program.is_data(node.address):
            self._graph.undecoded.add(node.address)
        return instruction

    def _is_inside(self, frame: int, address: int) -> bool:
        """Return whether an address may belong to the function of an activation."""
        function, program = self._frames[frame].function, self._program
        if address in function or program.is_added(address):
            return True
        if not program.elf.is_code(address) or program.is_added(function.entry):
            return False
        # With no symbols, only the start of a known function is surely not part of this one.
        other = program.elf.symbols.function_at(address)
        return other is None and (function.name is None or not program.elf.has_symbol_table)

    def _node(self, source: Node, address: int, frame: int | None = None) -> Node:
        """Return the node for a step from `source` to an address. See `Node` for when an address has several."""
        frame = source.frame if frame is None else frame
        if not self._has_sites or not self._is_tail(frame, address):
            return Node(address, frame)
        if source.via != NO_EDGE and _has_one_successor(self._graph.instructions[source]):
            return Node(address, frame, source.via)
        return Node(address, frame, Edge(source.address, address))

    def _is_tail(self, frame: int, start: int) -> bool:
        """Return whether the code at `start` runs straight into an indirect jump."""
        if start not in self._tails:
            passed: list[int] = []
            address, found = start, False
            while len(passed) < _LONGEST_TAIL and (instruction := self._peek(frame, address)):
                passed.append(address)
                if not _has_one_successor(instruction):
                    found = instruction.transfer is Transfer.JUMP and not isinstance(instruction.target, int)
                    self._tails |= dict.fromkeys(passed, found)
                    break
                address = instruction.target if isinstance(instruction.target, int) else instruction.end
            self._tails[start] = found
        return self._tails[start]

    def _peek(self, frame: int, address: int) -> Instruction | None:
        """Decode an instruction.

        A branch to a retpoline thunk is turned into the indirect branch that it stands for.
        """
        instruction = self._program.instruction(self._frames[frame].function.isa, address)
        if instruction and (register := calls.retpoline_register(self._program, instruction)):
            return replace(instruction, target=register, traits=Trait.UNTRACKED)
        return instruction

    def _successors(
        self, node: Node, instruction: Instruction, effects: Effects, state: Values
    ) -> list[tuple[Node, Values]]:
        """Return each node that can follow an instruction, with the state that flows to it."""
        if instruction.address in self._analysis.switches:
            return [
                (self._node(node, a), state)
                for a in self._analysis.switches[instruction.address]
                if self._program.elf.is_code(a)
            ]
        edges: list[tuple[Node, Values]] = []
        if instruction.transfer is Transfer.NEXT:
            return self._fall_through(node, instruction.end, state)
        if instruction.condition is not None:
            otherwise = conditions.OPPOSITE.get(instruction.condition_name or "")
            edges = self._fall_through(node, instruction.end, dict(conditions.assuming(state, otherwise)))
            state = conditions.assuming(state, instruction.condition_name)
        if instruction.transfer is Transfer.CALL:
            edges += self._call(node, instruction, effects, state, instruction.end)
        elif instruction.transfer is Transfer.RETURN:
            edges += self._return(node, state)
        elif instruction.transfer is Transfer.JUMP:
            edges += self._jump(node, instruction, effects, state)
        return edges

    def _fall_through(
        self, node: Node, address: int, state: Values, frame: int | None = None
    ) -> list[tuple[Node, Values]]:
        """Return the edge to the next instruction, unless that is past the function's end or is a constant.

        Either can follow a call that never returns.
        """
        function = self._frames[node.frame if frame is None else frame].function
        if (function.ranges and address not in function and address - 1 in function) or address in self._literals:
            return []
        return [(self._node(node, address, frame), state)] if self._program.elf.is_code(address) else []

    def _return(self, node: Node, state: Values) -> list[tuple[Node, Values]]:
        frame = self._frames[node.frame]
        return [] if frame.resume is None else self._fall_through(node, frame.resume, state, frame.caller)

    def _jump(self, node: Node, instruction: Instruction, effects: Effects, state: Values) -> list[tuple[Node, Values]]:
        """Return the edges of a direct or an indirect jump. One that leaves the function is a tail call."""
        if call := calls.emulated_call(self._program, self._frames[node.frame].function, instruction):
            return self._call(node, call, effects, calls.without_return_address(call.isa, state), call.end)
        if isinstance(instruction.target, int):
            if self._is_inside(node.frame, instruction.target) and not self._is_tail_call(
                node, instruction, instruction.target, state
            ):
                return [(self._node(node, instruction.target), state)]
            return self._call(node, instruction, effects, dict(state), None)
        targets = {
            target for candidate in effects.target for target in self._targets(node, instruction, candidate, state)
        }
        # A table's size is a guess, so it may have more targets than were found.
        is_open = not targets or any(isinstance(candidate.value, JumpTable) for candidate in effects.target)
        if is_open and not node.frame and not contents(effects.target):
            self._at_open_jumps[node] = dict(state)
        is_computed = any(
            candidate.kind in _COMPUTED and (targets or not self._is_whole_pointer(candidate))
            for candidate in effects.target
        )
        effects.leaves_frame = state.get(SP) == _ENTRY_STACK and not is_computed
        if not targets:
            self._graph.unresolved.add(node)
            return self._call(node, instruction, effects, dict(state), None)
        self._graph.unresolved.discard(node)
        return [(self._node(node, target), state) for target in sorted(targets) if self._is_inside(node.frame, target)]

    def _is_whole_pointer(self, candidate: PossibleValue) -> bool:
        """Return whether a value is an unchanged entry of a table of pointers, such as a table of functions."""
        table, size = candidate.value, self._program.elf.pointer_size
        return isinstance(table, JumpTable) and (table.size, table.shift, table.origin) == (size, 0, 0)

    def _is_tail_call(self, node: Node, instruction: Instruction, target: int, state: Values) -> bool:
        """Return whether a jump in code without symbols is a tail call.

        It is if it is unconditional, leads to the start of other code, and has the stack as it was at the function's
        entry.
        """
        function = self._frames[node.frame].function
        if target in function or self._program.is_added(target) or instruction.condition is not None:
            return False
        frame = self._program.frame_at(target)
        starts_other = frame.start == target if frame else bool(function.ranges)
        return starts_other and state.get(SP) == _ENTRY_STACK

    def _targets(self, node: Node, instruction: Instruction, candidate: PossibleValue, state: Values) -> Iterable[int]:
        """Return the addresses that an indirect jump can reach with one possible value of its target."""
        value, function = candidate.value, self._frames[node.frame].function
        bounds = numbers(state.get(BOUND, UNKNOWN))
        if isinstance(value, Read):
            return self._analysis.slot_targets.get(value.slot.address or -1, ())
        if isinstance(value, JumpTable):
            self._graph.tables.add(value)
            targets = table_targets(self._program, function, value, max(bounds) + 1 if bounds else None)
            if value.size == 8 and value.origin:  # In the large code model, the next table's offsets look like more.
                return itertools.takewhile(lambda target: not self._is_inside_an_instruction(target), targets)
            return targets
        if not isinstance(value, int):
            return ()
        if candidate.kind is Kind.INDEXED and ISAS[instruction.isa].has_branch_rows and bounds:
            rows = range(value, value + 4 * min(max(bounds), 4096) + 4, 4)
            return [address for address in rows if address in function]
        address = self._program.elf.code_address(value)
        is_target = candidate.kind is Kind.NUMBER and address in function
        return [address] if is_target and not self._is_inside_an_instruction(address) else ()

    def _is_inside_an_instruction(self, address: int) -> bool:
        """Return whether an address is known to start no instruction. A number can equal such an address by chance."""
        owner = self._program.function_containing(address)
        if owner is None or not self._program.can_sweep(owner.isa):
            return False
        for start, end in owner.ranges:
            if start <= address < end:
                instructions = self._program.sweep(owner.isa, start, end).values()
                return any(found and found.address < address < found.end for found in instructions)
        return False

    def _call(
        self, node: Node, instruction: Instruction, effects: Effects, state: Values, resume: int | None
    ) -> list[tuple[Node, Values]]:
        """Return the edges of a call, into the callee if that is followed. With no `resume` it is a tail call."""
        effects.looks_up = calls.looked_up(self._analysis, instruction.isa, state)
        if not effects.looks_up and (callee := self._callee(node, instruction, state)):
            caller = self._frames[node.frame]
            frame = _Activation(callee, resume, node.frame, caller.depth + 1)
            if resume is None:
                frame = frame._replace(resume=caller.resume, caller=caller.caller)
            elif ISAS[instruction.isa].pushes_return_address:
                pushed = numbers(state.get(SP, UNKNOWN), Kind.STACK)
                state[SP] = (
                    frozenset(PossibleValue(Kind.STACK, top - ISAS[instruction.isa].pointer_size) for top in pushed)
                    or UNKNOWN
                )
            if frame not in self._frame_numbers:
                self._frame_numbers[frame] = len(self._frames)
                self._frames.append(frame)
            return [(Node(callee.entry, self._frame_numbers[frame]), state)]
        passed_slots = (
            self._analysis.slot_of(candidate)
            for value in calls.arguments(instruction.isa, state)
            for candidate in value
        )
        effects.hands_slot = any(slot and slot.role == "jump_over" for slot in passed_slots)
        effects.opaque = not calls.pc_thunk_register(self._program, instruction)
        conditions.forget(state)
        kept = calls.kept_by_callee(self._program, effects.target, state)
        calls.apply_call(self._analysis, instruction, state, effects.looks_up)
        state |= kept
        if resume is None:
            return self._return(node, calls.without_return_address(instruction.isa, state))
        if effects.opaque and not node.frame:
            if self._after_calls is None:
                self._after_calls = dict(state)
            self._merge(self._after_calls, state)
        return [] if self._no_return.never_returns(instruction) else self._fall_through(node, resume, state)

    def _callee(self, node: Node, instruction: Instruction, state: Values) -> Function | None:
        """Return the function that a call leads to, if the analysis is to follow it."""
        program, target = self._program, instruction.target
        if not isinstance(target, int) or self._frames[node.frame].depth >= _DEEPEST_CALL:
            return None
        if program.is_added(target) and not calls.pc_thunk_register(program, instruction):
            return Function("", target, instruction.isa, ((target, target),))
        isa = ISAS[instruction.isa].other_mode if instruction.traits & Trait.CHANGES_MODE else instruction.isa
        if target in self._follow:
            return program.function_containing(target, isa) or Function(None, target, isa, ())
        callee = program.function_containing(target, isa) if self._follows_helpers else None
        if callee is None or callee.entry != target or calls.pc_thunk_register(program, instruction):
            return None
        is_small = sum(end - start for start, end in callee.ranges) <= _SMALL_CALLEE
        passed_slots = any(
            self._analysis.slot_of(candidate)
            for value in calls.arguments(instruction.isa, state)
            for candidate in value
        )
        return callee if is_small or passed_slots else None


def _has_one_successor(instruction: Instruction) -> bool:
    """Return whether an instruction has exactly one successor, which is known without any values."""
    if instruction.transfer is Transfer.JUMP:
        return instruction.condition is None and isinstance(instruction.target, int)
    return instruction.transfer is Transfer.NEXT
