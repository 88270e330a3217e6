"""Compiles markpatch's own C through the build cache, once for the tests, the wheels and the installs together.

Run as a program, this stands in for a compiler in builds that another process starts. See `wheels.py`.
"""

import os
import re
import shutil
import subprocess
import sys

from support.build_cache import ROOT, cached_build, input_files

STRICT = ["-Wall", "-Wextra", "-Werror"]

_VENV = os.path.dirname(os.path.dirname(sys.executable))  # Under -S, sys.prefix is not the virtual environment.
# Building a package copies the sources and installs capstone, each in a temporary directory.
_ORIGINALS = {
    re.compile(r"/.*/c_src\b"): f"{ROOT}/c_src",
    re.compile(r"/.*/lib/(python[\d.]+)/site-packages\b"): rf"{_VENV}/lib/\1/site-packages",
}


def compile_with_cache(command, run):
    """Write the output of a compiler command, from the cache or by passing an equivalent command to `run`.

    That command has warnings as errors, and names the checkout's files instead of identical copies.
    """
    program, *arguments = (str(word) for word in command if word not in STRICT)
    words = [os.path.realpath(shutil.which(program)), *STRICT, *arguments]
    originals = list(map(_in_the_checkout, words))
    if originals != words and _contents(originals) == _contents(words):
        words = originals
    cached_build(words, ROOT, lambda: run(words))


def _in_the_checkout(word):
    for copy, original in _ORIGINALS.items():
        word = copy.sub(original, word)
    return word


def _contents(words):
    return sorted(input_files(words).values())


def _run_or_exit(command):
    if status := subprocess.call(command):
        sys.exit(status)


if __name__ == "__main__":
    if "-o" in sys.argv:
        compile_with_cache(sys.argv[1:], _run_or_exit)
    else:
        _run_or_exit(sys.argv[1:])
