"""Takes a named patch out of a stored file, linked or not.

The patch's record says which bytes to put back, and that is enough for the program to run as before. The undo record
does better as long as it fits: it also takes away the added code, and gives back the earlier file byte for byte.
"""

from collections.abc import Callable, Sequence

from markpatch.classes import NamedTuple
from markpatch.elf.file import Contents, ElfFile
from markpatch.elf.patch_records import PatchRecord, RecordNote, patch_records, stored_records
from markpatch.errors import RefusedError
from markpatch.patching.steps import SetBytes, Step
from markpatch.targets.file.undo_record import restored, split_off_record, undo_record

FileOpener = Callable[[str, Contents], ElfFile]  # parses a file, given its path and its bytes
RecordRemover = Callable[[ElfFile, RecordNote], bytes]  # returns a file with a patch's old bytes, and its note erased


class RevertedFile(NamedTuple):
    """A file from which a patch has been taken out."""

    data: bytes
    is_exact: bool  # whether nothing of the patch is left, or nothing will be once the later patches are out too


def without_patch(path: str, data: Contents, name: str, parse: FileOpener, remove: RecordRemover) -> RevertedFile:
    """Return a file without one of its patches. Raises RefusedError if something else has changed the same bytes.

    For each later patch, the result has an undo record that leads to a file without this one.
    """
    later: list[tuple[str, bytes]] = []  # newest first: a later patch, and the file that it made, with this one out
    while True:
        body, record = split_off_record(data)
        elf = parse(path, body)
        records = {stored.record.name: stored for stored in stored_records(elf)}
        if name not in records:
            raise elf.corrupt("its undo record does not agree with the records of its patches")
        check_intact(elf, records[name].record)
        earlier = restored(body, record)
        if earlier and earlier.patch == name:
            result = RevertedFile(earlier.data, True)
            break
        if earlier is None or earlier.patch not in records.keys() - dict(later).keys():
            result = RevertedFile(remove(elf, records[name]), records[name].is_in_padding)
            break
        later.append((earlier.patch, remove(elf, records[name])))
        data = earlier.data
    for patch, changed in reversed(later):
        record = undo_record(ElfFile(path, result.data), ElfFile(path, changed), patch)
        result = result._replace(data=changed + record)
    return result


def check_intact(elf: ElfFile, record: PatchRecord) -> None:
    """Raise RefusedError unless a file still has all the bytes that a patch wrote."""
    for write in record.writes:
        if elf.read_stored(write.address, len(write.new)) != write.new:
            raise RefusedError(
                f"{elf.path}: something has changed the bytes of the patch '{record.name}' at {write.address:#x}, "
                "as `fence` or `enable` may; start again from the original file"
            )


def check_leaves_branch_targets(elf: ElfFile, steps: Sequence[Step]) -> None:
    """Refuse steps of `fence` or `enable` that cover an instruction to which a named patch's old code has branched."""
    for record in patch_records(elf):
        for step in steps:
            if isinstance(step, SetBytes) and (address := record.branch_target_in(step.address, len(step.new))):
                raise RefusedError(
                    f"{elf.path}: {step.subject} would overwrite the instruction at {address:#x}, which the patch "
                    f"'{record.name}' needs; revert that patch first"
                )


def no_such_patch(where: str, name: str, names: Sequence[str]) -> RefusedError:
    """Return the error for a name that none of a target's patches has."""
    known = ", ".join(f"'{other}'" for other in dict.fromkeys(names))
    return RefusedError(f"{where}: has no patch named '{name}'; " + (f"it has {known}" if names else "it has none"))


def leftover_notice(path: str, name: str) -> str:
    """Return what to tell the user of a revert that is not exact."""
    return (
        f"{path}: has been rewritten since it got the patch '{name}', so what that added stays in the file, "
        "where nothing uses it"
    )
