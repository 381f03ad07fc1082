# release: fla-core==0.4.0
import torch
from fla.modules import ShortConvolution

batch = 2
length = 512
width = 256

conv = ShortConvolution(width, 4).cuda()
with torch.autocast("cuda", dtype=torch.bfloat16):
    y, _ = conv(torch.randn(batch, length, width, device="cuda", requires_grad=True))
y.sum().backward()
