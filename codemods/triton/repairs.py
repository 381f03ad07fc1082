"""Where 64 bits would break a kernel or change its meaning, and the further casts that prevent it."""

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from codemods.patches import NoFix
from codemods.triton.addresses import arms
from codemods.triton.effects import Cast, Effects
from codemods.triton.intrinsics import FLOATS
from codemods.triton.values import Op, Value, ancestors
from codemods.triton.widths import cast_target, is_hash_step, must_agree, width_inputs

_INDIFFERENT = FLOATS | {"dtype", "device_print", "static_print"}
_CHANGES_TYPE = "a variable that holds it would change type in a loop or a branch"


class Repairs:
    def __init__(self, effects: Effects) -> None:
        self._effects, self._users = effects, effects.users

    def is_sound(self, casts: Sequence[Cast]) -> bool:
        return next(self._problems(casts), None) is None

    def settle(self, casts: list[Cast]) -> list[Cast]:
        """`casts` with all that they make necessary."""
        self._require_castable(casts)
        while mend := next(self._problems(casts), None):
            added = [cast for cast in mend() if cast not in casts]
            if not added:
                raise NoFix(_CHANGES_TYPE)
            casts = [*casts, *added]
            self._require_castable(casts)
        return casts

    def _require_castable(self, casts: Sequence[Cast]) -> None:
        for value in (value for cast in casts for value in self._effects.values_at(cast)):
            if value in self._effects.floats or value in self._effects.pointers:
                raise NoFix("another call passes a float or a pointer in its place")
        for value in self._effects.effect(casts).changed:
            if value.constexpr and any(map(_needs_constexpr, self._users[value])):
                raise NoFix("another call needs it to stay a constexpr")

    def wrap(self, value: Value) -> Cast:
        if not value.function or not isinstance(value.syntax, ast.expr | ast.arg) or value in self._effects.pointers:
            raise NoFix(_CHANGES_TYPE)
        return Cast(value.function, (value.syntax,))

    def definitions(self, value: Value, wide: set[Value]) -> list[Cast]:
        """Casts that make a variable wide wherever it is assigned."""
        if value in wide or value in self._effects.already_wide:
            return []
        if value.op is Op.CARRIED or isinstance(value.syntax, ast.AugAssign):
            return self.definitions(value.args[0], wide)
        if value.syntax is None and value.op in (Op.SAME, Op.MERGE):
            return [cast for arm in arms(value) for cast in self.definitions(arm, wide)]
        if value.op is Op.MUL and not value.constexpr:
            # Even where the product fits, a cast around it would read as the very mistake that is being mended.
            return self.definitions(next(arg for arg in value.args if not arg.constexpr), wide)
        return [self.wrap(value)]

    def refusals(self, value: Value) -> Iterator[tuple[Value, str]]:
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
            elif user.op is Op.XOR and not self._only_indexes(user):
                yield user, "bit arithmetic"
            elif user.op is Op.LOAD and user.data.kind == "atomic_cas":
                yield user, "atomic_cas()"
            elif user.op in (Op.MUL, Op.SHL) and self._may_be_meant_to_wrap(user):
                yield user, "arithmetic that is no address"

    def _only_indexes(self, value: Value) -> bool:
        """As a swizzle does. What goes on through `%` or a mask of bits is a hash."""
        return any(value in own.kernel.addresses.offsets for own in self._effects.kernels)

    def _may_be_meant_to_wrap(self, product: Value) -> bool:
        if product in self._effects.risks or self._effects.keeps_type(product):
            return False
        if is_hash_step(product):
            return True
        sums = ancestors(
            [product], lambda v: [u for u in self._users[v] if v in width_inputs(u) and u.op not in (Op.AND, Op.SHR)]
        )
        exits = [user for v in sums for user in self._users[v] if user not in sums]
        return product not in self._effects.indices and not all(map(_reads_as_number, exits))

    def _problems(self, casts: Sequence[Cast]) -> Iterator[Callable[[], list[Cast]]]:
        """For each place where `casts` would break the kernel, a way to get the casts that mend it."""
        effect = self._effects.effect(casts)
        narrowed = {value for cast in casts if cast.narrows for value in self._effects.values_at(cast)}
        wider = effect.changed - narrowed
        for value in sorted(wider, key=_position):
            if must_agree(value):
                for arm in arms(value):
                    if arm not in effect.wide and arm not in self._effects.already_wide:
                        yield partial(self.definitions, arm, effect.wide)
            for user, what in self.refusals(value):
                yield partial(self._narrowing, value, user, what, wider)

    def _narrowing(self, value: Value, user: Value, what: str, wider: set[Value]) -> list[Cast]:
        """A cast back to 32 bits gives `user` the very bits it had before, provided that it had 32."""
        if value.function and isinstance(value.syntax, ast.expr):
            sources = (v for v in ancestors(self._effects.at[value.syntax], width_inputs) if not width_inputs(v))
            if user.op is Op.BLOCK_INDEX or all(map(self._is_int32, sources)):
                return [Cast(value.function, (value.syntax,), narrows=True)]
        # In `base + offsets` the base may arrive as 64 bits, so only the offsets can be cut back.
        parts = [part for part in width_inputs(value) if part in wider]
        if not parts or value in self._effects.indices or value.op is Op.CARRIED:
            raise NoFix(f"the value also feeds {what}, whose result may depend on its width")
        return [cast for part in parts for cast in self._narrowing(part, user, what, wider)]

    def _is_int32(self, source: Value) -> bool:
        if source.op is Op.PARAM and not source.constexpr:
            return all(own.arrives_narrow(source) for own in self._effects.kernels if source in own.kernel.flow.users)
        if source.op is Op.CAST:
            return cast_target(source) == {"int32"}
        return source.constexpr or source.op in (Op.PID, Op.PROGRAMS, Op.ARANGE)


def _reads_as_number(user: Value) -> bool:
    return user.op is Op.COMPARE or (user.op is Op.OPAQUE and user.data in FLOATS)


def _needs_constexpr(user: Value) -> bool:
    return user.op is Op.ARANGE or (user.op is Op.COUNTER and user.constexpr)


def _position(value: Value) -> tuple[int, int, str]:
    return (value.syntax.lineno, value.syntax.col_offset, "") if value.syntax else (0, 0, value.name)
