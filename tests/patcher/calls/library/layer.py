"""A function whose forward and backward passes launch kernels of two modules."""

import torch
import triton
import triton.language as tl
from gradient import double_bwd


@triton.jit
def double_kernel(x_ptr, out_ptr, stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    tl.store(out_ptr + row * stride + cols, 2 * tl.load(x_ptr + row * stride + cols))


@triton.jit
def clear_kernel(sums_ptr, stride):
    tl.store(sums_ptr + tl.program_id(0) * stride, 0.0)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out, sums = torch.empty_like(x), x.new_empty(len(x))
        clear_kernel[(len(x),)](sums, sums.stride(0))
        double_kernel[(len(x),)](x, out, x.stride(0), BLOCK=1024)
        return out

    @staticmethod
    def backward(ctx, grad):
        return double_bwd(grad.contiguous())


def double(x):
    return Double.apply(x)
