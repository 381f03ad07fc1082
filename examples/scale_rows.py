"""A kernel that passes its tests, and corrupts memory once `x` has more than 2^31 elements."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_rows_kernel(x_ptr, scale_ptr, out_ptr, x_stride, out_stride, n_cols, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * x_stride + cols, mask=cols < n_cols)
    tl.store(out_ptr + row * out_stride + cols, x * tl.load(scale_ptr + row), mask=cols < n_cols)


def scale_rows(x, scale):
    n_rows, n_cols = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(n_cols)
    scale_rows_kernel[(n_rows,)](x, scale, out, x.stride(0), out.stride(0), n_cols, BLOCK=block)
    return out
