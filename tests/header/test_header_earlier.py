"""The built-in probe of an earlier header is guarded, and `enable --pid` looks at descriptor 2 for it."""

import pytest
from support.processes import Target
from support.release import unpack_release
from support.tools import ISAS, build_text, capture, cli, exhaustive, run, switched_on, with_sdt
from support.tracing import code_of, program

import markpatch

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
def test_an_earlier_probe_is_refused_where_it_would_do_harm(programs, state, tmp_path):
    with Target(programs[0], state, user=None, cwd=tmp_path) as target:
        result = cli("enable", "--pid", target.pid, "ev")
        assert (result.status, REASONS[state] in result.err, target.ask()) == (2, True, ("0", []))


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
    result = run(enabled, isa=isa, input="\n", cwd=tmp_path)
    assert (result.returncode, result.stderr.splitlines()) == (0, [ESCAPED])
    markpatch.disable(enabled, "ev", in_place=True)
    assert enabled.read_bytes() == path.read_bytes()


def test_an_object_with_an_earlier_probe_is_refused(release, tmp_path):
    result = cli("enable", build_text(tmp_path, DAEMON, "-c", include=release.include), "ev", "--dry-run")
    assert (result.status, "only after linking" in result.err) == (2, True)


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
