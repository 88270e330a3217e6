"""Knows which of the arithmetic flags each x86 instruction reads and sets."""

from markpatch.arch.neutral import FLAGS, Instruction
from markpatch.arch.sequences import NO_STATE, State, StateUse
from markpatch.regexes import regex

ALL_FLAGS = frozenset("CPZSO")  # carry, parity, zero, sign and overflow

_CONDITIONAL = regex(r"(?:j|set|f?cmov|loop)n?(o|[abcesz]|[ab]e|[pu]|[lg]e?)")
_TESTED = {"o": "O", "b": "C", "c": "C", "ae": "C", "e": "Z", "z": "Z", "be": "CZ", "a": "CZ", "s": "S"}
_TESTED |= {"p": "P", "u": "P", "l": "SO", "ge": "SO", "le": "ZSO", "g": "ZSO"}
_READ = dict.fromkeys(["adc", "sbb", "rcl", "rcr", "cmc", "adcx", "salc", "daa", "das"], "C")
_READ |= {"adox": "O", "into": "O", "lahf": "CPZS"}
# A flag that an instruction leaves undefined counts as set.
_SETS_ALL = regex(
    r"ad[cd]|s[bu]b|andn?|x?or|neg|i?mul|i?div|xadd|cmpxchg|bs[fr]|[lt]zcnt|popcnt|bextr|bls(?:i|r|msk)|bzhi"
    r"|rdrand|rdseed|v?pcmp[ei]str[im]|(?:cmps|scas)[bwdq]|s[ah][lr]|sh[lr]d"
)
_COMPARES = regex(r"cmp|test|v?u?comis[sd]|fu?com(?:i|ip|pi)|v?ptest|vtestp[sd]|k(?:or)?test[bwdq]")
_SET = dict.fromkeys(["inc", "dec"], "PZSO") | dict.fromkeys(["rol", "ror", "rcl", "rcr"], "CO")
_SET |= dict.fromkeys(["bt", "bts", "btr", "btc"], "CPSO") | dict.fromkeys(["stc", "clc", "cmc", "adcx"], "C")
_SET |= {"adox": "O", "cmpxchg8b": "Z", "cmpxchg16b": "Z", "sahf": "CPZS"}
_SHIFTS = regex(r"s[ah][lr]|sh[lr]d|r[oc][lr]")
# capstone says that these write the flags register, which is so only for its other bits, or not at all.
_KEEPS_ALL = regex(r"cld|std|cli|sti|(?:movs|stos|lods)[bwdq]|syscall|sysenter|int|prefetch\w*|f\w+|set\w+|lahf")


def flag_use(instruction: Instruction) -> StateUse:
    """Return what an instruction does with the flags."""
    *prefixes, name = instruction.mnemonic.split() or [""]
    if name.startswith("pushf"):
        return StateUse(reads=ALL_FLAGS)
    if name.startswith("popf"):
        return StateUse(sets=ALL_FLAGS, restores=True)
    if condition := _CONDITIONAL.fullmatch(name):
        return StateUse(reads=frozenset(_TESTED[condition[1]]))
    reads, written = frozenset(_READ.get(name, "")), _written_by(name, instruction)
    has_no_count = _SHIFTS.fullmatch(name) and instruction.operands.endswith((", cl", ", 0"))
    if has_no_count or any(prefix.startswith("rep") for prefix in prefixes):  # With a count of 0, nothing changes.
        return StateUse(reads, may_set=written)
    if not written and FLAGS in dict(instruction.sets) and not _KEEPS_ALL.fullmatch(name):
        return StateUse(reads, may_set=ALL_FLAGS)
    only_compares = bool(_COMPARES.fullmatch(name)) or name in ("bt", "stc", "clc", "cmc")
    return StateUse(reads, written, restores=name == "sahf", only_compares=only_compares)


def _written_by(name: str, instruction: Instruction) -> State:
    if name == "cmpsd" and "xmm" in instruction.operands:
        return NO_STATE
    return ALL_FLAGS if _SETS_ALL.fullmatch(name) or _COMPARES.fullmatch(name) else frozenset(_SET.get(name, ""))
