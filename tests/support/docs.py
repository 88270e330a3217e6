"""The commands in the documentation, and what it says that they print."""

import re

from support.tools import ROOT

BLOCK = re.compile(r"^```(sh|python|make)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# A comment that looks like an event or a program's answer says what its command prints.
_OUTPUT = re.compile(r"# ((?:req_\w+|python:\w+|log|order|reply|\w+:(?:entry|return)|\w+\.c:\d+): .*|total \d.*)")


def missing_output(script, result):
    """Return what the comments of a script promise, and its completed process has not printed."""
    return [expected for expected in _OUTPUT.findall(script) if expected not in result.stdout + result.stderr]


def first_screen():
    """Return the README's commands that follow the install."""
    return BLOCK.findall((ROOT / "README.md").read_text())[1][1]
