# release: fla-core==0.4.0
import torch
from fla.ops.gla import chunk_gla

length = 1000
heads = 4

cu_seqlens = torch.tensor([0, 15, 300, length], device="cuda")
q, k, v, g = (
    torch.randn(1, length, heads, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(4)
)
out, _ = chunk_gla(q, k, v, -g.abs(), cu_seqlens=cu_seqlens)
torch.autograd.grad(out, (q, k, v), torch.ones_like(out))
