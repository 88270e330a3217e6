"""What patching needs of whatever it changes. markpatch.targets has linked files, object files and processes."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from markpatch.arch.cfi import FrameRules
from markpatch.elf.file import ElfFile
from markpatch.elf.image import Image
from markpatch.model import Edit, Marker, Pointer
from markpatch.patching.functions import find_probe
from markpatch.patching.relocations import Code
from markpatch.patching.steps import Step
from markpatch.probes.usdt import Declaration


class Announcement(NamedTuple):
    """What added code needs to tell a runtime of its module, as that is loaded and unloaded."""

    iterate_slot: int | None  # a word that will hold the address of dl_iterate_phdr; a program needs none
    next_init: int | None  # the module's own functions, which the added ones must call
    next_fini: int | None


class CodeSpace(abc.ABC):
    """Space for trampolines, within a jump's reach of an image. Addresses are final once they are given out."""

    @abc.abstractmethod
    def next_address(self, align: int = 16) -> int:
        """Where `add_code` will put its next bytes."""

    @abc.abstractmethod
    def add_code(self, data: bytes, align: int = 16) -> int:
        """Add bytes that can be read and executed. Returns their address."""

    @abc.abstractmethod
    def code_at(self, address: int, size: int) -> bytes:
        """Bytes that were given to `add_code`."""

    @abc.abstractmethod
    def rewrite_code(self, address: int, data: bytes) -> None:
        """Overwrite bytes that were given to `add_code`."""

    @abc.abstractmethod
    def add_frame(self, frame: FrameRules) -> None:
        """Let unwinders pass through some added code."""

    @abc.abstractmethod
    def add_relay(self, frame: FrameRules, code: bytes) -> None:
        """Let unwinders pass through a long jump that lies among the image's own code, for a short one to reach."""

    def load_bias(self, elf: ElfFile) -> int | None:
        """Return what loading adds to the image's addresses, or None if that is not known yet."""
        return None if elf.is_position_independent else 0

    @abc.abstractmethod
    def add_symbol(self, name: str, pointer: int, size: int) -> None:
        """Name a function in the added code. `pointer` has its mode bit."""

    def take(self, code: Code) -> bytes:
        """Keep the relocations of some code that is going to be added, and return its bytes."""
        assert not code.links  # only an object file has any
        return code.data


class ScratchRegion(CodeSpace):
    """Space for all that a probe needs, data included."""

    data_address: int  # of the writable bytes that were asked for

    @abc.abstractmethod
    def write_data(self, address: int, data: bytes) -> None:
        """Give some of the writable bytes their first values."""

    @abc.abstractmethod
    def add_note(self, type: int, contents: Callable[[int], bytes]) -> None:
        """Add a note, made from its contents' address. markpatch_next_note wants the format in its first word."""

    @abc.abstractmethod
    def announcement(self) -> Announcement | None:
        """None if the image need not announce itself."""

    @abc.abstractmethod
    def run_at_load(self, init: int, fini: int) -> None:
        """Have these added functions make the announcement."""


class Patch(NamedTuple):
    """Steps for one image that belong together, in an order that is safe in a running program."""

    image: Image
    steps: Sequence[Step]
    names: Sequence[str] = ()  # of the markers that it is for
    planned_from: Marker | None = None  # the marker whose state the steps depend on
    changed: Sequence[str] | None = None  # those of `names` that the steps switch, if not all
    moves: Mapping[int, int] | None = None  # where threads must go on instead; given if all threads must be stopped


class ProbePatch(NamedTuple):
    """The switching of some probes that have no sites in the file."""

    patch: Patch
    refusals: dict[str, str]  # by the name of a probe that is left out
    notices: list[str]


class Committed(NamedTuple):
    """What a target did, or in a dry run would do."""

    edits: list[Edit]
    changed: set[str]  # the names of the patches that had any effect
    notices: list[str]
    libraries: Sequence[str] = ()  # that it now loads at start, and did not before


class Target(abc.ABC):
    """A program to change."""

    name: str  # for messages
    is_running: bool

    @abc.abstractmethod
    def images(self) -> Sequence[Image]:
        """Its executable or library, and any others that it has loaded."""

    @abc.abstractmethod
    def why_no_markers(self) -> str:
        """What to say if none of its images has a marker."""

    def find_probe(self, image: Image, name: str) -> Pointer:
        """The function of this name, for an image's markers to call."""
        return find_probe(image, name)

    @abc.abstractmethod
    def code_room(self, image: Image, near: int) -> CodeSpace:
        """Room for a trampoline that stands for the code at an address of an image."""

    @abc.abstractmethod
    def switch_probes(
        self, image: Image, markers: Sequence[Marker], probes: Sequence[Declaration], on: bool, function: Pointer | None
    ) -> ProbePatch:
        """Plan to switch probes that only notes describe. `markers` are all of the image's."""

    @abc.abstractmethod
    def commit(self, patches: Sequence[Patch]) -> Committed:
        """Carry out all the steps and fill the room, or else raise and change nothing."""
