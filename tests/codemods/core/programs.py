"""Random kernels, each spelled in Triton, in C++, and in the Python that runs it on exact integers."""

import itertools
import random
import re
import textwrap
from collections import defaultdict

from codemods.core import form
from codemods.cuda.analysis import Analysis
from codemods.cuda.lowering import Lowering
from codemods.triton.ranked import lowered
from tests.codemods import snippets
from tests.codemods.cuda import snippets as cuda_snippets

LANES = 4
_MAX_TRIPS = 40


class Abandoned(Exception):
    """The program does what is undefined, or runs for too long."""


class Generator:
    """It writes Python, with calls for what the languages spell differently."""

    def __init__(self, seed):
        self.rng, self.count = random.Random(seed), 0

    def program(self):
        first = [f"{name} = {self.value(['pid', 'lane', 'n', 'm'], 1)}" for name in "uvw"]
        return [*first, *self.block(["pid", "lane", "n", "m", *"uvw"], 2), self.store([*"uvw"])]

    def value(self, names, depth):
        pick = self.rng.choice
        if not depth or self.rng.random() < 0.15:
            return pick(names) if self.rng.random() < 0.75 else pick(["0", "1", "2", "3", "8", "(-1)", "(-5)"])
        a, b = self.value(names, depth - 1), self.value(names, depth - 1)
        a = pick(names) if not re.search("[a-z]", a) else a
        divisor, count = pick(["n", "m", "2", "3", "(-3)", "(lane + 1)", b]), pick(["1", "2", "lane", "(n % 3)"])
        sums = [f"({a} {operator} {b})" for operator in "+++--**&|^"]
        others = [f"div({a}, {divisor})", f"rem({a}, {divisor})", f"min({a}, {b})", f"max({a}, {b})"]
        others += [f"({a} << {count})", f"({a} >> {count})", f"where({self.test(names, 0)}, {a}, {b})", f"(~{a})"]
        others += [f"({a} - div({a}, n) * n)", f"(min({a} + m, {b}) - {a})"]
        return pick(sums + others)

    def test(self, names, depth=1):
        pick = self.rng.choice
        if depth and self.rng.random() < 0.3:
            return f"{pick(['both', 'either'])}({self.test(names, 0)}, {self.test(names, 0)})"
        left = self.value(names, depth) if self.rng.random() < 0.3 else pick(names)
        left = left if re.search("[a-z]", left) else pick(names)
        return f"({left} {pick(['<', '<', '<=', '>', '>=', '==', '!='])} {self.value(names, depth)})"

    def store(self, names):
        self.count += 1
        return f"store({self.count}, {self.value(names, self.rng.randint(0, 2))}, {self.test(names)})"

    def block(self, names, depth):
        return [line for _ in range(self.rng.randint(1, 3)) for line in self.statement(names, depth)]

    def statement(self, names, depth):
        pick, target = self.rng.choice, self.rng.choice("uvw")
        steady = [name for name in names if name not in "uvw"]

        def inner(*more):
            return ["    " + line for line in self.block([*names, *more], depth - 1)]

        match self.rng.randrange(8 if depth else 5):
            case 0:
                return [f"{target} = {self.value(names, 2)}"]
            case 1 | 2:
                update = pick([f"{target} {pick('++-')} {self.value(steady, 1)}"] * 4 + [f"div({target}, 2)"])
                return [f"{target} = {update}"]
            case 3 | 4:
                return [self.store(names)]
            case 5:
                return [f"if {self.test(names)}:", *inner(), *(["else:", *inner()] if pick([0, 1]) else [])]
            case 6:
                start, stop, step = self.value(steady, 0), self.value(steady, 1), pick(["1", "2", "m", "-1", "-2"])
                return [f"for i{depth} in range({start}, {stop}, {step}):", *inner(f"i{depth}")]
        test = f"({target}{pick(['', '', ' + 2', ' + lane'])} {pick(['<', '<='])} {self.value(steady, 1)})"
        return [f"while {test}:", *inner(), f"    {target} = {target} + {pick(['1', '3', 'm'])}"]


def run(lines, n, m, programs):
    """The offsets of each store, by its number and then by the program and lane."""
    stored, trips = defaultdict(lambda: defaultdict(list)), [0]

    def div(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    def store(number, offset, mask):
        if mask:
            stored[number][names["pid"], names["lane"]].append(offset)

    def tick():
        trips[0] += 1
        if trips[0] > _MAX_TRIPS or max(abs(names[name]) for name in "uvw") > 2**24:
            raise Abandoned

    names = {"n": n, "m": m, "div": div, "rem": lambda a, b: a - div(a, b) * b, "store": store, "tick": tick}
    names |= {"where": lambda c, a, b: a if c else b, "both": min, "either": max}
    text = re.sub(r"(?m)^( *)((?:for|while) .*)$", r"\1\2\n\1    tick()", "\n".join(lines))
    code = compile(text, "", "exec")
    for names["pid"] in range(programs):
        for names["lane"] in range(LANES):
            trips[0] = 0
            try:
                exec(code, names)
            except (ZeroDivisionError, Abandoned):
                continue
    return stored


def _spelled(lines, calls):
    """`calls` gives the text for each function of the generator's."""
    text = "\n".join(lines)
    while found := list(re.finditer(rf"\b({'|'.join(calls)})\(", text)):
        call, depth, cuts = found[-1], 1, [found[-1].end() - 1]
        for place in range(call.end(), len(text)):
            depth += (text[place] == "(") - (text[place] == ")")
            if not depth or (depth == 1 and text[place] == ","):
                cuts.append(place)
            if not depth:
                break
        arguments = [text[start + 1 : end].strip() for start, end in itertools.pairwise(cuts)]
        text = text[: call.start()] + calls[call[1]].format(*arguments) + text[cuts[-1] + 1 :]
    return text.replace("@", "")


def in_triton(lines):
    calls = {"div": "({} // {})", "rem": "({} % {})", "both": "({} & {})", "either": "({} | {})"}
    calls |= {"min": "tl.minimum({}, {})", "max": "tl.maximum({}, {})", "where": "tl.where@({}, {}, {})"}
    body = _spelled(lines, calls | {"store": "tl.store@(x{}_ptr + {}, 0, mask={})"})
    tensors = ", ".join(re.findall(r"x\d+_ptr", body))
    body = textwrap.indent(f"pid = tl.program_id(0)\nlane = tl.arange(0, {LANES})\n{body}", "    ")
    launch = f"def launch({tensors}, n, m, programs):\n    kernel[(programs,)]({tensors}, n, m)\n"
    return snippets.module(f"@triton.jit\ndef kernel({tensors}, n, m):\n{body}\n{launch}")


def in_cuda(lines):
    calls = {"div": "({} / {})", "rem": "({} % {})", "both": "({} && {})", "either": "({} || {})"}
    calls |= {"where": "({} ? {} : {})", "store": "if ({2}) x{0}_ptr[{1}] = 0"}
    body, depth = [], 0
    for line in [*_spelled(lines, calls).splitlines(), ""]:
        own = (len(line) - len(line.lstrip())) // 4
        body, depth = [*body, "}" * (depth - own)], own
        if loop := re.fullmatch(r" *for (\w+) in range\((.+?), (.+), (-?\w+)\):", line):
            name, start, stop, step = loop.groups()
            line = f"for (int {name} = {start}; {name} {'>' if step[0] == '-' else '<'} {stop}; {name} += {step}):"
        line = re.sub(r"^( *(?:if|while)) (.*):$", r"\1 (\2):", line)
        body.append(line[:-1] + " {" if line.endswith(":") else line + ";")
    text = "\n".join(body)
    tensors = re.findall(r"x\d+_ptr", text)
    parameters = "".join(f"char* {name}, " for name in tensors) + "int n, int m"
    return (
        f"__global__ void kernel({parameters}) {{\nint pid = blockIdx.x, lane = threadIdx.x;\n"
        f"int u, v, w;\n{text}\n}}\n"
        f"void launch({parameters}, int programs) {{ kernel<<<programs, {LANES}>>>({', '.join(tensors)}, n, m); }}\n"
    )


def triton_program(text) -> form.Program:
    [kernel] = snippets.kernels(text)
    return lowered(kernel)[0].program


def cuda_program(text) -> form.Program:
    project = cuda_snippets.project_of(text)
    [kernel] = Analysis(project.sources).kernels_in(project.files)
    return Lowering(kernel.views[0]).program()
