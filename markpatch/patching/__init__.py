"""Works out how to change a program, as steps by address that any target can carry out.

`enable` and `disable` start in switch.py. A marker has its sites already, so marker_switcher.py only flips those.
Everything else needs new code, and goes one way:

    insertions.py    says where (a PatchPoint) and what (a Payload); payloads/ has the kinds of payload
    planner.py       chooses the instructions that jumps displace, through tactics.py and site_finder.py
    trampolines.py   applies the plan: it writes the added code, and returns the steps
    target.py        is the interface of the file, object or process that gives the space and commits the steps
"""
