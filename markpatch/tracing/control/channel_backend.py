"""The backend for where ptrace is forbidden: the runtime (libmarkpatch) switches the markers on, and records them.

It cannot patch code, so it has no functions, no stacks and no USDT probes but those that are patched in their files.
"""

import os
import socket
import subprocess
from collections.abc import Mapping, Sequence

from markpatch.analysis.seccomp_use import installs_filter
from markpatch.elf.file import ElfFile
from markpatch.errors import MarkpatchError, RefusedError
from markpatch.markers import find_markers
from markpatch.markers.runtimes import refuse_outdated_runtime
from markpatch.targets.process.launch.command import check_process, prepare
from markpatch.targets.process.modules import mapped_files
from markpatch.targets.process.procfs.family import descendants, ids_in
from markpatch.targets.process.procfs.maps import DeniedError, check_seccomp, status_of
from markpatch.targets.process.runtime import channel
from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.buffers.shared_file import Buffers
from markpatch.tracing.control.notices import Notices
from markpatch.tracing.control.preflight import CheckedCommand
from markpatch.tracing.control.seccomp import UNSEEN_FILTER
from markpatch.tracing.query import Query

_LIMITS = "so the runtime records it, which sees only markers and the USDT probes that are patched in their files"
_USER_CHANGES = "setuid", "seteuid", "setreuid", "setresuid"


class ChannelBackend:
    """Hands a trace's buffers to runtimes. A `denial` says why ptrace was refused, and goes into the messages."""

    def __init__(
        self, query: Query, buffers: Buffers, catalog: Catalog, notices: Notices, despite_seccomp: bool
    ) -> None:
        self._query = query
        self._buffers = buffers
        self._catalog = catalog
        self._notices = notices
        self._despite_seccomp = despite_seccomp
        self._connections: list[socket.socket] = []

    def start_command(self, command: CheckedCommand, cc: str | None, denial: DeniedError) -> "subprocess.Popen[bytes]":
        """Start a command with the runtime preloaded. It finds the buffers through MARKPATCH_TRACE."""
        files = [command.link_map.program, *command.link_map.libraries]
        try:
            refuse_outdated_runtime(files)
            self._check_query(command.arguments[0])
            self._check_filters(files)
            _check_privileges(os.getpid(), files)
            launch = prepare(command.arguments, self._query.patterns, (), cc, command.environment, enable=False)
        except MarkpatchError as error:
            raise type(error)(*denial.lines(), *error.lines()) from None
        given = self._buffers.open_for_recorders()
        try:
            ours = f"{given}:{os.getpid()}:{self._buffers.descriptor}:{self._buffers.inode}"
            traces = f"{ours} {launch.environment.get('MARKPATCH_TRACE', '')}".rstrip()
            os.set_inheritable(given, True)
            # The command gets the descriptors that we were given, as it would from a shell.
            process = launch.start({**launch.environment, "MARKPATCH_TRACE": traces}, close_fds=False)
        finally:
            os.close(given)
        self._notices.add_all([*launch.notices, f"{denial}; {_LIMITS}"])
        return process

    def connect_all(self, denials: Mapping[int, DeniedError], members: Sequence[int], children: bool) -> None:
        """Have running processes record, and with `children` their descendants. `members` are all of the trace's."""
        is_one_user = len({ids_in(status) for pid in members if (status := status_of(pid))}) <= 1
        for pid, denial in denials.items():
            self._connect(pid, denial, is_one_user)
            if not children:
                continue
            for child in descendants([pid]):
                try:
                    self._connect(child, denial, is_one_user)
                except MarkpatchError as error:
                    if error is denial:
                        self._notices.add(f"process {child}: it has no control channel either, and is not traced")
                    else:
                        self._notices.add(f"process {child} is not traced in full: {error.lines()[-1]}")

    def close(self) -> None:
        """Close the connections, which tells each runtime to switch its markers off."""
        for connection in self._connections:
            connection.close()

    def _connect(self, pid: int, denial: DeniedError, is_one_user: bool) -> None:
        """Have one process record all of the markers that match, or none."""
        self._check_query(f"process {pid}", *denial.lines())
        files = mapped_files(pid)
        refuse_outdated_runtime(files)
        if not is_one_user:
            raise RefusedError(
                *denial.lines(),
                f"process {pid}: only the runtime could record it, and then processes with other privileges could read "
                "its events; give each user's processes a trace of their own",
            )
        if not self._despite_seccomp:
            check_seccomp(pid)
        try:
            connection = channel.connect(pid)
        except MarkpatchError:
            raise denial from None
        self._connections.append(connection)
        self._check_filters(files, *denial.lines())
        _check_privileges(pid, files, *denial.lines())
        given = self._buffers.open_for_recorders()
        try:
            channel.exchange(connection, pid, channel.TRACE, b"", given)
        finally:
            os.close(given)
        earlier_problems = len(self._catalog.problems)
        self._catalog.refresh()
        if problems := self._catalog.problems[earlier_problems:]:
            raise RefusedError(*(f"process {pid}: {problem}" for problem in problems))
        if any(":" in pattern or pattern == "*" for pattern in self._query.patterns):
            self._notices.add(f"{denial}; {_LIMITS}")
        self._notices.add_all(check_process(pid, self._query.patterns, set(self._catalog.names)))

    def _check_filters(self, files: Sequence[ElfFile], *reasons: str) -> None:
        """Refuse a program that installs a seccomp filter, since the runtime has no lifecycle hooks to see that."""
        if self._despite_seccomp:
            return
        for file in files:
            if installs_filter(file):
                raise RefusedError(*reasons, f"{file.path}: only the runtime could record it, and it {UNSEEN_FILTER}")

    def _check_query(self, where: str, *reasons: str) -> None:
        """Refuse -f and --stack, which need the tracing agent. `reasons` are the first lines of the error."""
        if self._query.needs_agent:
            raise RefusedError(
                *reasons, f"{where}: only the runtime could record it, and that has neither -f nor --stack"
            )


def _check_privileges(pid: int, files: Sequence[ElfFile], *reasons: str) -> None:
    """Refuse a marked program that runs as root and can change its user, as it would keep the buffers afterwards.

    `pid` has the privileges that it runs with. An unmarked program is let through, since every shell has those calls.
    """
    if "0" not in status_of(pid).get("Uid", "").split():
        return
    for file in files:
        if file.is_program and file.imports(*_USER_CHANGES) and find_markers(file):
            raise RefusedError(
                *reasons,
                f"{file.path}: only the runtime could record it, and a worker that drops its privileges could then "
                "read root's events; trace it where ptrace is allowed, or start it as its final user",
            )
