"""A library's function that is named in full and cannot be patched is an error, as the executable's is."""

import pytest
from support.tools import build_text, cli
from support.tracing import program

import markpatch

# A system call cannot be moved, and `cramped` has nothing else before its end. Its C++ twin is cramped::twin().
LIBRARY = r"""#define FUNCTION(name, code) \
    __asm__(".text; .globl " #name "; .type " #name ", @function;" #name ":" code "; .size " #name ", . - " #name)
FUNCTION(cramped, "syscall; ret");
FUNCTION(_ZN7cramped4twinEv, "syscall; ret");
int roomy(int n) { return n * 1000 + 1; }"""
LINKED = 'int roomy(int); int main(void) { return puts("ran") < 0 || roomy(1) != 1001; }'
OPENING = """int main(int count, char **words) {
    return puts("ran") < 0 || ((int (*)(int))dlsym(dlopen(words[1], RTLD_NOW), "roomy"))(1) != 1001;
}"""


@pytest.fixture
def library(tmp_path):
    return build_text(tmp_path, LIBRARY, "-O2", "-shared", "-fPIC", name="libcramped.so")


def test_a_command_that_starts_with_the_library_never_runs(library, tmp_path, capfd):
    path = program(tmp_path, LINKED, str(library))
    for words in ["cramped", "roomy"], ["cramped::twin", "roomy"], ["_ZN7cramped4twinEv", "roomy"], ["cram*"]:
        result = cli("trace", "-f", *words, "--", path)
        assert (result.status, "cannot trace the function 'cramped" in result.err) == (2, True)
    assert capfd.readouterr().out == ""
    result = cli("trace", "-f", "cram*", "roomy", "-o", tmp_path / "out", "--", path)
    assert (result.status, "cannot trace the function 'cramped'" in result.err) == (0, True)


def test_a_library_that_is_opened_later_fails_the_trace_at_its_end(library, tmp_path, capfd):
    command, out = [program(tmp_path, OPENING), library], tmp_path / "out"
    for verb in "trace", "stat", "record":
        result = cli(verb, "-f", "cramped", "roomy", "-o", out, "--", *command)
        assert (result.status, capfd.readouterr().out) == (2, "ran\n")
        assert "cannot trace the function 'cramped'" in result.err and "incomplete: 'cramped'" in result.err
        assert b"roomy" in out.read_bytes() or verb == "record"
    assert [row.count for row in markpatch.stat(input=out).rows] == [1]
    assert cli("trace", "-f", "cram*", "-o", out, "--", *command).status == 2
    assert cli("trace", "-f", "cram*", "roomy", "-o", out, "--", *command).status == 0

    events = []
    refusal = pytest.raises(markpatch.RefusedError, match="'cramped' could not be traced")
    with markpatch.trace(functions=["cramped", "roomy"], command=command) as trace, refusal:
        events.extend(event.marker for event in trace)
    assert (events, trace.status) == (["roomy:entry", "roomy:return"], 0)
    with pytest.raises(markpatch.RefusedError):
        markpatch.stat(functions=["cramped"], command=command)
