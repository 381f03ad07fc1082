# release: liger-kernel==0.8.7
import torch
from liger_kernel.transformers.group_norm import LigerGroupNorm

batch = 513
channels = 256
pixels = 16384

norm = LigerGroupNorm(channels, 32).to(device="cuda", dtype=torch.bfloat16)
norm(torch.randn(batch, channels, pixels, device="cuda", dtype=torch.bfloat16, requires_grad=True)).sum().backward()
