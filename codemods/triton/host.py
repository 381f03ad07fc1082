"""Reads the Python around a launch into values, without running it."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from codemods.limits import HOST_CALLS
from codemods.triton import tensors
from codemods.triton.folding import (
    MAX_ITEMS,
    builtin,
    compare,
    entries,
    give_name,
    is_spread,
    logical,
    mapping,
    merge,
    negate,
    same,
    unknown_items,
)
from codemods.triton.kernels import defaults, jit_functions
from codemods.triton.modules import Definition, Module, Project
from codemods.triton.syntax import bound_names, dotted, scope_statements
from codemods.triton.tensors import sequence, symbol_of
from codemods.triton.values import BINARY, Condition, Op, Symbol, Value, compute, const


@dataclass
class Frame:
    module: Module
    scope: ast.AST
    names: dict[str, Value] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)
    returned: list[tuple[list[Condition], Value]] = field(default_factory=list)
    depth: int = 0
    jumps: list[dict[str, Value]] = field(default_factory=list)
    """The names as each `break` or `continue` of the loop being read leaves them."""


@dataclass(frozen=True)
class Closure:
    node: ast.Lambda | ast.FunctionDef
    frame: Frame


Arguments = tuple[list[Value], dict[str, Value]]
"""An item of unknown length in the positional ones, from `*x`, is `Op.SHAPE`, `Op.STRIDES` or `Op.OPAQUE`."""


class Host:
    """One reading of a host function. `watch` sees each call in it, with the state at that point."""

    def __init__(self, project: Project, watch: Callable[[ast.Call, Frame], bool] = lambda call, frame: False) -> None:
        self.project = project
        self._watch = watch
        self._keys: dict[str, int] = {}
        self._known: dict[tuple[object, str], Value] = {}
        self._entered: set[ast.AST] = set()
        self._calls = self._branches = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether it has stopped following calls."""
        return self._calls > HOST_CALLS

    def symbol(self, key: str, *names: str) -> Value:
        count = self._keys[key] = self._keys.get(key, 0) + 1
        return Value(Op.SYMBOL, (), Symbol(f"{key}#{count}", list(names)))

    def enter(self, module: Module, scope: ast.AST, given: Arguments | None = None) -> Frame:
        """A frame for `scope`. Parameters that are not `given` become symbols."""
        frame = Frame(module, scope)
        if isinstance(scope, ast.FunctionDef | ast.Lambda):
            self._bind(scope.args, given, frame)
        return frame

    def _bind(self, signature: ast.arguments, given: Arguments | None, frame: Frame) -> None:
        positional, keywords = given or ([], {})
        parameters = [*signature.posonlyargs, *signature.args]
        bound = dict(zip((p.arg for p in parameters), positional, strict=False)) | keywords
        fallback = defaults(signature)
        for parameter in (*parameters, *signature.kwonlyargs):
            name = parameter.arg
            default = self.value(fallback[name], frame) if name in fallback and name not in bound else None
            value = bound.get(name) or (default if given else None)
            if value is None:
                value = self.symbol(name)
                annotation = frame.module.source.segment(parameter.annotation) if parameter.annotation else ""
                absent = default is not None and default.op is Op.CONST and default.data is None
                value.data.default = None if absent else default
                value.data.optional = absent or "Optional" in annotation or "None" in annotation
                value.data.tensor = "Tensor" in annotation
            frame.names[name] = value
            give_name(value, name)

    # Statements

    def run(self, statements: Sequence[ast.stmt], frame: Frame) -> bool:
        """Read `statements` into `frame`, and say whether control can pass their end."""
        return all(self._statement(statement, frame) for statement in statements)

    def _statement(self, statement: ast.stmt, frame: Frame) -> bool:
        match statement:
            case ast.Assign(targets=targets, value=node):
                value = self._unpacked(node, targets[0], frame)
                for target in targets:
                    self._assign(target, value, frame)
            case ast.AnnAssign(target=target, value=ast.expr() as node):
                self._assign(target, self.value(node, frame), frame)
            case ast.AugAssign(target=target, op=op, value=node):
                self._assign(target, self._binary(op, self.value(target, frame), self.value(node, frame)), frame)
            case ast.Assert(test=test) | ast.Expr(ast.Call(ast.Attribute(ast.Name("torch"), "_check"), [test, *_])):
                frame.conditions.append((self.value(test, frame), True))
                tensors.learn(frame.conditions[-1][0], not self._branches)
            case ast.Expr(value=node):
                self.value(node, frame)
            case ast.Return(value=node):
                frame.returned.append((list(frame.conditions), self.value(node, frame) if node else const(None)))
                return False
            case ast.Raise():
                return False
            case ast.Continue() | ast.Break():
                frame.jumps.append(dict(frame.names))
                return False
            case ast.If():
                return self._branch(statement, frame)
            case ast.For(target=target, iter=node, body=body):
                self._assign(target, self._loop_item(node, frame), frame)
                self._loop(body, frame)
            case ast.While(body=body):
                self._loop(body, frame)
            case ast.With(body=body):
                return self.run(body, frame)
            case ast.Try(body=body, handlers=handlers, orelse=orelse, finalbody=final):
                for block in (*(handler.body for handler in handlers), body, orelse, final):
                    self._maybe(block, frame)
            case ast.Match(cases=cases):
                self._match(cases, frame)
            case ast.FunctionDef(name=name):
                frame.names[name] = Value(Op.FUNCTION, data=Closure(statement, frame))
        return True

    def _maybe(self, body: Sequence[ast.stmt], frame: Frame) -> bool:
        known = len(frame.conditions)
        passes = self.run(body, frame)
        del frame.conditions[known:]
        return passes

    def _loop(self, body: Sequence[ast.stmt], frame: Frame) -> None:
        """One trip stands for all."""
        outer, frame.jumps = frame.jumps, []
        self._maybe(body, frame)
        frame.names, frame.jumps = self._any_of([frame.names, *frame.jumps]), outer

    def _match(self, cases: Sequence[ast.match_case], frame: Frame) -> None:
        before, outcomes = frame.names, []
        self._branches += 1
        for case in cases:
            frame.names = dict(before)
            if self._maybe(case.body, frame):
                outcomes.append(frame.names)
        self._branches -= 1
        last = cases[-1]
        is_exhaustive = isinstance(last.pattern, ast.MatchAs) and not (last.pattern.pattern or last.guard)
        frame.names = self._any_of(outcomes if is_exhaustive and outcomes else [*outcomes, before])

    def _any_of(self, outcomes: Sequence[dict[str, Value]]) -> dict[str, Value]:
        return reduce(lambda first, second: _merged(self.symbol("path"), first, second), outcomes)

    def _branch(self, statement: ast.If, frame: Frame) -> bool:
        test = self.value(statement.test, frame)
        if test.op is Op.CONST and frame.depth:
            return self.run(statement.body if test.data else statement.orelse, frame)
        before, known, outcomes = frame.names, list(frame.conditions), []
        for block, holds in ((statement.body, True), (statement.orelse, False)):
            frame.names, frame.conditions = dict(before), [*known, (test, holds)]
            self._branches += 1
            if self.run(block, frame):
                outcomes.append((frame.names, frame.conditions))
            self._branches -= 1
        if len(outcomes) == 2:
            frame.names, frame.conditions = _merged(test, outcomes[0][0], outcomes[1][0]), known
        else:
            frame.names, frame.conditions = outcomes[0] if outcomes else (before, known)
            if statement.body and isinstance(statement.body[-1], ast.Raise):
                tensors.learn(negate(test), not self._branches)
        return bool(outcomes)

    def _loop_item(self, node: ast.expr, frame: Frame) -> Value:
        match node:
            case ast.Call(func=ast.Name(id="range"), args=[_, *_] as bounds):
                values = [self.value(bound, frame) for bound in bounds]
                return Value(Op.COUNTER, (*([const(0)] if len(values) == 1 else []), *values, const(1))[:3])
        items = sequence(self.value(node, frame))
        return items[0] if items else self.symbol("item")

    def _unpacked(self, node: ast.expr, target: ast.expr, frame: Frame) -> Value:
        """The right side of an assignment. Its targets tell the rank in `B, T, H, V = *k.shape, v.shape[-1]`."""
        if isinstance(target, ast.Tuple | ast.List) and not any(isinstance(t, ast.Starred) for t in target.elts):
            parts = node.elts if isinstance(node, ast.Tuple) else [ast.Starred(node)]
            starred = [part.value for part in parts if isinstance(part, ast.Starred)]
            if len(starred) == 1 and not (isinstance(starred[0], ast.Call) and starred[0].args):
                inner = self.value(starred[0], frame)
                if inner.op in (Op.SHAPE, Op.STRIDES):
                    tensors.set_rank(inner.args[0].data, len(target.elts) - len(parts) + 1)
                if starred[0] is node:
                    return inner
        return self.value(node, frame)

    def _assign(self, target: ast.expr, value: Value, frame: Frame) -> None:
        match target:
            case ast.Name() | ast.Attribute() if name := dotted(target):
                frame.names[name] = value
                give_name(value, name.rpartition(".")[2])
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                star = next((i for i, part in enumerate(parts) if isinstance(part, ast.Starred)), len(parts))
                for i, part in enumerate(parts):
                    self._assign(part, self._item(value, const(i if i <= star else i - len(parts))), frame)
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=str(key))) if name in frame.names:
                if frame.names[name].op is Op.DICT:
                    frame.names[name] = mapping(entries(frame.names[name]) | {key: value})

    # Expressions

    def value(self, node: ast.expr, frame: Frame) -> Value:
        if type(node) is ast.Name:
            return frame.names.get(node.id) or self._global(node.id, frame)
        match node:
            case ast.Constant():
                return const(node.value)
            case ast.Call():
                return const(None) if self._watch(node, frame) else self._call(node, frame)
            case ast.Attribute():
                return frame.names.get(dotted(node)) or self._attribute(node, frame)
            case ast.BinOp(left=left, op=op, right=right):
                return self._binary(op, self.value(left, frame), self.value(right, frame))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return negate(self.value(operand, frame))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                inner = self.value(operand, frame)
                return const(-inner.data) if isinstance(inner.data, float) else compute(Op.SUB, const(0), inner)
            case ast.BoolOp(op=op, values=operands):
                return reduce(lambda a, b: logical(op, a, b), [self.value(operand, frame) for operand in operands])
            case ast.Compare(left=left, ops=ops, comparators=rest):
                sides = [self.value(side, frame) for side in (left, *rest)]
                tests = [compare(op, a, b) for op, a, b in zip(ops, sides, sides[1:], strict=False)]
                return reduce(lambda a, b: Value(Op.AND, (a, b)), tests)
            case ast.IfExp(test=test, body=first, orelse=second):
                return merge(self.value(test, frame), self.value(first, frame), self.value(second, frame))
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                return Value(Op.TUPLE, tuple(self._spread(items, frame)))
            case ast.Dict(keys=keys, values=values):
                names = [str(self.value(key, frame).data) if key else None for key in keys]
                return mapping(self._keywords(list(zip(names, values, strict=True)), frame))
            case ast.ListComp(elt=item, generators=loops) | ast.GeneratorExp(elt=item, generators=loops):
                return Value(Op.TUPLE, tuple(self._comprehension(item, loops, replace(frame, names=dict(frame.names)))))
            case ast.Subscript(value=owner, slice=ast.Slice() as part):
                return self._slice(self.value(owner, frame), part, frame)
            case ast.Subscript(value=owner, slice=index):
                return self._item(self.value(owner, frame), self.value(index, frame))
            case ast.Lambda():
                return Value(Op.FUNCTION, data=Closure(node, frame))
            case ast.NamedExpr(target=target, value=inner):
                self._assign(target, self.value(inner, frame), frame)
                return frame.names[target.id]
        return self.symbol("value")

    def _global(self, name: str, frame: Frame) -> Value:
        key = (frame.module, name)
        if key not in self._known:
            self._known[key] = self.symbol(name, name.rpartition(".")[2])
            match self.project.resolve(frame.module, name, frame.scope):
                case [*_, Definition(module, ast.FunctionDef() as function)]:
                    jit = jit_functions(module).get(function)
                    self._known[key] = Value(Op.FUNCTION, data=jit or Closure(function, Frame(module, function)))
                case [*_, Definition(module, ast.Assign() | ast.AnnAssign() as statement, own)]:
                    scope = module.tree if statement in module.bindings(module.tree).get(own, ()) else frame.scope
                    inner = Frame(module, scope, depth=frame.depth + 1)
                    self._statement(statement, inner)
                    found = inner.names.get(own)
                    # A global that starts as None is a cache, which other code fills.
                    if found and not (found.op is Op.CONST and found.data is None):
                        self._known[key] = found
                case [str(outside)] if outside.startswith(("torch.", "triton.")):
                    self._known[key] = tensors.dtype_named(outside.rpartition(".")[2]) or self._known[key]
        return self._known[key]

    def _attribute(self, node: ast.Attribute, frame: Frame) -> Value:
        name, owner_name = dotted(node), dotted(node.value)
        if owner_name in ("torch", "tl", "gl", "triton.language") and (dtype := tensors.dtype_named(node.attr)):
            return dtype
        if owner_name in ("self", "ctx") and (value := self._stored(name, frame)):
            return value
        if name and name.partition(".")[0] not in frame.names and node.attr not in ("shape", "value", "dtype"):
            return self._global(name, frame)
        owner = self.value(node.value, frame)
        symbol = symbol_of(owner)
        if symbol is None:
            if node.attr == "max" and owner.op is Op.OPAQUE and owner.data == "iinfo":
                return const(2**31 - 1)
            return owner if node.attr in ("value", "kwargs") else self.symbol(node.attr, node.attr)
        if node.attr in ("shape", "ndim", "dtype"):
            symbol.tensor, holder = True, (Value(Op.SYMBOL, data=symbol),)
            if node.attr == "shape":
                return Value(Op.SHAPE, holder)
            return (symbol.dtype if node.attr == "dtype" else None) or Value(Op.OPAQUE, holder, node.attr)
        return self._once(symbol, node.attr)

    def _once(self, owner: Symbol, member: str) -> Value:
        if (owner, member) not in self._known:
            self._known[owner, member] = self.symbol(
                f"{owner.key}.{member}", *([member] if member.isidentifier() else [])
            )
        return self._known[owner, member]

    def _stored(self, name: str, frame: Frame) -> Value | None:
        """`self.x` or `ctx.x`, as another method of the class sets it."""
        owner = next((s for s in frame.module.scopes.get(frame.scope, ()) if isinstance(s, ast.ClassDef)), None)
        if owner is None:
            return None
        for method in owner.body:
            if not isinstance(method, ast.FunctionDef) or method is frame.scope or name not in _stores(method):
                continue
            if (method, "") not in self._known:
                self._known[method, ""] = mapping({})
                inner = self.enter(frame.module, method)
                inner.depth = frame.depth + 1
                self.run(method.body, inner)
                self._known[method, ""] = mapping(inner.names)
            value = entries(self._known[method, ""]).get(name)
            # A literal 0 or None is a placeholder for what is set later.
            if value and not (value.op is Op.CONST and not value.data):
                return value
        return None

    def _binary(self, op: ast.operator, left: Value, right: Value) -> Value:
        if isinstance(op, ast.Add) and Op.TUPLE in (left.op, right.op):
            return Value(
                Op.TUPLE, tuple(item for side in (left, right) for item in sequence(side) or [unknown_items()])
            )
        if isinstance(op, ast.Pow) and left.number is not None and right.number in range(65):
            return const(left.number ** (right.number or 0))
        if isinstance(op, ast.Div):
            return Value(Op.OPAQUE, (left, right), "ratio")
        if type(op) not in BINARY or any(_is_tensor(side) or isinstance(side.data, float) for side in (left, right)):
            return self.symbol("value") if _is_tensor(left) or _is_tensor(right) else Value(Op.OPAQUE, (), "float")
        divided = left.args[0] if left.op is Op.SUB and left.args[1].number == 1 else None
        if isinstance(op, ast.FloorDiv) and divided and divided.op is Op.ADD and same(divided.args[1], right):
            return compute(Op.CDIV, divided.args[0], right)
        return compute(BINARY[type(op)], left, right)

    def _spread(self, nodes: Sequence[ast.expr], frame: Frame) -> Iterator[Value]:
        for node in nodes:
            if isinstance(node, ast.Starred):
                value = self.value(node.value, frame)
                items = sequence(value)
                yield from [Value(Op.OPAQUE, (value,), "items")] if items is None else items
            else:
                yield self.value(node, frame)

    def _keywords(self, pairs: Sequence[tuple[str | None, ast.expr]], frame: Frame) -> dict[str, Value]:
        found: dict[str, Value] = {}
        for name, node in pairs:
            value = self.value(node, frame)
            found |= {name: value} if name else entries(value)
        return found

    def arguments(self, call: ast.Call, frame: Frame) -> Arguments:
        return list(self._spread(call.args, frame)), self._keywords([(k.arg, k.value) for k in call.keywords], frame)

    def _comprehension(self, item: ast.expr, loops: Sequence[ast.comprehension], frame: Frame) -> list[Value]:
        if not loops:
            return [self.value(item, frame)]
        found: list[Value] = []
        items = sequence(self.value(loops[0].iter, frame))
        if items is None:
            return [unknown_items()]
        for value in items:
            self._assign(loops[0].target, value, frame)
            tests = [self.value(test, frame) for test in loops[0].ifs]
            if len(found) < MAX_ITEMS and not any(test.op is Op.CONST and not test.data for test in tests):
                found += self._comprehension(item, loops[1:], frame)
        return found

    def _slice(self, owner: Value, part: ast.Slice, frame: Frame) -> Value:
        low, high = (self.value(end, frame).number if end else None for end in (part.lower, part.upper))
        if (items := sequence(owner)) is not None:
            return Value(Op.TUPLE, tuple(items[low:high]))
        if owner.op in (Op.SHAPE, Op.STRIDES):
            axes = range(low, high or 0) if low and low < 0 else range(low or 0, high or 0)
            return Value(Op.TUPLE, tuple(self._item(owner, const(axis)) for axis in axes) or (unknown_items(),))
        return self._part_of(owner, "slice")

    def _part_of(self, owner: Value, key: str) -> Value:
        value, whole = self.symbol(key), symbol_of(owner)
        if whole:
            value.data.dtype, value.data.tensor = whole.dtype, whole.tensor
        return value

    def _item(self, owner: Value, index: Value) -> Value:
        position = index.number
        if position is not None and owner.op in (Op.SHAPE, Op.STRIDES):
            return (tensors.dim if owner.op is Op.SHAPE else tensors.stride)(owner.args[0].data, position)
        if position is not None and (items := sequence(owner)) and -len(items) <= position < len(items):
            passed = items[: position + 1] if position >= 0 else items[position:]
            if not any(is_spread(item) for item in passed):
                return items[position]
        if index.op is Op.CONST and index.data in entries(owner):
            return entries(owner)[index.data]
        if index.op is Op.CONST and (symbol := symbol_of(owner)):
            return self._once(symbol, str(index.data))
        return self._part_of(owner, "item")

    # Calls

    def _call(self, node: ast.Call, frame: Frame) -> Value:
        positional, keywords = self.arguments(node, frame)
        whole = dotted(node.func)
        name, root = node.func.attr if isinstance(node.func, ast.Attribute) else whole, whole.partition(".")[0]
        if (
            isinstance(node.func, ast.Attribute)
            and (not root or root in frame.names)
            and dotted(node.func.value) != "self"
        ):
            return self._method(node.func, (positional, keywords), frame)
        if value := builtin(name, positional, keywords):
            return value
        result = self.symbol(name)
        if root == "torch":
            tensors.made_by(name, None, positional, keywords, result.data)
            result.data.tensor = whole.count(".") == 1
            return result
        function = frame.names.get(root) if root == name else None
        function = function or (self._global(whole, frame) if root else None)
        if function and isinstance(function.data, Closure):
            bound = [frame.names["self"]] if root == "self" and "self" in frame.names else []
            if value := self.call(function.data, ([*bound, *positional], keywords), frame):
                return value
        result.data.names.append(name)
        return result

    def _method(self, method: ast.Attribute, given: Arguments, frame: Frame) -> Value:
        (args, keywords), name, owner = given, method.attr, self.value(method.value, frame)
        variable = dotted(method.value)
        if owner.op is Op.TUPLE and name == "append" and variable:
            frame.names[variable] = Value(Op.TUPLE, (*owner.args, *args))
        elif owner.op is Op.DICT and name == "update" and variable:
            frame.names[variable] = mapping(entries(owner) | (entries(args[0]) if args else {}) | keywords)
        elif name in ("get", "pop") and args and args[0].op is Op.CONST:
            return self._item(owner, args[0])
        elif owner.op is Op.SHAPE and name == "numel":
            return tensors.numel(owner.args[0].data)
        tensor = symbol_of(owner)
        if tensor is None:
            return owner if name == "copy" else self.symbol(name)
        holder = Value(Op.SYMBOL, data=tensor)
        if name in ("size", "stride"):
            whole = Value(Op.SHAPE if name == "size" else Op.STRIDES, (holder,))
            axis = args[0] if args else keywords.get("dim")
            return self._item(whole, axis) if axis else whole
        if name in ("numel", "nelement"):
            return tensors.numel(tensor)
        if name == "dim":
            return Value(Op.OPAQUE, (holder,), "ndim")
        if name == "element_size":
            return const(2)
        if name == "contiguous":
            tensor.tensor = True
            return owner
        result = self.symbol(f"{tensor.key}.{name}()")
        tensor.tensor |= tensors.made_by(name, tensor, args, keywords, result.data)
        return result

    def call(self, closure: Closure, given: Arguments, caller: Frame) -> Value | None:
        """What a lambda or a function returns. A call of itself is unknown."""
        self._calls += bool(caller.depth)
        if closure.node in self._entered or (caller.depth and self.is_exhausted):
            return None
        self._entered.add(closure.node)
        result = self._result(closure, given, caller)
        self._entered.remove(closure.node)
        return result

    def _result(self, closure: Closure, given: Arguments, caller: Frame) -> Value | None:
        node = closure.node
        frame = Frame(closure.frame.module, node, dict(closure.frame.names), depth=caller.depth + 1)
        self._bind(node.args, given, frame)
        if isinstance(node, ast.Lambda):
            frame.scope = closure.frame.scope
            return self.value(node.body, frame)
        self.run(node.body, frame)
        if not frame.returned:
            return None
        conditions, result = frame.returned[-1]
        for earlier, value in reversed(frame.returned[:-1]):
            test, holds = earlier[-1] if earlier else (self.symbol("case"), True)
            result = merge(test if holds else negate(test), value, result)
        if len(frame.returned) == 1:
            caller.conditions += conditions
        return result


def _stores(method: ast.FunctionDef) -> set[str]:
    found = set()
    for statement in scope_statements(method):
        if isinstance(statement, ast.Assign | ast.AnnAssign) and not bound_names(statement):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            found |= {dotted(part) for target in targets for part in getattr(target, "elts", [target])}
    return found


def _merged(test: Value, first: dict[str, Value], second: dict[str, Value]) -> dict[str, Value]:
    return first | {n: v if first.get(n, v) is v else merge(test, first[n], v) for n, v in second.items()}


def _is_tensor(value: Value) -> bool:
    return value.op is Op.SYMBOL and bool(value.data.tensor)
