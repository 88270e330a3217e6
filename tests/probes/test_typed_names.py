"""-f takes a function's name as people write it, and gives each function one row."""

import pytest
from support.tools import check, cli, need
from support.tracing import rows_of

import markpatch
from markpatch.elf.opening import open_linked
from markpatch.errors import RefusedError
from markpatch.names import traced_name
from markpatch.patching.places import find_place
from markpatch.probes.function_names import FunctionNames
from markpatch.tracing.function_selector import parse_function

APART = "__attribute__((noipa))"


def built(directory, sources, *flags, cc="gcc", name="program"):
    need(cc)
    for file, text in sources.items():
        (directory / file).parent.mkdir(exist_ok=True)
        (directory / file).write_text(text)
    check(cc, *(directory / file for file in sources if not file.endswith(".h")), *flags, "-o", directory / name)
    return directory / name


def counted(path, *words):
    statistics = markpatch.stat(functions=words, command=[path])
    assert statistics.status == 0
    return {name: row.count for name, row in rows_of(statistics).items()}, statistics.notices


def matches(path, pattern):
    return sorted(FunctionNames(open_linked(str(path))[0]).matching(pattern))


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        *(("f.isra.0", "f"), ("f.constprop.1.isra.0", "f"), ("f.lto_priv.0", "f"), ("f.localalias", "f")),
        *(("f.part.0.isra.0", "f.part.0"), ("inner.0", "inner"), ("_Z1fi.constprop.0", "f(int)")),
        *((go, go) for go in ("main.price", "net/http.(*Server).Serve.func1", "runtime.clone", "os.init.0")),
        ("_ZN4shop4till5total17h0123456789abcdefE.llvm.77", "shop::till::total"),
        ("_ZN33_$LT$a..Cat$u20$as$u20$a..Pet$GT$4feed17h0123456789abcdefE", "<a::Cat as a::Pet>::feed"),
        ("_RINvNtCs1234_4shop4till5totallEB4_", "shop::till::total::<i32>"),
        (
            "_Z4halfIlENSt9enable_ifIXsrSt9is_signedIT_E5valueES2_E4typeES2_",
            "std::enable_if<std::is_signed<long>::value, long>::type half<long>(long)",
        ),
    ],
)
def test_the_name_of_a_symbol(symbol, name):
    assert traced_name(symbol) == name


STRING = "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char>>"


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        (
            "char* ns::Box<int>::put<char>(char const*, int) const",
            "ns::Box::put; ns::Box<int>::put; ns::Box::put<char>; ns::Box<int>::put<char>(const char *,int) const",
            "put; ns::Box<long>::put; ns::Box::put<int>; ns::Box::put(int)",
        ),
        (
            f"(anonymous namespace)::join[abi:cxx11](std::vector<{STRING}, std::allocator<{STRING}>> const&)",
            "join; join(const std::vector<std::string> &)",
            "join(); join(std::vector<std::string>)",
        ),
        ("bool A::operator<<int>(int)", "A::operator<; A::operator< <int>; A::operator<(int)", "A::operator<<"),
        ("A::operator==(A const&) const", "A::operator==; A::operator==(const A&); A::operator===%d", "A::operator="),
        ("A::operator()()", "A::operator(); A::operator()(void)", "A"),
        ("operator new(unsigned long)", "operator new", "new"),
        ("void (*pick<int>())(int)", "pick; pick<int>", "void"),
        ("f(int).part.0", "f.part.0; f*", "f; f(int)"),
        ("f(int)::'lambda'(int)::operator()(int) const", "f*lambda*", "f; f(int)"),
        ("<a::Cat<T> as a::Pet>::feed", "a::Cat::feed; a::Pet::feed; <a::Cat<T> as a::Pet>::feed", "a::Dog::feed"),
        ("shop::total::<i32>", "shop::total; shop::total<i32>; shop::total::<i32>", "shop::total<u8>"),
        ("src/a.c:f#2@libx.so", "f; a.c:f; src/a.c:f#2; f@libx", "b.c:f; f#1; f@liby; rc/a.c:f"),
    ],
)
def test_the_ways_to_write_a_name(name, right, wrong):
    words = f"{right}; {wrong}".split("; ")
    assert [word for word in words if parse_function(word).takes_name(name)] == right.split("; ")


def static(number, calls):
    return f"""{APART} static int find(int n) {{ return n * 1000 + {number}; }}
    void use{number}(void) {{ for (volatile int n = 0; n < {calls}; n++) find(n); }}"""


STATICS = {
    "one.c": static(1, 1),
    "a/two.c": static(2, 2),
    "b/two.c": static(3, 3),
    "main.c": f"""{APART} int find(int n) {{ return n * 1000; }}
    void use1(void), use2(void), use3(void);
    int main(void) {{ use1(), use2(), use3(); return find(0) + find(0) + find(0) + find(0); }}""",
}


def test_statics_are_told_apart_by_their_symbols(tmp_path):
    path = built(tmp_path, STATICS, "-O2")
    assert counted(path, "find") == ({"one.c:find": 1, "two.c:find#1": 2, "two.c:find#2": 3, "find": 4}, [])
    assert (matches(path, "two.c:find#2"), matches(path, "one.c:*")) == (["two.c:find#2"], ["one.c:find"])
    assert "only a static function's source file is known" in cli("stat", "-f", "main.c:find", "--", path).err


@pytest.mark.parametrize("flags", ["-O2 -g", "-O2 -g -flto"])
def test_statics_are_told_apart_by_debug_information(flags, tmp_path):
    path = built(tmp_path, STATICS, *flags.split())
    assert counted(path, "b/two.c:find", "one.c:find") == ({f"{tmp_path}/b/two.c:find": 3, "one.c:find": 1}, [])
    assert (len(matches(path, "find")), len(matches(path, "main.c:find"))) == (4, 1)


@pytest.mark.parametrize(
    ("cc", "flags"), [("gcc", "-flto"), ("clang-19", "-flto -fuse-ld=lld"), ("clang-19", "-flto=thin -fuse-ld=lld")]
)
def test_statics_stay_apart_after_lto_without_debug_information(cc, flags, tmp_path):
    sources = {name: text.replace("noipa", "noinline, optnone") for name, text in STATICS.items()}
    assert (
        len(matches(built(tmp_path, sources, "-O0" if cc == "gcc" else "-O2", "-w", *flags.split(), cc=cc), "find"))
        == 4
    )


def test_a_place_is_a_name_or_some_bytes(tmp_path):
    magic = {"magic.c": 'void magic(void) { __asm__(".globl here; here: movabs $0x1122334455667788, %rax"); }'}
    elf, _ = open_linked(str(built(tmp_path, STATICS | magic, "-O0")))

    def address(place):
        return find_place("it", [elf], place).address

    assert address("one.c:find+4") == min(symbol.value for symbol in elf.symbols.named("find")) + 4
    assert address("bytes:48 b8 ?? 77 6655") == address("here")
    for place, why in [
        ("find", "any of 4 places; name one, such as 'one.c:find', 'two.c:find#1', 'two.c:find#2', 0x"),
        ("bytes:55 48 89 e5", "places, such as 0x.*give more bytes"),
        ("bytes:48 b8 ?? 77 77", "nowhere in its code"),
        ("bytes:4", "two hexadecimal digits"),
        ("bytes:??", "other than"),
        ("three.c:find", "defines no symbol"),
    ]:
        with pytest.raises(RefusedError, match=why):
            address(place)


CLASSES = """
volatile int sink;
struct Root { int n; };
struct Left { virtual void left() {} };
struct Right : virtual Root { Right(); virtual ~Right(); virtual void draw() {} };
struct Both : Left, Right { void draw() override; };
Right::Right() { sink = 1; }
Right::~Right() { sink = 2; }
void Both::draw() { sink = 3; }
void put(char) { sink = 4; }
void put(char *) { sink = 5; }
int main() {
    delete new Right;
    Both both;
    Right *volatile right = &both;
    for (int n = 0; n < 3; n++) right->draw();
    put('a'), put(nullptr), put(nullptr);
}"""


def test_one_call_is_counted_once(tmp_path):
    path = built(tmp_path, {"classes.cpp": CLASSES}, "-O0", cc="g++")
    assert counted(path, "Right::Right", "Right::~Right", "Both::draw", "put(char *)")[0] == {
        **dict.fromkeys(["Right::Right()", "Right::Right()#base"], 1),
        **dict.fromkeys(["Right::~Right()", "Right::~Right()#base", "Right::~Right()#deleting"], 1),
        "Both::draw()": 3,
        "put(char*)": 2,
    }
    assert matches(path, "_ZN5RightD0Ev") == matches(path, "Right::~Right#deleting") == ["Right::~Right()#deleting"]


def test_a_thunk_with_a_copy_of_its_method_is_traced(tmp_path):
    counts, _ = counted(built(tmp_path, {"classes.cpp": CLASSES}, "-O2", "-fno-devirtualize", cc="g++"), "Both::draw")
    assert sum(counts.values()) == 3


def test_rust_instances_are_told_apart_by_their_hashes(tmp_path):
    text = "".join(
        f'int f{n}(int) __asm__("_ZN4shop3add17h{str(n) * 16}E"); int f{n}(int n) {{ return n + {n}; }}' for n in (1, 2)
    )
    path = built(tmp_path, {"rust.c": text + "int main(void) { return f1(f2(f2(-5))); }"})
    assert counted(path, "shop::add")[0] == {"shop::add#11111111": 1, "shop::add#22222222": 2}
    assert matches(path, f"_ZN4shop3add17h{'2' * 16}E") == ["shop::add#22222222"]


def test_mini_debug_information_adds_to_the_exported_names(tmp_path):
    need("xz")
    path, names = built(tmp_path, STATICS, "-O2", "-rdynamic"), tmp_path / "names"
    check("objcopy", "--only-keep-debug", path, names)
    check("objcopy", "--strip-all", "--keep-symbol=find", "--keep-file-symbols", names)
    check("xz", names)
    check("objcopy", "--strip-all", f"--add-section=.gnu_debugdata={names}.xz", path)
    rows = rows_of(markpatch.stat(functions=["one.c:find", "use2"], by=["stack"], command=[path]))
    assert sorted((name, stack[:2]) for name, stack in rows) == [
        ("one.c:find", ("find", "use1")),
        ("use2", ("use2", "main")),
    ]
    names.write_bytes((tmp_path / "names.xz").read_bytes()[:-40])
    check("objcopy", f"--update-section=.gnu_debugdata={names}", path)
    status, _, err = cli("stat", "-f", "one.c:find", "--", path)
    assert (status, "(.gnu_debugdata): truncated" in err) == (2, True), err


INLINED = {
    "shared.h": "extern volatile int sum; static inline void shared(int n) { sum += n; }",
    "other.c": '#include "shared.h"\nvoid (*volatile kept)(int) = shared;',
    "main.c": f"""#include "shared.h"
    volatile int sum;
    void partly(int n) {{ sum += 2 * n; }}
    static void always(int n) {{ sum += 3 * n; }}
    {APART} void never(int n) {{ sum += 4 * n; }}
    extern void (*volatile kept)(int);
    int main(void) {{
        kept(1), kept = partly, kept(1);
        shared(1), partly(1), always(1), never(1);
    }}""",
}


@pytest.mark.parametrize(("cc", "flags"), [("gcc", "-O2"), ("gcc", "-O2 -flto"), ("clang-19", "-O2 -w")])
def test_inlined_calls_are_mentioned(cc, flags, tmp_path):
    sources = {name: text.replace("noipa", "noinline") for name, text in INLINED.items()}
    path = built(tmp_path, sources, "-g", *flags.split(), cc=cc)
    counts, notices = counted(path, "shared", "partly", "never")
    assert counts == {"shared": 1, "partly": 1, "never": 1}
    assert sorted(notices) == [
        f"'{name}' is also inlined in places, and those calls are missed" for name in ("partly", "shared")
    ]
    assert counted(path, "part*")[1] == ["inlined calls are missed, such as some of 'partly'"]
    assert "main.c:4) is inlined wherever it is called" in cli("stat", "-f", "always", "--", path).err
