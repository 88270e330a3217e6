"""`--call` runs a function of a fix before an instruction, with the program's values as its arguments."""

import re
import signal

import pytest
from support.fixes import fix_object, fixed, output_of
from support.service import Service, build_service
from support.tools import FIXTURES, ISAS, build, build_text, cli, exhaustive, exhaustive_if, run

import markpatch
from markpatch import Call, Insert, RefusedError
from markpatch.arch.neutral import Transfer
from markpatch.elf.file import ElfFile
from markpatch.patching.instructions import CodeMap

SOURCES = FIXTURES / "calls"
ORDERS = SOURCES / "orders.c"
FIRST_ARGUMENT = {"x86_64": "$rdi", "aarch64": "$x0", "arm": "$r0", "thumb": "$r0"}
BUILDS = [
    exhaustive_if(isa != "x86_64" or level == "-O0", isa, cc, level)
    for isa in ISAS
    for cc, level in (("gcc", "-O2"), ("gcc", "-O0"), ("clang", "-O0"))
]


def line_of(comment):
    lines = ORDERS.read_text().splitlines()
    return f"orders.c:{next(number for number, line in enumerate(lines, 1) if f'/* {comment} */' in line)}"


def notes(directory, *flags, isa="x86_64"):
    return build(directory / "notes.o", SOURCES / "notes.c", "-O2", "-g", "-fPIC", "-c", *flags, isa=isa)


def printed(program, fix, *patches, isa="x86_64", **options):
    """Return the lines that a program prints with some patches in it."""
    return output_of(fixed(program, fix, patches=patches, **options), isa=isa).splitlines()


def instructions_of(program, name):
    elf = ElfFile(str(program), program.read_bytes())
    return list(CodeMap(elf, []).locate(elf.code_address(elf.symbols.named(name)[0].value)).code)


@pytest.fixture
def orders(tmp_path):
    return build(tmp_path / "orders", ORDERS, "-O2", "-g")


@pytest.mark.parametrize("isa", ISAS)
def test_every_register_is_kept(isa, tmp_path):
    program = build(tmp_path / "registers", SOURCES / "registers.c", "-O2", isa=isa)
    fix = build(tmp_path / "trample.o", SOURCES / "trample.c", "-O2", "-g", "-fPIC", "-c", isa=isa)
    counts, registers = output_of(program, isa=isa).splitlines()
    assert counts == "errno 33 visits 0"
    assert printed(program, fix, Call("spot", "trample()"), isa=isa) == ["errno 33 visits 1", registers]


@pytest.mark.parametrize(("isa", "cc", "level"), BUILDS)
def test_values_are_passed_as_the_function_declares(isa, cc, level, tmp_path):
    program = build(tmp_path / "orders", ORDERS, level, "-g", isa=isa, cc=cc)
    calls = [
        "scalars(zone, rate, serial, tax)",
        "scalars(arg1, arg2, arg3, arg4)",
        "customer(order->customer->name, order->customer->rank, order->customer->is_new, order->customer->debt)",
        "converted(zone, rate, order->cents, order->weight, serial, order->customer->rank, 1e9)",
        "many('a', -2, 3, 4, 5, 6, 7, order->customer->rank, orders_seen, 1, rate, tax, 4.5, 5, 6e0, 7, 8.5f, 9, zone)",
        r'say("%s\t%d %g %lld %g %d\n", "a,b)", errno, tax, serial, rate, order->customer->rank)',
    ]
    lines = printed(program, notes(tmp_path, isa=isa), *(Call("ship", call) for call in calls), isa=isa)
    assert lines[:7] == [
        *["scalars -3 2.75 700000000 0.25"] * 2,
        "customer ann -2 1 -9",
        "converted -3 2 5000000000 1.5 1 254 127",
        "many 97 -2 3 4 5 6 7 -2 40 1 2.75 0.25 4.5 5 6 7 8.5 9 -3",
        "a,b)\t11 0.25 30064771072 2.75 -2",
        "shipped 1",
    ]
    # The other two orders have a null and a wild customer, so the calls that need one are skipped.
    assert lines[7:] == [*["scalars 0 0 0 0"] * 4, "sum 300", "sum 26"]


@pytest.mark.parametrize(("isa", "cc", "level"), BUILDS)
def test_a_line_gets_the_call_at_every_copy(isa, cc, level, tmp_path):
    program = build(tmp_path / "orders", ORDERS, level, "-g", isa=isa, cc=cc)
    patches = Call(line_of("in doubled"), "number(number)"), Call(line_of("in ship"), "add_100(&fee)")
    lines = printed(program, notes(tmp_path, isa=isa), *patches, isa=isa)
    assert lines == ["shipped 101", "number 1", "sum 300", "number 12", "sum 26"]


@pytest.mark.parametrize("isa", ISAS)
def test_without_debug_information(isa, tmp_path):
    """The fix's types say how the arguments came. A register and `ret` need none."""
    program = build(tmp_path / "orders", ORDERS, "-O2", isa=isa)
    (leaving,) = (each for each in instructions_of(program, "second") if each.transfer is Transfer.RETURN)
    patches = [
        Call("ship", "scalars((char)arg1, arg2, arg3, arg4)"),
        Call("first", f"number((int){FIRST_ARGUMENT.get(isa, 'arg0')})"),
        Call(leaving.address, "number((int)ret)"),
    ]
    lines = printed(program, notes(tmp_path, isa=isa), *patches, isa=isa)
    assert lines[0] == "scalars -3 2.75 700000000 0.25"
    assert lines[-4:] == ["number 1", "sum 300", "number 26", "sum 26"]


def test_a_fix_without_debug_information_gets_each_value_in_its_own_type(orders, tmp_path):
    patches = Call("ship", "scalars(zone, rate, serial, tax)"), Call("ship", "scalars(own_number, 1.5, 16, 2.5f)")
    lines = printed(orders, notes(tmp_path, "-g0"), *patches)
    assert lines[:2] == ["scalars -3 2.75 700000000 0.25", "scalars 7 1.5 10 2.5"]


@pytest.mark.parametrize("cc", ["gcc", exhaustive("clang")])
@pytest.mark.parametrize("isa", ISAS)
def test_a_parameter_is_right_or_refused_at_every_instruction(isa, cc, tmp_path):
    program, fix = build(tmp_path / "orders", ORDERS, "-O0", "-g", isa=isa, cc=cc), notes(tmp_path, isa=isa)
    patches = [Call(each.address, "number(serial)") for each in instructions_of(program, "ship") if each.text != "nop"]
    with pytest.raises(RefusedError) as refused:
        markpatch.patch(program, patches, fixes=[fix], dry_run=True)
    left = [patch for patch in patches if f"patch {patch.place:#x}:" not in str(refused.value)]
    assert "prologue" in str(refused.value)
    assert len(left) > len(patches) / 4
    lines = printed(program, fix, *left, isa=isa)
    assert lines[: lines.index("shipped 1")] == [f"number {7 << 32}"] * len(left)


def test_calls_and_assembly_run_in_the_order_given(orders, tmp_path):
    patches = Call("first", "number($edi)"), Insert("first", "add edi, 4"), Call("first", "number($edi)")
    assert printed(orders, notes(tmp_path), *patches)[1:4] == ["number 1", "number 5", "sum 1100"]


def test_a_call_runs_in_the_original_of_a_wrapped_function(orders, tmp_path):
    wrapper = fix_object(tmp_path, "int __real_first(int); int __wrap_first(int n) { return __real_first(n + 4); }")
    patched = fixed(orders, wrapper, notes(tmp_path), patches=[Call("first", "number(count)")])
    assert output_of(patched).splitlines()[1:3] == ["number 5", "sum 1100"]


@pytest.mark.parametrize("isa", ISAS)
def test_in_a_library_that_does_not_use_errno(isa, tmp_path):
    """The program has its own copy of the library's variable."""
    text = "int level = 1; int scale(int n) { return n * level; }"
    library = build_text(tmp_path, text, "-O2", "-g", "-shared", "-fPIC", name="libscale.so", isa=isa)
    text = """#include <errno.h>
    #include <stdio.h>
    extern int level, scale(int);
    int main(void) { level = 6, errno = 5; int result = scale(2); printf("%d %d\\n", result, errno); }"""
    program = build_text(tmp_path, text, "-O2", "-fno-pie", "-no-pie", "-Wl,--no-as-needed", str(library), isa=isa)
    text = """#include <stdio.h>
    #include <unistd.h>
    void see(int n, int level, int error) { printf("%d %d %d %d\\n", n, level, error, close(-1)); }"""
    fix, call = fix_object(tmp_path, text, isa=isa), Call("scale", "see(n, level, errno)")
    outcome = markpatch.patch(library, [call], fixes=[fix], in_place=True)
    assert output_of(program, isa=isa) == "2 6 5 -1\n12 5\n"
    assert "see(n, level, errno) (added code)" in [edit.subject for edit in outcome.edits]


@pytest.mark.parametrize("flags", [["-mbranch-protection=standard"], exhaustive([])])
def test_with_landing_pads_and_signed_returns(flags, tmp_path):
    text = """int total;
    __attribute__((noipa)) int inner(int n) { return n; }
    __attribute__((noipa)) int outer(int n) { return inner(n) + 1; }
    int (*volatile pointer)(int) = outer;
    void _start(void) {
        pointer(4);
        register long status __asm__("x0") = total, number __asm__("x8") = 93;
        __asm__ volatile("svc 0" :: "r"(status), "r"(number));
    }"""
    options = "-O2", "-g", "-mbranch-protection=standard", "-nostdlib", "-static"
    program = build_text(tmp_path, text, *options, isa="aarch64")
    fix = fix_object(tmp_path, "extern int total; void add(int n) { total += n; }", *flags, isa="aarch64")
    patches = Call("outer", "add(n)"), Call("outer+12", "add(1)"), Call("inner", "add(10)")
    assert run(fixed(program, fix, patches=patches), isa="aarch64").returncode == 15


def test_a_loop_to_the_entry_is_no_new_call(tmp_path):
    text = r"""
    __asm__(".globl down; .type down, @function; down: sub $1, %edi; .nops 5; jg down; ret; .size down, . - down");
    void down(int);
    int main(void) { down(3); }"""
    program, fix = build_text(tmp_path, text, "-O2"), notes(tmp_path)
    assert printed(program, fix, Call("down", "number($edi)")) == ["number 3"]
    assert printed(program, fix, Call("down+0", "number($edi)")) == ["number 3", "number 2", "number 1"]


@pytest.mark.parametrize("isa", ISAS)
def test_backtraces_exceptions_and_cancellation_pass_through(isa, tmp_path):
    text = """
    #include <pthread.h>
    #include <stdio.h>
    struct Guard { ~Guard() { puts("cleaned up"); } };
    extern "C" __attribute__((weak, noinline)) int work(int how) { return printf("working %d\\n", how) + 1; }
    static void *thread(void *) { Guard guard; work(2); return 0; }
    int main() {
        try { work(1); } catch (int number) { printf("caught %d\\n", number); }
        pthread_t id; void *result;
        pthread_create(&id, 0, thread, 0);
        pthread_join(id, &result);
        printf("cancelled %d\\n", result == PTHREAD_CANCELED);
    }"""
    fix = """
    #include <pthread.h>
    namespace fix { void leave(const int how) {
        if (how == 1) throw 42;
        pthread_cancel(pthread_self());
        pthread_testcancel();
    } }"""
    program = build_text(tmp_path, text, "-O2", "-g", "-pthread", suffix=".cpp", isa=isa)
    lines = printed(
        program, fix_object(tmp_path, fix, suffix=".cpp", isa=isa), Call("work", "fix::leave(how)"), isa=isa
    )
    assert lines == ["caught 42", "cleaned up", "cancelled 1"]


def test_numbers_are_converted_as_c_does(tmp_path):
    text = """
    #include <float.h>
    #include <math.h>
    __attribute__((weak, noinline)) void see(double real, long whole) { __asm__(".nops 5" :: "x"(real), "r"(whole)); }
    int main(void) {
        double edges[] = {0, -0.0, 1e-45, 7e-46, 7.1e-46, 1e-39, 1e-310,
                          FLT_MAX, 3.4028235677973366e38, INFINITY, -1e300};
        unsigned long state = 1;
        for (unsigned at = 0; at < sizeof edges / sizeof *edges; at++) see(edges[at], 1ul << 63);
        for (int turn = 0; turn < 20000; turn++) {
            state = state * 6364136223846793005 + 1442695040888963407;
            see(ldexp((long)state >> turn % 60, turn % 251 - 200), (long)state >> turn % 64);
        }
    }"""
    fix = """
    #include <stdio.h>
    #include <string.h>
    void compare(double real, long whole, float a, long b, float c, double d, double e) {
        float narrow = real;
        if (memcmp(&a, &narrow, 4) || (real > -9e18 && real < 9e18 && b != (long)real)) printf("%a\\n", real);
        if (c != (float)whole || d != (double)whole || e != (double)(unsigned long)whole) printf("%ld\\n", whole);
        static int count;
        if (++count == 20011) puts("all");
    }"""
    program = build_text(tmp_path, text, "-O2", "-g", "-Wl,--no-as-needed", "-lm")
    call = Call("see", "compare(real, whole, real, real, whole, whole, (unsigned long)whole)")
    assert printed(program, fix_object(tmp_path, fix), call) == ["all"]


def test_what_cannot_be_passed_is_refused_by_name(orders, tmp_path):
    cases = {
        "number(sernial)": "cannot pass sernial: there is no variable 'sernial'; its parameters are order, zone",
        "number(order->centz)": "cannot pass order->centz: order has no member 'centz'",
        "number(fee)": "cannot pass fee: it is a local, which has no value yet",
        "number(ret)": "cannot pass ret: a function's result is known only at one of its return instructions",
        "number(*order)": "it is a structure; pass its members, or its address as &*order",
        "add_100(&zone)": "cannot pass &zone: it is not in memory",
        "add_100(&order->customer->debt)": "a bit field has no address",
        "add_100(rate)": "it is a floating-point number, and its parameter is a pointer",
        "number($x0)": "cannot pass $x0: x86-64 has no such register",
        'number("one")': "it is a string, and its parameter is no pointer",
        "scalars(0x100000000, 0, 0, 0)": "it does not fit in the 32 bits of its parameter",
        "number()": "'number' takes 1 argument, and the call has 0",
        "say()": "'say' takes at least 1 argument, and the call has 0",
        f"say(0{', 1' * 20})": "from argument 19 on, the call needs more than 96 bytes of stack",
        "by_value(1)": "'by_value' returns a structure",
        "numbr(1)": "no fix defines a function 'numbr'",
        "number(zone + 1)": "at column 13, expected `,` or `)`",
        "number(1,)": "at column 10, expected the name of a variable",
        "number(1) 2": "at column 11, expected the end",
        "number": "expected a function's name and then `(`",
    }
    options = [word for call in cases for word in ("--at", "ship", "--call", call)]
    status, _, errors = cli("patch", orders, "--with", notes(tmp_path), *options, "-o", tmp_path / "out")
    assert status == 2
    assert not (tmp_path / "out").exists()
    assert [why for why in cases.values() if why not in errors] == []


def test_a_call_needs_a_fix_its_bytes_and_a_linked_file(orders, tmp_path):
    fix = notes(tmp_path)
    with pytest.raises(RefusedError, match="--call runs a function of a FIX"):
        markpatch.patch(orders, [Call("ship", "number(1)")], dry_run=True)
    with pytest.raises(RefusedError, match="cc were expected"):
        markpatch.patch(orders, [Call("ship", "number(1)", expect="cc")], fixes=[fix], dry_run=True)
    with pytest.raises(RefusedError, match="patch the linked file"):
        unlinked = build(tmp_path / "orders.o", ORDERS, "-O2", "-c")
        markpatch.patch(unlinked, [Call("ship", "number(1)")], fixes=[fix], dry_run=True)


@pytest.mark.parametrize("flags", [["-static"], exhaustive(["-no-pie"]), exhaustive(["-fcf-protection"])])
def test_from_a_source_file_and_out_again(flags, tmp_path):
    program = build(tmp_path / "orders", ORDERS, "-O2", "-g", *flags)
    (source := tmp_path / "count.c").write_text(
        "#include <errno.h>\nvoid count(int *fee, int error) { *fee += error; errno = 0; }"
    )
    original, place = program.read_bytes(), line_of("in ship")
    options = ["--at", place, "--call", "count(&fee, errno)"] * 2
    assert cli("patch", program, "--with", source, *options, "--in-place").status == 0
    assert output_of(program).startswith("shipped 23\n")
    assert re.search(rf"count\b.*{place}", cli("list", program).out)
    assert cli("revert", "count", program, "--in-place").status == 0
    assert program.read_bytes() == original


@pytest.mark.parametrize("isa", ["x86_64", "i386"])
def test_in_a_running_process(isa, tmp_path):
    text = "extern int rejected; void add(int n, int more, double half) { rejected += (n + more) * half; }"
    fix = fix_object(tmp_path, text, isa=isa)
    with Service(build_service(tmp_path, isa=isa)) as service:
        service.patch(Call("price", "add(n, quota, 0.5)"), fixes=[fix])
        assert [service("price", 3), service("price", 1)] == [305, 109]
        service.revert("fix")
        assert service("price", 3) == 309


def test_a_line_with_several_copies_in_a_running_process(tmp_path):
    text = """#include <stdio.h>
    int seen;
    static inline __attribute__((always_inline)) int doubled(int n) {
        fflush(stdout);
        return 2 * n;
    }
    __attribute__((noipa)) int answer(int n) {
        int result = doubled(n);
        return result + doubled(n) + seen;
    }
    int main(void) {
        for (char line[8]; fgets(line, sizeof line, stdin); fflush(stdout)) printf("%d\\n", answer(*line - '0'));
    }"""
    fix = fix_object(tmp_path, "extern int seen; void note(int n) { seen = seen * 100 + n; }")
    with Service(build_text(tmp_path, text, "-O2", "-g")) as service:
        assert service(1) == 4
        with pytest.raises(RefusedError, match="the compiler has copied the line"):
            service.patch(Insert("program.c:4", "nop"))
        service.patch(Call("program.c:4", "note(n)"), fixes=[fix])
        assert service(1) == 4 + 101


CONFINED = r"""#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int seen, port = 7;
__attribute__((noipa)) int serve(const int *request, int id) { return *request + id; }
int main(void)
{
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT))
        return 99;
    serve(&port, 2);
    return (int)syscall(SYS_exit, seen);
}
"""


def test_a_program_that_confines_itself_gets_no_call_that_checks_memory(tmp_path):
    program = build_text(tmp_path, CONFINED, "-O2", "-g")
    fix = fix_object(tmp_path, "extern int seen; void note(int number) { seen += number; }")
    assert run(fixed(program, fix, patches=[Call("serve", "note(id)"), Call("serve", "note(port)")])).returncode == 9
    arguments = "patch", program, "--with", fix, "--at", "serve", "--call", "note(*request)", "-o", tmp_path / "out"
    refused = cli(*arguments)
    assert (refused.status, "seccomp filter" in refused.err, (tmp_path / "out").exists()) == (2, True, False)
    assert (cli(*arguments, "--despite-seccomp").status, run(tmp_path / "out").returncode) == (0, -signal.SIGKILL)
