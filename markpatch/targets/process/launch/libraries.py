"""Refuses a program whose libraries are missing.

The dynamic linker is asked only about a program that the user wants started, since that runs code which it names.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping

from markpatch.elf.file import ElfFile, map_file
from markpatch.elf.link_map import LinkMap
from markpatch.elf.opening import open_linked
from markpatch.errors import BadFileError, RefusedError


def refuse_missing_library(link_map: LinkMap, environment: Mapping[str, str]) -> None:
    """Refuse a command that would not start because a library is missing.

    Our search only imitates the dynamic linker's, and an audit library can change that. So the linker must confirm it.
    """
    program = link_map.program
    if not link_map.missing or link_map.search is None or program.interpreter is None:
        return
    command = [program.interpreter, "--list", os.path.realpath(program.path)]
    try:
        listing = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError:  # The attempt to start the program reports this.
        return
    for name, needed_by in link_map.missing:
        if listing.returncode and os.fsencode(name) in listing.stderr:
            raise BadFileError(
                f"{needed_by.path}: needs {name}, which cannot be found; install it, or set LD_LIBRARY_PATH"
            )


def behind_scripts(path: str, root: str = "") -> str:
    """Return the file that the kernel runs for a path: for a script, its interpreter, looked up below `root`."""
    for _ in range(5):  # as many as the kernel follows
        script = re.match(rb"#![ \t]*([^\s\0]+)", map_file(path)[0][:256])
        if not script:
            return path
        path = root + os.fsdecode(script[1])
    raise BadFileError(f"{path}: too many levels of script interpreters")


def program_and_libraries(name: str) -> list[ElfFile]:
    """Return a file, or a command on the PATH, and all the libraries that it needs. Refuses if any is missing."""
    path = name if os.path.exists(name) else shutil.which(name) or name
    program, _ = open_linked(behind_scripts(path))
    link_map = LinkMap(program, os.environ)
    if link_map.linker_path and link_map.search is None:
        raise RefusedError(
            f"{program.path}: its dynamic linker, {link_map.linker_path}, is not one of the system's, nor glibc's or "
            "musl's, so where it finds libraries is not known; list its libraries by name"
        )
    if link_map.missing:
        raise BadFileError(
            *(
                f"{needed_by.path}: needs {library}, which cannot be found; set LD_LIBRARY_PATH, or list files by name"
                for library, needed_by in link_map.missing
            )
        )
    return [program, *link_map.libraries]
