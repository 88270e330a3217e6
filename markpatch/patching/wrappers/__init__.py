"""Makes `__wrap_F` take the calls of F, and `__real_F` call the original (docs/wrappers.md).

wrapper_set.py   holds the wrappers of one patch, and takes them through the steps below
targets.py       finds each F: a function of the file, or an import
entries.py       diverts a function's entry, and finds `__real_F` in its trampoline
imports.py       diverts the file's own uses of an import
pairs.py         knows a function and its wrapper: their code, and their prototypes
routes.py        decides which calls need a thunk, since their callers rely on what F leaves alone
conventions.py   recognises a function whose compiler has changed how it is called
assumptions.py   finds the callers that were compiled to count on what F does, such as on its result
stale_memory.py  finds those that count on F leaving some memory alone
memory_uses.py   finds the target's memory that a wrapper uses
ignored_arguments.py  finds the arguments that only the wrapper uses
prototypes.py    reads from debug information where the arguments and the result are
"""
