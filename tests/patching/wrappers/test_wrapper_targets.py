"""What the F of `__wrap_F` may be, and what is refused."""

import pytest
from support.fixes import fix_object, fixed, output_of
from support.tools import build_text, cli

import markpatch

PROGRAM = r"""
#include <stdio.h>
int counter = 1, other(void);
static __attribute__((noipa)) int helper(void) { return 1; }
__attribute__((noipa)) int parse_line(int x) { return x + counter; }
int read_line(int) __attribute__((alias("parse_line")));
static int quick(void) { return 7; }
static int (*choose(void))(void) { return quick; }
int chosen(void) __attribute__((ifunc("choose")));
int main(void) { return printf("%d %d %d %d\n", helper(), other(), read_line(1), chosen()) < 0; }
"""
OTHER = "static __attribute__((noipa)) int helper(void) { return 2; }\nint other(void) { return helper(); }"


@pytest.fixture
def program(tmp_path):
    (tmp_path / "other.c").write_text(OTHER)
    return build_text(tmp_path, PROGRAM, tmp_path / "other.c", "-O2")


def returning_nine(*names):
    return "".join(f"int __wrap_{name}(void) {{ return 9; }}" for name in names)


@pytest.mark.parametrize(
    ("fix", "defines", "message"),
    [
        (returning_nine("parse_lime"), {}, "__wrap_parse_lime wraps nothing.*did you mean 'parse_line'"),
        (
            returning_nine("helper"),
            {},
            "2 functions or versions.*--define helper=PLACE: program.c:helper, other.c:helper",
        ),
        (returning_nine("counter"), {}, "cannot wrap 'counter': it is not a function"),
        (returning_nine("chosen"), {}, "'chosen' is an indirect function"),
        (returning_nine("f"), {"f": "chosen"}, "is an indirect function"),
        (returning_nine("f"), {"f": "parse_line+6"}, "is not a function's start; it is in"),
        (returning_nine("f"), {"f": "printf"}, "'printf' is an import; name the wrapper __wrap_printf"),
        (returning_nine("parse_line", "read_line"), {}, "the same function as"),
        (returning_nine("absent", "counter"), {}, r"(?s)__wrap_absent wraps nothing.*cannot wrap 'counter'"),
        ("int unused(void) { return 9; }", {}, "no function named __wrap_F"),
    ],
)
def test_a_wrapper_that_would_not_take_effect_is_refused(program, fix, defines, message, tmp_path):
    with pytest.raises(markpatch.RefusedError, match=message):
        fixed(program, fix_object(tmp_path, fix), defines=defines)


def test_one_of_two_statics_is_chosen(program, tmp_path):
    fix = fix_object(tmp_path, returning_nine("helper"))
    assert output_of(fixed(program, fix, defines={"helper": "other.c:helper"})) == "1 9 2 7\n"
    (patch,) = markpatch.list_markers(tmp_path / "program.fixed")[0].patches
    assert (patch.name, list(patch.places)) == ("fix", ["helper"])


def test_an_alias_is_wrapped_too_and_named(program, tmp_path):
    fix = fix_object(
        tmp_path, "int __real_other(void); int __wrap_parse_line(int x) { return x + 4 * __real_other(); }"
    )
    result = cli("patch", program, "--with", fix, "--in-place")
    assert "'parse_line' is also named read_line" in result.err
    assert output_of(program) == "1 2 9 7\n"


def test_a_cxx_function_is_named_by_its_symbol_or_by_define(tmp_path):
    source = "namespace shop { [[gnu::noipa]] int price(int x) { return x; } } int main() { return shop::price(3); }"
    program = build_text(tmp_path, source, "-O2", suffix=".cpp")
    fix = fix_object(tmp_path, "int __wrap_price(int x) { return x - 3; }")
    with pytest.raises(markpatch.RefusedError, match="--define price=_ZN4shop5priceEi"):
        fixed(program, fix)
    assert output_of(fixed(program, fix, defines={"price": "shop::price"})) == ""
    assert output_of(fixed(program, fix_object(tmp_path, "int __wrap__ZN4shop5priceEi(int x) { return x - 3; }"))) == ""


def test_the_names_that_headers_give_an_import_are_pointed_out(tmp_path):
    text = "#include <fcntl.h>\nint main(int n, char **v) { return open(v[0], 0) + open(v[0], n); }"
    fix = fix_object(tmp_path, "int __wrap_open(void) { return -1; }")
    flags = "-O2", "-D_FORTIFY_SOURCE=2"
    (notice,) = markpatch.patch(build_text(tmp_path, text, *flags), fixes=[fix], dry_run=True).notices
    assert "also imports __open_2," in notice
    with pytest.raises(markpatch.RefusedError, match="turned its calls into open64, __open64_2"):
        fixed(build_text(tmp_path, text, *flags, "-D_FILE_OFFSET_BITS=64"), fix)


def test_the_output_never_overwrites_a_fix(tmp_path):
    program = build_text(tmp_path, "int main(void) { return 0; }")
    fix = fix_object(tmp_path, "int __wrap_main(void) { return 1; }")
    before = fix.read_bytes()
    with pytest.raises(markpatch.MarkpatchError, match="is a FIX"):
        markpatch.patch(program, fixes=[fix], output=fix)
    assert fix.read_bytes() == before
