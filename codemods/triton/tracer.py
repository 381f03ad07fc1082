"""Reads a kernel, and the helpers that it calls, into one graph of values."""

import ast
import math
import operator
import re
from collections.abc import Sequence
from functools import reduce

from codemods.limits import TooLarge
from codemods.triton import intrinsics
from codemods.triton.flow import Builder, Flow
from codemods.triton.host import Frame, Host
from codemods.triton.kernels import JitFunction, functions_named, is_language
from codemods.triton.modules import Project
from codemods.triton.syntax import bound_names, dotted, scope_statements
from codemods.triton.values import BINARY, COMPARISONS, Condition, Op, Value

_CASTS = re.compile(r"\.to\(\w+\.int(?:32|64)\)|\w+\.cast\(|, \w+\.int(?:32|64)\)|[()]")


def trace(project: Project, kernel: JitFunction, max_values: float = math.inf) -> Flow:
    flow = Flow(kernel, max_values=max_values)
    tracer = Tracer(project, flow, kernel, (), ())
    for name in kernel.parameters:
        constexpr = "constexpr" in kernel.annotation(name)
        flow.parameters[name] = tracer.make(Op.PARAM, data=name, constexpr=constexpr)
    tracer.enter({name: _as_declared(tracer, parameter) for name, parameter in flow.parameters.items()})
    return flow


def _as_declared(tracer: "Tracer", parameter: Value) -> Value:
    """Triton cuts an argument to 32 bits where the kernel's annotation says so, and from 3.6 on `int` does."""
    if tracer.function.declared_type(parameter.data) not in ("int", "int32", "i32"):
        return parameter
    declared = tracer.make(Op.CAST, parameter, tracer.make(Op.DTYPE, data="int32"), data="declared")
    declared.syntax = tracer.function.parameters[parameter.data].annotation
    return declared


class Tracer(Builder):
    """Reads one call of one jit function."""

    def __init__(
        self,
        project: Project,
        flow: Flow,
        function: JitFunction,
        guard: tuple[Condition, ...],
        callers: tuple[JitFunction, ...],
    ) -> None:
        super().__init__(flow, function, guard)
        self.project = project
        self.stack = (*callers, function)
        self.names: dict[str, Value] = {}
        self._globals: dict[str, Value] = {}
        self.returned: list[tuple[tuple[Condition, ...], Value]] = []

    def enter(self, arguments: dict[str, Value]) -> Value:
        self.flow.functions[self.function] = None
        outside = len(self.guard)
        for name, parameter in self.function.parameters.items():
            default = self.function.defaults.get(name)
            given = arguments.get(name) or (self.value(default) if default else self.make(Op.OPAQUE, data=name))
            self.names[name] = binding = self.make(Op.SAME, given)
            binding.name, binding.syntax = name, parameter
        self._block(self.function.node.body)
        if not self.returned:
            return self.constant(None)
        result = self.returned[-1][1]
        for guard, value in reversed(self.returned[:-1]):
            test, holds = guard[-1] if len(guard) > outside else (self.constant(True), True)
            result = self._merge(test, *((value, result) if holds else (result, value)))
        return result

    # Statements

    def _block(self, statements: Sequence[ast.stmt]) -> bool:
        """Whether control can pass the end of `statements`."""
        return all(self._statement(statement) for statement in statements)

    def _statement(self, statement: ast.stmt) -> bool:
        # Each call of a helper is read anew, which for generated code can go on for minutes.
        if len(self.flow.values) > self.flow.max_values:
            raise TooLarge
        match statement:
            case ast.Assign(targets=targets, value=node):
                value = self.value(node)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target=target, annotation=annotation, value=ast.expr() as node):
                self._assign(target, self.value(node), "constexpr" in ast.unparse(annotation))
            case ast.AugAssign(target=target, op=op, value=node):
                before = self.value(target)
                before.syntax = None  # A cast cannot stand to the left of `+=`.
                value = self._binary(op, before, self.value(node))
                value.syntax = statement
                self._assign(target, value)
            case ast.Expr(value=node):
                self.value(node)
            case ast.Assert(test=test):
                self.flow.asserts.append(self.value(test))
            case ast.Return(value=node):
                self.returned.append((self.guard, self.value(node) if node else self.constant(None)))
                return False
            case ast.If():
                return self._branch(statement)
            case ast.For() | ast.While():
                self._loop(statement)
            case ast.With(body=body):
                return self._block(body)
        return True

    def _assign(self, target: ast.expr, value: Value, constexpr: bool = False) -> None:
        match target:
            case ast.Name():
                name, origin = target.id, value.origin
                # Assignment turns a constexpr number into a tensor, unless it is annotated.
                is_type = origin.op in (Op.DTYPE, Op.FUNCTION) or origin.data == "dtype"
                self.names[name] = self.make(Op.SAME, value, constexpr=constexpr or is_type)
                self.names[name].name = name
                value.name = value.name or name
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for i, part in enumerate(parts):
                    self._assign(part, self.item(value, i))

    def item(self, value: Value, position: int) -> Value:
        whole = value.origin
        if whole.op is Op.TUPLE and -len(whole.args) <= position < len(whole.args):
            return whole.args[position]
        if whole.op is Op.MERGE and any(arm.origin.op in (Op.TUPLE, Op.MERGE) for arm in whole.args[1:]):
            return self._merge(whole.args[0], self.item(whole.args[1], position), self.item(whole.args[2], position))
        return self.make(Op.OPAQUE, value, data="item")

    def _branch(self, statement: ast.If) -> bool:
        test = self.value(statement.test)
        if test.constexpr and test.origin.op is Op.CONST:
            return self._block(statement.body if test.origin.data else statement.orelse)
        wide_arm = _wide_arm(statement.body, statement.orelse) if self._may_gate(test, statement) else None
        before, outside, outcomes = self.names, self.guard, []
        for block, holds in ((statement.body, True), (statement.orelse, False)):
            self.names, self.guard, start = dict(before), (*outside, (test, holds)), len(self.flow.values)
            if self._block(block):
                outcomes.append((self.names, self.guard))
            if wide_arm is (not holds):
                self.flow.gated.update(self.flow.values[start:])
        self.names, self.guard = outcomes[0] if len(outcomes) == 1 else (before, outside)
        if len(outcomes) == 2:
            first, second = outcomes[0][0], outcomes[1][0]
            gate = wide_arm is not None
            self.names = first | {
                name: v if first.get(name, v) is v else self._merge(test, first[name], v, gate)
                for name, v in second.items()
            }
        return bool(outcomes)

    def _may_gate(self, test: Value, node: ast.If | ast.IfExp) -> bool:
        """Whether `_wide_arm` is worth its time."""
        lines = self.function.module.source.lines[node.lineno - 1 : node.end_lineno]
        if not test.constexpr or "int64" not in "".join(lines):
            return False
        if isinstance(node, ast.IfExp):
            return True
        # Arms that differ only in their casts bind the same names, or each name to itself.
        first, second = ({n for s in arm for n in bound_names(s)} for arm in (node.body, node.orelse))
        return first == second or (first ^ second) <= self.names.keys()

    def _merge(self, test: Value, first: Value, second: Value, gate: bool = False) -> Value:
        if first is second:
            return first
        a, b = first.origin, second.origin
        if a.op is Op.TUPLE and b.op is Op.TUPLE and len(a.args) == len(b.args):
            return self.make(Op.TUPLE, *(self._merge(test, x, y, gate) for x, y in zip(a.args, b.args, strict=True)))
        merged = self.make(Op.MERGE, test, first, second, data="gate" if gate else None)
        merged.name = first.name
        return merged

    def _loop(self, loop: ast.For | ast.While) -> None:
        outside, before = self.guard, dict(self.names)
        assigned = dict.fromkeys(name for statement in scope_statements(loop) for name in bound_names(statement))
        counter = self._counter(loop.iter) if isinstance(loop, ast.For) else None
        own = bound_names(loop)
        carried = {
            n: self.make(Op.CARRIED, self.names[n], constexpr=False)
            for n in assigned
            if n in self.names and n not in own
        }
        self.names |= carried
        if isinstance(loop, ast.While):
            counter = self.value(loop.test)
            self.flow.while_tests.append(counter)
        assert counter is not None
        self.guard = (*outside, (counter, True))
        if isinstance(loop, ast.For):
            self._assign(loop.target, counter, counter.constexpr)
        self._block(loop.body)
        for name, value in carried.items():
            value.args, value.data, value.name = (value.args[0], self.names[name]), counter, name
            value.vector |= self.names[name].vector
        # What a loop defines ends with it, unless the loop is unrolled.
        self.names, self.guard = (self.names if counter.constexpr else before) | carried, outside

    def _counter(self, node: ast.expr) -> Value:
        if not (isinstance(node, ast.Call) and dotted(node.func).endswith("range") and node.args):
            return self.make(Op.OPAQUE, self.value(node), data="item")
        bounds = [self.value(arg) for arg in node.args[:3]]
        step = next((self.value(keyword.value) for keyword in node.keywords if keyword.arg == "step"), None)
        if len(bounds) == 1:
            bounds.insert(0, self.constant(0))
        if len(bounds) == 2:
            bounds.append(step or self.constant(1))
        return self.make(Op.COUNTER, *bounds, constexpr=dotted(node.func).endswith("static_range"))

    # Expressions

    def value(self, node: ast.expr) -> Value:
        """A value of its own for each expression, so that a cast put around one changes exactly that value."""
        values = self.flow.values
        if type(node) is ast.Name and (read := self.names.get(node.id)):
            # Two in five of all values are made here.
            values.append(
                Value(Op.SAME, (read,), None, node, self.function, self.guard, "", read.constexpr, read.vector)
            )
            return values[-1]
        start = len(values)
        value = self._evaluate(node)
        if (
            value.syntax is not None
            or value.function is not self.function
            or len(values) == start
            or values[-1] is not value
        ):
            value = self.make(Op.SAME, value)
        value.syntax = node
        return value

    def _evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.BinOp():
                return self._binary(node.op, self.value(node.left), self.value(node.right))
            case ast.Call():
                return self._call(node)
            case ast.Constant():
                return self.constant(node.value)
            case ast.Name() | ast.Attribute() if (name := dotted(node)) and name.partition(".")[0] not in self.names:
                return self._global(node)
            case ast.Attribute(value=owner, attr="T" | "value"):
                return self.value(owner)
            case ast.Attribute(value=owner, attr=attribute):
                inner = self.value(owner)
                if attribute in ("dtype", "type", "element_ty"):
                    return self.make(Op.OPAQUE, inner, data="dtype", constexpr=True)
                return self.make(
                    Op.OPAQUE, data=attribute, constexpr=attribute in ("shape", "numel") or inner.constexpr
                )
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self.arithmetic(Op.SUB, self.constant(0), self.value(operand))
            case ast.UnaryOp(op=ast.Not() | ast.Invert(), operand=operand):
                return self.make(Op.NOT, self.value(operand))
            case ast.BoolOp(op=op, values=operands):
                logical = Op.AND if isinstance(op, ast.And) else Op.OR
                return reduce(lambda a, b: self.make(logical, a, b), [self.value(operand) for operand in operands])
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in COMPARISONS:
                return self._compare(op, self.value(left), self.value(right))
            case ast.IfExp():
                return self._choice(node)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return self.make(Op.TUPLE, *map(self.value, items))
            case ast.Subscript(value=owner, slice=index):
                whole = self.value(owner)
                if any(
                    isinstance(part, ast.Slice) or getattr(part, "value", 0) is None
                    for part in getattr(index, "elts", [index])
                ):
                    return whole
                position = self.value(index).number
                return self.make(Op.OPAQUE, whole, data="item") if position is None else self.item(whole, position)
        reads = [self.value(part) for part in ast.walk(node) if isinstance(part, ast.Name) and part.id in self.names]
        return self.make(Op.OPAQUE, *reads, data=type(node).__name__)

    def _global(self, node: ast.expr) -> Value:
        if (found := self._globals.get(name := dotted(node))) is None:
            frame = Frame(self.function.module, self.function.node, depth=1)
            found = self._globals[name] = Host(self.project).value(node, frame)
        if found.op in (Op.CONST, Op.DTYPE, Op.FUNCTION):
            return self.make(found.op, data=found.data)
        value = self.make(Op.OPAQUE, data="global")
        value.name = name.rpartition(".")[2]
        return value

    def _binary(self, op: ast.operator, left: Value, right: Value) -> Value:
        if type(op) in BINARY:
            return self.arithmetic(BINARY[type(op)], left, right)
        if isinstance(op, ast.Pow) and left.number is not None and right.number in range(65):
            return self.constant(left.number ** (right.number or 0))
        return self.make(Op.OPAQUE, left, right, data="float" if isinstance(op, ast.Div) else "bits")

    def _compare(self, op: ast.cmpop, left: Value, right: Value) -> Value:
        function = COMPARISONS[type(op)]
        if right.op is Op.CONST and right.data is None:
            if left.origin.op is Op.CONST or not _may_be_none(left):
                return self.constant(function(left.origin.op is Op.CONST and left.origin.data is None, True))
            absent = self.make(Op.IS_NONE, left, constexpr=True)
            return absent if function is operator.eq else self.make(Op.NOT, absent)
        if left.constexpr and right.constexpr and None not in (left.number, right.number):
            return self.constant(function(left.number, right.number))
        return self.make(Op.COMPARE, left, right, data=function)

    def _choice(self, node: ast.IfExp) -> Value:
        test, outside, arms = self.value(node.test), self.guard, []
        wide_arm = _wide_arm([node.body], [node.orelse]) if self._may_gate(test, node) else None
        for arm, holds in ((node.body, True), (node.orelse, False)):
            self.guard, start = (*outside, (test, holds)), len(self.flow.values)
            arms.append(self.value(arm))
            if wide_arm is (not holds):
                self.flow.gated.update(self.flow.values[start:])
        self.guard = outside
        return self._merge(test, arms[0], arms[1], wide_arm is not None)

    def _call(self, node: ast.Call) -> Value:
        module, callee = self.function.module, node.func
        root = dotted(callee).partition(".")[0]
        name = callee.attr if isinstance(callee, ast.Attribute) else root
        method = isinstance(callee, ast.Attribute) and (not root or root in self.names)
        args = [self.value(callee.value)] if isinstance(callee, ast.Attribute) and method else []
        for arg in node.args:
            value = self.value(arg.value if isinstance(arg, ast.Starred) else arg)
            args += value.origin.args if isinstance(arg, ast.Starred) and value.origin.op is Op.TUPLE else [value]
        keywords = {keyword.arg or "": self.value(keyword.value) for keyword in node.keywords}
        if method or is_language(module, root) or root == "triton":
            return intrinsics.call(self, name, args, keywords)
        if root in self.names:
            passed = self.names[root].origin.data
            helpers = [passed] if isinstance(passed, JitFunction) else []
        else:
            helpers = functions_named(self.project, module, callee, self.function.node)
        if helpers and not any(helper in self.stack for helper in helpers):
            given = [dict(zip(helper.parameters, args, strict=False)) | keywords for helper in helpers]
            tracers = [Tracer(self.project, self.flow, helper, self.guard, self.stack) for helper in helpers]
            results = [tracer.enter(arguments) for tracer, arguments in zip(tracers, given, strict=True)]
            return reduce(lambda a, b: self._merge(self.make(Op.OPAQUE, data="global"), a, b), results)
        outside = [r for r in self.project.resolve(module, dotted(callee), self.function.node) if isinstance(r, str)]
        if outside and outside[0].startswith("triton."):
            return intrinsics.call(self, outside[0].rpartition(".")[2], args, keywords)
        if root == name and name in ("min", "max"):
            return intrinsics.call(self, f"{name}imum", args, keywords)
        if root == name and name in ("int", "float", "abs", "exp", "exp2", "log", "log2"):
            return intrinsics.call(self, name, args, keywords)
        return self.make(Op.OPAQUE, *args, *keywords.values(), data=name)


def _may_be_none(value: Value) -> bool:
    return value.origin.op in (Op.PARAM, Op.MERGE, Op.CARRIED, Op.OPAQUE)


def _wide_arm(first: Sequence[ast.AST], second: Sequence[ast.AST]) -> bool | None:
    """If this `if` only picks between 32 and 64 bits, whether the 64-bit arm is its first."""
    texts = ["\n".join(map(ast.unparse, arm)) for arm in (first, second)]
    if ("int64" in texts[0]) == ("int64" in texts[1]):
        return None
    bare = [
        [line for line in _CASTS.sub("", text).splitlines() if not re.fullmatch(r"(.+) = \1", line)] for text in texts
    ]
    return "int64" in texts[0] if bare[0] == bare[1] else None
