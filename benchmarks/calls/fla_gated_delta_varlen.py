# release: fla-core==0.4.0
import torch
import torch.nn.functional as F
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

sequences = 65
length = 8192
heads = 16

lengths = torch.full((sequences,), length, device="cuda")
cu_seqlens = F.pad(lengths.cumsum(0), (1, 0)).to(torch.int32)
total = cu_seqlens[-1].item()
q, k, v = (torch.randn(1, total, heads, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
g = F.logsigmoid(torch.rand(1, total, heads, device="cuda"))
beta = torch.rand(1, total, heads, device="cuda", dtype=torch.bfloat16).sigmoid()
out, state = chunk_gated_delta_rule(
    q, F.normalize(k, dim=-1), v, g, beta, cu_seqlens=cu_seqlens, output_final_state=True
)
out.sum().backward()
print(q.grad)
