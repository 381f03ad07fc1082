"""Reading the order and scope of a signal or a wait in PTX. A stress run alone would prove nothing.

`line` is the first line of the expression. Where no entry has such an access on it nothing is lacking, so ask
`has_access` too. Each check follows the branches, since nvcc does not lay blocks out in the order in which they run.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from patcher.verify.cuda.jobs import Line
from patcher.verify.cuda.ptx import Function, Statement, normalized, parse

_ELSEWHERE = frozenset({"shared", "local", "const", "param"})
_STRONG = frozenset({"atom", "red", "volatile", "relaxed", "acquire", "release"})
_REGISTER = re.compile(r"%\w+")
_START, _END = 0, 1

Edges = Mapping[int, Sequence[int]]


def has_access(ptx: str, line: Line) -> bool:
    """Whether any entry has an atomic, volatile or scoped access on the line. A target may skip its `#if` branch."""
    return any(flow.own for flow in _flows(ptx, line))


def check_signal(ptx: str, line: Line, system: bool) -> str | None:
    """What the signal lacks."""
    for flow in _flows(ptx, line):
        for index in flow.signals:
            if lack := flow.lack(index, "release", system, flow.before, _writes):
                return lack
    return None


def check_barrier(ptx: str, line: Line, in_warp: bool) -> str | None:
    """What a signal lacks that some threads give for the stores of others. With `in_warp`, a warp's barrier will do."""

    def is_enough(statement: Statement) -> bool:
        return _holds_block(statement) or (in_warp and statement.opcode == ("bar", "warp", "sync"))

    covered = all(flow.covers_writers(index, is_enough) for flow in _flows(ptx, line) for index in flow.signals)
    return None if covered else "a barrier before it"


def check_wait(ptx: str, line: Line, system: bool) -> str | None:
    """What the poll or the ticket lacks."""
    for flow in _flows(ptx, line):
        polls = (index for index in flow.own if flow.statements[index].opcode[0] in ("ld", "atom"))
        if lack := next(filter(None, (flow.lack(i, "acquire", system, flow.after, _accesses) for i in polls)), None):
            return lack
    return None


def _accesses(statement: Statement) -> bool:
    """A generic address may be a global one."""
    parts = {part.partition("::")[0] for part in statement.opcode}
    if "cp" in parts:
        return "global" in parts
    return bool(parts & {"ld", "ldu", "st", "atom", "red", "load", "store"}) and not (
        parts & _ELSEWHERE or _is_barrier(statement)
    )


def _writes(statement: Statement) -> bool:
    if statement.opcode[:1] == ("cp",):
        return bool(re.search(r"\.global\.shared", statement.text))
    return _accesses(statement) and not {"ld", "ldu", "load"}.intersection(statement.opcode)


def _is_barrier(statement: Statement) -> bool:
    return statement.opcode[:1] in (("bar",), ("barrier",)) and not {"warp", "arrive"}.intersection(statement.opcode)


def _holds_block(statement: Statement) -> bool:
    """With a count of threads after its number, a barrier holds only that many."""
    commas = 2 if "red" in statement.opcode else 0
    return _is_barrier(statement) and statement.operands.count(",") <= commas


def _reaches(statement: Statement, system: bool) -> bool:
    """An atomic with no scope has the GPU's."""
    return "sys" in statement.opcode if system else not {"cta", "cluster"}.intersection(statement.opcode)


def _is_fence(statement: Statement, order: str) -> bool:
    if statement.opcode[:1] not in (("fence",), ("membar",)):
        return False
    return {*statement.opcode[1:]} <= {order, "sc", "acq_rel", "cta", "cluster", "gl", "gpu", "sys"}


class _Flow:
    """The control flow of an entry, through the functions that it calls."""

    def __init__(self, functions: Sequence[Function], line: Line) -> None:
        self.statements = [Statement("", frozenset())] * 2
        self.after: dict[int, list[int]] = defaultdict(list)
        self.before: dict[int, list[int]] = defaultdict(list)
        spans = {}
        for function in functions:
            start = len(self.statements)
            self.statements += function.statements()
            spans[function.symbol] = range(start, len(self.statements))
        self._link(_START, spans[functions[0].symbol][0])
        self._link(spans[functions[0].symbol][-1], _END)
        for span in spans.values():
            self._connect(span, spans)
        self.own = [
            index
            for index, statement in enumerate(self.statements)
            if line in statement.lines and _STRONG.intersection(statement.opcode) and _accesses(statement)
        ]
        self.line = line
        self.signals = [index for index in self.own if _writes(self.statements[index])]

    def _link(self, source: int, target: int) -> None:
        self.after[source].append(target)
        self.before[target].append(source)

    def _connect(self, span: range, functions: Mapping[str, range]) -> None:
        # Inline assembly repeats its labels, each time within braces of its own.
        scopes: dict[int, tuple[int, ...]] = {}
        labels: dict[tuple[int, str], int] = {}
        scope: tuple[int, ...] = ()
        for index in span:
            text = self.statements[index].text
            scope = scopes[index] = (*scope, index) if text == "{" else scope[:-1] if text == "}" else scope
            if text.endswith(":"):
                labels[scope[-1], text[:-1].strip()] = index
        for index in span[:-1]:
            statement = self.statements[index]
            kind = "".join(statement.opcode[:1])
            names = re.findall(r"[\w$]+", statement.operands)
            called = [functions[name] for name in names if name in functions] if kind == "call" else []
            # A label's list of targets is reached through the label, so an indirect branch can go to any of them.
            if statement.text.startswith(".branchtargets"):
                kind, names = "bra", re.findall(r"[\w$]+", statement.text)
            for name in names if kind in ("bra", "brx") else ():
                for target in [labels[s, name] for s in scopes[index] if (s, name) in labels][-1:]:
                    self._link(index, target)
            for callee in called:
                self._link(index, callee[0])
                self._link(callee[-1], index + 1)
            if kind in ("ret", "exit"):
                self._link(index, span[-1] if kind == "ret" else _END)
            if statement.guard or not (called or kind in ("bra", "brx", "ret", "exit", "trap")):
                self._link(index, index + 1)

    def _walk(self, start: int, edges: Edges, stops: Callable[[int], bool]) -> set[int]:
        """All that can be reached. A path ends where it `stops`, unless other threads may skip that instruction."""
        seen, waiting = set[int](), list(edges[start])
        while waiting:
            if (index := waiting.pop()) not in seen:
                seen.add(index)
                if not (stops(index) and self.statements[index].guard in (None, self.statements[start].guard)):
                    waiting += edges[index]
        return seen

    def lack(
        self, index: int, order: str, system: bool, edges: Edges, needs: Callable[[Statement], bool]
    ) -> str | None:
        """It has the order itself, or a fence stands between it and every other access that `needs` one."""
        access = self.statements[index]
        ordered = bool({order, "acq_rel"}.intersection(access.opcode))

        def fenced(wide_enough: Callable[[Statement], bool]) -> bool:
            fences = {i for i, s in enumerate(self.statements) if _is_fence(s, order) and wide_enough(s)}
            seen = self._walk(index, edges, fences.__contains__).difference(self.own)
            # A poll may load its flag's address again on each trip.
            polls = self.own if order == "acquire" else ()
            looping = {i for poll in polls for i in self._walk(poll, self.before, fences.__contains__)}
            others = (i for i in seen if not (i in looping and self._is_load_on_line(i)))
            return bool(seen & fences) and not any(needs(self.statements[i]) for i in others)

        if _reaches(access, False) and (
            (ordered and _reaches(access, system)) or fenced(lambda s: _reaches(s, system))
        ):
            return None
        return f"the scope of the {'system' if system else 'GPU'}" if ordered or fenced(bool) else order

    def _is_load_on_line(self, index: int) -> bool:
        return self.line in self.statements[index].lines and self.statements[index].opcode[:1] == ("ld",)

    def covers_writers(self, signal: int, is_barrier: Callable[[Statement], bool]) -> bool:
        """After the barrier, only threads that passed the same tests as the signalling ones may still store."""
        seen = self._walk(signal, self.before, lambda index: is_barrier(self.statements[index]))
        stores = (index for index in seen.difference(self.own) if _writes(self.statements[index]))
        choosers = self._choosers(signal)
        return not choosers or all(choosers <= self._choosers(store) for store in stores if self._is_own_place(store))

    def _is_own_place(self, store: int) -> bool:
        """Whether threads store to different addresses."""
        address = self.statements[store].operands.partition("]")[0]
        return not self._varying.isdisjoint(_REGISTER.findall(address))

    @cached_property
    def _varying(self) -> set[str]:
        """The registers that are computed from the thread's index. What a call returns is taken to be."""
        found, size = {"%tid", "%laneid"}, 0
        computing = [s for s in self.statements if s.opcode and not s.operands.startswith("[")]
        while size != len(found):
            size = len(found)
            for statement in computing:
                result, _, inputs = statement.operands.partition(",")
                if "retval" in inputs or not found.isdisjoint(_REGISTER.findall(inputs)):
                    found.update(_REGISTER.findall(result))
        return found

    def _choosers(self, index: int) -> set[str]:
        """The predicates that let only some threads get to an instruction, through tests within tests."""
        deciding = [index]
        for decided in deciding:
            avoiding = self._walk(_END, self.before, decided.__eq__) - {decided} | {_END}
            deciding += [i for i in avoiding.difference(deciding) if not avoiding.issuperset(self.after[i])]
        return {(self.statements[i].guard or "").lstrip("! ") for i in deciding} & self._varying


def _flows(ptx: str, line: Line) -> Iterator[_Flow]:
    module, line = parse(ptx), (normalized(line[0]), line[1])
    for symbol in (function.symbol for function in module.functions.values() if function.is_entry):
        functions = module.reached(symbol)
        if any(line in function.lines for function in functions):
            yield _Flow(functions, line)
