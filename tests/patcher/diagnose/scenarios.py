"""Commands that go wrong, for `kpatch diagnose`. Each runs on a GPU, or on the CPU under Triton's interpreter."""

import ctypes
import mmap
import os
import sys

import torch
import triton
import triton.language as tl

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"


@triton.jit
def double_rows(x_ptr, out_ptr, x_stride, n_cols, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * x_stride + cols, mask=cols < n_cols)  # wraps
    tl.store(out_ptr + row.to(tl.int64) * n_cols + cols, x * 2, mask=cols < n_cols)


@triton.jit
def fill_rows(out_ptr):
    tl.store(out_ptr + tl.program_id(1), 1.0)


@triton.jit
def look_up(table_ptr, ids_ptr, out_ptr, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(ids_ptr + row)
    if token < 0:
        return
    cols = tl.arange(0, WIDTH)
    tl.store(out_ptr + row * WIDTH + cols, tl.load(table_ptr + token * WIDTH + cols))


def double(x):
    n_rows, n_cols = x.shape
    out = torch.empty(n_rows, n_cols, dtype=x.dtype, device=x.device)
    double_rows[(n_rows,)](x, out, x.stride(0), n_cols, BLOCK=16)  # launch
    return out


def fill(out):
    n_rows = out.shape[0]
    fill_rows[(1, n_rows)](out)


def spread_rows(mapped):
    """Three rows 2^30 elements apart. The third wraps to 2 GiB before the first, which is mapped or not."""
    size = 2**32 + 4096
    if DEVICE == "cuda":
        memory = torch.empty(size if mapped else size - 2**31, dtype=torch.int8, device=DEVICE)
    else:
        memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.int8)
        if not mapped:
            assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(2**31), 0)
    return memory[-(2**31) - 4096 :].as_strided((3, 10), (2**30, 1))


def healthy():
    x = torch.arange(30.0, device=DEVICE).view(3, 10)
    assert torch.equal(double(x), 2 * x)
    table, ids = torch.rand(50, 16, device=DEVICE), torch.tensor([49, -1, 0, -100], device=DEVICE)
    look_up[(4,)](table, ids, torch.empty(4, 16, device=DEVICE), WIDTH=16)
    # Watching must change no result, and no gradient.
    weight = table.clone().requires_grad_()
    picked = torch.nn.functional.embedding(ids[::2], weight)
    assert torch.equal(picked, torch.stack([table[49], table[0]]))
    torch.nn.functional.cross_entropy(weight[ids[:2]], torch.tensor([15, -100], device=DEVICE)).backward()
    assert weight.grad[49].any() and not weight.grad[:49].any()
    x[x > 5] = 0
    assert x[:, torch.tensor([-10], device=DEVICE)].sum() == 0


def silent_wrap():
    double(spread_rows(mapped=True))


def wrap():
    double(spread_rows(mapped=False))


def batches(bad):
    for batch in range(40):
        ids = torch.arange(8, device=DEVICE).view(2, 4) + batch
        if batch == 37:
            ids[1, 2] = bad
        yield ids


def embedding():
    layer = torch.nn.Embedding(50, 16, device=DEVICE)
    for ids in batches(50):
        layer(ids)  # embeds


def triton_embedding():
    table, out = torch.rand(50, 16, device=DEVICE), torch.empty(8, 16, device=DEVICE)
    for ids in batches(2**40):
        look_up[(8,)](table, ids, out, WIDTH=16)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
