"""A kernel's name as its source spells it, from a symbol or a signature."""

import re

_MANGLED = re.compile(r"_Z(N[KVr]*)?")
_COMPONENT = re.compile(r"L?(\d{1,4})")
_NOISE = re.compile(r"\(anonymous namespace\)|<unnamed>|\[[^][]*\]|\.kd\b|__device_stub__")


def base_name(symbol: str) -> str | None:
    """`scale` from `_ZN3ops5scaleIfEEvPT_`, and from `void ops::scale<float>(float*)`."""
    symbol = _NOISE.sub("", symbol).strip()
    if mangled := _MANGLED.match(symbol):
        return _demangled(symbol, mangled.end(), nested=bool(mangled[1]))
    depth, outside = 0, []
    for character in symbol:
        if character == "(" and not depth:
            break
        if character in "<>":
            depth = depth + 1 if character == "<" else max(depth - 1, 0)
        elif not depth:
            outside.append(character)
    words = "".join(outside).replace("::", " ").split()
    return words[-1][:200] if words and words[-1].isidentifier() and words[-1] != "operator" else None


def _demangled(symbol: str, start: int, nested: bool) -> str | None:
    """A kernel is never a member, so its name is the last before any template arguments."""
    name = None
    while (length := _COMPONENT.match(symbol, start)) and (nested or name is None):
        start = length.end() + int(length[1])
        name = symbol[length.end() : start] if start <= len(symbol) else None
    return name[:200] if name else None
