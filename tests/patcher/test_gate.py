"""The launch-time condition must be true whenever a 32-bit value would wrap."""

import itertools
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from codemods.core.integers import EXACT, INT32, Operator, applied

TEMPLATE = """import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x_ptr, ids_ptr, n_rows, pitch, BLOCK: tl.constexpr):
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    {body}


def launch(x, ids, n_rows, n_cols):
    {launch}
"""
LAUNCH = "kernel[(n_rows,)](x, ids, n_rows, n_cols, BLOCK=64)"


class Recorder:
    def __getitem__(self, grid):
        return lambda *arguments, INT64_OFFSETS, **keywords: setattr(self, "wide", INT64_OFFSETS)


@pytest.fixture(scope="module")
def gated(candidates):
    """The gated text of a kernel, or None."""

    def text(body, launch=LAUNCH):
        last = candidates(TEMPLATE.format(body=body, launch=launch))[-1]
        return last if "INT64_OFFSETS" in last else None

    return text


def tensor(span):
    storage = SimpleNamespace(size=lambda: 2 * (span + 1))
    return SimpleNamespace(shape=(2, 1), untyped_storage=lambda: storage, element_size=lambda: 2)


def is_wide(text, n_rows, n_cols, span=0, ids=None):
    scope = {"kernel": Recorder(), "triton": SimpleNamespace(cdiv=lambda a, b: -(-a // b))}
    scope["torch"] = SimpleNamespace(Tensor=SimpleNamespace, empty=lambda size: SimpleNamespace(numel=lambda: size))
    exec(text[text.index("def launch") :], scope)
    scope["launch"](tensor(span), ids, n_rows, n_cols)
    return scope["kernel"].wide


def test_the_limit_follows_the_product_and_not_the_packed_tensor(gated):
    text = gated("tl.store(x_ptr + (row * pitch) // 8, 0)")
    assert (is_wide(text, 2**16, 2**15), is_wide(text, 2**15, 2**15)) == (True, False)


def test_the_last_tile_counts_where_it_feeds_a_mask(gated):
    body = "index = row * BLOCK + lane\n    tl.store(x_ptr + index, 0, mask=index < pitch)"
    text = gated(body, "kernel[(triton.cdiv(n_rows * n_cols, 64),)](x, ids, n_rows, n_rows * n_cols, BLOCK=64)")
    assert (is_wide(text, 2**31 - 1, 1), is_wide(text, 2**30, 1)) == (True, False)


def test_a_loaded_index_is_bounded_by_the_tensor_that_it_addresses(gated):
    text = gated("tl.store(x_ptr + tl.load(ids_ptr + row) * pitch, 0)", LAUNCH.replace("n_cols", "x.shape[1]"))
    assert (is_wide(text, 1, 1, span=2**31), is_wide(text, 1, 1, span=2**30)) == (True, False)


@pytest.mark.parametrize(
    ("body", "launch"),
    [
        ("tl.store(x_ptr + tl.load(ids_ptr + row) * pitch // 8, 0)", LAUNCH),
        ("tl.store(x_ptr + tl.load(ids_ptr + row) * pitch - tl.load(ids_ptr), 0)", LAUNCH),
        ("tl.store(x_ptr + row * pitch + lane, 0)", f"return {LAUNCH}"),
    ],
    ids=["loaded and divided", "outside the tensor and back", "compiled kernel kept"],
)
def test_there_is_no_gate_without_a_sure_bound(gated, body, launch):
    assert gated(body.replace("pitch", "pitch * 1024"), launch) is None


LOADED = "tl.store(x_ptr + tl.load(ids_ptr + row) * pitch, 0)"
EITHER = """at = tl.load(x_ptr + row) * pitch
    if BLOCK > 1:
        tl.store(x_ptr + at, ids_ptr)
    else:
        tl.store(x_ptr + at + 1, tl.load(ids_ptr + at))"""


@pytest.mark.parametrize("unused", [None, 0, 0.5, False])
def test_what_only_some_variants_access_need_not_be_a_tensor(gated, unused):
    text = gated(EITHER)
    assert not is_wide(text, 1, 1, ids=unused)
    assert is_wide(text, 1, 1, ids=unused, span=2**31) and is_wide(text, 1, 1, ids=tensor(2**31))


def test_what_both_arms_access_is_a_tensor(gated):
    text = gated(EITHER.replace("at, ids_ptr)", "at, tl.load(ids_ptr + at))"))
    assert "untyped_storage" in text and "isinstance" not in text


def test_a_pointer_that_a_constexpr_picks_need_not_be_a_tensor(gated):
    text = gated("base = x_ptr if BLOCK > 1 else ids_ptr\n    tl.store(base + tl.load(base + row) * pitch, 0)")
    assert (is_wide(text, 1, 1, ids=0), is_wide(text, 1, 1, ids=0, span=2**31)) == (False, True)


def test_a_tensor_is_counted_only_if_it_is_dense_on_every_path(gated):
    def text(other):
        return gated(LOADED, f"x = torch.empty(8) if n_cols else {other}\n    {LAUNCH}")

    assert "x.numel()" in text("torch.empty(16)")
    assert is_wide(text("x"), 1, 0, span=2**31)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import torch\n", "import paddle\n"),
        ("import torch\n", "if TYPE_CHECKING:\n    import torch\n"),
        ("n_cols):", "n_cols):\n    x = triton.reinterpret(x, tl.float8e5)"),
        ("n_cols):", "n_cols, max=1.0):"),
        ("def launch", "from numpy import min\ndef launch"),
    ],
)
def test_there_is_no_gate_whose_words_may_mean_something_else(candidates, old, new):
    text = TEMPLATE.format(body=LOADED, launch=LAUNCH)
    assert "INT64_OFFSETS" in candidates(text)[-1]
    assert "INT64_OFFSETS" not in candidates(text.replace(old, new))[-1]


def test_a_grid_with_a_side_effect_is_not_computed_twice(gated):
    text = gated("tl.store(x_ptr + row * pitch * 1024 + lane, 0)", LAUNCH.replace("(n_rows,)", "(ids.pop(),)"))
    assert text.count("ids.pop()") == 1 and "x.untyped_storage()" in text


@pytest.mark.parametrize(
    ("launch", "ending"),
    [
        (
            "kernel[(n_rows,)](\n        x, ids, n_rows, n_cols,\n        64,  # lanes\n    )",
            "64,  # lanes\n        {},\n    )\n",
        ),
        ("kernel[(n_rows,)](x, ids, n_rows,\n                      n_cols, 64)", "64,\n                      {})\n"),
    ],
)
def test_the_keyword_is_laid_out_like_the_other_arguments(gated, launch, ending):
    text = gated("tl.store(x_ptr + row * pitch, 0)", launch)
    assert text.endswith(ending.format("INT64_OFFSETS=n_cols * n_rows >= 2**31 or n_cols < 0"))


def test_a_tuned_tile_is_as_large_as_triton_allows_unless_every_config_is_read(candidates):
    def condition(configs):
        text = TEMPLATE.format(
            body="tl.store(x_ptr + (row + lane) * pitch, 0)", launch=LAUNCH.replace(", BLOCK=64", "")
        )
        return candidates(text.replace("@triton.jit", f"@triton.autotune({configs}, key=[])\n@triton.jit"))[-1]

    listed = "[triton.Config({'BLOCK': size}) for size in (32, 64)]"
    assert not is_wide(condition(listed), 1, 2**12)
    assert is_wide(condition(f"{listed} + more()"), 1, 2**12)


def test_no_gate_imports_names():
    code = "import sys, codemods.triton.gate, codemods.cuda.gate; sys.exit('codemods.priors.names' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


OFFSETS = st.recursive(
    st.sampled_from(["row", "lane", "pitch", "n_rows", "3"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from("+-*"), inner).map(lambda parts: "({} {} {})".format(*parts))
        | st.tuples(inner, st.sampled_from(["// 4", "// pitch", "% pitch"])).map(lambda parts: "({} {})".format(*parts))
    ),
    max_leaves=4,
).map("(row * pitch + {})".format)
BODIES = st.sampled_from(["tl.store(x_ptr + {0}, 0)", "tl.store(x_ptr + {0}, 0, mask={1} // 8 != n_rows)"])
SIZES = [(2**rows + 1, sign * (2**bits - 1)) for rows in (2, 14, 15, 16) for bits in (3, 15, 16) for sign in (1, -1)]


class Wrapping:
    """An integer as the GPU computes it."""

    def __init__(self, number, type_):
        self.number, self.type = type_.fit(number), type_

    def method(operator):
        def apply(self, other):
            return Wrapping(applied(operator, self.number, getattr(other, "number", other)), self.type)

        return apply, lambda self, other: apply(Wrapping(other, self.type), self)

    __add__, __radd__ = method(Operator.ADD)
    __sub__, __rsub__ = method(Operator.SUBTRACT)
    __mul__, __rmul__ = method(Operator.MULTIPLY)
    __floordiv__, __rfloordiv__ = method(Operator.DIVIDE)
    __mod__, __rmod__ = method(Operator.REMAINDER)


def test_offsets_are_exact_whenever_32_bits_are_chosen(gated):
    chosen = []

    @settings(derandomize=True, deadline=None, max_examples=120, database=None, phases=[Phase.generate])
    @given(OFFSETS, st.sampled_from(["{0}", "{0} // 8", "{0} % n_rows + row * pitch"]))
    def check(inner, outer):
        offset = outer.format(inner)
        text = gated(f"tl.store(x_ptr + ({offset}), 0)")
        for n_rows, pitch in SIZES if text else ():
            for row, lane in itertools.product((0, n_rows - 1), (0, 63)):
                sizes = {"row": row, "lane": lane, "pitch": pitch, "n_rows": n_rows}
                narrow, exact = (eval(offset, {k: Wrapping(v, t) for k, v in sizes.items()}) for t in (INT32, EXACT))
                if exact.number < 0 and "untyped_storage" in text:
                    continue  # A span speaks only for accesses inside the tensor.
                chosen.append(is_wide(text, n_rows, pitch, span=exact.number))
                assert chosen[-1] or narrow.number == exact.number, text

    check()
    assert min(chosen.count(True), chosen.count(False)) > 150


@settings(derandomize=True, deadline=None, max_examples=15, database=None, phases=[Phase.generate])
@given(BODIES, OFFSETS, OFFSETS)
def test_renaming_changes_nothing_that_a_gate_tests(candidates, body, address, masked):
    def renamed(text):
        return re.sub(r"\b(row|pitch|n_rows|n_cols)\b", lambda name: NAMES[name[0]], text)

    text = TEMPLATE.format(body=body.format(address, masked), launch=LAUNCH)
    assert candidates(renamed(text))[-1] == renamed(candidates(text)[-1])


# Each is as long as the name that it replaces, since the shorter of two conditions is written.
NAMES = {"row": "seq", "pitch": "vocab", "n_rows": "tokens", "n_cols": "hidden"}


def test_one_tensor_speaks_for_those_that_are_accessed_alike(candidates):
    def condition(other):
        body = f"at = tl.load(ids_ptr + row) * pitch\n    tl.store(x_ptr + at + lane, tl.load(y_ptr + {other}))"
        text = TEMPLATE.format(body=body, launch=LAUNCH.replace("(x,", "(x, y,").replace("n_cols", "x.shape[1]"))
        last = candidates(text.replace("kernel(x_ptr,", "kernel(x_ptr, y_ptr,").replace("launch(x,", "launch(x, y,"))[
            -1
        ]
        return last.rpartition("INT64_OFFSETS=")[2]

    assert condition("at + lane").startswith("y.untyped_storage()")
    assert "for t in (y, x)" in condition("at + 2 * lane")
    assert "for t in (y, x)" in condition("at + lane, mask=lane < 3")


BLOCKS = """for tile in range(n_rows):
        block = tl.make_block_ptr(x_ptr, (n_rows,), (1,), (tile,), (BLOCK,), (0,))
        tl.store(x_ptr + {} * BLOCK * 4096 + lane, tl.load(block))"""


def test_a_cast_inside_an_expression_goes_to_the_chosen_type(gated):
    text = gated(BLOCKS.format("tile"))
    assert "    INDEX: tl.constexpr = tl.int64 if INT64_OFFSETS else tl.int32\n    row, lane" in text
    assert "INDEX) *" in text


def test_a_load_of_unknown_width_is_never_cast_to_the_chosen_type(gated):
    text = gated("tl.store(x_ptr + tl.load(ids_ptr + row) * tl.load(ids_ptr + 1 + row), 0)")
    assert "INDEX" not in text and "if INT64_OFFSETS" in text


def test_kernels_that_one_launch_picks_from_share_a_gate(candidates):
    text = TEMPLATE.format(
        body="tl.store(x_ptr + row * pitch, 0)",
        launch="picked = kernel if x.dim() else other\n    " + LAUNCH.replace("kernel", "picked"),
    )
    other = text[text.index("@triton.jit") : text.index("def launch")].replace("kernel", "other")
    last = candidates(text + other.replace("row * pitch", "row * pitch * 2"))[-1]
    assert (last.count("INT64_OFFSETS: tl.constexpr = True"), last.count("INT64_OFFSETS=")) == (2, 1)
    assert "2 * n_cols * n_rows" in last.rpartition("INT64_OFFSETS=")[2]


@pytest.mark.parametrize(("between", "tests"), [("", 1), ("\n    tl.store(ids_ptr, second)", 2)])
def test_rebindings_share_an_if_unless_a_name_is_read_between_them(gated, between, tests):
    body = f"""first, second = tl.load(ids_ptr + row), tl.load(ids_ptr + row + 1)
    tl.store(x_ptr + first * pitch, tl.load(x_ptr + first * n_rows)){between}
    tl.store(x_ptr + second * pitch, tl.load(x_ptr + second * n_rows))"""
    assert gated(body).count("if INT64_OFFSETS:") == tests


BACKWARDS = """pointer = x_ptr + tl.load(ids_ptr + row) * pitch + lane
    for trip in range(n_rows):
        {}
        pointer -= BLOCK"""


@pytest.mark.parametrize(
    ("access", "is_gated"),
    [
        ("tl.store(pointer, 0, mask=lane < 3)", True),
        ("tl.store(pointer, 0, mask=trip > 3)", False),
        ("tl.store(pointer, 0, mask=tl.load(ids_ptr) > 3)", False),
        ("for _ in range(trip):\n            tl.store(pointer, 0)", False),
        ("if trip > 3:\n            tl.store(pointer, 0)", False),
    ],
)
def test_a_pointer_that_walks_back_starts_inside_its_tensor_if_the_first_trip_uses_it(gated, access, is_gated):
    text = gated(BACKWARDS.format(access))
    assert bool(text) == is_gated
    assert not text or (is_wide(text, 1, 1, span=2**31), is_wide(text, 1, 1, span=2**30)) == (True, False)


def test_a_pointer_that_is_used_after_it_walked_back_may_start_anywhere(gated):
    assert gated(BACKWARDS.format("pass") + "\n    tl.store(pointer, 0)") is None


@pytest.mark.parametrize(("address", "is_gated"), [("at", True), ("at - tl.load(ids_ptr)", False)])
def test_a_loop_from_a_loaded_position_is_bounded_by_the_tensor_that_it_walks(gated, address, is_gated):
    loop = "start = tl.load(ids_ptr + row) * pitch\n    for at in range(start, min(start + 4, n_rows)):"
    text = gated(f"{loop}\n        tl.store(x_ptr + {address}, 0)")
    assert bool(text) == is_gated
    assert not text or [is_wide(text, 1, 1, span, tensor(1)) for span in (2**31, 2**29)] == [True, False]
