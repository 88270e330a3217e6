"""Fixes in C go into a running process, bound to what that has loaded."""

import errno
import os
import subprocess
import sys

import pytest
from support.fixes import fix_object
from support.ordinary import ordinary_user
from support.processes import NOBODY, native, open_directory
from support.service import SOURCES, Service, build_plugin, build_service, mappings_of, patches_in
from support.tools import build, build_text, capture, check, cli, exhaustive, need
from support.tracing import code_of, eventually, finish

import markpatch
from markpatch.targets.process.live_patches import switching

OLD, NEW, WRONG = range(3)

FAILING_FSYNC = """#include <errno.h>
int __wrap_fsync(int descriptor) { (void)descriptor; errno = EIO; return -1; }
"""
TRIPLING = "int __real_plugin_scale(int); int __wrap_plugin_scale(int n) { return 3 * __real_plugin_scale(n); }"
COUNTING = "static int calls; int __wrap_limit(void) { return ++calls; }"


def build_fix(directory, source, *flags, isa="x86_64"):
    return build(directory / "fix.o", SOURCES / source, "-O2", "-g", "-fPIC", "-c", *flags, isa=isa)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_service(tmp_path_factory.mktemp("service"))


@pytest.fixture
def service(program):
    with Service(program) as running:
        yield running


@pytest.mark.parametrize(
    ("isa", "flags"),
    [("x86_64", "-pie"), ("i386", "-pie"), ("x86_64", "-no-pie -fno-pie"), ("x86_64", "-fno-plt -Wl,-z,now")],
)
def test_a_fix_is_bound_to_the_program_and_its_libraries(tmp_path, isa, flags):
    fixes = [build_fix(tmp_path, "bound.c", isa=isa)]
    with Service(build_service(tmp_path, *flags.split(), isa=isa)) as service:
        before = code_of(service.pid)
        service("scale")
        service.patch(fixes=fixes)
        assert patches_in(service.pid) == {"fix": ["price", "fsync"]}
        assert [service("price", n) for n in range(8)] == [16, 2, errno.EBADF, 21, 43, 111, ord("/"), 710]
        assert [service("requests"), service("sync")] == [22, errno.EIO]
        assert not [line for line in mappings_of(service.pid) if line.split()[1].startswith("rwx")]
        service.revert("fix")
        assert [service("price", 0), service("sync"), code_of(service.pid)] == [10, errno.EINVAL, before]


def test_a_librarys_function_is_wrapped_for_all_callers_unless_a_module_is_named(service, tmp_path):
    source = tmp_path / "triple.c"
    source.write_text(TRIPLING)
    assert cli("patch", "--pid", service.pid, "--with", source).status == 0
    assert [service("scale"), service("twice")] == [6, 36]
    service.revert("triple")
    service.patch(fixes=[source], module="service")
    assert [service("scale"), service("twice")] == [6, 4]


@pytest.mark.parametrize("flags", ["-mtls-dialect=gnu", "-mtls-dialect=gnu2"])
def test_a_fix_in_a_library_uses_its_thread_locals(service, tmp_path, flags):
    service.patch(fixes=[build_fix(tmp_path, "counting_calls.c", flags)])
    assert [service("twice"), service("scale"), service("twice")] == [41, 2, 42]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("double cbrt(double); volatile double x; int __wrap_limit(void) { return (int)cbrt(x); }", "'cbrt'.*loads no"),
        ("int only_opened(int); int __wrap_limit(void) { return only_opened(1); }", "libsecond.so.*could be closed"),
        (f"{COUNTING} __attribute__((constructor)) static void start(void) {{ calls = getpid(); }}", "run 'start'"),
        ("int __wrap_nowhere(void) { return 1; }", "neither defines nor imports 'nowhere'"),
        (TRIPLING, "plugin_scale is in 2 modules"),
    ],
)
def test_what_cannot_be_bound_is_refused_by_name(service, tmp_path, text, message):
    service("open", build_plugin(tmp_path / "libsecond.so", "-Dplugin_twice=only_opened"))
    before = mappings_of(service.pid), code_of(service.pid)
    with pytest.raises(markpatch.RefusedError, match=message):
        service.patch(fixes=[fix_object(tmp_path, f"#include <unistd.h>\n{text}")])
    assert (mappings_of(service.pid), code_of(service.pid)) == before


def test_a_patch_that_goes_in_again_reuses_its_region_and_starts_afresh(service, tmp_path):
    fix, sizes = fix_object(tmp_path, COUNTING), set()
    for _ in range(3):
        service.patch(fixes=[fix])
        assert [service("limit"), service("limit")] == [1, 2]
        service.revert("fix")
        sizes.add(len(mappings_of(service.pid)))
    assert len(sizes) == 1


def test_variables_that_the_program_points_at_are_never_reset(service, tmp_path):
    text = """extern int *opened; static int own;
    int __wrap_limit(void) { int kept = opened ? *opened : 0; opened = opened ?: &own; own += 5; return kept; }"""
    for expected in (0, 5):
        service.patch(fixes=[fix_object(tmp_path, text)])
        assert service("limit") == expected
        service.revert("fix")


def test_a_call_goes_in_and_out_of_one_region(service, tmp_path):
    fix = fix_object(
        tmp_path, "extern volatile int rejected; void note(int n) { static int sum; rejected = sum += n; }"
    )
    sizes = set()
    for _ in range(2):
        service.patch(markpatch.Call("price", "note(n)"), fixes=[fix])
        assert [service("price", 1), service("price", 2)] == [101, 203]
        service.revert("fix")
        assert service("price", 3) == 303
        sizes.add(len(mappings_of(service.pid)))
    assert len(sizes) == 1


def test_a_pointer_to_an_import_is_wrapped_unless_the_program_has_changed_it(tmp_path):
    text = """#include <stdio.h>
    #include <unistd.h>
    static int own(int descriptor) { return descriptor + 7; }
    int (*volatile kept)(int) = fsync, (*volatile changed)(int) = fsync;
    int main(void)
    {
        for (changed = own; getchar() != EOF; fflush(stdout))
            printf("%d\\n", 100 * kept(0) + changed(0));
    }"""
    with Service(build_text(tmp_path, text, "-O2")) as service:
        service.patch(fixes=[fix_object(tmp_path, "int __wrap_fsync(int descriptor) { return descriptor + 2; }")])
        assert service() == 207
        service.revert("fix")
        assert service() == -93


def test_a_seccomp_filter_is_a_reason_to_refuse(tmp_path):
    text = """#include <linux/filter.h>
    #include <linux/seccomp.h>
    #include <stdio.h>
    #include <sys/prctl.h>
    __attribute__((noipa)) int limit(void) { return 10; }
    int main(void)
    {
        struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &allow});
        for (; getchar() != EOF; fflush(stdout))
            printf("%d\\n", limit());
    }"""
    with Service(build_text(tmp_path, text, "-O2")) as service:
        arguments = "patch", "--pid", service.pid, "--with", fix_object(tmp_path, COUNTING)
        result = cli(*arguments)
        assert (result.status, "--despite-seccomp" in result.err, service()) == (2, True, 10)
        assert (cli(*arguments, "--despite-seccomp").status, service()) == (0, 1)
        assert (cli("revert", "fix", "--pid", service.pid).status, service()) == (0, 10)


def test_a_changed_header_gives_new_code_and_each_version_reuses_its_region(service, tmp_path):
    (tmp_path / "fix.c").write_text('#include "value.h"\nint __wrap_limit(void) { return VALUE; }')
    sizes = []
    for value in (1, 2, 1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        service.patch(fixes=[tmp_path / "fix.c"])
        assert service("limit") == value
        service.revert("fix")
        sizes.append(len(mappings_of(service.pid)))
    assert sizes[1] == sizes[2] == sizes[3]


@pytest.mark.parametrize(
    ("isa", "flags"), [("x86_64", "-pie"), ("i386", "-pie"), ("x86_64", "-static"), ("x86_64", "-O0")]
)
def test_unwinders_pass_through_a_wrapper_until_the_last_thread_has_left_it(tmp_path, isa, flags):
    program = build(tmp_path / "program", SOURCES / "unwinding.cpp", "-O2", flags, "-pthread", *native(isa), isa=isa)
    with Service(program) as service:
        frames, before = service("frames"), code_of(service.pid)
        service.patch(fixes=[build_fix(tmp_path, "cleaning.cpp", isa=isa)])
        with markpatch.trace(functions=["sleeper*"], pid=service.pid) as trace:
            finish(trace)
        assert [service("throw"), service("frames"), service("sleep")] == [11, frames + 1, 1]
        service.revert("fix", wait=False)
        assert [service("throw"), service("cancel")] == [1, 11]
        with pytest.raises(markpatch.RefusedError, match="no patch named"):
            service.revert("fix")
        assert code_of(service.pid) == before


def test_gdb_names_a_wrapper(service, tmp_path):
    need("gdb")
    text = "int __real_await_request(int); int __wrap_await_request(int n) { return __real_await_request(n) + 1; }"
    service.patch(fixes=[fix_object(tmp_path, text)])
    service.start("block")
    output = capture("gdb", "-nx", "-batch", "-p", service.pid, "-ex", "thread apply all bt").stdout
    assert output.index(" await_request ") < output.index(" __wrap_await_request ") < output.index(" in_request ")
    assert service("wake") == 3


@pytest.mark.parametrize(
    ("rounds", "is_nested"),
    [(5, False), (5, True), exhaustive(100, False), pytest.param(1000, False, marks=pytest.mark.on_request)],
)
def test_a_wrapper_goes_in_and_out_under_eight_busy_threads(service, tmp_path, monkeypatch, rounds, is_nested):
    monkeypatch.setattr(switching, "WAIT", 120)  # The threads have the lowest priority, and the machine may be busy.
    fix = build_fix(tmp_path, "adding.c", f"-DNESTED={is_nested:d}")
    if rounds > 5:  # This keeps the hooks for unwinders in, which saves a third of the time.
        service.patch(fixes=[fix_object(tmp_path, COUNTING, name="other")])
    service("busy")
    before = len(mappings_of(service.pid))
    # The script talks to the service. Its helpers are forked far more quickly than those of a process as large as this.
    script = f"""
import markpatch
from markpatch.targets.process.live_patches import switching
switching.WAIT = {switching.WAIT}
for _ in range({rounds}):
    markpatch.patch(None, fixes=["{fix}"], pid={service.pid})
    assert input("outer\\n") == "1005"
    markpatch.revert("fix", pid={service.pid})
    assert input("outer\\n") == "5"
"""
    subprocess.run(
        [sys.executable, "-c", script], stdin=service.process.stdout, stdout=service.process.stdin, check=True
    )
    eventually(lambda: service("count", OLD))
    service.patch(fixes=[fix])
    eventually(lambda: service("count", NEW))
    assert service("count", WRONG) == 0
    assert len(mappings_of(service.pid)) < before + 40


def test_a_user_with_no_privileges_patches_a_program_whose_files_are_deleted():
    with open_directory() as directory:
        user, program = ordinary_user(directory), build_service(directory)
        fixes = fix_object(directory, TRIPLING, name="triple"), fix_object(directory, COUNTING, name="count")
        with Service(program, user=NOBODY) as service:
            program.unlink()
            os.replace(build_plugin(directory / "new.so", "-O0"), directory / "libplugin.so")
            for fix in fixes:
                result = user.tool("patch", "--pid", service.pid, "--with", fix)
                assert result.returncode == 0, result.stderr
            assert [service("twice"), service("limit")] == [36, 1]
            assert "triple" in user.tool("list", "--pid", service.pid).stdout
            assert user.tool("revert", "triple", "--pid", service.pid).returncode == 0
            assert [service("twice"), service("limit")] == [4, 2]


def test_redis_reports_a_failing_fsync_until_the_revert(tmp_path):
    need("redis-server", "redis-cli")
    socket, fix = str(tmp_path / "socket"), tmp_path / "fail_fsync.c"
    fix.write_text(FAILING_FSYNC)
    command = "redis-server", "--port", "0", "--unixsocket", socket, "--save", "", "--logfile", "log"
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            eventually(lambda: capture("redis-cli", "-s", socket, "save").stdout == "OK\n")
            assert cli("patch", "--pid", server.pid, "--with", fix).status == 0
            assert capture("redis-cli", "-s", socket, "save").stdout.startswith("ERR")
            assert "Input/output error" in (tmp_path / "log").read_text()
            assert cli("revert", "fail_fsync", "--pid", server.pid).status == 0
            assert check("redis-cli", "-s", socket, "save") == "OK\n"
        finally:
            server.kill()
