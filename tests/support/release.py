"""The released markpatch, taken from the git history: its header, its runtime and its tool."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from support.build_cache import cached_directory
from support.tools import ROOT, capture, check, lacking, need

COMMIT = "a5ea142"


class Release(NamedTuple):
    """An unpacked release of markpatch."""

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
        return cached_directory(f"{self.directory.name}-runtime", lambda folder: self.tool("runtime", "-o", folder))


def unpack_release(commit=COMMIT):
    """Return a release, which is unpacked into the build cache on first use. Tests must not change its files."""
    need("git")
    if capture("git", "-C", ROOT, "cat-file", "-e", commit).returncode:
        lacking(f"commit {commit} of the git history")

    def unpack(directory):
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "markpatch", "c_src"])
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)

    release = Release(cached_directory(f"release-{commit}", unpack))
    assert release.tool("config", "--cflags").strip() == f"-I{release.include}"
    return release
