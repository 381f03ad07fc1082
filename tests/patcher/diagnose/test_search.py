"""The reasoning about one launch, on launches that are written out here."""

import base64
import itertools
import math
import struct
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemods.triton.kernels import jit_functions
from codemods.triton.modules import Project
from codemods.triton.tracer import trace
from patcher.diagnose.journal import Element, Launch, Tensor
from patcher.diagnose.search import examine

FILE = Path("/project/ops.py")
STORAGES = itertools.count(1)


def floats(*shape):
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return Tensor("float32", list(shape), strides, 0, math.prod(shape), next(STORAGES))


def ids(values, whole=True):
    data = base64.b64encode(struct.pack(f"{len(values)}i", *values)).decode() * whole
    ends = (Element(end(values), [values.index(end(values))]) for end in (min, max))
    return Tensor("int32", [len(values)], [1], 0, len(values), next(STORAGES), *ends, data)


def examined(body, grid, failed=False, helpers="", **arguments):
    names = ", ".join(name + ": tl.constexpr" * name.isupper() for name in arguments)
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    text = f"import triton\nimport triton.language as tl\n@triton.jit\ndef k({names}):\n{body}\n{helpers}"
    project = Project({FILE: text.encode()})
    flow = trace(project, next(iter(jit_functions(project.module(FILE)).values())))
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    scalars = {name: value for name, value in arguments.items() if name not in tensors}
    return examine(flow, Launch("k", scalars, tensors, FILE, 3, (*grid, 1, 1)[:3]), failed)


def wraps(found):
    return [witness.wrap.reached for witness in found.witnesses if witness.wrap]


def bad_indices(found):
    return [(witness.read.offset, witness.read.value) for witness in found.witnesses if witness.read]


ROWS = "tl.load(x + tl.program_id(0) * stride + tl.arange(0, 16))"


def test_the_last_row_that_fits_is_ruled_out_and_the_next_is_blamed():
    fits, past = (examined(ROWS, [rows], x=floats(rows, 2**14), stride=2**14) for rows in (2**17, 2**17 + 1))
    assert not fits.witnesses and not fits.may_wrap
    (witness,) = past.witnesses
    assert (witness.program, witness.wrap.reached, witness.address.actual) == ((2**17, 0, 0), 2**31, -(2**31))


@pytest.mark.parametrize(
    "body",
    [
        "tl.load(x + tl.program_id(0).to(tl.int64) * stride)",
        "row = tl.program_id(0)\ntl.load(x + row * stride, mask=row < 2)",
        "row = tl.program_id(0)\nif row > 0:\n    if row > 1:\n        return\ntl.load(x + row * stride)",
        "row = tl.program_id(0)\ntl.load(x + (row * stride - row * stride + row))",
        "row = tl.program_id(0)\ntl.load(x + (row * stride * 3 & 1022) % 1000)",
        "tl.load(x + tl.arange(0, 4) * stride, mask=tl.arange(0, 4) < 2)",
        "tl.load(x + tl.arange(0, 4) * stride, mask=tl.flip(tl.arange(0, 4)) > 1)",
        "for row in range(2):\n    tl.load(x + row * stride)",
        "p = x\nfor row in range(4):\n    tl.load(p)\n    p += stride",
        "if OFF:\n    tl.load(x + tl.program_id(0) * stride)",
    ],
)
def test_arithmetic_that_no_running_lane_is_hurt_by_is_not_blamed(body):
    assert not examined(body, [4], True, x=floats(4, 2**30), stride=2**30, OFF=False).witnesses


@pytest.mark.parametrize(
    "body",
    [
        "rows = tl.arange(0, 1024)\ntl.load(x + rows[:, None] * stride + rows[None, :], mask=rows[:, None] < 4)",
        "for row in range(4):\n    tl.load(x + row * stride)",
        "at = 0\nfor row in range(4):\n    tl.load(x + at)\n    at += stride",
        "at = 0\nfor row in range(1, 5):\n    tl.load(x + at)\n    at = row * stride",
        "tl.load(x + (tl.program_id(0).to(tl.int64) * stride).to(tl.int32))",
        "tl.load(x + (tl.program_id(0) * stride).to(tl.int64))",
        "tl.load(tl.make_block_ptr(x + tl.program_id(0) * stride, (9,), (1,), (0,), (16,), (0,)))",
    ],
)
def test_a_wrap_is_found_with_the_value_that_it_reaches(body):
    assert wraps(examined(body, [4], x=floats(4, 2**30), stride=2**30)) == [3 * 2**30]


def test_a_helper_that_returns_early_hides_only_its_own_accesses():
    helper = "@triton.jit\ndef part(x, row, stride):\n    if row >= 0:\n        if row > 1:\n            return\n"
    helper += "    tl.load(x + row * stride)\n"
    body = "part(x, tl.program_id(0), stride)\ntl.store(x + tl.program_id(0) * stride, 0)"
    found = examined(body, [4], helpers=helper, x=floats(4, 2**30), stride=2**30)
    assert [witness.access.kind for witness in found.witnesses] == ["store"]


def test_a_limit_that_wraps_is_blamed_for_the_lanes_that_it_turns_off():
    body = "at = tl.program_id(0).to(tl.int64)\ntl.store(x + at, 0, mask=at < rows * cols)"
    (witness,) = examined(body, [5], x=floats(3, 2**30), rows=3, cols=2**30).witnesses
    assert witness.skipped and witness.wrap.reached == 3 * 2**30


LOOK_UP = """
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)
    token = tl.load(tokens + rows, mask=rows < n, other=0)
    tl.load(table + token[:, None] * 4096 + tl.arange(0, 32)[None, :], mask={})
"""


def look_up(changes, mask="rows[:, None] < n", whole=True):
    values = [changes.get(place, place % 1000) for place in range(3000)]
    return examined(LOOK_UP.format(mask), [47], table=floats(1000, 4096), tokens=ids(values, whole), n=3000)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("value", [1000, -1, 10**9])
def test_one_bad_id_among_thousands_is_found_and_no_cast_is_offered_for_it(value, whole):
    found = look_up({1717: value}, whole=whole)
    assert bad_indices(found) == [(1717, value)] and not wraps(found)


def test_guarded_padding_is_no_fault_and_does_not_hide_what_is():
    assert not look_up({5: -100, 700: -1}, "token[:, None] >= 0").witnesses
    assert bad_indices(look_up({5: -100, 700: -1}, "token[:, None] != -100")) == [(700, -1)]


def test_padding_whose_row_is_dropped_afterwards_counts_only_in_a_crash():
    body = "token = tl.load(tokens + tl.program_id(0))\ntl.where(token >= 0, tl.load(table + token), 0)"
    quiet, crashed = (examined(body, [2], failed, table=floats(9), tokens=ids([3, -1])) for failed in (False, True))
    assert not quiet.witnesses and quiet.may_stray and bad_indices(crashed) == [(1, -1)]


def test_a_missing_mask_is_not_put_down_to_the_data():
    body = "tl.load(x + tl.load(starts + tl.program_id(0)) + tl.arange(0, 16))"
    quiet, crashed = (examined(body, [2], failed, x=floats(100), starts=ids([0, 90])) for failed in (False, True))
    assert not quiet.witnesses
    assert [(w.read, w.wrap, w.address.actual) for w in crashed.witnesses] == [(None, None, 105)]


def test_data_that_the_kernel_overwrites_first_is_not_trusted():
    found = examined("tl.store(slot, 0)\ntl.load(x + tl.load(slot))", [1], True, x=floats(9), slot=ids([77]))
    assert not found.witnesses and found.may_stray


def test_code_that_was_not_read_is_not_ruled_out():
    found = examined("elsewhere(x + 1)", [1], x=floats(9))
    assert found.may_wrap and found.may_stray


TERMS = st.recursive(
    st.sampled_from(["row", "lane", "a", "b"]),
    lambda inner: st.tuples(inner, st.sampled_from("+-**"), inner).map(lambda parts: f"({' '.join(parts)})"),
    max_leaves=5,
)
SIZES = st.sampled_from([2, 1000, 2**16, 2**24, 2**30])


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(TERMS, SIZES, SIZES, st.integers(1, 40), st.integers(1, 16))
def test_what_is_blamed_or_ruled_out_agrees_with_running_every_lane(offset, a, b, rows, n):
    body = f"row = tl.program_id(0)\nlane = tl.arange(0, 16)\ntl.load(x + {offset} + 0 * lane, mask=lane < n)"
    found = examined(body, [rows], x=Tensor("int8", [1], [1], 2**200, 2**200), a=a, b=b, n=n)
    code = compile(offset, "", "eval")
    exact = {(r, c): eval(code, {"row": r, "lane": c, "a": a, "b": b}) for r in range(rows) for c in range(n)}
    wrong = {place for place, value in exact.items() if not -(2**31) <= value < 2**31}
    for witness in found.witnesses:
        place = witness.program[0], witness.lane[0]
        assert place in wrong and witness.address.exact == exact[place]
        assert witness.address.actual == (exact[place] + 2**31) % 2**32 - 2**31
    assert not wrong or found.witnesses or found.may_wrap
    assert "-" in offset or bool(wrong) == bool(found.witnesses)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.randoms(use_true_random=False))
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
def test_an_offset_gives_back_its_position_in_any_order_of_axes(shape, random):
    order = random.sample(range(len(shape)), len(shape))
    strides = [2 * math.prod(shape[other] for other in order[: order.index(axis)]) for axis in range(len(shape))]
    tensor, position = Tensor("int32", shape, strides, 0, 999), [random.randrange(size) for size in shape]
    offset = sum(place * stride for place, stride in zip(position, strides, strict=True))
    assert (tensor.position(offset), tensor.position(offset + 1)) == (position, None)
