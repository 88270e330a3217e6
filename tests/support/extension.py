"""A program that calls code added to its file, the ways to link it, and helpers that extend and strip a file."""

import os
import struct

from markpatch.elf.file import ElfFile, map_file
from markpatch.targets.file import verification
from markpatch.targets.file.extension import Extension
from markpatch.targets.file.output import Original, write_copy
from support.tools import binutil, capture, need

# Follows each added note to a function that returns a number, and to a counter.
CALLER = r"""
#include <markpatch.h>
#include <markpatch/notes.h>
#include <stdio.h>
static volatile char zeroes[70000];
static __thread volatile int local = 1;
static int visit(struct markpatch_loaded *module, size_t size, void *data) {
    __UINTPTR_TYPE__ note = 0;
    (void)size, (void)data;
    while ((note = markpatch_next_note(module, 77, note))) {
        const int *fields = (const int *)note;
        printf("%d:%d ", ((int (*)(void))(note + fields[1]))(), ++*(int *)(note + fields[2]));
    }
    if ((note = markpatch_next_note(module, MARKPATCH_NOTE_MODULE, 0))) {
        const struct markpatch_module *table = (const void *)note;
        printf("kind=%d ", MARKPATCH_FOLLOW(const struct markpatch_record *, table->records)->kind <= MARKPATCH_SLOT);
    }
    return 0;
}
int work(void) {
    int sum = local;
    for (unsigned i = 0; i < sizeof zeroes; i++) sum += zeroes[i]++;
    MARK(demo_work, "%d", sum);
    markpatch_each_loaded(visit, 0);
    return printf("sum=%d", sum) < 0;
}
#ifndef LIBRARY
int main(void) { return work(); }
#endif
"""

MODES = {
    "pie": ["-fPIE", "-pie"],
    "nopie": ["-fno-pie", "-no-pie"],
    "static": ["-static"],
    "staticpie": ["-fPIE", "-static-pie"],
    "shared": ["-fPIC", "-shared", "-DLIBRARY"],
}

BUILDS = """
x86_64-bfd-pie x86_64-bfd-static x86_64-gold-nopie x86_64-lld-staticpie x86_64-mold-pie x86_64-lld-shared
i386-bfd-nopie i386-gold-shared aarch64-bfd-static aarch64-bfd-staticpie aarch64-gold-pie aarch64-lld-nopie
aarch64-mold-shared arm-bfd-nopie arm-gold-shared thumb-bfd-static thumb-lld-pie
""".split()  # noqa: SIM905


def returning(isa, value):
    """Return the machine code of a function that returns `value`."""
    if isa == "aarch64":
        return struct.pack("<II", 0x52800000 | value << 5, 0xD65F03C0)
    if isa in ("arm", "thumb"):
        return struct.pack("<II", 0xE3A00000 | value, 0xE12FFF1E)
    return struct.pack("<BIB", 0xB8, value, 0xC3)


def load(path):
    """Open an ELF file."""
    return ElfFile(str(path), map_file(str(path))[0])


def write(elf, edits):
    """Apply edits to a file in place, and verify the result."""
    write_copy(
        Original(elf.path, elf.data, os.stat(elf.path)),
        edits,
        elf.path,
        lambda new: verification.check_extended(elf, new),
    )


def extend(path, isa, value):
    """Add a function, a counter and a note that leads to both. Returns the function's start and end."""
    elf = load(path)
    extension = Extension(elf, 4)
    extension.write_data(extension.data_address, struct.pack("<i", 10 * value))
    expected = extension.next_address()
    code = extension.add_code(returning(isa, value))
    assert code == expected
    extension.add_note(77, lambda at: struct.pack("<Iii", 1, code - at, extension.data_address - at))
    write(elf, extension.edits())
    return code, code + len(returning(isa, value))


def strip(path, tool, isa="x86_64"):
    """Strip a file with GNU's tool or LLVM's, which must not complain."""
    need("llvm-strip-19")
    result = capture(binutil("strip", isa) if tool == "gnu" else "llvm-strip-19", path)
    assert (result.returncode, result.stderr) == (0, "")
