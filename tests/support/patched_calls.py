"""What fixtures/tracing/patched.c does, plain and with patched_fix.c. The guests import this too."""

PLAIN = "1 67 9 -7 21 27 52 4 4 4 42 8 30 -1 5 1 11"
WRAPPED = "-1 1167 21 -50 28 28 66 144 14 4 642 108 63 -7 5 1 11"
# Each call as its caller sees it: the function, its first argument if that is a number, and its result.
WRAPPED_CALLS = [
    *[("never", 1, -1), ("once", 2, 1167), ("twice", 3, 21), ("jumped", -1, -50), ("jumped", 3, 28), ("jumped", 7, 28)],
    *[("parsed", None, 66), ("chosen", 4, 144), ("half", 9.0, 14.75), ("counted_down", None, 4)],
    *[("kept", 5, 105), ("kept", 8, 108), ("twice", 10, 63), ("forwarded", 9, 63), ("synced", None, -7)],
]
WRAPPED_NAMES = list(dict.fromkeys(name for name, _, _ in WRAPPED_CALLS))
# Assembly for the entry of `guarded`, which returns 77 if the argument is 0.
EARLY_RETURN = {
    "x86_64": "test edi, edi; jnz 1f; mov eax, 77; ret; 1:",
    "i386": "cmp dword ptr [esp + 4], 0; jnz 1f; mov eax, 77; ret; 1:",
    "aarch64": "cbnz w0, 1f; mov w0, #77; ret; 1:",
    "arm": "cmp r0, #0; bne 1f; mov r0, #77; bx lr; 1:",
    "thumb": "cmp r0, #0; bne 1f; movs r0, #77; bx lr; 1:",
}


def calls_in(events):
    """Return each call in order of return, and require that entries and returns pair up."""
    calls, open_calls = [], []
    for event in events:
        name, _, kind = event.marker.rpartition(":")
        if kind == "entry":
            open_calls.append((name, event.call, event.fields.get("n", event.fields.get("x"))))
        else:
            opened, frame, argument = open_calls.pop()
            assert (opened, frame) == (name, event.call)
            calls.append((name, argument, event.fields.get("ret")))
    assert not open_calls
    return calls
