"""A trace uses up nothing of what a program may lock or map."""

import errno
import os
import resource

import pytest
from support.confined import builder
from support.processes import Target, open_directory
from support.tools import exhaustive, need_root
from support.tracing import finish

import markpatch

CURRENT, FUTURE = 1, 2
MIB = 1024  # the fixture counts in KiB


@pytest.fixture(scope="module")
def limiter():
    with open_directory() as directory:
        yield builder("limiter", directory)


def limited(path, kind=resource.RLIMIT_MEMLOCK, soft=8 << 20, hard=8 << 20, **options):
    return Target(path, preexec_fn=lambda: resource.setrlimit(kind, (soft, hard)), **options)


def tell(target, *words):
    print(*words, end="", file=target.process.stdin)
    return int(target.ask()[0])


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        *[("dynamic", CURRENT), ("dynamic", CURRENT | FUTURE), ("i386", CURRENT | FUTURE)],
        *(exhaustive(kind, CURRENT | FUTURE) for kind in ("static", "stripped-static", "musl", "static-musl")),
    ],
)
def test_mlockall_locks_what_it_would_untraced(limiter, kind, flags):
    def locked(target):
        results = [tell(target, "map", 4 * MIB), tell(target, "mlockall", flags), tell(target, "thread")]
        return results, tell(target, "map", MIB), tell(target, "VmLck")

    with limited(limiter(kind)) as untraced, limited(limiter(kind)) as target:
        expected = locked(untraced)
        with markpatch.trace("ev", pid=target.pid) as trace:
            *results, size = locked(target)
            assert (results, abs(size - expected[2]) < 64) == ([[0, 0, 0], 0], True)
            assert (len(finish(trace)), trace.notices) == (6, [])


@pytest.mark.parametrize("kind", ["dynamic", exhaustive("i386")])
@pytest.mark.parametrize("verb", ["trace", "trace with stacks"])
def test_a_later_mlockall_has_only_the_used_pages_of_ours_to_lock(limiter, kind, verb):
    with limited(limiter(kind)) as target:
        before = tell(target, "VmSize")
        for _ in range(3):
            with markpatch.trace("ev", pid=target.pid, stack="stacks" in verb):
                tell(target, "VmSize")
        assert tell(target, "VmSize") - before < 320
        assert [tell(target, "map", 8 * MIB - before - 320), tell(target, "mlockall", CURRENT)] == [0, 0]


def test_mlockall_works_in_a_process_that_cannot_open_its_maps(limiter):
    with limited(limiter()) as target, markpatch.trace("ev", pid=target.pid):
        results = [tell(target, "limit-files", 0), tell(target, "mlockall", CURRENT), tell(target, "limit-files", 9)]
        assert (results, MIB < tell(target, "VmLck") < 4 * MIB) == ([0, 0, 0], True)


def test_mlockall_still_fails_for_a_program_that_is_too_large(limiter):
    with limited(limiter()) as target, markpatch.trace("ev", pid=target.pid):
        tell(target, "map", 8 * MIB)
        assert (tell(target, "mlockall", CURRENT), tell(target, "VmLck")) == (errno.ENOMEM, 0)


def test_attaching_after_mlockall_locks_nothing_more(limiter):
    with limited(limiter()) as target:
        results = [tell(target, "thread"), tell(target, "mlockall", CURRENT | FUTURE)]
        results.append(tell(target, "map", 8 * MIB - tell(target, "VmLck") - 100))
        before = tell(target, "VmLck")
        with markpatch.trace("ev", pid=target.pid, stack=True) as trace:
            assert (results, tell(target, "thread"), tell(target, "VmLck")) == ([0, 0, 0], 0, before)
            assert len(finish(trace)) == 3


def test_mlockall_fills_in_nothing_of_ours_for_root(limiter):
    need_root("to lock more than the limit")
    with limited(limiter(), user=None) as target, markpatch.trace("ev", pid=target.pid, buffer_size=256 << 20):
        assert (tell(target, "map", 16 * MIB), tell(target, "mlockall", CURRENT | FUTURE)) == (0, 0)
        assert (16 * MIB < tell(target, "VmLck") < 20 * MIB, tell(target, "VmRSS") < 22 * MIB) == (True, True)


@pytest.mark.parametrize(
    ("kind", "verb", "limit"),
    [
        ("dynamic", "limit-space", resource.RLIMIT_AS),
        ("dynamic", "limit-data", resource.RLIMIT_DATA),
        exhaustive("i386", "limit-space", resource.RLIMIT_AS),
        exhaustive("static-musl", "limit-space", resource.RLIMIT_AS),
    ],
)
def test_a_limit_that_is_set_later_leaves_the_program_all_of_it(limiter, kind, verb, limit):
    with Target(limiter(kind)) as target:
        with markpatch.trace("ev", pid=target.pid) as trace:
            assert [tell(target, verb, 16 * MIB), tell(target, "thread"), tell(target, "map", 12 * MIB)] == [0, 0, 0]
            assert (tell(target, "map", 32 * MIB), len(finish(trace))) == (1, 5)
        assert (limit_of(target.pid, limit), "limit is raised" in trace.notices[0]) == ((16 << 20, 16 << 20), True)


def limit_of(pid, limit):
    """prlimit would need CAP_SYS_RESOURCE for another user's process."""
    with open(f"/proc/{pid}/limits") as file:
        return tuple(int(word) for word in file.readlines()[1 + limit][26:].split()[:2])


def test_a_soft_limit_is_raised_while_the_trace_lasts(limiter):
    with limited(limiter(), resource.RLIMIT_AS, 16 << 20, 1 << 30) as target:
        with markpatch.trace("ev", pid=target.pid) as trace:
            assert (tell(target, "thread"), tell(target, "map", 12 * MIB), len(finish(trace))) == (0, 0, 3)
        assert limit_of(target.pid, resource.RLIMIT_AS) == (16 << 20, 1 << 30)


@pytest.mark.parametrize(("limit", "size"), [(resource.RLIMIT_AS, 24), (resource.RLIMIT_DATA, 8)])
def test_a_process_that_a_hard_limit_leaves_little_memory_is_refused(limiter, limit, size):
    with limited(limiter(), limit, size << 20, size << 20) as target:
        before = tell(target, "VmSize")
        with pytest.raises(markpatch.RefusedError, match=r"raise .*`ulimit -[vd]`"):
            markpatch.trace("ev", pid=target.pid)
        assert tell(target, "VmSize") == before


def test_a_process_with_no_free_descriptor_is_refused_and_keeps_its_own(limiter):
    with limited(limiter(), resource.RLIMIT_NOFILE, 5, 5) as target:
        with pytest.raises(markpatch.RefusedError, match="three free descriptors"):
            markpatch.trace("ev", pid=target.pid)
        assert (sorted(os.listdir(f"/proc/{target.pid}/fd")), tell(target, "thread")) == (["0", "1", "2"], 0)
