# release: fla-core==0.4.0
import torch
from fla.ops.delta_rule import fused_recurrent_delta_rule

batch = 129
length = 8192
heads = 16

q, k, v = (
    torch.randn(batch, length, heads, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)
)
out, _ = fused_recurrent_delta_rule(q, k, v, torch.rand(batch, length, heads, device="cuda", dtype=torch.bfloat16))
out.backward(torch.randn_like(out))
