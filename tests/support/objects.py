"""Object files, and the instructions in them."""

from markpatch.analysis.program import Program
from markpatch.elf.opening import open_all, open_linked
from support.tools import FIXTURES, LINKERS, check, compiler, need, run_compiler


class MatrixBuild:
    """One build of fixtures/Makefile, made of object files."""

    def __init__(self, name):
        self.isa, cc, ld, _, self.mode, self.variant, *self.extras = name.split("-")
        compiler(self.isa, cc)
        need(LINKERS[ld])
        lines = check("make", "-s", "--no-print-directory", "-C", FIXTURES, f"commands-{name}").split("\n")
        self._command, self._linking = [*lines[0].split(), "-Wno-unused-command-line-argument"], lines[1].split()

    def compile(self, directory):
        """Compile the server's object and the store's, and return both."""
        for name in ("server", "store"):
            run_compiler(*self._command, "-c", f"{name}.c", "-o", directory / f"{name}.o", cwd=FIXTURES)
        return [directory / "server.o", directory / "store.o"]

    def link(self, objects, directory):
        """Link the objects. Returns the program, and then any library."""
        directory.mkdir(exist_ok=True)
        program, library = directory / "server", directory / "libstore.so"
        if self.mode != "shared" or len(objects) == 1:
            run_compiler(*self._command, *self._linking, *objects, "-o", program)
            return [program]
        run_compiler(*self._command, "-shared", objects[1], "-o", library)
        run_compiler(*self._command, *self._linking, objects[0], library, "-o", program)
        return [program, library]


def instructions(path, *prefixes):
    """Return the instructions of the functions whose names start with a prefix, by FUNCTION+OFFSET."""
    (elf,) = open_all(str(path))
    program, found = Program(elf), {}
    for function in elf.symbols.functions():
        if function.name.startswith(prefixes):
            swept = program.sweep(elf.isa_at(function.start), function.start, function.end)
            found |= {f"{function.name}+{address - function.start:#x}": it for address, it in swept.items()}
    return found


def instructions_by_address(path, prefix):
    """Return the instructions of a linked file's functions whose names start with `prefix`."""
    program = Program(open_linked(str(path))[0])
    functions = (function for function in program.elf.symbols.functions() if function.name.startswith(prefix))
    sweeps = (program.sweep(program.elf.isa_at(f.start), f.start, f.end) for f in functions)
    return {address: instruction for sweep in sweeps for address, instruction in sweep.items()}
