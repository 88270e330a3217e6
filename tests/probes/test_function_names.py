"""A search for a few functions finds just what naming every function of the file finds."""

import random

import pytest
from support.tools import check, need

from markpatch.elf.opening import open_linked
from markpatch.names import bare_name
from markpatch.probes import function_names
from markpatch.probes.function_names import FunctionNames
from markpatch.tracing.function_selector import parse_function


@pytest.fixture(scope="module")
def library():
    need("g++")
    return open_linked(check("g++", "-print-file-name=libstdc++.so.6").strip())[0]


@pytest.fixture(scope="module")
def everything(library):
    return FunctionNames(library).all()


def test_each_identifier_that_is_searched_for_is_in_the_symbol(library, everything):
    assert len(everything) > 3000
    for name, functions in FunctionNames(library).plain_names().items():
        for identifier in function_names._spelled_identifiers(name):
            assert all(identifier in function.name for function in functions), (name, identifier)


def test_a_name_gives_all_its_functions(library, everything):
    for name in random.Random(1).sample(sorted(everything), 25):
        assert FunctionNames(library).named(name) == everything[name]


@pytest.mark.parametrize(
    "pattern",
    [
        *("std::ostream::flush", "std::locale::*", "*::operator<<", "*rator new*", "*ostrea?::pu[t]", "*::read"),
        *("*thunk to*", "__cxa_throw", "*char16_t*", "*6_t>::do_in(*", "*::~ios_base", "*(unsigned long)"),
    ],
)
def test_a_pattern_loses_no_function(library, everything, pattern):
    selector, names = parse_function(pattern), FunctionNames(library)
    found = {name: names.named(name) for name in names.matching(pattern)}
    assert found == {name: functions for name, functions in everything.items() if selector.takes_name(name)} != {}


def test_one_name_demangles_few_symbols(library, monkeypatch):
    demangled, traced_name = [], function_names.traced_name
    monkeypatch.setattr(function_names, "traced_name", lambda symbol: demangled.append(symbol) or traced_name(symbol))
    assert "std::ostream::flush" in map(bare_name, FunctionNames(library).matching("std::ostream::flush"))
    assert len(demangled) < 20
