"""Lists the ways in which people write a C++ or Rust function, given its demangled name."""

import functools

from markpatch.regexes import regex

_LONGEST = 4096
_UNWRITTEN = regex(r"\(anonymous namespace\)::|\[abi:\w+\]|(?<=std::)(?:__cxx11|__1)::|::(?=<(?!impl ))")
_LEADING_CONST = regex(r"(?<=[(<,]) ?const ((?:(?:unsigned|signed|long|short) )*[\w:]+(?:<[^<>]*>)?)")
_NEEDLESS_SPACE = regex(r" (?!\w)|(?<!\w) ")
_RESULT = regex(r".*(?:[ *&]|[>)](?=\w))")  # No space is left after a sign.
_DEFAULT_ARGUMENT = regex(r",std::(?:allocator|char_traits|default_delete|less|hash|equal_to)<")
_OPERATOR = regex(r"\boperator\b(?:\(\)|<=>|<<=?(?=[(<])|<=?|[^(<]+)")
_BRACKET = regex(r"->|[<>(){}]")
_LAST_PARAMETERS = regex(r"(?P<parameters>\(_*\))(?P<qualifiers>[a-z &]*)(?P<piece>\.[\w.]+)?$")
_RETURNS_FUNCTION = regex(r"\(_+\)(?=\()")  # as in void (*f<int>())(int)
_ARGUMENTS = regex(r"(?<=\w)<_*>")
_IMPLEMENTATION = regex(r"<(?P<type>[^<>]+?)(?:<.*>)? ?(?:as (?P<trait>[\w:]+).*)?>(?=::\w)")


@functools.lru_cache(maxsize=256)
def normalized(name: str) -> str:
    """Return a name or a pattern without what people write in several ways or leave out.

    That is spaces, the side that `const` is on, inline namespaces, and the standard library's default arguments.
    """
    name = _LEADING_CONST.sub(r"\1 const", _UNWRITTEN.sub("", " ".join(name[:_LONGEST].split())))
    name = _NEEDLESS_SPACE.sub("", name).replace("(void)", "()")
    while default := _DEFAULT_ARGUMENT.search(name):
        rest = name[default.end() - 1 :]
        name = name[: default.start()] + rest[_masked(rest).find(">") + 1 or len(rest) :]
    return name.replace("std::basic_string<char>", "std::string")


def spellings_of(demangled: str) -> set[str]:
    """Return the normalized forms of a name: with and without its result type, template arguments and parameters."""
    name = normalized(demangled)
    if implementation := _IMPLEMENTATION.match(name):  # Rust's <Type as Trait>::method
        method = name[implementation.end() :]
        owners = filter(None, implementation.group("type", "trait"))
        return {name, *(path for owner in owners for path in _paths(owner + method))}
    mask = _masked(name)
    if not (last := _LAST_PARAMETERS.search(mask)):
        return _paths(name)
    if (nested := _RETURNS_FUNCTION.search(mask)) and name.startswith("(*", nested.start()):
        return {name} | spellings_of(name[nested.start() + 2 : nested.end() - 1])
    piece, parameters = last["piece"] or "", name[last.start() : last.end("parameters")]
    start = result.end() if (result := _RESULT.match(mask, 0, last.start())) else 0
    endings = "", parameters, parameters + last["qualifiers"]
    return {name, *(path + ending + piece for path in _paths(name[start : last.start()]) for ending in endings)}


def _paths(path: str) -> set[str]:
    """Return a function's scopes and name with all template arguments, with none, and with its own or its scopes'."""
    mask = _masked(path)
    lists = [found.span() for found in _ARGUMENTS.finditer(mask)]
    own = [span for span in lists if span[1] == len(path)]
    return {_without(path, spans) for spans in ([], lists, own, lists[: len(lists) - len(own)])}


def _without(text: str, spans: list[tuple[int, int]]) -> str:
    for start, end in reversed(spans):
        text = text[:start] + text[end:]
    return text


def _masked(name: str) -> str:
    """Return a name with an underscore for each character that is inside brackets, or is part of an operator's name."""
    name = _OPERATOR.sub(lambda operator: "_" * len(operator[0]), name)
    pieces, depth, kept = [], 0, 0
    for bracket in _BRACKET.finditer(name):
        if bracket[0] in "<({":
            depth += 1
            if depth == 1:
                pieces.append(name[kept : bracket.end()])
                kept = bracket.end()
        elif bracket[0] != "->" and depth:
            depth -= 1
            if depth == 0:
                pieces.append("_" * (bracket.start() - kept))
                kept = bracket.start()
    return "".join(pieces) + name[kept:]
