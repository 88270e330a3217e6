"""The exceptions that markpatch raises. Every expected failure is a MarkpatchError, raised before any change."""


class MarkpatchError(Exception):
    """The job could not be done. The message names the thing, the cause and the way out."""

    def lines(self) -> list[str]:
        """Return one message for each cause of the failure. There may be several."""
        return [str(argument) for argument in self.args]

    def __str__(self) -> str:
        return "\n".join(self.lines())


class BadFileError(MarkpatchError):
    """A file cannot be read, is damaged, or is of a kind that markpatch does not handle."""


class NoSuchMarkerError(MarkpatchError):
    """A pattern matches no marker."""


class RefusedError(MarkpatchError):
    """The change is understood, but cannot be made safely."""


class WriteError(MarkpatchError):
    """The output could not be written."""
