# release: liger-kernel==0.8.7
import torch
from liger_kernel.transformers import LigerLayerNorm
from torch.utils.checkpoint import checkpoint

tokens = 524289
width = 4096

with torch.device("cuda"):
    norm = LigerLayerNorm(width)
    x = torch.randn(tokens, width, requires_grad=True)
checkpoint(norm, x, use_reentrant=False).sum().backward()
checkpoint(norm, x, use_reentrant=True).sum().backward()
