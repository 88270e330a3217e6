"""glibc's own USDT probes, which some systems have in every program, match only a pattern with a colon."""

import pytest
from support.processes import Target
from support.tools import cli
from support.tracing import program, run_traced

import markpatch

STAND_IN = "void lock(void) { STAP_PROBE(libc, stand_in); STAP_PROBE(rtld, stand_in); }"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A program with a probe of its own, and one with none. A library has probes under glibc's providers."""
    directory = tmp_path_factory.mktemp("providers")
    library = str(program(directory, STAND_IN, "-shared", "-fPIC", name="libstand_in.so"))
    text = "void lock(void); int main(void) { lock(); hit(1); ANSWER(lock(); hit(2)) }"
    program(directory, text, library, name="probed")
    program(directory, "/* No probes. */ void lock(void); int main(void) { lock(); }", library, name="bare")
    return directory


def test_a_trace_of_everything_is_of_the_programs_own(built):
    def traced(patterns):
        return [event.marker for event in run_traced(patterns, "sh", "-c", f"{built}/probed </dev/null")[0]]

    assert traced("*") == ["app:ev"]
    assert traced("* *:stand_in") == ["libc:stand_in", "rtld:stand_in", "app:ev"]


def test_so_is_switching_everything(built):
    with Target(built / "probed", user=None) as target:
        assert markpatch.enable_process(target.pid, "*").changed == ("app:ev",)
        assert markpatch.enable_process(target.pid, "libc:stand*").changed == ("libc:stand_in",)
        assert [line.split()[0] for line in target.ask()[1]] == ["libc:stand_in:", "app:ev:"]
    result = cli("enable", built / "libstand_in.so", "*", "--dry-run")
    assert (result.status, "such as 'libc:*'" in result.err) == (2, True)


def test_they_do_not_make_a_program_one_with_probes(built):
    assert "it has no markers" in cli("trace", "-e", "*", "--", built / "bare").err
    with pytest.raises(markpatch.NoSuchMarkerError, match="it has no markers"):
        markpatch.prepare_run([built / "bare"], enable=["*"])
    assert "a program that it starts" in markpatch.prepare_run(["env", built / "probed"], enable=["*"]).notices[0]
