"""A user's statement is assembled as GNU as assembles it, or refused. It never becomes another instruction."""

import functools
import re

import pytest
from elftools.elf.elffile import ELFFile
from support.tools import ISAS, binutil, capture, isa_name

from markpatch.arch.assembler import start_assembler
from markpatch.arch.code import disassemble, syntax_of
from markpatch.arch.encoder import CannotEncodeError
from markpatch.patching.payloads.statements import split_statements

EDGES = [1 << bits for bits in (5, 7, 8, 12, 15, 16, 31, 32, 63, 64)]
NUMBERS = [0, 1, 4, *EDGES, *(edge - 1 for edge in EDGES), -1, -4, *(-edge for edge in EDGES[:8]), -129, -(1 << 31) - 1]
CHARACTERS = [f"'{chr(code)}'" for code in range(32, 127) if chr(code) not in "\\'"] + [r"'\n'", r"'\t'", r"'\\'"]

# Each of the first list must be accepted. In the second, N stands for each of NUMBERS.
X86 = (
    """pushf | popf | push 0xffff | push -1 | push [rax] | pop [rax] | syscall | int 0x80 | int3 | hlt | ud2 | ret 8
    sysenter | mov eax, [rdi + rsp] | mov eax, [rdi + rsi*2*2] | mov eax, [rsi + (rdi + 4)*2] | mov eax, -8[rdi] | movsd
    mov ecx, gs:[0x14] | mov rbx, fs:0x28 | lock; inc dword ptr [rax] | rep; movsb | notrack jmp rax | fstsw ax
    mov eax, 010 | mov eax, (1 << 4) + 1 | mov eax, ~0 | vaddps zmm0, zmm1, [rax + 64] | lock xadd [rax], ebx""",
    """push N | mov bl, N | add bx, N | mov eax, N | cmp rdi, N | mov word ptr [rax], N | imul eax, ebx, N | ret N
    shl eax, N | lea rax, [rdi + N] | mov eax, [rdi - N] | mov eax, [rdi + rsi*N] | mov ecx, fs:[N] | cdqe | movsq
    mov eax, 1 + ebx | mov eax, [rdi - 2*rsi] | mov al, 200+100 | mov eax, 1e3 | mov qword ptr [rax], 1""",
)
ARM = (
    """bkpt | bkpt #1 | udf #1 | svc #0 | bic r0, r1, #255 | bfi r0, r1, #1, #4 | mov r0, -1 | mov r0, #(1 << 20)
    ldrb r0, [r1], #-4 | mrs r0, apsr | msr apsr_nzcvq, r0 | push {r0-r3, lr} | mrc p15, 0, r0, c13, c0, 3""",
    """mvn r0, #N | cmp r0, #N | lsl r0, r1, #N | ror r0, r1, #N | ldr r0, [r1, #N] | ldr r0, [r1], #N | svc #N
    ldrd r0, r1, [r2], #N | vshl.i16 q3, q8, #N | vorr.i32 d0, #N | mov r0, #1.5 | vcvt.s32.f32 d1, d1, #N""",
)
AARCH64 = (
    """brk #1000 | hlt #1 | udf #7 | svc #0 | bic x0, x1, x2 | bfi x0, x1, #1, #4 | mov x0, ip0 | retaa | xpaclri
    add x0, x1, #4096 | mov w0, #0xffffffff | and x0, x1, #-16 | fmov d0, #1.5 | mrs x0, nzcv | mov w0, v0.s[3]""",
    """brk #N | mov w0, #N | mov x0, #N | cmp x0, #N | add x0, x1, x2, lsl #N | ldr x0, [x1, #N] | mov w0, v0.s[N]
    stp x0, x1, [sp, #N]! | ext v0.16b, v1.16b, v2.16b, #N | movk x0, #N, lsl #16""",
)
STATEMENTS = {"x86_64": X86, "i386": X86, "aarch64": AARCH64, "arm": ARM, "thumb": ARM}
HEADS = {"aarch64": ".arch armv8.5-a", "arm": ".syntax unified; .fpu neon; .arm"}
HEADS["thumb"] = HEADS["arm"].replace(".arm", ".thumb")


def listed(isa, text):
    text = re.sub(r"\br([a-d]x|[sd]i|sp)\b", r"e\1", text) if isa == "i386" else text
    return [statement.strip() for statement in re.split(r"[|\n]", text)]


def by_gnu_as(isa, statements, directory):
    """Return the bytes of each statement, or None if GNU as has an error or a warning for it."""
    source, output, failed = directory / "all.s", directory / "all.o", set()
    while True:
        lines = [f"at{n}: {'' if n in failed else text}" for n, text in enumerate([*statements, ""])]
        source.write_text("\n".join([HEADS.get(isa, ".intel_syntax noprefix"), *lines, ""]))
        result = capture(binutil("as", isa), source, "-o", output)
        if not (more := {int(line) - 2 for line in re.findall(r"\.s:(\d+): ", result.stderr)} - failed):
            break
        failed |= more
    assert result.returncode == 0
    with open(output, "rb") as file:
        elf = ELFFile(file)
        code = elf.get_section_by_name(".text").data()
        at = {symbol.name: symbol["st_value"] for symbol in elf.get_section_by_name(".symtab").iter_symbols()}
    return [None if n in failed else code[at[f"at{n}"] : at[f"at{n + 1}"]] for n in range(len(statements))]


def by_markpatch(isa, statement, assembler):
    syntax, assemble = syntax_of(isa), functools.partial(assembler.assemble, isa)
    texts = split_statements(statement, syntax.comment, syntax.prefixes).texts
    syntax.check_order(texts, assemble)
    return b"".join(fragment.code for text in texts for fragment in syntax.translate(text, assemble))


def meaning(isa, code):
    return code and [str(line).replace(".w ", " ") for line in disassemble(isa, code, 0)]


@pytest.mark.parametrize("isa", ISAS)
def test_statements_mean_what_they_mean_to_gnu_as(isa, tmp_path):
    ordinary, risky = (listed(isa, text) for text in STATEMENTS[isa])
    loading = {"aarch64": "mov w0, #{}", "arm": "mov r0, #{}", "thumb": "mov r0, #{}"}.get(isa, "mov eax, {}")
    ordinary += map(loading.format, CHARACTERS)
    risky = list(dict.fromkeys(text.replace("N", str(number)) for text in risky for number in NUMBERS))
    statements, name, wrong = ordinary + risky, isa_name(isa), []
    with start_assembler() as assembler:
        for statement, expected in zip(statements, by_gnu_as(isa, statements, tmp_path), strict=True):
            try:
                found = meaning(name, by_markpatch(name, statement, assembler))
            except CannotEncodeError as why:
                wrong += [(statement, str(why))] if statement in ordinary else []
            else:
                wrong += [(statement, found, meaning(name, expected))] if found != meaning(name, expected) else []
    assert wrong == []


@pytest.mark.parametrize(
    ("isa", "statement", "cause"),
    [
        ("x86-64", "mov eax, 'ab'", "one character"),
        ("x86-64", "mov eax, '\u00e9'", "not one byte"),
        ("x86-64", r"mov eax, '\q'", "not one byte"),
        ("x86-64", "mov eax, 1 << 4 + 1", "add parentheses"),
        ("x86-64", "mov eax, 1 / 0", "has no result"),
        ("x86-64", "jmp (0x1000)", "write its target as"),
        ("aarch64", "adr x0, (0x1000)", "write its address as"),
        ("thumb", "it eq; mov r0, #1", "needs the condition eq"),
        ("thumb", "ite eq; moveq r0, #1; moveq r0, #2", "needs the condition ne"),
    ],
)
def test_what_has_no_clear_meaning_is_refused(isa, statement, cause):
    with start_assembler() as assembler, pytest.raises(CannotEncodeError, match=cause):
        by_markpatch(isa, statement, assembler)


def test_quotes_and_escapes_in_character_constants():
    source = r"""push '\''; push '''; push '\0'; push '\x7f'; push '\177'; push '"' # it's; push 1"""
    assert split_statements(source, "#").texts == [f"push ({number})" for number in (39, 39, 0, 127, 127, 34)]
