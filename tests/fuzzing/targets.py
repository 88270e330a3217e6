"""What is fuzzed. Each maker takes a scratch directory and gives a target for `run_cases`."""

import contextlib
import gzip
import io
import itertools
import json
import lzma
import re
import struct
import zlib

import zstandard
from support.fixes import fix_object
from support.generated_values import generate_main, generate_unit
from support.linking import link
from support.loaders import loader_program
from support.tools import FIXTURES, ISAS, build, build_text, check, cli, fixture_build
from support.tracing import WRITERS, GivenEventTypes

import markpatch
from fuzzing.events import filtered_events
from fuzzing.mutation import jumble, mutate
from markpatch.arch import ARCHITECTURES
from markpatch.arch.operands import parse_operands
from markpatch.arch.x86 import X86_64
from markpatch.c_literals import literal_value
from markpatch.elf.opening import open_all, open_linked
from markpatch.probes.formats import fit_format
from markpatch.probes.keys import ProbeKey, ValueRequest
from markpatch.probes.markers import UnrecordableError
from markpatch.probes.probe import ProbeKind, UnpatchableError
from markpatch.probes.values.syntax import parse_value, spelling_of
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.tracing.events.event import Event
from markpatch.tracing.events.event_types import HEADER, EventType
from markpatch.tracing.filter.parser import parse_where
from markpatch.tracing.filter.selection import Selection
from markpatch.tracing.recording import file_format as recording

BUILDS = [
    "x86_64-gcc-bfd-O2-pie-nop-usdt",
    "x86_64-gcc-bfd-O2-pie-classic-relr-cet",
    "i386-gcc-bfd-O2-nopie-slot",
    "aarch64-gcc-bfd-O2-pie-classic-g",
    "thumb-gcc-bfd-O2-pie-slot-usdt",
    "arm-clang-lld-O2-pie-nop-relr",
]
PARSED = (
    "markpatch1",
    ".note",
    ".rel",
    ".dyn",
    ".symtab",
    ".strtab",
    ".data",
    ".eh_frame",
    ".text",
    ".markpatch",
    ".debug_line",
    ".ARM.ex",
)


def _seed(path):
    data = path.read_bytes()
    if data.startswith(b"!<arch>"):
        return data, [(0, 300)]
    (elf,) = open_all(str(path))
    headers = [
        (0, 64),
        (elf.header.phoff, elf.header.phnum * elf.header.phentsize),
        (elf.header.shoff, len(data) - elf.header.shoff),
    ]
    return data, headers + [
        (section.offset, section.size) for section in elf.sections if section.name.startswith(PARSED)
    ]


def binaries(directory):
    """The site table, notes, relocations, symbols, unwind tables, added segments and code, through every verb."""
    seeds = [_seed(fixture_build(name, directory)[0]) for name in BUILDS]
    seeds.append(_seed(loader_program(directory, "pie", "-O2", isa="thumb")[0]))
    seeds.append(_seed(probed := build(directory / "forms", FIXTURES / "usdt/forms.c", "-O1")))
    markpatch.enable(probed, "app:[rg]*", in_place=True)
    seeds += [
        _seed(probed),
        _seed(build(directory / "store.o", FIXTURES / "store.c", "-c", "-DMARK_SLOTS", "-DMARK_USDT")),
    ]
    check("ar", "rcs", "lib.a", "store.o", cwd=directory)
    seeds.append(_seed(directory / "lib.a"))
    path, output = directory / "input", directory / "output"

    def target(chance):
        path.unlink(missing_ok=True)
        path.write_bytes(mutate(chance, *chance.choice(seeds)))
        yield lambda: markpatch.manifest(markpatch.list_markers(path))
        yield chance.choice(
            [
                lambda: markpatch.show(path, "*"),
                lambda: markpatch.sarif(markpatch.audit(path)),
                lambda: markpatch.enable(path, "*", output=output),
                lambda: markpatch.enable(path, "*", probe="log_probe", load="libm.so.6", output=output),
                lambda: markpatch.disable(path, "*", dry_run=True),
                lambda: markpatch.fence(path, output=output),
            ]
        )

    return target


def objects(directory):
    """Object files that are changed, and so written again."""
    flags = "-c", "-O2", "-DCLASSIC=1", "-DCLASSIC_UNORDERED", "-ffunction-sections"
    ways = [("x86_64", "gcc"), ("i386", "clang"), ("aarch64", "gcc"), ("thumb", "gcc"), ("arm", "clang")]
    paths = [build(directory / f"{isa}.o", FIXTURES / "store.c", *flags, isa=isa, cc=cc) for isa, cc in ways]
    check("ar", "rcs", "objects.a", paths[2], cwd=directory)
    seeds = [*map(_seed, paths), _seed(directory / "objects.a")]
    seeds += [(compress(paths[0].read_bytes()), []) for compress in (gzip.compress, lzma.compress, zstandard.compress)]
    path, output = directory / "input", directory / "output"

    def target(chance):
        path.unlink(missing_ok=True)
        path.write_bytes(mutate(chance, *chance.choice(seeds)))
        yield chance.choice(
            [
                lambda: markpatch.show(path, "*"),
                lambda: markpatch.sarif(markpatch.audit(path)),
                lambda: markpatch.enable(path, "*", probe="store_probe", output=output),
                lambda: markpatch.fence(path, output=output),
                lambda: markpatch.fence(path, before="store_fetch", output=output),
            ]
        )

    return target


def fixes(directory):
    """The object files of fixes, as they are linked into a program."""
    sources, cases = FIXTURES / "linking", []
    ways = [("x86_64", "gcc"), ("i386", "clang"), ("aarch64", "gcc"), ("thumb", "gcc")]
    for isa, cc in ways:
        for program, fix in (("target.c", "plain_fix.c"), ("throwing_target.cpp", "throwing_fix.cpp")):
            built = build(directory / f"{isa}-{program}.out", sources / program, "-O1", isa=isa)
            compiled = build(directory / "fix.o", sources / fix, "-c", "-O2", "-fPIC", isa=isa, cc=cc)
            cases.append((built, _seed(compiled)))
    path, output = directory / "input.o", directory / "output"

    def target(chance):
        program, seed = chance.choice(cases)
        path.unlink(missing_ok=True)
        path.write_bytes(mutate(chance, *seed))
        yield lambda: link(program, path, output=output)

    return target


def named_patches(directory):
    """The records of patches and the undo records, and fixes as they are merged into an object file."""
    text = "int puts(const char *), __real_discount(void);"
    text += 'int __wrap_discount(void) { return puts("") + __real_discount(); }'
    text += "int __wrap_printf(const char *text, ...) { return puts(text); }"
    seeds, merges = [], []
    for isa, flags in ("x86_64", ()), ("x86_64", ("-c",)), ("thumb", ("-c",)):
        shop = build(directory / f"{isa}{len(flags)}", FIXTURES / "shop.c", "-O2", *flags, isa=isa)
        fix = fix_object(directory, text, "-g0", isa=isa)
        markpatch.patch(shop, [markpatch.Bytes("greeting", "41")], name="a", output=(patched := directory / "patched"))
        markpatch.patch(patched, fixes=[fix], name="b", in_place=True)
        seeds.append(_seed(patched))
        merges += [(shop, _seed(fix))] * len(flags)
    path, output = directory / "input", directory / "output"

    def target(chance):
        shop, fix = chance.choice(merges)
        path.unlink(missing_ok=True)
        if chance.random() < 0.4:
            path.write_bytes(mutate(chance, *fix))
            yield lambda: markpatch.patch_document(markpatch.patch(shop, fixes=[path], output=output))
            return
        path.write_bytes(mutate(chance, *chance.choice(seeds)))
        yield lambda: markpatch.list_markers(path, origins=False)
        yield lambda: markpatch.patch_document(markpatch.revert(chance.choice("ab"), path, output=output))

    return target


def assembly(directory):
    """A user's, for a linked file and for an object."""
    pieces = re.findall(r"\S+| ", "; ; , , [ ] { } + - * # = : ! ( ) 0x 1 8 4096 1b 1f 1: a: a .byte @plt @gotoff ²")
    pieces += ["mov ", "b ", "bl ", "call ", "jne ", "ldr ", "adr ", "adrp ", "movw ", "cbz ", "it eq", "moveq ", " "]
    pieces += ["eax", "rip", "r0", "pc", "x0", "offset ", ":lo12:", ":lower16:", "price", "puts", "visits", "9" * 20]
    paths = [
        build(directory / f"{isa}{flag}", FIXTURES / "shop.c", flag, isa=isa) for isa in ISAS for flag in ("-c", "-pie")
    ]
    starts = [
        "mov eax, [visits + ",
        "jmp price+",
        "ldr r0, =visits+",
        "bl puts+",
        "b ",
        "adr x0, ",
        "lea rax, [rip + ",
        "",
    ]

    def target(chance):
        text = chance.choice(starts) + "".join(chance.choices(pieces, k=chance.randint(1, 4)))
        text = chance.choice([text] * 4 + ["a: nop; nop"])
        wanted = chance.choice([markpatch.Replace, markpatch.Insert])("price", text)
        yield lambda: markpatch.patch(chance.choice(paths), [wanted], dry_run=True)

    return target


def operands(_directory):
    pieces = re.findall(r"\S+|,? ", "-8@ 4@ 8f@ @ % $ # ( ) [ ] , + - : . 0x 9 lsl sxtw lo12 sym GOTOFF ²")
    pieces += [", ", "9" * 20]
    pieces += ["%rax", "%rip", "%eax", "x0", "w1", "sp", "r5", "v0"]
    return lambda chance: [lambda: parse_operands(jumble(chance, pieces), chance.choice(ARCHITECTURES))]


def formats(_directory):
    pieces = re.findall(r"\S+| ", r'% %% %d %s %n * . - # 0 9 2147483648 l h hh z L $ 1$ f a p m " \ \x \u \U R" ( ) ²')
    pieces += ["\0", "\\0"]
    probe = parse_operands("8@%rax -4@%ebx", X86_64)

    def fit(text):
        with contextlib.suppress(UnpatchableError):
            fit_format(text, probe, 8, [len(text) % 3])

    def render(text):
        with contextlib.suppress(UnrecordableError):
            event_type = EventType.of_marker("m", text)
            values = event_type.values.unpack(b"\x7f" * event_type.values.size)
            return Event(
                0, 0, 0, "m", text, tuple(b"x" if n in event_type.strings else v for n, v in enumerate(values))
            ).text

    def target(chance):
        text = jumble(chance, pieces)
        return [lambda: literal_value(text.encode()), lambda: fit(text), lambda: render(text)]

    return target


def _scramble(chance, value, rate):
    if chance.random() < rate:
        return chance.choice([None, 0, -1, 1.5, True, "", "x", "\ud800", [], {}, [[]], [None]])
    if isinstance(value, dict):
        return {key: _scramble(chance, item, rate) for key, item in value.items() if chance.random() > 0.003}
    if isinstance(value, list) and len(value) < 200:
        return [_scramble(chance, item, rate) for item in value]
    return value


def manifests(directory):
    (server,) = fixture_build(BUILDS[0], directory)
    whole, path = json.dumps(markpatch.manifest(markpatch.list_markers(server))), directory / "manifest.json"

    def target(chance):
        text = json.dumps(_scramble(chance, json.loads(whole), 0.01)).encode()
        path.write_bytes(mutate(chance, text) if chance.random() < 0.2 else text)
        yield lambda: markpatch.diff_document(markpatch.diff(path, server))

    return target


def trace_buffers(_directory):
    """From the bytes of a ring to each kind of output."""
    given_types = {
        1: EventType.of_marker("a_begin", "%d %*.*f %p"),
        2: EventType.of_marker("a_end", "%.*s %c %ls"),
        3: EventType.of_marker("b", "%1$a"),
    }
    ring = b""
    for entry in [1, 1, 2, 3, 2, 1] * 4:
        values = {
            1: struct.pack("<qqqdq", 1, 8, 2, 1.5, 64),
            2: struct.pack("<qQqQ", 3, 8, 65, 8) + b"some text" * 2,
            3: bytes(8),
        }[entry]
        values = values[: len(values) & ~7]
        ring += HEADER.pack(HEADER.size + len(values), entry, len(ring)) + values
    event_types = GivenEventTypes(given_types)
    assert len(event_types.batch(ring)) == 24

    def target(chance):
        data, output = mutate(chance, ring), chance.choice([*WRITERS.values()])(io.StringIO())
        yield lambda: (output.write(event_types.batch(data)), output.close(0))

    return target


def recordings(directory):
    """Damage to a file seldom passes a checksum, so most cases damage a block and then give it a new one."""
    program = build(directory / "calls", FIXTURES / "tracing/calls.cpp", "-O2", "-pthread", "-DROUNDS=2")
    path, words = directory / "input", ["probed_c*=%d", "probed_thrower=%s"]
    markpatch.record(functions=words, where="duration > 0 or arg0 == 1", stack=True, command=[program], output=path)
    whole = path.read_bytes()
    blocks = list(map(recording.unpacked, recording.read_blocks(io.BytesIO(whole[recording.HEADER.size :]))))

    def damaged(chance, block):
        if block.kind != recording.BlockKind.NOTES:
            block = recording.packed(block) if chance.random() < 0.3 else block
            return block._replace(contents=mutate(chance, block.contents))
        notes = json.dumps(_scramble(chance, recording.notes_in(block), 0.003)).encode()
        return block._replace(contents=zlib.compress(notes, 1))

    def target(chance):
        with open(path, "wb") as file:
            if chance.random() < 0.2:
                file.write(mutate(chance, whole)[: chance.randrange(2 * len(whole))])
            else:
                recording.write_header(file)
                for block in blocks:
                    recording.write_block(file, damaged(chance, block) if chance.random() < 0.3 else block)
        verb = chance.choice(["trace", "trace --json", "trace --perfetto", "stat --hist --by stack --by arg0"])
        yield lambda: cli(*verb.split(), "-i", path, "-o", directory / "output")

    return target


def conditions(_directory):
    pieces = re.findall(
        r"\S+| ", r"""( ) ( ) == != < >= ~ = ' " \ * [ . - 0x 1 1e9 ms é arg0 arg99 ret name stack tid"""
    )
    pieces += [" and ", " or ", " not ", "arg0 == 1", "duration > 2us", "name ~ a*", "9" * 50]
    batch = GivenEventTypes({}).batch_of([Event(1, 2, 3, name, "%s", (b"x",)) for name in ("a_begin", "a_end")])

    def run(text):
        condition = parse_where(text)
        return Selection(condition, lambda: ["a_begin", "a_end"]).keep(batch), list(
            condition.steps({test.field.name: 1 for test in condition.tests()})
        )

    return lambda chance: [
        lambda: run(
            chance.choice(["", "arg0 == ", "name ~ ", "not ret < "])
            + jumble(chance, pieces)[: chance.choice([1, 3, 99])]
        )
    ]


def values(_directory):
    pieces = re.findall(r"\S+| ", "-> -> . [ ] [0] [-1] * ( ) (int) (char*) long unsigned :: a b $ é ² 0x 1 arg0 ret")
    pieces += ["9" * 30, "\0", "(unsigned long long)"]

    def parse(text):
        assert parse_value(spelling_of(text)) == parse_value(text)

    return lambda chance: [
        lambda: parse(chance.choice(["", "a", "*a->b"]) + jumble(chance, pieces)[: chance.choice([2, 9999])])
    ]


def debug_information(directory):
    """Damaged DWARF, through the description of functions' and lines' probes."""
    seeds = []
    for cc, level in ("gcc", "-O2"), ("clang", "-O2"), ("gcc", "-O0"):
        text = generate_unit(0, "main_unit", count=4) + generate_main(["main_unit"])
        path = build_text(directory, text, "-g", "-w", level, name=cc + level, cc=cc)
        sections = open_linked(str(path))[0].sections
        seeds.append((path.read_bytes(), [(it.offset, it.size) for it in sections if it.name.startswith(".debug_")]))
    line = f"{text[: text.index('    return probed')].count(chr(10))}"
    request, path = ValueRequest(2, True, ("p0", "sink", "*p1")), directory / "input"

    def describe(source):
        file, cache = open_linked(str(path))[0], ModuleCache()
        keys = [ProbeKey(ProbeKind.SOURCE_LINE, f"{source}:{line}", None, f"{source}:{line}", request)]
        for name, kind in itertools.product(range(4), [ProbeKind.FUNCTION_ENTRY, ProbeKind.FUNCTION_RETURN]):
            keys.append(ProbeKey(kind, "f", None, f"probed_main_unit_{name}", request))
        for key in keys:
            with contextlib.suppress(UnpatchableError):
                cache.describe(file, key)

    def target(chance):
        number = chance.randrange(len(seeds))
        path.unlink(missing_ok=True)
        path.write_bytes(mutate(chance, *seeds[number]))
        yield lambda: describe(["gcc-O2.c", "clang-O2.c", "gcc-O0.c"][number])

    return target


_MAKERS = (
    values,
    debug_information,
    binaries,
    objects,
    fixes,
    named_patches,
    assembly,
    operands,
    formats,
    manifests,
    trace_buffers,
    recordings,
    conditions,
    filtered_events,
)
TARGETS = {maker.__name__: maker for maker in _MAKERS}
