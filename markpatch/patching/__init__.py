"""Works out how to change a program, as steps by address that any target can carry out.

New code always goes one way:

    insertions.py    says where (a PatchPoint) and what (a Payload); payloads/ has the kinds of payload
    instructions.py  has the CodeMap: an image's instructions, what leads to them, and which must stay
    planner.py       chooses the instructions that jumps displace, through tactics/ and site_finder.py
    trampolines.py   applies the plan: it writes the added code, and diversions.py the jumps that lead there
    steps.py         has the changes that come out of that, and write_order.py orders them for running code
    target.py        is the interface of the file, object or process that gives the space and commits the steps

`enable` and `disable` start in switch.py. A marker has its sites already, so marker_switcher.py only flips those.
probes/ writes what a USDT probe or a traced function needs beside its trampoline.

`patch` starts in named_patch.py:

    places.py, located_patches.py   turn each PLACE into addresses
    linked_fixes.py                 takes a fix in C through fixes/, which links it, and wrappers/ and calls/
    object_fixes.py                 does so for an object file, where object_names.py says what its names stand for
    copies/, signatures/            find what a patch would miss of a function, and what a fix declares wrongly
    earlier_patches.py              keeps a patch out of the way of those that a file has already
    patch_layouts.py                describes its added code, so that a trace can plan there (patched_code_map.py)
    branch_names.py                 names branch targets for a dry run

The words that these modules share:

    named patch  all that one `patch` command puts in; its part for one file or module is a BuiltPatch
    fix          the C or C++ of a named patch, or an object file made from that
    wrapper      a fix's `__wrap_F`; a thunk before it keeps what F's callers rely on
    patch site   the neighbouring instructions that one jump overwrites; they are said to be displaced
    plain site   one that comes straight from the code index, and that no other depends on (plain_trampolines.py)
    trampoline   the added code that runs a patch site's payloads and displaced instructions, and jumps back
    relay        a long jump near a patch site that has space only for a short one
    donor        instructions that are displaced only to make space for a relay
    anchor       the displaced instruction at which a payload runs: the patch point's own, or a neighbour
    stub         the code of one probe point, which calls the probe dispatcher (c_src/dispatcher), or of one `--call`
    control      the address of a marker's struct markpatch_marker
"""
