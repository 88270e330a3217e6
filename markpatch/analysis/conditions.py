"""What a register holds under each outcome of the condition flags.

After `movne r4, r1`, r4 has one value if `ne` holds and another if not. Until the flags change,
the state keeps both beside their union, so that a later `beq` or `ldrne` sees only its own.
"""

from markpatch.analysis.values import UNKNOWN, Value, Values

_PAIRS = (("eq", "ne"), ("hs", "lo"), ("mi", "pl"), ("vs", "vc"), ("hi", "ls"), ("ge", "lt"), ("gt", "le"))
OPPOSITE = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}

_ANY = "?"  # a key that is in every state that has guarded values, whose own keys are like "r4?ne"


def is_guarded(place: str | int) -> bool:
    """Whether a key stands for a register under one condition."""
    return isinstance(place, str) and "?" in place


def guarded_places(state: Values) -> list[str]:
    """All such keys of a state."""
    return [place for place in state if isinstance(place, str) and "?" in place] if _ANY in state else []


def value_in(state: Values, place: str | int) -> Value:
    """What a state says of a place. Where it has no guarded value, that is the register's only one."""
    if place in state or not is_guarded(place):
        return state.get(place, UNKNOWN)
    return state.get(str(place).partition("?")[0], UNKNOWN)


def assuming(state: Values, condition: str | None) -> Values:
    """The state where a condition holds; the same object if that tells nothing."""
    if condition not in OPPOSITE or _ANY not in state:
        return state
    narrowed = dict(state)
    for place in guarded_places(state):
        register, _, guard = place.partition("?")
        if guard == condition:
            narrowed[register] = state[place]
            narrowed[f"{register}?{OPPOSITE[condition]}"] = frozenset()
    return narrowed


def note_write(state: Values, register: str, condition: str, if_true: Value, if_false: Value) -> None:
    """A register has been written with a value that depends on a condition."""
    forget(state, register)
    state |= {_ANY: UNKNOWN, f"{register}?{condition}": if_true, f"{register}?{OPPOSITE[condition]}": if_false}


def forget(state: Values, register: str | None = None) -> None:
    """A register has changed; or with None, the flags have."""
    for place in guarded_places(state):
        if register is None or place.partition("?")[0] == register:
            del state[place]
