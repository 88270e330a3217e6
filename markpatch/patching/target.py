"""The interface of whatever is patched. markpatch.targets implements it for files, objects and processes."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from markpatch.arch.cfi import FrameRules, FrameSeries, frames_of
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.image import Image
from markpatch.model import Edit, Marker, Pointer
from markpatch.patching.named_probes import find_probe
from markpatch.patching.relocations import Code
from markpatch.patching.steps import AddedCode, Step

if TYPE_CHECKING:
    from markpatch.probes.usdt import Declaration


class Announcement(NamedTuple):
    """What added code needs to tell a runtime of its module, as that is loaded and unloaded."""

    iterate_slot: int | None  # a pointer that will hold the address of dl_iterate_phdr; a program needs none
    next_init: int | None  # the module's own DT_INIT and DT_FINI functions, which the added ones must call
    next_fini: int | None


class CodeSpace(abc.ABC):
    """Space for trampolines, within a jump's reach of an image. Addresses are final once they are given out."""

    @abc.abstractmethod
    def next_address(self, align: int = 16) -> int:
        """Return the address at which `add_code` will put its next bytes."""

    @abc.abstractmethod
    def add_code(self, data: bytes, align: int = 16) -> int:
        """Add bytes that can be read and executed. Returns their address."""

    @abc.abstractmethod
    def code_at(self, address: int, size: int) -> bytes:
        """Return bytes that were given to `add_code`."""

    @abc.abstractmethod
    def rewrite_code(self, address: int, data: bytes) -> None:
        """Overwrite bytes that were given to `add_code`."""

    @abc.abstractmethod
    def add_frame(self, frame: FrameRules) -> None:
        """Let unwinders pass through some added code."""

    def add_frames(self, series: Iterable[FrameSeries]) -> None:
        """Let unwinders pass through many pieces of added code."""
        for frame in frames_of(series):
            self.add_frame(frame)

    @abc.abstractmethod
    def add_relay(self, frame: FrameRules, code: bytes) -> None:
        """Let unwinders pass through a relay: a long jump among the image's own code, which a short jump leads to."""

    def load_bias(self, elf: ElfFile) -> int | None:
        """Return what loading adds to the image's addresses, or None if that is not known yet."""
        return None if elf.is_position_independent else 0

    @abc.abstractmethod
    def add_symbol(self, name: str, pointer: int, size: int) -> None:
        """Name a function in the added code. `pointer` has its mode bit."""

    def add_symbols(self, names: Sequence[str], pointers: Sequence[int], sizes: Sequence[int]) -> None:
        """Name many functions in the added code."""
        for name, pointer, size in zip(names, pointers, sizes, strict=True):
            self.add_symbol(name, pointer, size)

    def added_symbols(self) -> Iterable[tuple[str, int, int]]:
        """Return the name, the pointer and the size of each function that has been added to a linked image."""
        return ()

    def take(self, code: Code) -> bytes:
        """Keep the relocations of some code that is going to be added, and return its bytes."""
        assert not code.relocations  # only an object file has any
        return code.data


class ScratchRegion(CodeSpace):
    """Space for all that a probe needs: code, writable data and notes."""

    data_address: int  # the start of the writable bytes that were asked for

    @abc.abstractmethod
    def write_data(self, address: int, data: bytes) -> None:
        """Give some of the writable bytes their first values."""

    @abc.abstractmethod
    def add_note(self, type: int, contents: Callable[[int], bytes]) -> None:
        """Add an ELF note. `contents` makes its bytes, given their address; they must start with the format number."""

    def import_function(self, name: str) -> int | None:
        """Return the address of a pointer that will lead to a library's function, or None if there can be none."""
        return None

    @abc.abstractmethod
    def announcement(self) -> Announcement | None:
        """Return how the image can tell a runtime that it is loaded, or None if it need not."""

    @abc.abstractmethod
    def run_at_load(self, init: int, fini: int) -> None:
        """Have two added functions run as the image is loaded and unloaded, so that they announce it."""


class Patch(NamedTuple):
    """Steps for one image that belong together, in an order that is safe in a running program."""

    image: Image
    steps: Sequence[Step]
    names: Sequence[str] = ()  # the markers or probes that it is for
    planned_from: Marker | None = None  # the marker whose state the steps depend on
    changed: Sequence[str] | None = None  # those of `names` that the steps switch, if not all
    moves: Mapping[int, int] | None = None  # old to new program counters; given if all threads must be stopped
    is_indivisible: bool = False  # whether a process must get it in all of its modules at one moment, as a flag's
    shown: Iterable[AddedCode] = ()  # for a linked file, more steps, which are made only once that has been written


class ProbePatch(NamedTuple):
    """The patch that switches some probes which have no marker sites, and what to tell the user about it."""

    patch: Patch
    refusals: dict[str, str]  # the message for each probe that is left out, by its name
    notices: list[str]


class Committed(NamedTuple):
    """What a target did, or in a dry run would do."""

    edits: list[Edit]
    changed: set[str]  # the names of the patches that had any effect
    notices: list[str]
    libraries: Sequence[str] = ()  # those that the program now loads at start, and did not before


class Target(abc.ABC):
    """A file, an object file or a process that is to be changed."""

    name: str  # for messages
    is_running: bool

    @abc.abstractmethod
    def images(self) -> Sequence[Image]:
        """Return the target's executable or library, or all the members or modules that it has."""

    @abc.abstractmethod
    def why_no_markers(self) -> str:
        """Return what to tell the user if none of the images has a marker."""

    def find_probe(self, image: Image, name: str) -> Pointer:
        """Return the function of a name, for an image's markers to call. Raises RefusedError."""
        return find_probe(image, name)

    @abc.abstractmethod
    def code_space(self, image: Image, near: int) -> CodeSpace:
        """Return space for the trampoline of the patch site at an address of an image."""

    @abc.abstractmethod
    def switch_probes(
        self,
        image: Image,
        markers: Sequence[Marker],
        probes: Sequence["Declaration"],
        on: bool,
        function: Pointer | None,
    ) -> ProbePatch:
        """Return the patch that switches some USDT probes, which call `function` or else print.

        `markers` must be all that the image has.
        """

    def add_print_guard(self, image: Image, markers: Sequence[Marker]) -> bool:
        """Give an image of a stored file the guard of probes/print_guard.py if it lacks that. Raises UnpatchableError.

        `markers` must be all that the image has. Returns whether `images` has changed.
        """
        return False

    @abc.abstractmethod
    def commit(self, patches: Sequence[Patch]) -> Committed:
        """Write the added code and carry out all the steps, or else raise and change nothing."""
