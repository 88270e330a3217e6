"""Makes seeded programs whose callers hold many values across small functions, and wrappers for those functions.

Built with -DREFERENCE, a program does by itself what the wrappers do to it. Its arithmetic is exact everywhere.
"""

import random
from typing import NamedTuple

_PRELUDE = r"""
#include <stdarg.h>
#include <stdint.h>
typedef uint32_t word;
typedef uint64_t wide;
typedef struct { word a, b; } pair;
typedef struct { wide a, b; } wides;
typedef struct { float a, b; } floats;
typedef struct { double a; wide b; } mixed;
typedef struct { word a, rest[20], b; } large;
"""
_SCALARS = "word", "word", "word", "wide", "double", "float"
_RECORDS = "pair", "wides", "floats", "mixed", "large"


class GeneratedFunction(NamedTuple):
    """A function of a generated program."""

    name: str
    result: str
    parameters: list[str]
    is_variadic: bool = False  # It then takes a count, and that many words.

    def declared(self, prefix=""):
        """Return the function's head, with a prefix before its name."""
        parameters = [f"{kind} p{index}" for index, kind in enumerate(self.parameters)] + ["..."] * self.is_variadic
        return f"{self.result} {prefix}{self.name}({', '.join(parameters) or 'void'})"

    def forwarding(self, prefix, before, after):
        """Return a body that calls the function of this name with a prefix, and changes its result."""
        arguments = [f"p{index}" for index in range(len(self.parameters))]
        if self.is_variadic:
            before += " va_list more; va_start(more, p0); word sum = 0;"
            before += " while (p0--) { sum = 3 * sum + va_arg(more, word); } va_end(more);"
            arguments = ["1u", "sum"]
        call = f"{prefix}{self.name}({', '.join(arguments)})"
        if self.result == "void":
            return f"{{ {before} {call}; {after} }}"
        change = "r.a += 1; r.b += 2;" if self.result in _RECORDS else "r += 1;"
        return f"{{ {before} {self.result} r = {call}; {after} {change} return r; }}"


class GeneratedWrappers:
    """A program, and a fix that wraps some of its functions."""

    def __init__(self, seed, has_identities=True):
        """With `has_identities`, some functions return an argument, which clang's callers would take for granted."""
        self._random, self._has_identities = random.Random(seed), has_identities
        self._functions, self._texts, self.wrapped = [], [], []
        for number in range(8):
            self._add(self._signature(f"leaf{number}"), self._leaf)
        for number in range(8):
            self._add(self._signature(f"inner{number}", may_be_variadic=False), self._caller)
        roots = [GeneratedFunction(f"root{number}", "word", ["word"]) for number in range(5)]
        for root in roots:
            self._texts.append(f"__attribute__((noinline)) {root.declared()} {self._caller(root)}")
        calls = "".join(f'printf("%u ", {root.name}(source)); printf("%u\\n", state);' for root in roots)
        self.program = "\n".join(
            [
                f"#include <stdio.h>\n{_PRELUDE}volatile word source = 5, state;",
                "#ifdef __clang__\n#define SMALL __attribute__((noinline))\n#else",
                "#define SMALL __attribute__((noinline, noclone, no_icf))\n#endif",
                *self._texts,
                f"int main(void) {{ {calls} return 0; }}\n",
            ]
        )

    def fix(self, function, scribbles=True):
        """Return the source of the wrapper for one of `wrapped`."""
        extra = "scribble();" * scribbles
        body = function.forwarding("__real_", extra, extra)
        return f"{function.declared('__real_')};\n{function.declared('__wrap_')} {body}\n"

    @staticmethod
    def fix_file(wrappers):
        """Return the source of a fix with some wrappers."""
        return f'#include "scribble.h"\n{_PRELUDE}{"".join(wrappers)}'

    def _type(self):
        return self._random.choice(_RECORDS if self._random.random() < 0.2 else _SCALARS)

    def _signature(self, name, may_be_variadic=True):
        if may_be_variadic and self._random.random() < 0.1:
            return GeneratedFunction(name, "word", ["word"], is_variadic=True)
        parameters = [self._type() for _ in range(self._random.choice([0, 1, 1, 1, 2, 2, 3, 5, 12]))]
        result = self._random.choice(["void", self._type(), self._type(), *parameters[:1]])
        return GeneratedFunction(name, result, parameters)

    def _add(self, function, make_body):
        storage = self._random.choice(["static SMALL __attribute__((unused))", "SMALL"])
        body = make_body(function)
        if self._random.random() < 0.6:
            self.wrapped.append(function)
            self._texts.append(f"#ifdef REFERENCE\nstatic {function.declared('own_')} {body}")
            self._texts.append(f"{function.declared()} {function.forwarding('own_', '', '')}\n#else")
            self._texts.append(f"{storage} {function.declared()} {body}\n#endif")
        else:
            self._texts.append(f"{storage} {function.declared()} {body}")
        self._functions.append(function)

    def _leaf(self, function):
        if function.is_variadic:
            loop = "while (p0--) { sum = 3 * sum + va_arg(more, word); }"
            return f"{{ va_list more; va_start(more, p0); word sum = 0; {loop} va_end(more); return sum; }}"
        values = [(kind, f"p{index}") for index, kind in enumerate(function.parameters)]
        if self._has_identities and [function.result] == function.parameters[:1] and self._random.random() < 0.7:
            return f"{{ state += {_digest(values[1:])}; return p0; }}"
        return f"{{ state += {_digest(values)}; {_returning(function.result, 'state')} }}"

    def _caller(self, function):
        """Return a body that holds its parameters and some more values across its calls, and may end in one."""
        choose, lines = self._random.choice, []
        values = [(kind, f"p{index}") for index, kind in enumerate(function.parameters)]
        for index in range(choose([0, 1, 2, 4, 8])):
            values.append((choose(_SCALARS), f"v{index}"))
            lines.append(f"{values[-1][0]} v{index} = {_made(values[-1][0], 'source + state')};")
        for index in range(choose([0, 1, 2, 3]) + function.name.startswith("root")):
            callee = choose(self._functions)
            call = self._call(callee, values)
            if callee.result == "void":
                lines.append(choose(["", "if (source & 1) ", "for (word i = source; i; i--) "]) + f"{{ {call}; }}")
            else:
                values.append((callee.result, f"r{index}"))
                lines.append(f"{callee.result} r{index} = {call};")
        lines.append(f"state += {_digest(values)};")
        alike = [each for each in self._functions if each.result == function.result]
        if alike and self._random.random() < 0.6:
            return (
                f"{{ {' '.join(lines)} {'return' * (function.result != 'void')} {self._call(choose(alike), values)}; }}"
            )
        return f"{{ {' '.join(lines)} {_returning(function.result, 'state')} }}"

    def _call(self, callee, values):
        kinds = callee.parameters + ["word"] * self._random.choice([1, 3, 30]) * callee.is_variadic
        arguments = []
        for kind in kinds:
            held = [name for own, name in values if own == kind]
            arguments.append(self._random.choice([*held, _made(kind, "source")]))
        if callee.is_variadic:
            arguments[0] = f"source + {len(kinds) - 1} - 5"
        return f"{callee.name}({', '.join(arguments)})"


def _made(kind, number):
    """Return an expression of some type that depends on a number."""
    small = f"(int)(({number}) & 255)"
    return f"({kind}){{.a = {small}, .b = {small} + 9}}" if kind in _RECORDS else f"({kind}){small}"


def _returning(kind, number):
    return "" if kind == "void" else f"return {_made(kind, number)};"


def _digest(values):
    """Return an expression for a word that depends on every part of some values."""
    terms = [part for kind, name in values for part in ([f"{name}.a", f"{name}.b"] if kind in _RECORDS else [name])]
    return " + ".join(["1u", *(f"{2 * index + 3}u * (word)(int){term}" for index, term in enumerate(terms))])
