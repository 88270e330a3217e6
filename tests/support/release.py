"""The released markpatch, taken from the git history: its header, its runtime and its tool."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from support.tools import ROOT, capture, check, lacking, need

COMMIT = "a5ea142"


class Release(NamedTuple):
    directory: Path

    @property
    def include(self):
        return self.directory / "c_src/include"

    def tool(self, *arguments):
        """Run the released command line, which must succeed, and give its output."""
        environment = os.environ | {"PYTHONPATH": str(self.directory)}
        return check(sys.executable, "-m", "markpatch", *arguments, cwd=self.directory, env=environment)

    @property
    def runtime(self):
        """The directory of its runtime for this machine."""
        if not (self.directory / "runtime").exists():
            self.tool("runtime", "-o", self.directory / "runtime")
        return self.directory / "runtime"


def unpack_release(directory, commit=COMMIT):
    need("git")
    if capture("git", "-C", ROOT, "cat-file", "-e", commit).returncode:
        lacking(f"commit {commit} of the git history")
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "markpatch", "c_src"])
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    release = Release(directory)
    assert release.tool("config", "--cflags").strip() == f"-I{release.include}"
    return release
