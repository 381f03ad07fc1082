"""Which threads an access stands for, and which barriers hold them all."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import dropwhile, takewhile

from codemods.cuda import intrinsics
from codemods.cuda.dependence import diverging_axes, thread_axes
from codemods.cuda.syntax import Syntax
from codemods.cuda.values import Condition, Effect, Event, Op, Trace, Value

WARP_SIZE = 32
_WHOLE_BLOCK = re.compile(r"__syncthreads(?:_and|_or|_count)?|__builtin_amdgcn_s_barrier|__barrier_sync")
_BLOCK_GROUP = re.compile(r"(?:\w*::)*this_(?:thread_block|cluster|grid)\(\)")
_WARP_GROUP = re.compile(r"(?:\w*::)*tiled_partition<32>\(.*\)")
_WHOLE_WARP = re.compile(r"__syncwarp\((?:(?:0x[fF]{8}|~0|-1)[uU]?)?\)")
# With a count of threads after its number, a barrier holds only that many.
_BLOCK_INSTRUCTION = re.compile(
    r"\bbar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?\s+%?\w+\s*(?:,\s*%(?P<count>\d+)\s*)?;|\bs_barrier\b"
)
_COUNT = re.compile(r",\s*%?\w+\s*;")
_CLUSTER_ARRIVAL = re.compile(r"__cluster_barrier_arrive\(|barrier\.cluster\.arrive(?![\w.]*relaxed)")
_CLUSTER_WAIT = re.compile(r"__cluster_barrier_wait\(|barrier\.cluster\.wait")
_ARITHMETIC: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.floordiv,
    Op.CDIV: lambda top, bottom: -(-top // bottom),
}
_FUNCTIONS = ("function_definition", "lambda_expression", "translation_unit")

Test = tuple[Value, bool]
"""A value, and whether it is true."""


def holds_block(event: Event) -> bool:
    if event.effect is not Effect.BARRIER:
        return False
    if event.syntax.kind == "gnu_asm_expression":
        found = _BLOCK_INSTRUCTION.search(intrinsics.assembly_text(event.syntax["assembly_code"]))
        return found is not None and (found["count"] is None or _counts_the_block(event, int(found["count"])))
    return bool(_WHOLE_BLOCK.fullmatch(event.syntax["function"].last_name.text)) or _syncs(event, _BLOCK_GROUP)


def _counts_the_block(barrier: Event, operand: int) -> bool:
    """Whether a named barrier's count is `blockDim.x`, as it is or rounded up to whole warps."""
    operands = barrier.value.args if barrier.value else ()
    sizes = range(WARP_SIZE, 1024 + 1, WARP_SIZE)
    return operand < len(operands) and all(_in_block_of(size, operands[operand]) == size for size in sizes)


def _in_block_of(size: int, value: Value) -> int | None:
    origin = value.origin
    if origin.op is Op.BUILTIN and origin.data == ("blockDim", 0):
        return size
    if origin.op not in _ARITHMETIC:
        return origin.number
    left, right = (_in_block_of(size, side) for side in origin.args)
    return _ARITHMETIC[origin.op](left, right) if left and right else None


def after_writes(between: Sequence[Event]) -> list[Event]:
    """The barriers that cover the whole block's earlier writes, among events that come latest first.

    A cluster's barrier covers what was written before its arrival, once it is waited for.
    """
    waited = dropwhile(lambda event: not _CLUSTER_WAIT.search(event.syntax.text), between)
    arrivals = (event for event in waited if _CLUSTER_ARRIVAL.search(event.syntax.text))
    return [*filter(holds_block, between), *arrivals]


def holds_role(barrier: Event, write: Event) -> bool:
    """A named barrier in a branch that only some warps take is trusted to count the writers of that branch."""
    if barrier.effect is not Effect.BARRIER or barrier.syntax.kind != "gnu_asm_expression":
        return False
    is_named = _BLOCK_INSTRUCTION.search(_COUNT.sub(";", intrinsics.assembly_text(barrier.syntax["assembly_code"])))
    shared = (c for c in barrier.conditions if c in write.conditions and c.statement.kind == "if_statement")
    return is_named is not None and bool(thread_axes(c.value for c in shared if c.encloses))


def holds_warp(event: Event) -> bool:
    """A shuffle or a vote orders no memory."""
    if event.effect is Effect.WARP:
        return bool(_WHOLE_WARP.fullmatch(event.syntax.compact))
    return event.effect is Effect.BARRIER and event.syntax.kind == "call_expression" and _syncs(event, _WARP_GROUP)


def _syncs(event: Event, group: re.Pattern[str]) -> bool:
    return event.syntax["function"].last_name.text == "sync" and _is_group(event.value, group)


def _is_group(value: Value | None, group: re.Pattern[str]) -> bool:
    made = value.origin.syntax if value else None
    return bool(made and group.fullmatch(made.compact))


def choosers(signal: Event, write: Event) -> list[Condition]:
    """The tests that keep some of the threads which wrote from the signal."""
    passed = list(_tests(write.conditions))

    def chooses(condition: Condition) -> bool:
        own = [test for test in _tests([condition]) if thread_axes([test[0]])]
        return not all(any(_is_same_test(test, other) for other in passed) for test in own)

    branches = (c for c in signal.conditions if c.encloses or c.statement.kind == "if_statement")
    return [c for c in branches if c not in write.conditions and c.value.syntax and chooses(c)]


def skips_ahead(condition: Condition, event: Event) -> bool:
    """Whether threads that fail a test before an event go on elsewhere, and do not leave the kernel."""
    statement = condition.statement
    if condition.encloses or statement.kind != "if_statement":
        return False
    if re.search(r"\b(?:break|continue|goto)\b", statement.text):
        return True
    function = next(holder for holder in statement.ancestors() if holder.kind in _FUNCTIONS)
    return "return" in statement.text and not function.holds((*event.calls, event.syntax)[0])


def all_reach(statement: Syntax, event: Event) -> bool:
    """Whether the threads of a block come together to an `if` that decides on this event."""
    around = takewhile(lambda condition: condition.statement != statement, event.conditions)
    tests = [condition.value for condition in around if condition.encloses or skips_ahead(condition, event)]
    for loop in (loop for loop in event.loops if _is_around(loop.syntax, statement, event)):
        tests += filter(None, [loop.condition, *loop.exits])
    return statement.kind == "if_statement" and not diverging_axes(tests)


def _is_around(loop: Syntax, statement: Syntax, event: Event) -> bool:
    home = next(holder for holder in statement.ancestors() if holder.kind in _FUNCTIONS)
    outer_calls = takewhile(lambda call: not home.holds(call), event.calls)
    return any(map(loop.holds, (statement, *outer_calls)))


def share_a_warp(trace: Trace, signal: Event, write: Event) -> bool:
    """Whether the tests around them show that each thread which wrote has a thread of its own warp to signal for it."""
    passed = list(_tests(write.conditions))
    own = [test for test in _tests(choosers(signal, write)) if thread_axes([test[0]])]
    if all(_picks_a_lane(test) or any(_is_same_test(test, other) for other in passed) for test in own):
        return True
    is_flat = thread_axes(value for value in trace.values if value.op is Op.BUILTIN) <= {0}
    warps = {_warp_of(test) for test in passed} & {_warp_of(test) for test in _tests(signal.conditions)}
    return is_flat and bool(warps - {None})


def _tests(conditions: Iterable[Condition]) -> Iterator[Test]:
    for condition in conditions:
        yield from _parts(condition.value, condition.holds)


def _parts(value: Value, holds: bool) -> Iterator[Test]:
    origin = value.origin
    if origin.op is Op.LOGIC and origin.data == "!":
        yield from _parts(origin.args[0], not holds)
    elif origin.op is Op.LOGIC and holds == (origin.data == "&&"):
        for part in origin.args:
            yield from _parts(part, holds)
    else:
        yield origin, holds


def _equality(test: Test) -> tuple[Value, int] | None:
    """The value that a test pins to a number, with that number."""
    value, holds = test
    if value.op is not Op.COMPARE:
        return None if holds else (value, 0)
    if value.data == ("==" if holds else "!="):
        for side, other in (value.args, value.args[::-1]):
            if other.number is not None:
                return side.origin, other.number
    return None


def _is_same_test(first: Test, second: Test) -> bool:
    one, two = _equality(first), _equality(second)
    if one and two:
        return one[1] == two[1] and _is_same(one[0], two[0])
    return first[1] == second[1] and _is_same(first[0], second[0])


def _is_same(first: Value, second: Value) -> bool:
    one, two = first.origin, second.origin
    if one is two:
        return True
    if one.op is two.op is Op.CARRY:
        # Two loops with one header, from one start, give each thread the same trips.
        headers = {_header(carry.data.syntax) for carry in (one, two)}
        return len(headers) == 1 and "" not in headers and _is_same(one.args[0], two.args[0])
    if one.op is not two.op or one.op in (Op.LOAD, Op.MERGE, Op.STRUCT, Op.LIST):
        return False
    if one.op is Op.CALL:
        return one.data.key == two.data.key and _are_same(one.args, two.args)
    return one.data == two.data and (one.op is Op.BUILTIN or _are_same(one.args, two.args))


def _header(loop: Syntax) -> str:
    return loop.compact.removesuffix(loop["body"].compact) if loop.get("update") else ""


def _are_same(first: Sequence[Value], second: Sequence[Value]) -> bool:
    return len(first) == len(second) and all(map(_is_same, first, second))


def _is_thread(value: Value) -> bool:
    return value.origin.op is Op.BUILTIN and value.origin.data == ("threadIdx", 0)


def _is_of_thread(value: Value, *forms: tuple[Op, int]) -> bool:
    """Whether it is `threadIdx.x` under one of these operators and right operands."""
    return len(value.args) == 2 and _is_thread(value.args[0]) and (value.op, value.args[1].number) in forms


def _picks_a_lane(test: Test) -> bool:
    if not (pinned := _equality(test)):
        return False
    value = pinned[0]
    if value.op is Op.CALL and value.data.names[0] == "thread_rank" and value.args:
        return _is_group(value.args[0], _WARP_GROUP)
    return _is_of_thread(value, (Op.MOD, WARP_SIZE), (Op.AND, WARP_SIZE - 1))


def _warp_of(test: Test) -> int | None:
    """The only warp of a flat block that passes a test."""
    value, holds = test
    if pinned := _equality(test):
        if _is_thread(pinned[0]):
            return pinned[1] // WARP_SIZE
        return pinned[1] if _is_of_thread(pinned[0], (Op.DIV, WARP_SIZE), (Op.SHR, 5)) else None
    is_limit = value.op is Op.COMPARE and value.data == ("<" if holds else ">=") and _is_thread(value.args[0])
    return 0 if is_limit and 0 < (value.args[1].number or 0) <= WARP_SIZE else None
