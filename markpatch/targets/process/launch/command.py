"""Checks that a command can take the runtime, and makes the environment that gives it one."""

import contextlib
import functools
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Mapping, Sequence

from markpatch.classes import NamedTuple, dataclass
from markpatch.elf.file import ElfFile
from markpatch.elf.link_map import LinkMap
from markpatch.elf.opening import open_linked
from markpatch.errors import BadFileError, MarkpatchError, NoSuchMarkerError, RefusedError
from markpatch.globs import matching
from markpatch.markers import find_markers, why_no_markers
from markpatch.markers.flag_selection import (
    ONLY_FLAGS,
    left_alone,
    named_flags,
    refuse_if_meant_for_flags,
    tracing_refusals,
)
from markpatch.markers.selection import select, without_c_library_probes, without_flags
from markpatch.model import Marker
from markpatch.patching.marker_switcher import MarkerSwitcher
from markpatch.targets.process.launch.libraries import behind_scripts, refuse_missing_library
from markpatch.targets.process.launch.signals import LAUNCHERS_NOTE, ignored_by_caller, restore_signals
from markpatch.targets.process.modules import Process
from markpatch.targets.process.runtime.preload import IN_FILE, runtime_for, why_unloadable

_OPENERS = {"dlopen", "dlmopen"}
_STARTERS = {"execl", "execle", "execlp", "execv", "execve", "execvp", "execvpe", "posix_spawn", "posix_spawnp"}
ASAN_LIBRARIES = ("libasan.so", "libclang_rt.asan")


@dataclass(frozen=True, slots=True)
class Launch:
    """A command that is ready to start: what to hand to execve, and the warnings to show first."""

    executable: str
    arguments: tuple[str, ...]
    environment: dict[str, str]
    notices: tuple[str, ...]
    markers: tuple[Marker, ...] = ()  # those that the patterns are known to match

    def start(self, environment: Mapping[str, str] | None = None, close_fds: bool = True) -> "subprocess.Popen[bytes]":
        """Start the command as a child, with `environment` in place of its own if that is given."""
        ignored = ignored_by_caller()
        return subprocess.Popen(
            self.arguments,
            executable=self.executable,
            env=self.environment if environment is None else environment,
            close_fds=close_fds,
            preexec_fn=functools.partial(restore_signals, ignored) if ignored else None,
        )


def prepare(
    command: Sequence[str],
    patterns: Sequence[str],
    libraries: Sequence[str],
    cc: str | None,
    base: Mapping[str, str],
    enable: bool = True,
    control: bool | None = None,
) -> Launch:
    """Do everything short of starting the command with the runtime. Raises if it could not run so.

    The patterns are checked, and with `enable` their markers will print, and the flags that they name will be on.
    `control` says whether the command gets a
    control channel, with its thread, from the start or never.
    """
    for text in (*patterns, *libraries):
        if not text or "\n" in text:
            raise MarkpatchError(f"{text!r}: a pattern or library cannot be empty or hold a newline")
    executable, program, is_script = find_program(command, base)
    if program.interpreter is None:
        raise RefusedError(
            f"{program.path}: it is statically linked, so the runtime cannot be preloaded; "
            f"{IN_FILE}, or link it with libmarkpatch.a"
        )
    probes = [open_library(path) for path in dict.fromkeys(map(os.path.realpath, libraries))]
    for probe in probes:
        if not is_script and probe.architecture is not program.architecture:
            theirs, its = program.architecture.name, probe.architecture.name
            raise RefusedError(f"{probe.path}: it is built for {its}, and {program.path} for {theirs}")
    markers, notices = check_patterns(program, is_script, probes, patterns, base)
    runtime = runtime_for(program, cc)
    environment = runtime_environment(base, runtime, patterns if enable else (), [probe.path for probe in probes])
    environment["MARKPATCH_CONTROL"] = _control_setting(control, bool(patterns or probes), base)
    if any(name.startswith(ASAN_LIBRARIES) for name in program.needed):
        # The runtime asks for this itself, but a program's own __asan_default_options would take precedence.
        environment["ASAN_OPTIONS"] = ":".join(filter(None, ["verify_asan_link_order=0", base.get("ASAN_OPTIONS")]))
    _check_musl_loads(program, runtime, base)
    refuse_missing_library(LinkMap(program, environment), environment)
    if probes and not is_script:
        environment["MARKPATCH_LOAD_REQUIRED"] = "1"
    return Launch(executable, tuple(command), environment, tuple(notices), tuple(markers))


def _control_setting(control: bool | None, has_other_job: bool, base: Mapping[str, str]) -> str:
    """Return the value for MARKPATCH_CONTROL. The channel's thread can break a program, so it must be asked for.

    A `run` with no patterns and no libraries is such a request, as the channel is all that it could be for.
    """
    if control is not None:
        return "1" if control else "startup"
    inherited = base.get("MARKPATCH_CONTROL")
    if inherited == "1" or not has_other_job:
        return "1"
    return "startup" if inherited in ("0", "startup") else "on-demand"


def runtime_environment(
    base: Mapping[str, str], runtime: str, patterns: Sequence[str] = (), libraries: Sequence[str] = ()
) -> dict[str, str]:
    """Return the environment `base` with the runtime preloaded. What an outer `run` asked for is kept."""
    environment = dict(base)
    environment.pop(LAUNCHERS_NOTE, None)
    # The user's preloads come first, as a sanitizer's runtime must. A process can have only one runtime of ours.
    preloads = [path for path in re.split("[: ]", base.get("LD_PRELOAD", "")) if not path.endswith("libmarkpatch.so")]
    environment["LD_PRELOAD"] = ":".join(filter(None, [*preloads, runtime]))
    for variable, values in (("MARKPATCH_ENABLE", patterns), ("MARKPATCH_LOAD", libraries)):
        if values:
            environment[variable] = "\n".join(
                dict.fromkeys(filter(None, [*base.get(variable, "").split("\n"), *values]))
            )
    return environment


def open_library(path: str) -> ElfFile:
    """Open and check a probe library. The dynamic linker would map a truncated one, and the program die of SIGBUS."""
    library, _ = open_linked(path)
    if not library.is_position_independent:
        raise BadFileError(f"{path}: is not a shared library; build it with -shared -fPIC")
    return library


def check_patterns(
    program: ElfFile, is_script: bool, probes: Sequence[ElfFile], patterns: Sequence[str], base: Mapping[str, str]
) -> tuple[list[Marker], list[str]]:
    """Refuse a pattern that can never switch anything on.

    Returns the markers that match, without the flags, and warnings about doubtful patterns.
    """
    if not patterns:
        return [], []
    link_map = LinkMap(program, base)
    modules = [program, *link_map.libraries, *probes]
    by_module = {module: find_markers(module) for module in modules}
    everything = [marker for own in by_module.values() for marker in own]
    flags = named_flags(program.path, everything, patterns)
    for module, own in by_module.items():
        for flag in (marker for marker in own if marker.name in flags):
            MarkerSwitcher(module).check(flag, "call")
    markers = without_flags(everything)
    why_none = ""
    if not without_c_library_probes(markers):
        why_none = ONLY_FLAGS if len(markers) < len(everything) else why_no_markers(program)
    notices = left_alone(program.path, everything, patterns)
    found: list[Marker] = []
    for pattern in (pattern for pattern in patterns if pattern not in flags):
        try:
            refuse_if_meant_for_flags(program.path, everything, pattern)
            matched = select(program.path, without_c_library_probes(markers, pattern), [pattern], why_none)
        except NoSuchMarkerError as error:
            if is_script:
                notices.append(f"warning: the command is a script, so whether '{pattern}' will match is not known")
            elif link_map.missing:
                notices.append(f"warning: {error}; {link_map.missing[0].name}, which was not found, may have one")
            elif source := later_source(program, modules, markers):
                notices.append(f"warning: {error}; {source}")
            else:
                raise
            continue
        found += [marker for marker in matched if marker.controls]
        if foreign := [marker for marker in matched if not marker.controls]:
            kind = "is a USDT probe" if foreign[0].layout == "usdt" else "is known only by its 2006 symbols"
            why = f"'{foreign[0].name}' {kind}, which the runtime cannot see"
            if len(foreign) == len(matched):
                raise RefusedError(
                    f"{program.path}: {why}; use `markpatch enable` on its file, or build with markpatch.h"
                )
            if foreign[0].layout != "usdt":
                notices.append(f"warning: {program.path}: {why}; it stays as it is")
    return found, notices


def check_process(pid: int, patterns: Sequence[str], known: set[str]) -> list[str]:
    """Refuse a pattern that can never match in a running process, and return warnings about doubtful ones.

    `known` has the names that the process's runtime has matched.
    """
    if not (unmatched := [pattern for pattern in patterns if not matching(known, pattern)]):
        return []
    try:
        with Process(pid) as process:
            modules = process.modules()
            everything = [marker for module in modules for marker in find_markers(module)]
            opens = any(module.file and module.file.imports(*_OPENERS) for module in modules)
    except MarkpatchError:  # reading a process takes more rights than its channel does
        return [f"warning: process {pid}: no marker matches '{pattern}' yet" for pattern in unmatched]
    if refusals := tracing_refusals(f"process {pid}", everything, unmatched):
        raise RefusedError(*refusals.values())
    markers = [marker for marker in everything if marker.controls]
    notices = []
    for pattern in unmatched:
        try:
            select(f"process {pid}", markers, [pattern], "it has no markers that the runtime can see")
        except NoSuchMarkerError as error:
            if not opens:
                raise
            notices.append(f"warning: {error}; a library that it opens later may have one")
    return notices


class FoundProgram(NamedTuple):
    """What a command's first word leads to."""

    executable: str
    program: ElfFile  # the file that the kernel will run
    is_script: bool  # whether that is there as the interpreter of `executable`


def find_program(command: Sequence[str], base: Mapping[str, str]) -> FoundProgram:
    """Find the program that a command runs. One that gains privileges is refused: it would lose them or ignore us."""
    if not command:
        raise MarkpatchError("no command was given; put it after --")
    executable = shutil.which(command[0], path=base.get("PATH", os.defpath))
    if executable is None:
        exists = "/" in command[0] and os.path.exists(command[0])
        raise BadFileError(f"{command[0]}: {'is not an executable file' if exists else 'command not found'}")
    path = behind_scripts(executable)
    if gains_privileges(path):
        raise RefusedError(
            f"{path}: it is setuid or setgid, or has file capabilities, so it cannot be given the runtime or traced; "
            f"run a plain copy, or {IN_FILE}"
        )
    return FoundProgram(executable, open_linked(path)[0], path != executable)


def gains_privileges(path: str, root: str = "") -> bool:
    """Return whether running a file gives privileges. `root` is where a script's interpreter is looked up."""
    with contextlib.suppress(BadFileError):  # a setuid program is often not readable
        path = behind_scripts(path, root)
    setgid = stat.S_ISGID | stat.S_IXGRP
    try:
        mode = os.stat(path).st_mode
        if mode & stat.S_ISUID or mode & setgid == setgid:
            return stat.S_ISREG(mode)
        return os.geteuid() != 0 and bool(os.getxattr(path, "security.capability"))
    except OSError:
        return False


def later_source(program: ElfFile | None, files: Sequence[ElfFile], markers: Sequence[Marker]) -> str | None:
    """Say what may yet bring a marker that none of these files has, or return None if nothing can."""
    if any(file.imports(*_OPENERS) for file in files):
        return "a library that it opens later may have one"
    starts_others = program is not None and (program.interpreter is None or program.imports(*_STARTERS))
    if starts_others and not any(marker.controls for marker in markers):
        return "a program that it starts may have one"
    return None


def _check_musl_loads(program: ElfFile, runtime: str, environment: Mapping[str, str]) -> None:
    """Refuse a runtime that a musl program cannot load, as a compiler's flags or headers can tie it to glibc."""
    if "ld-musl" in (program.interpreter or "") and (why := why_unloadable(program, runtime, environment)):
        raise RefusedError(
            f"{program.path}: musl cannot load the runtime ({why}); name a compiler for musl, as in --cc musl-gcc"
        )
