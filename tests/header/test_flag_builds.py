"""MARK_IF under every compiler, linker and instruction set: each build is run off, on, and switched back."""

import re

import pytest
from support.auditing import complaints
from support.flags import SOURCES, build_library
from support.tools import ISAS, binutil, build, build_text, check, markers, overwrite, run, switched_on

import markpatch
from markpatch.elf.opening import open_linked
from markpatch.markers.table import _records

FORMS = {
    (): "0 0 0 1 120 1 1 0\n",
    ("fast",): "1 1 2 3 122 5 -1 1\n",
    ("other",): "2 1 0 1 300 1 1 0\n",
}
COLLECTED = "-ffunction-sections -Wl,--gc-sections"


def output_with(program, names, isa):
    """Run a copy with some flags on, after checking that `disable` undoes that."""
    if names:
        original, program = program, switched_on(program, *names)
        markpatch.disable(program, *names, output=(restored := program.with_name("restored")))
        assert restored.read_bytes() == original.read_bytes()
    result = run(program, isa=isa)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize(
    ("isa", "cc", "ld", "options"),
    [
        *((isa, "gcc", "bfd", "-O2 -std=c99") for isa in ISAS),
        *((isa, "clang", "lld", f"-O2 -DMARK_SLOTS {COLLECTED}") for isa in ISAS),
        ("x86_64", "gcc", "gold", "-O0 -DMARK_SLOTS -DMARK_USDT"),
        ("x86_64", "gcc", "mold", "-O3 -flto -masm=intel -s"),
        ("x86_64", "clang", "lld", "-O2 -flto=thin"),
        ("x86_64", "clang14", "bfd", "-O0 -std=c99"),
        ("i386", "gcc", "gold", f"-Os -static {COLLECTED}"),
        ("aarch64", "gcc", "mold", "-O0 -DMARK_SLOTS -mbranch-protection=standard"),
        ("aarch64", "clang14", "gold", "-O2"),
        ("arm", "clang", "bfd", "-O0"),
        ("thumb", "gcc", "gold", "-O0"),
        ("thumb", "clang", "lld", "-O2"),
    ],
)
def test_every_form(tmp_path, isa, cc, ld, options):
    flags = "-pedantic", "-Wshadow", "-Wconversion", "-Wno-overlength-strings", *options.split()
    sources = SOURCES / "forms.c", SOURCES / "library.c"
    program = build(tmp_path / "forms", *flags, *sources, isa=isa, cc=cc, ld=ld)
    assert {names: output_with(program, names, isa) for names in FORMS} == FORMS
    assert complaints(program) == []


@pytest.mark.parametrize(("cc", "options"), [("gcc", "-O2 -DMARK_USDT"), ("clang", "-O0")])
def test_the_same_forms_in_cxx(tmp_path, cc, options):
    text = '#include "flags/forms.c"\n#include "flags/library.c"\n'
    program = build_text(tmp_path, text, "-std=c++11", "-pedantic", *options.split(), suffix=".cpp", cc=cc)
    assert {names: output_with(program, names, "x86_64") for names in FORMS} == FORMS


@pytest.mark.parametrize(
    ("isa", "cc", "ld", "options"),
    [
        ("x86_64", "gcc", "bfd", f"-O2 -std=c++20 {COLLECTED}"),
        ("x86_64", "gcc", "gold", f"-O0 -std=c++11 -DMARK_SLOTS {COLLECTED}"),
        ("x86_64", "gcc", "mold", "-O2 -std=c++23"),
        ("x86_64", "gcc", "bfd", "-O2 -std=c++17 -flto"),
        ("x86_64", "clang", "lld", "-O2 -std=c++23 -flto"),
        ("x86_64", "clang14", "bfd", "-O0 -std=c++11"),
        ("i386", "clang", "lld", f"-O0 -std=c++20 {COLLECTED}"),
        ("aarch64", "gcc", "bfd", "-O2 -std=c++14"),
        ("arm", "gcc", "bfd", "-O2 -std=c++17 -DMARK_SLOTS"),
        ("thumb", "clang", "lld", "-O2 -std=c++17"),
    ],
)
def test_templates_lambdas_and_initialisers(tmp_path, isa, cc, ld, options):
    (second := tmp_path / "second.cpp").write_text('#define SECOND\n#include "flags/templates.cpp"\n')
    flags = "-pedantic", "-Wshadow", "-Wold-style-cast", *options.split()
    program = build(tmp_path / "templates", SOURCES / "templates.cpp", second, *flags, isa=isa, cc=cc, ld=ld)
    assert output_with(program, (), isa) == "0 0 0 0 0 0 0 0 0 1\n"
    assert output_with(program, ["fast"], isa) == "2 3 1 3 5 2 2 1 1 1\n"
    assert markers(program)["fast"].state == "off"


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("layout", ["-UMARK_SLOTS", "-DMARK_SLOTS"])
def test_a_library_is_switched_apart_from_its_program(tmp_path, isa, layout):
    library = build_library(tmp_path / "libflagged.so", "-O2", layout, isa=isa)
    program = build(tmp_path / "forms", SOURCES / "forms.c", library, "-O2", layout, isa=isa)
    markpatch.enable(library, "fast", in_place=True)
    assert output_with(program, (), isa) == "0 0 0 1 120 1 1 1\n"
    assert output_with(program, ["fast"], isa) == FORMS["fast",]


TWINS = """#include <markpatch.h>
#include <stdio.h>
__attribute__((noinline)) int first(void) { return MARK_IF(fast) ? 11 : 22; }
__attribute__((noinline)) int second(void) { return MARK_IF(other) ? 11 : 22; }
__attribute__((noinline)) int third(void) { return MARK_IF(fast) ? 11 : 22; }
int main(void) { return printf("%d %d %d\\n", first(), second(), third()) < 0; }
"""
FOLDED = "-O2", "-ffunction-sections", "-Wl,--icf=all"


@pytest.mark.parametrize(
    ("isa", "cc", "ld"),
    [("x86_64", "gcc", "gold"), ("aarch64", "gcc", "mold"), ("i386", "clang", "lld"), ("thumb", "clang", "lld")],
)
def test_a_linker_does_not_fold_functions_that_differ_only_in_their_flags(tmp_path, isa, cc, ld):
    program = build_text(tmp_path, TWINS, *FOLDED, isa=isa, cc=cc, ld=ld)
    assert output_with(program, ["fast"], isa) == "11 22 11\n"
    assert output_with(program, ["other"], isa) == "22 11 22\n"


def test_a_folded_site_with_two_targets_is_refused(tmp_path):
    """That takes functions which differ only in cold parts that no instruction refers to. Here a record is changed."""
    program = build_text(tmp_path, TWINS, *FOLDED, "-fno-ipa-icf", ld="gold")
    (site,) = markers(program)["fast"].sites
    elf, _ = open_linked(str(program))
    record = next(record for record in _records(elf) if record.code == site.address and record.width)
    field = record.address + 16
    overwrite(program, elf.offset_of(field, 4), (site.call_path + 5 - field).to_bytes(4, "little", signed=True))
    with pytest.raises(markpatch.RefusedError, match="link without --icf"):
        switched_on(program, "fast")


LOOP = """#include <markpatch.h>
long total;
void add(int *value, int *end)
{
    for (; value != end; value++) {
        if (CONDITION)
            total = total / 7;
        total += *value;
    }
}
"""


def loop_of(path, isa):
    """Return the mnemonics of the innermost loop in `add`: from the target of its first backward branch to that."""
    listing = check(binutil("objdump", isa), "-dC", "--no-show-raw-insn", path).partition("<add")[2]
    code = {int(address, 16): text for address, text in re.findall(r"^ +(\w+):\t(.*)", listing, re.MULTILINE)}
    for address, text in code.items():
        if (branch := re.search(r"(\w+) <add", text)) and (start := int(branch[1], 16)) < address:
            return [line.split()[0] for at, line in code.items() if start <= at <= address]
    raise AssertionError(listing)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("suffix", [".c", ".cpp"])
def test_an_off_flag_adds_one_instruction_to_a_loop(tmp_path, isa, suffix):
    bare, flagged = (
        loop_of(build_text(tmp_path, LOOP, "-O2", "-c", f"-DCONDITION={condition}", suffix=suffix, isa=isa), isa)
        for condition in ("0", "MARK_IF(slow)")
    )
    assert len(flagged) - len(bare) == 1 + (isa == "thumb")  # There the site steps over a long branch.


@pytest.mark.parametrize("cc", ["clang", "clang14"])
def test_clang_keeps_the_other_branch_out_of_the_loop(tmp_path, cc):
    built = build_text(tmp_path, LOOP, "-O2", "-c", "-DCONDITION=MARK_IF(slow)", suffix=".cpp", cc=cc)
    loop = loop_of(built, "x86_64")
    assert loop[0] == "test"
    assert [mnemonic for mnemonic in loop if mnemonic.startswith(("j", "imul"))] == ["jne"]


@pytest.mark.parametrize("suffix", [".c", ".cpp"])
@pytest.mark.parametrize("way", ["-DMARK_DISABLE", "-U__linux__"])
def test_without_markers_a_flag_is_a_constant_false(tmp_path, way, suffix):
    text = "#include <markpatch.h>\nchar one[1 + MARK_IF(fast)];\nint main(void) { return sizeof one - 1; }\n"
    program = build_text(tmp_path, text, way, "-pedantic", suffix=suffix, whole_header=True)
    assert (run(program).returncode, markers(program)) == (0, {})


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_any_file_name_and_a_name_that_is_a_macro(tmp_path, cc):
    text = "#include <markpatch.h>\n#define fast 7\nint main(void) { return MARK_IF(fast); }\n"
    program = build_text(tmp_path, text, name="50%d{a|b}", cc=cc)
    (site,) = markers(program)["fast"].sites
    assert (site.file, site.line) == (f"{program}.c", 3)
    assert run(switched_on(program, "fast")).returncode == 1


@pytest.mark.parametrize(
    ("isa", "target", "cc"), [("x86_64", "avx2", "gcc"), ("x86_64", "avx2", "clang"), ("thumb", "arm", "gcc")]
)
def test_a_function_with_a_target_attribute(tmp_path, isa, target, cc):
    text = f'#include <markpatch.h>\n__attribute__((target("{target}"))) int main() {{ return MARK_IF(fast); }}\n'
    program = build_text(tmp_path, text, "-O2", suffix=".cpp", isa=isa, cc=cc)
    assert run(switched_on(program, "fast"), isa=isa).returncode == 1
