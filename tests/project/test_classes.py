"""markpatch.classes makes classes that behave as those of the standard library do."""

import copy
import dataclasses
import inspect
import pickle
import typing

import pytest

import markpatch
from markpatch import classes
from markpatch.model import ExternalPointer, Import, Semaphore


def outcome(action, *arguments):
    try:
        return repr(action(*arguments))
    except Exception as error:
        return type(error)


def test_a_named_tuple_behaves_as_the_standard_one():
    def define(base):
        class Span(base):
            start: int
            end: int = 9

            @property
            def size(self):
                return self.end - self.start

        return Span

    actions = [
        lambda span: (span(1), span(end=3, start=2).size, span(1) == (1, 9), hash(span(1)), span(1)._asdict()),
        lambda span: (span._fields, span._field_defaults, span.__match_args__, span._make([4, 5])._replace(end=6)),
        lambda span: (list(inspect.signature(span).parameters), copy.deepcopy(span(1))),
        lambda span: span(),
        lambda span: span(1, 2, 3),
        lambda span: span._make([1]),
        lambda span: setattr(span(1), "start", 2),
        lambda span: setattr(span(1), "other", 2),
    ]
    ours, standard = define(classes.NamedTuple), define(typing.NamedTuple)
    assert [outcome(action, ours) for action in actions] == [outcome(action, standard) for action in actions]
    with pytest.raises(ValueError, match="other"):
        ours(1)._replace(other=2)


def test_a_named_tuple_refuses_a_gap_in_its_defaults():
    with pytest.raises(TypeError, match="follows one that has a default"):

        class Gap(classes.NamedTuple):
            start: int = 0
            end: int


def test_a_dataclass_behaves_as_the_standard_one_with_every_option():
    def define(maker, options):
        @maker.dataclass(**options)
        class Base:
            name: str
            size: int = 4

        @maker.dataclass(**options)
        class Derived(Base):
            parts: tuple = maker.field(default_factory=tuple)
            _: maker.KW_ONLY
            flag: bool = False

        return Derived

    actions = [
        lambda made, _: (made("a"), made("a", 1, (2,), flag=True), made.__match_args__),
        lambda made, _: (made("a") == made("a"), made("a") == made("b"), made("a") == made.__base__("a")),
        lambda made, _: len({made("a"), made("a"), made("b")}),
        lambda made, _: made("a", 1, (), True),
        lambda made, _: made("a", name="b"),
        lambda made, _: made(size=1),
        lambda made, _: [made("a", flag=count) for count in range(100)],  # The later ones have a compiled `__init__`.
        lambda made, _: setattr(made("a"), "size", 5),
        lambda made, _: delattr(made("a"), "size"),
        lambda made, _: (hasattr(made("a"), "__dict__"), copy.copy(made("a", 7))),
        lambda made, _: (dataclasses.asdict(made("a")), dataclasses.replace(made("a"), size=1)),
        lambda made, _: [(each.name, each.type, each.default, each.kw_only) for each in dataclasses.fields(made)],
        lambda made, maker: maker.replace(made("a", flag=True), size=2),
        lambda made, maker: maker.replace(made("a"), other=2),
    ]
    for frozen in (False, True):
        for extra in ({}, {"slots": True}, {"eq": False}, {"unsafe_hash": True}):
            ours, standard = (
                [outcome(action, define(maker, {"frozen": frozen, **extra}), maker) for action in actions]
                for maker in (classes, dataclasses)
            )
            assert ours == standard, (frozen, extra)


def test_the_public_results_are_frozen_dataclasses_that_can_be_pickled_and_extended():
    site = markpatch.Site(16, "aarch64", "off", usdt=markpatch.Usdt(None, (), 0))
    marker = markpatch.Marker("name", "usdt", (site,), semaphores=(Semaphore(1, 2),))
    edit = markpatch.Edit("name", 16, 0, b"a", b"b", "before", "after")
    for value in (marker, edit, ExternalPointer.at(5)):
        assert dataclasses.is_dataclass(value)
        assert pickle.loads(pickle.dumps(value)) == value
    with pytest.raises(dataclasses.FrozenInstanceError):
        marker.name = "other"

    @dataclasses.dataclass(frozen=True)
    class Versioned(Import):
        version: int

    assert dataclasses.astuple(Versioned("name", 2)) == ("name", 2)
    assert repr(Versioned("name", 2)).endswith("Versioned(name='name', version=2)")
