"""Choosing the fewest casts that make every overflowing value 64 bits wide and keep the kernel's meaning."""

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from codemods.triton.addresses import arms
from codemods.triton.kernels import JitFunction
from codemods.triton.modules import bound_names, scope_statements
from codemods.triton.overflows import Overflows
from codemods.triton.values import Op, Value, ancestors
from codemods.triton.widths import cast_target, follows, must_agree, width_inputs

_ADDRESS_ARITHMETIC = frozenset({Op.SAME, Op.ADD, Op.SUB, Op.MUL})
_INDIFFERENT = frozenset({"float", "dtype", "device_print", "static_print"})
Site = ast.expr | ast.arg


@dataclass(frozen=True)
class Cast:
    function: JitFunction
    sites: tuple[Site, ...]
    """One expression or parameter, or with `before`, every later read of one name."""
    before: ast.stmt | None = None
    """Rebind the name on a line of its own, above this statement."""
    narrows: bool = False


class NoFix(Exception):
    """Why a value cannot be widened safely."""


@dataclass
class Effect:
    changed: set[Value] = field(default_factory=set)
    """Wider than before on some path."""
    wide: set[Value] = field(default_factory=set)
    """Newly wide on every path."""


@dataclass
class Plan:
    casts: list[Cast] = field(default_factory=list)
    unfixed: dict[Value, str] = field(default_factory=dict)


class Planner:
    """Plans over several kernels at once, since a cast in a helper acts in every kernel that calls it."""

    def __init__(self, kernels: Sequence[Overflows], editable: Callable[[Path], bool]) -> None:
        self.kernels, self._editable = kernels, editable
        self._users = {value: users for k in kernels for value, users in k.kernel.flow.users.items()}
        self._pointers = {value for k in kernels for value in k.kernel.addresses.pointers}
        self._indices = {value for k in kernels for value in k.kernel.addresses.indices}
        self._wide = {value for k in kernels for value in k.wide}
        self._risks = {value: k for k in kernels for value in k.risks}
        self._at: dict[ast.AST, list[Value]] = {}
        for value in self._users:
            if value.syntax:
                self._at.setdefault(value.syntax, []).append(value)
        self._needed = self._spread(self._risks, set()).changed

    def values_at(self, cast: Cast) -> list[Value]:
        return [value for site in cast.sites for value in self._at[site]]

    def late_casts(self, wide: set[Value]) -> dict[ast.AST, list[Value]]:
        """The source's own casts to int64 whose operand is in `wide` in every kernel."""
        found = {user.syntax for value in wide for user in self._users[value] if user.op is Op.CAST and user.syntax}
        return {
            node: self._at[node]
            for node in sorted(found, key=lambda node: (node.lineno, node.col_offset))
            if all(cast_target(value) == {"int64"} and value.args[0] in wide for value in self._at[node])
        }

    def effect(self, casts: Iterable[Cast]) -> Effect:
        widened = [value for cast in casts if not cast.narrows for value in self.values_at(cast)]
        return self._spread(widened, {value for cast in casts if cast.narrows for value in self.values_at(cast)})

    def _spread(self, widened: Iterable[Value], narrowed: set[Value]) -> Effect:
        pending = [value for value in widened if value not in self._wide]
        effect = Effect(set(pending), set(pending))
        while pending:
            value = pending.pop()
            for user in () if value in narrowed else self._users[value]:
                if value not in width_inputs(user) or user in self._pointers or user in self._wide:
                    continue
                sure = user not in effect.wide and follows(user, lambda v: v in effect.wide or v in self._wide)
                if sure or user not in effect.changed:
                    effect.changed.add(user)
                    effect.wide.update([user] if sure else [])
                    pending.append(user)
        return effect

    def plan(self, shared: bool, at_definitions: bool = True) -> Plan:
        """With `shared`, one cast may serve several places; without it each multiply gets its own."""
        plan = Plan()
        for value, overflows in self._risks.items():
            cured = self.effect(plan.casts).wide
            if value in cured:
                continue
            try:
                if reason := next(filter(None, map(plan.unfixed.get, overflows.causes(value))), None):
                    raise NoFix(reason)
                plan.casts = self._cure(value, plan.casts, cured, shared, at_definitions)
            except NoFix as reason:
                plan.unfixed[value] = str(reason)
        wanted = self._risks.keys() - plan.unfixed.keys()
        for cast in reversed(plan.casts):
            rest = [other for other in plan.casts if other is not cast]
            if wanted <= self.effect(rest).wide and self.is_sound(rest):
                plan.casts = rest
        return plan

    def _cure(
        self, value: Value, casts: list[Cast], cured: set[Value], shared: bool, at_definitions: bool
    ) -> list[Cast]:
        if self._feeds_block_index(value):
            raise NoFix("it is a block pointer's or descriptor's offset, which Triton keeps to 32 bits")
        if value.op is Op.CARRIED:
            return self._settle([*casts, *self._definitions(value.args[0], cured)])
        if value.op is Op.CAST:
            return self._settle([*casts, self._wrap(value)])
        local = self._operands(value)
        options = [Cast(v.function, (v.syntax,)) for v in local if v.function and isinstance(v.syntax, ast.expr)]
        plain = len(options)
        if shared:
            options += [cast for operand in local if (cast := self._rebinding(operand))]
            options += self._upstream(local) if at_definitions else []
        ranked = []
        for order, cast in enumerate(options):
            effect = self.effect([cast])
            extra = effect.changed - self._needed
            gained = len((effect.wide & self._risks.keys()) - cured) if shared else 0
            if value not in effect.wide or (order >= plain and not self._only_addresses(extra)):
                continue
            if cast.before and gained <= len((self._spread([value], set()).wide & self._risks.keys()) - cured):
                continue
            site = self.values_at(cast)[0]
            is_source = site.op in (Op.PID, Op.LOAD, Op.CAST)
            style = (order >= plain and not is_source, not is_tensor(site), site.constexpr, not is_source)
            ranked.append(((-gained, any(v.vector for v in extra), *style, order), cast))
        failure = NoFix("no operand of it can take a cast")
        for _, cast in sorted(ranked, key=lambda option: option[0]):
            try:
                return self._settle([*casts, cast])
            except NoFix as reason:
                failure = reason
        raise failure

    def _feeds_block_index(self, value: Value) -> bool:
        sums = ancestors(
            [value],
            lambda v: [u for u in self._users[v] if u.op in (Op.SAME, Op.ADD, Op.MUL) and u.syntax or u.op is Op.SAME],
        )
        return any(user.op is Op.BLOCK_INDEX for v in sums for user in self._users[v] if v not in self._pointers)

    def _operands(self, value: Value) -> list[Value]:
        """The names and calls in the expression of `value`, left to right; failing those, its direct operands."""
        leaves: list[Value] = []

        def visit(part: Value) -> None:
            if part.op in (Op.ADD, Op.SUB, Op.MUL, Op.SHL) and part.function is value.function:
                for arg in part.args[:1] if part.op is Op.SHL else part.args:
                    visit(arg)
            elif part.op is Op.SAME and isinstance(part.syntax, ast.Subscript):
                visit(part.args[0])
            elif part.op is not Op.CONST or isinstance(part.syntax, ast.Name):
                leaves.append(part)

        visit(value)
        return leaves or list(value.args)

    def _upstream(self, operands: list[Value]) -> Iterator[Cast]:
        """Casts in the definitions that the operands come from."""
        behind = ancestors(operands, lambda v: v.args if v.op in _ADDRESS_ARITHMETIC and not v.constexpr else ())
        for value in behind[len(operands) :]:
            whole = any(user.op is Op.SAME and not isinstance(user.syntax, ast.expr) for user in self._users[value])
            usable = whole or value.op is Op.PID or isinstance(value.syntax, ast.Name)
            if usable and value.function and isinstance(value.syntax, ast.expr) and is_tensor(value):
                yield Cast(value.function, (value.syntax,))

    def _rebinding(self, read: Value) -> Cast | None:
        """`name = name.to(tl.int64)` above the top-level statement of this read, if the name keeps its value after."""
        node, function = read.syntax, read.function
        if not isinstance(node, ast.Name) or function is None or read.constexpr:
            return None
        body = function.node.body
        at = next(i for i, statement in enumerate(body) if _end(statement) >= (node.lineno, node.col_offset))
        later = [inner for statement in body[at:] for inner in (statement, *scope_statements(statement))]
        always_bound = node.id in function.parameters or any(_always_binds(s, node.id) for s in body[:at])
        # An argument that is only read under an `if` may be None, which cannot be cast.
        maybe_none = read.origin.op is Op.PARAM and isinstance(body[at], ast.If)
        if any(node.id in bound_names(s) for s in later) or not always_bound or maybe_none:
            return None
        if function.module.source.prefix(body[at]).strip():
            return None
        reads = [n for s in body[at:] for n in ast.walk(s) if isinstance(n, ast.Name) and n.id == node.id]
        return Cast(function, tuple(reads), body[at]) if all(n in self._at for n in reads) else None

    def _only_addresses(self, extra: set[Value]) -> bool:
        """Whether 64 bits would reach nothing but address arithmetic, and at most a scalar comparison."""
        for value in extra:
            if value.op not in _ADDRESS_ARITHMETIC | {Op.PID, Op.LOAD, Op.CAST, Op.DIV, Op.MOD, Op.MERGE} or must_agree(
                value
            ):
                return False
            if value.op in (Op.DIV, Op.MOD) and any(arg in extra for arg in value.args):
                return False
            for user in self._users[value]:
                compared = user.op is Op.COMPARE and not user.vector
                widened = user in self._wide and user.op is not Op.BLOCK_INDEX
                if not (user in extra or user in self._needed or user in self._pointers or compared or widened):
                    return False
            if next(self._refusals(value), None):
                return False
        return True

    def _refusals(self, value: Value) -> Iterator[tuple[Value, str]]:
        """The users of `value` that would not compile, or would compute something else, if it were wide."""
        for user in self._users[value]:
            if user.op is Op.TUPLE:
                holders = ancestors([user], lambda v: [u for u in self._users[v] if u.op is Op.SAME])
                opaque = [u for v in holders for u in self._users[v] if u.op in (Op.OPAQUE, Op.CARRIED)]
                yield from ((user, f"a tuple passed to {u.data if u.op is Op.OPAQUE else 'a loop'}") for u in opaque)
            elif user.op is Op.BLOCK_INDEX:
                yield user, "a block pointer's offset"
            elif user.op is Op.OPAQUE and user.data not in _INDIFFERENT:
                yield user, "bit arithmetic" if user.data == "bits" else f"{user.data}()"
            elif user.op is Op.LOAD and user.data.kind == "atomic_cas":
                yield user, "atomic_cas()"
            elif user.op in (Op.MUL, Op.SHL) and user not in self._wide and self._may_be_meant_to_wrap(user):
                yield user, "arithmetic that is no address"

    def _may_be_meant_to_wrap(self, product: Value) -> bool:
        if product in self._risks or any(map(_is_float, product.args)):
            return False
        if any(abs(arg.number or 0) > 2**20 and (arg.number or 0) % 2 for arg in product.args):
            return True
        sums = ancestors(
            [product], lambda v: [u for u in self._users[v] if v in width_inputs(u) and u.op not in (Op.AND, Op.SHR)]
        )
        exits = [user for v in sums for user in self._users[v] if user not in sums]
        return product not in self._indices and any(user.op is not Op.COMPARE for user in exits)

    def _problems(self, casts: Sequence[Cast]) -> Iterator[Callable[[], list[Cast]]]:
        """For each place where `casts` would break the kernel, a way to get the casts that mend it."""
        effect = self.effect(casts)
        narrowed = {value for cast in casts if cast.narrows for value in self.values_at(cast)}
        for value in sorted(effect.changed - narrowed, key=_position):
            if must_agree(value):
                for arm in arms(value):
                    if arm not in effect.wide and arm not in self._wide:
                        yield lambda arm=arm: self._definitions(arm, effect.wide)  # type: ignore[misc]
            for user, what in self._refusals(value):
                yield lambda value=value, user=user, what=what: [self._narrowing(value, user, what)]  # type: ignore[misc]

    def is_sound(self, casts: Sequence[Cast]) -> bool:
        return next(self._problems(casts), None) is None

    def _settle(self, casts: list[Cast]) -> list[Cast]:
        while mend := next(self._problems(casts), None):
            added = [cast for cast in mend() if cast not in casts]
            if not added:
                raise NoFix("a variable that holds it would change type in a loop or a branch")
            casts = [*casts, *added]
        for cast in casts:
            if not self._editable(cast.function.module.path):
                raise NoFix(f"the cast belongs in {cast.function.module.path.name}, which is outside the given paths")
            if cast.function.language is None:
                raise NoFix("its file does not import triton.language under a name")
        return casts

    def _wrap(self, value: Value) -> Cast:
        if value.function is None or not isinstance(value.syntax, ast.expr | ast.arg) or value in self._pointers:
            raise NoFix("a variable that holds it would change type in a loop or a branch")
        return Cast(value.function, (value.syntax,))

    def _definitions(self, value: Value, wide: set[Value]) -> list[Cast]:
        """Casts that make a variable wide wherever it is assigned."""
        if value in wide or value in self._wide:
            return []
        if _is_float(value):
            raise NoFix("a variable that holds it holds a float on another path")
        if value.op is Op.CARRIED or isinstance(value.syntax, ast.AugAssign):
            return self._definitions(value.args[0], wide)
        if value.syntax is None and value.op in (Op.SAME, Op.MERGE):
            return [cast for arm in arms(value) for cast in self._definitions(arm, wide)]
        return [self._wrap(value)]

    def _narrowing(self, value: Value, user: Value, what: str) -> Cast:
        """A cast back to 32 bits gives `user` the very bits it had before, provided that it had 32."""
        sources = [v for v in ancestors([value], width_inputs) if not width_inputs(v) and not v.constexpr]
        was_int32 = all(
            v.op in (Op.PID, Op.PROGRAMS, Op.ARANGE, Op.PARAM) or (v.op is Op.CAST and cast_target(v) == {"int32"})
            for v in sources
        )
        if not (user.op is Op.BLOCK_INDEX or was_int32) or not isinstance(value.syntax, ast.expr) or not value.function:
            raise NoFix(f"the value also feeds {what}, whose result may depend on its width")
        return Cast(value.function, (value.syntax,), narrows=True)


def is_tensor(value: Value) -> bool:
    """Whether `.to()` is sure to exist: an argument equal to 1, a constexpr and a loop's counter may be plain ints."""
    if value.op in (Op.PID, Op.PROGRAMS, Op.ARANGE, Op.LOAD, Op.CAST, Op.WHERE, Op.SUM):
        return True
    if value.op is Op.COUNTER or isinstance(value.syntax, ast.arg):
        return False
    inputs = value.args[:1] if value.op is Op.CARRIED else width_inputs(value)
    return (all if value.op in (Op.MERGE, Op.MIN, Op.MAX) else any)(map(is_tensor, inputs))


def _is_float(value: Value) -> bool:
    behind = ancestors([value], width_inputs)
    return any(isinstance(v.data, float) or (v.op is Op.OPAQUE and v.data == "float") for v in behind)


def _always_binds(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.If):
        return all(any(_always_binds(s, name) for s in arm) for arm in (statement.body, statement.orelse))
    return not isinstance(statement, ast.For) and name in bound_names(statement)


def _end(statement: ast.stmt) -> tuple[int, int]:
    return statement.end_lineno or 0, statement.end_col_offset or 0


def _position(value: Value) -> tuple[int, int, str]:
    return (value.syntax.lineno, value.syntax.col_offset, "") if value.syntax else (0, 0, value.name)
