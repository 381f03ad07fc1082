import torch
import triton
import triton.language as tl


@triton.jit
def heads_kernel(x_ptr, n_heads):
    tl.store(x_ptr + tl.program_id(0) * n_heads + tl.program_id(1), 0.0)


def clear_heads(x):
    heads_kernel[(x.shape[0], x.shape[1])](x, x.shape[1])


def clear_groups(x):
    assert len(x) % 8 == 0, "whole groups only"
    assert x.shape[1] <= 100, "too many heads"
    clear_heads(x)


@triton.jit
def starts_kernel(x_ptr, cu_seqlens_ptr, stride):
    start = tl.load(cu_seqlens_ptr + tl.program_id(0))
    tl.store(x_ptr + start * stride, 0.0)


def clear_starts(x, cu_seqlens):
    starts_kernel[(len(cu_seqlens) - 1,)](x, cu_seqlens, x.stride(0))


@triton.jit
def route_kernel(ids_ptr):
    tl.store(ids_ptr + tl.program_id(0), tl.program_id(0))


def clear_routed(x):
    ids = torch.empty(4, dtype=torch.int32, device=x.device)
    route_kernel[(4,)](ids)
    clear_starts(x, ids)


@triton.autotune([triton.Config({})], key=[])
@triton.jit
def smooth_kernel(kernel, tuner):
    tl.store(kernel, tl.load(tuner))
