"""A marker in the 2006 convention, written in assembly for each instruction set, into which tests put faults."""

from support.tools import build

_X86 = {
    "head": "",
    "call": "call {0}",
    "goto": "jmp {0}",
    "jump": "jmp *%{a}",
    "invoke": "call *%{a}",
    "order": "",
    "sum": "imul %ecx, %ecx",
    "count": "mov $3, %ebx",
    "repeat": "dec %ebx; jnz {0}",
    "long": "mov $0x90909090, %ecx",
}
_ARM = {
    "word": ".long",
    "enter": "push {{r4, r5, r6, lr}}",
    "leave": "pop {{r4, r5, r6, pc}}",
    "load": "movw r3, #:lower16:{0}; movt r3, #:upper16:{0}; ldr r5, [r3]",
    "store": "ldr r3, ={0}; str r0, [r3]",
    "call": "bl {0}",
    "goto": "b {0}",
    "invoke": "blx r5",
    "order": "dmb ish",
    "sum": "mul r0, r1, r0",
    "count": "mov r4, #3",
    "repeat": "subs r4, r4, #1; bne {0}",
    "long": "movw r0, #1234",
}
SNIPPETS = {
    "x86_64": _X86
    | {
        "word": ".quad",
        "enter": "push %rbx; push %rbp; push %rbp",
        "leave": "pop %rbp; pop %rbp; pop %rbx; ret",
        "load": "mov {0}(%rip), %rbp",
        "store": "mov %ecx, {0}(%rip)",
    },
    "i386": _X86
    | {
        "word": ".long",
        "enter": "push %ebx; push %ebp; push %ebp",
        "leave": "pop %ebp; pop %ebp; pop %ebx; ret",
        "load": "mov {0}, %ebp",
        "store": "mov %ecx, {0}",
    },
    "aarch64": {
        "head": ".arch armv8.3-a",
        "word": ".quad",
        "enter": "stp x29, x30, [sp, -32]!; stp x19, x20, [sp, 16]",
        "leave": "ldp x19, x20, [sp, 16]; ldp x29, x30, [sp], 32; ret",
        "load": "adrp x3, {0}; add x3, x3, :lo12:{0}; ldr x20, [x3]",
        "store": "adrp x3, {0}; str w0, [x3, :lo12:{0}]",
        "call": "bl {0}",
        "goto": "b {0}",
        "jump": "br x20",
        "invoke": "blr x20",
        "order": "dmb ishld",
        "sum": "mul x0, x1, x0",
        "count": "mov x19, 3",
        "repeat": "subs x19, x19, 1; b.ne {0}",
        "long": "mov x0, 1234",
    },
    "arm": _ARM | {"head": ".syntax unified; .arch armv8-a; .arm", "jump": "bx r5"},
    "thumb": _ARM | {"head": ".syntax unified; .arch armv8-a; .thumb", "jump": "mov pc, r5"},
}

DRIVER = """#include <stdio.h>
int counter;
void site(void);
void __mark_empty_function(const char *format, ...) { (void)format; }
void probe(const char *format, ...) { (void)format; puts("hit"); }
void elsewhere(void) { counter++; }
int main(void) { site(); }
"""

# In these, `NAME argument` at the start of a statement is replaced by that snippet.
SITE = {
    "before": "",
    "label": "__mark_kprobe_m:",
    "between": "",
    "dispatch": "LOAD __mark_m_jump_over; JUMP",
    "calling": "ORDER; LOAD __mark_m_call; ORDER; INVOKE",
    "after": "",
    "section": ".data",
    "over": ".Lpast",
    "to_call": ".Lcalling",
    "more": "",
}
_TEXT = """HEAD; .text; .globl site; .type site, %function
site: ; ENTER; {before}
{label} ; {between}; {dispatch}
.Lcalling: ; {calling}
.Lpast: ; {after}; LEAVE; POOL
.size site, . - site
{more}
.data; .balign 8; {section}
__mark_m_jump_over: ; WORD {over}
__mark_m_call: ; WORD __mark_empty_function
__mark_m_jump_call: ; WORD {to_call}
.section .note.GNU-stack, "", %progbits
"""


def expand(isa, text):
    """Return assembly in which each capitalised pseudo-instruction is replaced by the instruction set's own."""
    snippets = SNIPPETS[isa] | {"word": SNIPPETS[isa]["word"] + " {0}", "pool": "" if "86" in isa else ".ltorg"}
    lines = []
    for statement in text.replace("\n", ";").split(";"):
        name, _, argument = statement.strip().partition(" ")
        is_snippet = name.isupper() and name.lower() in snippets
        register = "rbp" if isa == "x86_64" else "ebp"
        lines.append(snippets[name.lower()].format(argument, a=register) if is_snippet else statement)
    return "\n".join(lines) + "\n"


def assembled_site(directory, isa, *flags, **changes):
    """Build a program around the assembled marker. `changes` replace named parts of the site."""
    (directory / "site.s").write_text(expand(isa, _TEXT.format(**SITE | changes)))
    (directory / "driver.c").write_text(DRIVER)
    sources = directory / "site.s", directory / "driver.c"
    return build(directory / "program", *sources, "-O1", "-no-pie", "-fno-pie", *flags, isa=isa)


# For each fault: the rule that finds it, and the changes to `assembled_site` that cause it.
FAULTS = {
    "folded": ("dispatch-folded", {"dispatch": "GOTO .Lpast"}),
    "loaded, then dropped": ("dispatch-folded", {"dispatch": "LOAD __mark_m_jump_over; GOTO .Lpast"}),
    "probe folded": ("dispatch-folded", {"calling": "CALL __mark_empty_function"}),
    "hoisted": (
        "dispatch-hoisted",
        {
            "before": "COUNT; LOAD __mark_m_jump_over; .Lloop:",
            "dispatch": "JUMP",
            "after": "REPEAT .Lloop",
            "calling": "ORDER; LOAD __mark_m_call; ORDER; INVOKE; LOAD __mark_m_jump_over",
        },
    ),
    "call after the label": ("label-adrift", {"between": "CALL elsewhere"}),
    "store after the label": ("label-adrift", {"between": "STORE counter"}),
    "label after the jump": ("label-adrift", {"label": "", "after": "__mark_kprobe_m:"}),
    "misaligned": ("slot-misaligned", {"section": ".byte 0"}),
    "read-only": ("slot-readonly", {"section": ".section .rodata; .balign 8"}),
    "relro": ("slot-readonly", {"section": '.section .data.rel.ro, "aw"; .balign 8'}),
    "other function": ("bad-target", {"to_call": "elsewhere"}),
    "data": ("bad-target", {"to_call": "counter"}),
    "inside an instruction": ("bad-target", {"after": ".Lwide: ; LONG", "to_call": ".Lwide + 2"}),
}
