"""list -f"""

import re
import shutil

import pytest
from support.processes import Target
from support.schemas import validated
from support.tools import ISAS, build_text, check, cli, overwrite
from support.tracing import program

import markpatch
from markpatch.dwarf import libdw
from markpatch.elf.opening import open_linked

# Each line is a declaration just as it is to be listed.
C_DECLARATIONS = [
    "void f_none(void)",
    "unsigned long f_integers(short a, unsigned char b, long long c, _Bool d)",
    "const char *f_text(const char *const *names, volatile int *restrict flag, ...)",
    "struct pair f_records(struct pair by_value, union either *u, enum colour c, pair_t *named)",
    "void (*f_signal(int number, void (*handler)(int)))(int)",
    "int (*f_arrays(const int (*rows)[3][4], char *(*texts)[]))[2]",
    "double f_callback(int (*compare)(const void *, const void *), void *(*const *table)(void))",
]
C_TYPES = "typedef struct pair { int a; } pair_t; union either { int a; }; enum colour { RED }; int main() {}"
C_TEXT = "\n".join([C_TYPES, *(f'{each} {{ for (;;) __asm__ volatile("nop; nop"); }}' for each in C_DECLARATIONS), ""])
CXX_TEXT = """#define KEPT __attribute__((noinline, used))
namespace shop {
struct Item { int price; union Tag { enum class Kind { plain }; }; };
template <typename T> struct Box { T held; };
struct Cart {
    int count;
    KEPT Cart(int first) : count(first) {}
    KEPT int total(const Item &item, Item::Tag::Kind kind) const { return count + item.price + (int)kind; }
    KEPT static void move(Box<int> &&box, int Item::*field) { box.held = field != nullptr; }
    KEPT operator bool() const { return count; }
};
}
template <typename T> KEPT T twice(T value) { return value + value; }
int main(int count, char **) { shop::Cart cart(count); return twice(count) + cart; }
"""
HARD = r"""__asm__(".text; .globl f_tiny, f_odd; .type f_tiny, @function; .type f_odd, @function;"
    "f_odd: nop; .byte 0x06; ret; .size f_odd, . - f_odd;"
    ".fill 300, 1, 0x06; f_tiny: ret; .size f_tiny, 1;"
    ".type wall, @function; wall: .fill 300, 1, 0x06; .size wall, 300");
__attribute__((noipa)) int f_plain(int n) { return n * 1001 + 5; }
static int (*choose(void))(int) { return f_plain; }
int f_chosen(int) __attribute__((ifunc("choose")));
int main(void) { ANSWER(f_plain(n)); return 0; }"""


def listed(*arguments):
    status, out, err = cli("list", "--json", *arguments)
    assert status == 0, err
    return {function["name"]: function for function in validated("functions", out)["functions"]}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return build_text(tmp_path_factory.mktemp("plain"), C_TEXT, "-g", "-Wno-unused-parameter")


@pytest.mark.parametrize(
    ("isa", "cc", "flag"), [*((isa, "gcc", "-O2") for isa in ISAS), ("x86_64", "clang", "-O0"), ("x86_64", "gcc", "-c")]
)
def test_a_signature_is_the_declaration_in_the_source(isa, cc, flag, tmp_path):
    path = build_text(tmp_path, C_TEXT, "-g", "-fno-ipa-icf" if cc == "gcc" else "-g", flag, "-w", isa=isa, cc=cc)
    functions = sorted(listed("-f", "f_*", path).values(), key=lambda function: function["line"])
    assert [(each["signature"], each["line"]) for each in functions] == list(
        zip(C_DECLARATIONS, range(2, 9), strict=True)
    )
    assert {(each["file"].rpartition("/")[2], each["module"]) for each in functions} == {("program.c", str(path))}
    symbols = {line.split()[-1]: line.split()[0] for line in check("nm", path).splitlines()}
    assert all(each["address"] == int(symbols[each["symbol"]], 16) & ~(isa == "thumb") for each in functions)
    assert all("object file" in each["refusal"] for each in functions if flag == "-c")


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_cxx_signatures_have_scopes_and_no_this(cc, tmp_path):
    path = build_text(tmp_path, CXX_TEXT, "-g", "-O1", suffix=".cpp", cc=cc)
    assert {each.signature for each in markpatch.list_functions("shop::*", "twice", paths=path).functions} == {
        "shop::Cart::Cart(int first)",
        "int shop::Cart::total(const shop::Item &item, shop::Item::Tag::Kind kind) const",
        "void shop::Cart::move(shop::Box<int> &&box, int shop::Item::*field)",
        "shop::Cart::operator bool() const",
        "int twice<int>(int value)",
    }


@pytest.mark.parametrize("flag", ["-gsplit-dwarf", "-flto", "-gdwarf-4"])
def test_the_line_is_found_in_other_layouts_of_debug_information(flag, tmp_path):
    """libdw's own way to find the file aborts on split DWARF, if the unit's lines have been read first."""
    (tmp_path / "cart.cpp").write_text(CXX_TEXT)
    check("g++", "-g", "-O2", flag, "cart.cpp", "-o", "cart", cwd=tmp_path)
    main = listed("-f", "twice", "main", tmp_path / "cart")["main"]
    assert (main["signature"], main["file"], main["line"]) == ("int main(int count, char **)", "cart.cpp", 14)


def test_the_refusals_are_those_of_a_trace(tmp_path):
    path = program(tmp_path, HARD, "-g")
    with Target(path, user=None) as target:
        err = cli("trace", "-f", "f_*", "--duration", "1ms", "--pid", target.pid).err
        expected = {"f_plain": None} | dict(re.findall(r"cannot trace the function '(\w+)': (.*)", err))
        assert (len(expected), "too small" in expected["f_tiny"]) == (4, True)
        for where in [path], ["--pid", target.pid]:
            assert {name: each["refusal"] for name, each in listed("-f", "f_*", *where).items()} == expected
        assert listed("-f", "getchar", "--pid", target.pid)["getchar"]["module"].endswith("/libc.so.6")
        with markpatch.trace(functions=["f_plain"], pid=target.pid):  # Our own patch is not in the way.
            assert listed("-f", "f_plain", "--pid", target.pid)["f_plain"]["refusal"] is None
    assert f"cannot be traced: {expected['f_tiny']}\n" in cli("list", "-f", "f_tiny", path).out


def test_the_last_words_of_f_are_files(plain, tmp_path):
    copy = shutil.copy(plain, tmp_path / "copy")
    out = cli("list", "-f", "f_none", "main", plain, copy).out
    assert re.findall(r"^\S+", out, re.MULTILINE) == [
        *(f"{plain}:", "NAME", "f_none", "main"),
        *(f"{copy}:", "NAME", "f_none", "main"),
    ]
    assert re.search(r"^f_none +0x\w+ +\S*program.c:2 +void f_none\(void\)$", out, re.MULTILINE)
    assert listed(plain, "-f", "f_none", "main").keys() == {"f_none", "main"}
    assert listed("--libs", "-f", "puts", plain)["puts"]["module"].endswith("/libc.so.6")


def test_mistakes_are_explained(plain, tmp_path):
    for words, message in [
        (["f_nome", plain], "did you mean 'f_none'"),
        (["main", tmp_path / "missing"], "missing: "),
        (["main"], "give either files or --pid"),
        (["main@libz", plain], "no file that matches 'libz'"),
    ]:
        status, out, err = cli("list", "-f", *words)
        assert (status, out, message in err) == (2, "", True), err


@pytest.mark.parametrize("lack", ["no debug information", "damaged", "libdw"])
def test_what_cannot_be_known_is_null_and_said(lack, plain, tmp_path, monkeypatch):
    path = shutil.copy(plain, tmp_path / "copy")
    if lack == "damaged":
        overwrite(path, open_linked(str(path))[0].section_named(".debug_info").offset, b"\xf0" * 64)
    elif lack == "libdw":
        monkeypatch.setattr(libdw, "_NAME", "libdw.so.missing")
        libdw.libdw.cache_clear()
    else:
        check("strip", "--strip-debug", path)
    listing = markpatch.list_functions("main", paths=[path])
    assert [(each.name, each.signature, each.file, each.line, each.refusal) for each in listing.functions] == [
        ("main", None, None, None, None)
    ]
    assert [lack in notice and "signatures and lines are unknown" in notice for notice in listing.notices] == [True]
