# release: liger-kernel==0.8.7
import torch
from liger_kernel.ops.sparsemax import LigerSparsemaxFunction

rows = 524289
width = 4096

with torch.cuda.device(0):
    x = torch.randn(rows, width, device="cuda", requires_grad=True)
    y = LigerSparsemaxFunction.apply(x, -1)
    y.sum().backward()
assert not torch.isnan(x.grad).any()
