"""Builds the `markpatch` command, which is a small C program: c_src/launcher/markpatch.c says why."""

import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PLAIN_COMMAND = """#!python
import sys

from markpatch.cli import main

sys.exit(main())
"""


class LauncherHook(BuildHookInterface):
    """Where there is no C compiler, the command is a Python script."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        command = Path(self._scratch.name, "markpatch")
        try:
            subprocess.run(
                ["cc", "-O2", "-s", Path(self.root, "c_src/launcher/markpatch.c"), "-o", command], check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"cannot compile the launcher ({error}); `run` may not keep SIGPIPE ignored")
            command.write_text(_PLAIN_COMMAND)
            command.chmod(0o755)
        else:
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
        build_data["shared_scripts"][str(command)] = "markpatch"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
