"""Compiles the code that markpatch.h adds to every file once for each compiler and set of flags.

The built-in probe and the module's constructor take three quarters of the time to compile a small marked program.
They are weak functions, of which a linker keeps one copy. So most programs of the tests leave them out, and link the
copy from an otherwise empty file that includes the header.
"""

import functools
import re
import subprocess

import markpatch
from support.build_cache import ROOT, build_key, cached_directory, input_files

LEAVE_OUT = "-include", str(ROOT / "fixtures/header/module_code_elsewhere.h")

_HEADER = str(markpatch.include_dir() / "markpatch.h")
_CHANGES_THE_CODE = re.compile(r"-(O|g|m|f(?!use-ld)|std=|-target=)")
# Objects are patched before they are linked, or bring their own copy, and LTO changes the code with its callers.
_NEEDS_ITS_OWN_COPY = re.compile(r"-[cSEr]$|-flto|-nostdlib|.*\.[oa]$")
_USES_NO_HEADER = re.compile(r"-DCLASSIC=|-DMARK_DISABLE")


def with_shared_module_code(command):
    """Return a command that compiles and links the same program sooner, or else the command as it is."""
    words = [str(word) for word in command]
    if not can_share_module_code(words) or _HEADER not in input_files(words):
        return words
    return [*words, *LEAVE_OUT, module_code_library(words)]


def can_share_module_code(words):
    """Return whether the options of a command allow that."""
    return not any(_NEEDS_ITS_OWN_COPY.match(word) or _USES_NO_HEADER.match(word) for word in words)


def module_code_library(words):
    """Return the path of an archive with that code, as the command of these words would compile it."""
    language = "c++" if "++" in words[0] else "c"
    return _library(words[0], *filter(_CHANGES_THE_CODE.match, words), f"-x{language}")


@functools.cache
def _library(*command):
    command = [*command, "-Wall", "-Wextra", "-Werror", "-include", _HEADER, "-c", "/dev/null", "-o", "module.o"]

    def fill(directory):
        subprocess.run(command, cwd=directory, check=True)
        subprocess.run(["ar", "rcsD", "libmodule.a", "module.o"], cwd=directory, check=True)

    return str(cached_directory(f"module-code-{build_key(command)}", fill) / "libmodule.a")
