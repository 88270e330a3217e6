"""--show, -a, and VALUEs in --where and --by."""

import json
import os

import pytest
from support.processes import native
from support.tools import build_text, check, cli, exhaustive, need
from support.values import fields_of

import markpatch
from markpatch.dwarf import libdw

SERVER = r"""#include <cerrno>
#include <cstdio>
#include <string>
#include <sys/mman.h>
#include <unistd.h>
enum color { RED, GREEN = -2, BLUE = 7 };
struct peer { int port; char name[8]; unsigned low : 3; int high : 5; };
struct request { const char *path; struct peer *peer; color shade; float weights[2]; std::string body; };
int counter = 5;
thread_local long own = 42;
namespace outer { short deep = -3; }
volatile long sink;

extern "C" __attribute__((noinline)) int serve(const std::string &tag, int id, request *req)
{
    static int calls;
    sink = ++calls + (long)tag.size() + (long)req + own + outer::deep++;
    counter += id;
    sink = close(-1);
    return -id;
}

int main(int count, char **)
{
    peer near{80, "bob", 5, -3};
    request good{"/a\n%s", &near, GREEN, {1.5, 2}, "a body that is too long for the string itself"};
    void *closed = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    request broken{(const char *)closed, (peer *)8, (color)3, {}, ""};
    sink = serve("first", count, &good) + 1;
    sink = serve("second", count + 1, &broken) + 1;
    sink = serve("third", count + 2, nullptr) + 1;
    return errno != EBADF;
}
"""


def server(directory, *flags, isa="x86_64", cc="gcc"):
    return build_text(directory, SERVER, *flags, *native(isa), suffix=".cpp", isa=isa, cc=cc)


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    return server(tmp_path_factory.mktemp("values"), "-g", "-O2")


@pytest.mark.parametrize(
    ("isa", "cc", "flags"),
    [
        ("x86_64", "gcc", "-O2"),
        ("x86_64", "clang", "-O0"),
        exhaustive("x86_64", "gcc", "-O0 -gdwarf-4 -gz"),
        exhaustive("x86_64", "clang", "-O2"),
        exhaustive("i386", "gcc", "-O2"),
    ],
)
def test_every_kind_of_value(isa, cc, flags, tmp_path):
    path = server(tmp_path, "-g", *flags.split(), isa=isa, cc=cc)
    by_request = {
        "req->path": b"/a\n%s",
        "*req->peer": {"port": 80, "name": b"bob", "low": 5, "high": -3},
        "req->shade": "GREEN",
        "req->weights": [1.5, 2.0],
        "req->body": b"a body that is too long for the string itself",
        "(unsigned char)req->peer->high": 253,
    }
    others = {"tag": b"first", "counter": 5, "own": 42, "outer::deep": -3, "calls": 0}
    found = [fields for _, fields in fields_of(path, "serve", show=[*by_request, *others, "errno"])]
    assert found[0] == by_request | others
    assert found[1] == found[0] | {"counter": 6, "outer::deep": -2, "calls": 1, "errno": 9}
    no_peer = dict.fromkeys(by_request["*req->peer"])
    assert [found[2][name] for name in by_request] == [None, no_peer, 3, [0.0, 0.0], b"", None]
    assert [found[4][name] for name in by_request] == [None, no_peer, None, [None, None], None, None]


def test_text_and_json_have_the_parameters_in_order(optimized):
    lines = cli("trace", "-f", "serve", "-a", "--show", "req->path", "--", optimized).out.splitlines()
    assert ' serve:entry: tag="first" id=1 req=0x' in lines[0] and lines[0].endswith(r' req->path="/a\n%s"')
    assert " serve:return: ret=-1 tag=" in lines[1] and lines[5].endswith(" req->path=?")
    lines = cli("trace", "-f", "serve", "--show", "req->peer->port", "--json", "--", optimized).out.splitlines()
    assert [json.loads(line)["fields"]["req->peer->port"] for line in lines] == [80, 80, None, None, None, None]


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("req->peer->port == 80", [1]),
        ("req->shade == GREEN or id == 3", [1, 3]),
        ("tag ~ '*d' and ret < -2", [3]),
        ("req->peer->port != 80", []),
        ("arg1 == 2", [2]),
    ],
)
def test_a_filter_takes_values(where, ids, optimized):
    found = fields_of(optimized, "serve", show=["id"], where=where)
    assert [fields["id"] for name, fields in found if name == "serve:return"] == ids


def test_a_recording_keeps_the_values_and_their_names(tmp_path):
    path, recording = server(tmp_path, "-g", "-O2"), tmp_path / "run.rec"
    assert cli("record", "-f", "serve", "--show", "req->shade", "-o", recording, "--", path).status == 0
    path.unlink()
    with markpatch.trace(input=recording) as trace:
        assert [event.fields["req->shade"] for event in trace] == ["GREEN", "GREEN", 3, 3, None, None]
    assert "GREEN" in cli("stat", "-i", recording, "--by", "req->shade").out
    assert '"req->shade": "GREEN"'.replace(" ", "") in cli("trace", "-i", recording, "--perfetto").out.replace(" ", "")
    assert cli("stat", "-i", recording, "--by", "req->path").status == 2


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("req->pth", "request has no member 'pth'; its members are path, peer, shade, weights, body"),
        ("rq", "there is no variable 'rq'; its parameters are tag, id, req"),
        ("req->weights[2]", "the array has no element 2"),
        ("*id", "not known to be an array or a pointer"),
        ("req->", "expected"),
        ("(int *)id", "a cast must be to an integer type"),
    ],
)
def test_a_value_that_makes_no_sense_is_an_error(value, message, optimized):
    result = cli("trace", "-f", "serve", "--show", value, "--", optimized)
    assert (result.status, result.out) == (2, "") and message in result.err


def test_split_debug_information_is_read_from_its_files(tmp_path):
    (tmp_path / "program.cpp").write_text(SERVER)
    check("g++", "-g", "-gsplit-dwarf", "-O2", "program.cpp", "-o", "program", cwd=tmp_path)
    assert fields_of(tmp_path / "program", "serve", show=["req->peer->port"])[0][1] == {"req->peer->port": 80}
    next(tmp_path.glob("*.dwo")).unlink()
    assert ".dwo file" in cli("trace", "-f", "serve", "--show", "id", "--", tmp_path / "program").err


def test_without_libdw_a_trace_goes_on_and_says_what_it_lacks(optimized, tmp_path, monkeypatch):
    monkeypatch.setattr(libdw, "_NAME", "libdw.so.absent")
    libdw.libdw.cache_clear()
    traced = cli("trace", "-f", "serve", "--", optimized)
    assert (traced.status, len(traced.out.splitlines())) == (0, 6) and "install elfutils' library" in traced.err
    refused = cli("trace", "-f", "serve", "--show", "id", "--", optimized)
    assert refused.status == 2 and "install elfutils' library" in refused.err


@pytest.mark.exhaustive
def test_debians_python_by_its_debug_file():
    need("/usr/bin/python3.11", os.environ.get("MARKPATCH_DEBUG_PATH") or "/usr/bin/python3.11d")
    value, command = "key->ob_type->tp_name", ["/usr/bin/python3.11", "-I", "-S", "-c", "pass"]
    with markpatch.trace(functions=["PyDict_SetItem"], show=[value], command=command) as trace:
        names = [event.fields[value] for event in trace]
    assert names.count(b"str") > 100 and None not in names


@pytest.mark.parametrize("isa", ["x86_64", "i386"])
def test_a_librarys_exported_variable_is_the_one_that_its_code_uses(isa, tmp_path):
    text = "int limit = 100;\nint allowed(int count) { return count <= limit; }"
    library = build_text(tmp_path, text, "-g", "-O2", "-shared", "-fPIC", name="liblimit.so", isa=isa)
    text = "extern int limit;\nint allowed(int);\nint main(void) { limit = 10; return allowed(50); }"
    program = build_text(tmp_path, text, "-no-pie", "-fno-pie", str(library), *native(isa), isa=isa)
    assert "_COPY" in check("readelf", "-r", program)
    assert dict(fields_of(program, "allowed", show=["limit"]))["allowed:entry"]["limit"] == 10
