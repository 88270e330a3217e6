"""The command line, run by a user with no privileges. Root's Python and checkout may be closed to that user."""

import compileall
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from support.processes import NOBODY, NOBODYS_CACHE
from support.tools import ROOT, capture, need


class Ordinary(NamedTuple):
    """The command and the options that run markpatch as a user with no privileges."""

    command: list
    options: dict  # for subprocess
    home: Path

    def tool(self, *arguments, **options):
        return capture(*self.command, *arguments, **self.options | options)

    def start_tool(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*self.command, *map(str, arguments)], **self.options | pipes | options)


def ordinary_user(directory):
    """Set up that user's home in a directory, with a copy of markpatch if the tests run as root."""
    home = directory / "home"
    home.mkdir()
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(home), "LANG": "C.UTF-8"}
    environment["XDG_CACHE_HOME"] = NOBODYS_CACHE if NOBODY else os.environ["XDG_CACHE_HOME"]
    if not NOBODY:
        return Ordinary([sys.executable, "-m", "markpatch"], {"env": environment, "cwd": home}, home)
    need("/usr/bin/python3.11")
    os.chown(home, NOBODY, NOBODY)
    compileall.compile_dir(ROOT / "markpatch", quiet=2)  # the user cannot write bytecode beside the copy
    packages = [Path(importlib.import_module(name).__file__).parent for name in ("capstone", "elftools", "pycxxfilt")]
    for folder in [ROOT / "markpatch", ROOT / "c_src", *packages]:
        shutil.copytree(folder, directory / "site" / folder.name)
    subprocess.run(["chmod", "-R", "a+rX", directory / "site"], check=True)
    start = f"import sys; sys.path.insert(0, '{directory}/site'); from markpatch.cli import main; sys.exit(main())"
    options = {"env": environment, "cwd": home, "user": NOBODY, "group": NOBODY, "extra_groups": []}
    return Ordinary(["/usr/bin/python3.11", "-c", start], options, home)
