"""A cast, and how far its 64 bits spread through the kernels that run it."""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from codemods.triton.kernels import JitFunction
from codemods.triton.overflows import Overflows
from codemods.triton.values import Op, Value, ancestors
from codemods.triton.widths import cast_target, follows, width_inputs

Site = ast.expr | ast.arg


@dataclass(frozen=True)
class Cast:
    function: JitFunction
    sites: tuple[Site, ...]
    """One expression or parameter, or with `before`, every later read of one name."""
    before: ast.stmt | None = None
    """Rebind the name on a line of its own, above this statement."""
    narrows: bool = False


@dataclass
class Effect:
    changed: set[Value] = field(default_factory=set)
    """Wider than before on some path."""
    wide: set[Value] = field(default_factory=set)
    """Newly wide on every path."""


class Effects:
    """Spans several kernels, since a cast in a helper acts in every kernel that calls it."""

    def __init__(self, kernels: Sequence[Overflows]) -> None:
        self.kernels = kernels
        self.pointers = {value for k in kernels for value in k.kernel.addresses.pointers}
        self.indices = {value for k in kernels for value in k.kernel.addresses.indices}
        self.floats = {value for k in kernels for value in k.floats}
        self.already_wide = {value for k in kernels for value in k.wide}
        self.risks = {value: k for k in kernels for value in k.risks}
        self.users = _without_unpacked_tuples({v: users for k in kernels for v, users in k.kernel.flow.users.items()})
        self.at: dict[ast.AST, list[Value]] = {}
        for value in self.users:
            if value.syntax:
                self.at.setdefault(value.syntax, []).append(value)

    def values_at(self, cast: Cast) -> list[Value]:
        return [value for site in cast.sites for value in self.at[site]]

    def late_casts(self, wide: set[Value]) -> dict[ast.AST, list[Value]]:
        """The source's own casts to int64 whose operand is in `wide` in every kernel."""
        found = {user.syntax for value in wide for user in self.users[value] if user.op is Op.CAST and user.syntax}
        return {
            node: self.at[node]
            for node in sorted(found, key=lambda node: (node.lineno, node.col_offset))
            if all(cast_target(value) == {"int64"} and value.args[0] in wide for value in self.at[node])
        }

    def effect(self, casts: Iterable[Cast]) -> Effect:
        widened = [value for cast in casts if not cast.narrows for value in self.values_at(cast)]
        return self.spread(widened, {value for cast in casts if cast.narrows for value in self.values_at(cast)})

    def cured(self, casts: Iterable[Cast]) -> set[Value]:
        """What is computed in 64 bits. A cast around a finished product makes it wide, but only after it wrapped."""
        wide = self.effect(casts).wide
        return {v for v in wide if not width_inputs(v) or follows(v, lambda a: a in wide or a in self.already_wide)}

    def spread(self, widened: Iterable[Value], narrowed: set[Value]) -> Effect:
        pending = [value for value in widened if value not in self.already_wide]
        effect = Effect(set(pending), set(pending))
        while pending:
            value = pending.pop()
            for user in () if value in narrowed else self.users[value]:
                if value not in width_inputs(user) or self.keeps_type(user):
                    continue
                sure = user not in effect.wide and follows(user, lambda v: v in effect.wide or v in self.already_wide)
                if sure or user not in effect.changed:
                    effect.changed.add(user)
                    effect.wide.update([user] if sure else [])
                    pending.append(user)
        return effect

    def keeps_type(self, value: Value) -> bool:
        """Whether `value` has the same type however wide its operands are."""
        return value in self.pointers or value in self.floats or value in self.already_wide


def _without_unpacked_tuples(users: dict[Value, list[Value]]) -> dict[Value, list[Value]]:
    """`a, b = x, y` hands each value straight to its name, so the tuple is no use of them."""
    holding = (Op.SAME, Op.TUPLE)
    unpacked = {
        value
        for value in users
        if value.op is Op.TUPLE and all(v.op in holding for v in ancestors([value], users.__getitem__))
    }
    held = {item for value in unpacked for item in value.args}
    return users | {item: [user for user in users[item] if user not in unpacked] for item in held}
