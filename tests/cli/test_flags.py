"""What the verbs for files do with flags."""

import json

import pytest
from support.auditing import complaints, findings
from support.flags import SOURCES
from support.schemas import validated
from support.tools import ISAS, binutil, build, build_text, check, cli, markers, overwrite, run, switched_on

import markpatch
from markpatch.elf.opening import open_linked
from markpatch.markers import records

PROGRAM = """#include <markpatch.h>
__attribute__((noinline)) int choose(void) { return MARK_IF(new_parser) ? 1 : 0; }
int main(void) { MARK(new_request, "id=%d", 7); return choose() + 2 * MARK_IF(new_parser); }
"""
ONLY_A_FLAG = "#include <markpatch.h>\nint main(void) { return MARK_IF(new_parser); }\n"
NAMESAKES = PROGRAM.replace("new_request", "new_parser")


@pytest.fixture
def program(tmp_path):
    return build_text(tmp_path, PROGRAM, "-O2", "-g")


def change_at(path, address, data):
    overwrite(path, open_linked(str(path))[0].offset_of(address), data)


def test_list_and_show(program):
    rows = [line.split() for line in cli("list", program).out.splitlines()]
    assert sorted(row[:5] for row in rows if row[0] == "new_parser") == [
        ["new_parser", "flag", "off", "-", function] for function in ("choose", "main")
    ]
    document = validated("list", cli("list", "--json", switched_on(program, "new_parser")).out)
    flag = document["files"][0]["markers"][0]
    assert (flag["layout"], flag["state"], flag["format"]) == ("flag", "on", None)
    assert sorted((site["line"], site["state"]) for site in flag["sites"]) == [(2, "on"), (3, "on")]
    shown = cli("show", program, "new_parser").out
    assert ("flag, off, 2 sites" in shown, shown.count("<- path when on")) == (True, 2)
    assert "flag new_parser (off)" in cli("show", program, "--at", "choose").out


def test_only_an_exact_name_switches_a_flag(program):
    result = cli("enable", program, "new_*", "--in-place")
    assert "'new_*' leaves the flag 'new_parser' alone; only its exact name switches a flag" in result.err
    assert (run(program).returncode, run(program).stderr) == (0, "new_request: id=7\n")
    result = cli("enable", program, "*", "new_parser", "--in-place")
    assert result.err == f"markpatch: {program}: switched on 1 flag with 2 edits; 1 marker already on\n"
    assert "leaves the flag 'new_parser' alone" in cli("disable", program, "*", "--in-place").err
    assert (run(program).returncode, run(program).stderr) == (3, "")


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        (PROGRAM, ["new_p*"], "it matches the flag 'new_parser', but only its exact name switches a flag"),
        (PROGRAM, ["new_parsre"], "(did you mean 'new_parser'"),
        (ONLY_A_FLAG, ["*"], "it matches the flag 'new_parser'"),
        (ONLY_A_FLAG, ["zzz"], "no marker matches 'zzz': it has only flags"),
        (PROGRAM, ["new_parser", "--probe", "choose"], "so --probe does not apply"),
        (PROGRAM, ["new_parser", "--inline"], "so --inline does not apply"),
        (PROGRAM, ["new_parser", "--format", "%d"], "so --format does not apply"),
        (PROGRAM, ["new_parser=%d"], "so a format does not apply"),
        (NAMESAKES, ["new_parser"], "'new_parser' names both a marker and a flag"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_request_that_makes_no_sense_changes_nothing(tmp_path, text, words, message):
    result = cli("enable", build_text(tmp_path, text, "-O2"), *words, "-o", tmp_path / "out")
    assert (result.status, message in result.err, (tmp_path / "out").exists()) == (2, True, False), result.err


def test_load_does_not_go_with_a_flag(program, tmp_path):
    library = build_text(tmp_path, "int unused;", "-shared", name="libplain.so")
    result = cli("enable", program, "new_parser", "--load", library, "-o", tmp_path / "out")
    assert (result.status, "so --load does not apply" in result.err, (tmp_path / "out").exists()) == (2, True, False)


@pytest.mark.parametrize(("text", "pattern"), [(NAMESAKES, "new_parser"), (ONLY_A_FLAG, "*")], ids=["namesake", "all"])
def test_run_refuses_what_enable_does(tmp_path, text, pattern):
    with pytest.raises(markpatch.MarkpatchError, match=r"both a marker and a flag|only its exact name"):
        markpatch.prepare_run([build_text(tmp_path, text, "-O2")], enable=[pattern])


def test_run_switches_a_freestanding_flag(tmp_path):
    assert markpatch.run([build_text(tmp_path, ONLY_A_FLAG, "-DMARK_FREESTANDING")], enable=["new_parser"]) == 1


def test_a_later_format_asks_for_an_upgrade(program):
    (struct,) = markers(program)["new_parser"].flag_structs
    change_at(program, struct + records.flag_field("format", 8).start, b"\2")
    result = cli("list", program)
    assert (result.status, "its flag 'new_parser' has format 2" in result.err) == (2, True)


def rules_for_flag(path):
    return sorted({finding.rule for finding in findings(path) if finding.marker == "new_parser"})


def test_audit_of_states(program):
    assert (complaints(program), cli("audit", program, "--strict", "--require", "new_parser").status) == ([], 0)
    assert rules_for_flag(switched_on(program, "new_parser")) == ["left-enabled"]
    first, second = (site.switch for site in markers(program)["new_parser"].sites)
    change_at(program, first.address, first.on)
    assert rules_for_flag(program) == ["flag-split"]
    assert run(switched_on(program, "new_parser")).returncode == 3
    change_at(program, second.address, b"\xcc")
    assert "site-corrupt" in rules_for_flag(program)
    assert "is damaged" in cli("enable", program, "new_parser", "--dry-run").err


def test_audit_of_a_shared_name(tmp_path):
    assert rules_for_flag(build_text(tmp_path, NAMESAKES, "-O2")) == ["name-conflict"]


def test_a_target_inside_an_instruction_is_found_and_refused(program):
    site = next(site for site in markers(program)["new_parser"].sites if site.function == "choose")
    following = site.address + len(site.switch.off)
    change_at(program, following, b"\xb8".rjust(site.call_path - following, b"\x90"))  # nops, and a long instruction
    assert rules_for_flag(program) == ["bad-target"]
    assert "[bad-target]" in cli("enable", program, "new_parser", "--dry-run").err


def test_a_target_out_of_reach_is_found_and_refused(tmp_path):
    text = """#include <markpatch.h>
    __attribute__((target("thumb"))) int main(void)
    {
        if (MARK_IF(new_parser))
            return 1;
        __asm__ __volatile__(".rept 2000\\nnop\\n.endr");
        return 0;
    }"""
    program = build_text(tmp_path, text, "-O2", isa="arm")
    assert rules_for_flag(program) == ["bad-target"]
    assert cli("enable", program, "new_parser", "--dry-run").status == 2


def test_diff(program, tmp_path):
    (manifest := tmp_path / "manifest.json").write_text(cli("list", "--json", program).out)
    assert markpatch.diff(manifest, switched_on(program, "new_parser")) == []
    swapped = build_text(tmp_path, ONLY_A_FLAG.replace("new_parser", "new_request"), "-O2", "-g", name="swapped")
    changes = json.loads(cli("diff", "--json", manifest, swapped).out)["changes"]
    assert [(change["marker"], change["change"], change["new"]) for change in changes] == [
        ("new_parser", "removed", []),
        ("new_request", "retyped", ["flag"]),
    ]


def test_a_flag_in_cxx_belongs_to_its_function_and_not_to_the_headers_lambda(tmp_path):
    in_main = build_text(tmp_path, ONLY_A_FLAG, "-O2", "-g", suffix=".cpp")
    text = PROGRAM.replace(" + 2 * MARK_IF(new_parser)", "")
    in_choose = build_text(tmp_path, text, "-O2", "-g", suffix=".cpp", name="moved", cc="clang")
    moves = [(change.old, change.new) for change in markpatch.diff(in_main, in_choose) if change.change == "moved"]
    assert moves == [(("main",), ("choose",))]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("layout", ["-UMARK_SLOTS", "-DMARK_SLOTS"])
def test_objects_and_archives(tmp_path, isa, layout):
    objects = [
        build(tmp_path / f"{n}.o", SOURCES / f"{n}.c", "-c", "-O2", layout, isa=isa) for n in ("forms", "library")
    ]
    check(binutil("ar", isa), "rcD", archive := tmp_path / "all.a", *objects)
    assert complaints(archive) == []
    markpatch.enable(archive, "fast", output=(enabled := tmp_path / "on.a"))
    assert run(build(tmp_path / "on", enabled, isa=isa), isa=isa).stdout == "1 1 2 3 122 5 -1 1\n"
    markpatch.disable(enabled, "fast", in_place=True)
    assert enabled.read_bytes() == archive.read_bytes()
    markpatch.enable(objects[1], "fast", in_place=True)
    assert [finding.rule for finding in findings(build(tmp_path / "half", *objects, isa=isa))] == ["flag-split"]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("layout", ["-UMARK_SLOTS", "-DMARK_SLOTS"])
@pytest.mark.parametrize("starts_on", [False, True])
def test_a_wrapped_function_keeps_its_flag(tmp_path, isa, layout, starts_on):
    program = build_text(tmp_path, PROGRAM, "-O2", "-g", layout, isa=isa)
    fix = "int __real_choose(void); int __wrap_choose(void) { return __real_choose() + 10; }"
    fix = build_text(tmp_path, fix, "-c", "-O2", "-fPIC", name="fix.o", isa=isa)
    (markpatch.enable if starts_on else markpatch.disable)(program, "new_parser", in_place=True)
    markpatch.patch(program, [], fixes=[fix], in_place=True)
    for is_on in (starts_on, not starts_on, starts_on):
        (markpatch.enable if is_on else markpatch.disable)(program, "new_parser", in_place=True)
        assert run(program, isa=isa).returncode == 10 + 3 * is_on


@pytest.mark.parametrize("layout", ["-UMARK_SLOTS", "-DMARK_SLOTS"])
def test_patches_leave_the_site_and_its_target_alone(tmp_path, layout):
    program = build_text(tmp_path, PROGRAM, "-O2", "-g", layout)
    site = next(site for site in markers(program)["new_parser"].sites if site.function == "choose")
    for patch in (markpatch.Replace(site.address, "nop"), markpatch.Bytes(site.address, "90 90 90 90 90")):
        with pytest.raises(markpatch.RefusedError, match="site"):
            markpatch.patch(program, [patch], dry_run=True)
    shown = markpatch.show_place(program, "choose", 20)[0].code
    last_while_off = next(line.address for line in shown if line.text == "ret")
    patches = [markpatch.Insert(last_while_off, "add eax, 20"), markpatch.Replace(site.call_path, "mov eax, 40; ret")]
    markpatch.patch(program, patches, in_place=True)
    assert (run(program).returncode, run(switched_on(program, "new_parser")).returncode) == (20, 42)
