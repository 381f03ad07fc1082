"""What the gated forms leave narrow, and the conditions that choose them."""

import pytest

from tests.codemods.cuda.snippets import GRIDS, OFFSETS, findings, row_kernel, tall_kernel, texts

LONG_COUNT = "kernel<<<dim3(1, num_rows), 256>>>(x, num_tokens, hidden_size, 0);"


def gated(text, rule):
    _, chosen = texts(text, rule)
    assert findings(chosen, rule) == []
    return chosen


def test_a_64_bit_counter_is_only_in_the_arm_that_loops():
    chosen = gated(tall_kernel(launch=LONG_COUNT, extra="int64_t num_rows"), GRIDS)
    assert "template <bool strided, typename block_t>" in chosen
    assert "for (block_t block_y" in chosen
    assert "kernel<true, int64_t><<<" in chosen
    assert "kernel<false, unsigned><<<" in chosen


def test_a_cast_that_the_longer_grid_needs_is_only_in_the_arm_that_loops():
    chosen = gated(tall_kernel("int row = blockIdx.y;\nx[row * 8192] = 1;"), GRIDS)
    assert "(index_t)row * 8192" in chosen
    assert "kernel<false, int><<<" in chosen


def test_a_counter_that_reaches_a_helper_is_wide_in_both_arms():
    helper = "__device__ void store(float* x) { x[blockIdx.y] = 1; }"
    assert "block_t" not in gated(tall_kernel("store(x);", helper, LONG_COUNT, "int64_t num_rows"), GRIDS)


def test_the_arm_with_no_loop_reads_the_grid_s_own_size():
    assert "if (!strided) grid_y = gridDim.y;" in gated(tall_kernel("x[blockIdx.y] = gridDim.y;"), GRIDS)


@pytest.mark.parametrize(
    ("body", "test"),
    [
        ("int i = blockIdx.x;\nx[(i - skip) / hidden_size * hidden_size * hidden_size] = 0;", "skip"),
        ("x[blockIdx.x * (hidden_size - skip) * gridDim.x] = 0;", "(1.0 * hidden_size - skip) >= 0"),
    ],
    ids=["of an index", "of two arguments"],
)
def test_a_difference_of_unknown_sign_has_a_gate(body, test):
    assert test in gated(row_kernel(body, extra="int skip"), OFFSETS).split("void launch")[1].split("kernel<int>")[0]


def test_a_long_condition_is_named():
    text = """
        #include <cstdint>
        __global__ void kernel(float* x, int stride_a, int stride_b, int stride_c) {
          int a = blockIdx.x, b = blockIdx.y, c = blockIdx.z;
          x[a * stride_a + b * stride_b + c * stride_c] = 0;
        }
        void launch(float* x, int num_tokens, int num_heads, int batch_size, at::Tensor t) {
          int64_t stride_a = t.stride(0), stride_b = t.stride(1), stride_c = t.stride(2);
          kernel<<<dim3(num_tokens, num_heads, batch_size), 1>>>(x, stride_a, stride_b, stride_c);
        }
    """
    assert "if (const bool fits_int32 = " in gated(text, OFFSETS)


def test_a_launch_for_small_sizes_does_not_hide_the_one_for_large_ones():
    call = "kernel<<<64, 256>>>(x, num_tokens, hidden_size);"
    launch = f"if (num_tokens < 1024) {call}\nelse {call}"
    assert findings(row_kernel("x[num_tokens * hidden_size] = 0;", launch=launch), OFFSETS)


@pytest.mark.parametrize(("row", "has_gate"), [("i / scale", True), ("i * scale", False), ("i / (scale - 1)", False)])
def test_an_index_that_a_float_scales_down_has_a_gate(row, has_gate):
    body = f"int i = blockIdx.x, row = {row};\nx[i * hidden_size] = x[row * hidden_size + i * hidden_size];"
    _, *chosen = texts(row_kernel(body, extra="float scale"), OFFSETS)
    assert ["scale >= 1" in text for text in chosen] == [True] * has_gate
