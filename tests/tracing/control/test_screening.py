"""A child rules out the libraries in which a trace has nothing to do, and no other."""

import os
import re
import sys

import pytest
from support.processes import Target
from support.tools import build_text, check, with_sdt

from markpatch import resources
from markpatch.arch import architecture_of_host
from markpatch.targets.process.modules import Process
from markpatch.targets.process.plain_libraries import hookless_executable, plain_libraries

PLAIN = [f"plain{index}" for index in range(12)]
SOURCES = {
    "marked": '#include <markpatch.h>\nvoid marked(void) { MARK(in_library, "hit"); }',
    "probed": "#include <sys/sdt.h>\nvoid probed(void) { STAP_PROBE(library, probe); }",
    "wrapper": """long syscall(long number) {
        __asm__ volatile("syscall" : "+a"(number) : : "rcx", "r11", "memory");
        return number; }""",
    "go": '__attribute__((section(".go.buildinfo"), used)) static const char info[32] = "Go";',
    **{name: f"void {name}(void) {{}}" for name in PLAIN},
}
MAIN = """#include <stdio.h>
void marked(void);
int main(void) { while (getchar() != EOF) marked(), puts("ok"), fflush(stdout); }"""

# Prints the libraries that the matcher searches itself once the child has ended, and the markers that it has found.
TRACE = """
import os, sys, markpatch
from markpatch.tracing.control import matcher, screening
def survey(self, module, original=matcher.ProbeMatcher._survey):
    print("searched", os.path.basename(module.path))
    return original(self, module)
def enter(self):
    os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    return self
matcher.ProbeMatcher._survey, screening.Screening.__enter__ = survey, enter
with markpatch.trace("in_library", "library:*", pid=int(sys.argv[1])) as trace:
    print("found", *sorted(trace.markers))
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("no child is left")
"""


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    directory = tmp_path_factory.mktemp("screening")
    flags = "-O2", "-shared", "-fPIC", *with_sdt(directory)
    libraries = [build_text(directory, text, *flags, name=f"lib{name}.so") for name, text in SOURCES.items()]
    with Target(build_text(directory, MAIN, "-Wl,--no-as-needed", *libraries), user=None) as running:
        yield running


def test_only_libraries_with_nothing_for_a_trace_are_plain(target):
    with Process(target.pid) as process:
        found = {os.path.basename(version.path) for version in plain_libraries(process, process.modules())}
    assert found == {f"lib{name}.so" for name in PLAIN}


def test_an_executable_with_a_system_call_of_its_own_is_not_hookless(target, tmp_path):
    text = MAIN.replace("marked(),", "") + SOURCES["wrapper"]
    with Target(build_text(tmp_path, text, "-O2"), user=None) as other:
        for pid, count in ((target.pid, 1), (other.pid, 0)):
            with Process(pid) as process:
                assert len(list(hookless_executable(process.modules()))) == count


def test_a_trace_searches_only_what_has_not_been_ruled_out(target):
    if len(os.sched_getaffinity(0)) < 2 or not resources.has_packaged_code(architecture_of_host().name):
        pytest.skip("nothing is screened on one processor, or before our C is compiled")
    output = check(sys.executable, "-c", TRACE, str(target.pid))
    searched = set(re.findall(r"searched lib(\w+)\.so$", output, re.MULTILINE))
    assert searched == SOURCES.keys() - PLAIN
    assert output.endswith("found in_library library:probe\nno child is left\n")
