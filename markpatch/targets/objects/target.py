"""The target for an object file, a kernel module or an archive, of which a changed copy is written."""

from collections.abc import Callable, Sequence

from markpatch.classes import replace
from markpatch.elf.archives import THIN_ARCHIVE, is_archive, with_members
from markpatch.elf.compression import compression_for, compression_of, signature_size, unpacked
from markpatch.elf.file import map_file
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.elf.opening import parse_all
from markpatch.elf.symbols import STT_FUNC
from markpatch.errors import RefusedError
from markpatch.markers import NO_MARKERS, why_no_markers
from markpatch.model import Edit, Import, Marker, Pointer
from markpatch.patching.probe_functions import find_probe
from markpatch.patching.target import CodeSpace, Committed, Patch, ProbePatch, Target
from markpatch.probes.usdt import Declaration
from markpatch.targets.file.output import Original, write_copy
from markpatch.targets.objects.editor import ObjectEditor, Rewriter
from markpatch.targets.objects.print_guard import guard_edit, with_guard, without_guard


class ObjectTarget(Target):
    """One or more objects that are to be changed. With no destination, a commit is a dry run.

    If the file is compressed, the offsets of the edits are those in the decompressed file.
    """

    is_running = False

    def __init__(self, path: str, destination: str | None, rewrite: Rewriter) -> None:
        """`rewrite` is called for each object whose sections or tables change their sizes."""
        self.name = path
        self.checks: list[Callable[[str], None]] = []  # each may raise, given the result under a temporary name
        self._destination, self._rewrite = destination, rewrite
        stored, self._status = map_file(path)
        self._compression, self._whole = compression_of(stored), unpacked(path, stored)
        if self._whole[: len(THIN_ARCHIVE)] == THIN_ARCHIVE:
            raise RefusedError(f"{path}: is a thin archive, which only names its object files; change those")
        self._signature = 0 if is_archive(self._whole) else signature_size(self._whole)
        self._unsigned = self._whole[: -self._signature] if self._signature else self._whole
        self._offsets: dict[Image, int] = {}
        self._editors: dict[Image, ObjectEditor] = {}
        self._guarded: set[Image] = set()  # those that came with the print guard, which they are edited without
        self._guard_edits: dict[Image, Edit] = {}  # for those that are to get it
        for offset, member in parse_all(path, self._unsigned):
            if not isinstance(member, ObjectFile):
                raise RefusedError(f"{member.path}: is a linked file; unpack it, and change it by itself")
            elf = without_guard(member)
            if elf is not member:
                self._guarded.add(elf)
            self._offsets[elf], self._editors[elf] = offset, ObjectEditor(elf)

    def images(self) -> Sequence[ObjectFile]:
        return [editor.elf for editor in self._editors.values()]

    def why_no_markers(self) -> str:
        return NO_MARKERS if is_archive(self._whole) else why_no_markers(self.images()[0])

    def find_probe(self, image: Image, name: str) -> Pointer:
        """Return the function of a name, which may be in another member of the archive."""
        own = image.symbols.named(name)
        if not own and (other := self._member_defining(name)):
            find_probe(other, name)  # it raises if the function cannot be a probe
            return Import(name)
        pointer = find_probe(image, name)
        self._editors[image].probes |= {symbol.value: symbol for symbol in own if symbol.value == pointer}
        return pointer

    def _member_defining(self, name: str) -> ObjectFile | None:
        """Return the first object that has a global function of some name."""
        for member in self.images():
            symbols = member.symbols.named(name)
            if any(symbol.type == STT_FUNC and symbol.is_defined and not symbol.is_local for symbol in symbols):
                return member
        return None

    def code_space(self, image: Image, near: int) -> CodeSpace:
        return self._editors[image].code_space(near)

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
        if image not in self._guarded and (edit := guard_edit(self._editors[image].elf)):
            self._guard_edits[image] = edit
        return False

    def commit(self, patches: Sequence[Patch]) -> Committed:
        edits = list(self._guard_edits.values())
        changed: set[str] = set()
        for patch in patches:
            editor, start = self._editors[patch.image], self._offsets[patch.image]
            own = [edit for step in patch.steps for edit in editor.apply(step)]
            for edit in own:  # a negative offset stands for added code, which has no place in the old file
                edits.append(edit if edit.offset < 0 else replace(edit, offset=start + edit.offset))
            changed.update(patch.names if own else ())
        notices = [notice for editor in self._editors.values() for notice in editor.notices]
        if edits and self._signature:
            notices.append(
                f"{self.name}: its signature would no longer hold, so the result has none; "
                "sign it again with the kernel's scripts/sign-file"
            )
        result = self._result() if edits else bytes(self._whole)
        if self._destination is not None:
            default = self._compression
            compression = default if self._destination == self.name else compression_for(self._destination, default)
            source = Original(self.name, compression.compress(result) if compression else result, self._status)
            notices += write_copy(source, (), self._destination, self._check)
        return Committed(edits, changed, notices)

    def _result(self) -> bytes:
        """Return the whole changed file, uncompressed and without a signature."""
        results = {}
        for image, editor in self._editors.items():
            if editor.is_changed or image in self._guard_edits:
                data = editor.result(self._rewrite)
                is_guarded = image in self._guarded or image in self._guard_edits
                results[self._offsets[image]] = with_guard(image.path, data) if is_guarded else data
        return with_members(self.name, self._whole, results) if is_archive(self._whole) else results[0]

    def _check(self, temporary: str) -> None:
        for check in self.checks:
            check(temporary)
