# release: fla-core==0.4.0
import torch
from fla.ops.retention import chunk_retention

batch = 4096
length = 128
heads = 16

q, k, v = (
    torch.randn(batch, length, heads, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)
)
out, _ = chunk_retention(q, k, v)
out.float().mean().backward()
