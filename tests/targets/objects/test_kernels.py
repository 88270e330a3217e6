"""Kernel modules: Debian's own are read, and changed ones are loaded in Debian's kernels under qemu."""

import re
import shutil

import pytest
from elftools.elf.elffile import ELFFile
from support.auditing import rules
from support.kernels import KERNELS
from support.objects import instructions
from support.tools import cli, markers, overwrite

import markpatch
from markpatch.elf.code_references import claims
from markpatch.elf.opening import open_all

pytestmark = pytest.mark.kernels
PASS = "echo {} >/sys/module/site/parameters/bytes\n".format


@pytest.fixture(scope="module", params=KERNELS, ids=lambda kernel: kernel.name)
def kernel(request):
    return request.param


@pytest.fixture(scope="module")
def built(kernel, tmp_path_factory):
    return kernel.build_fixtures(tmp_path_factory.mktemp("modules"))


@pytest.fixture
def site(built, tmp_path):
    shutil.copy(built / "site.ko", tmp_path)
    return tmp_path / "site.ko"


def said(boot):
    return [line for line in boot.log if re.match(r"(site|loader): (probe|received|verbose)", line)]


def sure_frames(log):
    """The functions of a backtrace, without the guesses, which start with a question mark."""
    return re.findall(r"^ ?(?:.* from )?([\w.]+)\+0x", "\n".join(log), re.MULTILINE)


def test_a_2006_marker_is_switched_on_loaded_and_prints(kernel, site, tmp_path):
    on, off = tmp_path / "on.ko.xz", tmp_path / "off.ko"
    assert cli("enable", site, "rx", "--probe", "print_probe", "-o", on).status == 0
    markpatch.disable(on, "rx", output=off)
    assert off.read_bytes() == site.read_bytes()
    script = f"insmod site.ko\n{PASS(10)}rmmod site\ninsmod on.ko.xz\n{PASS(20)}"
    assert said(kernel.boot(tmp_path, script, site, on)) == [
        "site: received 11",
        "site: probe: 20 bytes",
        "site: received 21",
    ]


def test_a_module_with_our_header(kernel, built, tmp_path):
    off, on = shutil.copy(built / "marked.ko", tmp_path), tmp_path / "on.ko"
    assert rules(off) == []
    assert "no built-in probe" in cli("enable", off, "parsed", "--dry-run").err
    markpatch.enable(off, "*", probe="print_probe", output=on)
    slow, fast = shutil.copy(built / "flagged.ko", tmp_path), tmp_path / "fast.ko"
    markpatch.enable(slow, "fast", output=fast)
    markpatch.disable(fast, "fast", output=tmp_path / "restored.ko")
    assert (rules(slow), (tmp_path / "restored.ko").read_bytes()) == ([], (built / "flagged.ko").read_bytes())
    write = "echo 5 >/sys/module/marked/parameters/bytes\n"
    script = f"insmod marked.ko\n{write}rmmod marked\ninsmod on.ko\n{write}"
    script += "insmod flagged.ko\nrmmod flagged\ninsmod fast.ko\n"
    log = kernel.boot(tmp_path, script, off, on, slow, fast).log
    assert [line for line in log if " at init" in line] == ["flagged: slow, 0 at init", "flagged: fast, 1 at init"]
    hits = [line.removeprefix("marked: probe: ") for line in log if line.startswith("marked: probe")]
    assert hits == ["[5 bytes, error 0]", "[bytes]", "[]"]
    assert "param_attr_store" in sure_frames(log), log


def test_a_loader_is_fenced_and_then_hooks_and_unhooks(kernel, built, site, tmp_path):
    loader = shutil.copy(built / "loader.ko", tmp_path)
    faults = [] if kernel.name == "amd64" else ["install-unordered", "reader-unordered", "remove-unordered"]
    assert [rule for rule in rules(site, loader) if rule.endswith("unordered")] == faults
    assert cli("audit", loader, "--ignore", "restore-saved").status == bool(faults)
    for module in (site, loader):
        assert cli("fence", module, "--in-place").status == 0
    assert cli("audit", site, loader, "--ignore", "restore-saved").status == 0
    script = f"insmod site.ko\n{PASS(10)}insmod loader.ko\n{PASS(20)}rmmod loader\n{PASS(30)}"
    assert said(kernel.boot(tmp_path, script, site, loader)) == [
        "site: received 11",
        "loader: probe: 20",
        "site: received 21",
        "site: received 31",
    ]


def test_the_kernel_unwinds_through_a_trampoline(kernel, site, tmp_path):
    """The call of `report` becomes one of dump_stack, in code that is too long for its place."""
    (elf,) = open_all(str(site))
    (report,) = elf.symbols.named("report")
    call = next(place for place, it in instructions(site, "set_bytes").items() if it.target == report.value)
    mnemonic = "call" if kernel.name == "amd64" else "bl"
    patches = markpatch.Replace(call, f"nop; {mnemonic} dump_stack"), markpatch.Insert("receive", "nop")
    markpatch.patch(site, patches, in_place=True, ignore_copies=True)
    log = kernel.boot(tmp_path, f"insmod site.ko\n{PASS(1)}", site).log
    sure = sure_frames(log)
    assert sure[sure.index("markpatch_moved_set_bytes") :][1] == "param_attr_store", log
    assert "ksys_write" in sure, log


def test_a_fix_is_merged_loaded_and_reverted(kernel, site, tmp_path, monkeypatch):
    fix, fixed = kernel.build_fixtures(tmp_path, "fix", "fix.o") / "fix.o", tmp_path / "fixed.ko"
    assert "there is none for sysfs_streq" in cli("patch", site, "--with", fix, "--dry-run").err
    monkeypatch.setenv("KBUILD_EXTRA_SYMBOLS", str(next(kernel.root.glob("usr/src/*/Module.symvers"))))
    notice = markpatch.patch(site, fixes=[fix], output=fixed).notices[-1]
    assert "the kernel must export" in notice and "sysfs_streq" in notice
    boot = kernel.boot(tmp_path, f"insmod fixed.ko\n{PASS('seven')}{PASS(20)}rmmod site\n", fixed)
    assert said(boot) == ["site: received 108", "site: received 221"]
    sure = [name.removesuffix(".cold") for name in sure_frames(boot.log)]
    assert "param_attr_store" in sure[sure.index("__wrap_receive") :], boot.log
    markpatch.revert("fix", fixed, in_place=True)
    assert fixed.read_bytes() == site.read_bytes()


def test_static_keys(kernel, built, site, tmp_path):
    keys = {name: (it.state, it.sites[0].function) for name, it in markers(site).items() if it.layout == "static-key"}
    assert keys == {"verbose": ("off", "report"), "quiet": ("inline", "report")}
    assert "static-key layout, off, 1 site" in cli("show", site, "verbose").out
    assert [(it.marker, it.change) for it in markpatch.diff(site, built / "loader.ko")] == [
        (name, "removed") for name in ("quiet", "rx", "verbose")
    ]
    for verb in ("enable", "disable"):
        status, _, err = cli(verb, site, "rx", "verb*", "--in-place")
        assert (status, "the kernel's to switch" in err) == (2, True)
    status, _, err = cli("enable", site, "*", "--dry-run")
    assert (status, "2 that match are left alone" in err) == (0, True)
    (elf,) = open_all(str(site))
    overwrite(site, elf.offset_of(markers(site)["verbose"].sites[0].image_address), b"\xcc\xcc")
    assert [(it.marker, it.severity) for it in markpatch.audit(site) if it.rule == "site-corrupt"] == [
        ("verbose", "error")
    ]


def test_a_retained_slot_is_read_only_in_a_module(site):
    (elf,) = open_all(str(site))
    index = elf.section_at(markers(site)["rx"].sites[0].switch.jump_over)
    assert "slot-readonly" not in rules(site)
    overwrite(site, elf.header.shoff + index * elf.header.shentsize + 10, b"\x20")
    assert "slot-readonly" in rules(site)


def test_what_a_table_refers_to_stays(kernel, site):
    (elf,) = open_all(str(site))
    tables = {claim.table: claim.start for claim in claims(elf) if elf.symbols.function_at(claim.start)}
    assert {"__ex_table", "__jump_table"} < tables.keys()
    for table, address in tables.items():
        function = elf.symbols.function_at(address)
        place = f"{function.name}+{address - function.start}"
        status, _, err = cli("patch", site, "--at", place, "--replace", "nop", "--in-place")
        assert (status, "must stay" in err) == (2, True), (table, err)


def test_debian_s_own_module_works_with_its_instructions_moved(kernel, tmp_path):
    """A nop goes before every fifth instruction of the FAT file system that can have one."""
    (original,), patched = kernel.modules("fat"), tmp_path / "fat.ko"
    places = list(instructions(original, "fat_"))[::5]
    wanted = len(places)
    while True:
        try:
            patches = [markpatch.Insert(place, "nop") for place in places]
            outcome = markpatch.patch(original, patches, output=patched, ignore_copies=True)
            break
        except markpatch.RefusedError as error:
            refused = set(re.findall(r"cannot patch (\S+):", str(error)))
            assert refused, error
            places = [place for place in places if place not in refused]
    print(f"{kernel.name}: {len(places)} of {wanted} places")
    assert len(places) > 0.8 * wanted > 1000
    assert any("sign-file" in notice for notice in outcome.notices) == original.read_bytes().endswith(b"appended~\n")
    others = [file for name in ("loop", "nls_cp437", "nls_ascii", "vfat") for file in kernel.modules(name)]
    script = "".join(f"insmod {file.name}\n" for file in (patched, *others))
    script += """dd if=/dev/zero of=disk bs=1M count=16 2>/dev/null && mkdosfs disk && mount -t vfat -o loop disk /mnt
    mkdir "/mnt/a long name" && cp /bin/busybox *.ko "/mnt/a long name" && mv /mnt/a* /mnt/b && rm /mnt/b/loop.ko
    umount /mnt && mount -t vfat -o loop disk /mnt && cmp /bin/busybox /mnt/b/busybox && ls /mnt/b | wc -l
    grep -c markpatch_moved_fat /proc/kallsyms"""
    files, trampolines = map(int, kernel.boot(tmp_path, script, patched, *others).output)
    assert (files, trampolines > 1000) == (len(others) + 1, True)


def test_every_module_is_listed_and_audited(kernel):
    modules, keys, entries = kernel.modules(), 0, 0
    for module in modules:
        (listing,) = markpatch.list_markers(module, origins=False)
        keys += sum(len(marker.sites) for marker in listing.markers if marker.layout == "static-key")
        assert markpatch.audit(module) == [], module
        with open(module, "rb") as stream:
            elf = ELFFile(stream)
            table = elf.get_section_by_name("__jump_table")
            entries += table["sh_size"] // (8 + elf.elfclass // 8) if table else 0
    print(f"{kernel.name}: {len(modules)} modules, {keys} static keys")
    assert (keys, len(modules) > 900, keys > 5000) == (entries, True, True)
