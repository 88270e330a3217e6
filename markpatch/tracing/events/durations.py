"""Formats a duration for people to read."""


def duration_text(ns: int | None) -> str:
    """Format a duration to three digits, in a unit that --where takes."""
    if ns is None:
        return "-"
    for unit, size in (("ns", 1), ("us", 10**3), ("ms", 10**6)):
        if ns < 999.5 * size:
            return f"{ns / size:.3g}{unit}"
    return f"{ns / 1e9:.3g}s" if ns < 999.5e9 else f"{ns // 10**9}s"
