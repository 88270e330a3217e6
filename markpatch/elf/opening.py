"""From a path to the ELF files in it: one, or an archive's members."""

import os
from collections.abc import Iterator

from markpatch.elf.file import DEBUG_FILE, Contents, ElfFile, map_file
from markpatch.elf.headers import ET_REL, read_header
from markpatch.elf.objects import ObjectFile
from markpatch.errors import BadFileError, RefusedError

_ARCHIVE, _THIN_ARCHIVE = b"!<arch>\n", b"!<thin>\n"
_MEMBER_HEADER = 60
_INDEXES = (b"/", b"/SYM64/", b"__.SYMDEF", b"__.SYMDEF SORTED")


def open_all(path: str) -> Iterator[ElfFile]:
    """The file itself, or each ELF member of an archive."""
    data, _ = map_file(path)
    if data[:8] not in (_ARCHIVE, _THIN_ARCHIVE):
        yield _parse(path, data)
        return
    for name, contents in _members(path, data):
        if contents[:4] in (b"\x7fELF", b"BC\xc0\xde"):  # archives may hold other files as well
            yield _parse(f"{path}({name})", contents)


def open_linked(path: str) -> tuple[ElfFile, os.stat_result]:
    """An executable or shared library, for the jobs that need final addresses."""
    data, status = map_file(path)
    if data[:8] in (_ARCHIVE, _THIN_ARCHIVE) or read_header(path, data[:64]).type == ET_REL:
        raise RefusedError(f"{path}: an object file or archive can only be listed; link it first")
    elf = ElfFile(path, data)
    if elf.is_debug_file:
        raise BadFileError(f"{path}: {DEBUG_FILE}")
    return elf, status


def _parse(path: str, data: Contents) -> ElfFile:
    return ObjectFile(path, data) if read_header(path, data[:64]).type == ET_REL else ElfFile(path, data)


def _members(path: str, data: Contents) -> Iterator[tuple[str, Contents]]:
    long_names = b""
    at = len(_ARCHIVE)
    while at < len(data):
        header = data[at : at + _MEMBER_HEADER]
        if header[58:] != b"`\n" or not header[48:58].strip().isdigit():
            raise BadFileError(f"{path}: truncated or corrupt: no archive member at offset {at}")
        name, size = header[:16].rstrip(), int(header[48:58])
        at += _MEMBER_HEADER
        is_table = name in _INDEXES or name == b"//"
        stored = size if is_table or data[:8] == _ARCHIVE else 0
        if at + stored > len(data):
            raise BadFileError(f"{path}: truncated: the file ends inside an archive member")
        contents = data[at : at + stored]
        at += stored + stored % 2
        if name == b"//":
            long_names = contents
        if is_table:
            continue
        if name.startswith(b"#1/") and name[3:].isdigit():  # BSD: the name precedes the contents
            name, contents = contents[: int(name[3:])], contents[int(name[3:]) :]
        elif name.startswith(b"/") and name[1:].isdigit():
            name = long_names[int(name[1:]) :].partition(b"\n")[0]
        text = os.fsdecode(name.partition(b"\0")[0].removesuffix(b"/"))
        if data[:8] == _THIN_ARCHIVE:
            yield text, map_file(os.path.join(os.path.dirname(path), text))[0]
        else:
            yield text, contents
