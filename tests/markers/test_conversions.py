"""Python's printf parser and C's read one table of cases alike, and so does the rule of who gets a hit."""

import itertools

import pytest
from support.tools import ROOT, build_text, check

from markpatch.markers import records
from markpatch.printf import Argument, conversions
from markpatch.probes.markers import UnrecordableError, marker_fields

LINES = (ROOT / "tests/data/conversions.tsv").read_text().splitlines()
CASES = [line.split("\t") for line in LINES if not line.startswith("#")]
FLAGS = "-+ #0'I"

READER = r"""#include <stdio.h>
#include "shared/conversion.h"
#include <stdlib.h>
#include "recorder/recorder.h"
long markpatch_system_call(long n, long a, long b, long c, long d, long e) { exit(1 | n | a | b | c | d | e); }
static void amount(struct amount it) {
    printf(it.kind == AMOUNT_NONE ? "\t_" : it.kind == AMOUNT_FIXED ? "\t%u" : "\t*%.0u", it.number);
}
int main(int count, char **formats) {
    static const char *kinds[] = {"", "signed", "unsigned", "pointer", "errno", "double", "long_double", "string",
                                  "wide_string"};
    for (int at = 1; at < count; at++) {
        struct conversion it;
        unsigned capacity = markpatch_trace_most_fields(formats[at]);
        struct trace_field *fields = calloc(capacity, sizeof *fields);
        int taken = markpatch_trace_read_format(formats[at], fields, capacity);
        if (*read_conversion(formats[at] + 1, &it)) return 1;
        printf(it.position ? "%s\t%u\t" : "%s\t_\t", formats[at], it.position);
        for (int flag = 0; flag < 7; flag++) if (it.flags >> flag & 1) putchar("-+ #0'I"[flag]);
        if (!it.flags) putchar('_');
        amount(it.width), amount(it.precision);
        printf(it.length == 'H' ? "\thh" : it.length == 'q' ? "\tll" : "\t%c", it.length ? it.length : '_');
        printf("\t%c\t", it.letter ? it.letter : '_');
        if (taken < 0) printf("refused");
        for (int n = 0; n < taken; n++)
            printf("%s%s%d", n ? " " : "", kinds[fields[n].type.kind], 8 * fields[n].type.size);
        puts("");
        free(fields);
    }
}"""


def test_c_reads_the_table(tmp_path):
    flags = f"-I{ROOT}/c_src", "-fsanitize=address,undefined"
    program = build_text(tmp_path, READER, ROOT / "c_src/recorder/format.c", *flags)
    assert [line.split("\t") for line in check(program, *(case[0] for case in CASES)).splitlines()] == CASES


def spelled(amount):
    if isinstance(amount, Argument):
        return f"*{amount.number + 1}" if amount.is_numbered else "*"
    return "" if amount is None else str(amount)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_python_reads_the_table(case):
    (it,) = conversions(case[0])
    try:
        types = " ".join(f"{field.type.kind.name.lower()}{8 * field.type.size}" for field in marker_fields(case[0], 8))
    except UnrecordableError:
        types = "refused"
    flags = "".join(flag for flag in FLAGS if flag in it.flags)
    fields = spelled(it.value)[1:], flags, spelled(it.width), spelled(it.precision), it.length.replace("q", "ll")
    assert [it.text, *(field or "_" for field in (*fields, it.letter)), types] == case


def test_the_built_in_probe_runs_only_if_the_marker_is_wanted_and_has_no_other(tmp_path):
    wishes = records.WISH_AS_SITES, records.WISH_OFF, records.WISH_ON
    cases = list(itertools.product(wishes, (0, 1), ("0", "own")))
    calls = "".join(
        f'printf("%d", markpatch_wants_print(&(struct markpatch_marker){{.wish={wish},.run_inline={inline}}},{call}));'
        for wish, inline, call in cases
    )
    text = f"""#include <markpatch/duties.h>
    #include <stdio.h>
    static void own(const char *format, ...) {{ (void)format; }}
    int main(void) {{ {calls} }}"""
    printing = [case for case, prints in zip(cases, check(build_text(tmp_path, text)), strict=True) if prints == "1"]
    assert printing == [(records.WISH_AS_SITES, 0, "0"), (records.WISH_ON, 0, "0")]
