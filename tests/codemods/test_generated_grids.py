"""A generated Triton kernel does the same work once it is looped, on a grid that fits and on one that is capped.

The kernel and its launch run as plain Python, with a cap of 3 in place of 65,535.
"""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.codemods.snippets import IMPORTS, findings, patched

CAP, RULES = 3, {"rules": ["grid-stride"]}
STATEMENTS = [
    "tl.store(x_ptr + block, tl.num_programs(1) * 100 + tl.num_programs(2))",
    "if block % 3 == 1:\n    return",
    "if block % 4:\n    tl.store(x_ptr + block, 3)\nelse:\n    return",
    "x_ptr += tl.program_id(1)",
    "n_cols -= 1",
    "if block % 2:\n    n_cols = n_cols * 2",
    "block += 1",
    "for k in range(block % 3):\n    tl.store(x_ptr + k, block)",
    "tl.store(x_ptr + place(), 5)",
]
LAUNCHES = [
    "kernel[(2, n_rows)](x, n_cols)",
    "kernel[1, 2, n_rows](x, n_cols=n_cols)",
    "grid = (1, n_rows, n_rows + 1)\nkernel[grid](x, n_cols)",
    "kernel[lambda meta: (1, n_rows)](x, n_cols)",
    "grid = (1, n_rows)\nn_rows = 1\nkernel[grid](x, n_cols)",
    "grid = (1, n_rows)\nkernel[grid](x, grid[1])\nkernel[(1, 2)](x, n_cols)",
]
TEXT = """@triton.jit
def place():
    return tl.program_id(1) + tl.num_programs(1)


@triton.jit
def kernel(x_ptr, n_cols):
    block = (tl.program_id(2) * 64 + tl.program_id(1)) * 2 + tl.program_id(0)
    {}
    tl.store(x_ptr + block, n_cols)


def launch(x):
    n_rows, n_cols = x.shape
    {}
"""


class Tensor(int):
    shape = ()


def stores(text, n_rows, cap):
    made, at = [], SimpleNamespace()

    class Kernel:
        def __init__(self, function):
            self.function = function

        def __call__(self, *arguments, **keywords):
            return self.function(*arguments, **keywords)

        def __getitem__(self, grid):
            def launch(*arguments, **keywords):
                at.grid = (*(grid(keywords) if callable(grid) else grid), 1, 1)[:3]
                if max(at.grid[1:]) > cap:
                    raise OverflowError(at.grid)
                for ids in itertools.product(*map(range, at.grid)):
                    at.ids = ids
                    self.function(*arguments, **keywords)

            return launch

    tl = SimpleNamespace(
        constexpr=None,
        program_id=lambda axis: at.ids[axis],
        num_programs=lambda axis: at.grid[axis],
        store=lambda pointer, value: made.append((pointer, value)),
    )
    names, x = {"tl": tl, "triton": SimpleNamespace(jit=Kernel)}, Tensor(0)
    x.shape = (n_rows, 7)
    exec(text.removeprefix(IMPORTS).replace("65535", str(cap)), names)
    names["launch"](x)
    return sorted(made)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.sampled_from(STATEMENTS), max_size=4, unique=True), st.sampled_from(LAUNCHES))
def test_a_looped_kernel_visits_each_program_once(statements, launch):
    before = IMPORTS + TEXT.format(*(part.replace("\n", "\n    ") for part in ("\n".join(statements), launch)))
    with pytest.raises(OverflowError):
        stores(before, CAP + 1, CAP)
    for candidate in (0, -1):
        after = patched(before, candidate, **RULES)["kernel.py"].decode()
        for n_rows in (1, CAP, CAP + 1, 11):
            assert stores(after, n_rows, CAP) == stores(before, n_rows, 65535), after
        assert findings(after, **RULES) == []
