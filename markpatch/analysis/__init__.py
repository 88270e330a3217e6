"""Static analysis of machine code: functions, control flow, and the values in registers and on the stack.

Start with `Program` in program.py, which decodes a file into functions and instructions. It gets them from
the code index (docs/code-index.md), through listing.py, and graph.py joins them up. The main users are:

the planner    branch_targets.py and exits.py, or outlines.py for an ordinary function; patched_code.py does the same
               for a file that has named patches, and stripped_code.py where nothing tells code from data
`audit`        dataflow.py, which applies evaluation.py to the abstract values of values.py; and loaders.py
seccomp        seccomp_use.py, system_call_numbers.py and go_code.py, for where a program installs a filter
assembly       liveness.py and signed_returns.py, for the state that must be kept around it
wrappers       reliance.py, which asks callers.py, clobbers.py and register_flow.py; and stack_arguments.py
               held_values.py, on top of memory_accesses.py; opaque_calls.py; register_arguments.py
live patches   loops.py, and frame_layouts.py for code that has no unwind table
"""
