"""Builds and finds markpatch's compiled C, which comes from the package or else from a compiler.

blocks.py, runtime.py     build what runs in the user's program, with compiler.py; cache.py keeps the results
code_index.py, drain.py   load what runs in markpatch itself, through host_libraries.py
"""
