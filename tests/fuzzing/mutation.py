"""Damaging an input, and judging what a target does with it."""

import random
import resource
import signal

import markpatch

EDGES = [0, 1, 2, 0x7F, 0x80, 0xFF, 0x7FFF, 0xFFFF, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF, 2**63 - 1, 2**63, 2**64 - 1]
MOST_SECONDS = 20  # of processor time, for inputs that take milliseconds when whole
MOST_GROWTH = 500 << 10  # KiB


def mutate(chance, data, regions=None):
    """A few changes within one of the (offset, size) regions."""
    data = bytearray(data)
    start, size = chance.choice(regions or [(0, len(data))])
    for _ in range(chance.choice([1, 1, 2, 4, 16]) if size else 0):
        width = chance.choice([1, 1, 2, 4, 4, 8])
        at = start + chance.randrange(size) // width * width
        old = int.from_bytes(data[at : at + width], "little")
        other = start + chance.randrange(size) // width * width
        copied = int.from_bytes(data[other : other + width], "little")
        new = chance.choice(
            [chance.choice(EDGES), old + chance.randint(-32, 32), old ^ 1 << chance.randrange(8 * width), copied]
        )
        data[at : at + width] = (new % 256**width).to_bytes(width, "little")
    return bytes(data[: chance.randrange(len(data) + 1)] if chance.random() < 0.02 else data)


def jumble(chance, pieces):
    return "".join(chance.choices(pieces, k=chance.randint(0, 12))) * chance.choice([1, 1, 1, 500])


def _hang(*_):
    raise TimeoutError("a hang")


def survives(action):
    """Run it. Anything but a result or a MarkpatchError, in bounded time and memory, is raised. True for a result."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    signal.signal(signal.SIGVTALRM, _hang)
    signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
    try:
        action()
    except markpatch.MarkpatchError:
        return False
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < MOST_GROWTH, "runaway memory"
    return True


def run_cases(target, seeds):
    """How many of the inputs were accepted. `target` is given a Random, and gives the actions to try."""
    accepted = 0
    for seed in seeds:
        try:
            accepted += any([survives(action) for action in target(random.Random(seed))])  # noqa: C419 - all must run
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    return accepted
