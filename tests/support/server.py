"""What fixtures/server.c prints."""

OUTPUT = """\
7 /index 200 512
8 /logo.png 200 2560
9 /missing 404 errno=2
10 /index 200 512
sent 5000003584
"""

HITS = """\
boot: ready
req_start: id=7 path=/index
store_scan: row=0 offset=0
req_timing: id=7 took 0.500 ms
req_done: id=7 total=5000000512 load=5.00%
req_start: id=8 path=/logo.png
store_scan: row=0 offset=0
store_scan: row=1 offset=-4294967296
store_scan: row=2 offset=-8589934592
req_timing: id=8 took 2.500 ms
req_done: id=8 total=5000003072 load=25.00%
req_start: id=9 path=/missing
store_scan: row=0 offset=0
store_scan: row=1 offset=-4294967296
store_scan: row=2 offset=-8589934592
req_error: id=9 "/missing" not found
req_start: id=10 path=/index
store_scan: row=0 offset=0
req_timing: id=10 took 0.500 ms
req_done: id=10 total=5000003584 load=5.00%
""".splitlines()

INLINE_HITS = ["count_slow: id=7 so far 0", "count_slow: id=8 so far 1", "count_slow: id=10 so far 1"]
NAMES = ["boot", "req_done", "req_error", "req_start", "req_timing", "store_scan"]


def hits(*names):
    """Return the lines that the built-in probe prints for the markers of these names."""
    return [line for line in HITS if line.partition(":")[0] in names]


def probed_hits():
    """Return the lines printed with log_probe on the server's markers and store_probe on the store's."""
    return [
        "store_probe: row=%d offset=%lld" if name == "store_scan" else f"log_probe: {text}"
        for name, text in (line.split(": ", 1) for line in HITS)
    ]
