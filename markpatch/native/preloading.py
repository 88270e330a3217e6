"""Maps the disassembler's library on another processor, while Python still imports what will use it."""

import contextlib
import ctypes
import os
import threading

from markpatch.arch.capstone_library import LOADING_MODE, library_path


def preload_disassembler() -> None:
    """Start to map capstone. Whoever first needs it loads it as usual, and reports any failure.

    Its relocations take 2 ms. This calls `dlopen` itself, since `ctypes.CDLL` would hold the GIL for that time.
    """
    arguments = os.fsencode(library_path()), LOADING_MODE
    with contextlib.suppress(AttributeError, RuntimeError):  # Python is linked statically, or threads are short.
        threading.Thread(target=ctypes.CDLL(None).dlopen, args=arguments, name="markpatch-loading").start()
