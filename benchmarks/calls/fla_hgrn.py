# release: fla-core==0.4.0
import torch
from fla.ops.hgrn import chunk_hgrn

batch = 65
length = 8192
width = 4096

x, g = (torch.randn(batch, length, width, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
out, _ = chunk_hgrn(x, g)
out.sum().backward()
