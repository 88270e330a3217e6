"""The target for an object file, a kernel module or an archive, of which a changed copy is written."""

from collections.abc import Callable, Mapping, Sequence

from markpatch.elf.archives import THIN_ARCHIVE, is_archive, with_members
from markpatch.elf.compression import compression_for, compression_of, signature_size, unpacked
from markpatch.elf.file import map_file
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.elf.opening import elf_members
from markpatch.elf.symbols import STT_FUNC
from markpatch.errors import RefusedError
from markpatch.markers import NO_MARKERS, why_no_markers
from markpatch.model import Edit, Import, Marker, Pointer
from markpatch.patching.named_probes import find_probe
from markpatch.patching.target import CodeSpace, Committed, Patch, ProbePatch, Target
from markpatch.probes.usdt import Declaration
from markpatch.targets.file.output import Original, write_copy
from markpatch.targets.file.reverting import check_leaves_branch_targets, leftover_notice
from markpatch.targets.objects.compressed_original import appendix_for, split_off_original
from markpatch.targets.objects.editor import Rewriter
from markpatch.targets.objects.member import ObjectMember
from markpatch.targets.objects.print_guard import guard_edit


class ObjectTarget(Target):
    """One or more objects that are to be changed. With no destination, a commit is a dry run.

    If the file is compressed, the offsets of the edits are those in the decompressed file.
    """

    is_running = False

    def __init__(self, path: str, destination: str | None, rewrite: Rewriter) -> None:
        """`rewrite` is called for each object whose sections or tables change their sizes."""
        self.name = path
        self.checks: list[Callable[[str], None]] = []  # each may raise, given the result under a temporary name
        self._destination = destination
        self._stored, self._status = map_file(path)
        self._compression, self._whole = compression_of(self._stored), unpacked(path, self._stored)
        keeps_form = destination is None or destination == path
        self._new_compression = (
            self._compression if keeps_form else compression_for(destination or "", self._compression)
        )
        if self._whole[: len(THIN_ARCHIVE)] == THIN_ARCHIVE:
            raise RefusedError(f"{path}: is a thin archive, which only names its object files; change those")
        found = (ObjectMember(name, offset, data, rewrite) for offset, name, data in elf_members(path, self._whole))
        self._members: dict[Image, ObjectMember] = {member.elf: member for member in found}

    def images(self) -> Sequence[ObjectFile]:
        return [member.elf for member in self._members.values()]

    def member(self, image: Image) -> ObjectMember:
        """Return what edits one of the images."""
        return self._members[image]

    def why_no_markers(self) -> str:
        return NO_MARKERS if is_archive(self._whole) else why_no_markers(self.images()[0])

    def find_probe(self, image: Image, name: str) -> Pointer:
        """Return the function of a name, which may be in another member of the archive."""
        own = image.symbols.named(name)
        if not own and (other := self._member_defining(name)):
            find_probe(other, name)  # it raises if the function cannot be a probe
            return Import(name)
        pointer = find_probe(image, name)
        self._members[image].editor.probes |= {symbol.value: symbol for symbol in own if symbol.value == pointer}
        return pointer

    def _member_defining(self, name: str) -> ObjectFile | None:
        """Return the first object that has a global function of some name."""
        for member in self.images():
            symbols = member.symbols.named(name)
            if any(symbol.type == STT_FUNC and symbol.is_defined and not symbol.is_local for symbol in symbols):
                return member
        return None

    def code_space(self, image: Image, near: int) -> CodeSpace:
        return self._members[image].editor.code_space(near)

    def switch_probes(
        self, image: Image, markers: Sequence[Marker], probes: Sequence[Declaration], on: bool, function: Pointer | None
    ) -> ProbePatch:
        """Refuse to switch USDT probes on, since that needs a linked file. They are off already."""
        if not on:
            return ProbePatch(Patch(image, [], [probe.name for probe in probes]), {}, [])
        why = "a USDT probe's operands and semaphore have no addresses yet; switch it in the linked file"
        refusals = {probe.name: f"{image.path}: cannot switch '{probe.name}': {why}" for probe in probes}
        return ProbePatch(Patch(image, []), refusals, [])

    def add_print_guard(self, image: Image, markers: Sequence[Marker]) -> bool:
        """Note that an object is to get the guard, after its other changes."""
        if not (member := self._members[image]).is_guarded:
            member.guard_edit = guard_edit(member.elf)
        return False

    def commit(self, patches: Sequence[Patch]) -> Committed:
        members = self._members.values()
        edits = [member.guard_edit for member in members if member.guard_edit]
        changed: set[str] = set()
        for patch in patches:
            member = self._members[patch.image]
            if member.record is None and member.editor.has_added_code:
                check_leaves_branch_targets(member.elf, patch.steps)
            if member.record and self._compression and self._new_compression and not is_archive(self._whole):
                member.restore_with(appendix_for(self._stored, self._whole, self._compression))
            own = [edit for step in patch.steps for edit in member.editor.apply(step)] + member.merging_edits()
            edits += _in_whole_file(member, own)
            changed.update(patch.names if own else ())
        notices = [notice for member in members for notice in member.editor.notices]
        results = {member: member.result() for member in members if member.is_changed}
        return Committed(edits, changed, notices + self._write(results))

    def revert(self, name: str, holders: Sequence[Image]) -> Committed:
        """Take a named patch out of the images that have it, or else raise RefusedError and change nothing."""
        edits, notices, results, original = [], [], {}, None
        for member in map(self.member, holders):
            reverted, own = member.without_patch(name)
            results[member], original = split_off_original(reverted.data)
            if original and unpacked(self.name, original) != results[member]:  # A marker has been switched since.
                size, original = len(results[member]) - signature_size(results[member]), None
                results[member] = results[member][:size]
            edits += _in_whole_file(member, own)
            notices += [] if reverted.is_exact else [leftover_notice(member.elf.path, name)]
        return Committed(edits, {name}, notices + self._write(results, original))

    def _write(self, results: Mapping[ObjectMember, bytes], compressed: bytes | None = None) -> list[str]:
        """Write the file with some members replaced, unless this is a dry run. Returns notices for the user.

        `compressed` is the whole result in some compressed form, which is used if that is the form that is wanted.
        """
        notices = [
            f"{member.elf.path}: its signature would no longer hold, so the result has none; "
            "sign it again with the kernel's scripts/sign-file"
            for member, data in results.items()
            if member.is_signed and not signature_size(data)
        ]
        if self._destination is None:
            return notices
        by_offset = {member.offset: data for member, data in results.items()}
        if by_offset and is_archive(self._whole):
            result = with_members(self.name, self._whole, by_offset)
        else:
            result = by_offset.get(0) or bytes(self._whole)
        if compression := self._new_compression:
            result = (
                compressed if compressed and compression_of(compressed) is compression else compression.compress(result)
            )
        source = Original(self.name, result, self._status)
        return notices + write_copy(source, (), self._destination, self._check)

    def _check(self, temporary: str) -> None:
        for check in self.checks:
            check(temporary)


def _in_whole_file(member: ObjectMember, edits: Sequence[Edit]) -> list[Edit]:
    """Return a member's edits with offsets in its archive. Added code has none, and keeps its -1."""
    return [edit if edit.offset < 0 else edit.at_offset(member.offset + edit.offset) for edit in edits]
