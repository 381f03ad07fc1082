"""A generated Triton kernel does the same work once it is looped or folded, whether or not its grid fits.

The kernel and its launch run as plain Python, with a cap of 3 in place of 65,535.
"""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from codemods.request import GridForm
from tests.codemods.snippets import IMPORTS, findings, patched, patches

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
    "tl.store(x_ptr + tl.num_programs(0), tl.program_id(0))",
    "pid_x, pid_y, grid_y, n_programs_y = 1, 2, 3, 4\ntl.store(x_ptr + tl.program_id(1), pid_x + pid_y + grid_y)",
]
LAUNCHES = [
    "kernel[(2, n_rows)](x, n_cols)",
    "kernel[1, 2, n_rows](x, n_cols=n_cols)",
    "grid = (1, n_rows, n_rows + 1)\nkernel[grid](x, n_cols)",
    "kernel[lambda meta: (1, n_rows)](x, n_cols)",
    "grid = (1, n_rows)\nn_rows = 1\nkernel[grid](x, n_cols)",
    "grid = (1, n_rows)\nkernel[grid](x, grid[1])\nkernel[(1, 2)](x, n_cols)",
    "kernel[(n_cols - 5, n_rows + 1, 2)](x, n_cols)",
    "kernel[(n_cols // 3, n_rows if n_cols else 1)](x, n_cols)",
    "kernel[(2, n_rows)](x, n_cols)\nkernel[(2, 2, n_rows)](x, 1)",
    "kernel[(2, n_rows, n_rows - 4)](x, n_cols)",
    "kernel[[2, n_rows]](x, n_cols)",
    "grid = [2, n_rows]\ngrid.append(2)\nkernel[grid](x, n_cols)",
    "grid = 2, n_rows\nkernel[grid](x, n_cols)\nkernel[grid](x, 1)",
    "grid = (2, n_rows)\nkernel[grid](x, n_cols)\nn_rows = 1\nkernel[grid](x, 1)",
    "grid = (2, n_rows)\nkernel[grid](x, n_cols)\nif not n_cols:\n    grid = (1, n_rows)\nkernel[grid](x, 1)",
    "grid = (2, n_rows)\nkernel[grid](x, n_cols)\ngrid = (grid[0], 1)\nkernel[grid](x, 1)",
    "first = lambda: grid[0]\ngrid = (2, n_rows)\nkernel[grid](x, first())",
    "for k in range(2):\n    n = grid[0] if k else 0\n    grid = (2, n_rows)\n    kernel[grid](x, n)",
    "grid = (2, x.shape[0])\nx.shape = (1, 1)\nkernel[grid](x, n_cols)",
    "grid = lambda meta: (2, meta['n_cols'])\nkernel[grid](x, n_rows)\nkernel[grid](x, n_rows // 3)",
    "def grid(meta):\n    return 2, n_rows\nkernel[grid](x, n_cols)",
]
OPENINGS = [
    "block = (tl.program_id(2) * 64 + tl.program_id(1)) * 64 + tl.program_id(0)",
    "i, j, k = tl.program_id(0), tl.program_id(1), tl.program_id(2)\nblock = (k * 64 + j) * 64 + i",
    "j = tl.program_id(1)\ni = tl.program_id(0)\nk = tl.program_id(2)\nblock = (k * 64 + j) * 64 + i",
    "j = tl.program_id(1)\nblock = j * 64\ni = tl.program_id(0)\nblock += i + tl.program_id(2) * 4096",
    "i = tl.program_id(1)\nj, i = i, tl.program_id(0)\nblock = (tl.program_id(2) * 64 + j) * 64 + i",
    "i = tl.program_id(0)\nj = tl.program_id(1); block = (tl.program_id(2) * 64 + j) * 64 + i",
]
TEXT = """@triton.jit
def place():
    return tl.program_id(1) + tl.num_programs(1)


@triton.jit
def kernel(x_ptr, n_cols):
    {}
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
                meta = dict(zip(self.function.__code__.co_varnames, arguments, strict=False)) | keywords
                at.grid = (*(grid(meta) if callable(grid) else grid), 1, 1)[:3]
                if max(at.grid[1:]) > cap:
                    raise OverflowError(at.grid)
                for ids in itertools.product(*map(range, at.grid)):
                    at.ids = ids
                    self.function(*arguments, **keywords)

            return launch

    tl = SimpleNamespace(
        constexpr=None,
        int32=None,
        int64=None,
        cast=lambda value, dtype: value,
        program_id=lambda axis: at.ids[axis],
        num_programs=lambda axis: at.grid[axis],
        store=lambda pointer, value: made.append((pointer, value)),
    )
    names, x = {"tl": tl, "triton": SimpleNamespace(jit=Kernel)}, Tensor(0)
    x.shape = (n_rows, 7)
    uncast = text.replace(".to(tl.int64)", "").replace(".to(INDEX)", "")
    exec(uncast.removeprefix(IMPORTS).replace("65535", str(cap)), names)
    names["launch"](x)
    return sorted(made)


def assert_does_the_same(opening, statements, launch, grid_form):
    parts = (opening, "\n".join(statements), launch)
    before = IMPORTS + TEXT.format(*(part.replace("\n", "\n    ") for part in parts))
    with pytest.raises(OverflowError):
        stores(before, 11, CAP)
    [patch] = patches(before, grid_form=grid_form, **RULES)
    assert patch.candidates, patch.findings
    for candidate in range(len(patch.candidates)):
        after = patched(before, candidate, grid_form=grid_form, **RULES)["kernel.py"].decode()
        for n_rows in (0, 1, CAP, CAP + 1, 11):
            assert stores(after, n_rows, CAP) == stores(before, n_rows, 65535), after
        assert findings(after, **RULES) == [], after


@pytest.mark.parametrize("launch", LAUNCHES)
def test_each_launch_visits_each_program_once(launch):
    assert_does_the_same(OPENINGS[1], [], launch, GridForm.AUTO)


@pytest.mark.parametrize("opening", OPENINGS)
def test_no_index_is_read_before_it_is_unfolded(opening):
    assert_does_the_same(opening, [], LAUNCHES[0], GridForm.FOLD)


@settings(derandomize=True, database=None, deadline=None, max_examples=40, phases=[Phase.generate])
@given(
    st.sampled_from(OPENINGS),
    st.lists(st.sampled_from(STATEMENTS), max_size=4, unique=True),
    st.sampled_from(LAUNCHES),
    st.sampled_from(GridForm),
)
def test_a_patched_kernel_visits_each_program_once(opening, statements, launch, grid_form):
    assert_does_the_same(opening, statements, launch, grid_form)
