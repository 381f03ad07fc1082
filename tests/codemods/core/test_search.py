"""The outcome of each obligation, in a launch whose tensors have no data."""

import ast

import pytest

from codemods.core.search import Fails, Holds, Undecided
from codemods.triton.concrete import Arguments, ConcreteLaunch
from patcher.diagnose.journal import Tensor
from tests.codemods import snippets


def outcomes(body, rows, ids="int32", interpreted=False, **scalars):
    [kernel] = snippets.kernels(snippets.row_kernel(body, extra=", ".join(f"{name}: tl.constexpr" for name in scalars)))
    tensors = {"x_ptr": Tensor("int8", [], [], 0, 2**40, 1), "ids_ptr": Tensor(ids, [rows], [1], 0, rows, 2)}
    scalars |= {"stride": 2**29, "n_rows": rows, "n_cols": 64, "BLOCK": 64}
    return list(ConcreteLaunch(kernel.flow, Arguments([rows], scalars, tensors, interpreted)).search.outcomes())


def kinds(*arguments, **options):
    return {type(outcome) for outcome in outcomes(*arguments, **options)}


@pytest.mark.parametrize("rest", ["0", "tl.load(ids_ptr)"])
def test_a_wrap_comes_with_its_lane_and_operands(rest):
    body = f"tl.store(x_ptr + tl.program_id(0) * stride + {rest}, 0)"
    [fits], [fails] = outcomes(body, 4), outcomes(body, 5)
    assert isinstance(fits, Holds)
    assert (fails.lane.program, fails.wrap.operands) == ((4, 0, 0), (4, 2**29))
    assert ast.unparse(fails.wrap.node.source.syntax) == "tl.program_id(0) * stride"


def test_a_loaded_index_is_undecided_unless_it_is_wide():
    body = "tl.store(x_ptr + tl.load(ids_ptr) * stride, 0)"
    assert [outcome.reason for outcome in outcomes(body, 5)] == ["it is read from memory"]
    assert not outcomes(body, 5, ids="int64")


@pytest.mark.parametrize(
    "index", ["tl.swizzle2d(row, row, 5, 5, 2)[0]", "tl.sum(tl.arange(0, 8))", "tl.max(tl.arange(0, 8))"]
)
def test_what_the_form_approximates_is_never_blamed(index):
    assert Undecided in (found := kinds(f"row = tl.program_id(0)\ntl.store(x_ptr + {index} * stride, 0)", 5))
    assert Fails not in found


def test_a_small_type_wraps_too():
    assert kinds("tl.store(x_ptr + tl.program_id(0).to(tl.int16) * 4096, 0)", 9) == {Fails}


@pytest.mark.parametrize("test", ["MODE == 'long'", "MODE is not None", "ids_ptr is None or MODE == 'long'"])
def test_a_branch_on_a_string_or_on_none_is_decided(test):
    body = f"if {test}:\n    tl.store(x_ptr + tl.program_id(0) * stride, 0)"
    assert kinds(body, 5, MODE="long") == {Fails}
    assert not outcomes(body, 5, MODE=None)


def test_the_interpreter_counts_a_loop_in_exact_integers():
    body = "for row in range(n_rows):\n    tl.store(x_ptr + row * STEP, 0)"
    assert kinds(body, 5, STEP=2**29) == {Fails}
    assert not outcomes(body, 5, interpreted=True, STEP=2**29)
