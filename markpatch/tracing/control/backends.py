"""The ways into a trace: ptrace, or else the runtime's control channel. What can be refused is refused first."""

import os
import socket
import subprocess
from collections.abc import Iterable, Mapping, Sequence

from markpatch.elf.file import ElfFile
from markpatch.errors import MarkpatchError, RefusedError
from markpatch.markers import NO_MARKERS, why_no_markers
from markpatch.markers.runtimes import refuse_outdated_runtime
from markpatch.markers.selection import without_c_library_probes
from markpatch.model import Marker
from markpatch.probes.probe import UnpatchableError
from markpatch.targets.process.launch import command as launch
from markpatch.targets.process.launch.command import Launch
from markpatch.targets.process.launch.libraries import LinkMap, refuse_missing_library
from markpatch.targets.process.launch.signals import LAUNCHERS_NOTE
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Process, left_out, mapped_files
from markpatch.targets.process.procfs.family import descendants, ids_in
from markpatch.targets.process.procfs.maps import DeniedError, check_seccomp, status_of
from markpatch.targets.process.ptrace.own_filter import require_ptrace
from markpatch.targets.process.ptrace.tracee import OutOfDateError
from markpatch.targets.process.runtime import channel
from markpatch.targets.process.target import ProcessTarget
from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.buffers.shared_file import Buffers
from markpatch.tracing.control.attach import Attached
from markpatch.tracing.control.matcher import FileMatches, ProbeMatcher
from markpatch.tracing.control.monitor import Follower
from markpatch.tracing.events.formats import refusal

_FEW_PROBES = 200
_BY_CHANNEL = "so the runtime records it, which sees only markers and the USDT probes that are patched in their files"


class Starter:
    """Begins one trace."""

    def __init__(
        self, buffers: Buffers, catalog: Catalog, follower: Follower, wishes: ProbeMatcher, module_cache: ModuleCache
    ) -> None:
        self._buffers, self._catalog, self._follower = buffers, catalog, follower
        self._wishes, self._module_cache = wishes, module_cache
        self.connections: list[socket.socket] = []
        self._has_unequal_members = False  # the processes to attach to differ in their privileges

    def start(self, command: Sequence[str], cc: str | None, base: Mapping[str, str]) -> "subprocess.Popen[bytes]":
        """Run a command that records from before its constructors. Raises OSError if the kernel will not run it."""
        executable, program, is_script = launch.find_program(command, base)
        link_map = LinkMap(program, base)
        files = [program, *link_map.libraries]
        is_all_known = not is_script and not link_map.missing
        functions = self._wishes.functions.keys(program, files[1:])
        markers = [marker for file in files for marker in self._module_cache.markers(file)]
        needs_colon = any(marker.layout != "usdt" for marker in markers)
        found = [
            (it, self._wishes.of_file(it.path, self._module_cache.markers(it), it.pointer_size, needs_colon))
            for it in files
        ]
        # The process's files are opened and read anew, so many functions are left until then.
        found += [(file, FileMatches([], keys, {}, [])) for file, keys in functions.items() if len(keys) <= _FEW_PROBES]
        unmatched = self._wishes.unmatched(self._check(found, any(len(it) > _FEW_PROBES for it in functions.values())))
        if unmatched and is_all_known and not launch.later_source(program, files, markers):
            why_none = "" if without_c_library_probes(markers) else why_no_markers(program)
            raise self._wishes.complaint(program.path, unmatched[0], why_none)
        if is_all_known and not launch.later_source(program, files, ()):
            for selector in self._wishes.functions.unmatched():
                raise self._wishes.functions.complaint(program.path, selector)
        if any(matches.markers for _, matches in found):
            refuse_outdated_runtime(files)
        environment = {name: value for name, value in base.items() if name != LAUNCHERS_NOTE}
        try:
            require_ptrace(program.path)
            refuse_missing_library(link_map, environment)
            return self._follower.start(Launch(executable, tuple(command), environment, ()), self._accept)
        except DeniedError as denial:
            try:
                refuse_outdated_runtime(files)
                process = self._start_with_runtime(command, cc, base)
            except MarkpatchError as error:
                raise type(error)(*denial.lines(), *error.lines()) from None
            self._follower.notice(f"{denial}; {_BY_CHANNEL}")
            return process

    def _start_with_runtime(
        self, command: Sequence[str], cc: str | None, base: Mapping[str, str]
    ) -> "subprocess.Popen[bytes]":
        self._refuse_runtime(command[0])
        prepared = launch.prepare(command, self._wishes.patterns, (), cc, base, enable=False)
        own, given = self._buffers.descriptor, self._buffers.open_for_recorders()
        try:
            ours = f"{given}:{os.getpid()}:{own}:{self._buffers.inode}"
            traces = f"{ours} {prepared.environment.get('MARKPATCH_TRACE', '')}".rstrip()
            os.set_inheritable(given, True)
            # The command gets the descriptors that we were given, as from a shell.
            process = prepared.start({**prepared.environment, "MARKPATCH_TRACE": traces}, close_fds=False)
        finally:
            os.close(given)
        for notice in prepared.notices:
            self._follower.notice(notice)
        return process

    def _refuse_runtime(self, where: str, *reasons: str) -> None:
        if self._wishes.needs_resident:
            raise RefusedError(
                *reasons, f"{where}: only the runtime could record it, and that has neither -f nor --stack"
            )

    def attach(self, pids: Sequence[int], children: bool) -> list[int]:
        """Have running processes record. Returns their ids, where those of threads were given."""
        roots = list(dict.fromkeys(int(status_of(pid).get("Tgid", pid)) for pid in pids))
        others = descendants(roots)
        by_channel = self._check_processes(roots, others if children else [])
        members = [*roots, *others] if children else roots
        self._has_unequal_members = len({ids_in(status) for pid in members if (status := status_of(pid))}) > 1
        for pid in roots:
            try:
                if pid not in by_channel:
                    self._accept(self._follower.attach(pid))
                    self._follower.roots.append(pid)
            except DeniedError as denial:
                by_channel[pid] = denial
        for pid, why in by_channel.items():
            self._attach_by_channel(pid, why)
            for child in descendants([pid]) if children else ():
                try:
                    self._attach_by_channel(child, why)
                except MarkpatchError:
                    self._follower.notice(f"process {child}: it has no control channel either, and is not traced")
        if children:
            self._follower.attach_descendants()
        elif others:
            self._follower.left_out.update(others)
            count = f"{len(others)} existing descendant{'s are' if len(others) > 1 else ' is'}"
            self._follower.notice(f"process {', '.join(map(str, roots))}: {count} left out; --children adds them")
        return roots

    def _check_processes(self, roots: Sequence[int], others: Sequence[int]) -> dict[int, DeniedError]:
        """Reads only. Returns the processes for which ptrace is out of the question, with the reasons."""
        by_channel: dict[int, DeniedError] = {}
        names: set[str] = set()
        sources: list[str | None] = []
        for pid in [*roots, *others]:
            if pid not in roots and not self._wishes.unmatched(names) and not self._wishes.functions.unmatched():
                break
            try:
                with Process(pid, files=self._module_cache.files) as process:
                    names |= self._check_process(ProcessTarget(process, self._module_cache), sources)
                if pid in roots and not self._module_cache.despite_seccomp:
                    check_seccomp(pid)
                require_ptrace(f"process {pid}")
            except DeniedError as denial:
                by_channel |= {pid: denial} if pid in roots else {}
            except OutOfDateError:
                sources.append("it is starting another program, which may have one")
            except MarkpatchError:
                if pid in roots:
                    raise
        source = next(filter(None, sources), None)
        where = f"process {roots[0]}"
        errors = [self._wishes.complaint(where, pattern, NO_MARKERS) for pattern in self._wishes.unmatched(names)]
        errors += [self._wishes.functions.complaint(where, it) for it in self._wishes.functions.unmatched()]
        for error in [] if by_channel else errors:
            if source is None:
                raise error
            self._follower.notice(f"warning: {error}; {source}")
        return by_channel

    def _check_process(self, target: ProcessTarget, sources: list[str | None]) -> set[str]:
        found = self._follower.attacher.wishes_of(target)
        names = self._check((module.file, wishes) for module, wishes in found.items())
        if self._wishes.unmatched(names) or self._wishes.functions.unmatched():
            for notice in left_out(target.process, target.modules):
                self._follower.notice(notice)
            files = [module.file for module in target.modules if module.file]
            markers = [marker for file in files for marker in self._module_cache.markers(file)]
            sources.append(launch.later_source(target.modules[0].file if target.modules else None, files, markers))
        return names

    def _check(self, found: Iterable[tuple[ElfFile | None, FileMatches]], has_others: bool = False) -> set[str]:
        """Refuses formats that do not fit. Returns the names that match."""
        names: set[str] = set()
        refusals: dict[str, str] = {}
        markers: list[Marker] = []
        for file, wishes in found:
            refusals |= wishes.refusals
            markers += wishes.markers
            for key in wishes.probes:
                assert file is not None  # or its notes would not have been read
                try:
                    self._module_cache.describe(file, key)
                    names.add(key.name)
                except UnpatchableError as why:
                    refusals.update([key.refusal(file.path, str(why))])
        if problems := [problem for marker in markers if (problem := refusal(marker.name, marker.format or ""))]:
            raise RefusedError(*dict.fromkeys(problems))
        names.update(marker.name for marker in markers)
        has_others |= any(name not in refusals and name.rpartition(":")[0] not in refusals for name in names)
        if self._wishes.is_fatal(refusals, has_others):
            raise RefusedError(*dict.fromkeys(refusals.values()))
        return names | refusals.keys()

    def _accept(self, attached: Attached) -> None:
        if self._wishes.is_fatal(attached.refusals, has_others=bool(attached.names)):
            raise RefusedError(*dict.fromkeys(attached.refusals.values()))
        self._follower.report(attached)

    def _attach_by_channel(self, pid: int, denial: DeniedError) -> None:
        """To all of the markers or none."""
        self._refuse_runtime(f"process {pid}", *denial.lines())
        refuse_outdated_runtime(mapped_files(pid))
        try:
            connection = channel.connect(pid)
        except MarkpatchError:
            raise denial from None
        self.connections.append(connection)
        if self._has_unequal_members:
            raise RefusedError(
                *denial.lines(),
                f"process {pid}: only the runtime could record it, and then processes with other privileges could read "
                "its events; give each user's processes a trace of their own",
            )
        given = self._buffers.open_for_recorders()
        try:
            channel.exchange(connection, pid, channel.TRACE, b"", given)
        finally:
            os.close(given)
        said = len(self._catalog.problems)
        self._catalog.refresh()
        if problems := self._catalog.problems[said:]:
            raise RefusedError(*(f"process {pid}: {problem}" for problem in problems))
        if any(":" in pattern or pattern == "*" for pattern in self._wishes.patterns):
            self._follower.notice(f"{denial}; {_BY_CHANNEL}")
        for notice in launch.check_process(pid, self._wishes.patterns, self._catalog.names):
            self._follower.notice(notice)
