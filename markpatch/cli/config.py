"""`markpatch config` prints what a build needs to find markpatch.h."""

import argparse

import markpatch
from markpatch.cli.common.options import Verbs


def register(verbs: Verbs) -> None:
    """Add `config` to the command line."""
    parser = verbs.add_parser(
        "config", help="print what a build needs to find markpatch.h", epilog="example: markpatch config --cflags"
    )
    wanted = parser.add_mutually_exclusive_group(required=True)
    wanted.add_argument("--cflags", action="store_true", help="the options for the compiler")
    wanted.add_argument("--cmake-dir", action="store_true", help="the value for CMake's markpatch_DIR")
    wanted.add_argument("--pkgconfig-dir", action="store_true", help="the directory to put in PKG_CONFIG_PATH")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    if arguments.cflags:
        print(*markpatch.cflags())
    else:
        print(markpatch.cmake_dir() if arguments.cmake_dir else markpatch.pkgconfig_dir())
    return 0
