"""Where a function ends: symbols without a size, computed gotos, computed tail calls, and the C in a Go program."""

import pytest
from support.tools import ARM_ISAS, build_text, check, cli, exhaustive, go_build
from support.tracing import program, run_traced, texts

from markpatch.analysis.exits import body_of
from markpatch.elf.opening import open_linked
from markpatch.layouts.dispatcher import OPERAND_MEMORY
from markpatch.patching.instructions import CodeMap
from markpatch.probes.locations import Locator

APART = "__attribute__((noinline))"


def lines(events):
    return [f"{event.marker} {event.text}".strip() for event in events]


# `twice` has no type, `skipping` has data that looks like returns, and `first` runs on into `second`.
UNSIZED = r"""
#ifdef __i386__
#define ARGUMENT "mov 4(%esp), %eax;"
#define CASE(table) "jmp *" table "(,%eax,4);"
#else
#define ARGUMENT "mov %edi, %eax;"
#define CASE(table) "jmp *" table "(,%rax,8);"
#endif
#define LABEL(name) ".p2align 4; .globl " #name ";" #name ":"
#define FUNCTION(name) ".type " #name ", @function;" LABEL(name)
__asm__(".text;"
    FUNCTION(plain) ARGUMENT "add $1000, %eax; ret;"
    FUNCTION(described) ".cfi_startproc;" ARGUMENT "add $2000, %eax; ret; .cfi_endproc;"
    LABEL(twice) ARGUMENT "imul $2000, %eax; ret;"
    FUNCTION(skipping) ARGUMENT "add $1000, %eax; jmp 1f; bytes: .fill 8, 1, 0xc3; 1: add $2000, %eax; ret;"
    FUNCTION(choosing) ARGUMENT "and $0x1001, %eax;" CASE("3f") "1: mov $10, %eax; ret; 2: mov $20, %eax; ret;"
    ".pushsection .rodata; .p2align 3; 3: .dc.a 1b, 2b; .popsection;"
    FUNCTION(first) "mov $7000, %ecx; mov $0, %edx;"
    FUNCTION(second) ARGUMENT "add %ecx, %eax; ret;"
    LABEL(table) ".fill 16, 1, 0xc3");
int plain(int), described(int), twice(int), skipping(int), choosing(int), first(int);
extern const unsigned char bytes[], table[];
int main(void) {
    plain(1), described(1), twice(1), skipping(1), choosing(0), choosing(1), first(1);
    return memcmp(bytes, table, 8) || table[0] != 0xc3;
}"""


@pytest.mark.parametrize("kind", ["dynamic", "i386"])
def test_functions_whose_symbols_have_no_size(kind, tmp_path):
    path = program(tmp_path, UNSIZED, "-fno-pie", "-no-pie", kind=kind)
    events, trace = run_traced("", path, functions=["pla*", "described", "twice", "skipping", "choosing", "first"])
    assert (trace.status, trace.notices, len(events)) == (0, [], 14)
    assert texts(events[1::2]) == ["1001", "2001", "2000", "3001", "10", "20", "7001"]
    events, trace = run_traced("", path, functions=["*"])
    assert trace.status == 0
    assert {"second:return", "frame_dummy:return"} <= {event.marker for event in events}
    assert "table:entry" not in trace.markers


@pytest.mark.parametrize("isa", ARM_ISAS)
def test_the_extent_without_a_size_on_arm(isa, tmp_path):
    back, skip = ("ret", "cbz x0, 1f") if isa == "aarch64" else ("bx lr", "cmp r0, #0; beq 1f")
    code = f".text; .globl bare; .type bare, %function; bare: {skip}; {back}; .word 7; 1: {back}; .word 8"
    path = build_text(tmp_path, f'__asm__("{code}"); int main(void) {{ return 0; }}', isa=isa)
    _, body = function_body(path, "bare")
    assert [exit.text for exit in body.exits] == [back, back]


def function_body(path, name):
    code_map = CodeMap(elf := open_linked(str(path))[0], [])
    function = code_map.program.function_containing(elf.code_address(elf.symbols.named(name)[0].value))
    return code_map.analysis, body_of(code_map.analysis, function)


# `execute` has no frame, and leaves by a return or by a call through a pointer, which may be to itself.
THREADED = f"""typedef long Step(void **code, long value);
void *const *operations;
static void *volatile resumption;
{APART} long finish(void **code, long value) {{ return value + !code; }}
{APART} long execute(void **code, long value) {{
    static void *const labels[] = {{&&add, &&twice, &&resume, &&call, &&stop}};
    if (!code) return operations = labels, 0;
    goto **code++;
add: value += 1000; goto **code++;
twice: value *= 2; goto **code++;
resume: resumption = *code++; value++; goto *resumption;
call: return ((Step *)*code)(code + 1, value);
stop: return value;
}}
{APART} long indexed(const unsigned char *code, long value) {{
    static void *const labels[] = {{&&add, &&stop}};
    goto *labels[*code++];
add: value += 1000; goto *labels[*code++];
stop: return value;
}}
{APART} long relative(const unsigned char *code, long value) {{
    static const int offsets[] = {{0, (char *)&&stop - (char *)&&add}};
    goto *((char *)&&add + offsets[*code++]);
add: value += 1000; goto *((char *)&&add + offsets[*code++]);
stop: return value;
}}
int main(void) {{
    Step *volatile start = execute;
    const unsigned char *volatile bytes = (const unsigned char *)"\\0\\0\\1";
    start(0, 0);
    void *const *op = operations;
    void *one[] = {{op[0], op[1], op[2], op[0], op[4]}}, *two[] = {{op[0], op[3], execute, op[1], op[3], finish}};
    return start(one, 0) + start(two, 0) + indexed(bytes, 1) + relative(bytes, 2) != 3001 + 2000 + 2001 + 2002;
}}"""


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("dynamic", "-O2"),
        ("i386", "-O2 -fno-pie -no-pie"),
        exhaustive("dynamic", "-O2 -fno-gcse -fno-pie -no-pie"),
        exhaustive("dynamic", "-O2 -fno-asynchronous-unwind-tables -fcf-protection=full"),
        exhaustive("dynamic", "-O2 -mindirect-branch=thunk -fcf-protection=none"),
        exhaustive("dynamic", "-O2 -mindirect-branch=thunk -fcf-protection=none -rdynamic -s"),
        exhaustive("i386", "-O2 -mindirect-branch=thunk -fcf-protection=none -fno-pie -no-pie"),
        exhaustive("dynamic", "-O2 -mcmodel=large"),
    ],
)
def test_a_computed_goto_is_no_return_and_a_call_through_a_pointer_is(kind, flags, tmp_path):
    path = program(tmp_path, THREADED, "-fno-ipa-cp", *flags.split(), kind=kind)
    events, trace = run_traced("", path, functions=["execute", "indexed", "relative"])
    assert (trace.status, trace.notices) == (0, [])
    assert [event.marker.endswith(":entry") for event in events] == 6 * [True, False]
    assert texts(events[1::2]) == ["0", "3001", "?", "?", "2001", "2002"]


# Only the jump table leads to the cold case, which has an exit of its own. The tail call's table has no named function.
STRIPPED = f"""volatile int sum;
{APART} __attribute__((cold)) static void complain(void) {{ sum *= 2; }}
{APART} static int one(int n) {{ return n + sum; }}
{APART} static int two(int n) {{ return n - sum; }}
{APART} int choose(int n) {{
    static int (*const onward[])(int) = {{one, two}};
    static void *volatile const ways[] = {{&&up, &&down}};
    switch (n) {{
    case 0: return sum + 10; case 1: return sum * 3; case 2: return sum ^ 77; case 3: return sum << 2;
    case 4: complain(); return one(44);
    case 5: case 6: goto *ways[n & 1];
    default: __builtin_unreachable();
    }}
up: sum += 5;
down: return onward[n & 1](n);
}}
int main(void) {{ for (int n = 0; n < 7; n++) choose(n); }}"""


@pytest.mark.parametrize("flags", ["-fPIE -pie", "-fno-pie -no-pie"])
def test_every_exit_is_found_in_a_stripped_program(flags, tmp_path):
    events, trace = run_traced("", program(tmp_path, STRIPPED, "-rdynamic", "-s", *flags.split()), functions=["choose"])
    assert (len(events), texts(events[1::2]), trace.notices) == (14, ["10", "0", "77", "0", "44", "?", "?"], [])


def test_a_function_with_an_inline_retpoline_is_refused(tmp_path):
    path = program(tmp_path, THREADED, "-mindirect-branch=thunk-inline", "-fcf-protection=none")
    result = cli("trace", "-f", "execute", "--", path)
    assert (result.status, "as a retpoline does" in result.err) == (2, True)


@pytest.mark.parametrize("cc", ["gcc", "clang", "clang14"])
@pytest.mark.parametrize("isa", ARM_ISAS)
def test_each_jump_that_may_leave_has_a_target_to_check_on_arm(isa, cc, tmp_path):
    text = f"""{THREADED}
    void (*volatile next)(int);
    void framed(int n) {{ next(n); next(n + 1); }}
    int cases(int n, int m) {{
        switch (n) {{ case 0: return m * 7; case 1: return m / 3; case 2: return m ^ 9; case 3: return m << 4;
                      case 4: return ~m; case 5: return m * m; default: return 0; }}
    }}"""
    path = build_text(tmp_path, text, "-O2", isa=isa, cc=cc)

    def indirect_exits(name):
        analysis, body = function_body(path, name)
        jumps = [exit for exit in body.exits if exit.transfer.name == "JUMP" and not isinstance(exit.target, int)]
        return [Locator(analysis).jump_target(jump) for jump in jumps]

    assert indirect_exits("cases") == []
    assert [target.flags & OPERAND_MEMORY for target in indirect_exits("framed")] == [0]
    assert None not in indirect_exits("execute")
    assert indirect_exits("execute") or cc != "gcc"  # clang makes no tail call there, and so has a frame


@pytest.mark.parametrize("flags", ["-fPIE -pie", "-fno-pie -no-pie"])
def test_a_tail_call_of_the_large_code_model_is_followed(flags, tmp_path):
    text = f"""volatile int sum;
    {APART} int inner(int n) {{ return sum += n; }}
    {APART} int outer(int n) {{ if (n > 1) inner(1); return inner(n * 1000); }}
    {APART} int abroad(const char *text) {{ return puts(text); }}
    int main(int count, char **words) {{ return outer(count) + outer(count + 1) + !abroad(words[0]) != 4001; }}"""
    path = program(tmp_path, text, "-mcmodel=large", "-fno-ipa-cp", *flags.split())
    events, trace = run_traced("", path, functions=["outer", "abroad"])
    results = ["1000", "3001", str(len(f"{path}\n"))]
    assert (texts(events[1::2]), len(events), trace.status, trace.notices) == (results, 6, 0, [])


CGO = """package main
// __attribute__((noinline)) int weigh(int n) { volatile int kept = n; return kept * 3 + 100000; }
import "C"
//go:noinline
func work() int { return int(C.weigh(2)) }
func main() { println(work()) }
"""


@pytest.mark.exhaustive
def test_the_c_functions_of_a_go_program_are_traced_and_no_others(tmp_path):
    (tmp_path / "main.go").write_text(CGO)
    go_build("-o", "whole", "main.go", cwd=tmp_path, CGO_LDFLAGS="-rdynamic")
    check("strip", "-o", "stripped", "whole", cwd=tmp_path)
    for path in tmp_path / "whole", tmp_path / "stripped":
        events, trace = run_traced("", path, functions=["weigh=%d"])
        assert (lines(events), trace.status) == (["weigh:entry 2", "weigh:return 100006"], 0)
        result = cli("trace", "-f", "crosscall2", "--", path)
        assert (result.status, "Go's stacks are too small" in result.err) == (2, True)
    assert cli("trace", "-f", "main.work", "--", tmp_path / "whole").status == 2
