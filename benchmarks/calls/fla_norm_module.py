# release: fla-core==0.4.0
import torch
from fla.modules import FusedRMSNormGated

tokens = 524289
width = 4096

norm = FusedRMSNormGated(width).cuda().bfloat16()
x = torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16, requires_grad=True)
norm(x, torch.randn_like(x)).sum().backward()
print(norm.weight.grad.norm())
