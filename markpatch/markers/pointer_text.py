"""Formats pointers for messages."""

from markpatch.elf.image import Image
from markpatch.model import Import, Pointer


def describe_pointer(image: Image, pointer: Pointer) -> str:
    """Return a pointer as text, such as `0x1139 <main+0x10>`."""
    if isinstance(pointer, Import):
        return f"<{pointer.name}>"
    address = image.code_address(pointer)
    function = image.symbols.function_at(address)
    if function is None:
        return f"{image.public_address(pointer):#x}"
    offset = f"+{address - function.start:#x}" if address != function.start else ""
    return f"{image.public_address(pointer):#x} <{function.name}{offset}>"
