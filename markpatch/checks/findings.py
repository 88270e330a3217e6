"""The table of audit rules, and the findings that they report."""

from collections.abc import Iterable
from typing import Literal

from markpatch.arch.neutral import Instruction
from markpatch.classes import NamedTuple, dataclass
from markpatch.elf.image import Image
from markpatch.model import IsaName, Site
from markpatch.names import function_name

Severity = Literal["error", "warning", "note"]


class Rule(NamedTuple):
    """A rule's default severity and texts. A finding may override them."""

    severity: Severity
    summary: str
    consequence: str
    fix: str


_DECLARE = "declare each slot `static void *volatile` with __attribute__((used, retain)), or use MARK"
RULES = {
    "slots-missing": Rule(
        "error", "A label has no slots, or an incomplete set", "The marker cannot be switched on", _DECLARE
    ),
    "dispatch-folded": Rule(
        "error", "No jump or call takes its target from the slot", "Writing the slot does nothing", _DECLARE
    ),
    "dispatch-hoisted": Rule(
        "error",
        "The slot is loaded outside the loop that jumps through it",
        "A loop that is already running misses a switch, and can call a probe that was removed",
        "declare the slot itself volatile: `void *volatile`",
    ),
    "label-adrift": Rule(
        "warning",
        "The label is not at its marker's jump",
        "A debugger or uprobe at the label stops at another moment than the marker fires",
        "emit the label and the jump in one asm statement, as MARK does",
    ),
    "label-unbound": Rule(
        "note",
        "The label has no operands",
        "A debugger or uprobe at the label cannot rely on finding the marker's values",
        "build with MARK_USDT, which records where each value is",
    ),
    "slot-misaligned": Rule(
        "error",
        "A slot is not naturally aligned",
        "A store to it can tear, and another thread then jumps to half of each address",
        "align the slot to the size of a pointer; do not put it in a packed structure",
    ),
    "slot-readonly": Rule(
        "error",
        "A slot that a loader must write is read-only at run time",
        "The loader's store faults",
        "do not declare the slot const, and keep it in a writable section outside RELRO; in a kernel module, "
        "do not give it __attribute__((retain))",
    ),
    "bad-target": Rule(
        "error",
        "A site leads to an address that cannot be jumped to",
        "The program crashes or runs the wrong code when the site goes there",
        "make each target a label in the marker's own function, with the landing pad that the build requires",
    ),
    "site-corrupt": Rule(
        "error",
        "A site is neither off nor on, or its code is gone",
        "The site cannot be switched, and a tracer that writes to it would damage the program",
        "rebuild the file, and check any tool that rewrites it after the link",
    ),
    "format-conflict": Rule(
        "error",
        "One name has different formats",
        "A probe written for one format misreads the arguments of the other",
        "give the uses the same format, or different names",
    ),
    "name-conflict": Rule(
        "error",
        "A marker and a flag have the same name",
        "Neither can be switched or traced by that name",
        "give them different names",
    ),
    "flag-split": Rule(
        "error",
        "A flag is on at some of its sites and off at others",
        "The program runs a mixture of the code for both states",
        "run `markpatch enable` or `markpatch disable` on the linked file, and not on only some of its objects",
    ),
    "left-enabled": Rule(
        "warning",
        "The file ships with the marker or the flag on",
        "Every run calls the probe",
        "run `markpatch disable` before releasing, or pass --ignore left-enabled",
    ),
    "marker-missing": Rule(
        "error",
        "No marker matches a pattern that is required",
        "Whatever traces it sees nothing",
        "check that its code is linked in, and that the build does not define MARK_DISABLE",
    ),
    "install-unordered": Rule(
        "error",
        "Another CPU can see the _jump_over store before the _call store",
        "The marker can call the old probe, usually the empty function, so hits are lost",
        "make the _jump_over store a release store, or run `markpatch fence`",
    ),
    "remove-unordered": Rule(
        "error",
        "Another CPU can see _call reset before _jump_over is",
        "The marker can still look on but call the empty function, so its last hits are lost",
        "make the _call store a release store, or run `markpatch fence`",
    ),
    "reader-unordered": Rule(
        "error",
        "The site's load of _call is not ordered after its load of _jump_over, or before the probe's loads",
        "A site that sees the marker on can still load the old probe, so hits are lost",
        "put an acquire barrier before and after the load of _call, or run `markpatch fence`",
    ),
    "restore-saved": Rule(
        "warning",
        "A loader restores a saved _jump_over value",
        "Unless loaders leave in reverse order, the marker is switched off under another loader, or left on",
        "keep one list of probes for each marker, as mark_attach does",
    ),
    "undecided": Rule(
        "note",
        "The analysis could not decide",
        "A fault of that kind would go unreported",
        "read the code with `markpatch show`",
    ),
}


class Repair(NamedTuple):
    """Two memory accesses that `fence` can order by putting a barrier between them."""

    accesses: Literal["loads", "stores"]
    first: int  # the addresses of the two instructions
    second: int
    isa: IsaName
    after_first: bool  # whether the barrier goes just after the first, or else just before the second
    leading_half: int = 0  # where both are one instruction, which of its two stores must come first


@dataclass(frozen=True, slots=True)
class Evidence:
    """An instruction that a finding is about."""

    address: int
    text: str


@dataclass(frozen=True, slots=True)
class Finding:
    """One error, warning or note that the audit reports for a file."""

    rule: str
    severity: Severity
    path: str
    marker: str | None
    function: str | None
    address: int | None
    message: str
    file: str | None
    line: int | None
    instructions: tuple[Evidence, ...]
    consequence: str
    fix: str
    repair: Repair | None = None  # set if `fence` may be able to fix it
    count: int = 1  # the number of equal notes that this one stands for
    in_baseline: bool = False

    def fails(self, strict: bool = False) -> bool:
        """Return whether the finding fails the audit. With `strict`, so does a check that could not be made."""
        return not self.in_baseline and (self.severity != "note" or (strict and self.rule == "undecided"))


class Reporter:
    """Creates the findings for one file."""

    def __init__(self, image: Image) -> None:
        self._image = image

    def __call__(
        self,
        rule: str,
        marker: str | None,
        where: Site | int | None,
        message: str,
        instructions: Iterable[Instruction] = (),
        *,
        severity: Severity | None = None,
        consequence: str | None = None,
        fix: str | None = None,
        repair: Repair | None = None,
    ) -> Finding:
        """Return a finding of a rule, at a site or an address. The keyword arguments override the rule's defaults."""
        image, standard = self._image, RULES[rule]
        address = where.address if isinstance(where, Site) else where
        source = (where.file, where.line) if isinstance(where, Site) and where.file else None
        holder = image.symbols.function_at(where) if isinstance(where, int) else None
        function = where.function if isinstance(where, Site) else function_name(holder.name if holder else None)
        evidence = tuple(dict.fromkeys(Evidence(instruction.address, instruction.text) for instruction in instructions))
        return Finding(
            rule,
            severity or standard.severity,
            image.path,
            marker,
            function,
            address,
            message,
            source[0] if source else None,
            source[1] if source else None,
            evidence,
            consequence or standard.consequence,
            fix or standard.fix,
            repair,
        )

    def undecided(self, check: str, marker: str | None, where: Site | int | None, why: str) -> Finding:
        """Return a note that a check could not be made, and why."""
        return self("undecided", marker, where, f"{check} could not be checked: {why}")
