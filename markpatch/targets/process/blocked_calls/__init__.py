"""Hides a ptrace stop from the system calls that it interrupts.

stop_effects.py predicts the harm. sleepers.py avoids it by leaving a thread asleep. Otherwise remainders.py works out
what is left of the call, and resumer.py has the thread finish it. A stub here is a few added instructions that make one
system call and jump back, in a region of stub_regions.py. The fragile calls are those that a stop can cut short.
"""
