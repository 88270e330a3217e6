"""Static analysis of machine code: functions, control flow, and the values in registers and on the stack."""
