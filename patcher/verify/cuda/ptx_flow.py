"""What each PTX instruction means to the memory model, and which can run after which."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from codemods.core.ordering import Scope
from patcher.verify.cuda.flow import END, START, THREAD, Barrier, Flow, Instruction
from patcher.verify.cuda.jobs import Line
from patcher.verify.cuda.ptx import Function, Statement, parse

_ELSEWHERE = frozenset({"shared", "local", "const", "param"})
_STRONG = frozenset({"atom", "red", "volatile", "relaxed", "acquire", "release", "cv", "wt"})
_SCOPES = {"cta": Scope.BLOCK, "cluster": Scope.CLUSTER, "gl": Scope.DEVICE, "gpu": Scope.DEVICE, "sys": Scope.SYSTEM}
_FENCES = frozenset({"fence", "membar", "sc", "acq_rel", "acquire", "release", *_SCOPES})
_OPERAND = re.compile(r"-?[%\w$][\w$.]*")
_ADDRESS = re.compile(r"\[(.*?)\]")


def flows(ptx: str, lines: Collection[Line]) -> Iterator[Flow]:
    """One for each entry with code on any of the lines, through the functions that it calls."""
    module = parse(ptx)
    for symbol in (function.symbol for function in module.functions.values() if function.is_entry):
        functions = module.reached(symbol)
        if any(not function.lines.isdisjoint(lines) for function in functions):
            yield _flow(functions)


def _flow(functions: Sequence[Function]) -> Flow:
    statements, spans = [Statement("", frozenset())] * 2, dict[str, range]()
    instructions = [Instruction()] * 2
    for number, function in enumerate(functions):
        own = list(function.statements())
        spans[function.symbol] = range(len(statements), len(statements) + len(own))
        statements += own
        instructions += [_instruction(statement, number) for statement in own]
    entry = spans[functions[0].symbol]
    links = [link for span in spans.values() for link in _links(statements, span, spans)]
    return Flow(instructions, [(START, entry[0]), (entry[-1], END), *links])


def _links(statements: Sequence[Statement], span: range, functions: Mapping[str, range]) -> Iterator[tuple[int, int]]:
    # Inline assembly repeats its labels, each time within braces of its own.
    scopes: dict[int, tuple[int, ...]] = {}
    labels: dict[tuple[int, str], int] = {}
    scope: tuple[int, ...] = ()
    for index in span:
        text = statements[index].text
        scope = scopes[index] = (*scope, index) if text == "{" else scope[:-1] if text == "}" else scope
        if text.endswith(":"):
            labels[scope[-1], text[:-1].strip()] = index
    for index in span[:-1]:
        statement = statements[index]
        kind = "".join(statement.opcode[:1])
        names = re.findall(r"[\w$]+", statement.operands)
        called = [functions[name] for name in names if name in functions] if kind == "call" else []
        # A label's list of targets is reached through the label, so an indirect branch can go to any of them.
        if statement.text.startswith(".branchtargets"):
            kind, names = "bra", re.findall(r"[\w$]+", statement.text)
        for name in names if kind in ("bra", "brx") else ():
            for target in [labels[s, name] for s in scopes[index] if (s, name) in labels][-1:]:
                yield index, target
        for callee in called:
            yield index, callee[0]
            yield callee[-1], index + 1
        if kind in ("ret", "exit"):
            yield index, span[-1] if kind == "ret" else END
        if statement.guard or not (called or kind in ("bra", "brx", "ret", "exit", "trap")):
            yield index, index + 1


def _instruction(statement: Statement, function: int) -> Instruction:
    def operands(text: str) -> frozenset[str]:
        """Each function numbers its registers anew."""
        names = _OPERAND.findall(text)
        return frozenset(f"{name}#{function}" if re.fullmatch(r"%[a-z]+\d+", name) else name for name in names)

    if not statement.opcode:
        return Instruction()
    kind, parts = statement.opcode[0], {part.partition("::")[0] for part in statement.opcode}
    barrier = _barrier(statement)
    has_no_result = statement.operands.startswith("[") or kind in ("bra", "brx", "call")
    has_no_result |= bool(barrier) and kind != "mbarrier" and "red" not in parts
    result, rest = ("", statement.operands) if has_no_result else _split(statement.operands)
    inputs = operands(rest)
    if "retval" in rest:
        inputs = frozenset({THREAD})
    elif kind == "ld" and "param" in parts:
        inputs = frozenset({rest.strip(" []")})
    loads = not barrier and bool(parts & {"ld", "ldu", "load", "atom"})
    stores = not barrier and bool(parts & {"st", "store", "atom", "red"})
    # A generic address may be a global one. What `.nc` loads is never written.
    is_global = not parts & {*_ELSEWHERE, "nc"}
    copies = kind == "cp" and "global" in parts
    copies_out = copies and ".global.shared" in statement.text
    is_fence = kind in ("fence", "membar") and parts <= _FENCES
    is_access = is_global and (loads or stores)
    orders = parts & {"acquire", "release", "acq_rel"} if is_fence or is_access else set()
    both_ways = "acq_rel" in orders or (is_fence and not orders)
    addend = rest.rpartition(",")[2] if kind == "mad" else ""
    return Instruction(
        ".".join(statement.opcode),
        statement.lines,
        results=operands(result),
        inputs=inputs,
        addends=inputs if kind in ("add", "sub", "mov", "cvta", "selp", "ld") else operands(addend),
        guard=operands(statement.guard or ""),
        address=operands(" ".join(_ADDRESS.findall(statement.operands))),
        reads=(loads and is_global) or (copies and not copies_out),
        writes=(stores and is_global) or copies_out,
        stashes=stores and not is_global,
        fetches=loads and (bool(parts & {"shared", "local"}) or "retval" in rest),
        strong=is_access and bool(parts & _STRONG),
        scope=max((_SCOPES[part] for part in parts & _SCOPES.keys()), default=Scope.DEVICE),
        releases=both_ways or "release" in orders,
        acquires=both_ways or "acquire" in orders,
        barrier=barrier,
    )


def _split(operands: str) -> tuple[str, str]:
    """The result, which may be a vector, and the rest."""
    result, _, rest = operands.partition("}," if operands.startswith("{") else ",")
    return result, rest


def _barrier(statement: Statement) -> Barrier:
    match statement.opcode:
        case ("mbarrier", "try_wait" | "test_wait", *_):
            return Barrier.SOME
        case ("bar", "warp", *_):
            return Barrier.WARP
        case ("bar" | "barrier", *rest) if "arrive" not in rest:
            # With a count of threads after its number, a barrier holds only that many.
            has_count = statement.operands.count(",") > (2 if "red" in rest else 0)
            return Barrier.SOME if has_count else Barrier.BLOCK
    return Barrier.NONE
