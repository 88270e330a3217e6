"""Builds of fixtures/loader."""

from support.tools import FIXTURES, build

SOURCES = FIXTURES / "loader"
OUTPUT = "11\n20 bytes\n21\n31\n"
MODES = {
    "pie": ["-fPIE", "-pie"],
    "nopie": ["-fno-pie", "-no-pie"],
    "static": ["-fno-pie", "-static"],
    "staticpie": ["-fPIE", "-static-pie"],
    "shared": ["-fPIC"],
}


def loader_library(directory, *flags, **options):
    """Build the loader as a shared library."""
    return build(directory / "libloader.so", SOURCES / "loader.c", "-shared", "-fPIC", *flags, **options)


def loader_program(directory, mode, *flags, **options):
    """Build a site and its loader. Returns the program, and then any libraries."""
    flags = *flags, *MODES[mode], "-DCLASSIC=1", "-DCLASSIC_UNORDERED"
    parts = [SOURCES / "site.c", SOURCES / "loader.c"]
    if mode == "shared":
        parts = [build(directory / f"lib{part.stem}.so", part, "-shared", *flags, **options) for part in parts]
    if "static" in mode:
        parts = [SOURCES / "padding.c", *parts, SOURCES / "padding.c"]
    program = build(directory / "program", SOURCES / "main.c", "-Wl,--no-as-needed", *parts, *flags, **options)
    return [program, *(parts if mode == "shared" else [])]
