"""Reads lines of the source files that debug information names."""

import contextlib
import functools
import os
import stat

_LARGEST_FILE, _LONGEST_LINE = 64 << 20, 200


class SourceText:
    """The source files of one program. A file that cannot be read has no lines."""

    def __init__(self, program: str) -> None:
        self._program = program
        self._lines_of = functools.cache(self._read)
        self.notices: list[str] = []

    def line(self, path: str, number: int) -> str | None:
        """Return the text of a line, without its indentation."""
        lines = self._lines_of(path)
        if not 0 < number <= len(lines):
            return None
        return lines[number - 1].strip().expandtabs(1).decode(errors="replace")[:_LONGEST_LINE]

    def _read(self, path: str) -> list[bytes]:
        """Return a file's lines. The program chooses the path, so only a regular file is opened."""
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode) or not 0 < status.st_size <= _LARGEST_FILE:
                return []
            if os.path.exists(self._program) and status.st_mtime > os.stat(self._program).st_mtime:
                self.notices.append(f"{path}: is newer than {self._program}, so its text is not shown")
                return []
            with open(path, "rb") as file:
                return file.read(status.st_size).splitlines()
        return []
