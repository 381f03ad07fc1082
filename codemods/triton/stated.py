"""The numbers that asserts and enclosing `if`s hold values under."""

from collections.abc import Iterable

from codemods.triton.flow import Flow
from codemods.triton.launches import Launch
from codemods.triton.values import Op, Value, comparisons

Limits = dict[Value, float]


def stated_limits(launch: Launch, flow: Flow) -> Limits:
    def following(test: Value, holds: bool) -> Limits:
        origin = test.origin
        if origin.op is Op.NOT:
            return following(origin.args[0], not holds)
        if origin.op is (Op.AND if holds else Op.OR):
            return _tightest(following(part, holds) for part in origin.args)
        if origin.op in (Op.AND, Op.OR):
            cases = [following(part, holds) for part in origin.args]
            return {value: max(c[value] for c in cases) for value in cases[0] if all(value in c for c in cases)}
        return {
            launch.arguments[small.data] if small.op is Op.PARAM else small: large.number
            for small, large, _ in comparisons(origin, holds)
            if large.number is not None and large.number > 0
        }

    asserts = [(test, True) for test in flow.asserts if not test.guard]
    return _tightest(following(test, holds) for test, holds in (*launch.conditions, *asserts))


def _tightest(stated: Iterable[Limits]) -> Limits:
    found: Limits = {}
    for limits in stated:
        found |= {value: min(limit, found.get(value, limit)) for value, limit in limits.items()}
    return found
