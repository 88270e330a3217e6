"""Tells a source line, such as `store.c:42`, from the other ways to name a place."""


def source_line(text: str) -> tuple[str, int] | None:
    """Return the file and the number of a line, or None if the text is not FILE:NUMBER."""
    file, _, number = text.rpartition(":")
    is_number = number.isascii() and number.isdigit() and len(number) < 10
    return (file, int(number)) if file and is_number and not file.endswith(":") else None
