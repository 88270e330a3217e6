"""A script that runs keystone in a process of its own, since some bad input makes keystone exit or loop for ever.

Each line that it reads is a JSON list: the names of keystone's two constants for an instruction set, and some text. It
answers with a JSON list of the bytes in hexadecimal, and of an error or null.
"""

import json
import signal
import sys

import keystone

_MOST_SECONDS = 1  # of processor time for one instruction; then a signal ends the process

if __name__ == "__main__":
    print(flush=True)  # to say that keystone is there
    for line in sys.stdin:
        family, mode, text = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
        try:
            code, error = keystone.Ks(getattr(keystone, family), getattr(keystone, mode)).asm(text)[0], None
        except keystone.KsError as why:
            code, error = None, str(why)
        print(json.dumps([bytes(code or b"").hex(), error]), flush=True)
