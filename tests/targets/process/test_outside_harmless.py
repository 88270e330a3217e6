"""enable --pid writes only to real modules, stops threads only when it must, and repeats no system call."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support.processes import SharedList, Target, native
from support.tools import FIXTURES, build, build_text, cli

import markpatch
from markpatch.targets.process.modules import Process
from markpatch.targets.process.ptrace import tracee as ptrace

both_isas = pytest.mark.parametrize("isa", ["x86_64", "i386"])
HEAD = """#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
#include "markers.h"
PROBE __attribute__((aligned(4096))) void probe(const char *format, ...) { fprintf(stderr, "probe %s\\n", format); }
#define ANSWER(...) while (getchar() != EOF) { MARK(asked, "x"); printf(__VA_ARGS__); puts(""); fflush(stdout); }
"""
LENIENT = "-O2", "-Wno-maybe-uninitialized", "-Wno-unused-result", "-pthread"


def program(directory, text, *flags, isa="x86_64", **options):
    return build_text(directory, HEAD + text, *LENIENT, *native(isa), *flags, isa=isa, **options)


@pytest.fixture
def stops(monkeypatch, tmp_path):
    """Grows each time that the tool stops a process."""
    stopped, stop_all = SharedList(tmp_path), ptrace._stop_all
    monkeypatch.setattr(ptrace, "_stop_all", lambda pid, *others: (stopped.append(pid), stop_all(pid, *others)))
    return stopped


@pytest.mark.parametrize("ld", ["bfd", "gold", "lld", "mold"])
@both_isas
def test_other_mappings_of_a_files_first_page_are_not_modules(isa, ld, tmp_path):
    text = """__asm__(".text; .fill 9000, 1, 0x90");
    volatile long data[4000];
    static long sum(void) { long total = 0; for (int i = 0; i < 4000; i++) total |= data[i]; return total; }
    int main(int, char **words) {
        for (int protection = PROT_READ; protection <= (PROT_READ | PROT_EXEC); protection += PROT_EXEC)
            mmap(0, 1 << 20, protection, MAP_PRIVATE, open(words[0], O_RDONLY), 0);
        ANSWER("%ld", sum())
    }"""
    with Target(program(tmp_path, text, "-DCLASSIC=1", isa=isa, ld=ld), user=None) as target:
        with Process(target.pid) as process:
            assert [module.path for module in process.modules()].count(str(tmp_path / "program")) == 1
        markpatch.enable_process(target.pid, "asked", probe="probe")
        assert target.ask() == ("0", ["probe x"])


def test_a_program_in_shared_memorys_file_system(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        copy = shutil.copy(build(tmp_path / "server", FIXTURES / "live/server.c"), directory)
        with Target(copy, user=None) as target:
            markpatch.enable_process(target.pid, "req_done")
            assert target.ask()[1] == ["req_done: 2 0"]


def test_an_executable_that_is_not_as_its_file_is_named(tmp_path):
    text = """__asm__(".section .rodata; .balign 4096; page: .zero 4096; .text");
    extern char page[] __attribute__((visibility("hidden")));
    int main(void) { mmap(page, 4096, PROT_READ, MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, -1, 0); ANSWER("ok") }"""
    with Target(program(tmp_path, text), user=None) as target:
        status, _, err = cli("enable", "--pid", target.pid, "asked")
        assert (status, "its executable is left out" in err, target.ask()) == (2, True, ("ok", []))
        assert "its executable is left out" in cli("list", "--pid", target.pid).err


@pytest.mark.parametrize(("isa", "seek"), [("x86_64", "lseek"), ("i386", "narrow")])
def test_a_result_that_looks_like_eintr_is_not_asked_for_again(isa, seek, tmp_path, stops):
    text = """static volatile long repeats;
    #define narrow(...) syscall(SYS_lseek, __VA_ARGS__)
    static void *seek(void *) {
        for (int file = memfd_create("file", 0);;) {
            lseek64(file, 0xfffffff8, SEEK_SET);
            SEEK(file, 4, SEEK_CUR);
            repeats += lseek64(file, 0, SEEK_CUR) != 0xfffffffc;
        }
        return 0;
    }
    int main(void) { pthread_t thread; pthread_create(&thread, 0, seek, 0); ANSWER("%ld", repeats) }"""
    with Target(program(tmp_path, text, f"-DSEEK={seek}", isa=isa), user=None) as target:
        for _ in range(200):
            ptrace.while_stopped(target.pid, lambda _tracees: None)
        assert (target.ask()[0], len(stops)) == ("0", 200)


BLOCKED = """static int pair[2];
static volatile long received;
void plugin_work(int);
static void *receive(void *) { char text[8]; received = recv(pair[0], text, 8, MSG_WAITALL); return 0; }
int main(void) {
    pthread_t thread;
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    write(pair[1], "half", 4);
    pthread_create(&thread, 0, receive, 0);
    ANSWER("%ld", (plugin_work(1), usleep(50000), received))
}"""


@pytest.mark.parametrize("layout", ["-DNOP", "-DMARK_SLOTS"])
@both_isas
def test_one_store_stops_no_thread_and_cuts_no_call_short(isa, layout, tmp_path, stops):
    # The alignment keeps each slot's targets within one byte of each other.
    flags = layout, "-falign-functions=256"
    plugin = build(tmp_path / "plugin.so", FIXTURES / "outside/plugin.c", "-shared", "-fPIC", *flags, isa=isa)
    with Target(program(tmp_path, BLOCKED, str(plugin), *flags, isa=isa), user=None) as target:
        markpatch.enable_process(target.pid, "*")
        assert target.ask() == ("0", ["asked: x", "plugin_hit: 1"])
        markpatch.disable_process(target.pid, "*")
        assert (target.ask(), list(stops)) == (("0", []), [])


def test_what_one_store_cannot_do_stops_the_threads(tmp_path, stops):
    plugin = build(tmp_path / "plugin.so", FIXTURES / "outside/plugin.c", "-shared", "-fPIC")
    text = """int main(int, char **words) {
        void *library = dlopen(words[1], RTLD_NOW);
        ANSWER("%d", (((void (*)(int))dlsym(library, "plugin_work"))(1), 0))
        dlclose(library);
    }"""
    opener = program(tmp_path, text)
    with Target(opener, plugin, user=None) as target:
        markpatch.enable_process(target.pid, "asked")
        assert len(stops) == 0
        markpatch.enable_process(target.pid, "plugin_hit")  # in a library that may be closed
        assert len(stops) == 1
        markpatch.enable_process(target.pid, "asked", probe="probe")  # a pointer changes in several bytes
        assert (target.ask()[1], len(stops)) == (["probe x", "plugin_hit: 1"], 2)
    environment = os.environ | {"LD_PRELOAD": str(markpatch.build_runtime(tmp_path / "runtime"))}
    with Target(opener, plugin, user=None, env=environment) as target:
        markpatch.enable_process(target.pid, "asked")
        assert (target.ask()[1], len(stops)) == (["asked: x"], 3)


def test_two_tools_take_turns(tmp_path):
    with Target(program(tmp_path, 'int main(void) { ANSWER("ok") }'), user=None) as target:
        with Process(target.pid, writable=True):
            other = subprocess.Popen([sys.executable, "-m", "markpatch", "enable", "--pid", str(target.pid), "asked"])
            deadline = time.monotonic() + 30
            while f"-> FLOCK  ADVISORY  WRITE {other.pid} " not in Path("/proc/locks").read_text():
                assert time.monotonic() < deadline
                time.sleep(0.02)
            assert target.ask()[1] == []
        assert (other.wait(30), target.ask()[1]) == (0, ["asked: x"])
