# release: mamba-ssm==2.3.2.post1
import torch
from mamba_ssm.ops.triton.layernorm_gated import RMSNorm

tokens = 524289
width = 4096

norm = RMSNorm(width, group_size=512).cuda().bfloat16()
x, z = (torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
norm(x, z).sum().backward()
