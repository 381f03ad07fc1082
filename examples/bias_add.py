"""An element-wise kernel with `//` and `%`, which a GPU has no 64-bit instructions for."""

import torch
import triton
import triton.language as tl


@triton.jit
def bias_add_kernel(x_ptr, bias_ptr, out_ptr, n_elements, n_cols, x_stride, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < n_elements
    row, col = index // n_cols, index % n_cols
    x = tl.load(x_ptr + row * x_stride + col, mask=inside)
    tl.store(out_ptr + index, x + tl.load(bias_ptr + col, mask=inside), mask=inside)


def bias_add(x, bias):
    n_rows, n_cols = x.shape
    out = torch.empty((n_rows, n_cols), dtype=x.dtype, device=x.device)
    n_elements = n_rows * n_cols
    bias_add_kernel[(triton.cdiv(n_elements, 1024),)](x, bias, out, n_elements, n_cols, x.stride(0), BLOCK=1024)
    return out
