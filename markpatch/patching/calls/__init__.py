"""`--call` patches, which run a function of a fix before an instruction and keep every register.

syntax.py      parses the call
points.py      finds the instructions that a PLACE stands for, and what a VALUE means at each
arguments.py   decides how each argument is read, converted and passed
writer.py      adds the call dispatcher (c_src/call_dispatcher), and a stub and a descriptor for each point
gathering.py   does all of that for the calls of one file
"""
