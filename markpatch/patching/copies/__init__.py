"""Finds what keeps a patch of a function from taking effect everywhere, or from changing only that function.

named_functions.py   collects the functions that a patch names, and refuses the patch
checker.py           finds the copies of one function, through the next two
symbols.py           tells from the symbols which functions are clones, and which may have been folded together
described.py         asks the debug information; it is loaded only for a file that has some
several_places.py    explains a name or a line that stands for several copies, or for none
"""
