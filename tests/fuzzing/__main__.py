"""python -m fuzzing SECONDS [FIRST_SEED [TARGET...]]: runs each target that long, and reports distinct failures."""

import itertools
import sys
import tempfile
import time
import traceback
from pathlib import Path

from fuzzing.mutation import run_cases
from fuzzing.targets import TARGETS


def main(seconds="60", first=None, *names):
    first, failures = int(first or time.time()), set()
    for name in names or TARGETS:
        with tempfile.TemporaryDirectory() as directory:
            target, deadline = TARGETS[name](Path(directory)), time.monotonic() + float(seconds)
            for seed in itertools.takewhile(lambda _, end=deadline: time.monotonic() < end, itertools.count(first)):
                try:
                    run_cases(target, [seed])
                except Exception as error:
                    place = [
                        frame for frame in traceback.extract_tb(error.__traceback__) if "markpatch" in frame.filename
                    ][-2:]
                    if (key := (type(error), *(frame.lineno for frame in place[-1:]))) not in failures:
                        failures.add(key)
                        print(f"{name}, seed {seed}: {error!r}\n{''.join(traceback.format_list(place))}", flush=True)
        print(f"{name}: seeds {first} to {seed}", flush=True)
    return bool(failures)


sys.exit(main(*sys.argv[1:]))
