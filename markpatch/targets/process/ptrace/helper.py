"""Stops threads from a helper process, which finishes and releases them even if markpatch is killed meanwhile.

A tracer that dies lets its threads go at once, with their system calls cut short, as SIGSTOP and SIGCONT would.
Nothing can mend that afterwards, so the tracer has to be the one that survives. The helper is a fork in a session of
its own, and lives for one action.
"""

import _pickle as pickle  # This is all of `pickle` that is used, and is quicker to import.
import contextlib
import functools
import gc
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, Generic, NoReturn, TypeVar

from markpatch.classes import NamedTuple
from markpatch.errors import MarkpatchError, RefusedError
from markpatch.kernel import filter_allows_ptrace, set_name, signal_at_parents_end
from markpatch.targets.process.procfs.family import is_traceable_only_by_ancestors
from markpatch.targets.process.procfs.maps import directory_of

NAME = "ptrace-helper"  # `killall markpatch` and the like must not match it
_READY = b"!"
_EVERY_SIGNAL_BUT_TERM = signal.valid_signals() - {signal.SIGTERM}

T = TypeVar("T")

_has_forked = False  # it is true only in a helper


class _ActionEnd(NamedTuple, Generic[T]):
    """How an action has ended."""

    result: T
    error: BaseException | None = None


class _Helper(NamedTuple):
    """A helper process that has been forked."""

    pid: int
    answer: BinaryIO  # it is closed once the helper has no more to say


def in_helper(pids: Sequence[int], action: Callable[[], T]) -> T:
    """Run an action that stops threads of some processes in a helper, and return its result or raise its error.

    Both must be fit for pickle, and whatever else the action changes in Python's memory is lost. A helper costs some
    milliseconds, so several stops should share one: inside a helper, this function just runs the action. It does the
    same if no helper can be started, or if none would be allowed to trace these processes.
    """
    with started_in_helper(pids, action) as result:
        return result()


@contextlib.contextmanager
def started_in_helper(pids: Sequence[int], action: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Start an action as `in_helper` does, and let the block go on meanwhile. It gets a function for the result.

    Where there is no helper, that function runs the action. The block ends only once the helper has.
    """
    helper = None if _has_forked or not _suits_helper(pids) else _fork_helper(pids[0], action)
    if helper is None:
        yield action
        return
    try:
        yield functools.partial(_result_of, helper, pids[0], action)
    except BaseException:  # such as Ctrl-C
        if not helper.answer.closed:
            os.kill(helper.pid, signal.SIGTERM)
        raise
    finally:
        helper.answer.close()
        with contextlib.suppress(ChildProcessError):  # it is reaped already where SIGCHLD is ignored
            os.waitpid(helper.pid, 0)


def _suits_helper(pids: Sequence[int]) -> bool:
    """Return whether there is work for a helper. One could stop this very process, which is to be refused."""
    if not pids or os.getpid() in pids or not filter_allows_ptrace():
        return False
    return not any(map(is_traceable_only_by_ancestors, pids))


def _fork_helper(pid: int, action: Callable[[], object]) -> _Helper | None:
    """Fork a helper that runs an action. Return None if that cannot be done."""
    try:
        reader, writer = os.pipe()
    except OSError:
        return None
    with open(writer, "wb") as report:
        try:
            helper = os.fork()
        except OSError:
            os.close(reader)
            return None
        if helper == 0:
            _serve(pid, action, report)
    return _Helper(helper, open(reader, "rb"))


def _result_of(helper: _Helper, pid: int, action: Callable[[], T]) -> T:
    """Wait for a helper's answer. If it has not begun the action, run that here."""
    try:
        end: _ActionEnd[T] | None = pickle.load(helper.answer) if helper.answer.read(1) == _READY else None
    except (EOFError, pickle.UnpicklingError):
        helper.answer.close()
        raise RefusedError(f"process {pid}: markpatch's {NAME} process has been killed; try again") from None
    helper.answer.close()
    if end is None:
        return action()
    if end.error:
        raise end.error
    return end.result


def _serve(pid: int, action: Callable[[], object], report: BinaryIO) -> NoReturn:
    """In the helper: run the action, and report how it has ended."""
    try:
        _become_helper()
        os.close(os.open(f"{directory_of(pid)}/mem", os.O_RDONLY))  # this needs the same permission as ptrace
        report.write(_READY)
        report.flush()
        try:
            end = _ActionEnd(action())
        except BaseException as error:
            if not isinstance(error, MarkpatchError):
                import traceback

                error.add_note(traceback.format_exc())
            end = _ActionEnd(None, error)
        pickle.dump(end, report)
        report.flush()
    finally:
        os._exit(0)


def _become_helper() -> None:
    """Get out of the way of the signals that are meant for markpatch, and of the state of its other threads.

    The helper gets SIGTERM once it is no longer wanted. `as_tracer` defers that for as long as a thread is held.
    """
    global _has_forked
    _has_forked = True
    gc.disable()
    signal.pthread_sigmask(signal.SIG_SETMASK, _EVERY_SIGNAL_BUT_TERM)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.setsid()
    set_name(NAME)
    signal_at_parents_end(signal.SIGTERM)
    # In Python 3.11, all objects of a class share the lock of a cached_property, which another thread may have held.
    setattr(functools.cached_property, "lock", property(lambda _: contextlib.nullcontext(), lambda *_: None))  # noqa: B010
