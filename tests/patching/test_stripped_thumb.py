"""`patch` in a stripped Thumb program, where an odd address and the expected bytes stand in for a symbol."""

import pytest
from support.tools import binutil, build_text, check, cli, run

from markpatch.elf.opening import open_linked

TEXT = r"""#include <stdio.h>
__asm__(".text; .thumb; .syntax unified; .p2align 2; .type limit, %function; limit:"
        "narrow: movs r1, #64; wide: add.w r1, r1, #1000; adds r1, #1; adds r1, #1; adds r1, #1; cmp r0, #1; ite eq;"
        "conditional: moveq r0, r1; movne r0, #0; bx lr;"
        ".fill 80, 2, 0xf000; .type hidden, %function; hidden: cmp r0, #1; it ne; doubtful: movne r0, #7; bx lr");
int limit(int);
int main(int count, char **words) { (void)words; printf("%d\n", limit(count)); }"""


@pytest.fixture(scope="module")
def stripped(tmp_path_factory):
    """Return the stripped program, and the address of each label."""
    path = build_text(tmp_path_factory.mktemp("thumb"), TEXT, "-O2", isa="thumb")
    symbols = open_linked(str(path))[0].symbols
    labels = {name: symbols.named(name)[0].value for name in ("narrow", "wide", "conditional", "doubtful")}
    check(binutil("strip", "thumb"), "-o", path.with_name("stripped"), path)
    return path.with_name("stripped"), labels


def test_an_odd_address_with_its_bytes_is_patched(stripped, tmp_path):
    path, labels = stripped
    for label, expect, how, code, printed in [
        ("narrow", "40 21", "--replace", "movs r1, #16", 1019),
        ("wide", "01 f5 7a 71", "--replace", "add.w r1, r1, #2000", 2067),
        ("wide", "01 f5", "--insert", "adds r1, #5", 1072),
        ("conditional", "08 46", "--replace", "mov.w r0, #9", 9),
    ]:
        output = tmp_path / str(printed)
        result = cli("patch", path, "--at", labels[label] | 1, "--expect", expect, how, code, "-o", output)
        assert result.status == 0, result.err
        assert run(output, isa="thumb").stdout == f"{printed}\n"


def test_what_the_user_has_not_vouched_for_is_refused(stripped):
    path, labels = stripped
    for address, expect, why in [
        (labels["narrow"], ["--expect", "40 21"], "with its mode bit set"),
        (labels["narrow"] | 1, [], "and --expect"),
        (labels["narrow"] | 1, ["--expect", "41 21"], "were expected"),
        (labels["doubtful"] | 1, ["--expect", "07 20"], "whether it is in an IT block"),
    ]:
        result = cli("patch", path, "--at", address, *expect, "--replace", "nop", "--dry-run")
        assert (result.status, why in result.err) == (2, True), result.err
