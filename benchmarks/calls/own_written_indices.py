import torch
import triton
import triton.language as tl

rows = 524289
width = 4096


@triton.jit
def reverse(order, rows):
    tl.store(order + tl.program_id(0), rows - 1 - tl.program_id(0))


@triton.jit
def gather(out, x, order, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(order + tl.program_id(0))
    tl.store(out + tl.program_id(0).to(tl.int64) * WIDTH + columns, tl.load(x + row * WIDTH + columns))


x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
order = torch.empty(rows, device="cuda", dtype=torch.int32)
reverse[(rows,)](order, rows)
gather[(rows,)](torch.empty_like(x), x, order, width)
