"""Changing object files and archives: what is wrapped around them, what is refused, and the check of the result."""

import gzip
import lzma
import subprocess
import sys

import pytest
import zstandard
from support import server
from support.objects import instructions
from support.tools import FIXTURES, ISAS, binutil, build, build_text, check, cli, markers, need, run

import markpatch
from markpatch.elf import compression
from markpatch.elf.file import ElfFile
from markpatch.targets.objects import layout as rewriting

SIGNATURE = b"S" * 100 + bytes([0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 100]) + b"~Module signature appended~\n"
PACKERS = {"xz": lzma, "gz": gzip, "zst": zstandard}


@pytest.fixture
def store(tmp_path):
    return build(tmp_path / "store.o", FIXTURES / "store.c", "-c", "-O2")


def served(directory, *parts):
    result = run(build(directory / "server", FIXTURES / "server.c", *parts))
    assert result.stdout == server.OUTPUT
    return result.stderr.splitlines()


def refusal(path, verb, *arguments):
    before = path.read_bytes()
    status, _, err = cli(verb, path, *arguments, "--in-place")
    assert (status, path.read_bytes() == before) == (2, True)
    return err


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file(suffix, store, tmp_path):
    packed, plain = tmp_path / f"store.ko.{suffix}", tmp_path / "plain.o"
    packed.write_bytes(PACKERS[suffix].compress(store.read_bytes()))
    assert (markpatch.diff(store, packed), markers(packed)["store_scan"].state) == ([], "off")
    markpatch.enable(packed, "*", output=plain)
    markpatch.enable(store, "*", output=tmp_path / f"named.ko.{suffix}")
    markpatch.enable(packed, "*", in_place=True)
    assert packed.read_bytes() == (tmp_path / f"named.ko.{suffix}").read_bytes()
    assert PACKERS[suffix].decompress(packed.read_bytes()) == plain.read_bytes()
    assert served(tmp_path, plain) == server.hits("store_scan")
    packed.write_bytes(packed.read_bytes()[:-300])
    assert "truncated" in refusal(packed, "disable", "*")


def test_xz_has_the_check_that_kernels_know(store, tmp_path):
    markpatch.enable(store, "*", output=tmp_path / "store.ko.xz")
    reader = lzma.LZMADecompressor()
    reader.decompress((tmp_path / "store.ko.xz").read_bytes())
    assert reader.check == lzma.CHECK_CRC32


def test_what_decompresses_to_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "MOST_UNPACKED", 1 << 20)
    (tmp_path / "bomb.ko.gz").write_bytes(gzip.compress(bytes(4 << 20)))
    assert "over the limit of 1 MiB" in refusal(tmp_path / "bomb.ko.gz", "enable", "*")


def test_a_signature_is_removed_only_if_something_changes(store):
    unsigned = store.read_bytes()
    store.write_bytes(unsigned + SIGNATURE)
    assert ("sign-file" in cli("disable", store, "*", "--in-place").err, store.read_bytes()) == (
        False,
        unsigned + SIGNATURE,
    )
    assert "sign-file" in cli("enable", store, "*", "--in-place").err
    markpatch.disable(store, "*", in_place=True)
    assert store.read_bytes() == unsigned


def test_the_edits_are_all_that_changes_in_an_archive(store, tmp_path):
    build(tmp_path / "main.o", FIXTURES / "server.c", "-c", "-DMARK_SLOTS")
    check("ar", "rcs", "lib.a", "main.o", "store.o", cwd=tmp_path)
    expected = bytearray((tmp_path / "lib.a").read_bytes())
    for edit in markpatch.enable(tmp_path / "lib.a", "*", in_place=True).edits:
        assert expected[edit.offset :].startswith(edit.old)
        expected[edit.offset : edit.offset + len(edit.new)] = edit.new
    assert (tmp_path / "lib.a").read_bytes() == expected
    assert run(build(tmp_path / "server", tmp_path / "lib.a")).stderr.splitlines() == server.HITS


@pytest.mark.parametrize("isa", ISAS)
def test_a_probe_may_be_in_another_member(isa, tmp_path):
    build(tmp_path / "store.o", FIXTURES / "store.c", "-c", isa=isa)
    text = "#include <stdio.h>\nvoid elsewhere(const char *format, ...) { fputs(format, stderr); }"
    build_text(tmp_path, text, "-c", name="probe.o", isa=isa)
    check(binutil("ar", isa), "rcs", "lib.a", "store.o", "probe.o", cwd=tmp_path)
    assert "no function 'elsewhere'" in refusal(tmp_path / "store.o", "enable", "*", "--probe", "elsewhere")
    markpatch.enable(tmp_path / "lib.a", "*", probe="elsewhere", in_place=True)
    program = build(tmp_path / "server", FIXTURES / "server.c", tmp_path / "lib.a", isa=isa)
    assert run(program, isa=isa).stderr == "row=%d offset=%lld" * len(server.hits("store_scan"))


def test_a_site_gets_a_relocation_for_a_call_path_in_another_section(tmp_path):
    text, isa = '#include <markpatch.h>\nint main(void) { MARK(m, "hit"); return 0; }', "aarch64"
    flags = "-O2", "-S", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables"
    others, main = build_text(tmp_path, text, *flags, isa=isa).read_text().split("\nmain:")
    cold = '\tret\n.size main, . - main\n.section .text.unlikely, "ax"\n.type main.cold, %function\nmain.cold:\n'
    main = main.replace("main, .-main", "main.cold, .-main.cold").replace("\tret\n", cold, 1)
    path = build_text(tmp_path, f"{others}\nmain:{main}", "-c", suffix=".s", name="main.o", isa=isa)
    assert [edit.after for edit in markpatch.enable(path, "m", in_place=True).edits] == ["b main.cold"]
    assert run(build(tmp_path / "on", path, isa=isa), isa=isa).stderr == "m: hit\n"
    markpatch.disable(path, "m", in_place=True)
    assert run(build(tmp_path / "off", path, isa=isa), isa=isa).stderr == ""


def test_a_first_value_in_another_section_comes_through_the_link(tmp_path):
    text = """.text; .globl main; .type main, @function
    main: push %rax; __mark_kprobe_m: jmp *__mark_m_jump_over(%rip)
    .Lpast: pop %rax; xor %eax, %eax; ret; .size main, . - main
    .section .text.unlikely, "ax"; .type main.cold, @function
    main.cold: lea .Ltext(%rip), %rdi; call *__mark_m_call(%rip); jmp .Lpast; .size main.cold, . - main.cold
    .data; __mark_m_jump_over: .quad .Lpast; __mark_m_jump_call: .quad main.cold; __mark_m_call: .quad puts
    .Ltext: .asciz "hit"; .section .note.GNU-stack, "", @progbits
    """
    path = build_text(tmp_path, text, "-c", name="main.o", suffix=".s")
    markpatch.enable(path, "m", in_place=True)
    program = build(tmp_path / "program", path)
    assert run(program).stdout == "hit\n"
    markpatch.disable(program, "m", in_place=True)
    assert (markers(program)["m"].state, run(program).stdout) == ("off", "")


@pytest.mark.parametrize("isa", ISAS)
def test_one_name_in_two_files_of_a_partial_link(isa, tmp_path):
    """Each has its own slots, label, string and static function, all under the same local names."""
    text = """#include <stdio.h>
    #include "markers.h"
    static __attribute__((noinline)) void work(int n) { MARK(m, FORMAT, n); puts(FORMAT); }
    void NAME(void) { work(1); }"""
    for name in ("one", "two"):
        flags = "-c", "-O1", "-DCLASSIC=1", "-DCLASSIC_UNORDERED", f"-DNAME={name}", f'-DFORMAT="{name} %d"'
        build_text(tmp_path, text, *flags, name=f"{name}.o", isa=isa)
    text = """#include <stdio.h>
    void one(void), two(void); void probe(const char *format, ...) { printf("hit %s\\n", format); }
    int main(void) { one(); two(); }"""
    build_text(tmp_path, text, "-c", name="main.o", isa=isa)
    check(binutil("ld", isa), "-r", "one.o", "two.o", "main.o", "-o", "whole.o", cwd=tmp_path)
    whole = tmp_path / "whole.o"
    whole.write_bytes(whole.read_bytes() + b"appended")
    markpatch.enable(whole, "m", probe="probe", in_place=True)
    markpatch.fence(whole, in_place=True)
    markpatch.fence(whole, before=["one", "two"], in_place=True)
    assert "any of 2 places" in refusal(whole, "fence", "--before", "work")
    assert b"appended" in whole.read_bytes()
    program = build(tmp_path / "program", whole, isa=isa)
    assert run(program, isa=isa).stdout == "hit one %d\none %d\nhit two %d\ntwo %d\n"
    markpatch.disable(program, "m", in_place=True)
    assert run(program, isa=isa).stdout == "one %d\ntwo %d\n"


def test_code_that_other_files_may_have_too_gets_a_notice(tmp_path):
    path = build(tmp_path / "copies.o", FIXTURES / "header/copies.cpp", "-c", "-O2")
    assert "other files may have _Z13shared_inlinei too" in cli("enable", path, "in_inline", "--in-place").err


def test_what_cannot_be_done_before_the_link_is_refused(store, tmp_path):
    assert "only a linked file" in refusal(store, "enable", "*", "--load", "libm.so.6")
    check("ar", "rcsT", "thin.a", "store.o", cwd=tmp_path)
    assert "thin archive" in refusal(tmp_path / "thin.a", "enable", "*")
    fat = build(tmp_path / "fat.o", FIXTURES / "store.c", "-c", "-flto", "-ffat-lto-objects")
    assert "without -flto" in refusal(fat, "enable", "*")
    probes = build(tmp_path / "forms.o", FIXTURES / "usdt/forms.c", "-c", "-O1")
    assert "switch it in the linked file" in refusal(probes, "enable", "app:*")


def test_a_place_must_be_in_one_section_and_one_member(tmp_path):
    path = build(tmp_path / "shop.o", FIXTURES / "shop.c", "-c", "-O2")
    assert "such as .text+0x0, .text.startup+0x0" in refusal(path, "fence", "--before", "0")
    assert markpatch.fence(path, before=".text.startup+0", dry_run=True).edits
    (tmp_path / "twin.o").write_bytes(path.read_bytes())
    check("ar", "rcs", "lib.a", "shop.o", "twin.o", cwd=tmp_path)
    assert "twin.o:.text+" in refusal(tmp_path / "lib.a", "fence", "--before", "price")
    assert markpatch.fence(tmp_path / "lib.a", before="twin.o:price", in_place=True).edits
    assert check("ar", "p", "lib.a", "shop.o", cwd=tmp_path) == path.read_text(errors="replace")


@pytest.mark.parametrize("isa", ISAS)
def test_clang_s_table_of_significant_addresses_follows_the_symbols(isa, tmp_path):
    need("llvm-readelf-19")
    path = build(tmp_path / "server.o", FIXTURES / "server.c", "-c", "-O2", isa=isa, cc="clang")

    def names():
        return [line.split()[-1] for line in check("llvm-readelf-19", "--addrsig", path).splitlines()[3:] if line]

    before = names()
    markpatch.fence(path, before="log_probe", in_place=True)
    assert (names(), len(before) > 1) == (before, True)


def spoil_relocation(elf, data):
    data[elf.section_named(".rela.text").offset + 12] ^= 1


def spoil_symbol(elf, data):
    data[elf.section_named(".symtab").offset + 24 * 3 + 8] ^= 1


def spoil_data(elf, data):
    data[elf.section_named(".comment").offset] ^= 1


def spoil_group(elf, data):
    data[elf.header.shoff + 64 + 44] ^= 1  # the first section's sh_info


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (spoil_relocation, "a relocation of section .text"),
        (spoil_symbol, "a symbol"),
        (spoil_data, "section .comment"),
        (spoil_group, "section .group"),
    ],
)
def test_a_rewritten_file_that_differs_otherwise_is_not_written(spoil, fault, store, monkeypatch):
    honest = rewriting._with_contents

    def spoiled(*arguments):
        data = bytearray(honest(*arguments))
        spoil(ElfFile("result", bytes(data)), data)
        return bytes(data)

    monkeypatch.setattr(rewriting, "_with_contents", spoiled)
    assert f"was not written: {fault} has changed" in refusal(store, "fence", "--before", "store_fetch")


def test_lief_is_needed_only_for_a_file_that_grows(store):
    def without_lief(*arguments):
        script = "import sys; sys.modules['lief'] = None; from markpatch.cli import main; sys.exit(main())"
        return subprocess.run([sys.executable, "-c", script, *arguments, "--in-place"], capture_output=True, text=True)

    assert without_lief("enable", store, "*", "--probe", "store_probe").returncode == 0
    result = without_lief("fence", store, "--before", "store_fetch")
    assert (result.returncode, "takes LIEF" in result.stderr) == (2, True)


@pytest.mark.parametrize("ld", ["bfd", "gold", "lld", "mold"])
def test_a_fault_in_a_moved_instruction_can_be_unwound_after_the_link(ld, tmp_path):
    text = """#include <csignal>
    #include <cstdio>
    extern "C" inline __attribute__((noinline)) int reader(volatile int *p) {
        try { return *p * 12345; } catch (int) { return 7; }
    }
    int main(int, char **v) { std::signal(SIGSEGV, [](int) { throw 1; }); std::printf("%d", reader((int *)v[1])); }"""
    path = build_text(tmp_path, text, "-O2", "-fnon-call-exceptions", "-c", suffix=".cpp")
    load = next(place for place, it in instructions(path, "reader").items() if "[rdi]" in it.operands)
    markpatch.fence(path, before=load, in_place=True)
    assert run(build(tmp_path / "linked", path, "-lstdc++", ld=ld)).stdout == "7"
