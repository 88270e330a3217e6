"""Writes the x86 code that goes around a user's assembly, or in place of one of its statements."""

import abc
from collections.abc import Callable

from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.expressions import Term
from markpatch.arch.neutral import Instruction
from markpatch.arch.sequences import (
    GOT,
    POINTER,
    Enclosure,
    LazyBinding,
    Line,
    Sequences,
    State,
    StateUse,
)
from markpatch.arch.syntax import Fragment, Reference
from markpatch.arch.x86 import syntax
from markpatch.arch.x86.condition_flags import ALL_FLAGS, flag_use
from markpatch.arch.x86.linking import DISTANCE
from markpatch.arch.x86.operands import REGISTERS
from markpatch.arch.x86.statements import IntelOperand, IntelStatement
from markpatch.classes import replace
from markpatch.regexes import regex

_BELOW_STACK, _BELOW_FRAME = (regex(rf"\[{base}(?: \+ \w+(?:\*\d)?)? - ") for base in ("rsp", "rbp"))
_SPARES = ("rsi", "rdi", "rbx", "rcx")  # No instruction that can name a variable uses the first three unasked.
_LOADS = ("mov", "lea", "movzx", "movsx", "movsxd")  # These only write their first operand.
_NUMBERS = {name: number for number, name in enumerate(["eax", "ecx", "edx", "ebx", "esp", "ebp", "esi", "edi"])}
_GOT_DISTANCE, _GOT_OFFSET, _DISTANCE_TO_GOT = 9, 3, 10  # R_X86_64_GOTPCREL, R_386_GOT32 and R_386_GOTPC


class _X86Sequences(Sequences):
    """What the sequences of x86-64 and i386 share."""

    syntax: syntax.X86Syntax
    jump = "jmp"
    flags = ALL_FLAGS
    stack: str  # the stack pointer
    free_in_calls: str  # a register that passes no argument to another module's function

    def state_use(self, instruction: Instruction) -> StateUse:
        return flag_use(instruction)

    def _moving_stack(self, distance: int) -> list[Line]:
        return [f"lea {self.stack}, [{self.stack} + {distance}]"] if distance else []

    def keeping(self, state: State) -> Enclosure:
        if not state & ALL_FLAGS:
            return Enclosure(self._moving_stack(-self.red_zone_size), self._moving_stack(self.red_zone_size))
        gap = self.red_zone_size + 16 - self.isa.pointer_size
        return Enclosure([*self._moving_stack(-gap), "pushf"], ["popf", *self._moving_stack(gap)])

    def operand_through(self, statement: str, offset: int, is_linked: bool) -> list[Line]:
        parsed = self.syntax.parse(statement)
        if (memory := _named_memory(parsed)) is None:
            raise CannotEncodeError("its address is not known until it is loaded; use lea")
        got_register = _got_register(memory)
        others = [term for term in memory.registers if term.name != "rip"]
        if got_register:
            others.remove(Term(got_register, 1))
        rest = replace(memory, registers=tuple(others), symbol=None, number=offset)
        return self._from_register(parsed, memory, rest, lambda spare: self._word_into(spare, got_register, is_linked))

    def relative_operand(self, statement: str) -> list[Line] | None:
        parsed = self.syntax.parse(statement)
        if (memory := _named_memory(parsed)) is None:
            return None
        if not memory.registers and self.isa.pointer_size == 8:
            return [str(parsed.with_operand(memory, replace(memory, symbol=POINTER, number=0)))]
        return self._from_register(parsed, memory, replace(memory, symbol=None, number=0), self._address_into)

    @abc.abstractmethod
    def _address_into(self, register: str) -> list[Line]:
        """Return code that puts POINTER in a register. It changes no flag."""

    @abc.abstractmethod
    def _word_into(self, register: str, got_register: str | None, is_linked: bool) -> list[Line]:
        """Return code that loads the word at POINTER into a register. It changes no flag."""

    def _from_register(
        self, statement: IntelStatement, memory: IntelOperand, rest: IntelOperand, fill: Callable[[str], list[Line]]
    ) -> list[Line]:
        """Rewrite a statement's memory operand as a spare register plus the `rest`. `fill` sets that register."""
        others = rest.registers
        used = {REGISTERS[name].whole for name, _ in memory.registers if name in REGISTERS}
        first = REGISTERS.get(statement.operands[0].register or "")
        is_own = first and first.size >= 4 and statement.mnemonic in _LOADS and first.whole not in {"sp", *used}
        used |= {REGISTERS[each.register].whole for each in statement.operands if each.register in REGISTERS}
        is_branch = statement.mnemonic in ("call", "jmp")
        if len(others) > 1 or "sp" in used or statement.mnemonic == "pop" or (is_branch and self.free_in_calls in used):
            raise CannotEncodeError("its address must first be put in a register, with lea")
        spare = self.free_in_calls if is_branch else next(name for name in _SPARES if name not in used)
        spare = self._named(first.whole if first and is_own else spare)
        operand = replace(rest, registers=(Term(spare, 1), *others))
        address = fill(spare)
        mnemonic = "mov" if statement.mnemonic == "movabs" else statement.mnemonic
        use = str(replace(statement.with_operand(memory, operand), mnemonic=mnemonic))
        if is_own or is_branch:
            return [*address, use]
        if statement.mnemonic == "push":
            value = [f"mov {spare}, {operand}", f"mov [{self.stack} + {self.isa.pointer_size}], {spare}"]
            return [f"push {spare}", f"push {spare}", *address, *value, f"pop {spare}"]
        down, up = self._moving_stack(-self.red_zone_size), self._moving_stack(self.red_zone_size)
        return [*down, f"push {spare}", *address, use, f"pop {spare}", *up]

    def _named(self, whole: str) -> str:
        """Return the name of a register in the size of a pointer."""
        return next(name for name, part in REGISTERS.items() if part == (whole, self.isa.pointer_size))


def _named_memory(statement: IntelStatement) -> IntelOperand | None:
    """Return the memory operand of a statement that has an address, or None if that address is a constant operand."""
    if any(operand.symbol and not operand.is_memory for operand in statement.operands):
        return None
    return next((operand for operand in statement.operands if operand.is_memory), None)


def _got_register(memory: IntelOperand) -> str | None:
    """Return the register that holds the GOT's address, in an operand that counts from that."""
    if not (memory.symbol or "").lower().endswith("@gotoff"):
        return None
    bases = [name for name, factor in memory.registers if factor == 1]
    if len(bases) != 1 and "ebx" not in bases:
        raise CannotEncodeError("it is not clear which register holds the GOT's address; use lea first")
    return "ebx" if "ebx" in bases else bases[0]


class _Amd64Sequences(_X86Sequences):
    """The sequences of x86-64."""

    stack, free_in_calls = "rsp", "r11"
    slot_types = {DISTANCE: _GOT_DISTANCE}  # noqa: RUF012 - it is only read
    red_zone_size = 128

    def reads_red_zone(self, instruction: Instruction, has_leaf_frame: bool) -> bool:
        operands = instruction.operands
        is_below = _BELOW_STACK.search(operands) or (has_leaf_frame and _BELOW_FRAME.search(operands))
        return bool(is_below) and not operands.startswith("rsp")

    def branch_through(self, is_call: bool, is_linked: bool, lazy: LazyBinding | None) -> list[Line]:
        return [f"{'call' if is_call else 'jmp'} qword ptr [rip + {POINTER}]"]

    def _address_into(self, register: str) -> list[Line]:
        return [f"lea {register}, [rip + {POINTER}]"]

    def _word_into(self, register: str, got_register: str | None, is_linked: bool) -> list[Line]:
        return [f"mov {register}, [rip + {POINTER}]"]


class _I386Sequences(_X86Sequences):
    """The sequences of i386. None needs the GOT's address in ebx, as a PLT entry does."""

    stack, free_in_calls = "esp", "rcx"
    slot_types = {syntax.FROM_GOT: _GOT_OFFSET}  # noqa: RUF012 - it is only read

    def _address_into(self, register: str) -> list[Line]:
        return [_from_pc(register, POINTER, DISTANCE)]

    def _word_into(self, register: str, got_register: str | None, is_linked: bool) -> list[Line]:
        if got_register:
            return [f"mov {register}, [{got_register} + {POINTER}@gotoff]"]
        if is_linked:
            return [*self._address_into(register), f"mov {register}, [{register}]"]
        return [_from_pc(register, GOT, _DISTANCE_TO_GOT), *self._word_into(register, register, is_linked)]

    def branch_through(self, is_call: bool, is_linked: bool, lazy: LazyBinding | None) -> list[Line]:
        mnemonic, slot = "call" if is_call else "jmp", _from_pc("ecx", POINTER, DISTANCE)
        if not is_linked:
            return [_from_pc("ecx", GOT, _DISTANCE_TO_GOT), f"{mnemonic} dword ptr [ecx + {POINTER}@gotoff]"]
        if lazy is None:
            return [slot, f"{mnemonic} dword ptr [ecx]"]
        # Until the word is bound, it leads into the PLT. So this asks the dynamic linker itself, as the PLT would.
        jump: list[Line] = [slot, "sub ecx, [ecx]", f"cmp ecx, {-lazy.unbound}", slot, "je .Lunbound", "jmp [ecx]"]
        jump += [".Lunbound:", f"push {lazy.relocation}", f"push [ecx + {lazy.got + 4}]", f"jmp [ecx + {lazy.got + 8}]"]
        jump += self._moving_stack(8)  # This never runs, but keeps the unwind rules of what follows right.
        return ["call .Ljump", "jmp .Ldone", ".Ljump:", *jump, ".Ldone:"] if is_call else jump


def _from_pc(register: str, target: str, type: int) -> Fragment:
    """Return a call of the next instruction, a pop and a lea, which leave an address in a register."""
    number = _NUMBERS[register]
    code = bytes([0xE8, 0, 0, 0, 0, 0x58 | number, 0x8D, 0x80 | number << 3 | number, 0, 0, 0, 0])
    return Fragment(code, Reference(target, type, 8, 3))  # The field is 3 bytes after the address that is popped.


SEQUENCES = [_Amd64Sequences(syntax.BITS_64), _I386Sequences(syntax.BITS_32)]
