"""Object files with clang's compact relocations (CREL)."""

import random

import pytest
from support.tools import FIXTURES, binutil, build, build_text, check, cli, run

import markpatch
from markpatch.elf.crel import SHT_CREL
from markpatch.elf.file import ElfFile
from markpatch.elf.opening import open_all, parse_all

CREL = "-Wa,--crel,--allow-experimental-crel"


def compiled(directory, name, *flags, isa="x86_64"):
    directory.mkdir(exist_ok=True)
    return build(directory / f"{name}.o", FIXTURES / f"{name}.c", "-c", "-O2", "-g", *flags, isa=isa, cc="clang")


def compact_sections(path):
    return [section for section in ElfFile(str(path), path.read_bytes()).sections if section.type == SHT_CREL]


def linked_contents(path):
    """Return each loaded section with its relocations applied. Their symbols may differ from a plain object's."""
    (elf,) = open_all(str(path))
    return {it.name: elf.linked_contents(index) for index, it in enumerate(elf.sections) if it.address}


@pytest.mark.parametrize("isa", ["x86_64", "i386", "aarch64"])
def test_they_mean_what_ordinary_ones_do(isa, tmp_path):
    plain, compact = compiled(tmp_path / "a", "server", isa=isa), compiled(tmp_path / "b", "server", CREL, isa=isa)
    assert compact_sections(compact) and linked_contents(compact) == linked_contents(plain)
    for words in (["list"], ["audit", "--notes"]):
        assert cli(*words, compact).out.replace(str(compact), str(plain)) == cli(*words, plain).out
    assert (cli("show", compact, "req_start").status, markpatch.diff(plain, compact)) == (0, [])
    store, results = compiled(tmp_path, "store", isa=isa), []
    for path in (plain, compact):
        markpatch.enable(path, "req_*", in_place=True)
        result = run(build(tmp_path / "server", str(path), str(store), isa=isa), isa=isa)
        results.append((result.returncode, result.stdout, result.stderr))
    assert results[0] == results[1] and "req_start: id=7" in results[0][2]


def test_an_archive_member_grows(tmp_path):
    text = "int value = 3; __attribute__((noinline)) int get(void) { return value; } int main(void) { return get(); }"
    member, archive = build_text(tmp_path, text, "-c", "-O2", CREL, name="get.o", cc="clang"), tmp_path / "lib.a"
    check(binutil("ar"), "rcS", archive, member)
    markpatch.patch(archive, [markpatch.Insert("get", "add dword ptr [rip + value], 4")], in_place=True)
    check(binutil("ranlib"), archive)
    assert run(build(tmp_path / "program", str(archive))).returncode == 7


@pytest.mark.parametrize(("isa", "flag"), [("i386", "-gz=zlib"), ("arm", "-g"), ("thumb", "-g")])
def test_what_cannot_be_read_is_refused_by_name(isa, flag, tmp_path):
    """On Arm, clang 19 writes wrong addends for branches: a program that lld links from them crashes."""
    path = compiled(tmp_path, "server", CREL, flag, isa=isa)
    for words in (["list"], ["audit"], ["enable", "*", "--dry-run"], ["fence", "--dry-run"]):
        result = cli(words[0], path, *words[1:])
        assert (result.status, "(CREL)" in result.err, "without -Wa,--crel" in result.err) == (2, True, True)


@pytest.mark.parametrize("isa", ["x86_64", "i386"])
def test_a_damaged_table_gets_a_message(isa, tmp_path):
    path, chance, messages = compiled(tmp_path, "store", CREL, isa=isa), random.Random(1), []
    sections = compact_sections(path)
    for _ in range(100):
        data, section = bytearray(path.read_bytes()), chance.choice(sections)
        data[section.offset + chance.randrange(section.size)] = chance.randrange(256)
        try:
            list(parse_all("damaged.o", bytes(data)))
        except markpatch.MarkpatchError as error:
            messages.append(str(error))
    assert messages and all("(CREL)" in message for message in messages)
