"""Charges the length of a stop to the timeout of a select, pselect or ppoll that it has interrupted.

The kernel writes the time that is left into the caller's timeout, and starts the call again with that. It does not
count the time for which the thread stands still in between.
"""

import struct

from markpatch.arch.threads import Registers
from markpatch.elf.relocations import word_code
from markpatch.targets.process.modules import Process

# For each call: which argument is its timeout, and how many units of the timeout's second field make a second.
_TIMEOUTS = {"select": (4, 10**6), "pselect6": (4, 10**9), "ppoll": (2, 10**9)}


def timed_select(process: Process, registers: Registers) -> str | None:
    """Return the name of the call that the thread is about to start again, if it is a select or a ppoll."""
    rules = process.architecture.threads
    number = rules.restarted_call(registers, process.read)
    name = next((name for name, known in rules.sleep_numbers.items() if known == number), "")
    return name if name.removesuffix("_time64") in _TIMEOUTS else None


def shorten_timeout(process: Process, registers: Registers, name: str, seconds: float) -> None:
    """Take some seconds off the timeout of the call that `timed_select` has named."""
    index, units = _TIMEOUTS[name.removesuffix("_time64")]
    address = registers[process.architecture.threads.arguments[index]]
    layout = struct.Struct("<2" + word_code(8 if name.endswith("_time64") else process.architecture.pointer_size))
    mapping, data = process.mapping_at(address), process.read(address, layout.size)
    if mapping and "w" in mapping.permissions and len(data) == layout.size:
        whole, fraction = layout.unpack(data)
        left = whole * units + (fraction & 0xFFFFFFFF) - int(seconds * units)
        process.write(address, layout.pack(*divmod(max(left, 0), units)))
