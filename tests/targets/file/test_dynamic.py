"""Libraries, start-up code and imports added to linked files: the results are run, stripped and patched again."""

import shutil
import struct

import pytest
from support.extension import MODES, load, strip, write
from support.tools import build_text, capture, check, need, run

from markpatch.elf.relocations import DT_FINI, DT_INIT, DT_NEEDED
from markpatch.errors import RefusedError
from markpatch.model import Edit, Import
from markpatch.targets.file.dynamic import DynamicEditor
from markpatch.targets.file.extension import Extension

LIBRARY = """
int puts(const char *);
__attribute__((constructor)) static void start(void) { puts("loaded"); }
void greet(void) { puts("greeted"); }
void part(void) { puts("parted"); }
"""
# Reads its own dynamic section as garbage collectors do.
PROGRAM = """
#include <link.h>
int puts(const char *);
int work(void) {
    for (ElfW(Dyn) *entry = _DYNAMIC; entry->d_tag; entry++) {
        if (entry->d_tag == DT_DEBUG && !((struct r_debug *)entry->d_un.d_ptr)->r_map) return 1;
        if (entry->d_tag == DT_STRTAB && *(char *)entry->d_un.d_ptr) return 2;
    }
    return puts("worked") < 0;
}
#ifndef LIBRARY
int main(void) { return work(); }
#endif
"""
BUILDS = [f"x86_64-{ld}-{mode}" for ld in ("bfd", "gold", "lld", "mold") for mode in ("pie", "nopie", "shared")]
BUILDS += """
i386-bfd-pie i386-lld-nopie aarch64-bfd-nopie aarch64-gold-shared aarch64-lld-pie aarch64-mold-nopie
arm-gold-nopie thumb-lld-pie
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = {}

    def for_isa(isa="x86_64"):
        if isa not in built:
            built[isa] = str(build_text(tmp_path_factory.mktemp(isa), LIBRARY, "-shared", "-fPIC", isa=isa))
        return built[isa]

    return for_isa


def opened(path):
    elf = load(path)
    extension = Extension(elf, DynamicEditor.data_size(elf))
    return elf, extension, DynamicEditor(elf, extension, extension.data_address)


def add_needed(path, *libraries):
    elf, extension, editor = opened(path)
    for name in libraries:
        editor.add_needed(name)
    write(elf, extension.edits(editor.edits()))


def jump_through(isa, at, word):
    """Position-independent code that goes to the address in a word."""
    if isa == "x86_64":
        return struct.pack("<HI", 0x25FF, word - at - 6 & 0xFFFFFFFF)
    if isa == "i386":  # call, pop %eax, jmp
        return struct.pack("<BIBHi", 0xE8, 0, 0x58, 0xA0FF, word - at - 5)
    if isa == "aarch64":  # ldr x16, br x16
        return struct.pack("<II", 0x58000010 | (word - at >> 2 & 0x7FFFF) << 5, 0xD61F0200)
    return struct.pack("<IIi", 0xE59FC000, 0xE79FF00C, word - at - 12)  # ldr ip, ldr pc


def call_at(path, isa, tag, function):
    elf, extension, editor = opened(path)
    word, missing = editor.import_function(function), editor.import_function("defined_nowhere")
    code = extension.add_code(jump_through(isa, extension.next_address(), word))
    assert editor.current(tag) == editor.chain(tag, code) == elf.dynamic.get(tag)
    write(elf, extension.edits(editor.edits()))
    new = load(path)
    assert (new.pointer(word), new.pointer(missing)) == (Import(function), Import("defined_nowhere"))
    assert new.added_ranges[-1][0] == code


def needed(path):
    result = capture("readelf", "-W", "-d", "-r", "-V", "--dyn-syms", path)
    assert (result.returncode, result.stderr) == (0, "")
    return [line.split("[")[1][:-1] for line in result.stdout.splitlines() if "(NEEDED)" in line]


@pytest.mark.parametrize("name", BUILDS)
def test_patched_files_run_before_and_after_strip(tmp_path, library, name):
    isa, ld, mode = name.split("-")
    program = path = build_text(tmp_path, PROGRAM, "-Wl,--build-id", *MODES[mode], isa=isa, ld=ld)
    main = "int work(void); int main(void) { return work(); }"
    if mode == "shared":
        program = build_text(tmp_path, main, path, name="main", isa=isa)
    before = needed(path)
    add_needed(path, library(isa), library(isa), "libc.so.6")
    assert run(program, isa=isa).stdout.split() == ["loaded", "worked"]
    call_at(path, isa, DT_INIT, "greet")
    for tool in ("gnu", "llvm"):
        copy = shutil.copy(path, tmp_path / "unstripped")
        strip(path, tool, isa)
        assert run(program, isa=isa).stdout.split() == ["loaded", "greeted", "worked"]
        call_at(path, isa, DT_FINI, "part")
        assert run(program, isa=isa).stdout.split() == ["loaded", "greeted", "worked", "parted"]
        assert needed(path) == [*before, library(isa)]
        shutil.copy(copy, path)


@pytest.mark.parametrize("sections", [True, False])
def test_a_copy_of_ls(tmp_path, library, sections):
    path = shutil.copy("/bin/ls", tmp_path)
    if not sections:
        need("llvm-strip-19")
        check("llvm-strip-19", "--strip-sections", path)
    count = len(load(path).dynamic_symbols)
    add_needed(path, library(), "libm.so.6", "libdl.so.2", "librt.so.1", "libutil.so.1", "libpthread.so.0")
    call_at(path, "x86_64", DT_INIT, "greet")
    assert check(path, tmp_path).split() == ["loaded", "greeted", "ls"]
    assert len(load(path).dynamic_symbols) == count + 3  # with _r_debug


@pytest.mark.parametrize("ld", ["bfd", "gold", "lld", "mold"])
def test_a_library_with_no_data_relocations_or_versions(tmp_path, library, ld):
    flags = "-shared", "-fPIC", "-nostdlib", "-Wl,--build-id"
    path = build_text(tmp_path, "int work(void) { return 0; }", *flags, ld=ld)
    add_needed(path, library())
    call_at(path, "x86_64", DT_INIT, "greet")
    strip(path, "gnu")
    program = build_text(tmp_path, "int work(void); int main(void) { return work(); }", path, name="main", ld=ld)
    assert check(program).split() == ["loaded", "greeted"]


def test_gdb_sees_the_libraries_through_a_copied_dynamic_section(tmp_path, library):
    need("gdb")
    path = build_text(tmp_path, PROGRAM, ld="lld")
    add_needed(path, library())
    assert load(path).section_named(".markpatch.old.dynamic")
    assert library() in check("gdb", "-nx", "-batch", "-ex", "break work", "-ex", "run", "-ex", "info shared", path)


@pytest.mark.parametrize("binding", ["now", "lazy"])
def test_only_an_eagerly_bound_word_is_shared(tmp_path, binding):
    elf, _, editor = opened(build_text(tmp_path, PROGRAM, f"-Wl,-z,{binding}"))
    assert elf.is_relocated(editor.import_function("puts")) == (binding == "now")


def test_an_edit_of_a_relocation_reaches_the_copy(tmp_path):
    text = 'int puts(const char *); const char *text = "unchanged"; int main(void) { return puts(text) < 0; }'
    path = build_text(tmp_path, text, "-fPIE", "-pie")
    elf, extension, editor = opened(path)
    editor.import_function("dl_iterate_phdr")
    relocation = elf.relocations.at(elf.symbols.named("text")[0].value)
    at = relocation.entry + 16
    edit = Edit("addend", at, elf.offset_of(at), elf.read(at, 8), struct.pack("<q", relocation.addend + 2), "", "")
    write(elf, extension.edits([edit, *editor.edits()]))
    assert run(path).stdout == "changed\n"


@pytest.mark.parametrize(("mode", "cause"), [("static", "statically linked"), ("staticpie", "a static PIE")])
def test_static_files_are_refused(tmp_path, mode, cause):
    with pytest.raises(RefusedError, match=cause):
        opened(build_text(tmp_path, "int main(void) { return 0; }", *MODES[mode]))


def test_bad_requests_are_refused(tmp_path):
    _, _, editor = opened(build_text(tmp_path, PROGRAM))
    with pytest.raises(RefusedError, match="cannot be the name of a library"):
        editor.add_needed("")
    with pytest.raises(RefusedError, match="neither DT_INIT nor DT_FINI"):
        editor.chain(DT_NEEDED, 0)
    for number in range(8):
        editor.import_function(f"function{number}")
    with pytest.raises(RefusedError, match="the limit is 8"):
        editor.import_function("another")
    editor.edits()
    with pytest.raises(RefusedError, match="no more changes"):
        editor.add_needed("libm.so.6")
