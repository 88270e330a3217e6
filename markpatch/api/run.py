"""`run` starts a program with markers on and probe libraries loaded."""

import os
import warnings
from collections.abc import Mapping, Sequence

from markpatch.api import PathLike
from markpatch.elf.link_map import LinkMap
from markpatch.errors import BadFileError, RefusedError
from markpatch.progress import working
from markpatch.targets.process.launch.command import Launch, find_program, prepare


@working("preparing the command")
def prepare_run(
    command: Sequence[PathLike],
    *,
    enable: Sequence[str] = (),
    load: Sequence[PathLike] = (),
    cc: str | None = None,
    env: Mapping[str, str] | None = None,
    control: bool | None = None,
    despite_seccomp: bool = False,
) -> Launch:
    """Do all that `run` does before it starts the command, for callers that start it themselves."""
    base = os.environ if env is None else env
    launch = prepare(_listed(command), _listed(enable), _listed(load), cc, base, control=control)
    if launch.markers and not despite_seccomp:
        _refuse_printing_under_a_filter(launch, base)
    return launch


def _refuse_printing_under_a_filter(launch: Launch, environment: Mapping[str, str]) -> None:
    """Refuse a program that installs a seccomp filter, which could kill it when the built-in probe prints."""
    from markpatch.analysis.seccomp_use import installs_filter

    _, program, _ = find_program(launch.arguments, environment)
    for file in [program, *LinkMap(program, environment).libraries]:
        if installs_filter(file):
            raise RefusedError(
                f"{file.path}: installs a seccomp filter, which may kill it for the built-in probe's system calls; "
                "use `markpatch trace`, or give --despite-seccomp if the filter allows those in docs/limits.md"
            )


def run(
    command: Sequence[PathLike],
    *,
    enable: Sequence[str] = (),
    load: Sequence[PathLike] = (),
    cc: str | None = None,
    env: Mapping[str, str] | None = None,
    control: bool | None = None,
    despite_seccomp: bool = False,
) -> int:
    """Run a command with the markers that match `enable` on, and the probe libraries in `load` loaded.

    The control channel takes a thread in the command. `control=True` opens it at the start, and `False` never.
    By default it is opened at the start only if there is nothing to enable or load, and otherwise by the first `load`.
    Returns its exit status, or minus the signal that ended it.
    """
    launch = prepare_run(
        command, enable=enable, load=load, cc=cc, env=env, control=control, despite_seccomp=despite_seccomp
    )
    for notice in launch.notices:
        warnings.warn(notice.removeprefix("warning: "), stacklevel=2)
    try:
        process = launch.start()
    except OSError as error:
        raise cannot_start(launch, error) from error
    with process:
        try:
            return process.wait()
        except BaseException:
            process.kill()
            raise


def cannot_start(launch: Launch, error: OSError) -> BadFileError:
    """Return the error for a command that the kernel would not run."""
    return BadFileError(f"{launch.executable}: cannot be run: {error.strerror}")


def _listed(items: Sequence[PathLike]) -> list[str]:
    return [items] if isinstance(items, str) else [os.fspath(item) for item in items]
