"""What code does: its functions, their control flow, and the values in registers and on the stack."""
