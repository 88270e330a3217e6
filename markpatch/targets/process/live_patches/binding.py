"""Works out the words that the dynamic linker would fill in for a fix, had the process loaded it with a module."""

import functools
import mmap
import struct

from markpatch.arch.code import STUBS
from markpatch.arch.static_linking import ThreadWord
from markpatch.elf import headers
from markpatch.elf.symbols import STT_GNU_IFUNC, STT_TLS
from markpatch.errors import RefusedError
from markpatch.patching.fixes.space import ImportedSymbol
from markpatch.targets.process.live_patches.loaded_symbols import LoadedSymbol, LoadedSymbols
from markpatch.targets.process.modules import Module
from markpatch.targets.process.procfs.maps import DeniedError
from markpatch.targets.process.ptrace.remote_calls import RemoteThread
from markpatch.targets.process.ptrace.unlocked_memory import map_unlocked
from markpatch.targets.process.target import ProcessTarget

_AT_HWCAP = 16
_RESOLVER_STACK = 64 << 10
_FIELD_DESCRIPTION = struct.Struct("<3I")  # glibc tells debuggers a field's bits, its count and its offset


class ModuleBinder:
    """Binds the fix for one module of one process. All the addresses that it gives are run-time addresses."""

    def __init__(self, target: ProcessTarget, module: Module, symbols: LoadedSymbols) -> None:
        self._target, self._module, self._symbols = target, module, symbols
        self._file, self._kinds = symbols.file_of(module), module.architecture.relocations
        self.choice_of = functools.cache(self._choice_of)

    def address_of(self, wanted: ImportedSymbol) -> int:
        """Return a symbol's address as the program sees it."""
        bound = self._in_own_slot(wanted, (self._kinds.got,))
        return bound or self._symbols.canonical_address(wanted.name) or self.function_of(wanted)

    def function_of(self, wanted: ImportedSymbol) -> int:
        """Return where a call of a symbol ends up, past any PLT entry."""
        bound = self._in_own_slot(wanted, (self._kinds.got, self._kinds.plt))
        if bound and bound != self._symbols.canonical_address(wanted.name):
            return bound
        found = self._definition_of(wanted)
        return self.choice_of(found.module, found.symbol.value) if found.symbol.type == STT_GNU_IFUNC else found.address

    def _definition_of(self, wanted: ImportedSymbol) -> LoadedSymbol:
        if (found := self._symbols.definition_of(wanted)) is None:
            raise RefusedError(
                f"{self._module.path}: cannot link '{wanted.name}': it does not define it, and "
                f"{self._symbols.why_missing()}"
            )
        return found

    def _in_own_slot(self, wanted: ImportedSymbol, kinds: tuple[int, ...]) -> int | None:
        """Return what the dynamic linker has bound a symbol to in the module's own GOT, if it has.

        That allows for the flags with which the module was opened. A slot that still leads into the module's PLT is
        not bound yet, and one that leads into no module is a patch's.
        """
        for relocation in self._file.relocations.except_beyond(self._kinds.relative, 0) if wanted.position else ():
            if relocation.symbol == wanted.position and relocation.type in kinds:
                value = self._word_at(self._module.bias + relocation.address)
                holder = next((module for module in self._target.modules if value in module.span), None)
                own = self._file.dynamic_symbol(relocation.symbol)
                if holder and (holder is not self._module or (own.is_defined and value == holder.bias + own.value)):
                    return value
        return None

    def _word_at(self, address: int) -> int:
        return int.from_bytes(self._target.process.read(address, self._module.pointer_size), "little")

    def _choice_of(self, module: Module, resolver: int) -> int:
        """Return the implementation that the resolver of one of a module's indirect functions chooses."""
        file, indirect = self._symbols.file_of(module), module.architecture.indirect_relocation
        for relocation in file.relocations.except_beyond(self._kinds.relative, 0):
            if relocation.type == indirect:  # The module calls the function itself, so the choice has been made.
                addend = file.word_at(relocation.address) if relocation.addend is None else relocation.addend
                value = self._word_at(module.bias + relocation.address)
                if addend == resolver and value in module.span and value != module.bias + resolver:
                    return value
        if self._target.is_dry_run:
            return 0
        return self._target.call_remotely(functools.partial(self._call_resolver, module.bias + resolver))

    def _call_resolver(self, resolver: int, thread: RemoteThread) -> int:
        """Have a thread call a resolver as the dynamic linker would, on a stack of its own."""
        process = self._target.process
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        stack = map_unlocked(process, thread.system_call, range(_RESOLVER_STACK), protection, replace=False)
        if stack < 0:
            raise DeniedError(f"process {process.pid}: it cannot map a stack on which to resolve an indirect function")
        with thread.keeping_vector_registers():
            pointer = thread.call(resolver, process.auxiliary_vector().get(_AT_HWCAP, 0), stack + _RESOLVER_STACK)
        thread.system_call(process.architecture.threads.calls.munmap, stack, _RESOLVER_STACK)
        return pointer

    def thread_word(self, word: ThreadWord, variable: ImportedSymbol | int) -> int:
        """Return a word that describes a thread-local variable. For a DESCRIPTOR, that is its second word."""
        if isinstance(variable, int):
            owner, offset = self._module, variable
            names = (it.name for it in self._file.symbols.of_type(STT_TLS) if it.is_defined and it.value == offset)
            name = next(names, "a thread-local variable")
        else:
            found = self._definition_of(variable)
            owner, offset, name = found.module, found.symbol.value, variable.name
        if word is ThreadWord.BLOCK_OFFSET:
            return offset
        if word is ThreadWord.MODULE:
            value = self._link_field(owner, "l_tls_modid") or self._own_module_number(owner)
        else:
            value = self._thread_offset(owner, offset)
        if value is None:
            raise RefusedError(
                f"{self._module.path}: cannot link '{name}': where each thread has the thread-local variables of "
                f"{owner.path} is not known, or is not the same for all; use them through one of its functions"
            )
        return value

    def _link_field(self, module: Module, field: str) -> int | None:
        """Return a private field of a module's struct link_map, if the C library tells debuggers where that is."""
        link = self._symbols.link_of(module)
        for library in self._target.modules if link else ():
            file = self._symbols.file_of(library)
            for symbol in file.dynamic_symbols.named(f"_thread_db_link_map_{field}"):
                if link and symbol.is_defined:
                    _, _, offset = _FIELD_DESCRIPTION.unpack(file.read(symbol.value, _FIELD_DESCRIPTION.size))
                    return self._word_at(link + offset)
        return None

    def _own_module_number(self, module: Module) -> int | None:
        """Return the number of a module's thread-local block, if its own GOT has that."""
        if module.is_executable:
            return 1
        file, kind = self._symbols.file_of(module), module.architecture.static_linking.thread_words[ThreadWord.MODULE]
        for relocation in file.relocations.except_beyond(self._kinds.relative, 0):
            if relocation.type == kind and relocation.symbol:
                symbol = file.dynamic_symbol(relocation.symbol)
                found = self._symbols.definition_of(ImportedSymbol(symbol.name, symbol.type))
                if found is None or found.module is not module:
                    continue
            if relocation.type == kind:
                return self._word_at(module.bias + relocation.address)
        return None

    def _thread_offset(self, module: Module, offset: int) -> int | None:
        """Return the distance from the thread pointer to an offset in a module's block, if that is fixed."""
        block = module.segment_of_type(headers.PT_TLS)
        if block is None:
            return None
        stubs = STUBS[module.architecture.instruction_sets[0].name]
        as_program = stubs.thread_offset(offset, block.size, max(block.align, 1))
        if module.is_executable:
            return as_program
        distance = self._link_field(module, "l_tls_offset")
        if not distance or distance >> 8 * module.pointer_size - 1:  # Zero and small negative numbers mean none.
            return None
        return offset - distance if as_program < 0 else offset + distance
