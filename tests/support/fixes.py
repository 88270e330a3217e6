"""Builds programs and fixes from text, patches the one with the other, and runs the result."""

import markpatch
from support.tools import build_text, run


def fix_object(directory, text, *flags, name="fix", suffix=".c", **options):
    """Compile a fix to an object file with debug information, unless the flags say otherwise."""
    built = build_text(directory, text, "-O2", "-g", "-fPIC", "-c", *flags, name=name, suffix=suffix, **options)
    return built.replace(directory / f"{name}.o")


def fixed(program, *fixes, **options):
    """Write a copy of a program with some fixes in it, and return its path."""
    output = program.with_name(f"{program.name}.fixed")
    markpatch.patch(program, fixes=fixes, output=output, **options)
    return output


def output_of(program, *arguments, isa="x86_64", **options):
    """Run a program that must succeed, and return what it prints."""
    result = run(program, *arguments, isa=isa, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout
