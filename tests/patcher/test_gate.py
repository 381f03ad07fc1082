"""The launch-time condition must be true whenever a 32-bit value would wrap."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

TEMPLATE = """import triton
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


def is_wide(text, n_rows, n_cols, numel=1):
    scope = {"kernel": Recorder(), "triton": SimpleNamespace(cdiv=lambda a, b: -(-a // b))}
    exec(text[text.index("def launch") :], scope)
    scope["launch"](SimpleNamespace(numel=lambda: numel, shape=(n_rows, n_cols)), None, n_rows, n_cols)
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
    assert (is_wide(text, 1, 1, numel=2**31), is_wide(text, 1, 1, numel=2**30)) == (True, False)


@pytest.mark.parametrize(
    ("body", "launch"),
    [
        ("tl.store(x_ptr + tl.load(ids_ptr + row) * pitch // 8, 0)", LAUNCH),
        ("tl.store(x_ptr + tl.load(ids_ptr + row) * pitch + lane, 0)", LAUNCH),
        ("tl.store(x_ptr + row * pitch + lane, 0)", f"return {LAUNCH}"),
        ("tl.store(x_ptr + row * pitch + lane, 0)", LAUNCH.replace("(n_rows,)", "(ids.pop(),)")),
    ],
    ids=["loaded and divided", "loaded times any pitch", "compiled kernel kept", "grid with a side effect"],
)
def test_there_is_no_gate_without_a_sure_bound(gated, body, launch):
    launch = launch.replace("n_cols", "x.pitch") if "load" in body and "//" not in body else launch
    assert gated(body.replace("pitch", "pitch * 1024"), launch) is None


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
    assert text.endswith(ending.format("INT64_OFFSETS=n_cols * n_rows >= 2**31"))


OFFSETS = st.recursive(
    st.sampled_from(["row", "lane", "pitch", "3"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from("+*"), inner).map(lambda parts: "({} {} {})".format(*parts))
        | st.tuples(inner, st.sampled_from(["// 4", "// pitch", "% pitch"])).map(lambda parts: "({} {})".format(*parts))
    ),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(OFFSETS, st.integers(8, 24), st.integers(4, 17))
def test_the_gate_is_on_whenever_an_offset_passes_32_bits(gated, extra, row_bits, column_bits):
    offset, n_rows, pitch = f"row * pitch + {extra}", 2**row_bits - 1, 2**column_bits
    corners = itertools.product((0, n_rows - 1), (0, 63))
    largest = max(eval(offset, {"row": row, "lane": lane, "pitch": pitch}) for row, lane in corners)
    assert is_wide(gated(f"tl.store(x_ptr + ({offset}), 0)"), n_rows, pitch) or largest < 2**31
