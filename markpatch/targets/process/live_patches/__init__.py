"""Named patches in a running process (docs/live-patches.md). Start with `ProcessPatches` in target.py.

records.py          says which patches a process has. A patch has one part, and one scratch region, for each module.
target.py           builds the parts, and commits them. module_choice.py says which module a name is looked for in.
patch_regions.py    holds a part's added code, and reuses that of an identical patch which has been reverted.
link_space.py       is that region as the linker of fixes sees it. binding.py gives its imports their addresses.
loaded_symbols.py   looks names up among the loaded modules.
collisions.py       refuses a change that would disturb a trace or another patch.
views.py            shows a module's patches to a trace.
switching.py        puts the parts in or takes them out, at a moment that waiting.py finds.
vacancy.py          proves that the code or the variables of a reverted patch are no longer in use.
stacks.py           judges whether a thread is inside some code, and unwinder.py walks its stack for that.
frame_finder.py     gives that the unwind rules at an address.
"""
