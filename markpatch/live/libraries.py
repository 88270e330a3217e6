"""The libraries that a program loads at start, as its own dynamic linker finds them. None of its code is run."""

import os
import re
import shutil
import sys
from collections.abc import Mapping

from markpatch.elf.file import ElfFile, map_file
from markpatch.elf.opening import open_linked
from markpatch.errors import BadFileError, RefusedError
from markpatch.live.preloading import link_without_running

_SYSTEM_FOLDERS = ("/lib", "/usr/lib")  # and /lib64 and the like


def behind_scripts(path: str, root: str = "") -> str:
    """The file that the kernel runs for this one. `root` is where a script's interpreter is looked up."""
    for _ in range(5):  # as many as the kernel follows
        script = re.match(rb"#![ \t]*([^\s\0]+)", map_file(path)[0][:256])
        if not script:
            return path
        path = root + os.fsdecode(script[1])
    raise BadFileError(f"{path}: too many levels of script interpreters")


def needed_libraries(program: ElfFile, environment: Mapping[str, str], linker: str | None = None) -> list[ElfFile]:
    """`linker` is for a library, which names none."""
    linker = program.interpreter or linker
    if linker is None:
        return []
    listing = link_without_running(program, environment, linker)
    if listing.returncode:
        raise BadFileError(os.fsdecode(listing.stderr).strip() or f"{program.path}: its libraries cannot be listed")
    paths = re.findall(rb"^\t(?:.* => )?(.*/.*) \(0x[0-9a-f]+\)$", listing.stdout, re.MULTILINE)
    return [open_linked(os.fsdecode(path))[0] for path in paths]


def program_and_libraries(name: str) -> list[ElfFile]:
    """For a file, or a command on the PATH. A file that is only looked at may not choose what program we run."""
    path = name if os.path.exists(name) else shutil.which(name) or name
    program, _ = open_linked(behind_scripts(path))
    linker = program.interpreter or (open_linked(sys.executable)[0].interpreter if program.needed else None)
    if linker and not (
        os.path.realpath(linker).startswith(_SYSTEM_FOLDERS) and os.path.basename(linker).startswith("ld")
    ):
        raise RefusedError(
            f"{program.path}: its dynamic linker, {linker}, is not one of the system's, and would have to be run; "
            "list its libraries by name"
        )
    return [program, *needed_libraries(program, os.environ, linker)]
