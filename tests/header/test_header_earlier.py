"""The built-in probe of an earlier header is guarded, and `enable --pid` looks at descriptor 2 for it."""

import pytest
from support.header import build, build_text
from support.processes import Target
from support.release import unpack_release
from support.tools import ISAS, capture, check, cli, exhaustive, run, switched_on, with_sdt
from support.tracing import code_of, program

import markpatch
from markpatch.targets.process.modules import Module

# It sets descriptor 2 up as its argument says. Then it answers each line with how many bytes a hit put in "data".
WAITING = r"""#include <fcntl.h>
#include <markpatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/sdt.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>
int main(int count, char **words) {
    const char *state = words[count - 1];
    struct stat status = {0};
    int ends[2] = {0, 0};
    if (!strcmp(state, "unread") && !pipe(ends)) dup2(ends[1], 2), close(ends[0]);
    else if (strcmp(state, "usual")) close(2);
    if (!strcmp(state, "closing")) open("data", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (!strcmp(state, "data") && write(open("data", O_WRONLY | O_CREAT, 0600), "\1\0\2", 3) != 3) return 1;
    if (!strcmp(state, "network")) socket(AF_INET, SOCK_DGRAM, 0);
    while (getchar() != EOF) {
        MARK(ev, "%d", count);
        STAP_PROBE1(app, ev, count);
        __asm__ volatile("nop; nop; nop; nop; nop");
        stat("data", &status);
        printf("%ld\n", (long)status.st_size - 3 * !strcmp(state, "data"));
        fflush(stdout);
    }
}"""
CONFINING = """#include <linux/filter.h>
#include <sys/prctl.h>
#include <unistd.h>
int main(int count, char **words) {
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, 2, &(struct sock_fprog){1, &(struct sock_filter)BPF_STMT(BPF_RET, 0x7fff0000)});
    return count > 1 && execv(words[1], words + 1);
}"""
REASONS = {
    "closed": "is closed, and goes to the next file",
    "closing": "is closed on exec",
    "data": "other than lines of text",
    "network": "is a network socket",
    "unread": "is a pipe that nothing reads",
}


@pytest.fixture(scope="module")
def programs(release, tmp_path_factory):
    directory = tmp_path_factory.mktemp("waiting")
    flags = "-O2", *with_sdt(directory)
    earlier = build_text(directory, WAITING, *flags, name="earlier", include=release.include)
    return earlier, build_text(directory, WAITING, *flags)


@pytest.mark.parametrize("state", REASONS)
def test_an_earlier_probe_is_silent_or_refused_where_it_would_do_harm(programs, state, tmp_path):
    status = 0 if state in ("closing", "unread") else 2
    with Target(programs[0], state, user=None, cwd=tmp_path) as target:
        result = cli("enable", "--pid", target.pid, "ev")
        assert (result.status, REASONS[state] in result.err, target.ask()) == (status, True, ("0", []))


def test_an_earlier_probe_prints_to_a_usual_standard_error(programs, tmp_path):
    with Target(programs[0], "usual", user=None, cwd=tmp_path) as target:
        assert "built-in probe of an earlier markpatch" in cli("enable", "--pid", target.pid, "ev").err
        assert target.ask() == ("0", ["ev: 2"])


@pytest.mark.parametrize("state", REASONS)
def test_todays_probes_write_nothing_there(programs, state, tmp_path):
    is_seen_at_hit = state in ("closing", "unread")
    with Target(programs[1], state, user=None, cwd=tmp_path) as target:
        marker, probe = (cli("enable", "--pid", target.pid, name) for name in ("ev", "app:ev"))
        assert (marker.status, probe.status) == (0, 0 if is_seen_at_hit else 2)
        assert ("nothing will be printed" in marker.err) == is_seen_at_hit
        assert REASONS[state] in probe.err
        assert target.ask() == ("0", [])


def test_a_library_that_was_opened_after_the_data_file_is_refused(tmp_path):
    text = '#include <markpatch.h>\nvoid work(void) { MARK(late, "hit"); }'
    library = build_text(tmp_path, text, "-shared", "-fPIC", name="late.so")
    text = f"""int main(void) {{
        close(2), write(open("data", O_WRONLY | O_CREAT, 0600), "\\1", 1);
        void (*work)(void) = dlsym(dlopen("{library}", RTLD_NOW), "work");
        ANSWER(work())
    }}"""
    with Target(program(tmp_path, text), user=None, cwd=tmp_path) as target:
        result = cli("enable", "--pid", target.pid, "late")
        assert (result.status, REASONS["data"] in result.err, target.ask()[0]) == (2, True, "ok")
    assert (tmp_path / "data").read_bytes() == b"\1"


def test_printing_under_a_seccomp_filter_needs_the_users_word(programs, tmp_path):
    with Target(build_text(tmp_path, CONFINING), programs[1], "usual", user=None, cwd=tmp_path) as target:
        result = cli("enable", "--pid", target.pid, "ev")
        assert (result.status, "--despite-seccomp" in result.err, target.ask()) == (2, True, ("0", []))
        assert cli("enable", "--pid", target.pid, "ev", "--despite-seccomp").status == 0
        assert target.ask() == ("0", ["ev: 2"])


# After each line of its input, it gives descriptor 2 a new use. It fails if a hit changes errno or writes to "data".
DAEMON = r"""#include <errno.h>
#include <fcntl.h>
#include <markpatch.h>
#include <stdio.h>
#include <unistd.h>
static int hit(const char *text) { errno = 42; MARK(ev, "%s %600d", text, 1); return errno == 42; }
int main(void) {
    int ends[2], is_well = 1;
    while (getchar() == '\n') is_well &= hit("a\33[2J\nb"), puts("ok"), fflush(stdout);
    close(2);
    is_well &= open("data", O_RDWR | O_CREAT | O_CLOEXEC, 0600) == 2 && hit("data") && !lseek(2, 0, SEEK_END);
    is_well &= !pipe(ends) && dup2(ends[1], 2) == 2 && !close(ends[0]) && hit("unread");
    return !is_well;
}"""
ESCAPED = f"ev: a\\x1b[2J\\nb {1:600}"


@pytest.mark.parametrize(
    ("commit", "isa", "cc", "flags"),
    [
        *(("25f354f", isa, "gcc", "-O2 -s") for isa in ISAS),
        ("a5ea142", "x86_64", "clang", "-O0 -s -static -DMARK_SLOTS"),
        ("25f354f", "x86_64", "clang", "-Oz -s"),
        ("25f354f", "x86_64", "gcc", "-O2 -s -mcmodel=large"),
        ("25f354f", "i386", "gcc", "-Os -s -fno-asynchronous-unwind-tables"),
        exhaustive("25f354f", "x86_64", "gcc", "-O1 -s -fno-asynchronous-unwind-tables"),
        *(exhaustive("25f354f", isa, "gcc", "-O2 -s -mlong-calls") for isa in ("arm", "thumb")),
        *(
            exhaustive("a5ea142", isa, cc, flags)
            for isa in ISAS
            for cc, flags in [("gcc", "-O0 -static"), ("gcc", "-Os -fno-plt -DMARK_SLOTS"), ("clang", "-O3")]
        ),
    ],
)
def test_a_file_with_an_earlier_probe_does_no_harm_and_is_restored(commit, isa, cc, flags, tmp_path):
    path = build_text(tmp_path, DAEMON, *flags.split(), isa=isa, cc=cc, include=unpack_release(commit).include)
    enabled = switched_on(path)
    assert markpatch.enable(enabled, "ev", in_place=True).edits == ()
    assert_prints_without_harm(enabled, isa)
    markpatch.disable(enabled, "ev", in_place=True)
    assert enabled.read_bytes() == path.read_bytes()


def assert_prints_without_harm(path, isa="x86_64"):
    result = run(path, isa=isa, input="\n", cwd=path.parent)
    assert (result.returncode, result.stderr.splitlines()) == (0, [ESCAPED])


OTHER = '#include <markpatch.h>\nvoid NAME(void) { MARK(NAME, "unused"); }'


def other_object(directory, name, *flags, **options):
    return build_text(directory, OTHER, "-c", f"-DNAME={name}", *flags, name=f"{name}.o", **options)


@pytest.mark.parametrize(
    ("commit", "isa", "cc", "flags", "ld"),
    [
        *(("25f354f", isa, "gcc", "-O2", "bfd") for isa in ISAS),
        ("a5ea142", "x86_64", "clang", "-O0 -g -DMARK_SLOTS -ffunction-sections", "lld"),
        exhaustive("25f354f", "x86_64", "gcc", "-Os -fno-plt", "gold"),
        *(exhaustive("a5ea142", isa, "clang", "-O2 -fPIC", "lld") for isa in ISAS[1:]),
    ],
)
def test_an_object_with_an_earlier_probe_does_no_harm_and_is_restored(commit, isa, cc, flags, ld, tmp_path):
    options = {"isa": isa, "cc": cc, "include": unpack_release(commit).include}
    path = build_text(tmp_path, DAEMON, "-c", *flags.split(), name="daemon.o", **options)
    enabled = switched_on(path).rename(tmp_path / "enabled.o")
    assert markpatch.enable(enabled, "ev", in_place=True).edits == ()
    # The linker meets a weak copy of the earlier probe first, and then another copy of the guard.
    unchanged, guarded = (other_object(tmp_path, name, **options) for name in ("unchanged", "guarded"))
    markpatch.enable(guarded, "*", in_place=True)
    linked = build(tmp_path / "linked", unchanged, guarded, enabled, "-s", "-Wl,--gc-sections", isa=isa, cc=cc, ld=ld)
    assert_prints_without_harm(linked, isa)
    assert switched_on(linked).stat().st_size == linked.stat().st_size
    markpatch.disable(enabled, "ev", in_place=True)
    assert enabled.read_bytes() == path.read_bytes()


def test_an_archive_keeps_the_guard_until_its_last_marker_is_off(release, tmp_path):
    both = DAEMON + OTHER.replace("NAME", "second").removeprefix("#include <markpatch.h>")
    members = other_object(tmp_path, "first", include=release.include), tmp_path / "daemon.o"
    build_text(tmp_path, both, "-c", name="daemon.o", include=release.include)
    check("ar", "rcs", archive := tmp_path / "all.a", *members)
    enabled = switched_on(archive).rename(tmp_path / "enabled.a")
    markpatch.disable(enabled, "second", in_place=True)
    assert_prints_without_harm(build(tmp_path / "linked", enabled, "-Wl,-u,first", "-static"))
    markpatch.disable(enabled, "*", in_place=True)
    assert enabled.read_bytes() == archive.read_bytes()


@pytest.mark.parametrize("is_localized", [False, True])
def test_a_guarded_object_survives_other_tools(release, is_localized, tmp_path):
    path = build_text(tmp_path, DAEMON, "-c", "-O2", name="daemon.o", include=release.include)
    guarded = other_object(tmp_path, "guarded", include=release.include)
    if is_localized:
        check("objcopy", "--localize-symbol=__markpatch1_print", path)
    unpack_release("25f354f").tool("enable", path, "ev", "--in-place")
    for each in path, guarded:
        assert markpatch.enable(each, "*", in_place=True).edits
    check("ld", "-r", guarded, path, other_object(tmp_path, "today"), "-o", joined := tmp_path / "joined.o")
    check("strip", "--strip-unneeded", joined)
    assert markpatch.enable(joined, "ev", in_place=True).edits == ()
    assert_prints_without_harm(build(tmp_path / "linked", joined))
    markpatch.disable(joined, "*", in_place=True)
    assert run(build(tmp_path / "silent", joined), input="\n", cwd=tmp_path).stderr == ""


@pytest.mark.parametrize("verb", ["run", "enable"])
def test_a_process_with_an_earlier_probe_does_no_harm(release, verb, tmp_path):
    path = build_text(tmp_path, DAEMON, "-O2", "-s", include=release.include)
    environment = markpatch.prepare_run([path], enable=["ev"]).environment if verb == "run" else None
    with Target(path, user=None, cwd=tmp_path, env=environment) as target:
        code = code_of(target.pid)
        if verb == "enable":
            assert markpatch.enable_process(target.pid, "ev").markers == ("ev",)
        assert target.ask() == ("ok", [ESCAPED])
        markpatch.disable_process(target.pid, "ev")
        assert (target.ask(), code_of(target.pid).items() >= code.items()) == (("ok", []), True)
        if verb == "enable":
            markpatch.enable_process(target.pid, "ev")
        print("end", file=target.process.stdin, flush=True)
        assert target.process.wait() == 0
    assert capture(path, input="", cwd=tmp_path, env=environment).returncode == 0


@pytest.mark.parametrize(("flag", "has_guard"), [("-O2", False), ("-DMARK_SLOTS", False), ("-O2", True)])
def test_a_deleted_library_with_an_earlier_probe_does_no_harm(release, flag, has_guard, tmp_path, monkeypatch):
    library = build_text(tmp_path, DAEMON, flag, "-shared", "-fPIC", name="daemon.so", include=release.include)
    path = build_text(tmp_path, "", library)
    if has_guard:
        markpatch.enable(library, "ev", in_place=True)
    paths = Module._paths  # Only root can open a deleted file through map_files.
    monkeypatch.setattr(Module, "_paths", lambda module: (path for path in paths(module) if "map_files" not in path))
    with Target(path, user=None, cwd=tmp_path) as target:
        library.unlink()
        for _ in range(2):
            markpatch.disable_process(target.pid, "ev")
            assert target.ask() == ("ok", [])
            markpatch.enable_process(target.pid, "ev")
            assert target.ask() == ("ok", [ESCAPED])
        print("end", file=target.process.stdin, flush=True)
        assert target.process.wait() == 0
