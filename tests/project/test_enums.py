"""Our enumerations behave as the standard library's do."""

import copy
import enum
import pickle

import pytest

from markpatch import enums
from markpatch.arch.neutral import Transfer
from markpatch.probes.probe import ProbeKind


def observed(module, base):
    class Colour(getattr(module, base)):
        NONE = 0
        RED = module.auto()
        BLUE = 7
        GREEN = module.auto()
        NAVY = 7

        def __init__(self, value):
            self.double = 2 * value

        @property
        def is_red(self):
            return self is Colour.RED

    members = [(each.name, each.double, each.is_red, bool(each), repr(each), str(each), f"{each}") for each in Colour]
    found = [each.value for each in (Colour(7), Colour(Colour.RED), Colour["NAVY"], *reversed(Colour))]
    with pytest.raises(ValueError, match="3 is not a valid"):
        Colour(3)
    with pytest.raises(KeyError):
        Colour["PINK"]
    return members, found, len(Colour), Colour.BLUE == 7, 7 in {Colour.BLUE}, isinstance(Colour.RED, Colour)


@pytest.mark.parametrize("base", ["Enum", "IntEnum"])
def test_members_are_as_in_the_standard_library(base):
    assert observed(enums, base) == observed(enum, base)


def test_a_copy_is_the_member_itself():
    for member in (*Transfer, *ProbeKind):
        assert pickle.loads(pickle.dumps(member)) is copy.deepcopy(member) is member
