"""Generates C programs of many shapes of function, from a seed. Each program keeps count of its own calls.

A call is counted by its caller, so that a function can be empty. At its end the program writes a checksum to the file
that its argument names, and then a line for each function, which generated_traces.py reads.
"""

import random
from typing import NamedTuple

HEAD = r"""#include <alloca.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef __clang__
#define APART __attribute__((noinline))
#elif defined NO_CLONES /* In a stripped file, the compiler's copy of a function has no name. */
#define APART __attribute__((noinline, no_icf, noclone))
#else
#define APART __attribute__((noinline, no_icf))
#endif
#define KEEP __asm__ volatile("") /* No call of a function with this is left out, and no call before it is a jump. */
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define ACCOUNT(name) accounts[name##_number]
#define COUNT(name) ACCOUNT(name).calls++
#define RESULT(name, call) (COUNT(name), note_result(&ACCOUNT(name), call))
struct pair { unsigned low; float high; };
struct big { unsigned words[7]; };
typedef unsigned Plain(unsigned);
static struct account { unsigned calls, self_tail_calls, abandoned, results, result_sum; } accounts[1000];
static jmp_buf escape;
volatile unsigned sink;
static inline __attribute__((always_inline)) unsigned note_result(struct account *account, unsigned result)
{
    account->results++, account->result_sum += result;
    return result;
}
"""


class Signature(NamedTuple):
    """A way to pass values. In the templates, {f} is the function and x is the `unsigned` that each function has."""

    declaration: str
    start: str  # This defines x from the parameters.
    result: str
    call: str  # This is an expression of type `unsigned`.


PLAIN = Signature("unsigned {f}(unsigned x)", "", "x", "RESULT({f}, {f}(x))")
VOID = Signature("void {f}(void)", "unsigned x = sink;", "", "(COUNT({f}), {f}(), sink)")
SIGNATURES = [
    *4 * [PLAIN],
    VOID,
    Signature(
        "double {f}(double a, float b, unsigned x)",
        "x += (unsigned)(a * 4) + (unsigned)b;",
        "(x & 0xffff) * 0.5 + a",
        "(COUNT({f}), (unsigned)(4 * {f}((x & 255) * 0.25, x & 63, x)))",
    ),
    Signature(
        "long double {f}(long double a)",
        "unsigned x = a;",
        "a + (x & 0xffff)",
        "(COUNT({f}), (unsigned){f}(x & 0xffff))",
    ),
    Signature(
        "struct pair {f}(struct pair p)",
        "unsigned x = p.low + (unsigned)p.high;",
        "(struct pair){x, x & 255}",
        "(COUNT({f}), ({{ struct pair r = {f}((struct pair){{x, x & 15}}); r.low + (unsigned)r.high; }}))",
    ),
    Signature(
        "struct big {f}(struct big b, unsigned x)",
        "x += b.words[x % 7];",
        "(struct big){{x, b.words[0], 3, [6] = ~x}}",
        "(COUNT({f}), ({{ struct big r = {f}((struct big){{{{1, x, [5] = x}}}}, x); r.words[0] * 3 + r.words[6]; }}))",
    ),
    Signature(
        "unsigned {f}(int count, ...)",
        "va_list list; va_start(list, count); unsigned x = va_arg(list, double);"
        " while (count--) x = x * 3 + va_arg(list, unsigned); va_end(list);",
        "x",
        "RESULT({f}, {f}(x % 8, (x & 31) + 0.5, x, 2u, 3u, 4u, 5u, 6u, x >> 3))",
    ),
    Signature(
        "unsigned long long {f}(unsigned x, char b, short c, long d, int e, int g, int h, int i, long long j)",
        "x += b + c + d + e + g + h + i + (j >> 33);",
        "x * 0x100000003ull",
        "(COUNT({f}), (unsigned)({f}(x, 1, 2, 3, 4, x & 7, 6, 7, (long long)(x & 255) << 33) >> 17))",
    ),
]
_MOST_CALLS = 30  # One call of a function leads to no more than about this many others.


class _Function(NamedTuple):
    name: str
    signature: Signature
    cost: int  # This is the most calls that one call of it leads to.


def generate(seed, size=30):
    """Return the text of a program with about `size` functions, whose names start with f and a digit."""
    return _Generator(seed).program(size)


class _Generator:
    """Writes functions one by one. Each calls only earlier ones, but for bounded recursion."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names, self.definitions = [], []
        self.statics = set()
        self.callable = []  # Any function may call these.
        self.cost = 0  # This belongs to the function that is being written.
        self.label_count = 0

    def program(self, size):
        shapes = [self.empty, self.tiny, self.ordinary, self.forwarder, self.dispatcher, self.interpreter]
        shapes += [self.recursive, self.self_tail_calling, self.tail_call_cycle, self.escaping, self.choice]
        self.tiny()
        for shape in self.random.sample(shapes, len(shapes)):
            self.write(shape)
        while len(self.names) < size:
            self.write(self.random.choice([*shapes, *6 * [self.ordinary]]))
        numbers = ", ".join(f"{name}_number" for name in self.names)
        names = ", ".join(f'"{name} {name in self.statics:d}"' for name in self.names)
        calls = "\n".join(f"x = x * 33 + round + {self.call_of(function)};" for function in self.callable)
        main = f"""int main(int count, char **words) {{
            static const char *const names[] = {{{names}}};
            unsigned x = {self.number()};
            for (unsigned round = 0; round < 12; round++) {{ {calls} }}
            if (count > 1 && !freopen(words[1], "w", stdout)) return 1;
            printf("%u %u\\n", x, sink);
            for (struct account *it = accounts; it < accounts + {len(self.names)}; it++)
                printf("%s %u %u %u %u %u\\n", names[it - accounts], it->calls, it->self_tail_calls, it->abandoned,
                       it->results, it->result_sum);
        }}"""
        return "\n".join([HEAD, f"enum {{ {numbers} }};", *self.definitions, main, ""])

    def write(self, shape):
        self.cost = 1
        shape()

    def new_name(self, shape):
        self.names.append(f"f{len(self.names)}_{shape}")
        return self.names[-1]

    def define(self, name, body, signature=PLAIN, attributes="", is_callable=True):
        if not attributes:
            attributes = self.random.choice(["", "", "static", "static", "__attribute__((weak))"])
        if attributes == "static":
            self.statics.add(name)
        self.definitions.append(f"APART {attributes} {signature.declaration.format(f=name)} {{ KEEP; {body} }}")
        if is_callable:
            self.callable.append(_Function(name, signature, self.cost))

    def number(self):
        return self.random.choice([self.random.randrange(1, 100), self.random.randrange(1 << 31)])

    def condition(self):
        return f"(x >> {self.random.randrange(8)}) % {self.random.randrange(2, 5)} == 1"

    def callee(self, signature=None, times=1):
        """Choose a function to call that keeps the cost within bounds. The first function always does."""
        budget = max((_MOST_CALLS - self.cost) // times, 1)
        able = [it for it in self.callable if it.cost <= budget and signature in (None, it.signature)]
        chosen = self.random.choice(able)
        self.cost += chosen.cost * times
        return chosen

    def call_of(self, function):
        return function.signature.call.format(f=function.name)

    def tail_call(self):
        name = self.callee(PLAIN).name
        return f"{{ COUNT({name}); return {name}(x + {self.number()}); }}"

    def indirect_tail_call(self):
        """Return a call through a table of constants, through one that may change, or through a single pointer."""
        names = [self.callee(PLAIN).name for _ in range(self.random.choice([1, 2, 4]))]
        qualifier, index = self.random.choice(["const", "volatile"]), f"x % {len(names)}"
        numbers = ", ".join(f"{name}_number" for name in names)
        return f"""{{ static Plain *{qualifier} table[] = {{{", ".join(names)}}};
            static const short numbers[] = {{{numbers}}};
            accounts[numbers[{index}]].calls++; return table[{index}](x); }}"""

    def arithmetic(self):
        number, bits = self.number(), self.random.randrange(1, 31)
        forms = [f"x += {number}u;", f"x ^= x >> {bits};", f"x = x * {number | 1}u + 1;", "x = ~x;", "sink += x;"]
        return self.random.choice([*forms, f"x += x / {number}u;", f"x = x << {bits} | x >> {32 - bits};"])

    def statements(self, leave, depth=0, times=1):
        """Return a few statements. `leave` gives a statement that ends the function."""
        return " ".join(self.statement(leave, depth, times) for _ in range(self.random.randint(1, 3 - min(depth, 2))))

    def statement(self, leave, depth, times):
        kinds = ["arithmetic", "arithmetic", "call", "float", "leave"]
        if depth < 2:
            kinds += ["if", "loop", "switch", "cold", "alloca", "goto"]

        def inner(times=times):
            return self.statements(leave, depth + 1, times)

        match self.random.choice(kinds):
            case "call":
                return f"x += {self.call_of(self.callee(times=times))};"
            case "float":
                return "x += (unsigned)((x & 0xfff) * 1.25 + (float)(x >> 24));"
            case "leave":
                return f"if ({self.condition()}) {leave()}"
            case "if":
                return f"if ({self.condition()}) {{ {inner()} }} else {{ {inner()} }}"
            case "loop":
                return f"for (unsigned left = x % 4; left; left--) {{ {inner(times * 3)} }}"
            case "switch":
                return self.switch(lambda: inner() + self.random.choice([" break;", " break;", "", f" {leave()}"]))
            case "cold":
                return f"if (RARELY({self.condition()})) {{ {self.cold_call()} {inner()} }}"
            case "alloca":
                return """{ unsigned size = x % 64 + 1; volatile char *bytes = alloca(size);
                    bytes[size - 1] = x & 63; x += bytes[size - 1]; }"""
            case "goto":
                one, two, end = self.labels(3)
                return f"""{{ static void *volatile const ways[] = {{&&{one}, &&{two}}}; goto *ways[x & 1];
                    {one}: {self.arithmetic()} goto {end}; {two}: {self.arithmetic()} {end}:; }}"""
        return self.arithmetic()

    def labels(self, count):
        self.label_count += count
        return [f"label{number}" for number in range(self.label_count - count, self.label_count)]

    def switch(self, case):
        count = self.random.randint(5, 9)
        cold = self.random.randrange(2 * count)  # Only the table leads to this case.
        cases = " ".join(
            f"case {number}: {self.cold_call() if number == cold else ''} {case()}" for number in range(count)
        )
        if self.random.random() < 0.3:
            return f"switch (x % {count}) {{ {cases} break; default: __builtin_unreachable(); }}"
        return f"switch (x % {count + 2}) {{ {cases} }}"

    def cold_call(self):
        """Return a call of a new cold function, for which gcc moves the caller's block to a part of its own."""
        name = self.new_name("cold")
        self.define(name, "sink++;", VOID, "__attribute__((cold))", is_callable=False)
        return f"COUNT({name}); {name}();"

    def plain_exit(self):
        return self.random.choice([self.tail_call, self.indirect_tail_call, lambda: "return x;", lambda: "return 0;"])()

    def empty(self):
        self.define(self.new_name("empty"), "", VOID)

    def tiny(self):
        self.define(self.new_name("tiny"), f"return {self.random.choice(['x', '0', 'x + 1', '-x', 'sink', 'x > 9'])};")

    def ordinary(self):
        signature = self.random.choice(SIGNATURES)
        back = "{ sink = x; return; }" if signature is VOID else f"return {signature.result};"
        leave = self.plain_exit if signature is PLAIN else lambda: back
        body = f"{signature.start} {self.statements(leave)} {leave()}"
        self.define(self.new_name("ordinary"), body, signature)

    def forwarder(self):
        self.define(self.new_name("forwarder"), self.tail_call())

    def dispatcher(self):
        self.define(self.new_name("dispatcher"), self.indirect_tail_call())

    def choice(self):
        """Write a switch in a function that needs no frame, whose cases return or make tail calls."""
        body = self.switch(lambda: f"{self.arithmetic()} {self.plain_exit()}")
        self.define(self.new_name("choice"), f"{body} return x;")

    def interpreter(self):
        """Write threaded code, which goes from label to label by pointers, by indexes or by offsets."""
        *steps, stop = labels = self.labels(self.random.randint(3, 6))
        path = [*(self.random.randrange(len(steps)) for _ in range(6)), len(steps)]
        indexes = f"static const unsigned char path[] = {{{', '.join(map(str, path))}}};"
        indexes += " const volatile unsigned char *at = path + x % 7;"
        match self.random.randrange(3):
            case 0:
                start = f"static void *const path[] = {{{', '.join(f'&&{labels[step]}' for step in path)}}};"
                start += ' void *const *at = path + x % 7; __asm__("" : "+r"(at));'
                go = "goto **at++;"
            case 1:
                start = f"static void *const table[] = {{{', '.join(f'&&{label}' for label in labels)}}}; {indexes}"
                go = "goto *table[*at++];"
            case _:
                offsets = ", ".join(f"(char *)&&{label} - (char *)&&{stop}" for label in labels)
                start = f"static const int table[] = {{{offsets}}}; {indexes}"
                go = f"goto *((char *)&&{stop} + table[*at++]);"
        body = " ".join(f"{label}: {self.arithmetic()} {go}" for label in steps)
        self.define(self.new_name("interpreter"), f"{start} {go} {body} {stop}: {self.plain_exit()}")

    def bounded(self, name, limit):
        """Write the function through which others call a recursive one, with a small argument."""
        self.cost += limit
        self.define(self.new_name("bounded"), f"COUNT({name}); return {name}(x % {limit});")

    def recursive(self):
        name = self.new_name("recursive")
        body = f"if (!x) return {self.number()}; x = RESULT({name}, {name}(x - 1)); KEEP; {self.arithmetic()} return x;"
        self.define(name, body, is_callable=False)
        self.bounded(name, 6)

    def self_tail_calling(self):
        name = self.new_name("looping")
        if self.random.random() < 0.5:
            again = f"ACCOUNT({name}).self_tail_calls++; return {name}(x - 1);"
        else:
            again = f"static Plain *volatile self = {name}; COUNT({name}); return self(x - 1);"
        self.define(name, f"sink += x; if (!x) return sink; {again}", is_callable=False)
        self.bounded(name, 6)

    def tail_call_cycle(self):
        ping, pong = self.new_name("ping"), self.new_name("pong")
        self.definitions.append(f"static Plain {ping}, {pong};")
        for name, other in (ping, pong), (pong, ping):
            body = f"if (!x) return {self.number()}; COUNT({other}); return {other}(x - 1);"
            self.define(name, body, attributes="static", is_callable=False)
        self.bounded(ping, 6)

    def escaping(self):
        """Write a function that never returns, one that may call it, and one that it jumps back to."""
        bail, risky, guard = map(self.new_name, ("bail", "risky", "guard"))
        body = f"ACCOUNT({bail}).abandoned++; longjmp(escape, 1);"
        self.define(bail, body, VOID, "__attribute__((noreturn))", is_callable=False)
        body = f"if ({self.condition()}) {{ ACCOUNT({risky}).abandoned++; COUNT({bail}); {bail}(); }}"
        self.define(risky, f"{self.arithmetic()} {body} {self.plain_exit()}", is_callable=False)
        self.cost += 2
        self.define(guard, f"sink = x; if (setjmp(escape)) return 7; return RESULT({risky}, {risky}(sink));")
