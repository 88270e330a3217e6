"""Rebuilds a library's file from a process's memory, for a server that has outlived an upgrade of it."""

import struct
from collections.abc import Mapping

from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.relocations import read_dynamic, word_code
from markpatch.markers import find_markers
from markpatch.patching.builtin_probe import prints_unchecked
from markpatch.regexes import regex
from markpatch.targets.process.modules import Module

_C_LIBRARY = regex(r"/(libc\.so[.\d]*|libc-[.\d]+\.so|ld-musl-[^/]+)( \(deleted\))?$")


def needs_hooks(module: Module) -> bool:
    """Return whether a module has the file name of glibc or musl, or has markers that need the print guard."""
    return bool(_C_LIBRARY.search(module.path)) or any(map(prints_unchecked, find_markers(module)))


def rebuilt_file(module: Module, overwritten: Mapping[int, int]) -> ElfFile:
    """Return a file with no sections that has the module's segments, and so its code and its dynamic symbols.

    `overwritten` has the original of each byte that markpatch has changed, by its address.
    """
    data = bytearray(max(load.offset + load.file_size for load in module.loads))

    def put(address: int, contents: bytes) -> None:
        if load := module.segment_at(address):
            offset = load.offset + address - load.address
            data[offset : offset + len(contents)] = contents

    for load in module.loads:
        put(load.address, module.read(load.address, load.file_size))
    for address, byte in overwritten.items():
        put(address, bytes([byte]))
    if dynamic := module.segment_of_type(headers.PT_DYNAMIC):
        words = [word for entry in read_dynamic(module) for word in entry]
        # glibc has added the load bias to some of the addresses there.
        words[1::2] = [word - module.bias if module.segment_at(word - module.bias) else word for word in words[1::2]]
        put(dynamic.address, struct.pack(f"<{len(words)}{word_code(module.pointer_size)}", *words))
    header = headers.read_header(module.path, bytes(data[:64]))._replace(shoff=0, shnum=0, shstrndx=0)
    headers.HEADER[module.pointer_size].pack_into(data, 0, *header)
    return ElfFile(module.path, bytes(data))
