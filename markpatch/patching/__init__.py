"""Works out how to change a program, as steps by address that any target can carry out.

`enable` and `disable` start in switch.py. A marker has its sites already, so marker_switcher.py only flips those.
Everything else needs new code, and goes one way:

    insertions.py    says where (a PatchPoint) and what (a Payload); payloads/ has the kinds of payload
    planner.py       chooses the instructions that jumps displace, through tactics.py and site_finder.py
    trampolines.py   applies the plan: it writes the added code, and returns the steps
    target.py        is the interface of the file, object or process that gives the space and commits the steps

`patch` starts in named_patch.py. A fix in C goes through linked_fixes.py: fixes/ links it, and wrappers/ and calls/
lead into it. copies/ finds what a patch would miss of a function, and signatures/ what a fix declares wrongly.
patch_layouts.py describes a patch's added code for its record, and patched_code_map.py lets a trace plan in that code.
object_fixes.py takes the place of linked_fixes.py in an object file. earlier_patches.py keeps a patch out of the way of
those that a file has already, and branch_names.py names branch targets for a dry run.

The words that these modules share:

    patch site   the neighbouring instructions that one jump overwrites; they are said to be displaced
    trampoline   the added code that runs a patch site's payloads and displaced instructions, and jumps back
    relay        a long jump near a patch site that has space only for a short one
    donor        instructions that are displaced only to make space for a relay
    anchor       the displaced instruction at which a payload runs: the patch point's own, or a neighbour
    stub         the code of one probe point, which calls the probe dispatcher (c_src/dispatcher)
    control      the address of a marker's struct markpatch_marker
"""
