"""Reading the PTX that nvcc writes with -lineinfo. A module can be tens of megabytes, so most is read on demand."""

import ctypes
import ctypes.util
import itertools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path

from patcher.verify.cuda.jobs import Line

_HEADER = re.compile(
    r"\n(?:\.(?:visible|weak|extern) +)*\.(entry|func)\s+(?:\.attribute\S* +)?(?:\([^)]*\) *)?([\w$]+)"
)
_FILE = re.compile(r'\.file\s+(\d+)\s+"(.*)"')
_PLACE = re.compile(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)\s+(\d+)")
_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")
_STATEMENT = re.compile(r"\.loc\s.*|[{}]|[\w$]+\s*:(?!:)|[^\s;][^;]*;")
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([a-z][\w.:]*)\s*(.*);", re.DOTALL)
_NAME = re.compile(r"(?<![\w$%.])[A-Za-z_$][\w$]*")
_DEBUGGING = re.compile(r"\.loc\s.*|\$L__(?:tmp|func_begin|func_end)\d+:")
_NUMBERED = re.compile(r"\$L__BB\d+|__local_depot\d+|__unnamed_\d+|\$str(?:\$\d+)?|\bprototype_\d+")
# These namespaces are named after a hash of the file, and mangled with their length in front.
_PRIVATE = re.compile(r"(\d\d)(_(?:GLOBAL__N_|INTERNAL)_\w+)")


@dataclass(frozen=True)
class Statement:
    """An instruction, or else a label, a brace or a directive, which have no opcode."""

    text: str
    lines: frozenset[Line]
    """Its own source line, and those of the calls through which it was inlined."""
    guard: str | None = None
    opcode: tuple[str, ...] = ()
    """Such as ("ld", "global", "f32")."""
    operands: str = ""


@dataclass(frozen=True)
class Function:
    symbol: str
    is_entry: bool
    start: int
    opening: int
    """Where its body starts."""
    end: int
    module: "Module" = field(repr=False, compare=False)

    @property
    def header(self) -> str:
        return self.module.text[self.start : self.opening]

    @property
    def body(self) -> str:
        return self.module.text[self.opening : self.end]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(_NAME.findall(_COMMENT.sub("", self.body))))

    @cached_property
    def lines(self) -> frozenset[Line]:
        places = {(file, line) for file, line, _ in _PLACE.findall(self.body)}
        return frozenset().union(*itertools.starmap(self.module.line, places))

    def statements(self) -> Iterator[Statement]:
        chains: dict[tuple[str, ...], frozenset[Line]] = {}
        lines = frozenset[Line]()
        for text in _STATEMENT.findall(_COMMENT.sub("", self.body)):
            if re.match(r"\.loc\s", text):
                own, *callers = _PLACE.findall(text)
                # `inlined_at` names the latest `.loc` at that place, which may have been inlined in its turn.
                outer = (chains.get(caller) or self.module.line(*caller[:2]) for caller in callers)
                lines = chains[own] = self.module.line(*own[:2]).union(*outer)
            elif parts := _INSTRUCTION.fullmatch(text):
                yield Statement(text, lines, parts[1], tuple(parts[2].split(".")), parts[3])
            else:
                yield Statement(text, lines)


class Module:
    def __init__(self, text: str) -> None:
        self.text = text
        self.functions: dict[str, Function] = {}
        """Those with a body, in the order of the text."""
        headers = list(_HEADER.finditer(text))
        for header, limit in zip(headers, [*(h.start() for h in headers[1:]), len(text)], strict=False):
            # Inline assembly can put a brace in the first column too, but neither first nor last.
            opening, closing = text.find("\n{", header.end(), limit), text.rfind("\n}", header.end(), limit)
            if opening >= 0:
                function = Function(header[2], header[1] == "entry", header.start(), opening, closing + 2, self)
                self.functions[function.symbol] = function
        self._files = {number: normalized(name) for number, name in _FILE.findall(text)}

    def line(self, file: str, number: str) -> frozenset[Line]:
        """Empty for line 0, which marks code that belongs to no line."""
        return frozenset({(self._files[file], int(number))} if int(number) and file in self._files else ())

    @cached_property
    def _outside(self) -> str:
        edges = [0, *(edge for f in self.functions.values() for edge in (f.start, f.end)), len(self.text)]
        return "".join(self.text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))

    @cached_property
    def dynamic_arrays(self) -> frozenset[str]:
        return frozenset(re.findall(r"\.extern \.shared .* ([\w$]+)\[\]", self._outside))

    @cached_property
    def tables(self) -> dict[str, list[str]]:
        """The names in each variable's initial value, which is how virtual functions are reached."""
        values = re.findall(r"([\w$]+)(?:\[\d*\])? = (.*);", self._outside)
        return {name: _NAME.findall(value) for name, value in values}

    def reached(self, *symbols: str) -> list[Function]:
        """These functions, then all that they may call."""
        found = list(dict.fromkeys(symbols))
        for symbol in found:
            names = self.functions[symbol].names if symbol in self.functions else self.tables[symbol]
            found += [n for n in dict.fromkeys(names) if (n in self.functions or n in self.tables) and n not in found]
        return [self.functions[symbol] for symbol in found if symbol in self.functions]


def normalized(path: Path | str) -> Path:
    """nvcc names a header as it was included, `..` and all."""
    return Path(os.path.normpath(path))


@lru_cache(maxsize=4)
def parse(ptx: str) -> Module:
    return Module(ptx)


@dataclass(frozen=True)
class Entry:
    """One instantiation of a kernel."""

    symbol: str
    qualified: str
    template_arguments: tuple[str, ...]
    parameter_types: tuple[str, ...]
    """Empty for `extern "C"`. Both are empty for a symbol too long to demangle."""
    parameter_sizes: tuple[int, ...]
    parameter_kinds: tuple[str, ...]
    """PTX types, such as "f32". A struct is "b8"."""
    max_threads: int | None
    module: Module = field(repr=False, compare=False)

    @property
    def name(self) -> str:
        return self.qualified.rpartition("::")[2]

    @cached_property
    def _functions(self) -> list[Function]:
        return self.module.reached(self.symbol)

    @cached_property
    def dynamic_shared(self) -> bool:
        return any(self.module.dynamic_arrays.intersection(function.names) for function in self._functions)

    @cached_property
    def lines(self) -> frozenset[Line]:
        """The source lines with code in it, or in a function that it calls."""
        return frozenset().union(*(function.lines for function in self._functions))

    @cached_property
    def code(self) -> str:
        """Equal for equal instructions, whichever build they come from."""
        text = _DEBUGGING.sub("", _COMMENT.sub("", "".join(f.header + f.body for f in self._functions)))
        # A kernel's mangled name, less its prefix, is part of the names of its parameters and shared arrays.
        own = re.escape(self.symbol[2:]) if self.symbol.startswith("_Z") else rf"\b{self.symbol}(?=_param_|\()"
        numbers: dict[str, int] = {}
        text = _without_hashes(re.sub(own, "$kernel", text))
        text = _NUMBERED.sub(lambda name: f"${numbers.setdefault(name[0], len(numbers))}", text)
        return "\n".join(filter(None, map(str.strip, text.splitlines())))


def entries(ptx: str) -> list[Entry]:
    return [_entry(function) for function in parse(ptx).functions.values() if function.is_entry]


def alone(ptx: str, symbol: str) -> str:
    """The module without the other entries, and without the functions that only they call."""
    module = parse(ptx)
    kept = {function.symbol for function in module.reached(symbol, *module.tables)}
    dropped = [function for function in module.functions.values() if function.symbol not in kept]
    edges = [0, *(edge for function in dropped for edge in (function.start, function.end)), len(ptx)]
    text = "".join(ptx[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    # ptxas refuses a function that is declared and never defined.
    gone = {function.symbol for function in dropped}
    return re.sub(_HEADER.pattern + r"[^;{]*;", lambda found: "" if found[2] in gone else found[0], text)


def _entry(function: Function) -> Entry:
    parameters = re.findall(r"\.param\s[^,]*?\.([busf])(\d+)\s[^,\[)]*(?:\[(\d+)\])?", function.header)
    bound = re.search(r"\.(?:maxntid|reqntid)\s+([\d, ]+)", function.header)
    return Entry(
        function.symbol,
        *_signature(function.symbol),
        tuple(int(bits) // 8 * int(count or 1) for _, bits, count in parameters),
        tuple(kind + bits for kind, bits, _ in parameters),
        math.prod(map(int, bound[1].split(","))) if bound else None,
        function.module,
    )


def _without_hashes(text: str) -> str:
    return _PRIVATE.sub(lambda found: "$private" + _without_hashes(found[2][int(found[1]) :]), text)


def _signature(symbol: str) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """It is read from the right, since a return type can hold any expression."""
    text = _demangled(symbol)
    if text is None:
        return _leading_name(symbol), (), ()
    # nvcc wraps a static function in a namespace whose name changes from build to build.
    text, parameters = _last_list(re.sub(r"\b_INTERNAL_\w+::", "", text))
    text, arguments = _last_list(text) if text.endswith(">") else (text, ())
    start = next((index + 1 for index, depth in _depths(text) if not depth and text[index] == " "), 0)
    return text[start:], arguments, parameters


def _depths(text: str) -> Iterator[tuple[int, int]]:
    """From the right, each index with the depth of brackets to its left. In round ones `<` may be an operator."""
    rounds = angles = 0
    for index in reversed(range(len(text))):
        rounds += (text[index] in ")]}") - (text[index] in "([{")
        angles += 0 if rounds else (text[index] == ">") - (text[index] == "<")
        yield index, rounds + angles


def _last_list(text: str) -> tuple[str, tuple[str, ...]]:
    """What comes before the brackets that end the text, and the items in them."""
    start = next((index for index, depth in _depths(text) if not depth), 0)
    inner = text[start + 1 : -1]
    commas = sorted(index for index, depth in _depths(inner) if not depth and inner[index] == ",")
    items = (inner[left + 1 : right].strip() for left, right in itertools.pairwise([-1, *commas, len(inner)]))
    return text[:start], tuple(filter(None, items))


def _leading_name(symbol: str) -> str:
    """libstdc++ gives up on symbols of more than 1,024 characters."""
    parts, rest = list[str](), re.sub(r"^_ZN?L?", "", symbol)
    while (length := re.match(r"L?(\d+)", rest)) and (symbol.startswith("_ZN") or not parts):
        end = length.end() + int(length[1])
        parts.append(re.sub(r"_GLOBAL__N_.*", "(anonymous namespace)", rest[length.end() : end]))
        rest = rest[end:]
    return "::".join(parts) or symbol


@cache
def _runtime() -> ctypes.CDLL:
    library = ctypes.CDLL(ctypes.util.find_library("stdc++") or "libstdc++.so.6")
    library.__cxa_demangle.restype = ctypes.c_void_p
    return library


def _demangled(symbol: str) -> str | None:
    address = _runtime().__cxa_demangle(symbol.encode(), None, None, None) if symbol.startswith("_Z") else None
    if not address:
        return None
    text = ctypes.string_at(address).decode()
    _runtime().free(ctypes.c_void_p(address))
    return text
