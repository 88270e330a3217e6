"""All that `enable` adds to a file: patched probes, and libraries to load."""

from collections.abc import Sequence

from markpatch.arch.assembly import CannotEncodeError
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PT_INTERP, PT_TLS
from markpatch.elf.relocations import DT_FINI, DT_INIT, DT_NEEDED, KINDS
from markpatch.elf.symbols import STT_FUNC, STT_TLS
from markpatch.errors import RefusedError
from markpatch.model import Edit
from markpatch.rewrite.dynamic import DynamicEditor
from markpatch.rewrite.extension import Extension
from markpatch.usdt.patching import PHASE, STATE_CACHE, ProbePatcher, data_size
from markpatch.usdt.planning import ProbePlan
from markpatch.usdt.support import FileFacts, add_support


class Additions:
    def __init__(self, elf: ElfFile, plan: ProbePlan | None, probe: int | None, libraries: Sequence[str]) -> None:
        self._elf = elf
        # A library may be opened after the runtime has looked around, so it has to announce itself.
        announces = plan is not None and DT_NEEDED in elf.dynamic and not any(s.type == PT_INTERP for s in elf.segments)
        own_size = data_size(plan) if plan else 0
        edits_dynamic = bool(libraries) or announces
        self.extension = Extension(elf, own_size + (DynamicEditor.data_size(elf) if edits_dynamic else 0))
        self.notices: list[str] = []
        self.edits: list[Edit] = []
        self.shown: list[Edit] = []  # added code, whose bytes the extension has
        dynamic = DynamicEditor(elf, self.extension, self.extension.data_address + own_size) if edits_dynamic else None
        if plan:
            try:
                self._add_probes(plan, probe, dynamic if announces else None)
            except CannotEncodeError as why:
                raise RefusedError(f"{elf.path}: the added code cannot be joined to the file's own: {why}") from None
        if dynamic:
            for library in libraries:
                dynamic.add_needed(library)
            self.edits += dynamic.edits()

    def _add_probes(self, plan: ProbePlan, probe: int | None, dynamic: DynamicEditor | None) -> None:
        data = self.extension.data_address
        facts = self._with_errno(plan, FileFacts(data + PHASE, data + STATE_CACHE))
        if probe is not None and not (facts.errno_function or facts.errno_slot or facts.errno_offset):
            self.notices.append(f"{self._elf.path}: never uses errno, so it cannot be kept around the probe")
        if not self.extension.can_unwind:
            self.notices.append(f"{self._elf.path}: has no .eh_frame_hdr, so its own backtraces stop at added code")
        iterate = dynamic.import_function("dl_iterate_phdr") if dynamic else None
        if dynamic and iterate:
            facts = facts._replace(
                iterate_slot=iterate, next_init=dynamic.current(DT_INIT), next_fini=dynamic.current(DT_FINI)
            )
        support = add_support(self._elf, self.extension, plan.machine, facts)
        if dynamic and iterate:
            dynamic.chain(DT_INIT, support.init)
            dynamic.chain(DT_FINI, support.fini)
        patcher = ProbePatcher(self._elf, plan, self.extension, support)
        self.edits += patcher.edits(probe)
        self.shown += patcher.shown

    def _with_errno(self, plan: ProbePlan, facts: FileFacts) -> FileFacts:
        elf, kinds = self._elf, KINDS[self._elf.machine]
        for symbol in elf.symbols.named("__errno_location"):
            if symbol.is_defined and symbol.type == STT_FUNC:
                return facts._replace(errno_function=symbol.value)
        imports = {symbol.position for symbol in elf.dynamic_symbols.named("__errno_location")}
        for relocation in elf.relocations if imports else ():
            if relocation.symbol in imports and relocation.type in (kinds.got, kinds.plt):
                return facts._replace(errno_slot=relocation.address)
        blocks = [segment for segment in elf.segments if segment.type == PT_TLS and DT_NEEDED not in elf.dynamic]
        for symbol in elf.symbols.named("errno") if blocks else ():
            if symbol.is_defined and symbol.type == STT_TLS:
                return facts._replace(
                    errno_offset=plan.machine.thread_offset(symbol.value, blocks[0].size, blocks[0].align or 1)
                )
        return facts
