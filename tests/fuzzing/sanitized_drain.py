"""python -m fuzzing.sanitized_drain LIBRARY FIRST_SEED COUNT: fuzzes events with another build of the drain.

Python needs the sanitizers' runtime in LD_PRELOAD, and PYTHONMALLOC=malloc so that they know the ends of its buffers.
"""

import ctypes
import random
import sys

from fuzzing.events import filtered_events
from markpatch.native import drain


def main(library, first, count):
    drain.load_library = lambda *_: ctypes.CDLL(library)
    target = filtered_events(None)
    for seed in range(int(first), int(first) + int(count)):
        for action in target(random.Random(seed)):
            action()
    print("done")


main(*sys.argv[1:])
