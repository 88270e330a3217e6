"""Static analysis of machine code: functions, control flow, and the values in registers and on the stack.

Start with `Program` in program.py, which decodes a file into functions and instructions. The main users are:

the planner    branch_targets.py and exits.py; patched_code.py does the same for a file that has named patches
`audit`        dataflow.py, with the abstract values of values.py
assembly       liveness.py and signed_returns.py, for the state that must be kept around it
wrappers       reliance.py, which asks callers.py, clobbers.py and register_flow.py; and stack_arguments.py
live patches   loops.py, and frame_layouts.py for code that has no unwind table
"""
