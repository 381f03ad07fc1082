# release: mamba-ssm==2.3.2.post1
import torch
from mamba_ssm.ops.triton.layer_norm import layer_norm_fn

tokens = 524289
width = 4096

x = torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16, requires_grad=True)
weight = torch.ones(width, device="cuda", requires_grad=True)
y, residual = layer_norm_fn(x, weight, None, residual=torch.randn_like(x), prenorm=True)
(y + residual).sum().backward()
