"""Links a fix, which is ordinary C or C++ or an object file, into a program that is linked already (docs/linking.md).

This is a small static linker of our own. The system's cannot be used, since a server has no binutils, and since it
cannot bind to a file's static names or add to its dynamic tables. LIEF moves a file's code (docs/segments.md).

    reading.py         reads the fixes of one command; compiling.py makes an object file of a source file
    sections.py        checks an object file, and takes each section that is loaded as a piece to lay out
    definitions.py     has the records: a piece, and all that a name can stand for
    resolver.py        finds what each name stands for: in the fixes, in the target (target_names.py), in a library,
                       or in the compiler's archives (archives.py)
    conventions.py     finds the static functions that do not follow the calling convention
    references.py      turns each relocation into a fixup, and makes the GOT entries and stubs that it needs
    linker.py          runs those steps, and lays the pieces out
    placed.py          fills in the fixups, and writes the result
    space.py           is the interface of all that differs between a stored file and a running process

The target is the program that is patched. A fixup is a relocation whose symbol has been resolved.
"""
