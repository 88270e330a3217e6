"""Debian's kernels, as `tests/packages.sh --exhaustive` unpacks them: building modules for them, and booting them."""

import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import markpatch
from support import generated_traces, generated_values, patched_calls, recorded_sites
from support.generated_programs import generate
from support.tools import FIXTURES, ROOT, TRIPLES, build, capture, check, lacking, need, with_sdt
from support.wheels import release_wheel

BUILD_TOOLS = Path("/usr/lib/linux-kbuild-6.1")
PYTHON = "/usr/bin/python3.11"  # here, and in the guests
GUEST_SOURCES = FIXTURES / "guest"
# The guest's clock advances by 2 ns for each instruction, and skips idle time. So a busy host makes no timeout late.
_COUNTED_TIME = "-icount shift=1,sleep=off"
# What the scenes of live patches need.
LIVE_PROGRAMS = "libplugin.so service throwing bound.o adding.o nested.o counting_calls.o cleaning.o"
_INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc && mount -t sysfs sys /sys && mount -t devtmpfs dev /dev
mkdir /dev/pts && mount -t devpts pts /dev/pts
dmesg -c >/dev/null
echo; echo BEGIN
sh -e /job.sh 2>&1
echo "END $?"
dmesg
poweroff -f
"""


class Boot(NamedTuple):
    """What a guest printed."""

    output: list[str]  # of the script
    log: list[str]  # what the kernel printed meanwhile


class Kernel(NamedTuple):
    """One of Debian's kernels, and how qemu boots it."""

    name: str  # Debian's, of the architecture
    isa: str
    source_name: str  # the kernel's own
    machine: str  # how qemu is started
    console: str
    processors: int = 2
    megabytes: int = 256

    @property
    def root(self):
        root = ROOT / "build" / f"kernel-{self.name}"
        if not (root / "fetched").exists():
            lacking(f"Debian's {self.name} kernel")
        return root

    def modules(self, name="*"):
        return sorted(self.root.glob(f"lib/modules/*/kernel/**/{name}.ko"))

    def build_fixtures(self, directory, part="", goal="modules"):
        """Build a copy of fixtures/kernel, or of one folder in it, and return the folder with the results."""
        need(str(BUILD_TOOLS), f"{TRIPLES[self.isa]}-gcc")
        (common,) = self.root.glob("usr/src/*-common")
        (configured,) = set(self.root.glob("usr/src/linux-headers-*")) - {common}
        tools = self.root / "usr/lib" / BUILD_TOOLS.name  # where the headers' own links lead
        tools.parent.mkdir(exist_ok=True)
        check("ln", "-sfn", BUILD_TOOLS, tools)
        folder = shutil.copytree(FIXTURES / "kernel", directory / "kernel") / part
        shutil.copy(FIXTURES / "classic.h", directory)
        prefix = f"{TRIPLES[self.isa]}-"
        settings = f"O={configured}", f"M={folder}", f"ARCH={self.source_name}", f"CROSS_COMPILE={prefix}"
        settings += f"CC={prefix}gcc", f"MARKPATCH_CFLAGS={' '.join(markpatch.cflags())}"
        result = capture("make", "-s", "-C", common, *settings, goal, env={"PATH": "/usr/bin:/bin"})
        # objtool cannot follow the 2006 marker's computed goto. It must follow ours.
        assert (result.returncode, re.findall(r"(?:marked|flagged)\.o: warning", result.stderr)) == (0, []), (
            result.stderr
        )
        return folder

    def boot(self, directory, script, *files):
        """Run a shell script, which must succeed, beside some files and any `tree`. The guest has no network."""
        need(self.machine.split()[0], "cpio")
        tree = directory / "tree"
        for name in ("bin", "proc", "sys", "dev", "mnt"):
            (tree / name).mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copy(file, tree)
        shutil.copy(next(self.root.glob("**/bin/busybox")), tree / "bin")
        (tree / "job.sh").write_text(script)
        (tree / "init").write_text(_INIT)
        (tree / "init").chmod(0o755)
        check("sh", "-c", "find . | cpio -o -H newc -R 0:0 --quiet >../initrd", cwd=tree)
        (image,) = *self.root.glob("boot/vmlinuz-*"), *self.root.glob("usr/lib/modules/*/vmlinuz")
        options = f"-smp {self.processors} -m {self.megabytes} -nic none -display none -monitor none -serial stdio"
        command = *self.machine.split(), *options.split(), "-kernel", image, "-initrd", directory / "initrd"
        # The self-tests of the kernel's ciphers would take up to a third of the boot.
        arguments = f"console={self.console} loglevel=1 panic=-1 cryptomgr.notests"
        printed = capture(*command, "-no-reboot", "-append", arguments, input="", timeout=1800).stdout
        match = re.search(r"^BEGIN\n(.*)^END 0\n(.*)", printed, re.DOTALL | re.MULTILINE)
        assert match, printed
        log = re.findall(r"^\[[ \d.]+\] (.*)", match[2], re.MULTILINE)
        assert [line for line in log if re.search(r"WARNING|BUG|Oops", line)] == [], printed
        return Boot(match[1].splitlines(), log)


KERNELS = [
    Kernel("amd64", "x86_64", "x86", "qemu-system-x86_64 -cpu max", "ttyS0"),
    Kernel("arm64", "aarch64", "arm64", "qemu-system-aarch64 -M virt -cpu cortex-a72", "ttyAMA0"),
    Kernel("armhf", "arm", "arm", "qemu-system-arm -M virt,highmem=off -cpu cortex-a15", "ttyAMA0"),
]
UNSTABLE = KERNELS[0]._replace(name="unstable")


def install_in_guest(directory, kernel):
    """Put Debian's Python and the wheel of `make dist` in the tree that `boot` packs, and for arm64 a 32-bit libc.

    Returns the package's folder.
    """
    need(PYTHON)
    debian_name = "arm64" if kernel.isa == "aarch64" else "amd64"
    tree, fetched = directory / "tree", ROOT / "build" / f"guest-{debian_name}"
    if not (fetched / "fetched").exists():
        lacking(f"Debian's Python for {debian_name}")
    shutil.copytree(fetched, tree, symlinks=True, ignore=shutil.ignore_patterns("share", "gconv"))
    if kernel.isa == "aarch64":
        for name in "ld-linux-armhf.so.3", "libc.so.6", "libgcc_s.so.1":
            shutil.copy(f"/usr/{TRIPLES['arm']}/lib/{name}", tree / "lib")
    (tree / "tmp").mkdir()
    (tree / "tmp").chmod(0o1777)
    wheel = release_wheel(kernel.isa)
    site = tree / "usr/lib/python3/dist-packages"
    platforms = (f"--platform={it}_{kernel.isa}" for it in ("linux", "manylinux2014", "manylinux_2_28"))
    options = "-q", "--no-compile", "--only-binary=:all:", *platforms, "--target", site
    check(sys.executable, "-m", "pip", "--python", PYTHON, "install", *options, wheel)
    shutil.copytree(site / "bin", tree / "usr/bin", dirs_exist_ok=True)
    # An emulated Python takes many times longer to compile these than to load them.
    unused = "/(test|lib2to3|pydoc_data|asyncio|email|xml)/"
    check(
        PYTHON, "-m", "compileall", "-qq", "-j0", "--invalidation-mode=unchecked-hash", "-x", unused, tree / "usr/lib"
    )
    return site / "markpatch"


def install_package_in_guest(directory, name):
    """Put what downloads.sh has unpacked in build/NAME-arm64 in the tree that `boot` packs."""
    fetched = ROOT / f"build/{name}-arm64"
    if not (fetched / "fetched").exists():
        lacking(f"Debian's {name} for arm64")
    ignored = shutil.ignore_patterns("share", "fetched")
    shutil.copytree(fetched, directory / "tree", symlinks=True, ignore=ignored, dirs_exist_ok=True)


def build_guest_programs(directory, package, isa, names):
    """Build these in the tree's folder for an instruction set, beside the package's runtime.

    libwork.so has no start files, which in Debian lack the landing pads that it is marked as having.
    """
    folder = directory / "tree" / isa
    folder.mkdir(parents=True)
    shutil.copy(package / "built" / {"x86_64": "x86-64", "thumb": "arm"}.get(isa, isa) / "libmarkpatch.so", folder)
    flags = "-O2", "-pthread", *with_sdt(folder), *["-mbranch-protection=standard"] * (isa == "aarch64")
    library, beside = ("-shared", "-fPIC"), (f"-L{folder}", "-Wl,-rpath,$ORIGIN")
    live, fix = FIXTURES / "live_patches", ("-c", "-g", "-fPIC")
    lenient = "-Wno-unused-result", "-Wno-unused-parameter"
    unwinding = FIXTURES / "unwinding/interrupted.cpp", "-fnon-call-exceptions", "-DSAMPLES=300"
    (folder / "generated.c").write_text(generate(seed=0))
    programs = {
        "libwork.so": [GUEST_SOURCES / "work.c", *library, "-nostartfiles"],
        "inside.so": [GUEST_SOURCES / "inside.c", *library],
        "dynamic": [GUEST_SOURCES / "asked.c", *beside, "-lwork"],
        "static": [GUEST_SOURCES / "asked.c", GUEST_SOURCES / "work.c", "-static"],
        "orphaned": [GUEST_SOURCES / "orphaned.c", *beside, "-lwork"],
        "blocked": [GUEST_SOURCES / "blocked.c"],
        "writer": [GUEST_SOURCES / "writer.c", "-funwind-tables"],
        "interrupted": [GUEST_SOURCES / "interrupted.c"],
        "unwinding": [*unwinding, "-static-libstdc++"],
        "static-unwinding": [*unwinding, "-static"],
        "generated": [folder / "generated.c", "-w"],
        "calls": [FIXTURES / "tracing/calls.cpp", "-DROUNDS=2", "-static"],
        "spinner": [FIXTURES / "tracing/spinner.c", "-DALARM_US=20000", "-static"],
        "sandbox": [FIXTURES / "tracing/sandbox.c", *lenient],
        "dropper": [FIXTURES / "tracing/dropper.c", *lenient],
        "limiter": [FIXTURES / "tracing/limiter.c", *lenient],
        "libplugin.so": [live / "plugin.c", *library, "-nostartfiles"],
        "service": [live / "service.c", *beside, "-lplugin"],
        "throwing": [live / "unwinding.cpp", "-static-libstdc++"],
        "bound.o": [live / "bound.c", *fix],
        "adding.o": [live / "adding.c", *fix],
        "nested.o": [live / "adding.c", "-DNESTED", *fix],
        "counting_calls.o": [live / "counting_calls.c", *fix],
        "cleaning.o": [live / "cleaning.cpp", *fix],
        "patched": [FIXTURES / "tracing/patched.c", "-g"],
        "patched_fix.o": [FIXTURES / "tracing/patched_fix.c", "-g", "-fPIC", "-c"],
        "libflagged.so": [FIXTURES / "flags/library.c", *library, "-nostartfiles"],
        "flagged": [FIXTURES / "flags/service.c", *beside, "-lflagged"],
        "rewriting": [FIXTURES / "runtime/rewriting.c"],
        "stress-nop": [FIXTURES / "runtime/stress.c", *beside, "-lmarkpatch"],
        "stress-slot": [FIXTURES / "runtime/stress.c", "-DMARK_SLOTS", *beside, "-lmarkpatch"],
    }
    for name in names:
        build(folder / name, *programs[name], *flags, isa=isa)


def run_scenes(kernel, directory, scenes, processors=1):
    """Boot, and require that every scene passes. `scenes` maps each instruction set to the names of its scenes.

    A second processor is dear: qemu's threads wait for each other whenever the guest changes a mapping.
    Returns the guest's output, whose first line has the CPU's features.
    """
    arguments = [" ".join([f"/{isa}", *names.split()]) for isa, names in scenes.items()]
    # The pipe hides the guest's terminal, on which the tool would draw its progress among the lines that are read here.
    script = f"""export PATH=/usr/bin:/bin
    grep -m1 -E '^(Features|flags)' /proc/cpuinfo
    python3.11 /scenes.py {shlex.join(arguments)} 2>&1 | cat
    """
    guest = kernel._replace(processors=processors, megabytes=1024)
    if processors == 1:
        guest = guest._replace(machine=f"{guest.machine} {_COUNTED_TIME}")
    helpers = generated_traces, generated_values, patched_calls, recorded_sites
    output = guest.boot(directory, script, *GUEST_SOURCES.glob("*.py"), *(it.__file__ for it in helpers)).output
    print(*output, sep="\n")
    passed = [tuple(line.split()[1:3]) for line in output if line.startswith("passed ")]
    assert passed == [(isa, scene) for isa, names in scenes.items() for scene in names.split()]
    return output
