"""Tracks what a register holds under each outcome of the condition flags.

After `movne r4, r1`, r4 has one value if `ne` holds and another if not. Until the flags change, the state keeps both as
guarded values, under the keys "r4?ne" and "r4?eq", besides their union under "r4". So a later `beq` or `ldrne` sees
only the value for its own condition.
"""

from markpatch.analysis.values import UNKNOWN, Value, Values

_PAIRS = (("eq", "ne"), ("hs", "lo"), ("mi", "pl"), ("vs", "vc"), ("hi", "ls"), ("ge", "lt"), ("gt", "le"))
OPPOSITE = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}

_ANY = "?"  # This key is in every state that has guarded values, so that other states need no search.


def is_guarded(place: str | int) -> bool:
    """Return whether a key of a state stands for a register under one condition."""
    return isinstance(place, str) and "?" in place


def guarded_places(state: Values) -> list[str]:
    """Return the keys of a state's guarded values."""
    return [place for place in state if isinstance(place, str) and "?" in place] if _ANY in state else []


def value_in(state: Values, place: str | int) -> Value:
    """Return the value under a key. A guarded key that the state lacks gives the register's plain value."""
    if place in state or not is_guarded(place):
        return state.get(place, UNKNOWN)
    return state.get(str(place).partition("?")[0], UNKNOWN)


def assuming(state: Values, condition: str | None) -> Values:
    """Return the state on the assumption that a condition holds. If that tells nothing, it is the same object."""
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
    """Record that a register now holds `if_true` where a condition holds, and `if_false` where it does not."""
    forget(state, register)
    state |= {_ANY: UNKNOWN, f"{register}?{condition}": if_true, f"{register}?{OPPOSITE[condition]}": if_false}


def forget(state: Values, register: str | None = None) -> None:
    """Drop the guarded values of a register that has changed, or of all registers if the flags have."""
    for place in guarded_places(state):
        if register is None or place.partition("?")[0] == register:
            del state[place]
