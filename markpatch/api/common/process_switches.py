"""What `enable` and `disable` share for a running process and its descendants."""

from collections.abc import Callable

from markpatch.errors import MarkpatchError
from markpatch.globs import matching
from markpatch.model import Outcome
from markpatch.patching.switch import Request
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.procfs.family import borrows_memory, descendants
from markpatch.targets.process.procfs.maps import is_ending
from markpatch.targets.process.target import ProcessTarget, change_process


def switch_family(
    pid: int,
    request: Request,
    switch: Callable[[ProcessTarget, Request], Outcome],
    module_cache: ModuleCache,
    *,
    dry_run: bool,
    children: bool,
) -> Outcome:
    """Have `switch` carry out a request in a process, and with `children` in each of its descendants."""

    def switch_one(member: int, must_match: bool) -> Outcome:
        def job(target: ProcessTarget) -> Outcome:
            if not dry_run:
                remove_ended_traces(target)
            return switch(target, request._replace(must_match=must_match))

        return change_process(member, job, module_cache, dry_run)

    if not children:
        return switch_one(pid, must_match=True)
    outcomes = [switch_one(pid, must_match=False)]
    notices: list[str] = []
    seen = {pid}
    # A switched process passes its state on to new children, so only its earlier children need switching.
    while new := [member for member in descendants([pid]) if member not in seen and not borrows_memory(member)]:
        seen.update(new)
        count = len(outcomes)
        for member in new:
            try:
                outcomes.append(switch_one(member, must_match=False))
            except MarkpatchError as error:
                if not is_ending(member):
                    notices += error.lines()
        if dry_run or not any(outcome.edits for outcome in outcomes[count:]):
            break
    names = {name for outcome in outcomes for name in outcome.markers}
    for selector in request.selectors or ():
        if not matching(names, selector.pattern):
            if not names:
                return switch_one(pid, must_match=True)  # This raises the error that suggests near names.
            notices.append(f"process {pid}: no marker in it or its descendants matches '{selector.pattern}'")
    return Outcome(
        markers=tuple(sorted(names)),
        edits=tuple(edit for outcome in outcomes for edit in outcome.edits),
        notices=tuple(dict.fromkeys([*(notice for outcome in outcomes for notice in outcome.notices), *notices])),
        changed=tuple(sorted({name for outcome in outcomes for name in outcome.changed})),
        flags=tuple(sorted({name for outcome in outcomes for name in outcome.flags})),
    )


def remove_ended_traces(target: ProcessTarget) -> None:
    """Take out what a killed trace has left in the process, which would otherwise keep its markers on."""
    if target.regions:
        from markpatch.tracing.control.detach import detach_ended

        detach_ended(target)
