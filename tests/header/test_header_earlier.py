"""`enable --pid` looks at descriptor 2 for the built-in probes that cannot judge it themselves."""

import pytest
from support.processes import Target
from support.tools import build_text, cli, with_sdt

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


def test_printing_under_a_seccomp_filter_needs_the_users_word(programs, tmp_path):
    with Target(build_text(tmp_path, CONFINING), programs[1], "usual", user=None, cwd=tmp_path) as target:
        result = cli("enable", "--pid", target.pid, "ev")
        assert (result.status, "--despite-seccomp" in result.err, target.ask()) == (2, True, ("0", []))
        assert cli("enable", "--pid", target.pid, "ev", "--despite-seccomp").status == 0
        assert target.ask() == ("0", ["ev: 2"])
