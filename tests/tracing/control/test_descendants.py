"""With --children, events can be read while the descendants are still being attached to."""

import threading

import pytest
from support.processes import Target
from support.tracing import eventually, has_buffers, program

import markpatch
from markpatch.targets.process.procfs.family import descendants
from markpatch.targets.process.ptrace.tracee import Tracee
from markpatch.tracing.control.attach import PtraceBackend
from markpatch.tracing.control.descendants import BusiestFirst
from markpatch.tracing.control.family import mappings_of

# Of five children, only the third ever runs.
FAMILY = """#include <sys/prctl.h>
int main(void) {
    for (int child = 0; child < 5; child++)
        if (!fork())
            for (prctl(PR_SET_PDEATHSIG, 9);; child == 2 ? usleep(1000) : pause())
                hit(child);
    ANSWER()
}"""


def test_the_busiest_comes_first_and_the_time_starts_after_the_last(tmp_path, monkeypatch):
    may_go_on, add_descendants = threading.Event(), PtraceBackend.add_descendants
    monkeypatch.setattr(PtraceBackend, "add_descendants", lambda self: may_go_on.wait(60) and add_descendants(self))
    with Target(program(tmp_path, FAMILY), user=None) as target:
        children = descendants([target.pid])
        options = {"children": True, "wait_for_children": False, "duration": 0.001}
        with markpatch.trace("app:ev", pid=target.pid, **options) as trace:
            events = iter(trace)
            busy = next(event for event in events if event.args == (2,))
            assert (busy.pid in children, all(map(has_buffers, children))) == (True, False)
            may_go_on.set()
            eventually(lambda: all(map(has_buffers, children)))
            assert {event.args for event in events} <= {(2,)}
        assert (trace.notices, any(map(has_buffers, children))) == ([], False)


def test_no_descendant_is_changed_if_the_root_cannot_be(tmp_path, monkeypatch):
    def seize_unless_root(tracee, seize=Tracee.seize):
        if tracee.pid == target.pid:
            raise markpatch.RefusedError("the root will not")
        return seize(tracee)

    monkeypatch.setattr(Tracee, "seize", seize_unless_root)
    with Target(program(tmp_path, FAMILY), user=None) as target:
        children = descendants([target.pid])
        monkeypatch.setattr(BusiestFirst, "busiest", lambda _: max(children))
        before = list(map(mappings_of, children))
        with pytest.raises(markpatch.RefusedError, match="the root will not"):
            markpatch.trace("app:ev", pid=target.pid, children=True, wait_for_children=False)
        assert list(map(mappings_of, children)) == before
