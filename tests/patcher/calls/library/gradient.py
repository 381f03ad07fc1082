import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 512}), triton.Config({"BLOCK": 1024})], key=[])
@triton.jit
def double_bwd_kernel(grad_ptr, out_ptr, stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + row * stride + cols, 2 * tl.load(grad_ptr + row * stride + cols))


def double_bwd(grad):
    out = torch.empty_like(grad)
    double_bwd_kernel[lambda meta: (len(grad), 1024 // meta["BLOCK"])](grad, out, grad.stride(0))
    return out
