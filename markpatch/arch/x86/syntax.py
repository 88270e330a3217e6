"""Assembles a user's x86 statements, in Intel's syntax."""

from collections.abc import Mapping

from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.expressions import Term, fits_in
from markpatch.arch.syntax import Assemble, Fragment, Reference, Syntax
from markpatch.arch.x86 import decoder, linking
from markpatch.arch.x86.linking import DISTANCE
from markpatch.arch.x86.operands import REGISTERS
from markpatch.arch.x86.statements import PREFIXES, IntelOperand, IntelStatement, parse_statement
from markpatch.classes import replace
from markpatch.regexes import regex

FROM_GOT = 9  # R_386_GOTOFF

_PLACEHOLDER = 0x11223344
_RESERVED_NOP, _LONG_NOP = b"\x0f\x18", b"\x0f\x1f"
_ABSOLUTE = 1
_PUSH, _WAIT, _NO_REGISTERS = b"\x68", 0x9B, b"\x25"  # The last is a SIB byte.
_PREFIX_BYTES = {"notrack": b"\x3e", "bnd": b"\xf2"}  # keystone lacks these
_SIZES = {"byte": 1, "word": 2, "dword": 4, "qword": 8}
_EXTENDS_CONSTANT = regex(r"mov(?:abs)?|ad[cd]|s[bu]b|and|x?or|cmp|test|imul|push")  # to its first operand's size
# In 32-bit code, keystone leaves out the bit that would make these 64 bits wide, and so gives another instruction.
_HAS_WIDE_BIT = regex(r".*(?:q|64|16b)|cdqe|cqo|v(?!p?cmp|pcom|pclmul).*")
_SPELLED = {
    "endbr64": "f30f1efa",
    "endbr32": "f30f1efb",
    "pushf": "9c",  # keystone takes these three for their 16-bit forms
    "popf": "9d",
    "iret": "cf",
    "pushfw": "669c",
    "popfw": "669d",
    "int 3": "cc",
    "movsd": "a5",
    "xlat": "d7",
    "serialize": "0f01e8",
}


class X86Syntax(Syntax):
    """The parts of Intel's assembly syntax that x86-64 and i386 share."""

    branches = r"(?:j[a-z]+|call|loop\w*)\s"
    comment = "//|#"
    spelled: Mapping[str, str] = _SPELLED
    prefixes = PREFIXES
    address_operand: int

    def parse(self, text: str) -> IntelStatement:
        """Parse an instruction. Raises CannotEncodeError."""
        return parse_statement(text, self.is_register)

    def is_one(self, code: bytes, count: int) -> bool:
        return count == (2 if code[0] == _WAIT and len(code) > 1 else 1)

    def with_operands(self, statement: str, assemble: Assemble) -> list[Fragment]:
        parsed = self._with_default_size(self.parse(statement))
        named = [operand for operand in parsed.operands if operand.symbol]
        if len(named) > 1:
            raise CannotEncodeError(f"it has two names, '{named[0].symbol}' and '{named[1].symbol}'")
        for operand in named or parsed.operands:
            if operand.symbol or self._is_address(parsed, operand):
                return [self._with_reference(parsed, operand, assemble)]
        return [Fragment(self._exact(parsed, assemble))]

    def _with_default_size(self, statement: IntelStatement) -> IntelStatement:
        """Give the memory operand of a push or a pop its usual size, which keystone does not assume."""
        if statement.mnemonic in ("push", "pop") and len(statement.operands) == 1:
            (operand,) = statement.operands
            if operand.is_memory and not operand.size:
                size = "qword" if self.isa.pointer_size == 8 else "dword"
                return statement.with_operand(operand, replace(operand, size=size))
        return statement

    def _is_address(self, statement: IntelStatement, operand: IntelOperand) -> bool:
        """Return whether the number in a memory operand can only be an address of the file, or a distance to one."""
        if not operand.is_memory or operand.segment in ("fs", "gs"):
            return False
        if operand.registers == (Term("rip", 1),):
            return True
        is_arithmetic = statement.mnemonic in ("lea", "nop") and bool(operand.registers)
        return not operand.has_base and not is_arithmetic and operand.number >= 0 and self._fits(operand)

    def _fits(self, operand: IntelOperand) -> bool:
        """Return whether a memory operand's displacement keeps its value in 32 bits."""
        sizes = [REGISTERS[name].size for name, _ in operand.registers if name in REGISTERS]
        wraps = (sizes[0] if sizes else self.isa.pointer_size) < 8
        return fits_in(operand.number, 32) and (wraps or operand.number < 1 << 31)

    def _with_reference(self, statement: IntelStatement, operand: IntelOperand, assemble: Assemble) -> Fragment:
        """Assemble a statement with a placeholder for its one address, and note the field that is to refer to it."""
        name, _, suffix = (operand.symbol or "").partition("@")
        registers, suffix = operand.registers, suffix.lower()
        is_long = self.isa.pointer_size == 8
        if name and operand.is_memory and not registers and is_long and operand.segment not in ("fs", "gs"):
            registers = (Term("rip", 1),)
        is_relative = registers == (Term("rip", 1),)
        if suffix not in (("", "gotpcrel") if is_relative else ("",) if is_long else ("", "gotoff", "got")):
            raise CannotEncodeError(f"write `[rip + {name}]`" if is_long else f"markpatch does not know '@{suffix}'")
        if operand.is_memory and statement.mnemonic == "movabs":
            statement = replace(statement, mnemonic="mov")
        blank = replace(operand, registers=registers, symbol=None, number=_PLACEHOLDER)
        code = self._exact(statement.with_operand(operand, blank), assemble)
        offset = _placeholder_in(code, operand)
        target = f"{name}{operand.number:+#x}" if name and operand.number else name or hex(operand.number)
        names_slot = suffix in ("got", "gotpcrel")
        if is_relative:
            if not self._fits(operand):
                raise CannotEncodeError(f"{operand.number:#x} is too large for it")
            meant = target if name else len(code) + operand.number
            return Fragment(code, Reference(meant, DISTANCE, offset, offset - len(code), names_slot))
        is_wide = statement.mnemonic == "movabs"
        type = FROM_GOT if suffix else _ABSOLUTE if is_wide else self.address_operand
        return Fragment(code, Reference(target, type, offset, 0, names_slot))

    def _exact(self, statement: IntelStatement, assemble: Assemble) -> bytes:
        """Assemble an instruction that names no symbol. Raises CannotEncodeError unless it decodes as it was written.

        keystone gets many displacements wrong. For those it is given a placeholder, which is then overwritten.
        """
        memory = next((operand for operand in statement.operands if operand.is_memory), None)
        is_plain = memory is None or not self._fits(memory) or (memory.registers and memory.number == _PLACEHOLDER)
        if is_plain or (memory and memory.registers):
            code = self._encoded(statement, assemble)
            if (difference := self._difference(statement, code)) is None:
                return code
            if is_plain:
                raise CannotEncodeError(difference)
        assert memory is not None
        is_absolute = not memory.registers and self.isa.pointer_size == 8  # keystone would make it count from rip
        blank = replace(memory, registers=(Term("rbp", 2),) if is_absolute else memory.registers, number=_PLACEHOLDER)
        code = self._encoded(statement.with_operand(memory, blank), assemble)
        at = _placeholder_in(code, memory)
        start = code[: at - 1] + _NO_REGISTERS if is_absolute else code[:at]
        code = start + (memory.number & 0xFFFFFFFF).to_bytes(4, "little") + code[at + 4 :]
        if difference := self._difference(statement, code):
            raise CannotEncodeError(difference)
        return code

    def _encoded(self, statement: IntelStatement, assemble: Assemble) -> bytes:
        """Return keystone's bytes for an instruction, with its known slips put right."""
        first = statement.operands[0] if statement.operands else IntelOperand("")
        if statement.mnemonic == "push" and first.is_constant and not first.size and 0xFF00 <= first.number <= 0xFFFF:
            return _PUSH + first.number.to_bytes(4, "little")  # keystone takes these for small negative numbers
        lacking = b"".join(_PREFIX_BYTES.get(prefix, b"") for prefix in statement.prefixes)
        known = tuple(prefix for prefix in statement.prefixes if prefix not in _PREFIX_BYTES)
        code = lacking + self.one(str(replace(statement, prefixes=known)), assemble)
        if statement.mnemonic != "nop" or (at := code.find(_RESERVED_NOP)) < 0:
            return code
        # keystone takes a long nop from among the prefetches that are not yet defined.
        return code[:at] + _LONG_NOP + bytes([code[at + 2] & 0xC7]) + code[at + 3 :]

    def _difference(self, written: IntelStatement, code: bytes) -> str | None:
        """Return how some code differs from the instruction that it was assembled from, or None if it does not."""
        lines = self.decoder.disassemble(code, 0)
        if not lines:
            return "it is not one instruction"
        line = lines[-1]
        other = f"it would be assembled as `{line}`"
        name, is_narrow = line.mnemonic.rpartition(" ")[2], self.isa.pointer_size == 4
        if is_narrow and name != written.mnemonic and _HAS_WIDE_BIT.fullmatch(written.mnemonic):
            return other
        if all(operand.register is not None for operand in written.operands):
            return None
        decoded = self.parse(f"{name} {line.operands.replace(':0x', ', 0x')}").operands
        addresses = ([operand for operand in each if operand.is_memory] for each in (written.operands, decoded))
        for meant, found in zip(*addresses, strict=False):
            is_cut = is_narrow and (meant.size, found.size) == ("qword", "dword")
            is_moved = meant.segment != found.segment and {meant.segment, found.segment} & {"fs", "gs"}
            if sorted(meant.registers) != sorted(found.registers) or is_cut or is_moved:
                return other
            if meant.number != found.number and not (self._fits(meant) and (meant.number - found.number) % 2**32 == 0):
                return f"{meant.number:#x} is too large for it"
        bits = 16 if name in ("ret", "retf", "enter") else 8
        if decoded and _EXTENDS_CONSTANT.fullmatch(name):
            bits = self._bits_of(decoded[0])
        numbers = ([each.number for each in operands if each.is_constant] for operands in (written.operands, decoded))
        for constant, held in zip(*numbers, strict=False):
            if constant != held and not (fits_in(constant, bits) and (constant - held) % 2**bits == 0):
                return f"{constant:#x} is too large for it"
        return None

    def _bits_of(self, operand: IntelOperand) -> int:
        """Return the width of a decoded operand. That of a pushed constant is a pointer's."""
        register = REGISTERS.get(operand.register or "")
        return 8 * (register.size if register else _SIZES.get(operand.size, self.isa.pointer_size))


def _placeholder_in(code: bytes, operand: IntelOperand) -> int:
    """Return the offset of an operand's placeholder. A displacement comes before a constant that looks the same."""
    placeholder = _PLACEHOLDER.to_bytes(4, "little")
    offset = code.find(placeholder) if operand.is_memory else code.rfind(placeholder)
    if offset < 0:
        raise CannotEncodeError("it has no room for an address there")
    return offset


class _Amd64Syntax(X86Syntax):
    """The syntax of x86-64 assembly."""

    address_operand = linking.BITS_64.address_operand


class _I386Syntax(X86Syntax):
    """The syntax of i386 assembly."""

    address_operand = linking.BITS_32.address_operand


BITS_64, BITS_32 = _Amd64Syntax(decoder.BITS_64), _I386Syntax(decoder.BITS_32)
SYNTAXES = [BITS_64, BITS_32]
