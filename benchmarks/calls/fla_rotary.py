# release: fla-core==0.4.0
import torch
from fla.modules import RotaryEmbedding

batch = 65
length = 8192
heads = 32

rotary = RotaryEmbedding(128).to("cuda")
q, k = (
    torch.randn(batch, length, heads, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(2)
)
a, b = rotary(q, k)
(a + b).sum().backward()
