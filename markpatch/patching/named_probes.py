"""Finds the function that `--probe` names, and checks that a marker can call it."""

from markpatch.arch import ISAS
from markpatch.elf.image import Image
from markpatch.elf.symbols import STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, Symbol
from markpatch.errors import RefusedError
from markpatch.model import Import, Pointer


def _definitions(image: Image, name: str) -> list[Symbol]:
    """Return the symbols of a name, also with the suffixes that LTO adds. Any other suffix means a new signature."""
    return [
        symbol
        for symbol in image.symbols.starting_with(name.encode(errors="replace"))
        if symbol.name[len(name) :].partition("@")[0] == ""
        or symbol.name[len(name) :].startswith((".lto_priv.", ".llvm."))
    ]


def find_probe(image: Image, name: str) -> Pointer:
    """Return the pointer to an image's function of some name. Raises RefusedError if it cannot be a probe."""
    symbols = _definitions(image, name) if name else []
    defined = {symbol.value: symbol for symbol in symbols if symbol.is_defined}
    if not defined:
        if symbols:
            return Import(name)
        raise RefusedError(
            f"{image.path}: no function '{name}' to use as a probe; the file must be unstripped or have its debug "
            "file, and an uncalled probe needs __attribute__((used, retain))"
        )
    if len(defined) > 1:
        raise RefusedError(f"{image.path}: {len(defined)} functions are named '{name}'; give the probe its own name")
    (symbol,) = defined.values()
    address = image.code_address(symbol.value)
    if symbol.type == STT_GNU_IFUNC:
        raise RefusedError(f"{image.path}: '{name}' is chosen at start-up (an IFUNC), so it cannot be a probe")
    if symbol.type not in (STT_FUNC, STT_NOTYPE) or not image.is_code(address):
        raise RefusedError(f"{image.path}: '{name}' is not a function, so it cannot be a probe")
    isa, pads = ISAS[image.isa_at(address)], image.architecture.landing_pads
    if symbol.type == STT_NOTYPE and isa.mode_bit:
        kind = f"a {isa.name.capitalize()} label"
        raise RefusedError(f"{image.path}: '{name}' is {kind}, not a function, so it cannot be a probe")
    if pads and image.needs_landing_pads and image.read_up_to(address, 4) not in pads.for_calls:
        raise RefusedError(
            f"{image.path}: '{name}' has no {pads.name} landing pad, so calling it through a pointer "
            "would crash; make it non-static"
        )
    return symbol.value
