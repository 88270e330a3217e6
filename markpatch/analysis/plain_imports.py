"""Knows which registers the commonest functions of the C library take and give.

Any other import may take every argument register, and fill every result register.
"""

from markpatch.arch import ISAS
from markpatch.arch.code import SCRATCH
from markpatch.arch.scratch import Registers
from markpatch.model import IsaName

# Each returns at most one word, as an integer or a pointer. By how many such arguments they take, or None for `...`:
_NAMES = {
    0: "__errno_location abort clock getpid rand random",
    1: "atoi atol close exit fclose fflush free getenv malloc putchar puts sleep srand strlen time usleep",
    2: "calloc clock_gettime fopen fputc fputs getrusage gettimeofday nanosleep putc realloc strchr strcmp strcpy",
    3: "__isoc23_strtol __isoc23_strtoul memcmp memcpy memmove memset read strncmp strncpy strtol strtoul write",
    4: "fread fwrite",
    None: "__fprintf_chk __printf_chk __snprintf_chk fprintf printf snprintf sprintf syslog",
}
_ARGUMENT_COUNTS = {name: count for count, names in _NAMES.items() for name in names.split()}


def is_plain_import(name: str | None) -> bool:
    """Return whether an import is one of those that are known here."""
    return name in _ARGUMENT_COUNTS


def arguments_of(isa: IsaName, name: str | None) -> Registers:
    """Return the scratch registers in which an import may take arguments."""
    count, possible = _ARGUMENT_COUNTS.get(name or ""), SCRATCH[isa].arguments
    return possible if count is None else possible.intersection(ISAS[isa].argument_registers[:count])


def results_of(isa: IsaName, name: str | None) -> Registers:
    """Return the scratch registers in which an import may return its result."""
    return Registers([ISAS[isa].result_register]) if name in _ARGUMENT_COUNTS else SCRATCH[isa].results
