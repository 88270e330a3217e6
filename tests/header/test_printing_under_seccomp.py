"""The built-in probe is not switched on in a program whose seccomp filter may kill it for the probe's calls."""

import pytest
from support.processes import Target, native
from support.tools import ISAS, build_text, capture, cli, exhaustive, need

import markpatch
from markpatch.analysis.seccomp_use import installs_filter
from markpatch.elf.opening import open_linked

PROGRAM = r"""#include <linux/filter.h>
#include <linux/seccomp.h>
#include <markpatch.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
#define ALLOW(call) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
int main(void) {
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ALLOW(write), ALLOW(exit_group),
                                  BPF_STMT(BPF_RET | BPF_K, OTHERS)};
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    for (char letter; read(0, &letter, 1) == 1 && write(1, "\n", 1) == 1;) continue;
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || INSTALL < 0) return 9;
    MARK(ev, "%d", filter.len);
    _exit(0);
}"""
WAYS = {
    "prctl": "prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)",
    "syscall": "syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter)",
    "none": "syscall(SYS_getpid, sleep(22 * !filter.len), &filter)",
    "length": "syscall(SYS_readlinkat, 2, rules, &filter, SYS_seccomp, SYS_seccomp) + prctl(PR_GET_NAME, 22, 22)",
}
INSTALLING = "prctl", "syscall"


def confined(directory, way, *flags, isa="x86_64", others="SECCOMP_RET_KILL_PROCESS"):
    defines = f"-DINSTALL={WAYS[way]}", f"-DOTHERS={others}"
    return build_text(directory, PROGRAM, "-O2", *defines, *flags, name=way, isa=isa)


@pytest.mark.parametrize(
    ("isa", "flags"),
    [
        *((isa, "-pie") for isa in ISAS),
        *(("x86_64", flags) for flags in ("-O0", "-fno-plt", "-static -s")),
        *(exhaustive(isa, flags) for isa in ISAS[1:] for flags in ("-O0", "-static -s")),
    ],
)
def test_a_program_that_installs_a_filter_is_told_from_one_that_does_not(isa, flags, tmp_path):
    files = {way: open_linked(str(confined(tmp_path, way, *flags.split(), isa=isa)))[0] for way in WAYS}
    assert {way: installs_filter(file) for way, file in files.items()} == {way: way in INSTALLING for way in WAYS}


@pytest.mark.parametrize("path", ["/usr/bin/python3.11", "/usr/lib/postgresql/15/bin/postgres"])
def test_ordinary_programs_install_none(path):
    need(path)
    assert not installs_filter(open_linked(path)[0])


@pytest.mark.parametrize("isa", ISAS[:2])
def test_every_way_to_print_is_refused_and_a_trace_works(isa, tmp_path):
    path = confined(tmp_path, "prctl", *native(isa), isa=isa)
    with Target(path, user=None) as target:
        results = [cli("enable", path, "ev", "-o", tmp_path / "on"), cli("enable", "--pid", target.pid, "ev")]
    assert [(result.status, "--despite-seccomp" in result.err) for result in results] == 2 * [(2, True)]
    assert not (tmp_path / "on").exists()
    with pytest.raises(markpatch.RefusedError, match="installs a seccomp filter"):
        markpatch.prepare_run([path], enable=["ev"])
    with markpatch.trace("ev", command=["sh", "-c", f"{path} </dev/null"]) as trace:
        assert ([event.text for event in trace], trace.status) == (["6"], 0)


def test_a_program_whose_library_installs_a_filter_is_refused(tmp_path):
    library = confined(tmp_path, "prctl", "-shared", "-fPIC", "-Dmain=confine")
    text = '#include <markpatch.h>\nint confine(void);\nint main(void) { MARK(own, "hit"); return confine(); }'
    result = cli("enable", build_text(tmp_path, text, library), "own", "--dry-run")
    assert (result.status, "--despite-seccomp" in result.err) == (2, True)


def test_it_prints_once_the_user_has_vouched_for_the_filter(tmp_path):
    path = confined(tmp_path, "syscall", others="SECCOMP_RET_ALLOW")
    assert cli("enable", path, "ev", "--in-place", "--despite-seccomp").status == 0
    result = capture(path, input="")
    assert (result.returncode, result.stderr) == (0, "ev: 6\n")
