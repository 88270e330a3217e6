"""Code that the kernel, or a context that is put aside, knows by its address runs correctly after a patch."""

import subprocess

import pytest
from support.processes import Target
from support.tools import ISAS, build_text, check, cli, run
from support.tracing import MARKERS, code_of, program

import markpatch
from markpatch.analysis.rseq import restartable_sequences
from markpatch.elf.opening import open_all

# For each machine: a function whose sequence adds one to a word and runs from 1 to 2, and the signature for its abort.
X86 = "0: mov %eax, %edx\n1: mov (WORD), %eax\nadd $1, %eax\nmov %eax, (WORD)\n2: ret"
ARM = "0: mov r2, r1\n1: ldr r1, [r0]\nadds r1, r1, #1\nstr r1, [r0]\n2: bx lr", "0xe7f5def3", "b 0b"
SEQUENCES = {
    "x86_64": (X86.replace("WORD", "%rdi"), "0x53053053", "jmp 0b"),
    "i386": ("mov 4(%esp), %ecx\n" + X86.replace("WORD", "%ecx"), "0x53053053", "jmp 0b"),
    "aarch64": ("0: mov x2, x1\n1: ldr w1, [x0]\nadd w1, w1, #1\nstr w1, [x0]\n2: ret", "0xd428bc00", "b 0b"),
    "arm": ARM,
    "thumb": ARM,
}


def opened(path):
    return next(open_all(str(path)))


def with_sequence(directory, isa, section, *flags):
    body, signature, retry = SEQUENCES[isa]
    word = ".quad {}" if "64" in isa else ".long {}, 0"
    fields = "\n".join(word.format(it) for it in ("1b", "2b - 1b", "4b"))
    assembly = f""".text
        {".syntax unified; .thumb; .thumb_func" if isa == "thumb" else ""}
        .globl bump; .type bump, %function
        bump: {body}
        .size bump, . - bump
        .balign 4; .long {signature}
        4: {retry}
        .section {section}, "aw"; .balign 32; .long 0, 0
        {fields}
        .text"""
    text = "__asm__(" + "\n".join(f'"{line.strip()}\\n"'.replace('"aw"', '\\"aw\\"') for line in assembly.split("\n"))
    text += ");\nvoid bump(int *); int main(void) { int n = 1; bump(&n); return n - 2; }"
    return build_text(directory, text, "-O1", *flags, isa=isa)


@pytest.mark.parametrize("kind", ["program", "object", "unnamed"])
@pytest.mark.parametrize("isa", ISAS)
def test_no_part_of_a_restartable_sequence_is_patched(isa, kind, tmp_path):
    path = with_sequence(tmp_path, isa, ".data" if kind == "unnamed" else "__rseq_cs", *["-c"] * (kind == "object"))
    elf, output = opened(path), tmp_path / "patched"
    ((start, end, _),) = restartable_sequences(elf)
    (function,) = (it for it in elf.symbols.functions() if it.name == "bump")
    announcing, commit = start - (4 if isa in ("aarch64", "arm") else 2), end - (4 if isa in ("aarch64", "arm") else 2)
    for address in announcing, start, commit:
        place = f"bump+{address - function.start}"
        for words in ["fence", path, "--before", place], ["patch", path, "--at", place, "--insert", "nop"]:
            status, _, err = cli(*words, "-o", output)
            assert (status, "restartable sequence" in err, output.exists()) == (2, True, False), err
    assert cli("patch", path, "--at", "main", "--insert", "nop", "-o", output).status == 0
    assert kind == "object" or run(output, isa=isa).returncode == 0


@pytest.mark.parametrize("flags", [["-pie"], ["-no-pie"], ["-fuse-ld=lld", "-B/usr/lib/llvm-19/bin"]])
def test_a_sequence_is_found_without_sections(flags, tmp_path):
    path = with_sequence(tmp_path, "x86_64", "__rseq_cs", *flags)
    sequences = restartable_sequences(opened(path))
    check("llvm-objcopy-19", "--strip-sections", path, tmp_path / "bare")
    assert (len(sequences), restartable_sequences(opened(tmp_path / "bare"))) == (1, sequences)


PREEMPTED = r"""#include <sys/rseq.h>
static long *counter;
__attribute__((noipa)) void bump(long *to, void *area) {
    __asm__ volatile(".pushsection __rseq_cs,\"aw\"\n.balign 32\n3: .long 0, 0\n.quad 1f, 2f - 1f, 4f\n.popsection\n"
                     "0: lea 3b(%%rip), %%rax\nmov %%rax, 8(%1)\n"
                     "1: mov (%0), %%rax\nadd $1, %%rax\nmov %%rax, (%0)\n2:\n"
                     ".pushsection __rseq_failure,\"ax\"\n.long 0x53053053\n4: jmp 0b\n.popsection"
                     : : "r"(to), "r"(area) : "rax", "memory");
    STAP_PROBE(app, bumped);
}
static void interrupt(int number) { mprotect(counter, 4096, PROT_READ | PROT_WRITE); *counter += 100; }
int main(void) {
    counter = mmap(0, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, interrupt);
    bump(counter, (char *)__builtin_thread_pointer() + __rseq_offset);
    return *counter;
}"""


@pytest.mark.parametrize("selection", [("-f", "bump"), ("-e", "app:bumped")])
@pytest.mark.parametrize("optimization", ["-Os", "-O2"])
def test_a_traced_sequence_is_still_restarted(optimization, selection, tmp_path):
    """The fault stands for a preemption just before the commit. A sequence that is not restarted stores 1."""
    # If `bump` came last, the abort handler's signature would follow, and only its one-byte `ret` could change.
    path = program(tmp_path, PREEMPTED, optimization, "-fno-toplevel-reorder")
    status, _, err = cli("trace", *selection, "-o", tmp_path / "events", "--", path)
    assert subprocess.run([path]).returncode == 101
    assert status == 101 or (status, "restartable sequence" in err, optimization) == (2, True, "-Os"), err


# Each line of input runs the coroutine until it faults, and the fault's handler leaves it where it is.
PARKING = """#include <ucontext.h>
static ucontext_t top, task, aside;
static char *page;
static long result;
__attribute__((noipa)) long get(char *at) { BODY; }
static void yield(int number) { swapcontext(&aside, &top); }
static void body(void) { for (;; mprotect(page, 4096, PROT_NONE)) result += get(page); }
int main(void) {
    memset(malloc(BALLAST), 1, BALLAST);
    page = mmap(0, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, yield);
    getcontext(&task), task.uc_stack = (stack_t){malloc(1 << 16), 0, 1 << 16}, makecontext(&task, body, 0);
    swapcontext(&top, &task);
    ANSWER(mprotect(page, 4096, PROT_READ); swapcontext(&top, &aside); printf("%ld ", result); hit(n))
}"""


@pytest.mark.parametrize(("kind", "ballast"), [("dynamic", 1), ("dynamic", 8 << 20), ("i386", 1)])
def test_a_parked_frame_is_moved_out_of_the_way(kind, ballast, tmp_path, monkeypatch):
    """The load that faults is the second of the instructions that the entry's jump replaces."""
    register = "(%%eax)" if kind == "i386" else "(%%rdi)"
    load = f'__asm__ volatile("cld; cmpb $0, {register}; cld; cld" : : "D"(at) : "memory"); return 1'
    flags = f"-DBODY={load}", f"-DBALLAST={ballast}", "-fno-builtin", "-fcf-protection=none"
    text = PARKING
    if kind == "i386":
        flags = flags[0].replace('"D"', '"a"'), *flags[1:], "-fno-pie", "-no-pie"
        text = text.replace("noipa", "noipa, regparm(1)")
    with Target(program(tmp_path, text, *flags, kind=kind), user=None) as target:
        code = code_of(target.pid)
        with markpatch.trace(functions=["get"], pid=target.pid):
            assert [target.ask()[0] for _ in range(2)] == ["2 ok", "3 ok"]
        assert ([target.ask()[0] for _ in range(2)], code_of(target.pid) == code) == (["4 ok", "5 ok"], True)


def test_a_hit_that_is_parked_can_end_after_the_trace_has(tmp_path):
    """The recorder faults as it reads the string."""
    flags = '-DBODY=MARK(own, "%s", at); return 1 + *(volatile char *)at', "-DBALLAST=1"
    with Target(program(tmp_path, MARKERS + PARKING, *flags), user=None) as target:
        with markpatch.trace("own", pid=target.pid):
            assert target.ask()[0] == "2 ok"
        assert [target.ask()[0] for _ in range(2)] == ["3 ok", "4 ok"]
