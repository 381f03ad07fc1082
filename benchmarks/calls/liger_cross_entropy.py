# release: liger-kernel==0.8.7
import torch
from liger_kernel.transformers import LigerCrossEntropyLoss

tokens = 16385
vocabulary = 131072

logits = torch.randn(tokens, vocabulary, device="cuda", dtype=torch.bfloat16, requires_grad=True)
labels = torch.randint(0, vocabulary, (tokens,), device="cuda")
LigerCrossEntropyLoss()(logits, labels).backward()
