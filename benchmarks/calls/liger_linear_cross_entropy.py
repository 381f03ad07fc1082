# release: liger-kernel==0.8.7
import torch
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

tokens = 4096
width = 1024
vocabulary = 32000

head = torch.nn.Linear(width, vocabulary, bias=False).cuda()
x = torch.randn(tokens, width, device="cuda", requires_grad=True)
labels = torch.randint(vocabulary, (tokens,)).cuda()
with torch.autocast("cuda", dtype=torch.bfloat16):
    loss = LigerFusedLinearCrossEntropyLoss()(head.weight, x, labels)
loss.backward()
