"""Assembles text with keystone, and trusts only what capstone decodes back.

keystone cannot be installed on Arm or musl hosts, so only `patch` needs it. The encoders take their fixed instructions
from each folder's assembled.json. To add one there, give it an empty value and run `python -m
markpatch.arch.assembler`.

keystone reports no error when it wraps a far target, and it mis-encodes some instructions that are relative to the
program counter. So it is never given a real address: an instruction that holds one is a template, which an encoder
fills in.
"""

import contextlib
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from markpatch.arch.code import ENCODERS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.errors import RefusedError
from markpatch.model import IsaName

if TYPE_CHECKING:
    import subprocess

_NO_KEYSTONE = (
    "assembling needs keystone, which this host does not have; install it with `pip install keystone-engine`, or "
    "where it has no build, as on Arm and musl, patch the file on another host"
)


class Assembler:
    """A connection to keystone, which runs in a process of its own from the first use on."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        """`cleanup` is given the process, to end it."""
        self._cleanup = cleanup

    @functools.cached_property
    def _worker(self) -> "subprocess.Popen[str]":
        """keystone's process. Raises RefusedError on a host without keystone."""
        import subprocess

        if importlib.util.find_spec("keystone") is None:
            raise RefusedError(_NO_KEYSTONE)
        script = os.path.join(os.path.dirname(__file__), "keystone_worker.py")
        command, pipe = [sys.executable, "-P", script], subprocess.PIPE
        worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, errors="replace")
        self._cleanup.enter_context(worker)
        assert worker.stdout and worker.stderr
        if not worker.stdout.readline():
            raise RefusedError(f"{_NO_KEYSTONE} ({worker.stderr.read().strip().rpartition(chr(10))[2]})")
        return worker

    def start(self) -> None:
        """Start keystone now, unless it runs already. Raises RefusedError on a host without it."""
        _ = self._worker

    def assemble(self, isa: IsaName, text: str) -> bytes:
        """Assemble some text at address 0, and return keystone's bytes unchecked. They may be empty."""
        worker = self._worker
        assert worker.stdin and worker.stdout and worker.stderr
        if worker.returncode is not None:
            raise CannotEncodeError("keystone has given up, over an earlier statement")
        print(json.dumps([*ENCODERS[isa].keystone_settings, text]), file=worker.stdin, flush=True)
        answer = worker.stdout.readline()
        code, error = json.loads(answer) if answer else ("", worker.stderr.read().strip() or "keystone cannot parse it")
        if not answer:
            worker.wait()
        if error:
            raise CannotEncodeError(error.partition(" (KS_ERR")[0].removeprefix("LLVM ERROR: ").lower())
        return bytes.fromhex(code)

    def fixed(self, isa: IsaName, text: str) -> bytes:
        """Assemble one instruction that does not depend on its address. It must be spelled as capstone spells it."""
        return ENCODERS[isa].reading_as(self.assemble(isa, text), text)


@contextlib.contextmanager
def start_assembler() -> Iterator[Assembler]:
    """Give an assembler for the length of a `with` block. It costs nothing, and needs no keystone, until it is used."""
    with contextlib.ExitStack() as cleanup:
        yield Assembler(cleanup)


def rewrite_tables() -> None:
    """Assemble every instruction in the assembled.json files again, and rewrite those files."""
    from pathlib import Path

    with start_assembler() as assembler:
        for path in {Path(encoder.table_path) for encoder in ENCODERS.values()}:
            tables = json.loads(path.read_text())
            current = {isa: {text: assembler.fixed(isa, text).hex() for text in table} for isa, table in tables.items()}
            path.write_text(json.dumps(current, indent=2) + "\n")


if __name__ == "__main__":
    rewrite_tables()
